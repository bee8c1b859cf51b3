"""A call under `vmap`, as one call of the def with a batch index added.

over_items(apply, f, [xs, w], (0, None), 8)   ->  (ys,), stacked along dimension 0
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch

from tcdsl.driver.derived import batched
from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch.shapes import empty_results
from tcdsl.interop.pytorch.tensors import Tensor, Values, inputs_of, num_of
from tcdsl.support.errors import BoundsError, DivisionError, LimitError

Apply = Callable[[Routine, Values], tuple[Tensor, ...]]

_is_old_batch = torch._C._functorch.is_legacy_batchedtensor


def over_items(
    apply: Apply, routine: Routine, values: Values, dims: Sequence[int | None], size: int
) -> tuple[Tensor, ...]:
    """`dims` has the dimension that holds each value's batch, or None."""
    pairs = list(zip(values, dims, strict=True))
    item = [x if dim is None else x.new_empty(()).expand(x.shape[:dim] + x.shape[dim + 1 :]) for x, dim in pairs]
    results = empty_results(routine, item)  # checks the shapes as the user's def has them
    if size == 0:
        return tuple([y.new_empty((0, *y.shape)) for y in results])
    inputs = inputs_of(routine, [dim is not None for dim in dims])
    # Item by item, a def at the limits still fits them, and an error points at the user's source.
    with contextlib.suppress(BoundsError, DivisionError, LimitError):
        whole = batched(routine, inputs, num_of(routine, values))
        return apply(whole, [x if dim is None else x.movedim(dim, 0) for x, dim in pairs])
    items = zip(*[[x] * size if dim is None else x.unbind(dim) for x, dim in pairs], strict=True)
    return tuple(map(torch.stack, zip(*[apply(routine, item) for item in items], strict=True)))


def has_old_batches(values: Values) -> bool:
    """`is_grads_batched=True` and `vectorize=True` still use the vmap before `torch.func`, which takes no rules."""
    return any(isinstance(x, torch.Tensor) and _is_old_batch(x) for x in values)


def over_old_batches(apply: Apply, routine: Routine, values: Values) -> tuple[Tensor, ...]:
    level = torch._C._vmapmode_decrement_nesting() + 1
    try:
        dims = [0 if has_old_batches([x]) else None for x in values]
        # One that is batched only by an outer vmap gets a dimension of size 1.
        bare = {n: torch._remove_batch_dim(values[n], level, 1, 0) for n, dim in enumerate(dims) if dim is not None}
        (size,) = torch.broadcast_shapes(*[x.shape[:1] for x in bare.values()])
        whole = [bare[n].expand(size, *x.shape) if n in bare else x for n, x in enumerate(values)]
        results = over_items(apply, routine, whole, dims, size)
    finally:
        torch._C._vmapmode_increment_nesting()
    return tuple([torch._add_batch_dim(y, 0, level) for y in results])
