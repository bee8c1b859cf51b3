"""Statements, run in order: list the points, drop those that a guard excludes, and store or accumulate.

Y(i) +=! X(k) where i in 0:2, k in 0:i+1     visits (i, k) = (0, 0), (1, 0), (1, 1)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tcdsl.arith.sizes import shape_of
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.tensor.nodes import Def, Index, Read, Reduction, Statement, variables, walk
from tcdsl.ir.types import Type
from tcdsl.reference.conversions import cast
from tcdsl.reference.expressions import Batch

_VALUES_PER_BATCH = 1 << 20  # points times nodes, which bounds the memory in use

_COMBINE: dict[Reduction, np.ufunc] = {
    Reduction.SUM: np.add,
    Reduction.PRODUCT: np.multiply,
    Reduction.MIN: np.minimum,
    Reduction.MAX: np.maximum,
}


def interpret(definition: Def, sizes: Mapping[str, int], arrays: Mapping[str, NDArray]) -> tuple[NDArray, ...]:
    """The outputs of a def whose `num` is bound.

    `sizes` has the sizes and static scalars. `arrays` has the other inputs, and the starting values of
    outputs that accumulate onto out=. None of them is changed.
    """
    tensors = dict(arrays)
    types = {
        name: Type.FLOAT32 if definition.holds_unrounded(name) else t.type for name, t in definition.tensors.items()
    }
    for name, tensor in definition.tensors.items():
        if name not in tensors:
            tensors[name] = np.zeros(shape_of(tensor, sizes), dtype_of(types[name]))
    with np.errstate(all="ignore"):
        for statement in definition.statements:
            tensors[statement.target] = _run(statement, types[statement.target], sizes, tensors)
    return tuple(tensors[name] for name in definition.outputs)


def _run(statement: Statement, type: Type, sizes: Mapping[str, int], tensors: Mapping[str, NDArray]) -> NDArray:
    """The target's new contents."""
    old = tensors[statement.target]
    reduction = statement.reduction
    working = Type.FLOAT64 if reduction and type.is_float else type
    new = old.astype(dtype_of(working), order="C").reshape(-1)
    if reduction and statement.reset:
        new[:] = reduction.identity(type).value

    left = Read(statement.target, statement.subscripts, type)
    nodes = sum(1 for _ in walk(left, statement.value, *statement.guards))
    limit = max(_VALUES_PER_BATCH // nodes, 256)
    for batch in _points(Batch(statement, sizes, tensors, {}), statement.indices, limit):
        for guard in statement.guards:
            batch = batch.where(guard)
        batch.evaluate(left)  # checks the left subscripts
        positions = np.zeros(batch.count, np.int64)
        for subscript, size in zip(statement.subscripts, old.shape, strict=True):
            positions = positions * size + batch.evaluate(subscript).astype(np.int64)
        values = cast(batch.evaluate(statement.value), working)
        if reduction:
            _COMBINE[reduction].at(new, positions, values)
        else:
            new[positions] = values
    return cast(new, type).reshape(old.shape)


def _points(outer: Batch, indices: Sequence[Index], limit: int) -> Iterator[Batch]:
    """Extend each point of `outer` by all values of `indices`, in order and at most `limit` at a time."""
    if not indices:
        yield outer
        return
    if not outer.points and any(_is_always_empty(index, outer) for index in indices):
        return  # at once, however long the other ranges are
    index = indices[0]
    starts, stops = (outer.evaluate(bound).astype(np.int64) for bound in (index.start, index.stop))
    lengths = np.maximum(stops - starts, 0)
    ends = np.cumsum(lengths)
    for first in range(0, ends[-1], limit):
        serial = np.arange(first, min(first + limit, ends[-1]))
        parent = np.searchsorted(ends, serial, side="right")
        points = {name: values[parent] for name, values in outer.points.items()}
        points[index.name] = stops[parent] - (ends[parent] - serial)
        yield from _points(replace(outer, points=points), indices[1:], limit)


def _is_always_empty(index: Index, batch: Batch) -> bool:
    own = {other.name for other in batch.statement.indices}
    return own.isdisjoint(variables(index.start, index.stop)) and bool(
        batch.evaluate(index.stop) <= batch.evaluate(index.start)
    )
