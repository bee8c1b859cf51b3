"""A tensor that many statements write slice by slice, as one tensor per slice until all of it is needed.

Y(1, d) = tanh(Y(0, d))   Y(2, d) = tanh(Y(1, d))   ...
->   Y_at1(d) = tanh(Y(0, d))   Y_at2(d) = tanh(Y_at1(d))   ...   Y(1, d) = Y_at1(d)   Y(2, d) = Y_at2(d)   ...

Otherwise each statement would make a version of the whole tensor, and a gradient of that version.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.logic import TRUE, all_of, within
from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Expr, Index, Padded, Read, Statement, Tensor, Var, reads, variables
from tcdsl.ir.tensor.renaming import rewrite_statement
from tcdsl.ir.types import Type
from tcdsl.transforms.autodiff.draft import Draft

_FEW_UPDATES = 8  # taking a tensor apart and joining it costs several whole versions itself
_MOST_CHOICES = 8  # a read that may reach more slices needs the whole tensor, as each choice is tested at every point

Place = tuple[Polynomial, ...]  # a slice's subscripts along the axes that it lacks


@dataclass(frozen=True)
class Write:
    """If it `joins`, the statement fills elements that the statements of its target just before left at 0."""

    statement: Statement
    joins: bool = False


def in_slices(statements: Sequence[Statement], draft: Draft) -> Iterator[Write]:
    """The same computation. The slices are declared in `draft`."""
    sliced = {name: _Slices(draft.tensors[name], axes, draft) for name, axes in _sliced_axes(statements).items()}
    written: set[str] = set()
    for statement in statements:
        for read in reads(*statement.expressions):
            if read.tensor in sliced and sliced[read.tensor].reached(read, statement) is None:
                yield from sliced[read.tensor].join()
        resolved = _reading_slices(statement, sliced) if sliced else statement
        if statement.target not in sliced or statement.target not in written:
            yield Write(resolved)
        else:
            yield from sliced[statement.target].update(resolved)
        written.add(statement.target)
    for slices in sliced.values():
        yield from slices.join()


def _fixed_axes(statement: Statement) -> tuple[int, ...]:
    """Those along which an update's left subscript is the same at every point."""
    names = {index.name for index in statement.indices}
    lefts = () if statement.reset else statement.subscripts
    return tuple(axis for axis, left in enumerate(lefts) if names.isdisjoint(variables(left)) and not reads(left))


def _sliced_axes(statements: Sequence[Statement]) -> dict[str, tuple[int, ...]]:
    counts: dict[str, Counter[tuple[int, ...]]] = defaultdict(Counter)
    for statement in statements:
        if axes := _fixed_axes(statement):
            counts[statement.target][axes] += 1
    return {name: count.most_common(1)[0][0] for name, count in counts.items() if count.total() > _FEW_UPDATES}


def _reading_slices(statement: Statement, sliced: dict[str, _Slices]) -> Statement:
    def resolved(node: Expr) -> Expr:
        if isinstance(node, Read | Padded) and node.tensor in sliced:
            return sliced[node.tensor].read(node, statement)
        return node

    return rewrite_statement(statement, resolved)


