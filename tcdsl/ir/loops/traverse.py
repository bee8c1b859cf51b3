"""Rebuilding the loop IR's values and instructions from their parts.

map_operands(Operation("+", (a, b), ...), f)   ->   Operation("+", (f(a), f(b)), ...)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tcdsl.ir.loops.nodes import (
    Address,
    Assign,
    Atomic,
    Barrier,
    Block,
    Declare,
    DeclareFragment,
    Exchange,
    Fail,
    For,
    If,
    Instruction,
    Launch,
    Let,
    Literal,
    Load,
    MoveFragment,
    MultiplyFragments,
    Name,
    Operation,
    Parallel,
    Poll,
    Prefetch,
    Section,
    Shuffle,
    Store,
    Value,
)


def _map_address(address: Address, f: Callable[[Value], Value]) -> Address:
    return Address(address.buffer, f(address.offset), address.displacement)


def map_operands(value: Value, f: Callable[[Value], Value]) -> Value:
    match value:
        case Literal() | Name():
            return value
        case Operation(op, operands, type, lanes):
            return Operation(op, tuple(map(f, operands)), type, lanes)
        case Shuffle(first, second, picks):
            return Shuffle(f(first), f(second), picks)
        case Load(address, lanes, mask):
            return Load(_map_address(address, f), lanes, mask and f(mask))


def map_instruction(
    instruction: Instruction, f: Callable[[Value], Value], inner: Callable[[Block], Block]
) -> Instruction:
    """`f` of the instruction's own values, and `inner` of its blocks."""
    match instruction:
        case Let() | Declare() | Assign() | Exchange():
            return replace(instruction, value=f(instruction.value))
        case Store(address, value, mask):
            return Store(_map_address(address, f), f(value), mask and f(mask))
        case Prefetch(address, write):
            return Prefetch(_map_address(address, f), write)
        case For(start=start, stop=stop, body=body):
            return replace(instruction, start=f(start), stop=f(stop), body=inner(body))
        case If(condition, then, otherwise):
            return If(f(condition), inner(then), inner(otherwise))
        case Parallel(setup=setup, body=body):
            return replace(instruction, setup=inner(setup), body=inner(body))
        case Fail(site, details):
            return Fail(site, tuple(map(f, details)))
        case Section() | Launch():
            return replace(instruction, body=inner(instruction.body))
        case Atomic(address, op, value):
            return Atomic(_map_address(address, f), op, f(value))
        case MoveFragment():
            return replace(instruction, address=_map_address(instruction.address, f))
        case Poll() | Barrier() | DeclareFragment() | MultiplyFragments():
            return instruction


def parts_of(instruction: Instruction) -> tuple[list[Name], list[Block]]:
    """The names that the instruction itself reads, once for each use, and its blocks."""
    names: list[Name] = []
    blocks: list[Block] = []

    def note(value: Value) -> Value:
        if isinstance(value, Name):
            names.append(value)
        return map_operands(value, note)

    def note_block(block: Block) -> Block:
        blocks.append(block)
        return block

    map_instruction(instruction, note, note_block)
    return names, blocks
