"""Warnings of code that is valid, and almost always a mistake.

Y(t) += Y(t - 1), outside a loop   ->   it reads the old Y; a recurrence needs `for`
for t in T:0 { ... }               ->   it has no turns; to count down, write reversed(0:T)
"""

from __future__ import annotations

from tcdsl.arith.facts import Facts
from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.check.scope import Scope
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Const, Expr, Index, Statement, Var, reads, variables
from tcdsl.support.errors import Span


def warn_of_recurrence(scope: Scope, statement: Statement) -> None:
    """A stencil reads on both sides, and means the old values. A read on one side only expects new ones."""
    own = [read for read in reads(statement.value) if read.tensor == statement.target]
    own = [read for read in own if not any(map(_are_other_places, read.subscripts, statement.subscripts))]
    for axis, left in enumerate(statement.subscripts if own and not scope.loops else ()):
        written = polynomial(left)
        moved = {read: shift for read in own if (shift := polynomial(read.subscripts[axis]) - written).terms}
        sides = {read: _side(shift, statement, scope) for read, shift in moved.items()}
        if set(sides.values()) not in ({1}, {-1}):
            continue
        read = min(moved, key=lambda read: abs(moved[read].constant or 0))
        side = sides[read]
        for index in statement.indices:
            step = written.split(Var(index.name))[0].constant
            length = polynomial(index.stop) - polynomial(index.start)
            if step in (1, -1) and not scope.facts_over(statement.indices).nonnegative(moved[read] * side - length):
                span, name = statement.spans.get(read, statement.span), statement.target
                turns = f"{brief(index.start)}:{brief(index.stop)}"
                head = f"for {index.name} in {turns if side * step < 0 else f'reversed({turns})'}"
                scope.warn(
                    f"{brief(read, span)} reads the old {name}, and not what this statement writes",
                    span,
                    f"a recurrence needs a loop: {head} {{ ... }}. If the old {name} is meant, write a new tensor",
                )
                return


def _side(shift: Polynomial, statement: Statement, scope: Scope) -> int:
    """The sign of a shift by numbers, reduced indices and static scalars, or 0 if unknown. Delays count as positive."""
    reduced = {index.name for index in statement.indices}.difference(variables(*statement.subscripts))
    if not {*reduced, *scope.statics}.issuperset(variables(shift.expr)):
        return 0
    facts = Facts(scope.input_sizes, {*scope.positive, *scope.statics})
    if (span := ends(shift, statement.indices, facts)) is None:
        return 0
    return 1 if facts.nonnegative(span[0] - 1) else -1 if facts.nonnegative(-span[1] - 1) else 0


def _are_other_places(a: Expr, b: Expr) -> bool:
    return isinstance(a, Const) and isinstance(b, Const) and a.value != b.value


def warn_of_countdown(scope: Scope, index: Index, span: Span) -> None:
    start, stop = polynomial(index.start), polynomial(index.stop)
    if start.constant is None and stop.constant in (0, -1) and all(n > 0 for term, n in start.terms.items() if term):
        name, first = index.name, brief((start + 1).expr if stop.constant else start.expr)
        message = f"{name} counts up from {brief(index.start)} to {brief(index.stop)}, so this loop has no turns"
        scope.warn(message, span, f"to count down, write `for {name} in reversed(0:{first})`")
