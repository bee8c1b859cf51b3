"""Checks the invariants of a Def. A broken one is the compiler's fault, never the user's.

verify(a Def that reads a tensor before writing it)   ->   CompilerBug("f: statement 0: T is read before ...")
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.nodes import (
    ARITHMETIC,
    BIT_OPERATORS,
    CONNECTIVES,
    Binary,
    Body,
    Call,
    Def,
    Expr,
    Loop,
    Padded,
    Parameter,
    Read,
    Select,
    Statement,
    Tensor,
    Unary,
    Var,
    reads,
    statements_in,
    variables,
    walk,
)
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

_Readable = Mapping[str, Parameter | Tensor]


def verify(definition: Def) -> None:
    for fault in _def_faults(definition):
        raise CompilerBug(f"{definition.name}: {fault}")


def _def_faults(definition: Def) -> Iterator[str]:
    parameters, tensors = definition.parameters, definition.tensors
    sizes = set(variables(*(dim for parameter in parameters for dim in parameter.shape)))
    sizes |= {parameter.name for parameter in parameters if parameter.static}
    readable: dict[str, Parameter | Tensor] = {p.name: p for p in parameters if not p.static}
    names = [*sizes, *(p.name for p in parameters if not p.static), *tensors]
    if len(set(names)) < len(names):
        yield "a name has two meanings"
    shaped: list[Parameter | Tensor] = [*parameters, *tensors.values()]
    for tensor in shaped:
        if tensor.type.is_weak:
            yield f"{tensor.name} has the weak type {tensor.type.value}"
        for dim in tensor.shape:
            yield from _static_faults(dim, sizes, f"a dim of {tensor.name}")
    for requirement in definition.requirements:
        yield from _static_faults(requirement.condition, sizes, "a requirement", condition=True)

    local = [name for loop in loops_in(definition.body) for name in loop.locals]
    if len({*local, *definition.outputs}) < len(local) + len(definition.outputs):
        yield "a local of a loop is also an output, or a local of another"
    progress = _Progress(readable, unwritten=set(tensors), hidden=set(local))
    yield from _body_faults(definition, definition.body, sizes, progress)
    for name in (*definition.outputs, *local, *tensors):
        if name not in tensors or name in progress.unwritten:
            yield f"{name} is never written"


@dataclass
class _Progress:
    readable: dict[str, Parameter | Tensor]
    unwritten: set[str]
    hidden: set[str]  # the locals of the loops that are not around this point
    statements: int = 0


def _body_faults(definition: Def, body: Body, known: Collection[str], progress: _Progress) -> Iterator[str]:
    for item in body:
        if isinstance(item, Loop):
            yield from _loop_faults(definition, item, known, progress)
            continue
        for fault in _statement_faults(definition, item, known, progress):
            yield f"statement {progress.statements}: {fault}"
        progress.statements += 1
        progress.readable[item.target] = definition.tensors[item.target]
        progress.unwritten.discard(item.target)


def _loop_faults(definition: Def, loop: Loop, known: Collection[str], progress: _Progress) -> Iterator[str]:
    name = loop.index.name
    for bound in (loop.index.start, loop.index.stop):
        yield from _static_faults(bound, known, f"a bound of the loop over {name}")
    if name in known:
        yield f"the loop over {name} hides a size or another loop's variable"
    for statement in statements_in(loop.body):
        tensor = definition.tensors.get(statement.target)
        if tensor and tensor.name not in progress.hidden and tensor.name not in progress.readable:
            progress.readable[tensor.name] = tensor
            if not tensor.declared or (statement.reduction and not statement.reset):
                yield f"the loop over {name} carries {tensor.name}: write it before, or declare it and use = or !"
    for item in loop.body:
        if isinstance(item, Statement) and item.reset and item.keeps_rest == (item.target in loop.locals):
            yield f"a `!` on {item.target} must have keeps_rest if its loop carries it, and only then"
    progress.hidden.difference_update(loop.locals)
    yield from _body_faults(definition, loop.body, {*known, name}, progress)
    progress.hidden.update(loop.locals)
    for local in loop.locals:
        progress.readable.pop(local, None)


def _static_faults(expr: Expr, known: Collection[str], role: str, condition: bool = False) -> Iterator[str]:
    yield from (f"{role} reads {read.tensor}" for read in reads(expr))
    yield from _formula_faults(expr, known, role, condition)


def _formula_faults(expr: Expr, known: Collection[str], role: str, condition: bool = False) -> Iterator[str]:
    if not (expr.type is Type.BOOL if condition else expr.type.is_integer):
        yield f"{role} has the type {expr.type.value}"
    yield from (f"{role} uses the unknown {name}" for name in variables(expr) if name not in known)


def _statement_faults(
    definition: Def, statement: Statement, sizes: Collection[str], progress: _Progress
) -> Iterator[str]:
    target, readable = definition.tensors.get(statement.target), progress.readable
    if target is None:
        yield f"{statement.target} is not an output or a temporary"
        return
    if target.name in progress.hidden:
        yield f"{target.name} is written outside the loop that it is a local of"
    known = set(sizes)
    for index in statement.indices:
        for bound in (index.start, index.stop):
            yield from _formula_faults(bound, known, f"a bound of {index.name}")
        if index.name in known:
            yield f"the index {index.name} hides a size or another index"
        known.add(index.name)

    if statement.reduction is None:
        left = variables(*statement.subscripts)
        yield from (f"`=` reduces over {index.name}" for index in statement.indices if index.name not in left)
        if statement.reset:
            yield "`=` has a `!`"
    elif not (statement.reset or target.name in readable or target.name in definition.outputs):
        yield f"it accumulates onto {target.name}, which has no value"
    if statement.keeps_rest and not statement.reset:
        yield "keeps_rest is set without a `!`"
    if any(guard.type is not Type.BOOL for guard in statement.guards):
        yield "a guard is not bool"
    yield from _subscript_faults(target, statement.subscripts)
    for node in walk(*statement.expressions):
        yield from _node_faults(node, known, readable)


def _subscript_faults(tensor: Parameter | Tensor, subscripts: tuple[Expr, ...]) -> Iterator[str]:
    if len(subscripts) != len(tensor.shape):
        yield f"{tensor.name} has rank {len(tensor.shape)}, not {len(subscripts)}"
    if not all(subscript.type.is_integer for subscript in subscripts):
        yield f"a subscript of {tensor.name} is not an integer"


def _node_faults(node: Expr, known: Collection[str], readable: _Readable) -> Iterator[str]:
    conditions: tuple[Expr, ...] = ()
    match node:
        case Var(name) if name not in known:
            yield f"{name} has no range"
        case Read(name, subscripts, element) | Padded(name, subscripts, element):
            if name not in readable:
                yield f"{name} is read before it is written"
                return
            yield from _subscript_faults(readable[name], subscripts)
            # Until `num` is bound, it may be passed to an inlined def as any type.
            if element is not readable[name].type and not (element.is_generic or readable[name].type.is_generic):
                yield f"{name} is read as {element.value}"
        case Call(function, arguments):
            if function not in BUILTINS or BUILTINS[function].arity != len(arguments):
                yield f"there is no builtin {function} of {len(arguments)} arguments"
        case Select(condition):
            conditions = (condition,)
        case Unary("!"):
            conditions = (node, *node.operands)
        case Binary(op) if op not in (*ARITHMETIC, *BIT_OPERATORS):
            conditions = (node, *node.operands) if op in CONNECTIVES else (node,)
    if any(condition.type is not Type.BOOL for condition in conditions):
        yield "a condition is not bool"