class _Slices:
    """The slices that are newer than their tensor. Their places differ by constants, so no two are the same."""

    def __init__(self, tensor: Tensor, axes: tuple[int, ...], draft: Draft) -> None:
        self._tensor, self._axes, self._draft = tensor, axes, draft
        self._names: dict[Place, str] = {}
        self._certain: set[Place] = set()  # written unconditionally, so it is an error if they are out of bounds

    def reached(self, read: Read | Padded, statement: Statement) -> list[Place] | None:
        """The places that `read` may be at, or None if they are many or cannot be told from the slices'."""
        if reads(*self._fixed(read.subscripts)):
            return None
        choices = []
        for subscript in self._fixed(read.subscripts):
            span = ends(polynomial(subscript), statement.indices, self._draft.facts)
            if span is None or (width := (span[1] - span[0]).constant) is None or width >= _MOST_CHOICES:
                return None
            choices.append([span[0] + offset for offset in range(width + 1)])
        if math.prod(map(len, choices)) > _MOST_CHOICES:
            return None
        places = list(itertools.product(*choices))
        return places if all(map(self._is_comparable, places)) else None

    def read(self, read: Read | Padded, statement: Statement) -> Expr:
        places = (self.reached(read, statement) or []) if self._names else []
        newer = [place for place in places if place in self._names]
        if not newer:
            return read
        fixed, rest = self._fixed(read.subscripts), self._rest(read.subscripts)

        def element(place: Place) -> Expr:
            plain = self._draft.read(self._names[place], rest)
            return build.padded(plain, read.default) if isinstance(read, Padded) and rest else plain

        value = element(newer.pop()) if newer == places else read
        for place in newer:
            is_there = all_of(build.binary("==", a, b.expr) for a, b in zip(fixed, place, strict=True))
            value = build.select(is_there, element(place), value)
        if isinstance(read, Padded) and ((inside := self._inside(fixed, statement.indices)) or not rest):
            return build.select(all_of(inside), value, read.default)
        return value

    def update(self, statement: Statement) -> Iterator[Write]:
        if not set(self._axes) <= set(_fixed_axes(statement)):
            yield from self.join()
            yield Write(statement)
            return
        place = tuple(map(polynomial, self._fixed(statement.subscripts)))
        if not self._is_comparable(place):
            yield from self.join()
        rest, shape = self._rest(statement.subscripts), self._rest(self._tensor.shape)
        ranges = {(Var(index.name), index.start, index.stop) for index in statement.indices}
        if not statement.guards and ranges == {(left, ZERO, size) for left, size in zip(rest, shape, strict=True)}:
            self._certain.add(place)
        if place not in self._names:
            label = "_".join(str(abs(x.terms.get((), 0))) for x in place)
            self._names[place] = self._draft.declare(f"{self._tensor.name}_at{label}", self._tensor.type, shape)
            whole, at = self._over(place, rest)
            yield Write(replace(whole, value=self._draft.read(self._tensor.name, at)))
        yield Write(replace(statement, target=self._names[place], subscripts=rest))

    def join(self) -> Iterator[Write]:
        """Bring the tensor up to date."""
        if not self._names:
            return
        draft, tensor = self._draft, self._tensor
        everywhere = draft.everywhere(tensor.name)
        kept: Expr = draft.read(tensor.name, everywhere.subscripts)
        if tensor.type.is_float:  # what is overwritten has no gradient
            stale = draft.declare(f"{tensor.name}_stale", Type.BOOL, self._fixed(tensor.shape))
            yield from self._marking(stale)
            kept = build.select(draft.read(stale, self._fixed(everywhere.subscripts)), ZERO, kept)
        yield Write(replace(everywhere, value=kept))
        for place, name in self._names.items():
            whole, at = self._over(place, self._rest(everywhere.subscripts))
            value = draft.read(name, whole.subscripts)
            yield Write(replace(whole, target=tensor.name, subscripts=at, value=value), joins=True)
        self._names, self._certain = {}, set()

    def _marking(self, mask: str) -> Iterator[Write]:
        """Set `mask` at the slices' places, with one statement for each run of neighbours."""
        whole = self._draft.everywhere(mask)
        for number, (*outer, start) in enumerate(x for x in self._names if (*x[:-1], x[-1] - 1) not in self._names):
            stop = start + 1
            while (*outer, stop) in self._names:
                stop += 1
            run = (Index(whole.indices[-1].name, start.expr, stop.expr),)
            at = (*(x.expr for x in outer), whole.subscripts[-1])
            yield Write(Statement(mask, at, None, False, run, self._inside(at, run), TRUE), joins=number > 0)

    def _over(self, place: Place, like: Sequence[Expr]) -> tuple[Statement, tuple[Expr, ...]]:
        """A statement over a whole slice, and the subscripts of its points in the tensor."""
        whole, fixed = self._draft.everywhere(self._names[place], like), [x.expr for x in place]
        at = list(whole.subscripts)
        for axis, subscript in zip(self._axes, fixed, strict=True):
            at.insert(axis, subscript)
        return replace(whole, guards=() if place in self._certain else self._inside(fixed)), tuple(at)

    def _inside(self, fixed: Sequence[Expr], indices: Sequence[Index] = ()) -> tuple[Expr, ...]:
        """What has to be tested to know that a place is in bounds."""
        facts = self._draft.facts.over(indices)
        pairs = zip(fixed, self._fixed(self._tensor.shape), strict=True)
        return tuple(test for x, size in pairs for test in within(ZERO, x, size) if not facts.always_holds(test))

    def _is_comparable(self, place: Place) -> bool:
        other = next(iter(self._names), place)
        return all((a - b).constant is not None for a, b in zip(place, other, strict=True))

    def _fixed(self, along_axes: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(along_axes[axis] for axis in self._axes)

    def _rest(self, along_axes: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(x for axis, x in enumerate(along_axes) if axis not in self._axes)
