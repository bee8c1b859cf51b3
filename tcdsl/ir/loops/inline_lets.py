"""Folds each Let that is used once into its use, so that printed code reads as formulas.

t = X[i]; u = t * 2; Y[i] = u      ->      Y[i] = X[i] * 2

A Let moves only within its block, and if it reads memory or a declared name, never past a write.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from tcdsl.ir.loops.nodes import (
    Assign,
    Atomic,
    Barrier,
    Block,
    For,
    If,
    Instruction,
    Launch,
    Let,
    Load,
    MoveFragment,
    Name,
    Parallel,
    Section,
    Store,
    Value,
)
from tcdsl.ir.loops.traverse import map_instruction, map_operands

_MAX_NODES = 16  # of a value that moves, so that lines stay short and shallow
_MEMORY = None  # stands for every buffer, as scratch buffers may overlap


def fold_lets(block: Block) -> Block:
    uses: Counter[str] = Counter()
    _count_uses(block, uses)
    return _Folder(uses).fold(block)


def drop_unused(block: Block) -> Block:
    """Without the Lets that nothing needs."""
    uses: Counter[str] = Counter()

    def swept(block: Block) -> Block:
        kept = []
        for instruction in reversed(block):
            if not isinstance(instruction, Let) or uses[instruction.name.name]:
                kept.append(map_instruction(instruction, _counter(uses), swept))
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
            instruction = map_instruction(original, self.substitute, lambda b: _Folder(self.uses).fold(b))
            self.kept[place] = instruction
            match instruction:
                case Let(Name(name), value) if self.uses[name] == 1 and self.nodes <= _MAX_NODES:
                    self.movable[name] = _Movable(place, value, self.nodes, frozenset(self.reads))
                case Assign(Name(name)):
                    self.written[name] = place
                case Store() | Atomic() | Barrier() | MoveFragment():
                    self.written[_MEMORY] = place
                case For() | If() | Parallel() | Section() | Launch():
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


def _counter(uses: Counter[str]) -> Callable[[Value], Value]:
    def count(value: Value) -> Value:
        if isinstance(value, Name):
            uses[value.name] += 1
        return map_operands(value, count)

    return count


def _count_uses(block: Block, uses: Counter[str]) -> Block:
    for instruction in block:
        map_instruction(instruction, _counter(uses), lambda inner: _count_uses(inner, uses))
    return block
