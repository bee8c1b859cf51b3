"""Write a region as a parallel loop over blocks of rows, each of which makes one or more trips along the columns.

for h, i'block in any order {
  M = -inf   O = 0
  for j'trip { S = ...   M = max(M, ...)   O = O * ratio + ... }
  Y = O
}
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import Extent, pieces
from tcdsl.arith.logic import FALSE, any_of, logical_not
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.nests.values import Total, combined, converted
from tcdsl.ir.tensor.nodes import Call, Const, Expr, Read, Reduction, Var, reads, rewrite, walk
from tcdsl.ir.types import Type
from tcdsl.lower.common.parts import replace_outermost
from tcdsl.lower.loops.uses import Step
from tcdsl.lower.pairwise.blocking import carried_type
from tcdsl.lower.pairwise.claims import Claim, is_finite
from tcdsl.lower.pairwise.frame import Frame
from tcdsl.lower.pairwise.masks import masked
from tcdsl.lower.pairwise.region import Kind, Member
from tcdsl.lower.pairwise.rescaling import Rescaler
from tcdsl.lower.pairwise.running import Running, finished_with, has_unit_weights, with_total
from tcdsl.lower.pairwise.shares import Shares
from tcdsl.lower.pairwise.skipping import Skipping
from tcdsl.lower.pairwise.storage import Storage, terms_of, trips_of


@dataclass(frozen=True)
class Method:
    """By default it is the plain one, which relies on no claim and takes the least memory."""

    skipping: Skipping = field(default_factory=Skipping)
    running: Running | None = None
    may_keep: int = 0  # bytes for each pair of a trip, in values that later trips would otherwise compute again
    may_multiply_by_zero: bool = False  # in place of a guard
    may_split: bool = False  # a product's factors, for tensor cores; the parts of an infinity give NaN


class RegionWriter:
    """After `steps()`, `claims` has all that must hold for their results to be right."""

    def __init__(self, frame: Frame, method: Method) -> None:
        self.frame, self.method, self.region, self.arrays = frame, method, frame.region, frame.arrays
        self.claims = list(method.skipping.claims)
        self.doubts: dict[str, list[Expr]] = {name: [doubt] for name, doubt in method.skipping.doubts.items()}
        self.totals = {m.nest.written: self._total(m.nest) for m in self.region.of_kind(Kind.ACROSS)}
        self.rescaler = method.running and Rescaler(frame, method.running, self.totals)
        self.sinks = {m.nest.written: self._sink(m) for m in self.region.of_kind(Kind.ACROSS, Kind.DOWN)}
        self.shares = {m.nest.written: Shares(frame, m) for m in self.region.of_kind(Kind.DOWN) if m.nest.reduction}
        self.taken, self.known = trips_of(self.region)
        if method.running:
            self.taken, self.known = dict.fromkeys(self.taken, 0), dict.fromkeys(self.known, 0)
        self._cells: dict[Expr, Read] = {}  # where each stored value is
        self._staged: dict[tuple[Expr, tuple[Extent, ...]], Nest] = {}
        self._row_doubts: Read | None = None

    def _total(self, nest: Nest) -> Read:
        own = {index: extent for index, extent in self.region.own_extents(nest).items() if index in nest.left}
        blocks = pieces(self.frame.longest_trip, self.frame.blocking.columns)
        return self.frame.of_rows(
            nest.written, carried_type(nest, 1 if own and self.frame.blocking.may_round else blocks), own
        )

    def _sink(self, member: Member) -> Nest:
        nest, has_zeros = masked(member.nest, self.region, self.method.may_multiply_by_zero)
        if (held := self.frame.blocking.held) and has_unit_weights(member.nest, self.region):
            nest = replace(nest, block=replace(held, has_unit_weights=True))
        doubts = self.doubts.setdefault(nest.written, [])
        is_split = self.method.may_split and nest.is_float_sum and bool(self.region.own_extents(nest))
        if nest.estimate:
            doubts.append(logical_not(is_finite(nest.estimate.or_nan)))
        elif has_zeros or is_split or (self.method.running and nest.written in self.method.running.ratios):
            doubts.append(logical_not(is_finite(Total(nest.value.type))))
        if self.rescaler and self.method.running and nest.written in self.method.running.ratios:
            doubts.append(self.rescaler.doubt(member.nest))
        return nest

    def block(self) -> list[Step]:
        """All that a worker does for one block of rows."""
        trips = [
            [nest for name, nest in self.sinks.items() if self.taken[name] == trip]
            for trip in range(1 + max(self.taken[name] for name in self.sinks))
        ]
        together = Storage(self.region, list(self.sinks.values()))
        kept = _kept_between(together, trips)
        is_kept = sum(value.type.bytes for value in kept) <= self.method.may_keep
        block: list[Step] = []
        ready: set[Expr] = set()
        for number, sinks in enumerate(trips):
            storage = together if is_kept else Storage(self.region, sinks)
            ready = ready if is_kept else set()
            block += self._trip(sinks, storage, ready, kept if is_kept else [])
            for member in self.region.of_kind(Kind.ACROSS, Kind.ROW):
                block += self._finishing(member) if self.known[member.nest.written] == number else []
        return [*map(self.frame.placed, self._staged.values()), *block]

    def steps(self) -> list[Step]:
        start = [nest for shares in self.shares.values() for nest in shares.cleared_by_a_worker()]
        loop = self.frame.around(start, self.block())
        before = [nest for shares in self.shares.values() for nest in shares.cleared_before()]
        before += [
            assignment(*whole_array(self.arrays[name]), fill) for name, fill in self.method.skipping.fills.items()
        ]
        after: list[Step] = []
        for name, shares in self.shares.items():
            nests, claims = shares.merged(must_be_finite=bool(self.doubts[name]))
            after += nests
            self.claims += claims
        return [*before, loop, *after]

    def _trip(self, sinks: Sequence[Nest], storage: Storage, ready: set[Expr], kept: Sequence[Expr]) -> list[Step]:
        frame = self.frame
        clearing, body = list[Nest](), list[Nest]()

        def prepare(values: Sequence[Expr]) -> None:
            for value in values:
                if value not in ready:
                    prepare(storage.sources_of(value))
                    body.append(self._storing(value, storage, value in kept))
                    ready.add(value)

        for nest in sinks:
            ratio = None
            if self.rescaler:
                updates, ratio = self.rescaler.before(nest.written)
                body += updates
            prepare(storage.used_by(*terms_of(nest)))
            body.append(self._adding(self._reading(nest, storage), ratio))
            if nest.reduction and (total := self.totals.get(nest.written)):
                extents = frame.row_extents(total, own=self.region.own_extents(nest))
                clearing.append(assignment(total, extents, nest.reduction.identity(total.type)))
        if self.rescaler:
            clearing += self.rescaler.starting()
            body += self.rescaler.ending()
        carried = {nest.written for nest in clearing} | {self._cells[value].tensor for value in kept if value in ready}
        return [*map(frame.placed, clearing), frame.trip([*map(frame.placed, body)], carried)]

    def _reading(self, nest: Nest, storage: Storage, besides: Expr | None = None) -> Nest:
        """With its stored values read back, and a copy of what belongs to a row if that suits the lanes better."""
        cells = {value: self._cells[value] for value in storage.stored if value in self._cells and value is not besides}
        replacements: dict[Expr, Expr] = {**cells, **(self.rescaler.present if self.rescaler else {})}
        if self.region.row not in nest.reduced:
            replacements |= {part: self._stage(part, nest) for part in self._row_parts(nest, cells)}
        value, condition = (replace_outermost(root, replacements) for root in (nest.value, nest.condition))
        result = replace_outermost(nest.result, {**cells})
        if self.frame.blocking.has_quick_exp:
            value, result = rewrite(value, _quicker), rewrite(result, _quicker)
        elif self.rescaler and not self.frame.blocking.held:
            value = self.rescaler.cheaper(value)
        return replace(nest, value=value, condition=condition, result=result)

    def _row_parts(self, nest: Nest, cells: Mapping[Expr, Read]) -> Iterator[Expr]:
        region = self.region

        def is_of_a_row(node: Expr) -> bool:
            indices = indices_of(node)
            return region.row in indices and region.column not in indices and not any(i[0] == "@" for i in indices)

        for node in walk(nest.value, nest.condition, into=lambda n: () if is_of_a_row(n) or n in cells else n.operands):
            is_given = all(read.tensor not in region.writers for read in reads(node))
            if self.frame.blocking.held and not indices_of(node).isdisjoint(nest.reduced):
                continue  # all of a row's threads need it whole, so the scheduler puts it in shared memory
            if is_of_a_row(node) and is_given and reads(node) and node.type.stored is node.type is not Type.INDEX:
                yield node

    def _stage(self, part: Expr, nest: Nest) -> Read:
        extents = self.frame.row_extents(part, own=self.region.own_extents(nest))
        if (key := (part, tuple(extents.values()))) not in self._staged:
            own = {index: extent for index, extent in extents.items() if index != self.region.row}
            copy = self.frame.of_rows(reads(part)[0].tensor, part.type, own)
            self._staged[key] = assignment(copy, extents, part)
        return self._staged[key].target

    def _storing(self, value: Expr, storage: Storage, is_kept: bool) -> Nest:
        table = storage.epilogues.get(value, value)
        source = storage.tables.get(table)  # type: ignore[call-overload]
        if value not in self._cells:
            self._cells[value] = self.frame.of_pairs(source.written if source else "terms", value.type, is_kept)
        if source is None:
            return self._reading(assignment(self._cells[value], self.region.extents, value), storage, value)
        cells = {other: self._cells[other] for other in storage.sources_of(value)}
        result = replace_outermost(value, {**cells, table: source.result})
        return self._reading(replace(source, target=self._cells[value], result=result), storage, value)

    def _adding(self, nest: Nest, ratio: Expr | None) -> Nest:
        """The nest that adds one block's terms to the total so far."""
        if nest.reduction is None:
            return nest
        total = self.totals.get(nest.written) or self.shares[nest.written].cell
        old = fold.binary("*", total, converted(ratio, total.type)) if ratio else total
        result = combined(nest.reduction, old, converted(Total(nest.value.type), total.type))
        reduced = tuple(index for index in nest.reduced if index not in nest.ordered)
        return replace(nest, target=total, result=result, reduced=reduced)

    def _finishing(self, member: Member) -> Iterator[Nest]:
        nest = member.nest
        if member.kind is Kind.ROW:
            yield self.frame.placed(nest)
            return
        total = converted(self.totals[nest.written], nest.value.type)
        yield self.frame.placed(assignment(nest.target, nest.left_extents, finished_with(nest, total)))
        if (doubt := with_total(any_of(self.doubts[nest.written]), total)) is not FALSE:
            yield self.frame.placed(self._noting(doubt, nest))

    def _noting(self, doubt: Expr, nest: Nest) -> Nest:
        """The nest that marks the rows which are in doubt."""
        rows = {index: extent for index, extent in self.region.extents.items() if index != self.region.column}
        marks: Expr = Total(Type.INT32)
        if self._row_doubts:
            marks = combined(Reduction.MAX, self._row_doubts, marks)
        else:
            array = new_temporary(self.arrays, "doubt", Type.INT32, tuple(rows.values()))
            self._row_doubts = Read(array.name, tuple(map(Var, rows)), array.type)
            self.claims.append(Claim.of(fold.binary("==", self._row_doubts, fold.zero(Type.INT32)), rows))
        own = {index: nest.extents[index] for index in nest.left if index not in rows}
        mark = fold.select(doubt, Const(1, Type.INT32), fold.zero(Type.INT32))
        return Nest(self._row_doubts, {**own, **rows}, mark, marks, Reduction.MAX, tuple(own))


def _quicker(node: Expr) -> Expr:
    is_exp = isinstance(node, Call) and node.function == "exp" and node.type is Type.FLOAT32
    return Call("low_exp", node.operands, node.type) if is_exp else node


def _kept_between(storage: Storage, trips: Sequence[Sequence[Nest]]) -> list[Expr]:
    """The stored values that a later trip reads than the one which computes them."""
    earlier: set[Expr] = set()
    kept: dict[Expr, None] = {}
    for sinks in trips:
        pending, own = [value for nest in sinks for value in storage.used_by(*terms_of(nest))], set()
        while pending:
            if (value := pending.pop()) in earlier:
                kept[value] = None
            elif value not in own:
                own.add(value)
                pending += storage.sources_of(value)
        earlier |= own
    return list(kept)
