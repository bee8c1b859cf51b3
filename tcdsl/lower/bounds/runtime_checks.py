"""From the checks that the proof left over to ordinary statements that run them.

    Y(i, d) = E(P(i), d)   is preceded by

    failure min=! i where i in 0:M, if P(i) < 0 || P(i) >= N
    abort if failure != 2^63 - 1, reporting i = failure and P(failure)

Checks over the same indices share one scan. At its first failing point the first failed check is reported.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tcdsl.arith import fold
from tcdsl.arith.extents import Size, as_expr, typical_volume
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Abort, row_major
from tcdsl.ir.tensor.nodes import Expr, Read, Reduction, Statement, Var, substitute
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.faults import Site
from tcdsl.lower.bounds.proof import Check, IndexBox
from tcdsl.support.errors import LimitError, Span

_NO_FAILURE = Reduction.MIN.identity(Type.INT64)


@dataclass(frozen=True)
class _Failure:
    """Whether one of several checks fails at a point; and if so, which is first and with what value."""

    condition: Expr
    number: Expr
    value: Expr
    size: Expr


def group_checks(checks: Sequence[Check]) -> list[list[Check]]:
    """One list for each scan. An inner read needs no more indices than an outer one, so it comes first."""
    groups: dict[IndexBox, list[Check]] = {}
    for check in checks:
        groups.setdefault(check.scope, []).append(check)
    return sorted(groups.values(), key=lambda group: len(group[0].scope.indices))


def scan(checks: Sequence[Check], temporary: str, site: int, span: Span | None) -> tuple[Statement, Abort, Site]:
    """Find the first failing point of `checks`, which have one scope, in the int64 scalar `temporary`."""
    scope = checks[0].scope
    extents = [greatest - least + 1 for least, greatest in scope.box]
    strides = row_major(extents)
    if typical_volume(extents) > _NO_FAILURE.value:
        hint = "narrow its ranges"
        raise LimitError("this statement has more than 2^63 points to check as it runs", span, hint=hint)

    found = Read(temporary, (), Type.INT64)
    number: Expr = fold.number(0)
    point: dict[str, Expr] = {}
    for index, (least, _), extent, stride in zip(scope.indices, scope.box, extents, strides, strict=True):
        offset = fold.binary("-", Var(index.name), as_expr(least))
        number = fold.binary("+", number, fold.binary("*", offset, as_expr(stride)))
        quotient = fold.binary("/", fold.cast(found, Type.INDEX), as_expr(stride))
        point[index.name] = fold.binary("+", fold.binary("%", quotient, as_expr(extent)), as_expr(least))

    # A path that all checks share stays a guard of its own, which the scheduler can turn into loop bounds.
    shared = checks[0].path if all(check.path is checks[0].path for check in checks) else TRUE
    failure = _first(
        [
            _Failure(
                check.failure if check.path is shared else fold.both(check.path, check.failure),
                fold.number(position),
                fold.cast(check.value, Type.INDEX),
                size if isinstance(size := getattr(check.fault, "size", 0), Size) else fold.number(0),
            )
            for position, check in enumerate(checks)
        ]
    )
    guards = tuple(guard for guard in (shared, failure.condition) if guard is not TRUE)
    value = fold.cast(number, Type.INT64)
    details = (*point.values(), substitute(failure.number, point), substitute(failure.value, point))
    if failure.size is not fold.number(0):
        details = (*details, substitute(failure.size, point))
    return (
        Statement(temporary, (), Reduction.MIN, True, scope.indices, guards, value, span),
        Abort(fold.binary("!=", found, _NO_FAILURE), site, details),
        Site(tuple(point), tuple(check.fault for check in checks), any(check.reads_data for check in checks)),
    )


def _first(failures: Sequence[_Failure]) -> _Failure:
    """Combine as a balanced tree, which keeps thousands of checks shallow."""
    if len(failures) == 1:
        return failures[0]
    half = len(failures) // 2
    early, late = _first(failures[:half]), _first(failures[half:])
    return _Failure(
        fold.either(early.condition, late.condition),
        fold.select(early.condition, early.number, late.number),
        fold.select(early.condition, early.value, late.value),
        fold.select(early.condition, early.size, late.size),
    )
