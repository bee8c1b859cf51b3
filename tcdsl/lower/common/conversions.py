"""From a Def's expressions to a Concrete's: sizes become leaves and every conversion is written out.

    uint8 A(i) * N, at N=3       ->  int32(A(i)) * 3
    float16 X(i) * 0.5 + X(i)    ->  float32(X(i)) * 0.5 + float32(X(i))

A lowered expression has the value of the original, but not always its type: a float16 sum stays float32.
Complex operations keep their form, for `lower/complex/` to take apart.
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.evaluate import COMPARE
from tcdsl.arith.extents import as_expr, has_sizes, is_at_most
from tcdsl.arith.logic import FALSE, TRUE, logical_not
from tcdsl.arith.size_formulas import Sizes, extent_of, extents_of, is_extent_formula
from tcdsl.arith.sizes import all_tensors
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import (
    COMPARISONS,
    Binary,
    Call,
    Cast,
    Const,
    Def,
    Expr,
    Index,
    Padded,
    Read,
    Reduction,
    Select,
    Statement,
    Unary,
    Var,
    walk,
)
from tcdsl.ir.types import Type, promote
from tcdsl.lower.common.polygamma import polygamma
from tcdsl.lower.common.powers import power
from tcdsl.support.errors import CompilerBug

_COMPARISON_TYPES = (Type.INT32, Type.UINT32, Type.INT64, Type.UINT64)


def _working(type: Type) -> Type:
    """The type in which a kernel computes a value of `type`."""
    return {Type.REAL: Type.FLOAT64, Type.COMPLEX: Type.COMPLEX128}.get(type, type.arithmetic)


class Converter:
    """Lowers the expressions of one def at one set of sizes, each node once."""

    def __init__(self, definition: Def, sizes: Sizes) -> None:
        self.shapes = {tensor.name: extents_of(tensor, sizes) for tensor in all_tensors(definition)}
        self._types = {name: tensor.type for name, tensor in definition.tensors.items()}
        self._sizes = sizes
        self._lowered: dict[Expr, Expr] = {}

    def statement(self, statement: Statement) -> Statement:
        guards = [guard for guard in map(self.expression, statement.guards) if guard is not TRUE]
        return replace(
            statement,
            subscripts=tuple(map(self.subscript, statement.subscripts)),
            indices=tuple(map(self.range, statement.indices)),
            guards=(FALSE,) if FALSE in guards else tuple(guards),
            value=self._stored_value(statement),
            spans={},
        )

    def range(self, index: Index) -> Index:
        return Index(index.name, self._bound(index.start), self._bound(index.stop))

    def _bound(self, expr: Expr) -> Expr:
        if expr.type is Type.UINT64:  # past 2^63 it would turn negative, and the range empty
            return fold.cast(Call("min", (self.expression(expr), Const(2**63 - 1, expr.type)), expr.type), Type.INDEX)
        lowered = self.subscript(expr)
        is_one_size = has_sizes(lowered) and is_extent_formula(expr, self._sizes)
        return as_expr(extent_of(expr, self._sizes)) if is_one_size else lowered

    def subscript(self, expr: Expr) -> Expr:
        # A uint64 past 2^63 turns negative, so it stays outside every tensor.
        return fold.cast(self.expression(expr), Type.INDEX)

    def operand(self, expr: Expr, type: Type) -> Expr:
        """`expr` converted to `type`, and then widened for arithmetic."""
        lowered = self.expression(expr)
        if type.is_complex:
            value = lowered if lowered.type.is_complex else self.operand(expr, type.part)
            return value if value.type is _working(type) else Cast(value, _working(type))
        if not type.is_float and not fold.holds(type, expr.type):
            lowered = fold.cast(lowered, type)
        return fold.cast(lowered, _working(type))

    def expression(self, expr: Expr) -> Expr:
        if expr not in self._lowered:
            for node in walk(expr):
                if node not in self._lowered:
                    self._lowered[node] = self._lower(node)
        return self._lowered[expr]

    def _lower(self, node: Expr) -> Expr:
        lowered = self._lowered
        match node:
            case Cast(operand, type) if type.is_complex:
                return self.operand(operand, type)
            case Const(value, type) if type.is_complex:
                return Cast(self.operand(Const(value, type.part), type.part), _working(type))
            case Const(value, type) if type.is_float:
                double = Const(float(value), Type.FLOAT64)
                return double if type is Type.REAL else fold.cast(double, type)
            case Const():
                return node
            case Var(name):
                return as_expr(self._sizes[name]) if name in self._sizes else node
            case Read(tensor, subscripts, type):
                if 0 in self.shapes[tensor]:
                    return fold.zero(_working(type) if type.is_float else type)
                return Read(tensor, tuple(map(self.subscript, subscripts)), type)
            case Padded():
                return self._padded(node)
            case Cast(operand, type):
                return fold.cast(lowered[operand], Type.FLOAT64 if type is Type.REAL else type)
            case Unary("!", operand):
                return logical_not(lowered[operand])
            case Unary(op, operand, type):
                return fold.folded(Unary(op, self.operand(operand, type), _working(type)))
            case Binary("&&" | "&", left, right, Type.BOOL):
                return fold.both(lowered[left], lowered[right])
            case Binary("||" | "|", left, right, Type.BOOL):
                return fold.either(lowered[left], lowered[right])
            case Binary("^", left, right, Type.BOOL):
                return fold.select(lowered[left], logical_not(lowered[right]), lowered[right])
            case Binary("<<" | ">>" as op, left, right, type):
                return fold.binary(op, self.operand(left, type), _shift_count(lowered[right], type))
            case Binary(op, left, right) if op in COMPARISONS:
                return self._comparison(op, left, right)
            case Binary(op, left, right, type):
                return fold.binary(op, self.operand(left, type), self.operand(right, type))
            case Select(condition, then, otherwise, Type.BOOL):
                return fold.select(lowered[condition], lowered[then], lowered[otherwise])
            case Select(condition, then, otherwise, type):
                return fold.select(lowered[condition], self.operand(then, type), self.operand(otherwise, type))
            case Call():
                return self._call(node)
        raise CompilerBug(f"cannot lower a {node.__class__.__name__}")

    def _padded(self, node: Padded) -> Expr:
        type = _working(node.type) if node.type.is_float else node.type
        default = self.operand(node.default, type) if type.is_complex else fold.cast(self._lowered[node.default], type)
        shape = self.shapes[node.tensor]
        subscripts = tuple(map(self.subscript, node.subscripts))
        outside = any(
            size == 0
            or (isinstance(subscript, Const) and (subscript.value < 0 or is_at_most(size, int(subscript.value))))
            for subscript, size in zip(subscripts, shape, strict=True)
        )
        if outside:
            return default
        if all(isinstance(s, Const) and isinstance(size, int) for s, size in zip(subscripts, shape, strict=True)):
            return (
                self.operand(Read(node.tensor, node.subscripts, node.element), type)
                if type.is_complex
                else fold.cast(Read(node.tensor, subscripts, node.element), type)
            )
        return Padded(node.tensor, subscripts, node.element, default, type)

    def _comparison(self, op: str, left: Expr, right: Expr) -> Expr:
        common = promote(left.type, right.type)
        if common.is_float:
            return fold.binary(op, self.operand(left, common), self.operand(right, common))
        return compare_integers(op, self._lowered[left], self._lowered[right])

    def _call(self, node: Call) -> Expr:
        arguments = [self._lowered[argument] for argument in node.arguments]
        if node.function == "detach":
            return arguments[0]
        if node.type.is_complex or node.arguments[0].type.is_complex:
            common = node.type.part if node.function == "complex" else build.common_type(*node.arguments)
            return Call(
                node.function,
                tuple(self.operand(x, common) for x in node.arguments),
                node.type if node.type is Type.BOOL else _working(node.type),
            )
        if node.function in ("real", "conj"):
            return arguments[0]
        if node.function == "imag":
            return fold.zero(arguments[0].type)
        if node.function == "angle":
            return self.expression(Call("atan2", (build.ZERO, *node.arguments), node.type))
        if node.function in ("isnan", "isinf"):
            tested = node.arguments[0]
            if not tested.type.is_float:
                return FALSE
            return Call(node.function, (self.operand(tested, tested.type),), Type.BOOL)
        if node.function == "random":
            return Call("random", tuple(fold.cast(argument, Type.INT64) for argument in arguments), node.type)
        if node.function == "relu":
            return self.expression(Call("max", (*node.arguments, fold.zero(node.type)), node.type))
        type = _working(node.type)
        converted = tuple(self.operand(argument, node.type) for argument in node.arguments)
        if node.function in ("digamma", "polygamma"):
            return polygamma(int(build.literal(node.arguments[0]) or 0) if converted[1:] else 0, converted[-1])
        value = fold.constant(node if node.type is Type.REAL else Call(node.function, (), type), converted)
        if value is None and node.function == "pow":
            return power(*converted)
        result = Call(node.function, converted, type) if value is None else Const(value, type)
        # abs(int8(-128)) wraps, and conditions must be bool again.
        narrows = node.type is Type.BOOL or (node.function == "abs" and node.type.is_integer)
        return fold.cast(result, node.type) if narrows else result

    def _stored_value(self, statement: Statement) -> Expr:
        target, value = self._types[statement.target], statement.value
        if statement.reduction in (Reduction.ARGMAX, Reduction.ARGMIN):  # terms are compared, and never stored
            return fold.cast(self.operand(value, value.type), _working(value.type).stored)
        if target.is_complex:
            is_double = statement.reduction and value.type.part is Type.FLOAT64
            return self.operand(value, Type.COMPLEX128 if is_double else target)
        if target.is_float:
            type = target.arithmetic
            # Doubles are summed as doubles, and are rounded to 16 bits in one step.
            if statement.reduction is not None:
                type = Type.FLOAT64 if value.type is Type.FLOAT64 else type
            elif target is not type and value.type in (Type.FLOAT64, Type.REAL):
                type = Type.FLOAT64
            return self.operand(value, type)
        if target is Type.BOOL and statement.reduction is None:
            return fold.cast(self.expression(value), target)
        if target.is_integer and statement.reduction not in (Reduction.MIN, Reduction.MAX):
            return fold.cast(self.expression(value), target.arithmetic)  # the store's wrapping commutes
        return self.operand(value, target)


def _shift_count(count: Expr, type: Type) -> Expr:
    """In the shifted value's type, where a count that is out of range must not wrap around into it."""
    for function, limit in (("max", -1), ("min", type.bits)) if count.type.bits > type.bits else ():
        if limit > 0 or not count.type.is_unsigned:
            count = fold.folded(Call(function, (count, Const(limit, count.type)), count.type))
    return fold.cast(count, type)


