"""A sweep as a loop of nests.

a(i) max=! S(i, j)   b(j) +=! S(i, j) - a(i)      ->      b(j) = 0
                                                          for each block of rows: that panel of S; a; b(j) += ...
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from tcdsl.arith.affine import at_least_zero, expr_of, form_of, variable
from tcdsl.arith.extents import (
    Extent,
    Turn,
    maximum,
    minimum,
    most,
    new_turn,
    pieces,
    product,
    size_of,
    typical,
    typical_volume,
)
from tcdsl.arith.fold import binary, number, select
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Array, Order, Repeat, Role
from tcdsl.ir.nests.long_sums import carry_type
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.nests.shares import clearing
from tcdsl.ir.nests.values import Total, combined, converted
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, Var, walk
from tcdsl.lower.algorithms.estimates import set_apart
from tcdsl.lower.loops.uses import reads_of
from tcdsl.lower.normalise.normalise import covers
from tcdsl.lower.panels.boxes import Demand, Part, Span, Spans, holds
from tcdsl.lower.panels.rescaled import final_scale, scale_between, shifted
from tcdsl.lower.panels.sweeps import Member, Sweep, total_only
from tcdsl.support.thresholds import LONG_SUM, Thresholds

_NARROW = 128  # elements for each column
PANEL = "'panel"  # ends the name of a sweep's turn


@dataclass(frozen=True)
class _Dimension:
    extent: Extent
    turn: Turn | None  # None if one block has all rows
    start: Extent
    length: Extent

    @staticmethod
    def of(name: str, extent: Extent, size: Extent, needs_a_loop: bool) -> _Dimension:
        """A loop of one turn keeps its nests apart from those around it."""
        if size == extent or (count := pieces(extent, size)) == 1:
            return _Dimension(extent, new_turn(name, 0, 1) if needs_a_loop else None, 0, extent)
        turn = new_turn(name, 0, count)
        start = size * size_of(turn)
        return _Dimension(extent, turn, start, size if count * size == extent else minimum(size, extent - start))


class SweepWriter:
    """`arrays` gains the new temporaries. With `for_groups`, the turns are written so that each can become a group."""

    def __init__(
        self,
        sweep: Sweep,
        blocks: Sequence[Extent],
        demand: Demand,
        arrays: dict[str, Array],
        turns: Set[str],
        thresholds: Thresholds,
        for_groups: bool,
    ) -> None:
        self.for_groups = for_groups
        self.sweep, self.demand, self.arrays, self.thresholds = sweep, demand, arrays, thresholds
        names = (fresh_name(index, turns) + PANEL for index in sweep.members[0].indices)
        self.dimensions = list(map(_Dimension.of, names, sweep.extents, blocks, [for_groups] * len(blocks)))
        self._is_wide = for_groups and any(each.length != each.extent for each in self.dimensions)
        self.panels = demand.panels(sweep.needs)
        self.held: dict[Part, str] = {}  # the arrays that have parts of others in this turn
        self.body: list[Nest] = []
        self.updates: list[Nest] = []  # which end each turn
        self.carried: set[str] = set()
        self.totals = {id(member): self._total(member) for member in sweep.members if member.is_deferred}

    def _total(self, member: Member) -> Read:
        nest = member.nest
        cut = [d.turn for d, index in zip(self.dimensions, member.indices, strict=True) if index in nest.reduced]
        is_long = most(product(nest.extents[index] for index in nest.reduced)) > LONG_SUM
        type = carry_type(nest, product(turn.range.stop for turn in cut if turn and is_long), self.thresholds)
        target = self.arrays[nest.written]
        is_the_result = isinstance(nest.result, Total) and type is target.type and covers(nest, target.shape)
        if member.may_write and is_the_result and target.role is Role.OUTPUT and not self.for_groups:
            return nest.target
        array = new_temporary(self.arrays, nest.written, type, tuple(nest.left_extents.values()))
        return Read(array.name, tuple(map(Var, nest.left)), type)

    def finishing(self, member: Member) -> list[Nest]:
        """The nest that gives a deferred member's result after the loop, unless the total is that."""
        if self.totals[id(member)] is member.nest.target:
            return []
        total = converted(self.totals[id(member)], member.nest.value.type)
        if maximum := member.maximum:
            total = binary("*", total, final_scale(self.totals[id(maximum)], maximum.nest))
        return [member.nest.finished(total)]

    def steps(self, wanted: Set[str]) -> Iterator[Nest | Repeat[Nest]]:
        """`wanted` has the members' results that are read outside the loop."""
        for part in self.sweep.needs if self._is_wide else ():
            self._copy(part)
        for member in self.sweep.members:
            nest, spans = member.nest, member.spans
            for part in member.needs:
                self._compute(part)
            if member.maximum:
                yield from self._add_rescaled(member, member.maximum)
            elif member.is_deferred:
                yield from self._add(member)
            elif rows := self.sweep.finished.get(nest.written):
                self._hold(rows)
                self.body.append(self._cut(nest, spans, rows))
                if nest.written in wanted:
                    self.updates.append(self._cut(assignment(nest.target, nest.left_extents, nest.target), spans))
                    self.carried.add(nest.written)
            else:
                self.body.append(self._cut(nest, spans))
                self.carried.add(nest.written)
        carried = frozenset(self.carried)
        steps: tuple[Nest | Repeat[Nest], ...] = (*self.body, *self.updates)
        for dimension in reversed(self.dimensions):
            steps = (Repeat(dimension.turn, Order.UP, steps, carried),) if dimension.turn else steps
        yield from steps

    def _add(self, member: Member) -> Iterator[Nest]:
        """Gives what must run before the loop."""
        total, nest = self.totals[id(member)], total_only(member.nest)
        self.carried.add(total.tensor)
        nest = replace(nest, target=total, result=converted(nest.result, total.type))
        if member.accumulates:
            assert nest.reduction is not None
            yield clearing(self.arrays[total.tensor], nest)
            nest = replace(nest, result=combined(nest.reduction, total, nest.result))
        nest = self._cut(nest, member.spans)
        if self.for_groups or (nest.estimate and member.accumulates):  # neither may update an array
            summed, own = set_apart(nest, self.arrays)
            self.body.append(summed)
            self.updates.append(nest.finished(own))
        else:
            self.body.append(nest)

    def _add_rescaled(self, member: Member, maximum: Member) -> Iterator[Nest]:
        total, so_far = self.totals[id(member)], self.totals[id(maximum)]
        array = new_temporary(self.arrays, so_far.tensor, so_far.type, self.arrays[so_far.tensor].shape)
        earlier = Read(array.name, so_far.subscripts, so_far.type)
        self.carried |= {total.tensor, array.name}
        yield from (clearing(self.arrays[total.tensor], member.nest), clearing(array, maximum.nest))
        nest = shifted(total_only(member.nest), maximum.nest, so_far)
        scaled = binary("*", total, converted(scale_between(earlier, so_far), total.type))
        adding = replace(nest, target=total, result=binary("+", scaled, converted(nest.result, total.type)))
        left = {index: span for index, span in member.spans.items() if index in nest.left}
        self.body += [self._cut(adding, member.spans), self._cut(assignment(earlier, nest.left_extents, so_far), left)]

    def _copy(self, part: Part) -> None:
        """A block of a narrow operand. Groups and layouts go by the sizes of arrays, so they should see the block's."""
        array = self.arrays[part.array]
        width = typical_volume(side for span, side in zip(part.box, array.shape, strict=True) if not span)
        if array.name in self.demand.tables or width > _NARROW or [*filter(None, part.box)] != [Span(0)]:
            return
        whole, extents = whole_array(array)
        if (index := f"i{part.box.index(Span(0))}") in extents:
            copy, spans = assignment(whole, extents, whole), {index: Span(0)}
            fetching = self._cut(copy, spans)
            self._hold(part)
            self.body.append(replace(fetching, target=self._cut(copy, spans, part).target))

    def _compute(self, part: Part) -> None:
        panel = next((panel for panel in self.panels if holds(panel, part)), None)
        if panel is None or panel in self.held:
            return
        writers = list(self.demand.writers(panel))
        for nest, spans in writers:
            for source in self.demand.of_nest(nest, spans):
                self._compute(source)
        self._hold(panel)
        if self.thresholds.panel_clears_margins and any(span and span != Span(span.dimension) for span in panel.box):
            self.body.append(assignment(*whole_array(self.arrays[self.held[panel]]), number(0)))
        self.body += [self._cut(nest, spans, panel) for nest, spans in writers]

    def _hold(self, part: Part) -> None:
        array = self.arrays[part.array]
        shape = self._shape(part)
        self.held[part] = new_temporary(
            self.arrays, array.name, array.type, tuple(shape[a] for a in self._axes(part))
        ).name

    def _shape(self, part: Part) -> list[Extent]:
        sides = zip(part.box, self.arrays[part.array].shape, strict=True)
        return [self._range(span)[1] if span else side for span, side in sides]

    def _axes(self, part: Part) -> list[int]:
        """In the panel's order. Each row of a block is in one piece, unless groups are to cut the longer axes."""
        lengths, order = list(map(typical, self._shape(part))), list(range(len(part.box)))
        if part.array not in self.demand.tables:
            return order
        if self._is_wide:
            longest = max(order, key=lambda axis: (part.box[axis] is None, lengths[axis]), default=0)
            return sorted(order, key=lambda axis: axis != longest or part.box[axis] is not None)
        for axis in (axis for axis, span in enumerate(part.box) if span):
            longer = (
                other
                for other in range(axis)
                if not part.box[other] and (self.for_groups or lengths[other] >= lengths[axis])
            )
            place = order.index(next(longer, axis))
            order.remove(axis)
            order.insert(place, axis)
        return order

    def _range(self, span: Span) -> tuple[Extent, Extent]:
        """Its start and length in this turn."""
        dimension = self.dimensions[span.dimension]
        return dimension.start * span.step + span.low, span.length(dimension.length)

    def _cut(self, nest: Nest, spans: Spans, filled: Part | None = None) -> Nest:
        """This turn's points of a nest, with what the turn holds in place of the whole arrays."""
        extents, values = dict(nest.extents), {}
        for index, span in spans.items():
            start, length = self._range(span)
            if span != Span(span.dimension) or extents[index] != self.dimensions[span.dimension].extent:
                start, length = maximum(start, 0), minimum(start + length, extents[index]) - maximum(start, 0)
            extents[index], values[index] = length, expr_of(variable(index) + start)
        places: dict[Expr, Part] = {nest.target: filled} if filled else {}
        for read, held in itertools.product(reads_of(nest), self.held):
            if read.tensor == held.array and holds(held, self.demand.part(read, nest, spans)):
                places.setdefault(read, held)
        moved = _with_replaced(nest, places, self._moved, keeps_target=filled is None)
        return moved.reindex(extents, values).without_unit_indices()

    def _moved(self, access: Read | Padded, part: Part) -> Expr:
        forms = [form_of(subscript) for subscript in access.subscripts]
        within = [form - self._range(span)[0] if span else form for form, span in zip(forms, part.box, strict=True)]
        array = self.arrays[part.array]
        read = Read(self.held[part], tuple(expr_of(within[axis]) for axis in self._axes(part)), array.type)
        return read if isinstance(access, Read) else padded(read, access, array)


def padded(element: Expr, access: Padded, array: Array) -> Expr:
    """`access`, given the element that it reads where that is inside the array."""
    sides = zip(map(form_of, access.subscripts), array.shape, strict=True)
    inside = conjunction(at_least_zero(bound) for form, side in sides for bound in (form, -form + side - 1))
    return select(inside, converted(element, access.type), access.default)


def _with_replaced(
    nest: Nest, places: Mapping[Expr, Part], moved: Callable[[Read | Padded, Part], Expr], keeps_target: bool
) -> Nest:
    done: dict[Expr, Expr] = {}

    def change(expr: Expr) -> Expr:
        for node in walk(expr):
            if node not in done:
                new = node.with_operands([done[operand] for operand in node.operands])
                done[node] = moved(new, places[node]) if node in places and isinstance(new, Read | Padded) else new
        return done[expr]

    changed = nest.map(change)
    if keeps_target:
        return replace(changed, target=Read(nest.written, tuple(map(change, nest.target.subscripts)), nest.target.type))
    return changed
