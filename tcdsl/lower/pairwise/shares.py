"""A sum down the rows of a table. Each worker adds its blocks to a share, and the shares are merged afterwards.

d_K(j, e) +=! P(i, j) * Q(i, e)      ->      T(slot, j, e) += ... in each block;   d_K(j, e) +=! T(slot, j, e)
"""

from __future__ import annotations

from collections.abc import Iterator

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import as_expr, size_of
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.nests.values import Total, converted
from tcdsl.ir.tensor.nodes import Read, Var, substitute
from tcdsl.lower.normalise.normalise import covers
from tcdsl.lower.pairwise.blocking import carried_type
from tcdsl.lower.pairwise.claims import Claim, is_finite
from tcdsl.lower.pairwise.frame import Frame
from tcdsl.lower.pairwise.region import Member
from tcdsl.lower.pairwise.running import finished_with, with_total

_SLOT = "@slot"


class Shares:
    def __init__(self, frame: Frame, member: Member) -> None:
        region, blocking, source = frame.region, frame.blocking, member.source
        self.frame, self.member = frame, member
        self.counts = blocking.share_axes(member, region)
        self.is_down_the_rows = region.row in member.nest.reduced
        if self.is_down_the_rows and frame.slot:
            self.counts[_SLOT] = blocking.slots or 1
        type, target = carried_type(source, blocking.additions(member, region)), frame.arrays[source.written]
        self.is_bare = isinstance(source.result, Total) and covers(source, target.shape)
        self.extents = {**self.counts, **source.left_extents}
        self.share = source.target  # in the indices of `extents`
        if self.counts or not self.is_bare or type is not target.type:
            array = new_temporary(frame.arrays, target.name, type, tuple(self.extents.values()))
            self.share = Read(array.name, tuple(map(Var, self.extents)), type)
        cell = substitute(self.share, {**member.places, _SLOT: as_expr(frame.slot_number)})
        assert isinstance(cell, Read)
        self.cell = cell  # in the region's

    def _clearing(self) -> Nest:
        assert self.member.nest.reduction is not None
        return assignment(self.share, self.extents, self.member.nest.reduction.identity(self.share.type))

    def cleared_before(self) -> Iterator[Nest]:
        if not self.is_down_the_rows:
            yield self._clearing()

    def cleared_by_a_worker(self) -> Iterator[Nest]:
        """Its own part, which then lies in its cache."""
        if self.is_down_the_rows:
            frame, places = self.frame, self.member.places
            turns = {i: size_of(turn) for i, turn in frame.batch.items() if i not in frame.blocking.in_order}
            fixed = {i: substitute(place, turns) for i, place in places.items() if indices_of(place) <= turns.keys()}
            fixed[_SLOT] = as_expr(frame.slot_number)
            yield self._clearing().reindex({i: n for i, n in self.extents.items() if i not in fixed}, fixed)

    def merged(self, must_be_finite: bool) -> tuple[list[Nest], list[Claim]]:
        """The nests that give the member's result, and what is claimed of its totals."""
        source, type = self.member.source, self.member.source.value.type
        nests, total = [], self.share
        if self.counts:
            total = source.target
            if not self.is_bare or total.type is not type:
                array = new_temporary(self.frame.arrays, source.written, type, tuple(source.left_extents.values()))
                total = Read(array.name, tuple(map(Var, source.left)), type)
            merged = converted(Total(self.share.type), type)
            nests.append(Nest(total, self.extents, self.share, merged, source.reduction, tuple(self.counts)))
        value = converted(total, type)
        if total is not source.target:
            nests.append(assignment(source.target, source.left_extents, finished_with(source, value)))
        if not must_be_finite:
            return nests, []
        checked = source.estimate.or_nan if source.estimate else Total(type)
        return nests, [Claim.of(is_finite(with_total(checked, value)), source.left_extents)]
