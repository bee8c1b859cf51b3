"""Recognises a *running* reduction: its results take the same terms, from the same end, and differ in where they stop.

    Y(b, i) +=! X(b, k, m) / (i + 1) where k in 0:N, if k <= i

Here the terms run *along* `k`, and `i` is the *last* that a result takes. `b` is a *batch* index, with terms of its
own, and `m` an *inner* one, which is reduced for each `k`. The statement may be a Def's or a Concrete's.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import expr_of, hidden_indices, inequality
from tcdsl.arith.factors import Factor, factors
from tcdsl.arith.facts import Facts
from tcdsl.arith.logic import negation, split_guards
from tcdsl.arith.polynomials import Polynomial, linear, polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor.build import ZERO, binary
from tcdsl.ir.tensor.nodes import Cast, Const, Expr, Index, Reduction, Select, Statement, Unary, Var, reads, variables
from tcdsl.ir.types import Type


@dataclass(frozen=True)
class Running:
    """No range in it depends on an index."""

    reduction: Reduction
    along: Index
    is_reversed: bool  # whether the terms are taken from the greatest `along` down
    batch: tuple[Index, ...]
    inner: tuple[Index, ...]
    term: tuple[Factor, ...]
    term_guards: tuple[Expr, ...]
    results: Statement  # the statement without `along`, the inner indices and their guards
    scale: tuple[Factor, ...]  # what multiplies all terms of one result of a sum
    has_terms: tuple[Expr, ...]  # where these hold, `last` is inside the range of `along`
    last: Expr

    @property
    def sharing(self) -> list[Index]:
        """The indices along which results share their terms."""
        return [index for index in self.results.indices if index not in self.batch]

    @property
    def axes(self) -> tuple[Index, ...]:
        """The batch indices and `along`, which stands where the results have the index that they run along."""
        place = self.results.indices.index(self.sharing[-1]) - len(self.sharing) + 1
        return (*self.batch[:place], self.along, *self.batch[place:])

    @property
    def contracted(self) -> list[Index]:
        """The batch indices that are reduced against the scale, as in a matrix product."""
        names = set(variables(*(factor for _, factor in self.scale))).difference(variables(*self.results.subscripts))
        return [index for index in self.batch if index.name in names]


def has_one_term_each(statement: Statement) -> bool:
    """Whether each index has a left subscript to itself, so that no two points reach one element."""
    own = {index.name for index in statement.indices}
    alone = ((names.pop(), s) for s in statement.subscripts if len(names := own.intersection(variables(s))) == 1)
    return own == {name for name, s in alone if (line := linear(s, name)) and line[0].constant}


def match_running(statement: Statement, shape: Sequence[Expr], facts: Facts) -> Iterator[Running]:
    """One for each index that it runs along. `shape` is the target's."""
    if statement.reduction is None or statement.reduction.gives_index:
        return
    own = {index.name for index in statement.indices}
    value, chosen = taken_arm(statement)
    if own.isdisjoint(variables(*statement.bounds, *statement.guards, *chosen)):
        return
    if boxed := _in_a_box(replace(statement, value=value), shape, facts):
        left = variables(*statement.subscripts)
        yield from filter(None, (_along(i, boxed, chosen, facts) for i in boxed.indices if i.name not in left))


def taken_arm(statement: Statement) -> tuple[Expr, list[Expr]]:
    """`c ? x : 0` in a sum is `x`, where `c` holds."""
    assert statement.reduction is not None
    value, chosen = statement.value, []
    identity = statement.reduction.identity(value.type).value
    while isinstance(choice := value.operand if isinstance(value, Cast) else value, Select):
        if _number(choice.otherwise) == identity:
            arm, condition = choice.then, choice.condition
        elif _number(choice.then) == identity:
            arm, condition = choice.otherwise, negation(choice.condition)
        else:
            break
        value = arm if choice is value else value.with_operands([arm])
        chosen.append(condition)
    return value, chosen


def _number(value: Expr) -> float | None:
    match value:
        case Const(number):
            return number
        case Unary("-", Const(number)):
            return -number
        case Cast(operand, type) if type.is_complex:
            return _number(operand)
    return None


