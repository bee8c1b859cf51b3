"""The functions of an object file that C calls, as LLVM IR: the kernel's entry, and those for its outputs' shapes.

print_entries(interface, needs, cpu)   ->   'define i32 @conv2d(i64 %size0, ptr %p0, ptr %p1) nounwind { ...'

The entry fills in the call block of `codegen/abi.py`, and hands it to `launch` in `runtime.ll`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tcdsl.arith.extents import Extent, Symbol
from tcdsl.arith.sizes import MAX_BYTES
from tcdsl.codegen import abi
from tcdsl.codegen.llvm.builder import LlvmBuilder, Module, Term, constant
from tcdsl.codegen.llvm.builtins import FUNCTIONS
from tcdsl.codegen.llvm.operators import OPERATORS
from tcdsl.export.interface import Interface, Status
from tcdsl.export.size_table import UNFIT, SizeTable
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.types import Type
from tcdsl.schedule.machines import Cpu

_MAY_OVERFLOW = {"+": "sadd", "-": "ssub", "*": "smul"}


class Needs(NamedTuple):
    """What a call takes besides its arguments."""

    shared_bytes: Extent
    private_bytes: Extent  # for each thread
    chunks: Extent  # the most threads that it can use


def print_entries(interface: Interface, needs: Needs, cpu: Cpu) -> str:
    # `launch` adds up the scratch memory with no check of its own.
    room = MAX_BYTES - needs.shared_bytes - abi.MAX_THREADS * needs.private_bytes
    table = SizeTable(interface, [*needs, room])
    parts = [
        _constant("tcdsl.alignments", [array.type.bytes for array in interface.arrays]),
        _constant("tcdsl.statuses", interface.status_table()),
        _entry(interface, table, needs),
    ]
    if not interface.symbols:
        return "\n".join([_constant("tcdsl.bytes", interface.byte_counts), *parts])
    shapes = [_shape_function(interface, table, array) for array in interface.outputs]
    return "\n".join([_constant("tcdsl.readable", [0]), *parts, *shapes, _measure(interface, table, cpu)])


class _Function:
    """One that takes the run-time sizes and then `pointers`, and goes on only if the sizes fit."""

    def __init__(self, name: str, interface: Interface, table: SizeTable, pointers: Sequence[str]) -> None:
        self._table = table
        sizes = [_size(symbol).typed for symbol in interface.symbols]
        self._head = f"define i32 @{name}({', '.join([*sizes, *(f'ptr {p}' for p in pointers)])}) nounwind {{"
        self._allocations: list[str] = []
        self._lines: list[str] = []
        if sizes:
            self.allocate("%table", len(table.formulas))
            self.do(f"%fits = call i1 @tcdsl.measure({', '.join(sizes)}, ptr %table)")
            self.leave_unless("%fits", Status.ERROR_SIZE)

    def allocate(self, name: str, words: int) -> None:
        self._allocations.append(f"{name} = alloca [{words} x i64]")

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def register(self, instruction: str) -> str:
        name = f"%t{len(self._lines)}"
        self.do(f"{name} = {instruction}")
        return name

    def leave_unless(self, condition: str, status: Status) -> None:
        label = status.name.lower()
        self.do(f"br i1 {condition}, label %no.{label}, label %{label}")
        self._lines += [f"{label}:", f"ret i32 {status.value}", f"no.{label}:"]

    def number(self, value: Extent) -> str:
        if isinstance(value, int):
            return f"i64 {value}"
        word = self._word("%table", self._table.place(value))
        return f"i64 {self.register(f'load i64, ptr {word}')}"

    def store(self, value: str, words: str, place: int) -> None:
        self.do(f"store {value}, ptr {self._word(words, place)}")

    def _word(self, words: str, place: int) -> str:
        return self.register(f"getelementptr i64, ptr {words}, i64 {place}")

    def finish(self, status: object) -> str:
        return "\n  ".join([self._head, *self._allocations, *self._lines, f"ret i32 {status}"]) + "\n}"


def _entry(interface: Interface, table: SizeTable, needs: Needs) -> str:
    count, symbols = len(interface.arrays), interface.symbols
    pointers = [f"%p{k}" for k in range(count)]
    function = _Function(interface.name, interface, table, pointers)
    function.allocate("%call", abi.ARGUMENTS + count + len(symbols))
    for k, (pointer, size) in enumerate(zip(pointers, interface.byte_counts, strict=True)):
        if symbols:  # such a kernel may read one element of an empty array
            is_empty = function.register(f"icmp eq {function.number(size)}, 0")
            pointer = function.register(f"select i1 {is_empty}, ptr @tcdsl.readable, ptr {pointer}")
        function.store(f"ptr {pointer}", "%call", abi.ARGUMENTS + k)
    for symbol in symbols:
        function.store(_size(symbol).typed, "%call", abi.ARGUMENTS + count + symbol.number)
    numbers = ", ".join(map(function.number, (interface.input_count, count, *needs)))
    tables = f"ptr {'%table' if symbols else '@tcdsl.bytes'}, ptr @tcdsl.alignments, ptr @tcdsl.statuses"
    return function.finish(function.register(f"call i32 @tcdsl.runtime.launch(ptr %call, {tables}, {numbers})"))


def _shape_function(interface: Interface, table: SizeTable, array: Array) -> str:
    function = _Function(interface.shape_function(array), interface, table, ["%shape"])
    if array.shape:
        function.leave_unless(function.register("icmp ne ptr %shape, null"), Status.ERROR_POINTER)
    for axis, size in enumerate(array.shape):
        function.store(function.number(size), "%shape", axis)
    return function.finish(Status.OK.value)


def _measure(interface: Interface, table: SizeTable, cpu: Cpu) -> str:
    """`tcdsl.measure`, which fills in the table and says whether the sizes fit."""
    b, failures = LlvmBuilder(Module(cpu)), list[Term]()

    def step(op: str, x: Term, y: Term) -> Term:
        failures.extend(b.compare("eq", operand, UNFIT) for operand in (x, y))
        if op in _MAY_OVERFLOW:
            intrinsic = f"llvm.{_MAY_OVERFLOW[op]}.with.overflow.i64"
            pair = b.register(f"call {{i64, i1}} @{intrinsic}({x.typed}, {y.typed})")
            failures.append(b.emit(f"extractvalue {{i64, i1}} {pair}, 1", Type.BOOL, 1))
        return (OPERATORS.get(op) or FUNCTIONS[op])(b, x, y)

    for place, value in enumerate(table.fold(lambda number: constant(number, Type.INT64), _size, step)):
        b.do(f"store {value.typed}, ptr {b.register(f'getelementptr i64, ptr %table, i64 {place}')}")
        failures.append(b.compare("slt", value, 0))
    b.do(f"ret {OPERATORS['not'](b, functools.reduce(functools.partial(b.binary, 'or'), failures)).typed}")
    sizes = ", ".join(_size(symbol).typed for symbol in interface.symbols)
    b.finish("measure", f"internal i1 @tcdsl.measure({sizes}, ptr %table)")
    return b.module.definitions["measure"]


def _size(symbol: Symbol) -> Term:
    return Term(f"%size{symbol.number}", Type.INT64, 1)


def _constant(symbol: str, words: Sequence[Extent]) -> str:
    return f"@{symbol} = private constant [{len(words)} x i64] [{', '.join(f'i64 {word}' for word in words)}]"
