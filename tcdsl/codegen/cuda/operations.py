"""The loop IR's operators, builtins and casts as C expressions: a row each. None is undefined for any input.

OPERATIONS["/"](Type.INT64, a, b)   ->   `a / 56` if `a` cannot be negative, or else `floor_div(a, 56)`
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith import bits
from tcdsl.arith.intervals import INTEGERS, Interval, fits, of_operation
from tcdsl.codegen.cuda import expressions as c
from tcdsl.codegen.cuda.expressions import C_TYPES, FROM_FLOAT, TO_FLOAT, CExpr, call, constant, infix, narrowest
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.nodes import BIT_OPERATORS, BITWISE
from tcdsl.ir.types import Type

Lowering: TypeAlias = Callable[..., CExpr]  # (the result's type, *operands) -> result


def _helper(name: str) -> Lowering:
    return lambda type, *operands: call(name, type, *(operand.to(type) for operand in operands))


def _math(name: str) -> Lowering:
    return lambda type, *operands: call(name + "f" * (type is Type.FLOAT32), type, *operands)


def _widest(*exprs: CExpr) -> Type:
    return max((expr.type for expr in exprs), key=lambda type: type.bits)


def _span(op: str, *operands: CExpr) -> Interval:
    return of_operation(op, [operand.limits for operand in operands], INTEGERS)


def _arithmetic(op: str, helper: str) -> Lowering:
    def lower(type: Type, a: CExpr, b: CExpr) -> CExpr:
        if type.is_integer and type.bits >= 32 and fits(span := _span(op, a, b), type):
            a = a if fits(span, _widest(a, b)) else a.to(type)
            opposite = _opposite(b)
            if op == "+" and opposite:
                return infix(a, "-", opposite, c.SUM, _widest(a, b), span)
            result = infix(a, op, b, c.PRODUCT if op == "*" else c.SUM, _widest(a, b), span)
            if op == "*" and opposite and fits((-span[1], -span[0]), result.type):
                product = a if opposite.text == "1" else infix(a, op, opposite, c.PRODUCT, result.type)
                return replace(result, opposite=product)
            return result
        return _helper(helper)(type, a, b)

    return lower


def _opposite(expr: CExpr) -> CExpr | None:
    """For `a - b * 2` in place of `a + b * -2`, on which CUDA 13.0's compiler has been seen to crash."""
    low, high = expr.limits
    is_negative_int = expr.type is Type.INT32 and -(2**31) < low == high < 0
    return constant(-low, expr.type) if is_negative_int else expr.opposite


_add = _arithmetic("+", "add")
_subtract = _arithmetic("-", "sub")
_multiply = _arithmetic("*", "mul")


def _multiply_add(type: Type, x: CExpr, y: CExpr, z: CExpr) -> CExpr:
    return _math("fma")(type, x, y, z) if type.is_float else _add(type, _multiply(type, x, y), z)


def _divide(type: Type, a: CExpr, b: CExpr) -> CExpr:
    if type.is_float:
        return infix(a, "/", b, c.PRODUCT, type)
    if b.limits[0] <= 0:
        return _helper("floor_div")(type, a, b)
    return _by_positive("/", "floor_div", a, b)


def _modulo(type: Type, a: CExpr, b: CExpr) -> CExpr:
    if type.is_float or b.limits[0] <= 0:
        return _helper("float_mod" if type.is_float else "floor_mod")(type, a, b)
    return _by_positive("%", "floor_mod", a, b)


def _by_positive(op: str, helper: str, a: CExpr, b: CExpr) -> CExpr:
    span = _span(op, a, b)
    # A 64-bit division costs several times what a 32-bit one does.
    a, b = (expr.to(narrowest(expr.type, expr.span)) for expr in (a, b))
    if a.limits[0] >= 0:
        return infix(a, op, b, c.PRODUCT, _widest(a, b), span)
    return replace(_helper(helper)(_widest(a, b), a, b), span=span)


