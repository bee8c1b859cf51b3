"""A call on NumPy's arrays or a GPU's: find the prepared call that fits the values, and run it.

call(routine, [x, w, 2], out=None)   ->  the outputs

A repeated call costs one look-up by its arguments' shapes, strides and dtypes. Only arguments that
passed every check unchanged are remembered that way, so a hit needs no check.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tcdsl.driver.arguments import Argument, convert_to_run
from tcdsl.driver.outputs import check_out, unpack
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.routine import PREPARED, Routine
from tcdsl.ir.dtypes import NDArray
from tcdsl.runtime.arrays import compact, element_strides, is_addressable
from tcdsl.runtime.device.array import Place, common_place, layout_of
from tcdsl.support.errors import DeviceError

Key = tuple[Any, ...]

_ndarray = np.ndarray
_find = PREPARED.get


def key_of(routine: Routine, values: Sequence[Any]) -> Key | None:
    """None unless all are plain NumPy arrays and ints."""
    key: list[Any] = [routine.handle]  # the routine itself would keep its derivatives alive
    for value in values:
        if type(value) is _ndarray:
            key += value.shape, value.strides, value.dtype
        elif type(value) is int:
            key.append(value)
        else:
            return None
    return tuple(key)


def call(routine: Routine, values: Sequence[Any], out: Any, key: Key | None = None) -> Any:
    if out is not None and key:
        return _call_with_out(routine, values, out, key)
    prepared = _find(key)
    if prepared is None:
        place = None if key else place_of(routine, values, out)
        values, prepared = prepare(routine, values, place)
        if place:
            return _call_into(routine, prepared, values, out, place)
    if out is not None or prepared.updated:
        return _call_into(routine, prepared, values, out)
    if len(prepared.allocators) == 1:
        result = prepared.allocators[0]()
        prepared.run(values, (result,))
        return result
    results = tuple([allocate() for allocate in prepared.allocators])
    prepared.run(values, results)
    return results


def place_of(routine: Routine, values: Sequence[Any], out: Any = None) -> Place | None:
    """The GPU that the arrays are on, if they are on one."""
    named = [(p.name, value) for p, value in zip(routine.definition.parameters, values, strict=True) if not p.static]
    place = common_place(named + [("out=", item) for item in (out if isinstance(out, tuple) else (out,))])
    if place and not routine.is_cuda and (routine.fixed or routine.target != "cpu"):
        message = f"the arguments are on cuda:{place.device}, but this kernel was compiled for {routine.target}"
        raise DeviceError(message, hint='compile it with target="cuda", or move them to the CPU')
    return place


def prepare(routine: Routine, values: Sequence[Any], place: Place | None = None) -> tuple[list[Argument], PreparedCall]:
    """The values as the code takes them, and the call for those."""
    arguments, num = convert_to_run(routine.definition.parameters, values, routine.num)
    key: Key | None
    if place:
        key = (routine.handle, "cuda", *[x if type(x) is int else (x.shape, x.strides, x.dtype) for x in arguments])
    else:
        if routine.is_cuda:  # gaps would be copied to the GPU too
            arguments = [x if type(x) is int else compact(x) for x in arguments]
        key = key_of(routine, arguments)
    assert key is not None
    prepared = _find(key) or PREPARED.put(key, routine.prepare(routine.signature(arguments, num, bool(place))))
    return arguments, prepared


def _call_with_out(routine: Routine, values: Sequence[Any], out: NDArray, key: Key) -> Any:
    """For one NumPy array. If one like it has been written straight into, only its address needs a check."""
    out_key = key, out.shape, out.strides, out.dtype, out.flags.writeable
    prepared = _find(out_key)
    if prepared and _is_apart(out, values):
        prepared.run(values, (out,))
        return out
    if prepared := _find(key):
        return _call_into(routine, prepared, values, out, out_key=out_key)
    values, prepared = prepare(routine, values)
    return _call_into(routine, prepared, values, out)


def _call_into(
    routine: Routine,
    dense: PreparedCall,
    values: Sequence[Any],
    out: Any,
    place: Place | None = None,
    out_key: Key | None = None,
) -> Any:
    """Write straight into `out` where that is safe; elsewhere write to a new array and copy."""
    given = unpack(dense.definition, out)
    arrays = check_out(dense, given)
    is_copied_back = routine.is_cuda and not place
    direct = {
        output.name: array
        for output, array in zip(dense.outputs, arrays, strict=True)
        if array is not None and not is_copied_back and _can_write(layout_of(array), values)
    }
    strides = dense.strides | {name: element_strides(array) for name, array in direct.items()}
    same = strides == dense.strides
    prepared = dense if same else routine.prepare(replace(dense.signature, strides=tuple(strides.items())))
    if prepared.may_stop_midway:
        prepared, direct = dense, {}
    if direct and out_key:
        PREPARED.put(out_key, prepared)

    buffers = []
    for output, array, allocate in zip(dense.outputs, arrays, dense.allocators_on(place), strict=True):
        buffers.append(direct[output.name] if output.name in direct else allocate())
        if output.name in dense.updated and output.name not in direct:
            buffers[-1][...] = array
    prepared.run(values, buffers)
    for array, buffer in zip(arrays, buffers, strict=True):
        if array is not None and array is not buffer:
            array[...] = buffer
    results = tuple([buffer if item is None else item for item, buffer in zip(given, buffers, strict=True)])
    return results[0] if len(results) == 1 else results


def _can_write(array: NDArray, values: Sequence[Any]) -> bool:
    return is_addressable(array) and _is_apart(array, [layout_of(x) for x in values if type(x) is not int])


def _is_apart(array: NDArray, values: Sequence[Any]) -> bool:
    is_owner = array.flags.owndata  # two owners are apart, which is quicker to see
    for value in values:
        if type(value) is int or (is_owner and value is not array and value.flags.owndata):
            continue
        if np.may_share_memory(array, value):
            return False
    return True
