"""A condition on loops' variables to one on sizes alone, which a call can decide.

t + 2 <= N, with t in 0:T   ->   N - T - 1 >= 0 || T <= 0
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith import fold
from tcdsl.arith.facts import Facts
from tcdsl.arith.logic import any_of, conjunction
from tcdsl.arith.polynomials import polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import Binary, Const, Expr, Index, Var, rewrite, variables
from tcdsl.ir.types import Type

_MAX_BITS = 63  # of a positive index


def in_every_turn(condition: Expr, turns: Sequence[Index], facts: Facts) -> Expr | None:
    """A condition under which this one holds in every turn, or None if none is found."""
    if not _varies(turns, condition):
        return condition
    condition, powers, in_range = _with_powers_as_turns(condition, turns, facts)
    if (enough := _enough(condition, [*turns, *powers], facts.over([*turns, *powers]))) is None:
        return None
    enough = conjunction([*in_range, enough]) if powers else enough
    fixed = [turn for turn in turns if not _varies(turns, turn.start, turn.stop)]
    return any_of([enough, *(build.binary("<=", turn.stop, turn.start) for turn in fixed)])


def _with_powers_as_turns(
    condition: Expr, turns: Sequence[Index], facts: Facts
) -> tuple[Expr, list[Index], list[Expr]]:
    """Each `1 << t` as a variable that runs from its least value to its greatest, and what that takes of the counts."""
    powers: dict[Expr, Index] = {}
    in_range: list[Expr] = []

    def rule(node: Expr) -> Expr:
        match node:
            case Binary("<<", Const(int(base)), count, Type.INDEX) if base > 0 and _varies(turns, count):
                # `1 << t + 1` is twice `1 << t`, which the proof of one writer may need.
                extra = min(max(polynomial(count).terms.get((), 0), 0), _MAX_BITS)
                rest = polynomial(count) - extra
                if span := ends(rest, turns, facts.over(turns)):
                    low, high = (fold.binary("<<", build.ONE, end.expr) for end in span)
                    most = build.const(_MAX_BITS - extra - base.bit_length())
                    in_range.extend(
                        [build.binary(">=", span[0].expr, build.ZERO), build.binary("<=", span[1].expr, most)]
                    )
                    power = Index(f"#{len(powers)}", low, build.binary("+", high, build.ONE))
                    return build.binary("*", build.const(base << extra), Var(powers.setdefault(rest.expr, power).name))
        return node

    return rewrite(condition, rule), list(powers.values()), in_range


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
