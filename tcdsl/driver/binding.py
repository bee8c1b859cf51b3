"""Fitting a kernel with run-time sizes to one call: its symbols' values and its outputs' layouts, in microseconds.

def f(float(N, M) X, int s) -> (Y) { Y(i) +=! X(i, j) * s }, prepared with N as a symbol, M = 3 and s = 2:
Binder(prepared).fit((((8, 3), (3, 1)), 2))   ->  a BoundCall with symbols (8,), whose Y has the shape (8,)
Binder(prepared).fit((((8, 4), (4, 1)), 2))   ->  None
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tcdsl.arith.extents import Extent, Size, Symbol, size_of
from tcdsl.arith.size_formulas import extent_of
from tcdsl.arith.sizes import sizes_to_solve
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.symbols import dense_extents
from tcdsl.runtime.arrays import canonical_strides, dense_strides, dimension_order
from tcdsl.runtime.formulas import FunctionText, listed


class Binder:
    def __init__(self, prepared: PreparedCall, work: Extent = 0) -> None:
        """`work` is a formula that each bound call gets the value of."""
        self.prepared = prepared
        self._match = _matcher(prepared, work)
        shapes, strides, orders = prepared.extents, dict(prepared.signature.strides), prepared.origin.orders
        outputs = list(enumerate(prepared.definition.outputs))
        # The outputs whose strides, where a size is 1, are not those that an exact kernel would give them.
        self._permuted = [n for n, name in outputs if strides[name] != dense_extents(shapes[name])]
        # Those that follow an input whose order may differ from call to call, each with that input's position.
        positions = {p.name: n for n, p in enumerate(prepared.definition.parameters)}
        self._following = [
            (n, positions[leader])
            for n, name in outputs
            if isinstance(leader := orders.get(name), str)
            and _may_change_order(shapes[leader], strides[leader], strides[name])
        ]

    def fit(self, layouts: Any) -> BoundCall | None:
        """None unless the code is right for arguments that have these `Layouts`, and the kernel's types."""
        try:
            found = self._match(*layouts)
        except ValueError:  # another rank
            return None
        if found is None:
            return None
        symbols, outputs, work = found
        for number in self._permuted:
            shape, strides, dtype = outputs[number]
            outputs[number] = shape, canonical_strides(shape, strides), dtype
        for number, position in self._following:
            shape, strides, _ = outputs[number]
            if strides != dense_strides(shape, dimension_order(*layouts[position])):
                return None
        return BoundCall(self.prepared, symbols, outputs, work, not self._permuted)


def _matcher(prepared: PreparedCall, work: Extent) -> Callable[..., Any]:
    """A function of each argument's layout. It gives the symbols, the outputs' layouts and the work, or None."""
    parameters, signature = prepared.definition.parameters, prepared.signature
    sizes, strides = dict(signature.sizes), dict(signature.strides)
    text = FunctionText(f"x{n}" for n in range(len(parameters)))
    # What the call has, what the kernel needs there, and when that matters. Sizes come before strides.
    scalars = [(f"x{n}", sizes[p.name], "True") for n, p in enumerate(parameters) if p.static]
    lengths, steps = [], []
    for n in prepared.inputs:
        name = parameters[n].name
        shape = [f"x{n}_{axis}" for axis in range(len(strides[name]))]
        text.add(f"{listed(shape)}, {listed(f'{size}_step' for size in shape)} = x{n}")
        for size, extent, stride in zip(shape, prepared.extents[name], strides[name], strict=True):
            lengths.append((size, extent, "True"))
            if extent != 1:
                steps.append((f"{size}_step", stride, " and ".join([f"{size} > 1", *shape])))
    tests = [*scalars, *lengths, *steps]
    for symbol in signature.symbols:
        if test := next((t for t in tests if isinstance(t[1], Size) and t[1].expr is symbol), None):
            tests.remove(test)
            text.add(f"s{symbol.number} = {test[0]} if {test[2]} else 0")
        else:
            _solve(text, symbol, prepared)
        text.add(f"if not {symbol.least} <= s{symbol.number} <= {symbol.most}: return None")
    for given, extent, matters in tests:
        text.add(f"if {given} != {text.value(extent)} and {matters}: return None")
    for condition in prepared.conditions:
        text.add(f"if {text.value(condition)} < 0: return None")
    outputs = []
    for n, name in enumerate(prepared.definition.outputs):
        text.add(f"y{n} = {text.value(prepared.extents[name])}")
        outputs.append(f"(y{n}, dense_strides(y{n}) if 0 in y{n} else {text.value(strides[name])}, dtypes[{n}])")
    symbols = listed(f"s{symbol.number}" for symbol in signature.symbols)
    text.add(f"return {symbols}, [{', '.join(outputs)}], {text.value(work)}")
    return text.function(dense_strides=dense_strides, dtypes=[dtype for _, _, dtype in prepared.layouts])


def _solve(text: FunctionText, symbol: Symbol, prepared: PreparedCall) -> None:
    """For a size that never stands alone. Its dimension is tested with the others, and so is any remainder."""
    definition, sizes = prepared.definition, dict(prepared.signature.sizes)
    size = next(size for size in sizes_to_solve(definition) if sizes[size.name] == size_of(symbol))
    factor, rest = (text.value(extent_of(part, sizes)) for part in (size.factor, size.rest))
    length = f"x{definition.parameters.index(size.parameter)}_{size.axis}"
    text.add(f"s{symbol.number} = ({length} - {rest}) // ({factor} or 1)")


def _may_change_order(shape: Sequence[Extent], strides: Sequence[Extent], dense: Sequence[Extent]) -> bool:
    stepped = [(stride, step) for size, stride, step in zip(shape, strides, dense, strict=True) if size != 1]
    if len(stepped) < 2 or all(stride == step for stride, step in stepped):
        return False
    return not all(isinstance(stride, int) for stride, _ in stepped) or len({stride == 0 for stride, _ in stepped}) > 1
