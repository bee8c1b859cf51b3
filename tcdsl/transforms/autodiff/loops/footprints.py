"""The *footprint* of an access: the points that tell its elements apart. Copies and clearings cost only these.

A(i, k) in   A(i, j) += A(i, k) * B(j) where i in k:N, j in 0:M, if i != 3 && B(j) > 0   ->   i in k:N, if i != 3

It may hold elements that the statement skips, even ones outside the tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tcdsl.arith.logic import all_of, split_guards, within
from tcdsl.arith.polynomials import linear, polynomial
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Expr, Index, Read, Statement, Var, divisions, reads, rewrite, substitute, variables
from tcdsl.transforms.autodiff.draft import Draft


def footprint(access: Read, domain: Statement, draft: Draft) -> Statement:
    """`access = access` over the footprint, in bounds. `access` is evaluated at the points of `domain`."""
    names = set(variables(*access.subscripts))
    for index in reversed(domain.indices):
        if index.name in names:
            names.update(variables(index.start, index.stop))
    indices = tuple(index for index in domain.indices if index.name in names)
    others = {index.name for index in domain.indices} - names
    tests = split_guards(*domain.guards)
    guards = [x for x in tests if others.isdisjoint(variables(x)) and not reads(x) and not _may_divide_by_zero(x)]
    subscripts = tuple(map(_padded, access.subscripts)) if guards != tests or others else access.subscripts
    inside = inside_tests(subscripts, draft.lookup(access.tensor).shape)
    element = draft.read(access.tensor, subscripts)
    whole = Statement(access.tensor, subscripts, None, False, indices, (*guards, *inside), element, domain.span)
    return without_sure_guards(whole, draft)


def inside_tests(subscripts: Sequence[Expr], shape: Sequence[Expr]) -> list[Expr]:
    return [test for subscript, size in zip(subscripts, shape, strict=True) for test in within(ZERO, subscript, size)]


def bounded(points: Statement, depth: int, draft: Draft) -> Statement:
    """A footprint whose points a tensor can hold. Data may leave them no bound."""
    return points if draft.has_bounds(points, depth) else whole_axes(points, draft)


def whole_axes(points: Statement, draft: Draft) -> Statement:
    """The footprint with all of each axis that it moves along."""
    whole, own = draft.everywhere(points.target, points.subscripts), {index.name for index in points.indices}
    pairs = zip(points.subscripts, whole.subscripts, strict=True)
    return footprint(
        draft.read(points.target, [x if own.isdisjoint(variables(x)) else i for x, i in pairs]), whole, draft
    )


def in_copy(copy: Read, subscripts: Sequence[Expr], points: Statement) -> Read:
    """Where the element at `subscripts` is, if `copy` is where that of each of the footprint's `points` is."""
    own = {index.name for index in points.indices}
    pairs = zip(points.subscripts, subscripts, strict=True)
    values = {place.name: subscript for place, subscript in pairs if isinstance(place, Var) and place.name in own}
    return Read(copy.tensor, tuple(substitute(subscript, values) for subscript in copy.subscripts), copy.type)


def _may_divide_by_zero(guard: Expr) -> bool:
    return not all(build.literal(division.right) for division in divisions(guard))


def _padded(subscript: Expr) -> Expr:
    """A lookup that cannot fail at the points which the statement skips."""
    return rewrite(subscript, lambda x: build.padded(x, ZERO) if isinstance(x, Read) and x.subscripts else x)


def without_sure_guards(statement: Statement, draft: Draft) -> Statement:
    guards = unsure(statement.guards, statement.indices, draft)
    return replace(statement, guards=(all_of(guards),) if guards else ())


def unsure(guards: Iterable[Expr], indices: Sequence[Index], draft: Draft) -> list[Expr]:
    """Those that the ranges of the loops and of `indices` do not imply."""
    facts = draft.facts.over((*draft.turns, *indices))
    return [guard for guard in split_guards(*guards) if not facts.always_holds(guard)]


def colliding_indices(statement: Statement) -> list[Index]:
    """Those that no left subscript gives away. Without any, it is plain that no element is reached twice."""
    unknown = {index.name for index in statement.indices}
    for subscript in statement.subscripts * len(unknown):
        names = unknown.intersection(variables(subscript))
        if len(names) == 1 and (parts := linear(subscript, *names)) and parts[0].constant and not reads(subscript):
            unknown -= names
    return [index for index in statement.indices if index.name in unknown]


def cleared(statement: Statement, target: str, draft: Draft) -> Statement:
    """`target = 0` at the elements whose old values an `=` or a `!` throws away."""
    if statement.reset and not statement.keeps_rest:
        return draft.everywhere(target, statement.subscripts)
    indices, guards = assigned_part(statement)
    return Statement(target, statement.subscripts, None, False, indices, guards, ZERO, statement.span)


def is_whole(statement: Statement, shape: Sequence[Expr]) -> bool:
    """Whether the left subscripts are different indices that run over the whole of `shape`."""
    ranges = {(Var(index.name), index.start, index.stop) for index in statement.indices}
    sizes = zip(statement.subscripts, shape, strict=True)
    return len(set(statement.subscripts)) == len(shape) and all((x, ZERO, size) in ranges for x, size in sizes)


def updates_state(statement: Statement, shape: Sequence[Expr], turns: Collection[str]) -> bool:
    """Whether it reaches all of a tensor but for a border, so that a pass over all of it costs about as much."""
    if statement.reset and not statement.keeps_rest:
        return True
    own: dict[Expr, Index] = {Var(index.name): index for index in statement.indices}
    if len(own.keys() & statement.subscripts) < len(shape):
        return False
    left = [own[subscript] for subscript in statement.subscripts]
    names = {index.name for index in left}
    for index, size in zip(left, shape, strict=True):
        margins = polynomial(index.start), polynomial(size) - polynomial(index.stop)
        if any(margin.constant is None for margin in margins):
            return False
    tested = [set(variables(guard)) for guard in split_guards(*statement.guards) if not reads(guard)]
    return not any(used & names and used.intersection(turns) for used in tested)
