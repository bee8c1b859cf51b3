"""A def's statements as plain data flow: each writes a new version of its tensor, and nothing is updated.

Y(i) = X(i)   Y(i) = 2 * Y(i) where i in 1:N
->   Y_1(i) = X(i)   Y(i) = 1 <= i ? 2 * Y_1(i) : Y_1(i)

The last version keeps the name. Both modes of differentiation start from these steps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tcdsl.arith.logic import TRUE, all_of, within
from tcdsl.arith.polynomials import polynomial
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import (
    Binary,
    Call,
    Def,
    Expr,
    Index,
    Padded,
    Read,
    Reduction,
    Select,
    Statement,
    Var,
    reads,
    variables,
    walk,
)
from tcdsl.ir.tensor.renaming import rename_statement
from tcdsl.ir.types import Type
from tcdsl.transforms.autodiff.arithmetic import choose
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.slices import in_slices
from tcdsl.transforms.ragged import is_ragged

# Every read's gradient repeats the factors around it, which is quadratic in a statement with very many.
_MANY_READS = 64
_READS_PER_PIECE = 12


@dataclass(frozen=True)
class Step:
    """`statement` starts from the tensor `onto`, or else from nothing.

    It alone writes its target, unless the next steps fill in slices: each of those `joins` it.
    """

    statement: Statement
    onto: str | None = None
    joins: bool = False


def is_pointwise(statement: Statement) -> bool:
    """Whether the left subscripts are exactly the statement's indices, so that nothing is reduced."""
    indices = {Var(index.name) for index in statement.indices}
    return len(indices) == len(statement.subscripts) and indices == set(statement.subscripts)


def write_steps(definition: Def, draft: Draft) -> list[Step]:
    """Add the forward computation to `draft`."""
    writes = list(in_slices(definition.statements, draft))
    remaining = Counter(write.statement.target for write in writes if not write.joins)
    totals = remaining.copy()
    current: dict[str, str] = {}
    steps: list[Step] = []
    for write in writes:
        original = write.statement
        if write.joins:
            steps.append(Step(rename_statement(original, tensors=current), joins=True))
            write_step(steps[-1], draft)
            continue
        name, tensor = original.target, draft.tensors[original.target]
        remaining[name] -= 1
        version = name
        if remaining[name]:
            version = draft.declare(f"{name}_{totals[name] - remaining[name]}", tensor.type, tensor.shape)
        statement = with_indices_used(replace(rename_statement(original, tensors=current), target=version))
        previous = None if statement.reset else current.get(name)
        for whole in _update(statement, previous, draft) if previous else [Step(statement)]:
            for step in in_pieces(whole, draft):
                steps.append(step)
                write_step(step, draft)
        current[name] = version
    return steps


def write_step(step: Step, draft: Draft) -> None:
    draft.results.add(step.statement.target)
    draft.statements += statements_of(step, draft)


def statements_of(step: Step, draft: Draft) -> list[Statement]:
    if not step.onto:
        return [step.statement]
    copy = draft.everywhere(step.statement.target, step.statement.subscripts)
    return [replace(copy, value=draft.read(step.onto, copy.subscripts)), step.statement]


def with_indices_used(statement: Statement) -> Statement:
    """Inlining can leave an index that only counts terms, and the language wants each one used."""
    used = set(variables(*statement.expressions))
    idle = [build.binary("<=", i.start, Var(i.name)) for i in statement.indices if i.name not in used]
    return replace(statement, guards=(*idle, *statement.guards))


