"""The parts of each value and instruction of the loop IR, so that a pass need not list them.

map_operands(Operation("+", (a, b), ...), f)   ->   Operation("+", (f(a), f(b)), ...)
names_read(Store(Address(Y, i), x))            ->   [i, x]
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.nodes import Address, Block, Instruction, Name, Value

_BLOCK_FIELDS = {
    loops.If: ("then", "otherwise"),
    loops.Parallel: ("setup", "body"),
    **dict.fromkeys((loops.For, loops.Section, loops.Launch, loops.HostLoop), ("body",)),
}


def _map_address(address: Address, f: Callable[[Value], Value]) -> Address:
    return Address(address.buffer, f(address.offset), address.displacement)


def map_operands(value: Value, f: Callable[[Value], Value]) -> Value:
    match value:
        case Name() | loops.Literal() | loops.RunTime():
            return value
        case loops.Operation(op, operands, type, lanes):
            return loops.Operation(op, tuple(map(f, operands)), type, lanes)
        case loops.Shuffle(first, second, picks):
            return loops.Shuffle(f(first), f(second), picks)
        case loops.Load(address, lanes, mask):
            return loops.Load(_map_address(address, f), lanes, mask and f(mask))


def map_values(instruction: Instruction, f: Callable[[Value], Value]) -> Instruction:
    """With `f` of each value that the instruction itself takes. Its blocks stay as they are."""
    match instruction:
        case loops.Let() | loops.Declare() | loops.Assign():
            return type(instruction)(instruction.name, f(instruction.value))
        case loops.Store(address, value, mask):
            return loops.Store(_map_address(address, f), f(value), mask and f(mask))
        case loops.Clear(address, count):
            return loops.Clear(_map_address(address, f), f(count))
        case loops.Prefetch() | loops.LoadMatrices():
            return replace(instruction, address=_map_address(instruction.address, f))
        case loops.For(start=start, stop=stop):
            return replace(instruction, start=f(start), stop=f(stop))
        case loops.Bind(turn, value):
            return loops.Bind(turn, f(value))
        case loops.If(condition, then, otherwise):
            return loops.If(f(condition), then, otherwise)
        case loops.Fail(site, details):
            return loops.Fail(site, tuple(map(f, details)))
        case loops.Exchange(name, value, distance):
            return loops.Exchange(name, f(value), distance)
        case loops.Atomic(address, op, value):
            return loops.Atomic(_map_address(address, f), op, f(value))
        case loops.Vote(name, value):
            return loops.Vote(name, f(value))
        case loops.StartCopy(target, source, lanes, mask, is_reused):
            return loops.StartCopy(_map_address(target, f), _map_address(source, f), lanes, f(mask), is_reused)
        case loops.MultiplyMatrices(a=a, b=b):
            return replace(instruction, a=f(a), b=f(b))
        case loops.Parallel() | loops.Section() | loops.Launch() | loops.Poll() | loops.Barrier():
            return instruction
        case loops.HostLoop() | loops.CommitCopies() | loops.AwaitCopies():
            return instruction


def map_blocks(instruction: Instruction, f: Callable[[Block], Block]) -> Instruction:
    fields = _BLOCK_FIELDS.get(type(instruction), ())
    blocks: dict[str, Any] = {field: f(getattr(instruction, field)) for field in fields}
    return replace(instruction, **blocks) if blocks else instruction


def blocks_of(instruction: Instruction) -> list[Block]:
    return [getattr(instruction, field) for field in _BLOCK_FIELDS.get(type(instruction), ())]


def instructions_in(block: Block) -> Iterator[Instruction]:
    """At any depth, in the order of the code."""
    for instruction in block:
        yield instruction
        for inner in blocks_of(instruction):
            yield from instructions_in(inner)


def values_in(instruction: Instruction) -> list[Value]:
    """The values that the instruction itself takes, and their operands at any depth, once for each use."""
    found: list[Value] = []

    def note(value: Value) -> Value:
        found.append(value)
        return map_operands(value, note)

    map_values(instruction, note)
    return found


def names_read(instruction: Instruction) -> list[Name]:
    return [value for value in values_in(instruction) if isinstance(value, Name)]
