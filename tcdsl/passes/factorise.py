"""Sum over some indices first, where the factors that lack them can wait outside that sum.

Y(i, j) +=! A(i, k) * B(k, l) * C(l, j)      ->      T(i, l) +=! A(i, k) * B(k, l)   Y(i, j) +=! T(i, l) * C(l, j)
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tcdsl.ir.affine import TRUE, expr_of, indices_of
from tcdsl.ir.concrete import Array, expand
from tcdsl.ir.nest import Nest, Program
from tcdsl.ir.nodes import Reduction
from tcdsl.passes.factors import Factor, factors, hoist_factors, product, scales_of, without_factors
from tcdsl.passes.parts import Part

_MIN_VOLUME = 4096
_STORE_COST = 8  # of an element of the new array, in multiplications
_MAX_WORK = 0.6  # the share of the work that may remain
_MAX_GROWTH = 4  # the new array's size, in units of the largest one


@dataclass(frozen=True)
class _Split:
    inner: Part
    outer: list[Factor]
    work: float

    @property
    def key(self) -> object:
        """Equal for nests that can share the inner sum."""
        return self.inner.value, self.inner.summed


def factorise(program: Program) -> Program:
    arrays = dict(program.arrays)
    max_size = _MAX_GROWTH * max((array.size for array in arrays.values()), default=0)

    def best_split(nest: Nest) -> _Split | None:
        is_float_sum = nest.reduction is Reduction.SUM and nest.value.type.is_float
        splits = _splits(nest.as_written(), arrays, max_size) if is_float_sum and nest.volume >= _MIN_VOLUME else ()
        return min(splits, key=lambda split: split.work, default=None)

    wanted = Counter(best.key for step in program.steps if isinstance(step, Nest) and (best := best_split(step)))

    def expanded(nest: Nest) -> Iterator[Nest]:
        best = best_split(nest)
        if not best or not (split := best if wanted[best.key] > 1 else _without_idle_moves(best, arrays)):
            yield nest
            return
        writer, read = split.inner.store(arrays)
        yield from expanded(hoist_factors(writer))
        extents = {index: extent for index, extent in nest.extents.items() if index not in split.inner.summed}
        reduced = tuple(index for index in nest.reduced if index in extents)
        rest = replace(nest.as_written(), extents=extents, reduced=reduced, value=product([("*", read), *split.outer]))
        yield from expanded(hoist_factors(rest))

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _without_idle_moves(split: _Split, arrays: Mapping[str, Array]) -> _Split | None:
    """A factor whose leaving saves no loop stays in the inner sum, which can move it safely as a scale."""
    inner, nest = split.inner, split.inner.nest
    saves_a_loop = inner.size * math.prod(nest.extents[index] for index in inner.summed) < nest.volume
    own = indices_of(inner.value)
    outer = [term for term in split.outer if indices_of(term[1]) - own or (saves_a_loop and nest.is_outer(term[1]))]
    # The inner sum has no guards, so it would meet the factors that they keep out.
    if not nest.guards and nest.condition is TRUE and (value := without_factors(nest.value, outer)):
        fuller = Part.of(value, nest, arrays, inner.summed)
        if fuller.size <= inner.size:
            return replace(split, inner=fuller, outer=outer)
    return split if saves_a_loop else None


def _splits(nest: Nest, arrays: Mapping[str, Array], max_size: int) -> Iterator[_Split]:
    scales = scales_of(nest)
    terms = [term for term in factors(nest.value) if term not in scales]
    # An inner sum must never be empty, or an infinite factor outside would turn its 0 into NaN.
    guarded = indices_of(nest.condition).union(*(indices_of(expr_of(guard)) for guard in nest.guards))
    for index in (index for index in nest.reduced if index not in guarded):
        inside = [term for term in terms if index in indices_of(term[1])]
        outside = [term for term in terms if term not in inside]
        needed = guarded.union(*(indices_of(operand) for _, operand in outside))
        summed = tuple(index for index in nest.reduced if index not in needed)
        # A plain product is left whole: a register tile does more for it.
        if inside and (outside or len(inside) == 1) and 0 < len(summed) < len(nest.reduced):
            part = Part.of(product(inside), nest, arrays, summed)
            count = math.prod(nest.extents[index] for index in summed)
            work = part.size * (count * max(1, len(inside) - 1) + _STORE_COST) + nest.volume / count * len(outside)
            if part.size <= max_size and work <= _MAX_WORK * nest.volume * max(1, len(terms) - 1):
                yield _Split(part, [*outside, *scales], work)
