"""A call through Python and NumPy, for when XLA does not run it: with nothing to compile, or after it has failed.

run(call, [x, w])   ->  [y], all NumPy's
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tcdsl.driver import dispatch
from tcdsl.interop.jax.calls import Argument, Array, Call, Slot, shown
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.runtime.arrays import strided_zeros
from tcdsl.runtime.device.array import HOST_PLACE, Place
from tcdsl.support.errors import BoundsError, DivisionError


def run_eagerly(call: Call, operands: Sequence[Array]) -> list[Array]:
    """As under a bare `jax.grad`. An executable for each call would take XLA longer than the kernel takes tcdsl."""
    placed = [x for x in operands if isinstance(x, jax.Array)]
    place = next((_whole(x.sharding) for x in placed if x.committed), None)
    return [jax.device_put(y, place) for y in run(call, operands)]


def _whole(sharding: Any) -> Any:
    return NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def run(call: Call, operands: Sequence[Array]) -> list[NDArray]:
    """The operands and the results have the types that JAX sees."""
    pairs = zip(_results(call, _values(call, operands)), call.results, strict=True)
    return [y.astype(shown(slot.type, call.is_narrow), copy=False) for y, slot in pairs]


def repeat_parent(call: Call, operands: Sequence[Array]) -> None:
    """For a call that has failed. The one that it stands for fails in the same way, but points at the user's source."""
    _repeat_parent(call, _values(call, operands))


def repeat_on_gpu(call: Call, operands: Sequence[Array], device: int) -> None:
    """With the kernel that XLA has run, on copies, through pycuda."""
    runnable, values = call.runnable(on_gpu=True), _values(call, operands)
    for n, slot in enumerate(call.arguments):
        if isinstance(slot, Slot) and slot.data is None and n not in call.passed:
            values[n] = strided_zeros(*slot.layout, dtype_of(slot.type))
    token = HOST_PLACE.set(Place(device))
    try:
        runnable.run(values, [allocate() for allocate in runnable.allocators])
    finally:
        HOST_PLACE.reset(token)


def _values(call: Call, operands: Sequence[Array]) -> list[NDArray | int]:
    return [_value(argument, x) for argument, x in zip(call.arguments, call.spread(operands), strict=True)]


def _value(argument: Argument, operand: Array | None) -> NDArray | int:
    if isinstance(argument, int):
        return argument
    dtype = dtype_of(argument.type)
    if argument.data is not None:
        return np.frombuffer(argument.data, dtype).reshape(argument.shape)
    if operand is None:
        return np.broadcast_to(np.zeros((), dtype), argument.shape)
    # In the slot's order, as the results follow it.
    stored = np.asarray(np.asarray(operand).transpose(argument.order), dtype, order="C")
    return stored.transpose(np.argsort(argument.order))


def _results(call: Call, values: Sequence[Any]) -> Sequence[NDArray]:
    try:
        results = dispatch.call(call.routine, values, None)
        return results if isinstance(results, tuple) else (results,)
    except (BoundsError, DivisionError) as error:
        fault = error
    _repeat_parent(call, values)
    raise fault


def _repeat_parent(call: Call, values: Sequence[Any]) -> None:
    if parent := call.parent:
        mapped = [n for n, x in enumerate(call.arguments) if x != parent.arguments[n]]
        for item in range(len(values[mapped[0]]) if mapped else 1):
            _results(parent, [x[item, ...] if n in mapped else x for n, x in enumerate(values)])
