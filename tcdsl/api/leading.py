"""The way into and out of a def with `...`: below `api/`, an array's leading dimensions are one.

values, shape = leading.merged([x, gain])   for x of shape (2, 3, 8), gives one of (6, 8), and (2, 3)
leading.restored(y, shape)                  for y of shape (6, 8), gives one of (2, 3, 8)

Arrays are reshaped by their own library, so it differentiates, batches and traces that. `torch.compile` reads this.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapter_for, adapters
from tcdsl.driver.arguments import as_array
from tcdsl.driver.literals import is_literal, nested_shape
from tcdsl.driver.outputs import check_memory, unpack
from tcdsl.driver.routine import Routine
from tcdsl.driver.spec import DEFAULT_TYPICAL, Dynamic, Spec
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.leading import has_leading
from tcdsl.ir.tensor.nodes import Def, Parameter, Tensor
from tcdsl.ir.types import Type
from tcdsl.parser.text import MAX_RANK
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError, BoundsError, DivisionError, Error, LimitError, ShapeError

Shape: TypeAlias = tuple[Any, ...]  # of ints, Dynamics or a framework's symbols


class LeadingDimensions:
    """Those of one def."""

    def __init__(self, definition: Def) -> None:
        self._definition = definition
        self._inputs = _places(definition.parameters)
        self._outputs = _places([definition.tensors[name] for name in definition.outputs])

    def merged(self, values: Sequence[Any]) -> tuple[list[Any], Shape]:
        """The values as the def takes them, and the leading dimensions that they had."""
        merged, parameters = list(values), self._definition.parameters
        leading: Shape = ()
        for position in self._inputs:
            value, parameter = values[position], parameters[position]
            shape = value.shape if type(value) is np.ndarray else _shape_of(value, parameter)
            own = _leading_of(shape, parameter)
            if position == self._inputs[0]:
                leading = own
            elif not _are_equal(own, leading):
                raise _differ(parameters[self._inputs[0]], leading, parameter, own)
            merged[position] = value if len(own) == 1 else _merge(value, parameter, shape, len(own))
        return merged, leading

    def restored(self, results: Any, leading: Shape) -> Any:
        """`results` is one array, or a tuple of them."""
        return _restored(results, self._outputs, leading)

    def call(self, function: Any, routine: Routine, values: Sequence[Any], out: Any) -> Any:
        """`function` runs the routine, and takes one leading dimension."""
        example = None
        if out is None and kinds.is_foreign(values[self._inputs[0]]) and adapter_for(routine, values, out) is None:
            values, example = kinds.foreign_views(routine, values)  # JAX's `reshape` would copy
        merged, leading = self.merged(values)
        try:
            if out is not None:
                return self.filled(function(*merged, out=self.targets(out, leading)), out, leading)
            results = self.restored(function(*merged), leading)
        except Error as error:
            explain(error, leading)
            raise
        return results if example is None else kinds.results_like(results, example)

    def targets(self, out: Any, leading: Shape) -> tuple[Any, ...]:
        """`out=` as the def takes it."""
        given, names = unpack(self._definition, out), self._definition.outputs
        targets, is_copied = list(given), False
        for position in self._outputs:
            if given[position] is not None:
                array = _plain_view(given[position])
                targets[position] = _target(array, self._definition.tensors[names[position]], leading)
                is_copied |= not _merges_in_place(array, len(leading))
        if is_copied:  # the def cannot tell what memory the copy stands for
            check_memory({name: _memory_of(item) for name, item in zip(names, given, strict=True)})
        return tuple(targets)

    def filled(self, results: Any, out: Any, leading: Shape) -> Any:
        """What a call with `out=` returns, given the results of one with its `targets`."""
        given, results = unpack(self._definition, out), self.restored(results, leading)
        results = results if len(given) > 1 else (results,)
        for position in self._outputs:
            item = given[position]
            if item is not None and not _merges_in_place(_plain_view(item), len(leading)):
                _plain_view(item)[...] = _plain_view(results[position])
        filled = tuple([results[n] if given[n] is None else given[n] for n in range(len(given))])
        return filled if len(filled) > 1 else filled[0]

    def around_pullback(self, pullback: Callable[..., Any], leading: Shape) -> Callable[..., Any]:
        """`pullback` takes a seed for each floating output, and gives a gradient for each floating input."""
        definition = self._definition
        outputs = [definition.tensors[name] for name in definition.outputs]
        seeded = [Parameter(f"d_{t.name}", t.type, t.shape) for t in outputs if t.type.is_float]
        places = _places([parameter for parameter in definition.parameters if parameter.type.is_float])

        def merged_seed(seed: Any, parameter: Parameter) -> Any:
            if not has_leading(parameter.shape):
                return seed
            shape = _shape_of(seed, parameter)
            if (own := _leading_of(shape, parameter)) != leading:
                raise _differ(definition.parameters[self._inputs[0]], leading, parameter, own)
            return _merge(seed, parameter, shape, len(leading))

        def with_leading(*seeds: Any) -> Any:
            is_complete = len(seeds) == len(seeded)
            return _restored(pullback(*(map(merged_seed, seeds, seeded) if is_complete else seeds)), places, leading)

        return with_leading


def leading_dimensions(definition: Def) -> LeadingDimensions | None:
    return LeadingDimensions(definition) if _places(definition.parameters) else None


def explain(error: Error, leading: Shape) -> None:
    """Say why an error from below speaks of other shapes or positions than the caller's."""
    if len(leading) != 1 and isinstance(error, (ShapeError, BoundsError, DivisionError)):
        note = f"the leading dimensions {leading} count here as one, of size {_product(leading)}"
        error.args = (f"{error}\n  note: {note}",)