def _update(statement: Statement, previous: str, draft: Draft) -> Iterator[Step]:
    tensor = draft.tensors[statement.target]
    if not tensor.type.is_float:
        yield Step(statement, previous)
    elif is_pointwise(statement):
        yield Step(_pointwise_update(statement, previous, draft))
    elif statement.reduction not in (None, Reduction.PRODUCT):
        yield Step(statement, previous)
    else:
        whole = draft.everywhere(tensor.name, statement.subscripts)
        new = draft.declare(f"{tensor.name}_new", tensor.type.arithmetic, tensor.shape)
        yield Step(replace(statement, target=new, reset=statement.reduction is not None))
        before, after = (draft.read(name, whole.subscripts) for name in (previous, new))
        if statement.reduction:
            yield Step(replace(whole, value=build.binary("*", before, after)))
            return
        reached = draft.declare(f"{tensor.name}_reached", Type.BOOL, tensor.shape)
        yield Step(replace(statement, target=reached, value=TRUE))
        yield Step(replace(whole, value=build.select(draft.read(reached, whole.subscripts), after, before)))


def _pointwise_update(statement: Statement, previous: str, draft: Draft) -> Statement:
    before = draft.read(previous, statement.subscripts)
    after = combined(statement.reduction, before, statement.value)
    sizes = dict(zip(statement.subscripts, draft.tensors[previous].shape, strict=True))
    indices = tuple(Index(index.name, ZERO, sizes[Var(index.name)]) for index in statement.indices)
    facts = draft.facts.over(indices)
    ranges = [test for index in statement.indices for test in within(index.start, Var(index.name), index.stop)]
    reached = all_of([*(test for test in ranges if not facts.always_holds(test)), *statement.guards])
    return replace(statement, reduction=None, indices=indices, guards=(), value=choose(reached, after, before))


def combined(reduction: Reduction | None, before: Expr, term: Expr) -> Expr:
    """What an element holds after one point of an update."""
    match reduction:
        case Reduction.SUM | Reduction.PRODUCT:
            return build.binary(reduction.value, before, term)
        case Reduction.MIN | Reduction.MAX:
            return build.call(reduction.value, before, term)
        case Reduction.LOGSUMEXP:
            return build.call("logaddexp", before, term)
    return term


def in_pieces(step: Step, draft: Draft) -> Iterator[Step]:
    """Store the large factors of a huge right side in tensors of their own."""
    statement = step.statement
    if len(reads(statement.value)) <= _MANY_READS or not _has_box(statement):
        yield step
        return
    eager = {statement.value}  # evaluated at every point, so it is safe to evaluate them apart
    nodes = list(walk(statement.value))
    for node in reversed(nodes):
        if node in eager and node.type.is_float and not isinstance(node, Select | Read | Padded):
            eager.update(node.operands)
    done: dict[Expr, Expr] = {}
    sources: dict[Expr, frozenset[Expr]] = {}  # the reads in each node, counted only up to the limit
    for node in nodes:
        is_factor = isinstance(node, Call) or (isinstance(node, Binary) and node.op in "*/")
        for operand in node.operands if is_factor and node in eager else ():
            if len(sources[operand]) > _READS_PER_PIECE and operand.type.is_float:
                type = operand.type.double if operand.type.is_weak else operand.type.arithmetic
                piece = draft.per_point(f"{statement.target}_part{len(draft.tensors)}", type, statement)
                yield Step(storing(piece, statement, done[operand]))
                done[operand], sources[operand] = piece, frozenset([piece])
        done[node] = node.with_operands([done[operand] for operand in node.operands])
        found = [node] if isinstance(node, Read | Padded) else [read for x in node.operands for read in sources[x]]
        sources[node] = frozenset(list(dict.fromkeys(found))[: _READS_PER_PIECE + 1])
    yield replace(step, statement=with_indices_used(replace(statement, value=done[statement.value])))


def _has_box(statement: Statement) -> bool:
    names = [index.name for index in statement.indices]
    return not is_ragged(statement) and not any(polynomial(bound).mentions(names) for bound in statement.bounds)


def storing(element: Read, statement: Statement, value: Expr) -> Statement:
    """`element = value` at each point of `statement`."""
    plain = replace(statement, reduction=None, reset=False, keeps_rest=False)
    return replace(plain, target=element.tensor, subscripts=element.subscripts, value=value)