def compare_integers(op: str, left: Expr, right: Expr) -> Expr:
    """An exact comparison, in the narrowest type that holds both sides."""
    if isinstance(left, Const) and isinstance(right, Const):
        return Const(COMPARE[op](left.value, right.value), Type.BOOL)
    is_index = any(side.type is Type.INDEX and not isinstance(side, Const) for side in (left, right))
    for type in (Type.INDEX,) if is_index else _COMPARISON_TYPES:
        if _fits(left, type) and _fits(right, type):
            return fold.binary(op, fold.cast(left, type), fold.cast(right, type))

    # One side is a uint64. The other is below it when negative, and a uint64 otherwise.
    signed, when_negative = (right, COMPARE[op](0, -1)) if left.type is Type.UINT64 else (left, COMPARE[op](-1, 0))
    signed = fold.cast(signed, signed.type.arithmetic)
    negative = fold.binary("<", signed, fold.zero(signed.type))
    unsigned = fold.binary(op, fold.cast(left, Type.UINT64), fold.cast(right, Type.UINT64))
    return fold.either(negative, unsigned) if when_negative else fold.both(logical_not(negative), unsigned)


def _fits(expr: Expr, type: Type) -> bool:
    if isinstance(expr, Const):
        return type.limits[0] <= expr.value <= type.limits[1]
    return fold.holds(type, expr.type)
