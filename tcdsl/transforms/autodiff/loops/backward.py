"""Reverse mode for a def with loops: each loop again, the other way round, with the adjoints of its statements.

for t in 0:T { U(i) = sin(U(i)) }
->   for t in 0:T { U_kept(t, i) = U(i)   U(i) = sin(U(i)) }
     for t in reversed(0:T) { d_U(i) = d_U(i) * cos(U_kept(t, i)) }

A mutable tensor has one gradient, which changes in place. What it is sent waits until the gradient is needed, or
until something that it reads is about to change, so that one statement can add up many contributions.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from tcdsl.arith.logic import all_of, negation, within
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import (
    Body,
    Def,
    Expr,
    Index,
    Loop,
    Read,
    Reduction,
    Statement,
    Var,
    divisions,
    reads,
    statements_in,
    variables,
)
from tcdsl.transforms.accesses import Access, Path, Site, may_overlap
from tcdsl.transforms.autodiff.accumulate import Contribution, accumulate
from tcdsl.transforms.autodiff.activity import has_slope
from tcdsl.transforms.autodiff.adjoint import adjoints
from tcdsl.transforms.autodiff.arithmetic import add
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.loops import gathers, updates
from tcdsl.transforms.autodiff.loops.footprints import (
    bounded,
    cleared,
    footprint,
    in_copy,
    inside_tests,
    unsure,
    updates_state,
    without_sure_guards,
)
from tcdsl.transforms.autodiff.loops.keeping import RESULT, Keeper
from tcdsl.transforms.autodiff.loops.outline import Outline
from tcdsl.transforms.autodiff.loops.sharing import costly_calls, repeated_calls
from tcdsl.transforms.autodiff.rules import Guarded
from tcdsl.transforms.autodiff.steps import storing
from tcdsl.transforms.autodiff.sweep import Sweep, replaced
from tcdsl.transforms.rotations import unrotated


def write_reversed_loops(definition: Def, outputs: Mapping[str, str], seeds: Mapping[str, str], draft: Draft) -> None:
    """Write both passes. `outputs` has the gradient of each input that is asked for, and `seeds` of each output."""
    outline = Outline(definition, draft, list(outputs), list(seeds), is_forward=False)
    keeper = Keeper(outline, draft)
    forward, backward = keeper.both_passes(_LoopSweep(outline, keeper, outputs, draft).run(seeds))
    draft.results.update(statement.target for statement in statements_in(forward))
    draft.body = (*forward, *backward)


@dataclass
class _Block:
    """Statements of the backward pass: the body of `loop`, or else a gap that is filled later."""

    items: list[Statement | Loop | _Block] = field(default_factory=list)
    loop: Loop | None = None

    def body(self) -> Body:
        items = tuple(part for x in self.items for part in (x.body() if isinstance(x, _Block) else [x]))
        return (replace(self.loop, body=items),) if self.loop else items


@dataclass
class _Level:
    """The def's body or a loop's, while the sweep is in it."""

    block: _Block
    received: dict[str, list[Contribution]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class _Gather:
    """What a gradient in the form of gathers.py is made of. A contribution from after the last store has no reader."""

    contributions: list[tuple[Contribution, Access | None]] = field(default_factory=list)
    gaps: list[tuple[Site, _Block]] = field(default_factory=list)


class _LoopSweep(Sweep):
    def __init__(self, outline: Outline, keeper: Keeper, outputs: Mapping[str, str], draft: Draft) -> None:
        super().__init__(draft, set(outline.active))
        self._outline, self._accesses, self._keeper, self._outputs = outline, outline.accesses, keeper, outputs
        self._levels = [_Level(_Block(), self.received)]
        self._site: Site | None = None  # the one whose adjoint is being written
        self._totals: dict[str, str] = {}  # the gradients that may hold something already
        self._stale: set[str] = set()  # the tensors whose gradient is to be replaced by what they have received
        self._steady = set(filter(self._is_steady, outline.mutable & outline.active))
        self._gathers: dict[str, _Gather] = {}
        self._copies: dict[object, Read] = {}
        self._shared_calls: set[Expr] = set()  # of the site
        self._stores: Counter[str] = Counter()  # written so far, for each gradient
        self._undoings: list[tuple[Site, _Block]] = []
        self._starts: list[tuple[Path, _Block]] = []

    def run(self, seeds: Mapping[str, str]) -> Body:
        found = [read for site in self._accesses.sites.values() for read in self._outline.active_reads(site)]
        for name, seed in seeds.items():
            if name in self._steady - {read.tensor for read in found}:
                self._totals[name] = seed  # nothing is added to it
            else:
                self.send_seed(name, seed, self._accesses.writers[name][-1].statement.subscripts)
        self._visit_body(self._outline.body, ())
        for name, output in self._outputs.items():
            if name not in self._totals:
                self.write(output, self.total(name) or [self.draft.everywhere(output)])
                continue
            self._flush(name)
            if self._totals[name] != output:
                whole = self.draft.everywhere(output)
                self._emit(replace(whole, value=self.draft.read(self._totals[name], whole.subscripts)))
        self._fill_undoings()
        return self._levels[0].block.body()

    def _is_steady(self, name: str) -> bool:
        """Whether only its final values matter. Each element of its gradient then stays as it is once it is read."""
        accesses = self._accesses
        for site in accesses.sites.values():
            own = self._outline.active_reads(site)
            if not all(accesses.is_settled(name, site.access(x.subscripts)) for x in own if x.tensor == name):
                return False
        return not any(map(self._discards, accesses.writers[name]))

    def _discards(self, site: Site) -> bool:
        """Whether a store may throw away something that has a gradient."""
        earlier = filter(self._outline.active_reads, self._accesses.writers[site.statement.target])
        assigns = site.statement.reset or not site.statement.reduction
        return assigns and any(self._accesses.overwrites(site, other.written, is_after=True) for other in earlier)

    # Going through the loops

    def _visit_body(self, body: Body, loop: Path) -> None:
        self._starts.append((loop, self._gap()))
        for position, item in reversed(list(enumerate(body))):
            path = (*loop, position)
            self._begin_gathers(path)
            if isinstance(item, Loop):
                self._visit_loop(item, path)
            else:
                self._visit_site(self._accesses.sites[path])
        for name in [name for name in self._gathers if self.draft.depth(name) == len(loop)]:
            self._fill_gather(name)
        for name in dict.fromkeys([*self.received, *sorted(self._stale)]):
            if self.draft.depth(name) < len(loop):
                self._flush(name)
        self._stale.clear()

    def _visit_loop(self, loop: Loop, path: Path) -> None:
        depth = len(self.draft.turns)
        written = dict.fromkeys(statement.target for statement in statements_in(loop.body))
        carried = [name for name in written if name in self.varying and self.draft.depth(name) <= depth]
        for name in (*carried, *sorted(self._stale)):
            self._flush(name)
        self._flush_readers({*self._changing(), *self._keeper.undone.values()})
        for name in carried:
            self._total(name)
        level = _Level(_Block(loop=replace(loop, is_reversed=not loop.is_reversed)))
        self._levels[-1].block.items.append(level.block)
        self._levels.append(level)
        self.received = level.received
        with self.draft.within((*self.draft.turns, loop.index)):
            self._visit_body(loop.body, path)
        self._levels.pop()
        self.received = self._levels[-1].received

    def _visit_site(self, site: Site) -> None:
        name, self._site = site.statement.target, site
        if name not in self._outline.mutable:
            if name in self._totals:
                self._flush(name)
                self.gradients[name] = self._totals[name]
            self.visit(self._outline.step(site))
            self._emit_helpers()
            return
        self._flush(name)
        if name in self._keeper.undone:
            self._flush_readers({self._keeper.undone[name]})
        self._undoings.append((site, self._gap()))
        if name in self._totals:
            self._visit_store(site)

    def _fill_undoings(self) -> None:
        """To take a store back takes its subscripts, which may have to be taken back too."""
        count = -1
        while count < (count := sum(len(gap.items) for _, gap in self._undoings)):
            for site, gap in self._undoings:
                if not gap.items and (undoing := self._keeper.undoing(site)):
                    gap.items.append(undoing)
        for loop, gap in self._starts:
            gap.items += self._keeper.starts(loop)

    # Stores

    def _visit_store(self, site: Site) -> None:
        store, name, draft = site.statement, site.statement.target, self.draft
        seed = draft.read(self._totals[name], store.subscripts)
        own = [read for read in self._outline.active_reads(site) if read.tensor == name]
        if name in self._steady:
            if name in self._gathers and self._outline.active_reads(site):
                self._gathers[name].gaps.append((site, self._gap()))
            self._pass_down_store(store, seed)
        elif not own and not self._discards(site):
            self._pass_down_store(store, seed)
        elif updates_state(store, draft.tensors[name].shape, [turn.name for turn in site.turns]):
            self._pass_down_store(store, seed)
            self._pass_through(store, seed.tensor)
            self._stale.add(name)
        else:
            self._visit_slice(site, seed, [read.subscripts for read in own])

    def _pass_down_store(self, store: Statement, seed: Read) -> None:
        if store.reduction is Reduction.LOGSUMEXP:
            self.pass_down_logsumexp(store, seed, self._result(store))
        elif has_slope(store, self.draft):
            self.pass_down(store, Guarded((), seed))

    def _pass_through(self, store: Statement, gradient: str) -> None:
        """The elements whose old values outlast the store keep their gradient."""
        whole = self.draft.everywhere(store.target, store.subscripts)
        guards: tuple[Expr, ...] = ()
        if store.reset or not store.reduction:
            lost = cleared(store, gradient, self.draft)
            ranges = [test for x in lost.indices for test in within(x.start, Var(x.name), x.stop)]
            if not (tests := unsure([*ranges, *lost.guards], whole.indices, self.draft)):
                return
            guards = (negation(all_of(tests)),)
        self.send(store.target, whole, Guarded(guards, self.draft.read(gradient, whole.subscripts)))

    def _visit_slice(self, site: Site, seed: Read, own: Sequence[tuple[Expr, ...]]) -> None:
        """A store on a part of a tensor whose other values matter too."""
        store, draft, gradient = site.statement, self.draft, seed.tensor
        in_place = store.subscripts if store.reduction is None else None
        overlaps = any(at != in_place and may_overlap(site.access(at), site.written) for at in own)
        shares = adjoints(store.value, Guarded((), seed), {store.target}, draft) if overlaps else ()
        # One statement reads all of its seeds before it adds to any.
        if overlaps and (self._discards(site) or len(shares) > 1):
            points = bounded(footprint(seed, store, draft), len(draft.turns), draft)
            copy = draft.per_point(f"{gradient}_new", seed.type, points)
            self._emit(self._keeper.resolve(storing(copy, points, points.value), site))
            seed = in_copy(copy, seed.subscripts, points)
        self._pass_down_store(store, seed)
        if not self._discards(site):
            return self._flush(store.target)
        rest = self._keeper.resolve(cleared(store, gradient, draft), site)
        if not overlaps:
            received = self.received.pop(store.target, [])
            same = [x for x in received if x.scatter.subscripts == rest.subscripts and store.reduction is None]
            self.received[store.target] = [x for x in received if x not in same]
            self._flush(store.target)
            terms = [Guarded(x.scatter.guards[len(store.guards) :], x.scatter.value).or_zero for x in same]
            rest = replace(rest, value=reduce(add, terms) if terms else ZERO)
        return self._emit(rest)

    def _result(self, store: Statement) -> Read:
        return Read(RESULT, store.subscripts, self.draft.tensors[store.target].type)

    # Where a contribution goes

    def pass_down(self, statement: Statement, seed: Guarded) -> None:
        shares = adjoints(statement.value, seed, self.varying, self.draft)
        own = [(read, share) for read, share in shares if read.tensor not in self._gathers]
        self._shared_calls = repeated_calls(
            x.value for at, x in own if self._is_new_each_turn(at.tensor, at.subscripts)
        )
        super().pass_down(statement, seed)
        self._shared_calls = set()

    def _is_new_each_turn(self, name: str, subscripts: Sequence[Expr]) -> bool:
        turns = [turn.name for turn in self.draft.turns[self.draft.depth(name) :]]
        return set(turns) <= set(variables(*subscripts))

    def deliver(self, contribution: Contribution) -> None:
        if (site := self._site) is None:
            return super().deliver(contribution)
        self._emit_helpers()
        original, name = contribution.scatter, contribution.scatter.target
        scatter = self._keeper.resolve(self._reading_result(original, site), site)
        contribution = replace(
            contribution, scatter=unrotated(scatter, self.draft.lookup(name).shape, self.draft.statics)
        )
        if name in self._gathers:
            over_turns = self._over_turns(contribution, self.draft.depth(name))
            return self._gathers[name].contributions.append((over_turns, site.access(original.subscripts, original)))
        writers = self._accesses.writers.get(name, ())
        shared = [n for n in range(len(site.path)) if any(writer.is_inside(site.path[:n]) for writer in writers)]
        depth = max([self.draft.depth(name), *shared])  # the loops past this leave the tensor alone
        shares_calls = not self._shared_calls.isdisjoint(costly_calls(original.value))
        stays = shares_calls and self._is_new_each_turn(name, original.subscripts)  # see sharing.py
        if depth < len(site.around) and not stays and self._is_better_after(contribution.scatter, depth):
            return self._levels[depth].received[name].append(self._over_turns(contribution, depth))
        if depth < len(site.around) and self._sums_channels(contribution.scatter, depth):
            contribution = self._by_channel(contribution, depth, site)
        return super().deliver(contribution)

    def _reading_result(self, scatter: Statement, site: Site) -> Statement:
        """The slope of `exp` or `tanh` is found from their result, which saves keeping their argument."""
        store = site.statement
        is_exact = store.value.type is self.draft.tensors[store.target].type is store.value.type.arithmetic
        if store.target not in self._outline.mutable or store.reduction or not is_exact:
            return scatter
        if store.value in reads(store.value) or not self._keeper.has_result_at_hand(site):
            return scatter
        result = self._result(store)
        return replace(scatter, value=replaced(scatter.value, {store.value: result}))

    def _changing(self) -> set[str]:
        return {total for name, total in self._totals.items() if name in self._outline.mutable - self._steady}

    def is_final(self, gradient: str) -> bool:
        return gradient not in self._changing()

    def _passing_reads(self, scatter: Statement, depth: int) -> list[Read]:
        """Those of gradients that will be gone after the loops past `depth`."""
        changing = self._changing()
        found = [x for x in reads(*scatter.expressions) if x.tensor in changing or self.draft.depth(x.tensor) > depth]
        return [read for read in found if isinstance(read, Read)]

    def _is_better_after(self, scatter: Statement, depth: int) -> bool:
        """Whether to sum over all turns at once. A history is worth that only for a contraction, which reuses it."""
        if not scatter.tensors_read.isdisjoint(self._keeper.undone.values()):
            return False
        copies = [footprint(read, scatter, self.draft) for read in self._passing_reads(scatter, depth)]
        return all(len(copy.indices) < len(scatter.indices) and not reads(*copy.bounds) for copy in copies)

    def _over_turns(self, contribution: Contribution, depth: int) -> Contribution:
        """The same for all turns of the loops past `depth`, reading histories of what those turns throw away."""
        assert self._site
        draft, scatter = self.draft, contribution.scatter
        copies: dict[Expr, Expr] = {}
        for read in self._passing_reads(scatter, depth):
            points = footprint(read, replace(scatter, guards=scatter.guards[: len(self._site.statement.guards)]), draft)
            if (key := (points, depth, self._site.path[:-1], self._stores[read.tensor])) not in self._copies:
                self._copies[key] = draft.per_point(f"{read.tensor}_kept", read.type, points, depth)
                self._emit(storing(self._copies[key], points, points.value))
            copies[read] = self._copies[key]
        scatter = scatter.map(lambda root: replaced(root, copies))
        turns = draft.turns[depth:]
        large = [*(turn.name for turn in turns), *contribution.large]
        return Contribution(replace(scatter, indices=(*turns, *scatter.indices)), large)

    def _picking_turns(self, scatter: Statement, depth: int) -> list[Index]:
        """Those past `depth` that say which elements it adds to."""
        return [turn for turn in self.draft.turns[depth:] if turn.name in variables(*scatter.subscripts)]

    def _sums_channels(self, scatter: Statement, depth: int) -> bool:
        """Whether it adds the points of a fixed box to the same few elements in each turn of the loop at `depth`."""
        turns, picking = self.draft.turns[depth:], self._picking_turns(scatter, depth)
        bounds = [*scatter.bounds, *(bound for turn in picking for bound in (turn.start, turn.stop))]
        is_box = set(variables(*bounds)).isdisjoint(turn.name for turn in turns) and not reads(*bounds)
        is_map = self._site is not None and len(gathers.assigned(self._site)) == len(scatter.indices)
        is_summed = any(index.name not in variables(*scatter.subscripts) for index in scatter.indices)
        is_plain = not reads(*scatter.subscripts) and not divisions(*scatter.subscripts)
        is_worth_it = is_summed or (scatter.target in self._outputs and self._is_narrow(scatter, depth))
        return is_box and is_map and is_worth_it and is_plain and turns[0] not in picking

    def _is_narrow(self, scatter: Statement, depth: int) -> bool:
        """Whether a turn has at most one row of points. Such loops run for millions of turns, too many for float32."""
        return len(scatter.indices) + len(self._picking_turns(scatter, depth)) <= 1

    def _by_channel(self, contribution: Contribution, depth: int, site: Site) -> Contribution:
        """Each point gets a total of its own, and those are summed after the loop: no point then waits for another."""
        draft, scatter = self.draft, contribution.scatter
        points = replace(scatter, indices=(*self._picking_turns(scatter, depth), *scatter.indices))
        if (key := (points.target, points.subscripts, points.indices, site.path[: depth + 1])) not in self._copies:
            with draft.within(draft.turns[:depth]):
                target = draft.lookup(scatter.target)
                type = target.type.double if self._is_narrow(scatter, depth) else target.type.arithmetic
                parts = self._copies[key] = draft.per_point(f"d_{target.name}_parts", type, points)
                inside = tuple(inside_tests(scatter.subscripts, target.shape))
                total = without_sure_guards(replace(points, guards=inside, value=parts), draft)
            self._totals[parts.tensor] = parts.tensor
            self._levels[depth].received[scatter.target].append(replace(contribution, scatter=total))
        parts = self._copies[key]
        return replace(contribution, scatter=replace(scatter, target=parts.tensor, subscripts=parts.subscripts))

    # Gradients as gathers

    def _begin_gathers(self, path: Path) -> None:
        """For the tensors whose last store is in the item at `path`."""
        draft = self.draft
        for name in sorted(self._steady):
            is_last = self._accesses.writers[name][-1].path[: draft.depth(name) + 1] == path
            if not is_last or not gathers.is_gatherable(name, self._outline, self._keeper, draft):
                continue
            received = self.received.get(name, [])
            changing = {*self._changing(), *self._keeper.undone.values()}
            is_lasting = all(changing.isdisjoint(x.scatter.tensors_read) for x in received)
            if name in self._totals or not is_lasting or not all(gathers.is_map(x.scatter) for x in received):
                self._flush(name)
                whole = draft.everywhere(name, self._accesses.writers[name][-1].statement.subscripts)
                later = draft.read(self._totals.pop(name), whole.subscripts)
                received = [Contribution(replace(whole, reduction=Reduction.SUM, value=later), ())]
            self.received.pop(name, None)
            self._gathers[name] = _Gather([(contribution, None) for contribution in received])
            self._total(name)

    def _fill_gather(self, name: str) -> None:
        gather = self._gathers.pop(name)
        for store, gap in gather.gaps:
            contributions = [
                contribution
                for contribution, reader in gather.contributions
                if reader is None or self._accesses.may_follow(name, store.written, reader)
            ]
            with self.draft.within(store.turns):
                gap.items += gathers.gathered_slice(self._totals[name], store.statement, contributions, self.draft)

    # Writing

    def _total(self, name: str) -> str:
        if name not in self._totals:
            output = self._outputs.get(name)
            is_wide = output and not self.draft.tensors[output].type.may_be_half
            self._totals[name] = output if output and is_wide else self.declare_gradient(name)
        return self._totals[name]

    def _flush(self, name: str) -> None:
        """Bring a gradient up to date with what it has received at this level."""
        contributions, draft = self.received.pop(name, []), self.draft
        is_new = name not in self._totals and draft.depth(name) == len(draft.turns)
        if is_new and contributions:
            sums = accumulate(contributions, draft.lookup(name).shape, draft)
            statements = [replace(statement, target=self._total(name)) for statement in sums]
        elif name in self._stale:
            self._stale.discard(name)
            statements = updates.replacing(self._total(name), contributions, draft)
        else:
            statements = updates.adding(self._total(name), contributions, draft) if contributions else []
        for statement in statements:
            if name not in self._steady:
                self._flush_readers({statement.target})
            self._append(statement)

    def _flush_readers(self, tensors: set[str]) -> None:
        for name in list(self.received):
            if any(not tensors.isdisjoint(x.scatter.tensors_read) for x in self.received.get(name, ())):
                self._flush(name)

    def write(self, target: str, statements: Sequence[Statement]) -> None:
        self._emit_helpers()
        for statement in statements:
            self._emit(replace(statement, target=target))

    def _emit_helpers(self) -> None:
        """The rules for ties and products leave their statements in the draft."""
        for statement in self.draft.take():
            assert self._site
            self._emit(self._keeper.resolve(statement, self._site))

    def _emit(self, statement: Statement) -> None:
        self._flush_readers({statement.target} & self._changing())
        self._append(statement)

    def _append(self, statement: Statement) -> None:
        self._stores[statement.target] += 1
        self._levels[-1].block.items.append(statement)

    def _gap(self) -> _Block:
        self._levels[-1].block.items.append(gap := _Block())
        return gap
