"""Fitting a kernel with run-time sizes to one call: its symbols' values and its outputs' layouts, in microseconds.

def f(float(N, M) X, int s) -> (Y) { Y(i) +=! X(i, j) * s }, prepared with N as a symbol, M = 3 and s = 2:
Binder(prepared).fit((((8, 3), (3, 1)), 2))   ->  a BoundCall with symbols (8,), whose Y has the shape (8,)
Binder(prepared).fit((((8, 4), (4, 1)), 2))   ->  None
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tcdsl.arith.extents import Extent, Size, Symbol
from tcdsl.arith.size_formulas import extents_of
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.signature import Layouts
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.tensor.nodes import Var
from tcdsl.runtime.arrays import canonical_strides, dense_strides
from tcdsl.runtime.formulas import evaluator

_SHAPE, _STRIDES, _SCALAR = range(3)


class Binder:
    def __init__(self, prepared: PreparedCall, work: Extent = 0) -> None:
        """`work` is a formula that each bound call gets the value of."""
        self.prepared = prepared
        signature, definition = prepared.signature, prepared.definition
        sizes, strides = dict(signature.sizes), dict(signature.strides)
        inputs = [sizes[p.name] if p.static else (extents_of(p, sizes), strides[p.name]) for p in definition.parameters]
        outputs = [(extents_of(t, sizes), strides[t.name]) for t in prepared.outputs]
        margins: list[Extent] = [*prepared.conditions]
        places: dict[Symbol, tuple[int, int, int]] = {}
        for extent, place in self._places():
            if isinstance(extent, Size) and isinstance(symbol := extent.expr, Symbol) and symbol not in places:
                places[symbol] = place
                margins += [extent - symbol.least, symbol.most - extent]
        self._sources = [places[symbol] for symbol in signature.symbols]
        self._evaluate = evaluator((margins, inputs, outputs, tuple(sizes.values()), work), len(places))
        self._dtypes = [dtype_of(t.type) for t in prepared.outputs]
        # Other outputs are row-major, and for those the formulas are right unless they are empty.
        self._ordered = [(n, t.name) for n, t in enumerate(prepared.outputs) if t.name in prepared.origin.orders]
        self._positions = {p.name: n for n, p in enumerate(definition.parameters)}

    def _places(self) -> Iterator[tuple[Extent, tuple[int, int, int]]]:
        """Where a call has each size, and then each stride: the parameter, the part of its layout and the axis."""
        signature, parameters = self.prepared.signature, self.prepared.definition.parameters
        sizes, strides = dict(signature.sizes), dict(signature.strides)
        for position, parameter in enumerate(parameters):
            if parameter.static:
                yield sizes[parameter.name], (position, _SCALAR, 0)
            for axis, dim in enumerate(parameter.shape):
                if isinstance(dim, Var):
                    yield sizes[dim.name], (position, _SHAPE, axis)
        for position, parameter in enumerate(parameters):
            for axis, size in enumerate(extents_of(parameter, sizes)):
                if size != 1:
                    yield strides[parameter.name][axis], (position, _STRIDES, axis)

    def fit(self, layouts: Layouts) -> BoundCall | None:
        """None unless the code is right for these arguments, which have the kernel's types."""
        given: Any = layouts
        symbols = []
        try:
            for position, part, axis in self._sources:
                layout = given[position]
                if part == _SHAPE:
                    symbols.append(layout[_SHAPE][axis])
                elif part == _SCALAR:
                    symbols.append(layout)
                else:
                    symbols.append(layout[_STRIDES][axis] if _is_stepped(layout[_SHAPE], axis) else 0)
            margins, inputs, outputs, sizes, work = self._evaluate(*symbols)
        except (IndexError, ZeroDivisionError):  # a rank that is too low, or a symbol beyond its limits
            return None
        if min(margins) < 0 or (inputs != layouts and not all(map(_is_alike, inputs, layouts))):
            return None
        results = []
        for (shape, strides), dtype in zip(outputs, self._dtypes):  # noqa: B905
            results.append((shape, dense_strides(shape) if 0 in shape else strides, dtype))
        for number, name in self._ordered:
            shape, strides, dtype = results[number]
            if len(shape) > 1:
                strides = canonical_strides(shape, strides)
                if strides != self.prepared.origin.output_strides(name, shape, lambda x: given[self._positions[x]]):
                    return None
                results[number] = shape, strides, dtype
        return BoundCall(self.prepared, symbols, results, sizes, work)


def _is_stepped(shape: Sequence[int], axis: int) -> bool:
    return shape[axis] > 1 and 0 not in shape


def _is_alike(wanted: Any, given: Any) -> bool:
    """Equal, but for strides that are never stepped along."""
    if wanted == given:
        return True
    if type(wanted) is int or (shape := wanted[_SHAPE]) != given[_SHAPE]:
        return False
    for size, ours, theirs in zip(shape, wanted[_STRIDES], given[_STRIDES]):  # noqa: B905
        if ours != theirs and size > 1:
            return 0 in shape
    return True
