"""Warnings of arithmetic that is valid, and seldom does what its writer thinks.

Y(n) +=! A(n, k) * X(k) + B(n)   ->   B(n) is added once for each k
pow(10000, -2*i/D)               ->   the quotient is rounded down before it becomes a float
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tcdsl.arith.logic import split_guards
from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.check.expressions import Resolver
from tcdsl.check.scope import Scope
from tcdsl.ir.tensor.build import literal
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.leading import LEADING
from tcdsl.ir.tensor.nodes import (
    Binary,
    Call,
    Cast,
    Expr,
    Padded,
    Read,
    Reduction,
    Statement,
    Unary,
    Var,
    divisions,
    reads,
    substitute,
    variables,
    walk,
)
from tcdsl.ir.tensor.printer import type_name
from tcdsl.ir.types import Type
from tcdsl.parser import syntax


def warn_of_repeated_term(scope: Scope, statement: Statement, value: syntax.Node) -> None:
    """Brackets around the whole sum say that it is meant."""
    if statement.reduction is not Reduction.SUM or not (isinstance(value, syntax.Chain) and value.ops[0] in ("+", "-")):
        return
    left = variables(*statement.subscripts)
    reduced = {index.name: index for index in statement.indices if index.name not in left}
    repeating = [name for name in reduced if name not in _choosing(statement, left)]
    terms = list(zip(value.operands, _terms(statement.value, len(value.ops)), strict=True)) if repeating else []
    constant = [(node, term) for node, term in terms if reduced.keys().isdisjoint(variables(term))]
    counts = set(variables(*(reduced[name].stop for name in repeating)))
    has_product = any(isinstance(term, Binary) and term.op == "*" for _, term in terms)
    for node, term in constant if len(constant) < len(terms) else ():
        is_shared_out = not counts.isdisjoint(_bare_names(*(each.right for each in divisions(term))))
        op = ("+", *value.ops)[value.operands.index(node)]
        # As in `X(n, c) - Mean(n)`, where the def has worked out the mean.
        centres = op == "-" and not has_product and not any(scope.tensors[x.tensor].is_input for x in reads(term))
        if not is_shared_out and not centres and any(_is_tensor(scope, read) for read in reads(term)):
            span = scope.file.span(node)
            text = brief(term, span)
            target = _as_written(scope, Read(statement.target, statement.subscripts, term.type))
            indices = ", ".join(_as_written(scope, Var(name)) for name in repeating)
            scope.warn(
                f"{text} is {'added' if op == '+' else 'subtracted'} once for each {indices}",
                span,
                f"move it to a statement of its own: {target} += {'' if op == '+' else '-'}{text}. "
                "If every term is meant to have it, put brackets around the whole sum",
            )
            return


def _terms(total: Expr, operators: int) -> list[Expr]:
    """The operands of a chain, which nests to the left."""
    later = []
    for _ in range(operators):
        total, term = total.operands
        later.append(term)
    return [total, *reversed(later)]


def _as_written(scope: Scope, expr: Expr) -> str:
    return brief(substitute(expr, {scope.leading_index: LEADING}))


def _is_tensor(scope: Scope, read: Read | Padded) -> bool:
    return bool(read.subscripts) or not scope.tensors[read.tensor].is_input


def _choosing(statement: Statement, left: Collection[str]) -> set[str]:
    """The indices that may well have one value for each element: a class that is picked, or the segment it lies in."""
    names = set(variables(*(end for i in statement.indices if i.name in left for end in (i.start, i.stop))))
    for guard in split_guards(*statement.guards):
        bare = _bare_names(guard)
        if isinstance(guard, Binary) and guard.op == "==":
            names.update(side.name for side in guard.operands if isinstance(side, Var))
        elif not bare.isdisjoint(left):
            names.update(set(variables(guard)) - bare)
    return names


def _bare_names(*roots: Expr) -> set[str]:
    """The variables outside of subscripts."""
    nodes = walk(*roots, into=lambda node: () if isinstance(node, Read | Padded) else node.operands)
    return {node.name for node in nodes if isinstance(node, Var)}


def warn_of_rounded_quotients(resolver: Resolver, statement: Statement) -> None:
    """A quotient is meant to be whole if it also counts elements, as `D / H` may, or has its remainder beside it.

    A called def has its own warnings.
    """
    scope, whole = resolver.scope, statement.span
    assert whole is not None
    roots, type = list(statement.expressions), scope.tensors[statement.target].type
    if statement.reduction in (Reduction.SUM, Reduction.PRODUCT) and not statement.reset:
        roots.append(Binary(statement.reduction.value, Read(statement.target, (), type), statement.value, type))
    for quotient in dict.fromkeys(_quotients_in_floats(roots, resolver.casts)):
        span = resolver.spans.get(quotient)
        if span is None or not whole.start <= span.start < whole.end or quotient in resolver.whole:
            continue
        if _is_exact(quotient) or Binary("%", quotient.left, quotient.right, quotient.type) in divisions(*roots):
            continue
        if polynomial(quotient) not in map(polynomial, _counting(scope, statement)):
            text, cast = brief(quotient, span), "int" if quotient.type is Type.INDEX else type_name(quotient.type)
            exact = Binary("/", Cast(quotient.left, Type.FLOAT32), quotient.right, Type.FLOAT32)
            scope.warn(
                f"{text} divides integers, so it is rounded down before it becomes a float",
                span,
                f"write {_as_written(scope, exact)}, or {cast}({text}) if the rounding is meant",
            )


def _quotients_in_floats(roots: Sequence[Expr], implicit: Collection[Expr]) -> Iterator[Binary]:
    for node in walk(*roots):
        computes = isinstance(node, Binary) or (isinstance(node, Call) and node.function != "floor") or node in implicit
        for operand in node.operands if computes and not (node.type.is_integer or node.type is Type.BOOL) else ():
            while isinstance(operand, Unary):
                operand = operand.operand
            if isinstance(operand, Binary) and operand.op == "/" and operand.type.is_integer:
                yield operand


def _is_exact(quotient: Binary) -> bool:
    if quotient.type is not Type.INDEX:
        return literal(quotient.right) in (1, -1)
    numerator, divisor = polynomial(quotient.left), polynomial(quotient.right)
    return not (numerator % divisor).terms or (divisor.constant == 2 and _is_even(numerator))


def _is_even(value: Polynomial) -> bool:
    """As `N * (N - 1)` is, since a power has the parity of its base."""
    factors: Counter[frozenset[Expr]] = Counter()
    for monomial, factor in value.terms.items():
        factors[frozenset(monomial)] += factor
    return not any(factor % 2 for factor in factors.values())


def _counting(scope: Scope, statement: Statement) -> list[Binary]:
    """The divisions in the statement's subscripts and ranges, and in the shapes of its tensors."""
    accesses = reads(*statement.expressions)
    shapes = [scope.tensors[name].shape for name in (statement.target, *(read.tensor for read in accesses))]
    places = [statement.subscripts, statement.bounds, *shapes, *(read.subscripts for read in accesses)]
    return divisions(*(place for group in places for place in group))
