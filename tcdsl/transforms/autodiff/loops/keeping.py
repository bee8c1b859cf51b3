"""Where the backward pass finds the forward values that a statement read. Each read takes the first way that fits.

the read is settled (see accesses.py)     Y(c, t - 1)          the tensor is its own history
it is of a local that is a cheap map      exp(A(d) * S(t))     the formula
it is of any other local                  G_kept(t, b, d)      a copy from each turn
each turn updates the whole tensor        U_kept(t, y, x)      a copy from each turn
it is of the elements being written       A_old(k, i)          a copy of those
it is of fewer elements than are written  A_old(k)             a copy of those
otherwise                                 A_undone(i, j)       a copy, whose stores the backward pass takes back

Only the last changes as the backward pass runs. The others are *lasting*: they may be read at any later time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcdsl.arith.polynomials import polynomial
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.bodies import map_body
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import (
    Body,
    Expr,
    Index,
    Loop,
    Padded,
    Read,
    Statement,
    reads,
    substitute,
    variables,
    walk,
)
from tcdsl.ir.tensor.renaming import rewrite_statement
from tcdsl.transforms.accesses import Access, Path, Site
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.loops.footprints import (
    bounded,
    colliding_indices,
    footprint,
    in_copy,
    is_whole,
    updates_state,
    whole_axes,
)
from tcdsl.transforms.autodiff.loops.outline import Outline
from tcdsl.transforms.autodiff.steps import statements_of, storing

RESULT = "<result>"  # as the tensor of a read: the statement's target, once it is written

# Of a local's formula, with the locals in it written out too. Stencils of stencils would grow with each level.
_MOST_RECOMPUTED_READS = 12


class Keeper:
    def __init__(self, outline: Outline, draft: Draft) -> None:
        self._outline, self._accesses, self._draft = outline, outline.accesses, draft
        self._copies: dict[Path, list[Statement]] = defaultdict(list)  # to run before the item that is there
        self._histories: dict[tuple[str, Path], Read] = {}  # of whole tensors, with a turn's subscripts
        self._footprints: dict[tuple[Statement, Path], Read] = {}
        self._formulas: dict[str, Expr | None] = {}
        self.undone: dict[str, str] = {}
        self._undone_reads: dict[str, dict[Access, None]] = defaultdict(dict)

    def resolve(self, statement: Statement, site: Site) -> Statement:
        """The statement, reading what the forward values were just before `site`."""
        done: dict[Expr, Expr] = {}
        for node in walk(*statement.expressions):
            done[node] = node.with_operands([done[operand] for operand in node.operands])
            if isinstance(node, Read | Padded) and (node.tensor in self._accesses.writers or node.tensor == RESULT):
                done[node] = self._resolve_read(node, done[node].operands, statement, site)
        return statement.map(done.__getitem__)

    def is_lasting(self, site: Site) -> bool:
        """Whether all that the statement reads is."""
        statement = site.statement
        return not any(
            read.tensor in self._outline.mutable
            and not self._accesses.is_settled(read.tensor, site.access(read.subscripts))
            and self._state_place(read.tensor, site.path, site) is None
            and not _is_own_element(read, statement)
            for read in reads(*statement.expressions)
        )

    def has_result_at_hand(self, site: Site) -> bool:
        """Whether reading RESULT is likely to take no history that would not be kept anyway."""
        statement = site.statement
        if self._accesses.is_settled(statement.target, site.written, is_after=True):
            return True
        is_state = self._state_place(statement.target, _next(site.path), site) is not None
        return is_state and not statement.tensors_read.isdisjoint(self._accesses.writers)

    def _resolve_read(self, read: Read | Padded, operands: Sequence[Expr], domain: Statement, site: Site) -> Expr:
        is_after = read.tensor == RESULT
        if is_after:
            read = self._draft.read(site.statement.target, read.subscripts)
        name, access, now = read.tensor, site.access(read.subscripts, domain), site.path
        resolved = read.with_operands(operands)
        assert isinstance(resolved, Read | Padded)
        if name not in self._outline.mutable or self._accesses.is_settled(name, access, is_after):
            return self.final(resolved)
        now = _next(now) if is_after else now
        if (place := self._state_place(name, now, site)) is not None:
            return _in_history(resolved, self._history(name, place))
        is_own = _is_own_element(read, site.statement)
        is_written = is_own and read.subscripts == site.statement.subscripts
        points = self._footprint(name, read.subscripts, site.statement if is_written else domain, site)
        if is_own or self._is_cheaper_than_undoing(points, access, site):
            return self._in_place_of(resolved, self._footprint_copy(points, resolved.subscripts, site, now))
        if name not in self.undone:
            tensor = self._draft.tensors[name]
            self.undone[name] = self._draft.declare(
                f"{name}_undone", tensor.type, tensor.shape, self._draft.depth(name)
            )
        self._undone_reads[name][access] = None
        return _in_history(resolved, Read(self.undone[name], (), read.type))

    def final(self, read: Read | Padded) -> Expr:
        """What the element is in the end, or for a local at the end of its turn."""
        name, depth = read.tensor, self._draft.depth(read.tensor)
        if not depth:
            return read
        last = self._accesses.writers[name][-1]
        if name not in self._formulas:
            self._formulas[name] = self._formula(last)
        if (formula := self._formulas[name]) is None:
            return _in_history(read, self._history(name, _next(last.path[: depth + 1])))
        indices = dict(zip(variables(*last.statement.subscripts), read.subscripts, strict=True))
        return self._in_place_of(read, substitute(formula, indices))

    def _formula(self, site: Site) -> Expr | None:
        """A local's value, if it is better worked out again than kept."""
        statement, tensor = site.statement, self._draft.tensors[site.statement.target]
        is_map = statement.reduction is None and not statement.guards and is_whole(statement, tensor.shape)
        if tensor.name in self._outline.mutable or not is_map or not self.is_lasting(site):
            return None
        value = self.resolve(statement, site).value
        histories = {read.tensor for read in (*self._histories.values(), *self._footprints.values())}
        kept = {read.tensor for read in reads(value)} & histories
        own_degree = degree(tensor.shape) + len(site.around)
        if len(reads(value)) > _MOST_RECOMPUTED_READS or len(kept) > 1:
            return None
        if any(degree(self._draft.tensors[name].shape) > own_degree for name in kept):
            return None
        return value if value.type is tensor.type else build.cast(tensor.type, value)

    def _in_place_of(self, read: Read | Padded, element: Expr) -> Expr:
        return build.select(self._draft.is_inside(read), element, read.default) if isinstance(read, Padded) else element

    def _state_place(self, name: str, now: Path, site: Site) -> Path | None:
        """Where to copy all of a tensor to know it at `now`, unless that would cost more than the turn there."""
        writers, shape = self._accesses.writers[name], self._draft.tensors[name].shape
        depth = max(n for n in range(len(now)) if any(writer.is_inside(now[:n]) for writer in writers))
        loop, turns = now[:depth], [index.name for index in site.turns]
        inside = [writer for writer in writers if writer.is_inside(loop)]
        direct = [writer.statement for writer in inside if len(writer.around) == depth]
        if not any(updates_state(statement, shape, turns) for statement in direct):
            return None
        return (*loop, max((w.path[depth] + 1 for w in inside if w.path[depth] < now[depth]), default=0))

    def _history(self, name: str, place: Path) -> Read:
        """Keep all of a tensor as it is before the item at `place`."""
        if (name, place) not in self._histories:
            draft, writer = self._draft, next(w for w in self._accesses.writers[name] if w.is_inside(place[:-1]))
            turns, tensor = writer.turns[: len(place) - 1], draft.tensors[name]
            with draft.within(turns):
                whole = draft.everywhere(name, writer.statement.subscripts)
                turn = draft.per_point(f"{name}_kept", tensor.type, replace(whole, indices=()), 0, tensor.shape)
            element = draft.read(name, whole.subscripts)
            self._copies[place].append(
                storing(draft.read(turn.tensor, turn.subscripts + whole.subscripts), whole, element)
            )
            self._histories[name, place] = turn
        return self._histories[name, place]

    def _footprint_copy(self, points: Statement, subscripts: Sequence[Expr], site: Site, place: Path) -> Read:
        """Keep a footprint as it is before the item at `place`, and give the copy of the element at `subscripts`."""
        draft = self._draft
        with draft.within(site.turns):
            points = bounded(points, 0, draft)
            if (points, place) not in self._footprints:
                role = "old" if place == site.path else "kept"
                copy = draft.per_point(f"{points.target}_{role}", points.value.type, points, 0)
                self._copies[place].append(storing(copy, points, points.value))
                self._footprints[points, place] = copy
        return in_copy(self._footprints[points, place], subscripts, points)

    def _footprint(self, name: str, subscripts: Sequence[Expr], domain: Statement, site: Site) -> Statement:
        with self._draft.within(site.turns):
            return footprint(self._draft.read(name, subscripts), domain, self._draft)

    def _is_cheaper_than_undoing(self, points: Statement, access: Access, site: Site) -> bool:
        """Whether a read's footprint has fewer axes, over all turns, than that of a store which may overwrite it."""
        if not points.tensors_read <= {*self._accesses.writers, *self._draft.parameters}:
            return False
        stores = [x for x in self._accesses.writers[points.target] if self._accesses.overwrites(x, access)]
        logs = [(x, self._footprint(points.target, x.statement.subscripts, x.statement, x)) for x in stores]
        return any(len(site.around) + len(points.indices) < len(x.around) + len(log.indices) for x, log in logs)

    def undoing(self, site: Site) -> Statement | Loop | None:
        """What takes a store back, if it may change something that the backward pass has asked for so far."""
        statement, draft = site.statement, self._draft
        if not any(self._accesses.overwrites(site, read) for read in self._undone_reads.get(statement.target, ())):
            return None
        with draft.within(site.turns):
            if statement.reset and not statement.keeps_rest:
                statement = draft.everywhere(statement.target, statement.subscripts)
            elif statement.keeps_rest:
                statement = replace(statement, indices=site.written.indices, guards=site.written.guards)
            points = bounded(self._footprint(statement.target, statement.subscripts, statement, site), 0, draft)
            if colliding_indices(points) and reads(*points.bounds):  # they cannot be loops
                points = whole_axes(points, draft)
        old = self._footprint_copy(points, points.subscripts, site, site.path)
        undo = replace(self.resolve(replace(points, value=ZERO), site), target=self.undone[statement.target], value=old)
        # An `=` must not name an element twice, even with the same value. Loops may.
        looped = colliding_indices(undo)
        if any(_uses_indices(index, undo) for index in looped):
            looped = list(undo.indices)
        item: Statement | Loop = replace(undo, indices=tuple(x for x in undo.indices if x not in looped))
        for index in reversed(looped):
            item = Loop(index, (item,))
        return item

    def starts(self, loop: Path) -> Iterator[Statement]:
        """The first values of the undone copies that are locals of this loop, or at `()` of none."""
        for name, copy in self.undone.items():
            writer = self._accesses.writers[name][0]
            if self._draft.depth(name) == len(loop) and writer.is_inside(loop):
                with self._draft.within(writer.turns[: len(loop)]):
                    whole = self._draft.everywhere(copy, writer.statement.subscripts)
                yield replace(whole, value=self.final(self._draft.read(name, whole.subscripts)))

    def both_passes(self, backward: Body) -> tuple[Body, Body]:
        """The forward pass with its copies, and `backward`."""
        moved = self._share_histories()

        def reading_shared(node: Expr) -> Expr:
            if not isinstance(node, Read | Padded) or node.tensor not in moved:
                return node
            name, axis, shift = moved[node.tensor]
            at = [(polynomial(x) + shift).expr if n == axis else x for n, x in enumerate(node.subscripts)]
            return _in_history(node.with_operands([*at, *node.operands[len(at) :]]), Read(name, (), node.type))

        return self._forward(self._outline.body, ()), map_body(backward, lambda s: rewrite_statement(s, reading_shared))

    def _share_histories(self) -> dict[str, tuple[str, int, int]]:
        """A turn starts with what the one before ended with. One history with a further slot then serves for both.

        Returns, for each history that is affected, the one to read instead and the axis and size of the shift.
        """
        moved: dict[str, tuple[str, int, int]] = {}
        for (name, place), start in self._histories.items():
            path, axis = place[:-1], len(place) - 2
            last = [writer for writer in self._accesses.writers[name] if writer.is_inside(path)][-1]
            closing = _next(last.path[: len(place)])
            end = self._histories.get((name, closing))
            if place[-1] or end is None or self._draft.depth(name) > axis or _uses_turns(last.turns[axis], last):
                continue
            is_reversed, tensor = last.around[axis].is_reversed, self._draft.tensors[end.tensor]
            count = tensor.shape[axis]
            shape = (*tensor.shape[:axis], (polynomial(count) + 1).expr, *tensor.shape[axis + 1 :])
            shared = min(start.tensor, end.tensor)  # the shorter name
            self._draft.tensors[shared] = replace(tensor, name=shared, shape=shape)
            moved[start.tensor] = shared, axis, int(is_reversed)
            moved[end.tensor] = shared, axis, int(not is_reversed)
            self._copies[place] = [copy for copy in self._copies[place] if copy.target != start.tensor]
            copies = self._copies[closing]
            at = next(n for n, copy in enumerate(copies) if copy.target == end.tensor)
            copies[at] = replace(copies[at], target=shared)
            self._copies[path].append(_at_slot(copies[at], axis, count if is_reversed else ZERO))
            copies[at] = _at_slot(copies[at], axis, (polynomial(end.subscripts[axis]) + int(not is_reversed)).expr)
        return moved

    def _forward(self, body: Body, loop: Path) -> Body:
        items: list[Statement | Loop] = []
        for position, item in enumerate(body):
            path = (*loop, position)
            items += self._copies.get(path, ())
            if isinstance(item, Loop):
                items.append(replace(item, body=self._forward(item.body, path)))
            else:
                site = self._accesses.sites[path]
                with self._draft.within(site.turns):
                    items += statements_of(self._outline.step(site), self._draft)
        return (*items, *self._copies.get((*loop, len(body)), ()))


