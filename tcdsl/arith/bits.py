"""The bit operators on whole numbers: their values, bounds on those, and the index arithmetic that some amount to.

bounds("^", (0, 5), (1, 1))      ->  (0, 5)
as_arithmetic(">>", i, 2)        ->  i / 4

Nothing wraps around here. A count that is negative, or 64 or more, shifts everything out.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from tcdsl.ir.tensor.nodes import Binary, Const, Expr
from tcdsl.ir.types import Type

_WIDEST = 64
_LARGEST_FACTOR = 1 << 30  # a greater one would count as that of a hash


def _count(count: int) -> int:
    return count if 0 <= count < _WIDEST else _WIDEST


OPERATIONS: Mapping[str, Callable[[int, int], int]] = {
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda value, count: value << count if 0 <= count < _WIDEST else 0,
    ">>": lambda value, count: value >> _count(count),
}


def bounds(op: str, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    """The least and greatest result at most, for operands between these ends."""
    if op in ("<<", ">>"):
        counts = [min(max(count, 0), _WIDEST - 1) for count in b] + [count for count in b if _count(count) == _WIDEST]
        results = [OPERATIONS[op](value, count) for value in a for count in counts]
        return min(results), max(results)
    if op == "&" and (tops := [high for low, high in (a, b) if low >= 0]):
        return 0, min(tops)
    if min(a[0], b[0]) < 0:
        reach = 1 << max(end if end >= 0 else ~end for end in (*a, *b)).bit_length()
        return -reach, reach - 1
    # The smaller operand changes only bits that it can have.
    (low, high), (_, other) = (a, b) if a[1] >= b[1] else (b, a)
    changed = (1 << other.bit_length()) - 1
    return max(a[0], b[0]) if op == "|" else low & ~changed, min(high | changed, high + other)


def as_arithmetic(op: str, left: Expr, right: Expr) -> Expr | None:
    """For indices and a constant: the same value from `+ * / %`, which ranges can be solved through."""
    if op in ("&", "|", "^") and isinstance(left, Const):
        left, right = right, left
    if not isinstance(right, Const) or left.type is not Type.INDEX:
        return None
    number = int(right.value)
    if op in ("<<", ">>"):
        is_plain = 0 <= number < _LARGEST_FACTOR.bit_length()
        return _with("*" if op == "<<" else "/", left, 1 << number) if is_plain else None
    if op != "&":
        return _with("+", left, number) if 0 <= number < low_zeros(left) else None
    # A mask that is one run of bits, from `step` up to `period`.
    step = number & -number
    period = number + step
    if not 0 < step <= _LARGEST_FACTOR or period < 0 or period.bit_count() > 1 or period > _LARGEST_FACTOR:
        return None
    quotient = _with("/", left, step)
    return _with("*", _with("%", quotient, period // step) if period else quotient, step)


def low_zeros(value: Expr) -> int:
    """A power of two that divides this index arithmetic, so that anything below it can be or-ed in by adding."""
    match value:
        case Const(number, Type.INDEX):
            return int(number) & -int(number) or _LARGEST_FACTOR
        case Binary("*", left, right, Type.INDEX):
            return min(low_zeros(left) * low_zeros(right), _LARGEST_FACTOR)
        case Binary("+" | "-", left, right, Type.INDEX):
            return min(low_zeros(left), low_zeros(right))
    return 1


def _with(op: str, value: Expr, number: int) -> Expr:
    is_neutral = number == (0 if op == "+" else 1) and op != "%"
    return value if is_neutral else Binary(op, value, Const(number, Type.INDEX), Type.INDEX)
