"""From the checks that the proof left over to ordinary statements that run them.

    Y(i, d) = E(P(i), d)   is preceded by

    failure min=! i where i in 0:M, if P(i) < 0 || P(i) >= N
    abort if failure != 2^63 - 1, reporting i = failure and P(failure)

Checks over the same indices share one scan. At its first failing point the first failed check is reported.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith import fold
from tcdsl.arith.affine import Ranges
from tcdsl.arith.extents import Range, Size, as_expr, typical_volume
from tcdsl.arith.logic import TRUE, conjunction, conjuncts
from tcdsl.ir.concrete.program import Abort, row_major
from tcdsl.ir.tensor.nodes import Expr, Read, Reduction, Statement, Var, substitute
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.checks import Check, IndexBox
from tcdsl.lower.bounds.data_ranges import Shapes, confined, is_read_from_data
from tcdsl.lower.bounds.faults import Site
from tcdsl.lower.bounds.screens import SUSPECT, screen
from tcdsl.lower.common.exactness import box_around
from tcdsl.support.errors import LimitError, Span

_NO_FAILURE = Reduction.MIN.identity(Type.INT64)
_MOST_POINTS = 1 << 44  # of a box around ranges from data at typical sizes, which leaves other sizes room


@dataclass(frozen=True)
class _Failure:
    """Whether one of several checks fails at a point; and if so, which is first and with what value."""

    condition: Expr
    number: Expr
    value: Expr
    size: Expr
    solved: tuple[Expr, ...]


def group_checks(checks: Sequence[Check]) -> list[list[Check]]:
    """One list for each scan. An inner read needs no more indices than an outer one, so it comes first."""
    groups: dict[tuple[IndexBox, tuple[str, ...]], list[Check]] = {}
    for check in checks:
        groups.setdefault((check.scope, tuple(check.solved)), []).append(check)
    return sorted(groups.values(), key=lambda group: len(group[0].scope.indices))


def scan(
    checks: Sequence[Check], temporaries: Iterator[str], shapes: Shapes, site: int, span: Span | None
) -> tuple[list[Statement], Abort, Site]:
    """Find the first failing point of `checks`, which have one scope. Each statement writes a new scalar."""
    scope = checks[0].scope
    shared = _shared_path(checks)
    failure = _first(
        [
            _Failure(
                fold.both(_without(shared, check.path), check.failure),
                fold.number(position),
                fold.cast(check.value, Type.INDEX),
                size if isinstance(size := getattr(check.fault, "size", 0), Size) else fold.number(0),
                tuple(check.solved.values()),
            )
            for position, check in enumerate(checks)
        ]
    )
    guards = tuple(guard for guard in (shared, failure.condition) if guard is not TRUE)
    shown = [index.name for index in scope.indices if not index.name.startswith("@")]
    details = [*map(Var, shown), *failure.solved, failure.number, failure.value]
    details += [failure.size] * (failure.size is not fold.number(0))
    search = Statement("", (), Reduction.MIN, True, scope.indices, guards, fold.number(0), span)
    if any(map(is_read_from_data, scope.indices)):
        search, details = confined(search, shapes, details)
        scope = IndexBox(search.indices, tuple(box_around(search.indices).values()))
    elif typical_volume(greatest - least + 1 for least, greatest in scope.box) > _NO_FAILURE.value:
        hint = "narrow its ranges"
        raise LimitError("this statement has more than 2^63 points to check as it runs", span, hint=hint)
    searches, point = [], dict[str, Expr]()
    found: Expr = TRUE
    if quick := screen(search):
        searches.append(replace(quick, target=next(temporaries)))
        found = fold.binary("==", Read(searches[0].target, (), SUSPECT.type), SUSPECT)
    for box in _countable_parts(scope):
        rest = tuple(index for index in search.indices if index.name not in point)
        narrowed = replace(search, indices=rest).map(functools.partial(substitute, values=point))
        first = Read(next(temporaries), (), Type.INT64)
        number, values = _numbering(box, first)
        guards = narrowed.guards if found is TRUE else (found, *narrowed.guards)
        searches.append(replace(narrowed, target=first.tensor, guards=guards, value=number))
        point |= values
        found = fold.binary("!=", first, _NO_FAILURE)
    return (
        searches,
        Abort(found, site, tuple(substitute(detail, point) for detail in details)),
        Site((*shown, *checks[0].solved), tuple(check.fault for check in checks), any(c.reads_data for c in checks)),
    )


def _shared_path(checks: Sequence[Check]) -> Expr:
    """It stays a guard of its own, which the scheduler can turn into loop bounds."""
    if all(check.path is checks[0].path for check in checks):
        return checks[0].path
    first, *others = (conjuncts(check.path) for check in checks)
    return conjunction(test for test in first if all(test in other for other in others))


def _without(shared: Expr, path: Expr) -> Expr:
    known = conjuncts(shared)
    return conjunction(test for test in conjuncts(path) if test not in known) if known else path


def _countable_parts(scope: IndexBox) -> list[dict[str, Range]]:
    """The box in runs of indices whose points an int64 can number. Ranges from data may need more than one."""
    parts: list[dict[str, Range]] = [{}]
    is_from_data = any(map(is_read_from_data, scope.indices))
    for index, ends in zip(scope.indices, scope.box, strict=True):
        points = typical_volume(greatest - least + 1 for least, greatest in (*parts[-1].values(), ends))
        if is_from_data and parts[-1] and points > _MOST_POINTS:
            parts.append({})
        parts[-1][index.name] = ends
    return parts


def _numbering(box: Ranges, found: Expr) -> tuple[Expr, dict[str, Expr]]:
    """The number of a point in the box, and the indices' values at the point numbered `found`."""
    extents = [greatest - least + 1 for least, greatest in box.values()]
    number: Expr = fold.number(0)
    point: dict[str, Expr] = {}
    for (name, (least, _)), extent, stride in zip(box.items(), extents, row_major(extents), strict=True):
        offset = fold.binary("-", Var(name), as_expr(least))
        number = fold.binary("+", number, fold.binary("*", offset, as_expr(stride)))
        quotient = fold.binary("/", fold.cast(found, Type.INDEX), as_expr(stride))
        point[name] = fold.binary("+", fold.binary("%", quotient, as_expr(extent)), as_expr(least))
    return fold.cast(number, Type.INT64), point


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
        tuple(fold.select(early.condition, a, b) for a, b in zip(early.solved, late.solved, strict=True)),
    )
