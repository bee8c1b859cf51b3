"""Compute in 8 or 16 bits what the language computes in 32, where that gives the same values and so more lanes.

Y(i) = uint8(min(int(A(i)) + int(B(i)), 255))      ->      Y(i) = uint8(min(uint16(A(i)) + uint16(B(i)), 255))

The low bits of sums, products and bitwise operations need only their operands' low bits. Orderings, divisions and right
shifts need whole values, and take the narrowest type that holds their operands' ranges.
A nest that would keep a wide vector is left as it is.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import least
from tcdsl.arith.intervals import fits
from tcdsl.arith.logic import TRUE
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import FlatProgram, with_nests
from tcdsl.ir.nests.values import Element, Total, converted
from tcdsl.ir.tensor.nodes import COMPARISONS, Binary, Call, Cast, Const, Expr, Reduction, Select, Unary, rewrite, walk
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.narrow.integers import value_range

_NARROW = (Type.UINT8, Type.INT8, Type.INT16, Type.UINT16)
_HALVES = (Type.FLOAT16, Type.BFLOAT16)
_MAX_NODES = 256  # each ordering walks its operands


def narrow_arithmetic(program: FlatProgram) -> FlatProgram:
    return replace(program, steps=with_nests(program.steps, lambda nest: [_narrowed(nest)]))


def _narrowed(nest: FlatNest) -> FlatNest:
    nodes = list(walk(nest.value))
    if nest.tile or len(nodes) > _MAX_NODES or not any(isinstance(n, Element) and n.type.bytes < 4 for n in nodes):
        return nest
    type, narrower = nest.value.type, _Narrower()
    if nest.reduction in (Reduction.MIN, Reduction.MAX) and type.is_integer:
        # An empty total would be the narrow type's identity.
        has_terms = not nest.guards and nest.condition is TRUE and all(least(nest.extents[i]) for i in nest.reduced)
        type = (has_terms and _holding(nest.value)) or type
    elif nest.reduction and type is not Type.BOOL:
        return nest
    if type.bytes >= 4 or (value := narrower.as_type(nest.value, type)) is nest.value or _is_wide(value):
        return nest
    result = rewrite(nest.result, lambda node: converted(Total(type), node.type) if isinstance(node, Total) else node)
    return replace(nest, value=value, result=result)


def _is_wide(value: Expr) -> bool:
    """Whether a value that differs from point to point takes 4 bytes or more. Index arithmetic may well be scalar."""
    seen, pending = set(), [value]
    while pending:
        if (node := pending.pop()) not in seen and indices_of(node) and node.type is not Type.INDEX:
            if node.type.bytes >= 4:
                return True
            seen.add(node)
            pending += () if isinstance(node, Element) else node.operands
    return False


def _holding(*values: Expr) -> Type | None:
    """The narrowest type that holds all that these integers can be."""
    spans = [value_range(value) for value in values]
    return next((type for type in _NARROW if all(fits(span, type) for span in spans)), None)


class _Narrower:
    def __init__(self) -> None:
        self.as_type = functools.cache(self._as_type)

    def _as_type(self, node: Expr, type: Type) -> Expr:
        """`node`, converted to a narrow type."""
        if isinstance(node, Select):
            then, otherwise = (self.as_type(arm, type) for arm in (node.then, node.otherwise))
            return Select(self.as_type(node.condition, Type.BOOL), then, otherwise, type)
        if type is Type.BOOL and node.type is type:
            return self._test(node)
        if type in _NARROW and node.type.is_integer and not node.type.is_weak:
            return self._low_bits(node, type)
        if type in _HALVES and isinstance(node, Cast) and node.type in (type, Type.FLOAT32):
            is_exact = node.type is type or node.operand.type is type
            return (
                self.as_type(node.operand, type) if is_exact and node.operand.type.is_float else converted(node, type)
            )
        return converted(node, type)

    def _test(self, node: Expr) -> Expr:
        match node:
            case Binary("&&" | "||") | Unary("!"):
                return node.with_operands([self.as_type(operand, Type.BOOL) for operand in node.operands])
            case Binary(op, left, right) if op in COMPARISONS and left.type.is_integer and not left.type.is_weak:
                if own := _holding(left, right):
                    return Binary(op, self.as_type(left, own), self.as_type(right, own), Type.BOOL)
            case Cast(operand) if operand.type.is_integer and not operand.type.is_weak and (own := _holding(operand)):
                return Cast(self.as_type(operand, own), Type.BOOL)
        return node

    def _low_bits(self, node: Expr, type: Type) -> Expr:
        if node.type.bits < type.bits:  # it may have wrapped
            return converted(self.as_type(node, node.type), type)
        match node:
            case Const(value):
                return Const((int(value) - type.limits[0]) % 2**type.bits + type.limits[0], type)
            case Cast(operand) if operand.type is Type.BOOL:
                return Cast(self.as_type(operand, Type.BOOL), type)
            case Cast(operand) if operand.type.is_integer:
                return self.as_type(operand, type)
            case Binary("<<" | ">>" as op, left, Const(count)) if 0 <= count < node.type.bits:
                if own := type if op == "<<" else _holding(left):
                    return converted(Binary(op, self.as_type(left, own), Const(count, own), own), type)
            case Binary("+" | "-" | "*" | "&" | "|" | "^" as op, left, right):
                return Binary(op, self.as_type(left, type), self.as_type(right, type), type)
            case Unary("-", operand):
                return Unary("-", self.as_type(operand, type), type)
            case Binary("/" | "%" as op, left, Const(divisor) as right) if divisor > 0 and (
                own := _holding(left, right)
            ):
                return converted(Binary(op, self.as_type(left, own), self.as_type(right, own), own), type)
            case Call("min" | "max" | "abs" as function, operands) if own := _holding(node, *operands):
                return converted(Call(function, tuple(self.as_type(x, own) for x in operands), own), type)
        return converted(node, type)
