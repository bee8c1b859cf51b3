"""Recognises a nest as a matrix product, by which reads use which indices.

    O[n, m, x] = sum over c, k of I[n, c, x + k] * W[m, c, k]      ->      rows m, columns n x, depth c k

Rows and columns are the two *sides* of the result, and the reduced indices are its *depth*. A *source* is a part of
the term that uses only one side, like `W[m, c, k]`, so a tile computes it once for the whole of the other side.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tcdsl.arith.affine import Form, at_least_zero, coefficients, expr_of, form_of, indices_of, is_linear
from tcdsl.arith.extents import Extent, product, typical_count, volume
from tcdsl.arith.logic import TRUE, conjunction, conjuncts
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr, Reduction, Select, rewrite, walk
from tcdsl.ir.types import Type
from tcdsl.schedule.common.operands import at_typical_strides

ROWS, COLUMNS = 0, 1

# Below these, a tile shares too little to pay for its barriers.
_MIN_SIDE = 4
_MIN_DEPTH = 8
_MIN_VOLUME = 4096
_MAX_SOURCES = 4


@dataclass(frozen=True)
class Merged:
    """Indices counted as one number, the last of them fastest."""

    indices: tuple[str, ...]
    extents: tuple[Extent, ...]

    @functools.cached_property
    def size(self) -> Extent:
        return volume(self.extents)

    @functools.cached_property
    def weights(self) -> dict[str, Extent]:
        return {index: product(self.extents[place + 1 :]) for place, index in enumerate(self.indices)}

    @functools.cached_property
    def typical_extents(self) -> tuple[int, ...]:
        return tuple(map(typical_count, self.extents))

    @functools.cached_property
    def typical_size(self) -> int:
        return math.prod(self.typical_extents)


def merged(nest: FlatNest, indices: Iterable[str]) -> Merged:
    names = tuple(indices)
    return Merged(names, tuple(nest.extents[index] for index in names))


@dataclass(frozen=True)
class TileSource:
    """A matrix with one side of the tile and the depth. It holds 0 wherever a guard or its condition fails."""

    expr: Expr
    side: int
    guards: tuple[Form, ...] = ()
    condition: Expr = TRUE

    @functools.cached_property
    def elements(self) -> list[Element]:
        return elements_of(self.expr, self.condition)

    @property
    def name(self) -> str:
        return next((element.array for element in self.elements), "mask")

    def staged(self, tensor_type: Type | None) -> Expr:
        """What its tile holds: tensor cores take 16-bit values as they are."""
        return self.expr.operands[0] if tensor_type and tensor_type.bytes == 2 else self.expr


@dataclass(frozen=True)
class Contraction:
    nest: FlatNest
    batch: Merged
    sides: tuple[Merged, Merged]  # the target runs along the columns, if along either
    reduction: Reduction
    sources: tuple[TileSource, ...]
    term: Expr | None = None  # over the sources and `held`; None in a sum of the two sources' products
    held: tuple[Expr, ...] = ()  # the parts of the term that are the same at every depth

    @property
    def outputs(self) -> Extent:
        return self.batch.size * self.sides[ROWS].size * self.sides[COLUMNS].size

    @property
    def may_spoil(self) -> bool:
        """Whether the 0 that stands for a failed guard can meet an infinity from the other side."""
        masks = {(source.guards, source.condition) for source in self.sources}
        return len(masks) > 1 and self.nest.value.type.is_float

    @property
    def factor_type(self) -> Type | None:
        """In a float32 sum of products that tensor cores may round, the 16-bit type of both factors, or float32."""
        if self.term is not None or self.nest.value.type is not Type.FLOAT32 or self.nest.is_compared:
            return None
        types = {source.expr.operand.type if isinstance(source.expr, Cast) else None for source in self.sources}
        return types.pop() if types in ({Type.FLOAT16}, {Type.BFLOAT16}) else Type.FLOAT32


def elements_of(*roots: Expr) -> list[Element]:
    return [node for node in walk(*roots) if isinstance(node, Element)]


def strides_of(element: Element) -> dict[str, int]:
    """The typical ones, for costs and orders."""
    return coefficients(at_typical_strides(form_of(element.offset)))


def by_falling_stride(indices: Iterable[str], strides: Mapping[str, int]) -> list[str]:
    return sorted(indices, key=lambda index: -abs(strides.get(index, math.inf)))


def tests_of(nest: FlatNest, is_outer: bool) -> list[Expr]:
    """The guards and conditions that hold or fail for a whole total, or else the others."""
    tests = [*map(at_least_zero, nest.guards), *conjuncts(nest.condition)]
    return [test for test in tests if test is not TRUE and nest.is_outer(test) == is_outer]


def as_contraction(nest: FlatNest) -> Contraction | None:
    """None if no two reads span a matrix that is worth its tiles."""
    reads = elements_of(nest.value, nest.condition)
    is_update = any(read.array == nest.written for read in reads)
    if nest.reduction is None or nest.ordered or nest.ragged or nest.is_grouped or is_update:
        return None
    if nest.count(nest.reduced) < _MIN_DEPTH or nest.volume < _MIN_VOLUME or not _fits(nest.value.type):
        return None
    moving = [read for read in reads if not nest.is_outer(read)][: 2 * _MAX_SOURCES]
    pairs = [_sides(nest, first, second) for first, second in itertools.combinations(moving, 2)]
    for sides in sorted(pairs, key=lambda sides: -min(side.typical_size for side in sides)):
        if min(side.typical_size for side in sides) >= _MIN_SIDE:
            batch = merged(nest, (i for i in nest.left if all(i not in side.indices for side in sides)))
            if found := _product(nest, batch, sides) or _general(nest, nest.reduction, batch, sides):
                return found
    return None


def _fits(type: Type) -> bool:
    return type is not Type.INDEX and type.bytes >= 4


def _sides(nest: FlatNest, first: Element, second: Element) -> tuple[Merged, Merged]:
    stored = strides_of(nest.target)

    def side(own: Element, other: Element) -> Merged:
        indices = [index for index in nest.left if index in indices_of(own) - indices_of(other)]
        strides = strides_of(own)
        is_near = any(abs(strides.get(index, 0)) == 1 for index in indices)
        return merged(nest, by_falling_stride(indices, strides if is_near else stored))

    def nearest(side: Merged) -> float:
        return min((abs(stored.get(index, math.inf)) for index in side.indices), default=math.inf)

    columns, rows = sorted((side(first, second), side(second, first)), key=nearest)
    return rows, columns


def _homes(expr: Expr, sides: Sequence[Merged]) -> list[int]:
    """The sides that can compute `expr` alone."""
    return [side for side in (ROWS, COLUMNS) if indices_of(expr).isdisjoint(sides[1 - side].indices)]


def _product(nest: FlatNest, batch: Merged, sides: tuple[Merged, Merged]) -> Contraction | None:
    if nest.reduction is not Reduction.SUM or not isinstance(nest.value, Binary) or nest.value.op != "*":
        return None
    factors = sorted(nest.value.operands, key=lambda factor: _homes(factor, sides))
    tests = tests_of(nest, is_outer=False)
    if [_homes(factor, sides) for factor in factors] != [[ROWS], [COLUMNS]] or not all(_homes(t, sides) for t in tests):
        return None
    linear = {at_least_zero(guard): guard for guard in nest.guards if is_linear(guard)}
    sources = []
    for side, factor in enumerate(factors):
        own = [test for test in tests if side in _homes(test, sides)]
        guards = tuple(linear[test] for test in own if test in linear)
        sources.append(TileSource(factor, side, guards, conjunction(test for test in own if test not in linear)))
    return Contraction(nest, batch, sides, Reduction.SUM, tuple(sources))


def _general(nest: FlatNest, reduction: Reduction, batch: Merged, sides: tuple[Merged, Merged]) -> Contraction | None:
    """No value is neutral in an arbitrary term, so its guards are staged as flags."""
    tests = sorted(tests_of(nest, is_outer=False), key=lambda test: _homes(test, sides))
    if tests and nest.is_compared:  # a selected product is rounded before it is added, and in other schedules not
        return None
    term = nest.value
    for _, alike in itertools.groupby(tests, key=lambda test: _homes(test, sides)):
        term = Select(conjunction(alike), term, reduction.identity(term.type), term.type)
    held: list[Expr] = []
    staged: dict[Expr, TileSource] = {}
    pending, seen = [term], set()
    while pending:
        if (node := pending.pop()) in seen or isinstance(node, Const):
            continue
        seen.add(node)
        if node.type is Type.INDEX:
            return None
        if nest.is_outer(node):
            held.append(node)
        elif homes := _homes(node, sides):
            staged[node] = TileSource(Cast(node, Type.INT32) if node.type is Type.BOOL else node, homes[0])
        elif isinstance(node, Element):
            return None
        else:
            pending += reversed(node.operands)
    sources = tuple(dict.fromkeys(staged.values()))
    if len(sources) + len(held) > _MAX_SOURCES or not all(_fits(source.expr.type) for source in sources):
        return None
    return Contraction(nest, batch, sides, reduction, sources, term, tuple(held))


def with_bounds(expr: Expr, bounds: Sequence[Form]) -> Expr:
    """`expr`, reading no memory unless all of `bounds` are `>= 0`."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Element):
            return node
        extended = tuple(dict.fromkeys((*node.bounds, *map(expr_of, bounds))))
        return Element(node.array, node.offset, extended, node.fill, node.type)

    return rewrite(expr, rule)
