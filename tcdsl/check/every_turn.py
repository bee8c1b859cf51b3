"""A condition on loops' variables to one on sizes alone, which a call can decide.

t + 2 <= N, with t in 0:T   ->   N - T - 1 >= 0 || T <= 0
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith.facts import Facts
from tcdsl.arith.logic import any_of, conjunction
from tcdsl.arith.polynomials import polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import Binary, Expr, Index, variables


def in_every_turn(condition: Expr, turns: Sequence[Index], facts: Facts) -> Expr | None:
    """A condition under which this one holds in every turn, or None if none is found."""
    if not _varies(turns, condition):
        return condition
    if (enough := _enough(condition, turns, facts.over(turns))) is None:
        return None
    fixed = [turn for turn in turns if not _varies(turns, turn.start, turn.stop)]
    return any_of([enough, *(build.binary("<=", turn.stop, turn.start) for turn in fixed)])


def _varies(turns: Sequence[Index], *roots: Expr) -> bool:
    return not {turn.name for turn in turns}.isdisjoint(variables(*roots))


def _enough(condition: Expr, turns: Sequence[Index], facts: Facts) -> Expr | None:
    match condition:
        case _ if not _varies(turns, condition):
            return condition
        case Binary("&&" | "||" as op, left, right):
            parts = [part for side in (left, right) if (part := _enough(side, turns, facts))]
            if op == "||" and parts:
                return any_of(parts)
            return conjunction(parts) if len(parts) == 2 else None
        case Binary("<" | "<=" | ">" | ">=" | "==" as op, left, right) if left.type.is_integer:
            if gap := ends(polynomial(left) - polynomial(right), turns, facts):
                return conjunction(build.binary(op, end.expr, build.ZERO) for end in gap)
    return None
