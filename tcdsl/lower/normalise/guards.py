"""What a test on indices says in linear terms, which can become loop bounds. A guard is a form that is `>= 0`.

abs(i - k) <= 8                      is exactly       i - k <= 8 && k - i <= 8
(i - k)*(i - k) + j*j <= 64          implies          the same two, and j <= 8
min(abs(i - k), abs(j - k)) <= 8     is one of        abs(i - k) <= 8, abs(j - k) <= 8
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tcdsl.arith.affine import Form, Ranges, form_of, interval, is_index_arithmetic, may_fail
from tcdsl.arith.extents import limits, maximum, most
from tcdsl.arith.fold import number
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Unary, Var, walk
from tcdsl.ir.types import Type
from tcdsl.lower.common.exactness import LARGEST_EXACT

_ORDERINGS = ("<", "<=", ">", ">=")
_WHOLE_FLOATS = {Type.FLOAT32: 1 << 24, Type.FLOAT64: LARGEST_EXACT}  # integers up to here are exact
_SLACK = 2.0**-8  # more than the roundings of any sum of squares in a guard


def _choices(atom: Expr) -> tuple[bool, list[Form]]:
    """Whether the atom is the greatest of some forms rather than the least, and those forms."""
    match atom:
        case Call("min" | "max" as function, arguments):
            return function == "max", [form_of(argument) for argument in arguments]
        case Call("abs", (argument,)):
            return True, [form_of(argument), -form_of(argument)]
    return False, []


def linearised(guard: Form, ranges: Ranges) -> Iterator[Form]:
    """Guards that together say the same, with fewer floors, minima, maxima and absolute values."""
    others = [atom for atom in guard.terms if not isinstance(atom, Var)]
    for atom in others:
        rest, sign = guard.without(atom), guard[atom]
        is_greatest, choices = _choices(atom)
        if choices and is_greatest == (sign < 0):
            for choice in choices:
                yield from linearised(rest + choice * sign, ranges)
            return
        match atom:
            case Binary("/", numerator, Const(divisor, _), _) if divisor > 0 and abs(sign) == len(others) == 1:
                whole = rest * int(divisor) + form_of(numerator) * sign + (0 if sign > 0 else int(divisor) - 1)
                if max(map(abs, limits(interval(whole, ranges)))) <= LARGEST_EXACT:
                    yield from linearised(whole, ranges)
                    return
    yield guard.primitive()


def implied(guard: Form, ranges: Ranges) -> Iterator[Form]:
    """Simpler guards that follow from one which limits a sum of distances."""
    for atom, coefficient in guard.terms.items():
        match atom:
            case Call("abs", (distance,)) | Binary("*", distance, _) if coefficient < 0 and len({*atom.operands}) == 1:
                room = maximum(0, interval(guard.without(atom), ranges)[1] // -coefficient)
                reach = room if isinstance(atom, Call) else math.isqrt(most(room))
                yield from (form_of(distance) + reach, -form_of(distance) + reach)


def alternatives(guard: Form) -> list[Form]:
    """Guards of which at least one holds exactly where this one does."""
    for atom, sign in guard.terms.items():
        is_greatest, choices = _choices(atom)
        if choices and is_greatest == (sign > 0):
            return [guard.without(atom) + choice * sign for choice in choices]
    return [guard]


def on_integers(condition: Expr, ranges: Ranges) -> tuple[Expr, bool] | None:
    """A test of floats that are whole numbers as one of indices, and whether it says the same or only follows."""
    match condition:
        case Binary(op, Const() as limit, value) if op in _ORDERINGS and value.type.is_float:
            op = op.translate(str.maketrans("<>", "><"))
        case Binary(op, value, Const() as limit) if op in _ORDERINGS and value.type.is_float:
            pass
        case _:
            return None
    bound, is_root = float(limit.value), isinstance(value, Call) and value.function == "sqrt"
    whole, is_exact = _as_index(value.operands[0] if is_root else value, ranges)
    is_same = is_exact and not is_root
    if not is_same:
        bound = (bound * bound if is_root else abs(bound)) * (1 + _SLACK) + 1
    if whole is None or not abs(bound) <= LARGEST_EXACT or not (is_same or op[0] == "<"):
        return None
    rounded = math.floor(bound) if op in ("<=", ">") else math.ceil(bound)
    return Binary(op, whole, number(rounded), Type.BOOL), is_same


def _as_index(value: Expr, ranges: Ranges) -> tuple[Expr | None, bool]:
    """The number as index arithmetic, if it is the same or rounds without cancelling; and whether it is the same."""
    whole: dict[Expr, Expr] = {}
    rounded: set[Expr] = set()
    for node in (node for node in walk(value) if node.type.is_float):
        operands = tuple(whole.get(operand, operand) for operand in node.operands)
        match node:
            case Const(float(constant)) if constant.is_integer():
                whole[node] = number(int(constant))
            case Cast(operand) if operand in whole or (operand.type is Type.INDEX and is_index_arithmetic(operand)):
                whole[node] = operands[0]
            case Unary(op):
                whole[node] = Unary(op, operands[0], Type.INDEX)
            case Binary("+" | "-" | "*" as op):
                whole[node] = Binary(op, operands[0], operands[1], Type.INDEX)
            case Call("abs" | "fabs" | "min" | "max" | "fmin" | "fmax" as function):
                whole[node] = Call(function.removeprefix("f"), operands, Type.INDEX)
            case _:
                return None, False
        low, high = limits(interval(form_of(whole[node]), ranges))
        if max(-low, high) > LARGEST_EXACT or node.type not in _WHOLE_FLOATS:
            return None, False
        if not rounded.isdisjoint(node.operands):
            is_sum = isinstance(node, Binary) and node.op == "+"
            if not is_sum or any(may_fail(form_of(operand), ranges) for operand in operands):
                return None, False
            rounded.add(node)
        elif max(-low, high) > _WHOLE_FLOATS[node.type]:
            rounded.add(node)
    return whole[value], not rounded
