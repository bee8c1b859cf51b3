"""Putting together a signature with run-time sizes: its symbols, and the strides that follow from them.

draft = Draft(origin, "cpu", Type.FLOAT32)
draft.sizes = {"N": draft.size_symbol(["N"], typical=128), "M": 3}
draft.strides["X"] = dense_extents(draft.shape("X"))
draft.finish({})   ->  a CallSignature, with the outputs' strides too
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tcdsl.arith.extents import MAX_SIZE, Extent, Size, symbol, typical
from tcdsl.arith.size_formulas import extents_of
from tcdsl.arith.sizes import all_tensors, size_names
from tcdsl.driver.origin import Origin
from tcdsl.driver.signature import CallSignature
from tcdsl.ir.tensor.nodes import Var
from tcdsl.ir.types import Type

_MOST_TYPICAL_ELEMENTS = 2**48


class Draft:
    def __init__(self, origin: Origin, target: str, num: Type) -> None:
        self._origin, self._target, self._num = origin, target, num
        self.definition = origin.bound(num)
        self.sizes: dict[str, Extent] = {}  # in the order that `bind_sizes` gives
        self.strides: dict[str, tuple[Extent, ...]] = {}
        self._tensors = {tensor.name: tensor for tensor in all_tensors(self.definition)}
        self._names: list[str] = []

    def shape(self, name: str) -> tuple[Extent, ...]:
        return extents_of(self._tensors[name], self.sizes)

    @property
    def is_plausible(self) -> bool:
        """Whether the tensors' typical shapes are within what cost models can count."""
        return all(math.prod(map(typical, self.shape(name))) <= _MOST_TYPICAL_ELEMENTS for name in self._tensors)

    def size_symbol(self, names: Sequence[str], typical: int) -> Size:
        """One symbol for all of these sizes and static scalars."""
        least, most = -MAX_SIZE, MAX_SIZE
        for parameter in self.definition.parameters:
            if parameter.static and parameter.name in names:
                low, high = parameter.type.limits
                least, most = max(least, int(low)), min(most, int(high))
        is_dimension = any(Var(name) in tensor.shape for name in names for tensor in self._tensors.values())
        if is_dimension or not set(names).isdisjoint(size_names(self.definition)):
            least = 0
        return self._symbol(names[0], typical, least, most)

    def stride_symbol(self, array: str, axis: int, typical: int) -> Size:
        """It has the sign of `typical`, or is 0."""
        name = f"{array}_stride{axis}"
        while name in self.sizes or name in self._tensors or name in self._names:
            name += "_"
        return self._symbol(name, typical, *((-MAX_SIZE, 0) if typical < 0 else (0, MAX_SIZE)))

    def _symbol(self, name: str, typical: int, least: int, most: int) -> Size:
        self._names.append(name)
        return symbol(name, len(self._names) - 1, min(max(typical, least), most), least, most)

    def finish(self, orders: Mapping[str, Sequence[int]]) -> CallSignature:
        """`orders` has the dimensions of the inputs that are not row-major, from outermost to innermost."""
        strides = dict(self.strides)
        for name in self.definition.outputs:
            order = self._origin.orders.get(name)
            strides[name] = dense_extents(self.shape(name), orders.get(order) if isinstance(order, str) else order)
        return CallSignature(self._target, self._num, tuple(self.sizes.items()), tuple(strides.items()))


def dense_extents(shape: Sequence[Extent], order: Sequence[int] | None = None) -> tuple[Extent, ...]:
    """`dense_strides`, for extents."""
    strides: list[Extent] = [0] * len(shape)
    step: Extent = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * (shape[axis] or 1)
    return tuple(strides)
