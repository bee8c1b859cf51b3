"""Sum over some indices first, where the factors that lack them can wait outside that sum.

Y(i, j) +=! A(i, k) * B(k, l) * C(l, j)      ->      T(i, l) +=! A(i, k) * B(k, l)   Y(i, j) +=! T(i, l) * C(l, j)
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tcdsl.ir.affine import expr_of, indices_of
from tcdsl.ir.concrete import Array, expand
from tcdsl.ir.nest import Nest, Program
from tcdsl.ir.nodes import Reduction
from tcdsl.passes.factors import Factor, factors, product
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


def factorise(program: Program) -> Program:
    arrays = dict(program.arrays)
    max_size = _MAX_GROWTH * max((array.size for array in arrays.values()), default=0)

    def expanded(nest: Nest) -> Iterator[Nest]:
        is_float_sum = nest.reduction is Reduction.SUM and nest.value.type.is_float
        splits = _splits(nest, arrays, max_size) if is_float_sum and nest.volume >= _MIN_VOLUME else ()
        if best := min(splits, key=lambda split: split.work, default=None):
            writer, read = best.inner.store(arrays)
            yield from expanded(writer)
            extents = {index: extent for index, extent in nest.extents.items() if index not in best.inner.summed}
            reduced = tuple(index for index in nest.reduced if index in extents)
            yield from expanded(
                replace(nest, extents=extents, reduced=reduced, value=product([("*", read), *best.outer]))
            )
        else:
            yield nest

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _splits(nest: Nest, arrays: Mapping[str, Array], max_size: int) -> Iterator[_Split]:
    terms = factors(nest.value)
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
                yield _Split(part, outside, work)