def _bitwise(op: str) -> Lowering:
    def lower(type: Type, a: CExpr, b: CExpr) -> CExpr:
        span = bits.bounds(op, a.limits, b.limits)
        is_defined = op in BITWISE or (op == ">>" and fits(b.limits, Type.UINT8) and b.limits[1] < a.type.bits)
        if is_defined:  # C's precedence differs from the language's, so each side and the whole are bracketed
            return CExpr(
                f"({a.at(c.UNARY)} {op} {b.at(c.UNARY)})", _widest(a, b) if op in BITWISE else a.type, span=span
            )
        shifted = _helper("shift_left" if op == "<<" else "shift_right")(type, a, b)
        return replace(shifted, span=span if fits(span, type) else None)

    return lower


def _negate(type: Type, x: CExpr) -> CExpr:
    return CExpr(f"-{x.at(c.ATOM)}", type, c.UNARY) if type.is_float else _subtract(type, constant(0, type), x)


def _extreme(op: str, helper: str) -> Lowering:
    def lower(type: Type, a: CExpr, b: CExpr) -> CExpr:
        span = None if type.is_float else _span(op, a, b)
        return replace(_helper(helper)(_widest(a, b), a, b), span=span)

    return lower


def _select(type: Type, condition: CExpr, a: CExpr, b: CExpr) -> CExpr:
    span = _span("select", a, b) if type.is_integer else None
    return CExpr(f"{condition.at(c.OR)} ? {a.at(c.OR)} : {b.at(c.OR)}", _widest(a, b), c.SELECT, span)


def _infix(op: str, precedence: int) -> Lowering:
    return lambda type, a, b: infix(a, op, b, precedence, type)


def _cast(type: Type, x: CExpr) -> CExpr:
    if x.type is type:
        return x
    if x.type in TO_FLOAT:
        return _cast(type, call(TO_FLOAT[x.type], Type.FLOAT32, x))
    if type is Type.BOOL:
        return infix(x, "!=", constant(0, x.type), c.COMPARISON, type)
    if type in FROM_FLOAT:
        if x.type is Type.FLOAT32 or x.type.bits < 32:
            return call(FROM_FLOAT[type], type, x.to(Type.FLOAT32))
        exact = call("odd_double", Type.FLOAT64, x) if x.type.is_integer and x.type.bits == 64 else x
        return call(FROM_FLOAT[type], type, call("odd_float", Type.FLOAT32, exact))
    if type.is_float:
        return replace(x.to(type), span=None)
    if x.type.is_float:
        return call(f"saturate<{C_TYPES[type]}>", type, x, *(constant(end, type) for end in type.limits))
    span = x.limits if fits(x.limits, type) else None
    return replace(x.to(narrowest(type, span)), span=span)


OPERATIONS: Mapping[str, Lowering] = {
    **{name: _math(name) for name in BUILTINS},  # CUDA has them all by these names, but for the rows below
    **{op: _infix(op, c.COMPARISON) for op in ("<", "<=", ">", ">=", "==", "!=")},
    "+": _add,
    "-": _subtract,
    "*": _multiply,
    "/": _divide,
    "%": _modulo,
    **{op: _bitwise(op) for op in BIT_OPERATORS},
    "neg": _negate,
    "and": _infix("&&", c.AND),
    "or": _infix("||", c.OR),
    "not": lambda type, x: CExpr(f"!{x.at(c.UNARY)}", type, c.UNARY),
    "select": _select,
    "cast": _cast,
    "muladd": _multiply_add,
    "min": _extreme("min", "minimum"),
    "max": _extreme("max", "maximum"),
    "abs": lambda type, x: (_math("fabs") if type.is_float else _helper("magnitude"))(type, x),
    "sign": _helper("sign"),
    "sigmoid": _helper("sigmoid"),
    "logaddexp": _helper("logaddexp"),
    "threefry": _helper("threefry"),
    "isnan": lambda type, x: call("is_nan", type, x),
    "isinf": lambda type, x: call("is_inf", type, x),
    "tf32": lambda type, x: call("round_tf32", type, x),
    **{op: functools.partial(call, op) for op in ("two_float16", "two_bfloat16", "low_exp", "quick_max")},
    "detach": lambda type, x: x,
    "fdivide": _divide,
}
