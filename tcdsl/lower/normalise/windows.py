"""Copy an operand whose subscripts are clamped, mirrored or wrapped, so that a sliding sum reads it linearly.

Y(i) +=! X(min(i + k, N - 1)) * W(k)      ->      T(u) = X(min(u, N - 1))   Y(i) +=! T(i + k) * W(k)
Y(min(i + k, N - 1)) +=! X(i) * W(k)      ->      T(i + k) +=! X(i) * W(k)   Y(min(u, N - 1)) +=! T(u)
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import (
    Affine,
    Form,
    Ranges,
    coefficients,
    expr_of,
    form_of,
    indices_of,
    interval,
    is_index_arithmetic,
    is_linear,
    simplify,
    variable,
)
from tcdsl.arith.extents import Range, as_expr, is_at_most, typical_volume
from tcdsl.ir.concrete.program import Concrete, expand
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.tensor.nodes import Binary, Const, Expr, Index, Padded, Read, Statement, Var, reads, variables, walk
from tcdsl.ir.types import Type
from tcdsl.lower.common.parts import replace_outermost
from tcdsl.support.thresholds import Thresholds


@dataclass(frozen=True)
class _Window:
    """An access seen through new indices: `subscripts` in terms of them, and their `values` in the old ones."""

    ranges: dict[str, Range]
    values: dict[str, Form]
    subscripts: tuple[Expr, ...]

    def indices(self) -> tuple[Index, ...]:
        return tuple(Index(name, as_expr(low), as_expr(high + 1)) for name, (low, high) in self.ranges.items())

    def places(self, is_inside: bool) -> tuple[Expr, ...]:
        """The plain array's subscripts, for the statement with the window or for the other."""
        forms = self.values if is_inside else {name: variable(name) for name in self.ranges}
        return tuple(expr_of(forms[name] - low) for name, (low, _) in self.ranges.items())


def straighten_windows(program: Concrete, thresholds: Thresholds) -> Concrete:
    arrays = dict(program.arrays)

    def new_array(like: str, type: Type, window: _Window) -> str:
        shape = tuple(high - low + 1 for low, high in window.ranges.values())
        return new_temporary(arrays, like, type, shape).name

    def expanded(statement: Statement) -> Iterator[Statement]:
        ranges = _box(statement)
        copies: dict[Expr, Expr] = {}
        for read in reads(statement.value) if ranges else ():
            is_plain = not isinstance(read, Padded) or isinstance(read.default, Const)
            if is_plain and (window := _window(read.subscripts, ranges, thresholds)):
                name = new_array(read.tensor, read.type, window)
                value = read.with_operands([*window.subscripts, *read.operands[len(read.subscripts) :]])
                yield Statement(name, window.places(False), None, False, window.indices(), (), value)
                copies[read] = Read(name, window.places(True), read.type)
        if copies:
            statement = replace(statement, value=replace_outermost(statement.value, copies))
        type = statement.value.type
        is_float_reduction = statement.reduction and type.is_float
        if is_float_reduction and ranges and (window := _window(statement.subscripts, ranges, thresholds)):
            name = new_array(statement.target, type, window)
            yield replace(statement, target=name, subscripts=window.places(True), reset=True)
            gathered = Read(name, window.places(False), type)
            yield replace(statement, subscripts=window.subscripts, indices=window.indices(), guards=(), value=gathered)
        else:
            yield statement

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _box(statement: Statement) -> Ranges:
    """The ranges of the indices, or nothing if one is empty or depends on another."""
    bounds = {i.name: (simplify(i.start, {}), simplify(i.stop, {})) for i in statement.indices if _is_fixed(i)}
    ranges = {name: (form_of(start).constant, form_of(stop).constant - 1) for name, (start, stop) in bounds.items()}
    is_box = len(ranges) == len(statement.indices) and not any(
        is_at_most(high + 1, low) for low, high in ranges.values()
    )
    return ranges if is_box else {}


def _is_fixed(index: Index) -> bool:
    return all(not indices_of(bound) and not form_of(simplify(bound, {})).terms for bound in (index.start, index.stop))


def _window(subscripts: Sequence[Expr], ranges: Ranges, thresholds: Thresholds) -> _Window | None:
    if all(is_linear(form_of(subscript)) for subscript in subscripts) or not all(map(is_index_arithmetic, subscripts)):
        return None
    # A division is a stride, which `normalise` takes apart with no copy.
    if any(isinstance(node, Binary) and node.op == "/" for node in walk(*subscripts)):
        return None
    current = [simplify(subscript, ranges) for subscript in subscripts]
    bent = [subscript for subscript in current if not is_linear(form_of(subscript))]
    if not any(_sums(bent)):
        return None
    points = _volume(variables(*current), ranges)
    known, values = dict(ranges), {name: variable(name) for name in ranges}
    while (moving := next((s for s in _sums(current) if _pivot(s, ranges)), None)) is not None:
        pivot = _pivot(moving, ranges)
        name = fresh_name(pivot, known)
        known[name], values[name] = interval(moving, ranges), moving
        solved = (variable(name) - moving.without(Var(pivot))) * moving[Var(pivot)]
        current = [simplify(subscript, known, {pivot: expr_of(solved)}) for subscript in current]
    left = list(variables(*current))
    if points < max(thresholds.window_min_points, thresholds.window_min_overlap * _volume(left, known)):
        return None
    return _Window({name: known[name] for name in left}, values, tuple(current))


def _volume(indices: Sequence[str], ranges: Ranges) -> int:
    return typical_volume(ranges[index][1] - ranges[index][0] + 1 for index in indices)


def _pivot(moving: Form, original: Ranges) -> str:
    """An index that the sum can stand in for; none if it holds a new one."""
    steps = coefficients(moving)
    return next((i for i, step in steps.items() if abs(step) == 1), "") if steps.keys() <= original.keys() else ""


def _sums(subscripts: Sequence[Expr]) -> Iterator[Form]:
    """The sums of two or more indices in the subscripts."""
    pending, seen = list(reversed(subscripts)), set()
    while pending:
        if (subscript := pending.pop()) not in seen:
            seen.add(subscript)
            form = form_of(subscript)
            if len(steps := coefficients(form)) > 1:
                yield Affine({Var(index): step for index, step in steps.items()})
            pending += reversed([operand for atom in form.terms for operand in atom.operands])