def degree(shape: Sequence[Expr]) -> int:
    """How many of the sizes may be large. It is all there is to compare tensors by, as sizes are unknown."""
    return sum(polynomial(size).constant is None for size in shape)


def _next(path: Path) -> Path:
    return (*path[:-1], path[-1] + 1)


def _is_own_element(read: Read | Padded, statement: Statement) -> bool:
    """Whether it is what the statement writes, or may say where that is, which taking the store back needs first."""
    places = {lookup.tensor for lookup in reads(*statement.subscripts, *statement.bounds)}
    return read.tensor == statement.target and (read.subscripts == statement.subscripts or read.tensor in places)


def _uses_indices(index: Index, statement: Statement) -> bool:
    return any(other.name in variables(index.start, index.stop) for other in statement.indices)


def _uses_turns(index: Index, site: Site) -> bool:
    return any(turn.name in variables(index.start, index.stop) for turn in site.turns)


def _at_slot(copy: Statement, axis: int, slot: Expr) -> Statement:
    return replace(copy, subscripts=(*copy.subscripts[:axis], slot, *copy.subscripts[axis + 1 :]))


def _in_history(read: Expr, turn: Read) -> Read | Padded:
    """The same element of `turn`'s tensor, after `turn`'s subscripts."""
    assert isinstance(read, Read | Padded)
    return type(read)(turn.tensor, (*turn.subscripts, *read.subscripts), *read.fields[2:])
