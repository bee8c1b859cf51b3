"""Folds each Let that is used once into its use, so that printed code reads as formulas.

t = X[i]; u = t * 2; Y[i] = u      ->      Y[i] = X[i] * 2

A Let moves only within its block, and if it reads memory or a declared name, never past a write.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.nodes import Block, Instruction, Load, Name, Value
from tcdsl.ir.loops.traverse import blocks_of, instructions_in, map_blocks, map_operands, map_values, names_read

_MAX_NODES = 16  # of a value that moves, so that lines stay short and shallow
_MEMORY = None  # stands for every buffer, as scratch buffers may overlap


def fold_lets(block: Block) -> Block:
    uses = Counter(name.name for instruction in instructions_in(block) for name in names_read(instruction))
    return _Folder(uses).fold(block)


def drop_unused(block: Block) -> Block:
    """Without the Lets that nothing needs."""
    needed: set[Name] = set()

    def swept(block: Block) -> Block:
        kept = []
        for instruction in reversed(block):
            if not isinstance(instruction, loops.Let) or instruction.name in needed:
                needed.update(names_read(instruction))
                kept.append(map_blocks(instruction, swept))
        return tuple(reversed(kept))

    return swept(block)


@dataclass(frozen=True)
class _Movable:
    place: int
    value: Value
    nodes: int
    reads: frozenset[str | None]


class _Folder:
    """Folds one block."""

    def __init__(self, uses: Counter[str]) -> None:
        self.uses = uses
        self.kept: dict[int, Instruction] = {}
        self.movable: dict[str, _Movable] = {}
        self.written: dict[str | None, int] = {}  # the place of the last write
        self.barrier = -1  # the place of the last instruction with blocks, which may write anything
        self.nodes = 0
        self.reads: set[str | None] = set()

    def fold(self, block: Block) -> Block:
        for place, original in enumerate(block):
            self.nodes, self.reads = 0, set()
            instruction = self.kept[place] = map_values(original, self.substitute)
            match instruction:
                case loops.Let(Name(name), value) if self.uses[name] == 1 and self.nodes <= _MAX_NODES:
                    self.movable[name] = _Movable(place, value, self.nodes, frozenset(self.reads))
                case loops.Assign(Name(name)) | loops.MultiplyMatrices(Name(name)):
                    self.written[name] = place
                case loops.Store() | loops.Clear() | loops.Atomic() | loops.Barrier() | loops.Vote():
                    self.written[_MEMORY] = place
                case loops.StartCopy() | loops.AwaitCopies():
                    self.written[_MEMORY] = place
                case _ if blocks_of(instruction):
                    self.kept[place] = map_blocks(instruction, lambda inner: _Folder(self.uses).fold(inner))
                    self.barrier = place
        return tuple(self.kept.values())

    def substitute(self, value: Value) -> Value:
        self.nodes += 1
        if isinstance(value, Name):
            let = self.movable.get(value.name)
            if let is None or let.place < max(self.barrier, *(self.written.get(x, -1) for x in let.reads), -1):
                self.reads.add(value.name)
                return value
            del self.kept[let.place]
            self.nodes += let.nodes - 1
            self.reads |= let.reads
            return let.value
        if isinstance(value, Load):
            self.reads.add(_MEMORY)
        return map_operands(value, self.substitute)
