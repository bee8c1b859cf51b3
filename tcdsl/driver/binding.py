"""Fitting a kernel with run-time sizes to one call: its symbols' values and its outputs' layouts, in microseconds.

def f(float(N, M) X, int s) -> (Y) { Y(i) +=! X(i, j) * s }, prepared with N as a symbol, M = 3 and s = 2:
Binder(prepared).fit((((8, 3), (3, 1)), 2))   ->  a BoundCall with symbols (8,), whose Y has the shape (8,)
Binder(prepared).fit((((8, 4), (4, 1)), 2))   ->  None
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tcdsl.arith.extents import Extent, Size, Symbol
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.signature import Layouts, size_places
from tcdsl.driver.symbols import dense_extents
from tcdsl.runtime.arrays import canonical_strides, dense_strides, dimension_order
from tcdsl.runtime.formulas import evaluator

_SHAPE, _STRIDES, _SCALAR = range(3)


class Binder:
    def __init__(self, prepared: PreparedCall, work: Extent = 0) -> None:
        """`work` is a formula that each bound call gets the value of."""
        self.prepared = prepared
        signature, parameters, shapes = prepared.signature, prepared.definition.parameters, prepared.extents
        sizes, strides = dict(signature.sizes), dict(signature.strides)
        inputs = [sizes[p.name] if p.static else (shapes[p.name], strides[p.name]) for p in parameters]
        outputs = [(shapes[t.name], strides[t.name]) for t in prepared.outputs]
        margins: list[Extent] = [*prepared.conditions]
        places: dict[Symbol, tuple[int, int, int]] = {}
        for extent, place in _places(prepared):
            for symbol in extent.symbols if isinstance(extent, Size) else ():
                if symbol not in places:
                    places[symbol] = place
                    margins += [extent - symbol.least, symbol.most - extent]
        self._sources = [places[symbol] for symbol in signature.symbols]
        self._evaluate = evaluator((margins, inputs, outputs, work), len(places))
        self._dtypes = [dtype for _, _, dtype in prepared.layouts]
        # The outputs whose strides, where a size is 1, are not those that an exact kernel would give them.
        self._permuted = [n for n, (shape, steps) in enumerate(outputs) if steps != dense_extents(shape)]
        # Those that follow an input whose order may differ from call to call, each with that input's position.
        positions, orders = {p.name: n for n, p in enumerate(parameters)}, prepared.origin.orders
        self._following = [
            (n, positions[leader])
            for n, output in enumerate(prepared.outputs)
            if isinstance(leader := orders.get(output.name), str)
            and _may_change_order(shapes[leader], strides[leader], strides[output.name])
        ]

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
            margins, inputs, outputs, work = self._evaluate(*symbols)
        except (IndexError, ZeroDivisionError):  # a rank that is too low, or a symbol beyond its limits
            return None
        if min(margins) < 0 or (inputs != layouts and not all(map(_is_alike, inputs, layouts))):
            return None
        results = []
        for (shape, strides), dtype in zip(outputs, self._dtypes):  # noqa: B905
            results.append((shape, dense_strides(shape) if 0 in shape else strides, dtype))
        for number in self._permuted:
            shape, strides, dtype = results[number]
            results[number] = shape, canonical_strides(shape, strides), dtype
        for number, position in self._following:
            shape, strides, _ = results[number]
            if strides != dense_strides(shape, dimension_order(*given[position])):
                return None
        return BoundCall(self.prepared, symbols, results, work, not self._permuted)


def _places(prepared: PreparedCall) -> Iterator[tuple[Extent, tuple[int, int, int]]]:
    """Each symbol by itself, with where a call has it: the parameter, the part of its layout, and the axis."""
    sizes, strides = dict(prepared.signature.sizes), dict(prepared.signature.strides)
    for name, (position, axis) in size_places(prepared.definition).items():
        yield sizes[name], (position, _SCALAR, 0) if axis is None else (position, _SHAPE, axis)
    for position, parameter in enumerate(prepared.definition.parameters):
        for axis, size in enumerate(prepared.extents[parameter.name]):
            if (
                size != 1
                and isinstance(stride := strides[parameter.name][axis], Size)
                and stride.expr in stride.symbols
            ):
                yield stride, (position, _STRIDES, axis)


def _may_change_order(shape: Sequence[Extent], strides: Sequence[Extent], dense: Sequence[Extent]) -> bool:
    stepped = [(stride, step) for size, stride, step in zip(shape, strides, dense, strict=True) if size != 1]
    if len(stepped) < 2 or all(stride == step for stride, step in stepped):
        return False
    return not all(isinstance(stride, int) for stride, _ in stepped) or len({stride == 0 for stride, _ in stepped}) > 1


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
