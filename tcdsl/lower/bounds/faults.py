"""The errors of failed checks. The proof and a running kernel build them in the same way.

    OutOfBounds("X(i + k)", "X", size=8, ...).error({"i": 6, "k": 2}, 8)
    ->  X(i + k) reads past the end of X / at i=6, k=2 the subscript is 8; the size is 8

Everything here pickles, since a Kernel keeps its sites.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.extents import Extent
from tcdsl.check.guarded_form import DERIVE_IT, backward_axes, guard_clause
from tcdsl.check.protection import counted_uses
from tcdsl.ir.tensor.excerpts import at_point, brief_in
from tcdsl.ir.tensor.leading import written_as_ellipsis
from tcdsl.ir.tensor.nodes import Binary, Expr, Read, Statement, reads, variables
from tcdsl.ir.types import Type
from tcdsl.support.errors import BoundsError, DivisionError, Error, Span


@dataclass(frozen=True)
class OutOfBounds:
    access: str
    verb: str
    where: str  # the tensor, and the dimension if it has several
    size: Extent
    is_uint64: bool
    span: Span | None
    hints: tuple[str, str]  # for a subscript past the end, and for one before the start
    ellipsis: str | None  # the index that was written as `...`

    def error(self, point: Mapping[str, int], subscript: int) -> Error:
        if self.is_uint64:
            subscript %= 2**64
        side = "before the start" if subscript < 0 else "past the end"
        note = f"{at_point(point, self.ellipsis)}the subscript is {subscript}; the size is {self.size}"
        return BoundsError(
            f"{self.access} {self.verb} {side} of {self.where}", self.span, note, self.hints[subscript < 0]
        )


@dataclass(frozen=True)
class ZeroDivisor:
    division: str
    divisor: str
    span: Span | None
    ellipsis: str | None

    def error(self, point: Mapping[str, int], divisor: int) -> Error:
        note = f"{at_point(point, self.ellipsis)}the divisor {self.divisor} is {divisor}"
        hint = f"guard it, as in {self.divisor} != 0 ? {self.division} : 0"
        return DivisionError(f"{self.division} divides an integer by zero", self.span, note, hint)


Fault = OutOfBounds | ZeroDivisor


@dataclass(frozen=True)
class Site:
    """Reads an Abort's details: the values of `indices`, the number of the fault, and the offending value.

    If a fault's size is a run-time one, its value follows.
    """

    indices: tuple[str, ...]
    faults: tuple[Fault, ...]
    reads_data: bool = True  # or else the sizes alone decide

    def __call__(self, details: Sequence[int]) -> Error:
        *point, number, value = map(int, details[: len(self.indices) + 2])
        fault = self.faults[number]
        if isinstance(fault, OutOfBounds) and not isinstance(fault.size, int):
            fault = replace(fault, size=int(details[len(self.indices) + 2]))
        return fault.error(dict(zip(self.indices, point, strict=True)), value)


def bad_read(statement: Statement, read: Read, axis: int, size: Extent) -> Fault:
    span = statement.spans.get(read)
    access, subscript = brief_in(statement, read, span), read.subscripts[axis]
    past, before = (f"{remedy}, or pad with {access} ?? 0" for remedy in _remedies(statement, read, axis))
    axes = backward_axes(read, variables(*statement.subscripts), [index.name for index in statement.indices])
    if axis in axes:
        clause = guard_clause(read, axes)
        past = before = f"skip these terms with the clause `{clause}`, or pad with {access} ?? 0. {DERIVE_IT}"
    where = _dimension(read.tensor, axis, len(read.subscripts))
    is_uint64 = subscript.type is Type.UINT64
    return OutOfBounds(
        access, "reads", where, size, is_uint64, span or statement.span, (past, before), written_as_ellipsis(statement)
    )


def bad_write(statement: Statement, axis: int, size: Extent) -> Fault:
    target, subscript = statement.target, statement.subscripts[axis]
    access = brief_in(statement, Read(target, statement.subscripts, Type.INDEX))
    guard = f"if 0 <= {brief_in(statement, subscript)} < {target}.{axis}"
    hint = f"make {target} large enough, or skip these points with the clause {guard}"
    where = _dimension(target, axis, len(statement.subscripts))
    span = statement.spans.get(subscript, statement.span)
    return OutOfBounds(
        access, "writes", where, size, subscript.type is Type.UINT64, span, (hint, hint), written_as_ellipsis(statement)
    )


def bad_division(statement: Statement, division: Binary) -> Fault:
    span = statement.spans.get(division)
    return ZeroDivisor(
        brief_in(statement, division, span),
        brief_in(statement, division.right),
        span or statement.span,
        written_as_ellipsis(statement),
    )


def _remedies(statement: Statement, read: Read, axis: int) -> tuple[str, str]:
    subscript = read.subscripts[axis]
    if remedy := _check_the_data(statement, subscript):
        return remedy, remedy
    indices = [index.name for index in statement.indices]
    moving = [name for name in variables(subscript) if name in indices]
    uses = counted_uses(statement.guards, [statement.value], [], indices)
    if moving and not any((use.read, use.axis) == (read, axis) for use in uses):
        # Range inference passes over this subscript, so dropping a range would not help.
        return ("tighten the condition that guards the read",) * 2
    # The IR does not record which ranges were inferred, but the source shows it.
    text = statement.span.text if statement.span else ""
    for name in moving:
        if re.search(rf"\b{re.escape(name)}\s+in\b", text):
            return f"drop the range of {name} to have it inferred", f"narrow the range of {name}"
    return ("check the sizes, guard the read with a condition",) * 2


def _check_the_data(statement: Statement, subscript: Expr) -> str | None:
    """Names the tensors that the subscript reads, or else those that the ranges of its indices do."""
    moving = [index for index in statement.indices if index.name in variables(subscript)]
    found = reads(subscript) or reads(*(bound for index in moving for bound in (index.start, index.stop)))
    sources = list(dict.fromkeys(read.tensor for read in reversed(found)))
    return f"check the values of {' and '.join(sources[:3])}" if sources else None


def _dimension(tensor: str, axis: int, rank: int) -> str:
    return tensor if rank == 1 else f"{tensor} in dimension {axis}"