def _places(tensors: Sequence[Parameter | Tensor]) -> list[int]:
    return [position for position, tensor in enumerate(tensors) if has_leading(tensor.shape)]


def _shape_of(value: Any, parameter: Parameter) -> Shape:
    if kinds.is_torch(value):
        kinds.check_dense(value, parameter.name)
    elif is_literal(value):
        return nested_shape(value, parameter)
    elif not isinstance(value, Spec):
        kinds.refuse_proxy(value, parameter.name)
        if isinstance(value, np.ndarray) or not (hasattr(value, "shape") and hasattr(value, "reshape")):
            name = parameter.name
            value = (
                kinds.from_foreign(value, name) if kinds.is_foreign(value) else as_array(value, name, parameter.span)
            )
    return tuple(value.shape)


def _merge(value: Any, parameter: Parameter, shape: Shape, count: int) -> Any:
    """With its first `count` dimensions as one. It is a view wherever its strides allow."""
    if isinstance(value, Spec):
        return Spec((_product(shape[:count]), *shape[count:]), value.dtype)
    if is_literal(value) and not (isinstance(value, np.generic) and parameter.type is Type.NUM):
        items = [value]
        for _ in range(count):
            items = [element for item in items for element in item]
        return items
    return _reshaped(value, (math.prod(shape[:count]), *shape[count:]))


def _restored(results: Any, places: Sequence[int], leading: Shape) -> Any:
    if len(leading) == 1:
        return results
    arrays = list(results) if isinstance(results, tuple) else [results]
    for position in places:
        shape = (*leading, *arrays[position].shape[1:])
        if len(shape) > MAX_RANK:
            message = f"with its `...`, output {position} would have rank {len(shape)}; the limit is {MAX_RANK}"
            raise LimitError(message, hint="merge some of the arguments' leading dimensions")
        arrays[position] = _reshaped(arrays[position], shape)
    return tuple(arrays) if isinstance(results, tuple) else arrays[0]


def _reshaped(array: Any, shape: Shape) -> Any:
    if kinds.is_torch(array):
        return array.reshape(shape)
    if isinstance(array, (np.ndarray, np.generic)):
        return np.asarray(array).reshape(shape)
    if hasattr(array, "reshape"):
        return array.reshape(shape)
    return kinds.to_kind_of(kinds.from_foreign(array).reshape(shape), array)


def _product(sizes: Shape) -> int | Dynamic:
    if not any(isinstance(size, Dynamic) for size in sizes):
        return int(math.prod(sizes))
    return Dynamic(math.prod(size.typical_or(DEFAULT_TYPICAL) if isinstance(size, Dynamic) else size for size in sizes))


def _are_equal(first: Shape, second: Shape) -> bool:
    """Two Dynamics may have different typical sizes."""
    if len(first) != len(second):
        return False
    for axis in range(len(first)):
        if first[axis] != second[axis] and not (isinstance(first[axis], Dynamic) and isinstance(second[axis], Dynamic)):
            return False
    return True


def _plain_view(item: Any) -> Any:
    """An item of `out=` as something with strides."""
    if kinds.is_torch(item):
        return item
    if kinds.is_traced(item):
        raise ArgumentError(
            "out= cannot be one of JAX's arrays, which never change", hint="drop out=, and use the result"
        )
    view = kinds.gpu_view(item)
    return view if isinstance(view, DeviceArray) else as_array(item, "out", None)


def _memory_of(item: Any) -> NDArray | DeviceArray | None:
    if kinds.is_torch(item):
        return adapters.torch.memory_of(item)  # type: ignore[no-any-return]
    return None if item is None else _plain_view(item)


def _merges_in_place(array: Any, count: int) -> bool:
    strides = array.stride() if kinds.is_torch(array) else array.strides
    axes = [axis for axis in range(count) if array.shape[axis] != 1]
    return all(strides[outer] == strides[inner] * array.shape[inner] for outer, inner in itertools.pairwise(axes))


def _target(array: Any, output: Tensor, leading: Shape) -> Any:
    """What the def writes in place of an item of `out=`: a view, or else a copy that is written back."""
    shape, rank = tuple(array.shape), len(output.shape) - 1
    if len(shape) != len(leading) + rank or shape[: len(leading)] != leading:
        raise ShapeError(
            f"out= has the shape {shape}, but {_declared(output)} needs {leading} for its `...`",
            output.span,
            hint=f"pass an array of rank {len(leading) + rank} that starts with those dimensions",
        )
    return array.reshape((math.prod(leading), *shape[len(leading) :]))


def _declared(tensor: Parameter | Tensor) -> str:
    return f"{tensor.name}({', '.join(map(brief, tensor.shape))})"


def _leading_of(shape: Shape, parameter: Parameter) -> Shape:
    rank = len(parameter.shape) - 1
    if len(shape) >= rank:
        return shape[: len(shape) - rank]
    raise ShapeError(
        f"{parameter.name} must have rank {rank} or more, but has rank {len(shape)}",
        parameter.span,
        f"{_declared(parameter)} has the shape {tuple(shape)}",
        "pass an array with a dimension for each size after the `...`",
    )


def _differ(first: Parameter, leading: Shape, second: Parameter, other: Shape) -> ShapeError:
    return ShapeError(
        f"`...` is {tuple(leading)} in {first.name}, but {tuple(other)} in {second.name}",
        second.span,
        hint="`...` stands for the same dimensions throughout a call: nothing is broadcast",
    )
