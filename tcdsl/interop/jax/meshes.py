"""Arrays on several devices. Inside `shard_map`, an array's type says along which axes of the mesh it *varies*.

x varies along "i", and w is the same on all devices:   alike([x, w])   ->  [x, w cast to vary along "i"]

JAX's transpose of that cast sums w's gradient over the devices.
"""

from __future__ import annotations

import importlib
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
    return _resharded(x, PartitionSpec()) if any(jax.typeof(x).sharding.spec) else x


def defers_a_sum(x: Array) -> bool:
    """Does each device hold only a term of it, or is it to get such a gradient? Older releases have no such arrays."""
    aval = jax.typeof(x)
    spec, manual = aval.sharding.spec, getattr(aval, "manual_axis_type", None)
    return any(getattr(*place, None) for place in ((spec, "unreduced"), (spec, "reduced"), (manual, "unreduced")))


def split_like_batch(x: Array, axis: Any) -> Array:
    """A stack of results, along the explicit axes that `vmap`'s batch is sharded on."""
    return _resharded(x, PartitionSpec(axis.explicit_mesh_axis)) if axis.explicit_mesh_axis else x


def _resharded(x: Array, spec: Any) -> Array:
    home = jax.sharding if hasattr(jax.sharding, "reshard") else importlib.import_module("jax.experimental.shard")
    return home.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, spec))


def is_shard(aval: Any) -> bool:
    """Is it one device's part of a program that several run?"""
    return bool(aval.sharding.mesh.manual_axes) and aval.sharding.mesh.size > 1


def aval_beside(operands: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """The type of a result, for those of operands that are `alike`."""
    example = next((x for x in operands if not x.sharding.mesh.empty), None)
    if example is None:
        return jax.core.ShapedArray(shape, dtype)
    sharding = NamedSharding(example.sharding.mesh, PartitionSpec(*[None] * len(shape)))
    return example.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
