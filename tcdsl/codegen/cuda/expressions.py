"""C expressions, with the range of each integer: a 64-bit one that is known to be small is held in an `int`.

constant(3, Type.INT64)   ->   CExpr("3", Type.INT32, span=(3, 3))
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tcdsl.arith.intervals import Interval, fits
from tcdsl.ir.types import Type

SELECT, OR, AND, COMPARISON, SUM, PRODUCT, UNARY, ATOM = range(8)

C_TYPES = {
    Type.BOOL: "bool",
    Type.INT8: "signed char",
    Type.INT16: "short",
    Type.INT32: "int",
    Type.INT64: "long long",
    Type.UINT8: "unsigned char",
    Type.UINT16: "unsigned short",
    Type.UINT32: "unsigned",
    Type.UINT64: "unsigned long long",
    Type.FLOAT16: "__half",
    Type.BFLOAT16: "__nv_bfloat16",
    Type.FLOAT32: "float",
    Type.FLOAT64: "double",
}
TO_FLOAT = {Type.FLOAT16: "__half2float", Type.BFLOAT16: "__bfloat162float"}
FROM_FLOAT = {Type.FLOAT16: "__float2half", Type.BFLOAT16: "__float2bfloat16"}


@dataclass(frozen=True)
class CExpr:
    text: str
    type: Type  # in C
    precedence: int = ATOM
    span: Interval | None = None
    opposite: CExpr | None = None  # its negation, if that reads better

    @property
    def limits(self) -> Interval:
        return self.span or self.type.limits

    def at(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def to(self, type: Type) -> CExpr:
        """By a C cast, which must not change the value unless the caller drops the span."""
        return self if self.type is type else CExpr(f"({C_TYPES[type]}){self.at(UNARY)}", type, UNARY, self.span)


def spell(type: Type, lanes: int = 1) -> str:
    return C_TYPES[type] if lanes == 1 else f"Pack<{C_TYPES[type]}, {lanes}>"


def narrowest(type: Type, span: Interval | None) -> Type:
    return Type.INT32 if type is Type.INT64 and span and fits(span, Type.INT32) else type


def call(function: str, type: Type, *arguments: CExpr) -> CExpr:
    return CExpr(f"{function}({', '.join(argument.text for argument in arguments)})", type)


def infix(a: CExpr, op: str, b: CExpr, precedence: int, type: Type, span: Interval | None = None) -> CExpr:
    left = a.at(precedence + (precedence == COMPARISON))
    return CExpr(f"{left} {op} {b.at(precedence + 1)}", type, precedence, span)


def constant(value: float, type: Type) -> CExpr:
    if type is Type.BOOL:
        return CExpr("true" if value else "false", type)
    if type in FROM_FLOAT:
        return call(FROM_FLOAT[type], type, constant(value, Type.FLOAT32))
    if type.is_float:
        return _float(float(value), type)
    number = int(value)
    type = narrowest(type, (number, number))
    suffix = {Type.INT64: "ll", Type.UINT32: "u", Type.UINT64: "ull"}.get(type, "")
    if number < 0 and number == type.limits[0] and type.bits >= 32:  # its negation is no number of the type
        return CExpr(f"{number + 1}{suffix} - 1", type, SUM, (number, number))
    expr = CExpr(f"{number}{suffix}", type.arithmetic, UNARY if number < 0 else ATOM, (number, number))
    return expr.to(type)


def _float(value: float, type: Type) -> CExpr:
    with np.errstate(over="ignore"):
        rounded = np.float32(value) if type is Type.FLOAT32 else value
    if math.isnan(rounded):
        return CExpr("__int_as_float(0x7fc00000)", Type.FLOAT32).to(type)
    if math.isinf(rounded):
        return CExpr(f"{'-' * (value < 0)}__int_as_float(0x7f800000)", Type.FLOAT32, UNARY).to(type)
    return CExpr(f"{rounded!s}{'f' * (type is Type.FLOAT32)}", type, UNARY)
