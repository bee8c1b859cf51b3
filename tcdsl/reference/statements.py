"""Loops and statements, run in order: list the points, drop those that a guard excludes, and store or accumulate.

Y(i) +=! X(k) where i in 0:2, k in 0:i+1     visits (i, k) = (0, 0), (1, 0), (1, 1)
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tcdsl.arith.sizes import evaluate, shape_of
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.nodes import Body, Def, Expr, Index, Loop, Read, Statement, reads, variables, walk
from tcdsl.ir.types import Type
from tcdsl.reference.conversions import cast
from tcdsl.reference.expressions import Batch
from tcdsl.reference.stores import Terms, store

_VALUES_PER_BATCH = 1 << 20  # points times nodes, which bounds the memory in use
_MAX_COUNTED_POINTS = 2**62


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
        dtype = dtype_of(types[name])
        tensors[name] = (
            tensors[name].astype(dtype, "C") if name in tensors else np.zeros(shape_of(tensor, sizes), dtype)
        )
    with np.errstate(all="ignore"):
        _Run(sizes, tensors, types).body(definition.body, {})
    return tuple(tensors[name] for name in definition.outputs)


@dataclass(frozen=True)
class _Run:
    sizes: Mapping[str, int]
    tensors: Mapping[str, NDArray]  # the written ones change in place
    types: Mapping[str, Type]

    def body(self, body: Body, turn: Mapping[str, int]) -> None:
        for item in body:
            if isinstance(item, Loop):
                self._loop(item, turn)
            else:
                self._statement(item, turn)

    def _loop(self, loop: Loop, turn: Mapping[str, int]) -> None:
        index = loop.index
        values = range(*(int(evaluate(end, {**self.sizes, **turn}, loop.span)) for end in (index.start, index.stop)))
        for value in values[::-1] if loop.is_reversed else values:
            for name in loop.locals:
                self.tensors[name][...] = 0
            self.body(loop.body, {**turn, index.name: value})

    def _statement(self, statement: Statement, turn: Mapping[str, int]) -> None:
        origin = Batch(statement, self.sizes, self.tensors, {}, turn)
        assigned = None
        if statement.keeps_rest:
            parts = [positions for _, positions in self._places(origin, *assigned_part(statement))]
            assigned = np.concatenate([np.zeros(0, np.int64), *parts])
        store(self.tensors[statement.target], self.types[statement.target], statement, self._terms(origin), assigned)

    def _terms(self, origin: Batch) -> Iterator[Terms]:
        statement = origin.statement
        left = variables(*statement.subscripts)
        for batch, positions in self._places(origin, statement.indices, statement.guards):
            reduced = [values for name, values in batch.points.items() if name not in left]
            yield Terms(positions, batch.evaluate(statement.value), reduced)

    def _places(
        self, origin: Batch, indices: Sequence[Index], guards: Sequence[Expr]
    ) -> Iterator[tuple[Batch, NDArray]]:
        """The points that pass the guards, and the position of each one's element in the flattened target."""
        statement = origin.statement
        left = Read(statement.target, statement.subscripts, self.types[statement.target])
        nodes = sum(1 for _ in walk(left, statement.value, *guards))
        for batch in _points(origin, indices, max(_VALUES_PER_BATCH // nodes, 256)):
            for guard in guards:
                batch = batch.where(guard)
            batch.evaluate(left)  # checks the left subscripts
            positions = np.zeros(batch.count, np.int64)
            for subscript, size in zip(statement.subscripts, self.tensors[statement.target].shape, strict=True):
                positions = positions * size + batch.evaluate(subscript).astype(np.int64)
            yield batch, positions


def _points(outer: Batch, indices: Sequence[Index], limit: int) -> Iterator[Batch]:
    """Extend each point of `outer` by all values of `indices`, in order and at most `limit` at a time."""
    if not indices:
        yield outer
        return
    if not outer.points and any(_is_always_empty(index, outer) for index in indices):
        return  # at once, however long the other ranges are
    index = indices[0]
    starts, stops = (_as_index(outer.evaluate(bound)) for bound in (index.start, index.stop))
    for parent, values in _ranges(starts, stops, limit):
        points = {name: coordinates[parent] for name, coordinates in outer.points.items()}
        yield from _points(replace(outer, points={**points, index.name: values}), indices[1:], limit)


def _as_index(bounds: NDArray) -> NDArray:
    return cast(np.minimum(bounds, Type.INDEX.limits[1]) if bounds.dtype == np.uint64 else bounds, Type.INDEX)


def _ranges(starts: NDArray, stops: NDArray, limit: int) -> Iterator[tuple[NDArray, NDArray]]:
    """The values of all the ranges, `limit` at a time, with the number of the range that each is in."""
    if np.maximum(stops.astype(np.float64) - starts, 0).sum() > _MAX_COUNTED_POINTS:
        for number, start, stop in zip(itertools.count(), starts.tolist(), stops.tolist()):
            for first in range(start, stop, limit):
                count = min(limit, stop - first)
                yield np.full(count, number), first + np.arange(count)
        return
    ends = np.cumsum(np.where(stops > starts, stops - starts, 0))
    for first in range(0, ends[-1], limit):
        serial = np.arange(first, min(first + limit, ends[-1]))
        parent = np.searchsorted(ends, serial, side="right")
        yield parent, stops[parent] - (ends[parent] - serial)


def _is_always_empty(index: Index, batch: Batch) -> bool:
    own = {other.name for other in batch.statement.indices}
    if reads(index.start, index.stop) or not own.isdisjoint(variables(index.start, index.stop)):
        return False
    return bool(batch.evaluate(index.stop) <= batch.evaluate(index.start))
