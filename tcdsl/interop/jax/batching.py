"""A call under `jax.vmap`, as one call of the def with a batch index added.

over_items(call, [xs, w], (1, None), axis)   ->  [ys], stacked along dimension 0
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.interpreters import batching

from tcdsl.driver.derived import batched
from tcdsl.interop.jax import meshes
from tcdsl.interop.jax.calls import Array, Call, Slot, plan
from tcdsl.interop.jax.primitive import apply, call_p
from tcdsl.support.errors import BoundsError, DivisionError, LimitError


def over_items(
    call: Call, values: Sequence[Array | None], dims: Sequence[int | None], axis: Any
) -> tuple[list[Array], list[int | None]]:
    """`dims` has the dimension that holds each value's batch, or None. It gives the results, and that of each."""
    mapped = {n: dim for n in call.passed if (dim := dims[n]) is not None}
    if not mapped:
        return apply(call, [x if dims[n] is None else None for n, x in enumerate(values)]), [None] * len(call.results)
    values = [jax.numpy.moveaxis(x, mapped[n], 0) if n in mapped else x for n, x in enumerate(values)]
    arguments = [
        _stacked(call.slot(n), axis.size, mapped[n]) if n in mapped else x for n, x in enumerate(call.arguments)
    ]
    try:
        routine = batched(call.routine, call.names(list(mapped)), call.num)
        whole = plan(routine, call.num, arguments, call.is_narrow, call, call.linear)
        whole.runnable()
    except (BoundsError, DivisionError, LimitError):
        # Item by item, a def at the limits still fits them, and an error points at the user's source.
        items = dict(zip(mapped, meshes.alike([values[n] for n in mapped]), strict=True))
        results = jax.lax.map(lambda item: apply(call, [item.get(n, x) for n, x in enumerate(values)]), items)
    else:
        results = apply(whole, values)
    return [meshes.split_like_batch(y, axis) for y in results], [0] * len(results)


def _stacked(item: Slot, size: int, dim: int) -> Slot:
    """With the batch as its first dimension, though in memory it stays where a row-major array has it."""
    order = [axis + 1 for axis in item.order]
    order.insert(dim if order == sorted(order) else 0, 0)
    return replace(item, shape=(size, *item.shape), order=tuple(order))


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    return over_items(call, call.spread(operands), call.spread(dims), axis)


batching.fancy_primitive_batchers[call_p] = _batch
