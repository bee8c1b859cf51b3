"""Expressions with complex nodes to real ones. A complex array has a further, last axis for its two parts.

parts.real(abs(Z(i)))      ->   a formula in Z(i, 0) and Z(i, 1)
parts.pair(Z(i) * X(i))    ->   Pair(Z(i, 0) * X(i), Z(i, 1) * X(i))
"""

from __future__ import annotations

from collections.abc import Mapping

from tcdsl.arith import fold
from tcdsl.arith.affine import at_least_zero, bounds_of, form_of
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Padded, Read, Select, Unary, walk
from tcdsl.lower.complex.functions import OPERATIONS, Pair, choose
from tcdsl.lower.complex.terms import Term, where
from tcdsl.support.errors import CompilerBug

REAL, IMAGINARY = fold.number(0), fold.number(1)


class Parts:
    """Takes each node apart once."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self._pairs: dict[Expr, Pair] = {}
        self._reals: dict[Expr, Expr] = {}

    def real(self, root: Expr) -> Expr:
        """For an expression that is not itself complex."""
        self._visit(root)
        return self._reals[root]

    def pair(self, root: Expr) -> Pair:
        self._visit(root)
        return self._pairs[root]

    def _visit(self, root: Expr) -> None:
        for node in walk(root):
            if node in self._pairs or node in self._reals:
                continue
            if not (node.type.is_complex or any(operand.type.is_complex for operand in node.operands)):
                self._reals[node] = node.with_operands([self._reals[operand] for operand in node.operands])
            elif isinstance(result := self._apart(node), Pair):
                self._pairs[node] = result
            else:
                self._reals[node] = result.expr

    def _apart(self, node: Expr) -> Pair | Term:
        pairs, reals, part = self._pairs, self._reals, node.type.part
        match node:
            case Const(value):
                return Pair.of_real(Term(Const(value, part)))
            case Read(tensor, subscripts):
                at = tuple(map(reals.__getitem__, subscripts))
                return Pair(Term(Read(tensor, (*at, REAL), part)), Term(Read(tensor, (*at, IMAGINARY), part)))
            case Padded():
                return self._padded(node)
            case Cast(operand):
                return (pairs[operand] if operand.type.is_complex else Pair.of_real(Term(reals[operand]))).to(part)
            case Unary("-", operand):
                return pairs[operand].map(Term.__neg__)
            case Select(condition, then, otherwise):
                return choose(Term(reals[condition]), pairs[then], pairs[otherwise])
            case Call("complex", (re, im)):
                return Pair(Term(reals[re]), Term(reals[im]))
            case Binary(name) | Call(name):
                return OPERATIONS[name](*[pairs[operand] for operand in node.operands])
        raise CompilerBug(f"a {node.__class__.__name__} cannot be complex")

    def _padded(self, node: Padded) -> Pair:
        at, default = tuple(map(self._reals.__getitem__, node.subscripts)), self._pairs[node.default]

        def padded(subscripts: tuple[Expr, ...], default: Term) -> Term:
            return Term(Padded(node.tensor, subscripts, node.element.part, default.expr, node.type.part))

        if node.element.is_complex:
            return Pair(padded((*at, REAL), default.re), padded((*at, IMAGINARY), default.im))
        bounds = bounds_of(map(form_of, at), self._arrays[node.tensor].shape)
        is_inside = Term(conjunction(map(at_least_zero, bounds)))
        return Pair(padded(at, default.re), default.im if default.is_real else where(is_inside, 0, default.im))
