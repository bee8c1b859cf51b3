"""The parts of a softmax that matter to what a forward pass saves.

S(i, j) +=! Q(i, d) * K(j, d)   top(i) max=! detach(S(i, j))   Y(i, e) +=! exp(S(i, j) - top(i)) * V(j, e)
->      S is attention's scores, and top is a mere shift
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from tcdsl.arith.affine import indices_of, is_index_arithmetic
from tcdsl.arith.fold import number
from tcdsl.ir.tensor.nodes import (
    Binary,
    Call,
    Def,
    Expr,
    Padded,
    Read,
    Reduction,
    Statement,
    reads,
    substitute,
    walk,
)
from tcdsl.ir.types import Type
from tcdsl.transforms.autodiff.steps import is_pointwise

_FAR = 1 << 20
_STEPS = frozenset({"floor", "ceil", "rint", "round", "trunc", "sign"})


class _Table(NamedTuple):
    """A pairwise sum of products, and what is done with it or with maps of it."""

    name: str
    maxima: int  # the statements that take a maximum or a logsumexp
    is_exponentiated: bool
    weighs: bool  # another tensor, after a maximum


def attention_scores(definition: Def) -> Iterator[str]:
    """The pairwise sums of products that have a maximum taken along one axis, and then weigh another tensor."""
    return (table.name for table in _tables(definition) if table.weighs)


def logits(definition: Def) -> Iterator[str]:
    """Those that go into one softmax, and weigh nothing."""
    return (t.name for t in _tables(definition) if t.maxima == 1 and t.is_exponentiated and not t.weighs)


def _tables(definition: Def) -> Iterator[_Table]:
    statements = list(definition.statements)
    for first in statements:
        if first.reduction is not Reduction.SUM or is_pointwise(first) or not _is_product(first.value):
            continue
        if not _is_pairwise(definition.tensors[first.target].shape, definition):
            continue
        alike, maxima, is_exponentiated, weighs = {first.target}, 0, False, False
        for statement in statements:
            found = [read for read in reads(statement.value) if read.tensor in alike]
            if not found:
                continue
            left, own = _indices(statement.subscripts), _indices(found)
            has_exp = any(isinstance(node, Call) and node.function == "exp" for node in walk(statement.value))
            is_exponentiated |= has_exp or statement.reduction is Reduction.LOGSUMEXP
            if is_pointwise(statement):
                alike.add(statement.target)
            elif statement.reduction in (Reduction.MAX, Reduction.LOGSUMEXP):
                maxima += 1
            elif statement.reduction is Reduction.SUM and left - own and own - left:
                weighs = maxima > 0
        yield _Table(first.target, maxima, is_exponentiated, weighs)


def corner_tests(definition: Def) -> Iterator[Expr]:
    """Each comparison of several indices, where one of them is large and the others are 0."""
    for statement in definition.statements:
        own = {index.name for index in statement.indices}
        for node in walk(statement.value, *statement.guards):
            if isinstance(node, Binary) and node.type is Type.BOOL and is_index_arithmetic(node):
                indices = sorted(indices_of(node) & own)
                for far in indices if len(indices) > 1 else ():
                    yield substitute(node, {index: number(_FAR * (index == far)) for index in indices})


def _indices(roots: Sequence[Expr]) -> frozenset[str]:
    return frozenset().union(*map(indices_of, roots))


def _is_product(value: Expr) -> bool:
    """Of two tensors, and perhaps of a scale."""
    if isinstance(value, Binary) and value.op in "*/" and not any(read.subscripts for read in reads(value.right)):
        return _is_product(value.left)
    is_term = isinstance(value, Binary) and value.op == "*"
    return is_term and [sum(bool(read.subscripts) for read in reads(side)) for side in value.operands] == [1, 1]


def _is_pairwise(shape: Sequence[Expr], definition: Def) -> bool:
    """Whether each axis is one of an input, and none that of a window."""
    return {side for parameter in definition.parameters for side in parameter.shape}.issuperset(shape)


def mere_shifts(extremes: Set[str], statements: Sequence[Statement]) -> set[str]:
    """Those that meet other tensors only inside an `exp`, where their last bit decides nothing."""
    return {name for name in extremes if _is_mere_shift(name, statements)}


def _is_mere_shift(name: str, statements: Sequence[Statement]) -> bool:
    alike = {name}  # it, and the maps of it alone
    shifted: set[str] = set()  # what it enters with other tensors, short of a sum
    for statement in statements:
        if statement.target == name or (alike | shifted).isdisjoint(statement.tensors_read):
            continue
        if statement.tensors_read <= alike and is_pointwise(statement):
            alike.add(statement.target)
            continue
        if not alike.isdisjoint(_outside_exponentials(statement.expressions)):
            return False
        for node in filter(_jumps, walk(*statement.expressions)):
            used = {read.tensor for read in reads(node)}
            if not used.isdisjoint(alike | shifted) and not used <= alike:
                return False
        if is_pointwise(statement) or statement.reduction is not Reduction.SUM:
            shifted.add(statement.target)
    return True


def _jumps(node: Expr) -> bool:
    """Whether the last bit of a float operand can change it by much."""
    is_whole = not node.type.is_float or (isinstance(node, Call) and node.function in _STEPS)
    return is_whole and any(operand.type.is_float for operand in node.operands)


def _outside_exponentials(roots: Sequence[Expr]) -> set[str]:
    """The tensors that are read there, other than in a comparison."""
    nodes = walk(*roots, into=lambda node: () if _hides(node) else node.operands)
    return {node.tensor for node in nodes if isinstance(node, Read | Padded)}


def _hides(node: Expr) -> bool:
    return (isinstance(node, Call) and node.function == "exp") or (isinstance(node, Binary) and node.type is Type.BOOL)