def _in_a_box(statement: Statement, shape: Sequence[Expr], facts: Facts) -> Statement | None:
    """The statement with guards in place of the bounds that depend on indices."""
    own = {index.name for index in statement.indices}
    sizes = dict(zip(statement.subscripts, shape, strict=True))
    indices: list[Index] = []
    guards: list[Expr] = []
    for index in statement.indices:
        at, box = Var(index.name), []
        tests = binary("<=", index.start, at), binary("<", at, index.stop)
        for side, bound in enumerate((index.start, index.stop)):
            if own.isdisjoint(variables(bound)) and not reads(bound):
                box.append(bound)
                continue
            guards.append(tests[side])
            if not reads(bound) and (span := ends(polynomial(bound), indices, facts)):
                box.append(span[side].expr)
            elif at in sizes:
                box.append((ZERO, sizes[at])[side])
            else:
                return None
        indices.append(Index(index.name, *box))
    return replace(statement, indices=tuple(indices), guards=(*guards, *statement.guards))


def _along(along: Index, statement: Statement, chosen: Sequence[Expr], facts: Facts) -> Running | None:
    def indices_in(exprs: Iterable[Expr]) -> set[str]:
        return set(variables(*exprs)).intersection(index.name for index in statement.indices)

    facts = facts.over(statement.indices)
    guards = [guard for guard in split_guards(*statement.guards, *chosen) if not facts.always_holds(guard)]
    limits = {guard: found for guard in guards if (found := _limit(guard, along.name))}
    parts = _factors(statement)
    varying = [x for x in (*(x for _, x in parts), *guards) if x not in limits and along.name in variables(x)]
    inside = indices_in(varying if statement.reduction is Reduction.SUM else [statement.value, *varying]) | {along.name}

    term_guards = [guard for guard in guards if indices_in([guard]) <= inside]
    limits = {guard: limit for guard, limit in limits.items() if guard not in term_guards}
    directions = {is_reversed for is_reversed, _ in limits.values()}
    if len(directions) != 1:
        return None
    (is_reversed,) = directions
    scale = tuple(part for part in parts if not indices_in([part[1]]) <= inside)
    outer_guards = [guard for guard in guards if guard not in limits and guard not in term_guards]
    outside = indices_in([*statement.subscripts, *limits, *outer_guards, *(x for _, x in scale)]) - {along.name}
    outer = tuple(index for index in statement.indices if index.name in outside or index.name not in inside)

    # Counted from the end where the terms start, the first limit is the least.
    sign = -1 if is_reversed else 1
    first, final = (polynomial(along.start), polynomial(along.stop) - 1)[::sign]
    limit = facts.minimum(*(limit * sign for _, limit in limits.values()))
    span = ends(limit, outer, facts)
    final = facts.minimum(final * sign, *([span[1]] if span else []))
    low, high = (first, final * sign)[::sign]
    last = facts.minimum(limit, final) * sign
    has_terms = binary(">=" if is_reversed else "<=", first.expr, last.expr)

    # The guards that were written as such decide which elements a `!` in a loop assigns.
    written = split_guards(*statement.guards)
    of_results = [guard for guard in guards if indices_in([guard]) <= outside]
    assert statement.reduction is not None
    return Running(
        reduction=statement.reduction,
        along=Index(along.name, low.expr, (high + 1).expr),
        is_reversed=is_reversed,
        batch=tuple(index for index in outer if index.name in inside),
        inner=tuple(index for index in statement.indices if index not in outer and index is not along),
        term=tuple(part for part in parts if part not in scale) if scale else (("*", statement.value),),
        term_guards=tuple(term_guards),
        results=replace(statement, indices=outer, guards=tuple(guard for guard in of_results if guard in written)),
        scale=scale,
        has_terms=(has_terms, *(guard for guard in of_results if guard not in written)),
        last=last.expr,
    )


def _factors(statement: Statement) -> list[Factor]:
    """Those that a sum may take outside. A float is converted factor by factor."""
    value = statement.value
    if statement.reduction is not Reduction.SUM:
        return [("*", value)]
    is_widened = isinstance(value, Cast) and value.type is Type.FLOAT64 and value.operand.type.is_float
    return factors(value.operands[0] if is_widened else value)


def _limit(guard: Expr, index: str) -> tuple[bool, Polynomial] | None:
    """For a guard that says `index >= limit` or `index <= limit`: whether it is the former, and the limit."""
    form = inequality(guard)
    if form is None or not (step := form[Var(index)]) or index in hidden_indices(form):
        return None
    reach = polynomial(expr_of(form.without(Var(index)))) // abs(step)
    return step > 0, -reach if step > 0 else reach
