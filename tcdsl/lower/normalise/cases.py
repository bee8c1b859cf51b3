"""Split a reduction under the guard `a || b` into one for each alternative, if each leaves few of the points.

Y(i) +=! X(k) where if abs(i - k) <= 8 || k == 0
->   Y(i) +=! X(k) where if abs(i - k) <= 8      Y(i) += X(k) where if k == 0 && !(abs(i - k) <= 8)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith.affine import at_least_zero, inequality
from tcdsl.arith.extents import as_expr
from tcdsl.arith.fold import number
from tcdsl.arith.logic import conjunction, conjuncts, guard_negation
from tcdsl.ir.concrete.program import Concrete, expand
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.tensor.nodes import COMPARISONS, Binary, Expr, Index, Read, Select, Statement, Unary, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.normalise.guards import alternatives
from tcdsl.lower.normalise.normalise import normalise, with_arms_as_guards
from tcdsl.support.thresholds import Thresholds

_MAX_CASES = 16  # a neighbourhood on a torus has nine


def split_cases(program: Concrete, thresholds: Thresholds) -> Concrete:
    arrays = dict(program.arrays)

    def volume(statement: Statement) -> int:
        nest = normalise(statement, arrays[statement.target])
        return nest.volume if nest else 0

    def expanded(statement: Statement) -> Iterator[Statement]:
        target, type = arrays[statement.target], statement.value.type
        parts = _parts(statement) if statement.reduction and target.size else []
        is_large = parts and (whole := volume(statement)) >= thresholds.cases_min_points
        if not is_large or sum(map(volume, parts)) > thresholds.cases_max_work * whole:
            yield statement
            return
        inputs = reads(statement.value, *statement.guards, *statement.subscripts)
        # A later part must not see an earlier one's writes, nor a rounded total.
        if target.type is type and all(read.tensor != target.name for read in inputs):
            yield from (replace(part, reset=statement.reset and part is parts[0]) for part in parts)
            return
        total = new_temporary(arrays, target.name, type, target.shape)
        yield from (replace(part, target=total.name, reset=part is parts[0]) for part in parts)
        indices = tuple(Index(f"i{axis}", number(0), as_expr(size)) for axis, size in enumerate(target.shape))
        cell = tuple(Var(index.name) for index in indices)
        yield replace(statement, subscripts=cell, indices=indices, guards=(), value=Read(total.name, cell, type))

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _parts(statement: Statement) -> list[Statement]:
    """Statements that share out this one's points, or none if its guards offer no choice."""
    statement = with_arms_as_guards(statement)
    options = [_disjoint(_either(test)) for guard in statement.guards for test in conjuncts(guard)]
    if not 1 < math.prod(map(len, options)) <= _MAX_CASES:
        return []
    return [replace(statement, guards=guards) for guards in itertools.product(*options)]


def _either(test: Expr) -> list[Expr]:
    """Tests of which at least one holds exactly where this one does."""
    found: list[Expr] = []
    pending = [test]
    while pending and len(found) + len(pending) <= _MAX_CASES:
        match option := pending.pop():
            case Unary("!", Binary("&&", left, right)):
                pending += [guard_negation(right), guard_negation(left)]
            case Unary("!", operand) if guard_negation(operand) is not option:
                pending.append(guard_negation(operand))
            case Binary("||", left, right):
                pending += [right, left]
            case _ if (guard := inequality(option)) is not None and len(others := alternatives(guard)) > 1:
                pending += [at_least_zero(other) for other in reversed(others)]
            case Binary(op, Select(condition, then, otherwise), limit) if op in COMPARISONS:
                arms = (guard_negation(condition), otherwise), (condition, then)
                pending += [conjunction([chosen, Binary(op, arm, limit, Type.BOOL)]) for chosen, arm in arms]
            case _:
                found.append(option)
    return [test] if pending else found


def _disjoint(tests: list[Expr]) -> list[Expr]:
    earlier = [Unary("!", test, Type.BOOL) for test in tests]
    return [conjunction([test, *earlier[:place]]) for place, test in enumerate(tests)]
