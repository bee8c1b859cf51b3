"""Find the region around one reduction: all that uses its table, directly or through the results of a row.

find_region(steps, arrays, the nest of S, row=0, column=1)      ->      a Region, or None if some use does not fit
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Abort, Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Expr, Padded, reads
from tcdsl.lower.loops.uses import Step, accesses_of, arrays_used, conflict, read_in, written_in
from tcdsl.lower.pairwise.alignment import align
from tcdsl.lower.pairwise.region import Kind, Member, MisfitError, Region
from tcdsl.lower.pairwise.tables import Tables, subscripts_in, without_idle_steps

_MAX_ROW_WORK = 4  # points for each element that it touches, of a ROW member that could also run afterwards


def find_region(steps: Sequence[Step], arrays: dict[str, Array], seed: Nest, row: int, column: int) -> Region | None:
    """`row` and `column` are axes of the seed's target. `arrays` gains temporaries, whatever the answer."""
    try:
        return _Search(Tables(steps, arrays, seed, row, column)).region()
    except MisfitError:
        return None


class _Search:
    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.layouts = dict(tables.layouts)  # and those of the rows' results
        self.members: list[Member] = []
        self.after: list[Step] = []

    def region(self) -> Region:
        tables, steps = self.tables, self.tables.steps
        touching = [at for at, step in enumerate(steps) if not tables.layouts.keys().isdisjoint(arrays_used([step]))]
        first, last = touching[0], touching[-1]
        before = steps[:first]
        for position, step in enumerate(steps[first:], first):
            if isinstance(step, Nest) and self._admit(without_idle_steps(step), may_wait=position > last):
                continue
            is_late = position > last or conflict([step], [*self.after, *(m.source for m in self.members)])
            if position in touching or (is_late and isinstance(step, Abort) and position < last):
                raise MisfitError
            (self.after if is_late else before).append(step)
        return Region(tables.extents, tables.row, tables.column, tuple(self.members), tuple(before), tuple(self.after))

    def _admit(self, nest: Nest, may_wait: bool) -> bool:
        tables = self.tables
        own = [access for access in accesses_of(nest) if access.tensor in self.layouts]
        if not own or nest.ordered or nest.ragged or nest.written in tables.changing:
            return False
        places = [subscripts_in(access, self.layouts[access.tensor]) for access in own]
        subscripts = tables.table_in(nest) or places[0]
        if any(isinstance(access, Padded) for access in own) or any(
            not p.items() <= subscripts.items() for p in places
        ):
            return False
        if not (alignment := align(nest, subscripts, tables.extents, tables.sides)):
            return False
        kind = self._kind(alignment.nest)
        if kind is None or not self._is_ready(nest, kind):
            return False
        if kind is Kind.ROW and may_wait and not is_light(nest):
            return False
        if kind in (Kind.ACROSS, Kind.ROW):
            rows = {index: subscript for index, subscript in subscripts.items() if index != tables.column}
            if (layout := tables.layout_of(nest.target, rows)) is None:
                return False
            self.layouts[nest.written] = layout
        self.members.append(Member(kind, alignment.nest, nest, alignment.places))
        return True

    def _kind(self, nest: Nest) -> Kind | None:
        tables = self.tables
        is_down = any(index in tables.extents and index != tables.column for index in nest.reduced)
        if tables.column not in nest.extents:
            return None if is_down else Kind.ROW
        if nest.written in tables.layouts:
            return Kind.PAIR
        return Kind.ACROSS if tables.column in nest.reduced and not is_down else Kind.DOWN

    def _is_ready(self, nest: Nest, kind: Kind) -> bool:
        """Whether all that it reads is there in time. A sum down the rows gets its result only after the blocks."""
        later = written_in(self.after)
        summed = {member.nest.written for member in self.members if member.kind is Kind.DOWN}
        if kind is not Kind.DOWN or nest.reduction is None:
            return read_in([nest]).isdisjoint(later | summed)
        terms = _names(nest.value, nest.taken, nest.estimate or TRUE)
        result = _names(nest.result_with(Total(nest.value.type)))
        return terms.isdisjoint(later | summed) and result.isdisjoint({*later, *self.tables.layouts})


def is_light(nest: Nest) -> bool:
    return nest.volume <= _MAX_ROW_WORK * max(map(nest.points_of, accesses_of(nest)))


def _names(*roots: Expr) -> set[str]:
    return {read.tensor for read in reads(*roots)}
