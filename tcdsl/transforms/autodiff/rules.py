"""The derivative of one operation along one operand, times a *seed*: the gradient or tangent that arrives there.

chain(a / b, 0, g)           ->   g / b
chain(max(x, 0), 0, g)       ->   x == 0 ? 0.5 * g : g, under the guard !(x < 0)
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from tcdsl.arith.logic import all_of, negation
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO, literal
from tcdsl.ir.tensor.builtins import ARGUMENT_NAMES, BUILTINS
from tcdsl.ir.tensor.nodes import BIT_OPERATORS, Binary, Call, Cast, Expr, Select, Unary
from tcdsl.support.errors import CompilerBug
from tcdsl.transforms.autodiff import arithmetic
from tcdsl.transforms.autodiff.arithmetic import choose, conj
from tcdsl.transforms.autodiff.complex_rules import complex_rule

_OPERATORS = {
    "+": ("g", "g"),
    "-": ("g", "-g"),
    "*": ("g * y", "g * x"),
    "/": ("g / y", "-g * r / y"),
    **dict.fromkeys(BIT_OPERATORS, ("0", "0")),  # on a `num` that will be an integer
    "%": ("g", "-g * round((x - r) / y)"),
}
_ARITHMETIC = {
    ast.Add: arithmetic.add,
    ast.Sub: arithmetic.subtract,
    ast.Mult: arithmetic.multiply,
    ast.Div: arithmetic.divide,
}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.Eq: "==", ast.NotEq: "!="}


@dataclass(frozen=True)
class Guarded:
    """`value` where all the lazy `guards` hold, and nothing elsewhere: not even 0 times infinity."""

    guards: tuple[Expr, ...]
    value: Expr

    @property
    def or_zero(self) -> Expr:
        return choose(all_of(self.guards), self.value, ZERO)


def formulas(node: Expr, is_reverse: bool = False) -> tuple[str, ...]:
    """A formula for each operand of a float operation."""
    if rule := complex_rule(node):
        return rule.reverse if is_reverse else rule.forward
    match node:
        case Cast():
            return ("g",)
        case Unary():
            return ("-g",)
        case Binary(op):
            return _OPERATORS[op]
        case Call(function):
            return BUILTINS[function].derivatives
    raise CompilerBug(f"a {node.__class__.__name__} has no derivative formula")


def chain(node: Expr, formula: str, seed: Expr, is_reverse: bool = False) -> Guarded | None:
    """`formula`, one of `node`'s, filled in. None if it is always zero."""
    operands = node.operands
    if isinstance(node, Call):  # a formula's `x*x` or `y - 1` must not wrap
        type = node.type.arithmetic
        operands = tuple(x if x.type.is_float or literal(x) is not None else build.cast(type.part, x) for x in operands)
        if node.function == "pow" and type.is_complex and not operands[0].type.is_complex:  # it may be negative
            operands = build.cast(type, operands[0]), operands[1]
    values = {**dict(zip(ARGUMENT_NAMES, operands, strict=False)), "r": node}
    if is_reverse and node.type.is_complex and not complex_rule(node):
        values = {name: conj(value) for name, value in values.items()}
    value, guards = _fill(_parse(formula), {**values, "g": seed}), []
    while value is not seed and isinstance(value, Select) and ZERO in value.operands:
        taken = value.otherwise is ZERO
        guards.append(value.condition if taken else negation(value.condition))
        value = value.then if taken else value.otherwise
    return None if value is ZERO else Guarded(tuple(guards), value)


@functools.cache
def _parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _fill(formula: ast.expr, values: Mapping[str, Expr]) -> Expr:
    def fill(*parts: ast.expr) -> list[Expr]:
        return [_fill(part, values) for part in parts]

    match formula:
        case ast.Name(name):
            return values[name]
        case ast.Constant(int() | float() as number):
            return build.const(number)
        case ast.UnaryOp(ast.USub(), operand):
            return arithmetic.negate(*fill(operand))
        case ast.BinOp(left, op, right):
            return _ARITHMETIC[type(op)](*fill(left, right))
        case ast.Compare(left, [comparison], [right]):
            return arithmetic.compare(_COMPARISONS[type(comparison)], *fill(left, right))
        case ast.BoolOp(ast.Or(), [left, right]):
            return arithmetic.either(*fill(left, right))
        case ast.IfExp(condition, then, otherwise):
            return choose(*fill(condition, then, otherwise))
        case ast.Call(ast.Name(function), arguments):
            return arithmetic.call(function, *fill(*arguments))
    raise CompilerBug(f"a derivative formula cannot hold {ast.unparse(formula)}")
