"""Real formulas in Python's own syntax, which build the expressions of a Concrete program.

x = Term(X(i));  where(x < 0, 1, x * x).expr   ->   X(i) < 0.0 ? 1.0 : X(i) * X(i)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from tcdsl.arith import fold
from tcdsl.arith.logic import logical_not
from tcdsl.ir.tensor.nodes import Call, Const, Expr, Unary
from tcdsl.ir.types import Type


@dataclass(frozen=True)
class Term:
    """A float, or a condition. A number beside a float takes its type."""

    expr: Expr

    @property
    def type(self) -> Type:
        return self.expr.type

    def like(self, value: Operand) -> Term:
        return value if isinstance(value, Term) else Term(Const(float(value), Type.FLOAT64)).to(self.type)

    def to(self, type: Type) -> Term:
        return Term(fold.cast(self.expr, type))

    def _binary(self, op: str, other: Operand) -> Term:
        return Term(fold.binary(op, self.expr, self.like(other).expr))

    def __add__(self, other: Operand) -> Term:
        return self._binary("+", other)

    def __sub__(self, other: Operand) -> Term:
        return self._binary("-", other)

    def __mul__(self, other: Operand) -> Term:
        return self._binary("*", other)

    def __truediv__(self, other: Operand) -> Term:
        return self._binary("/", other)

    def __lt__(self, other: Operand) -> Term:
        return self._binary("<", other)

    def __gt__(self, other: Operand) -> Term:
        return self._binary(">", other)

    def equals(self, other: Operand) -> Term:
        return self._binary("==", other)

    def __neg__(self) -> Term:
        match self.expr:
            case Unary("-", operand):
                return Term(operand)
            case Const(value, type):
                return Term(Const(-value, type))
        return Term(Unary("-", self.expr, self.type))

    def __abs__(self) -> Term:
        return call("abs", self)

    def __and__(self, other: Term) -> Term:
        return Term(fold.both(self.expr, other.expr))

    def __or__(self, other: Term) -> Term:
        return Term(fold.either(self.expr, other.expr))

    def __invert__(self) -> Term:
        return Term(logical_not(self.expr))


Operand: TypeAlias = Term | float


def _alike(*values: Operand) -> tuple[Expr, ...]:
    model = next(value for value in values if isinstance(value, Term))
    return tuple(model.like(value).expr for value in values)


def call(function: str, *arguments: Operand) -> Term:
    operands = _alike(*arguments)
    return Term(Call(function, operands, Type.BOOL if function in ("isnan", "isinf") else operands[0].type))


def where(condition: Term, then: Operand, otherwise: Operand) -> Term:
    return Term(fold.select(condition.expr, *_alike(then, otherwise)))
