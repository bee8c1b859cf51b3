"""Keep a GPU's scatters from waiting: for a thread that sums alone, or for atomics on a few elements.

Y(P(n), d) += sum over m of X(n, m) * W(m, d)      ->      T(n, d) = that sum   Y(P(n), d) += T(n, d)
H(P(i)) += X(i)                                    ->      T(i % 64, P(i)) += X(i)   H(b) += sum over s of T(s, b)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import most
from tcdsl.arith.logic import conjunction, conjuncts
from tcdsl.ir.concrete.program import Steps
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import LoopedProgram, new_temporary
from tcdsl.ir.nests.values import Total, combined
from tcdsl.ir.tensor.nodes import Read, Var, reads
from tcdsl.lower.algorithms.estimates import set_apart
from tcdsl.support.thresholds import Thresholds

_MAX_GROWTH = 4  # of the totals' array, over the largest that there is
_MAX_SHARES = 64


def sum_before_scattering(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    arrays = dict(program.arrays)
    largest = max((array.typical_size for array in arrays.values()), default=0)

    def expanded(nest: Nest) -> Iterator[Nest]:
        # Any one range from data may be long.
        is_long = nest.count(nest.reduced) >= thresholds.gpu_inner_sum_terms or bool(nest.ragged)
        is_large = nest.volume >= thresholds.gpu_inner_sum_points
        fits = not nest.ragged_left and nest.count(nest.left) <= _MAX_GROWTH * largest
        if not (nest.ordered and nest.addend and is_long and is_large and fits) or reads(nest.switch):
            yield nest
            return
        # The scatter makes the tests that hold for whole totals, so that the sum can be a plain matrix product.
        # A sum over ranges keeps them too: the range of a row that is left out may be anything.
        nest, outer = nest.as_written(), nest.outer_condition
        inner = conjunction(test for test in conjuncts(nest.condition) if nest.ragged or not nest.is_outer(test))
        summed, total = set_apart(replace(nest, ordered=(), condition=conjunction([nest.switch, inner])), arrays)
        yield summed
        yield replace(nest, extents=nest.left_extents, value=total, reduced=(), guards=(), condition=outer, ragged={})

    return replace(program, steps=_outside_loops(program, expanded), arrays=arrays)


def spread_atomics(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    arrays = dict(program.arrays)

    def expanded(nest: Nest) -> list[Nest]:
        target = arrays[nest.written]
        if not nest.may_use_atomics or nest.is_repeatable or nest.merged is None:
            return [nest]
        cells, (way, addend) = max(1, most(target.size)), nest.merged
        by_room, by_use = (
            thresholds.gpu_spread_cells // cells,
            nest.count(nest.left) // cells // thresholds.gpu_cell_points,
        )
        count = 1 << max(1, min(_MAX_SHARES, by_room, by_use)).bit_length() - 1
        index = max(nest.ordered, key=lambda index: (index in indices_of(nest.target), nest.typical_extents[index]))
        if count < 4 or most(nest.extents[index]) < count:
            return [nest]
        shares = new_temporary(arrays, target.name, target.type, (count, *target.shape))
        arrays[shares.name] = replace(shares, keeps_order=True)
        own = Read(
            shares.name, (fold.binary("%", Var(index), fold.number(count)), *nest.target.subscripts), shares.type
        )
        cell, extents = whole_array(target)
        share = Read(shares.name, (Var("share"), *cell.subscripts), shares.type)
        merging = Nest(
            cell, {**extents, "share": count}, share, combined(way, cell, Total(share.type)), way, ("share",)
        )
        clearing = assignment(*whole_array(shares), way.identity(shares.type))
        scatter = replace(nest, target=own, result=combined(way, own, addend))
        return [replace(clearing, condition=nest.switch), scatter, replace(merging, condition=nest.switch)]

    return replace(program, steps=_outside_loops(program, expanded), arrays=arrays)


def _outside_loops(program: LoopedProgram, expanded: Callable[[Nest], Iterable[Nest]]) -> Steps[Nest]:
    """Inside one, a worker may run a scatter in order."""
    return tuple(new for step in program.steps for new in (expanded(step) if isinstance(step, Nest) else [step]))
