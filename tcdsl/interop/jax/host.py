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
from tcdsl.interop.jax.calls import Argument, Array, Call, shown
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.support.errors import BoundsError, DeviceError, DivisionError


def run_eagerly(*operands: Array, call: Call) -> list[Array]:
    """As under a bare `jax.grad`. An executable for each call would take XLA longer than the kernel takes tcdsl."""
    placed = [x for x in operands if isinstance(x, jax.Array)]
    for platform in {device.platform for x in placed for device in x.devices()} - {"cpu"}:
        raise not_on_cpu(call, platform)
    place = next((_whole(x.sharding) for x in placed if x.committed), None)
    return [jax.device_put(y, place) for y in run(call, operands)]


def _whole(sharding: Any) -> Any:
    return NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def not_on_cpu(call: Call, platform: str) -> DeviceError:
    return DeviceError(
        f"{call} is being traced for {platform}, but under JAX's transformations tcdsl runs only on the CPU",
        hint='place the arrays with jax.device_put(x, jax.devices("cpu")[0]), or call it outside jit, grad and vmap',
    )


def run(call: Call, operands: Sequence[Array]) -> list[NDArray]:
    """The operands and the results have the types that JAX sees."""
    values = [_value(argument, x) for argument, x in zip(call.arguments, call.spread(operands), strict=True)]
    pairs = zip(_results(call, values), call.results, strict=True)
    return [y.astype(shown(slot.type, call.is_narrow), copy=False) for y, slot in pairs]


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
    if parent := call.parent:  # which fails in the same way, but points at the user's source
        mapped = [n for n, x in enumerate(call.arguments) if x != parent.arguments[n]]
        for item in range(len(values[mapped[0]]) if mapped else 1):
            _results(parent, [x[item, ...] if n in mapped else x for n, x in enumerate(values)])
    raise fault
