"""The `out=` argument: checked in full before anything is written.

check_out(call, (y, None))   ->  [y, None]     None asks for a new array
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tcdsl.driver.arguments import as_array
from tcdsl.driver.bound import Call
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.tensor.leading import ELLIPSIS, has_leading
from tcdsl.ir.tensor.nodes import Def, Tensor
from tcdsl.runtime.arrays import overlaps_itself
from tcdsl.runtime.device.array import DeviceArray, layout_of
from tcdsl.support.errors import ArgumentError, ShapeError
from tcdsl.support.spelling import counted


def unpack(definition: Def, out: Any) -> Sequence[Any]:
    """One item for each output."""
    names = definition.outputs
    given = (None,) * len(names) if out is None else out if isinstance(out, tuple) else (out,)
    if len(given) != len(names):
        raise ArgumentError(
            f"{definition.name} has {counted(len(names), 'output')}, but out= has {len(given)}",
            hint=f"pass out=({', '.join(names)}), a tuple" if len(names) > 1 else "pass one array",
        )
    return given


def check_out(call: Call, given: Sequence[Any]) -> list[Any]:
    outputs = call.prepared.outputs
    arrays = [_check(call, t, layout[0], y) for t, layout, y in zip(outputs, call.layouts, given, strict=True)]
    check_memory({t.name: array for t, array in zip(outputs, arrays, strict=True)})
    return arrays


def check_memory(arrays: Mapping[str, NDArray | DeviceArray | None]) -> None:
    """Each element of these outputs must have a place of its own that can be written."""
    present = [(name, layout_of(array)) for name, array in arrays.items() if array is not None]
    for name, layout in present:
        if overlaps_itself(layout):
            message = f"the out= array for {name} has elements that share memory, as a broadcast one does"
            raise ArgumentError(message, hint=_make_one(layout.dtype.name, layout.shape))
        if not layout.flags.writeable:
            message = f"the out= array for {name} is read-only"
            raise ArgumentError(message, hint=_make_one(layout.dtype.name, layout.shape))
    for (first, a), (second, b) in itertools.combinations(present, 2):
        if np.shares_memory(a, b):
            message = f"the out= arrays for {first} and {second} share elements, which cannot hold both"
            raise ArgumentError(message, hint="pass a separate array for each output")


def _check(call: Call, output: Tensor, shape: tuple[int, ...], value: Any) -> NDArray | DeviceArray | None:
    if value is None:
        if output.name in call.updated:
            raise missing_start(call.prepared.definition, output.name)
        return None
    array = value if isinstance(value, DeviceArray) else as_array(value, "out", None)
    check_fits(output, (output.type.value, shape), (array.dtype.name, array.shape))
    return array


def check_fits(output: Tensor, wanted: tuple[str, tuple[int, ...]], found: tuple[str, tuple[int, ...]]) -> None:
    """Each pair is the name of a type, and a shape."""
    if found == wanted:
        return
    hint = _make_one(*wanted)
    if has_leading(output.shape):  # the caller's array has another rank
        hint = f"pass a {wanted[0]} array of the shape ({', '.join([ELLIPSIS, *map(str, wanted[1][1:])])})"
    if found[0] != wanted[0]:
        message = f"out= must be {wanted[0]} to hold {output.name}, but is {found[0]}"
        raise ArgumentError(message, output.span, hint=hint)
    message = f"out= must have the shape {wanted[1]} to hold {output.name}, but has {found[1]}"
    raise ShapeError(message, output.span, hint=hint)


def _make_one(type: str, shape: tuple[int, ...]) -> str:
    return f'pass an array such as numpy.zeros({shape}, "{type}")'


def missing_start(definition: Def, name: str) -> ArgumentError:
    statement = next(s for s in definition.statements if s.target == name)
    assert statement.reduction is not None
    op = f"{statement.reduction.value}="
    return ArgumentError(
        f"{op} accumulates onto {name}, which has no starting values",
        statement.span,
        hint=f"write {op}! to start afresh, or pass the starting values as out=",
    )
