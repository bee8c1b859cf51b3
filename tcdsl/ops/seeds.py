"""The seed of a formula that calls `random`: the caller's, or the next from the generator of the arrays' library.

seed_for((tensor,), None)   ->  an int64 scalar on its device, which follows `torch.manual_seed`
seed_for((ndarray,), 7)     ->  7
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.ops import dtypes, views
from tcdsl.ops.views import Array
from tcdsl.support.errors import ArgumentError, ShapeError

_LIMIT = 2**63 - 1
_JAX_HINT = "pass seed=jax.random.bits(key)"


def seed_for(arrays: tuple[Array, ...], seed: Any) -> Any:
    """A tensor if the first of the call's arrays is one, so that no value is compiled into a graph."""
    example = arrays[0]
    if seed is None:
        return _drawn(arrays)
    if isinstance(seed, int) and not isinstance(seed, bool):
        if not -_LIMIT - 1 <= seed <= _LIMIT:
            raise ArgumentError(f"seed must fit in int64, but is {seed}")
        return dtypes.filled(example, (), seed, "int64") if kinds.is_torch(example) else seed
    if not hasattr(seed, "dtype") or dtypes.name(seed) not in dtypes.INTEGERS:
        found = dtypes.name(seed) if hasattr(seed, "dtype") else repr(seed)
        hint = _JAX_HINT if kinds.is_jax(seed) else None
        raise ArgumentError(f"seed must be an integer, or an array with one, but is {found}", hint=hint)
    if seed.ndim:
        raise ShapeError(f"seed must be one integer, but its shape is {tuple(seed.shape)}")
    seed = views.as_array(np.asarray(seed) if isinstance(seed, np.generic) else seed, "seed")
    # Without 64-bit types, JAX can widen only int32. Other arrays follow, so that `jit` does not change the mask.
    return dtypes.cast(dtypes.cast(seed, "int32") if dtypes.name(seed) == "uint32" else seed, "int64")


def _drawn(arrays: tuple[Array, ...]) -> Any:
    if kinds.is_torch(arrays[0]):
        return sys.modules["torch"].randint(_LIMIT, (), device=arrays[0].device)
    if any(map(kinds.is_jax, arrays)):  # under `jit`, one that was drawn here would give every call the same mask
        raise ArgumentError("dropout needs a seed for JAX arrays, as JAX has no global generator", hint=_JAX_HINT)
    return int(np.random.randint(_LIMIT, dtype=np.int64))
