"""A CUDA module's launches at fixed sizes, as a function in LLVM IR that hands each to @launch of cuda.ll.

launches_llvm(module, symbols=[1000])   ->  define i32 @tcdsl_launches(...)

The host's loops stay loops. The function stops at the first launch that does not give 0, and gives what that did.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tcdsl.arith.extents import Extent, Symbol, Turn
from tcdsl.codegen.cuda import CudaModule
from tcdsl.runtime.cuda.launch import NUMBER, SCRATCH, each_launch

ENTRY = "tcdsl_launches"

_OPERATIONS = {
    **{op: f"{name} i64 {{}}, {{}}" for op, name in (("+", "add"), ("-", "sub"), ("*", "mul"))},
    **{
        op: f"call i64 @{name}(i64 {{}}, i64 {{}})"
        for op, name in (("/", "quotient"), ("%", "remainder"), ("min", "llvm.smin.i64"), ("max", "llvm.smax.i64"))
    },
}
# Division rounds down, so a remainder has the divisor's sign.
_DIVISION = """define internal i64 @remainder(i64 %a, i64 %b) nounwind {
  %signed = srem i64 %a, %b
  %shifted = add i64 %signed, %b
  %rest = srem i64 %shifted, %b
  ret i64 %rest
}

define internal i64 @quotient(i64 %a, i64 %b) nounwind {
  %rest = call i64 @remainder(i64 %a, i64 %b)
  %multiple = sub i64 %a, %rest
  %quotient = sdiv i64 %multiple, %b
  ret i64 %quotient
}
"""


class _Function:
    def __init__(self, symbols: Sequence[int]) -> None:
        self.slots: list[str] = []
        self.lines: list[str] = []
        self._symbols, self._numbers = symbols, itertools.count()
        self._turns: dict[Symbol, str] = {}

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, extent: Extent) -> str:
        if isinstance(extent, int):
            return f"{extent:d}"
        return extent.fold("{:d}".format, self._symbol, lambda op, a, b: self.let(_OPERATIONS[op].format(a, b)))

    def _symbol(self, symbol: Symbol) -> str:
        return self._turns.get(symbol) or f"{self._symbols[symbol.number]:d}"

    def base(self, place: int) -> str:
        if place in (SCRATCH, NUMBER):
            return "%scratch" if place == SCRATCH else "0"
        return self.let(f"load i64, ptr {self.let(f'getelementptr i64, ptr %arrays, i64 {place}')}")

    @contextmanager
    def loop(self, turn: Turn, is_reversed: bool) -> Iterator[None]:
        name, start, stop = f"loop{next(self._numbers)}", turn.range.start, turn.range.stop
        first, count = self.value(stop - 1 if is_reversed else start), self.value(stop - start)
        self.slots.append(f"%{name}.done = alloca i64")
        self.lines += [f"store i64 0, ptr %{name}.done", f"br label %{name}", f"{name}:"]
        done = self.let(f"load i64, ptr %{name}.done")
        more = self.let(f"icmp slt i64 {done}, {count}")
        self.lines += [f"br i1 {more}, label %{name}.turn, label %{name}.end", f"{name}.turn:"]
        self._turns[turn] = self.let(f"{'sub' if is_reversed else 'add'} i64 {first}, {done}")
        yield
        following = self.let(f"add i64 {done}, 1")
        self.lines += [f"store i64 {following}, ptr %{name}.done", f"br label %{name}", f"{name}.end:"]

    def return_unless_zero(self, status: str) -> None:
        name, is_zero = f"launch{next(self._numbers)}", self.let(f"icmp eq i32 {status}, 0")
        self.lines += [f"br i1 {is_zero}, label %{name}.sent, label %{name}.failed", f"{name}.failed:"]
        self.lines += [f"ret i32 {status}", f"{name}.sent:"]


def launches_llvm(module: CudaModule, symbols: Sequence[int]) -> str:
    function, entries, most = _Function(symbols), module.entries, 1
    for number, grid, parameters in each_launch(module, function.loop):
        for position, (place, offset) in enumerate(parameters):
            value = function.let(f"add i64 {function.base(place)}, {function.value(offset)}")
            at = function.let(f"getelementptr i64, ptr %values, i64 {position}")
            function.lines.append(f"store i64 {value}, ptr {at}")
        shape = ", ".join(f"i32 {n:d}" for n in (*grid[1:], *entries[number].block, entries[number].shared_bytes))
        arguments = f"i64 {number}, i64 {function.value(grid[0])}, {shape}, ptr %values, i64 {8 * len(parameters)}"
        function.return_unless_zero(function.let(f"call i32 %launch(ptr %call, {arguments})"))
        most = max(most, len(parameters))
    body = "\n  ".join([f"%values = alloca i64, i64 {most}", *function.slots, *function.lines, "ret i32 0"])
    head = f"define i32 @{ENTRY}(ptr %launch, ptr %call, ptr %arrays, i64 %scratch) nounwind"
    return f"{head} {{\n  {body}\n}}\n\n{_DIVISION}"
