"""Arrays on several devices. Inside `shard_map`, an array's type says along which axes of the mesh it *varies*.

x varies along "i", and w is the same on all devices:   alike([x, w])   ->  [x, w cast to vary along "i"]

JAX's transpose of that cast sums w's gradient over the devices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tcdsl.interop.jax.calls import Array


def varying_axes(*avals: Any) -> frozenset[Any]:
    # JAX 0.10 moved them.
    return frozenset().union(*[x.manual_axis_type.varying if hasattr(x, "manual_axis_type") else x.vma for x in avals])


def varied(x: Array, axes: frozenset[Any]) -> Array:
    missing = tuple(sorted(axes - varying_axes(jax.typeof(x)), key=str))
    if not missing:
        return x
    return jax.lax.pcast(x, missing, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary(x, missing)


def alike(arrays: Sequence[Array]) -> list[Array]:
    """Each is whole on its device, and they vary along the same axes."""
    axes = varying_axes(*map(jax.typeof, arrays))
    return [varied(_whole(x), axes) for x in arrays]


def _whole(x: Array) -> Array:
    """Along explicit axes. XLA gathers an array that it has sharded by itself."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))


def aval_beside(operands: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """The type of a result, for those of operands that are `alike`."""
    example = next((x for x in operands if not x.sharding.mesh.empty), None)
    if example is None:
        return jax.core.ShapedArray(shape, dtype)
    sharding = NamedSharding(example.sharding.mesh, PartitionSpec(*[None] * len(shape)))
    return example.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
