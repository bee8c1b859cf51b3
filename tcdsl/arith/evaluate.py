"""The value of one node, given its operands' values as Python numbers.

    apply(Binary("/", a, b, Type.INDEX), [-7, 2])   ->  -4
    convert(300, Type.UINT8)                        ->  44

The answer is None wherever Python might not give the bits that a kernel would.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tcdsl.arith import bits
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Expr, Unary
from tcdsl.ir.types import Type

Value = bool | int | float

COMPARE: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}

_RING: dict[str, Callable[..., Value]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}

INTEGER_OPERATORS: dict[str, Callable[..., Value]] = {**_RING, "/": operator.floordiv, "%": operator.mod}
_INTEGER: dict[str, Callable[..., Value]] = {
    **INTEGER_OPERATORS,
    "min": min,
    "max": max,
    "abs": abs,
    "sign": lambda x: (x > 0) - (x < 0),
}

# Correctly rounded, so a double result rounded again to float32 is the float32 result.
_EXACT: dict[str, Callable[..., Value]] = {
    **_RING,
    "/": operator.truediv,
    "sqrt": math.sqrt,
    "abs": abs,
    "fabs": abs,
    "floor": lambda x: math.copysign(math.floor(x), x),
    "ceil": lambda x: math.copysign(math.ceil(x), x),
    "trunc": lambda x: math.copysign(math.trunc(x), x),
    "rint": lambda x: math.copysign(round(x), x),
    "round": lambda x: math.copysign(math.floor(abs(x)) + (abs(x) % 1 >= 0.5), x),
}

_LIBM = (
    "acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh erf erfc exp exp2 expm1 fmod hypot "
    "log log10 log1p log2 pow sin sinh tan tanh"
)
_DOUBLE: dict[str, Callable[..., Value]] = {
    **_EXACT,
    **{name: getattr(math, name) for name in _LIBM.split()},
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "min": min,
    "max": max,
    "relu": lambda x: max(x, 0.0),
}


def convert(value: Value, type: Type) -> Value | None:
    """What `type(value)` gives: integers wrap, floats truncate and saturate."""
    if type is Type.BOOL:
        return value != 0
    if type.is_integer:
        least, greatest = type.limits
        if isinstance(value, float):
            return 0 if math.isnan(value) else int(min(max(value, least), greatest))
        return (value - least) % (1 << type.bits) + least
    if type.bits == 64 or not math.isfinite(value):
        return float(value)
    if float(value) != value:
        return None  # rounding a big integer to a double first might round it twice
    try:
        packed = struct.pack("<f", value)
    except OverflowError:
        return math.copysign(math.inf, value)
    single: float = struct.unpack("<f", packed)[0]
    if type is Type.FLOAT32:
        return single
    # How to round to 16 bits is the kernel's business; small whole numbers need no rounding.
    return single if value == int(value) and abs(value) <= 256 else None


def apply(node: Expr, values: Sequence[Value]) -> Value | None:
    """The value of an operator, cast or builtin. An INDEX result is exact, so it may need over 64 bits."""
    match node:
        case Cast():
            return convert(values[0], node.type)
        case Call("detach"):
            return values[0]
        case Unary("!"):
            return not values[0]
        case Unary("-"):
            return _arithmetic("*", node.type, [values[0], -1])
        case Binary("&&"):
            return all(values)
        case Binary("||"):
            return any(values)
        case Binary(op) if op in COMPARE:
            return COMPARE[op](*values)
        case Binary(op) if op in bits.OPERATIONS:
            value = values[0] if node.type is Type.INDEX else convert(values[0], node.type)
            exact = bits.OPERATIONS[op](int(value or 0), int(values[1]))
            return exact if node.type is Type.INDEX else convert(exact, node.type)
        case Binary(name) | Call(name):
            return _arithmetic(name, node.type, values)
    return None


def _arithmetic(name: str, type: Type, values: Sequence[Value]) -> Value | None:
    table = _DOUBLE if type is Type.REAL else _EXACT if type.is_float else _INTEGER
    operands = [value if type is Type.INDEX else convert(value, type) for value in values]
    if name not in table or any(operand is None or math.isnan(operand) for operand in operands):
        return None
    try:
        result = table[name](*operands)
    except (ArithmeticError, ValueError):  # Python raises where IEEE 754 has an infinity or a NaN
        return None
    return result if type is Type.INDEX else convert(result, type)
