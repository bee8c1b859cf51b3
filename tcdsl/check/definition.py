"""One def to IR, item by item.

A later statement can widen a tensor that earlier ones read. The types are then settled (see widening.py),
and the def is checked again with them.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace

from tcdsl.check.callgraph import Body
from tcdsl.check.inline import Callees, FreshNames, inline_call
from tcdsl.check.scope import Scope
from tcdsl.check.signature import check_names, declare, declare_inputs
from tcdsl.check.statements import check_assignment
from tcdsl.check.statics import static_scalars
from tcdsl.check.storage import Storage
from tcdsl.check.widening import Checkpoint, Item, settle_types, targets
from tcdsl.ir.tensor.nodes import Def, Statement, Tensor, substitute
from tcdsl.ir.tensor.verify import verify
from tcdsl.ir.types import Type, promote
from tcdsl.parser import syntax
from tcdsl.parser.text import MAX_STATEMENTS, too_many_statements
from tcdsl.support.errors import SourceError
from tcdsl.support.spelling import closest


def check_definition(
    file: syntax.File, definition: syntax.Def, body: Body, num: Type, callees: Callees
) -> tuple[Def, list[str]]:
    """The def and its warnings."""
    generic = any(parameter.type is Type.NUM for parameter in definition.parameters)
    inputs = [parameter.type.given(num) for parameter in definition.parameters]
    storage = Storage(functools.reduce(promote, inputs, Type.FLOAT32))
    statics = static_scalars(definition, body, lambda name: callees(name, Type.NUM))
    outputs = tuple(_name(output).name for output in definition.outputs)
    writes = Counter(name.name for item in body if not isinstance(item, syntax.Declaration) for name in targets(item))
    rewritten = {name for name, count in writes.items() if count > 1}
    checkpoints: list[Checkpoint] | None = None  # most defs need one pass, so the first keeps none
    while True:
        scope = Scope(file, num if generic else None, storage, statics, outputs, rewritten)
        checked = _check_once(scope, definition, body, callees, checkpoints)
        if not scope.retyped:
            verify(checked)
            return checked, scope.warnings
        if checkpoints:
            settle_types(checkpoints, functools.partial(_check_item, callees=callees, names=FreshNames(definition)))
        checkpoints = []


def _name(output: syntax.Declaration | syntax.Name) -> syntax.Name:
    return output if isinstance(output, syntax.Name) else output.name


def _check_item(scope: Scope, item: Item, callees: Callees, names: FreshNames) -> list[Statement]:
    if isinstance(item, syntax.Call):
        return inline_call(scope, item, callees, names)
    return [check_assignment(scope, item)]


def _check_once(
    scope: Scope, definition: syntax.Def, body: Body, callees: Callees, checkpoints: list[Checkpoint] | None
) -> Def:
    check_names(scope, definition)
    parameters = declare_inputs(scope, definition.parameters)
    names = FreshNames(definition)
    statements: list[Statement] = []
    for item in (*definition.outputs, *body):
        match item:
            case syntax.Declaration():
                declare(scope, item)
            case syntax.Assignment() | syntax.Call():
                if checkpoints is not None:
                    checkpoints.append(Checkpoint.before(item, scope))
                statements += _check_item(scope, item, callees, names)
        if len(statements) > MAX_STATEMENTS:
            raise too_many_statements(definition.name.name, scope.file.span(item))
    _check_written(scope, definition)

    entries = [scope.tensors[name] for name in dict.fromkeys(statement.target for statement in statements)]
    tensors = {e.name: Tensor(e.name, e.type, e.shape, e.declared or e.inlined, e.span) for e in entries}
    # A requirement may date from before a declared size got its value.
    requirements = tuple(
        replace(requirement, condition=substitute(requirement.condition, scope.sizes))
        for requirement in scope.requirements.values()
    )
    name = definition.name.name
    return Def(name, parameters, scope.outputs, tensors, tuple(statements), requirements, definition.span)


def _check_written(scope: Scope, definition: syntax.Def) -> None:
    written = {name for name, entry in scope.tensors.items() if entry.written}
    for output in map(_name, definition.outputs):
        if output.name not in written:
            close = closest(output.name, sorted(written - set(scope.outputs)))
            hint = f"{close} is written: is it the same tensor?" if close else "write it, or remove it"
            raise scope.error(output, f"the output {output.name} is never written", hint)
    for entry in scope.tensors.values():
        if not entry.is_input and not entry.written:
            message = f"{entry.name} is declared but never written"
            raise SourceError(message, entry.span, hint="write it, or remove the declaration")
