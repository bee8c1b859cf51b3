"""One def to IR, item by item.

A later statement can widen a tensor that earlier ones read. The types are then settled (see widening.py),
and the def is checked again with them.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tcdsl.check.callgraph import callable_names
from tcdsl.check.inline import FreshNames, inline_call
from tcdsl.check.loops import close_loop, open_loop, refuse_intricate_bounds, zeros_for
from tcdsl.check.scope import Callees, Scope, ScopeEntry
from tcdsl.check.signature import check_names, declare, declare_inputs
from tcdsl.check.statements import check_assignment
from tcdsl.check.statics import static_scalars
from tcdsl.check.storage import Storage
from tcdsl.check.widening import Checkpoint, Item, settle_types
from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.leading import ELLIPSIS
from tcdsl.ir.tensor.nodes import Body, Def, Loop, Statement, Tensor, statements_in, substitute
from tcdsl.ir.tensor.renaming import rename_body
from tcdsl.ir.tensor.verify import verify
from tcdsl.ir.types import Type, promote
from tcdsl.parser import syntax
from tcdsl.parser.text import MAX_STATEMENTS, too_many_statements
from tcdsl.support.errors import Caution, SourceError
from tcdsl.support.spelling import closest


def check_definition(
    file: syntax.File, definition: syntax.Def, body: syntax.Body, num: Type, callees: Callees
) -> tuple[Def, list[Caution]]:
    """The def and its warnings."""
    generic = any(parameter.type is Type.NUM for parameter in definition.parameters)
    inputs = [parameter.type.given(num).part for parameter in definition.parameters]
    storage = Storage(functools.reduce(promote, inputs, Type.FLOAT32))
    statics = static_scalars(file, definition, body, lambda name: callees(name, Type.NUM))
    outputs = tuple(_name(output).name for output in definition.outputs)
    writes = Counter(name.name for item in syntax.items_in(body) for name in syntax.targets(item))
    rewritten = {name for name, count in writes.items() if count > 1}
    leading_index = FreshNames(definition).fresh("lead") if ELLIPSIS in definition.span.text else ""
    called = callable_names(file, definition)
    checkpoints: list[Checkpoint] | None = None  # most defs need one pass, so the first keeps none
    while True:
        scope = Scope(
            file, num if generic else None, storage, statics, outputs, rewritten, callees, called, leading_index
        )
        checked = _check_once(scope, definition, body, checkpoints)
        if not scope.retyped:
            verify(checked)
            return checked, scope.warnings
        if checkpoints:
            settle_types(checkpoints, functools.partial(_check_item, names=FreshNames(definition)))
        checkpoints = []


def _name(output: syntax.Declaration | syntax.Name) -> syntax.Name:
    return output if isinstance(output, syntax.Name) else output.name


def _check_item(scope: Scope, item: Item, names: FreshNames) -> Sequence[Statement | Loop]:
    if isinstance(item, syntax.Call):
        return inline_call(scope, item, names)
    return [check_assignment(scope, item)]


class _Pass:
    """One way through a def's items."""

    def __init__(self, scope: Scope, definition: syntax.Def, checkpoints: list[Checkpoint] | None) -> None:
        self.scope, self.definition, self.checkpoints = scope, definition, checkpoints
        self.names = FreshNames(definition)
        self.locals: dict[str, ScopeEntry] = {}  # of the loops that are over
        self.count = 0
        self.last_written = {
            name.name: name.start for item in syntax.items_in(definition.body) for name in syntax.targets(item)
        }

    def check(self, items: Iterable[syntax.Node]) -> Body:
        body: list[Statement | Loop] = []
        for item in items:
            match item:
                case syntax.Declaration():
                    declare(self.scope, item)
                case syntax.Loop():
                    body += self._check_loop(item)
                case syntax.Assignment() | syntax.Call():
                    body += self._check_statement(item)
        return tuple(body)

    def _check_statement(self, item: Item) -> Sequence[Statement | Loop]:
        if self.checkpoints is not None:
            self.checkpoints.append(Checkpoint.before(item, self.scope))
        checked = _check_item(self.scope, item, self.names)
        self.count += sum(1 for _ in statements_in(checked))
        if self.count > MAX_STATEMENTS:
            raise too_many_statements(self.definition.name.name, self.scope.file.span(item))
        return checked

    def _check_loop(self, node: syntax.Loop) -> Body:
        index = open_loop(self.scope, node)
        body = self.check(node.body)
        entries = close_loop(self.scope)
        _refuse_unwritten(entries)
        if not body:
            return ()
        # Tensors have one name each, so a local gives up its own if a later tensor takes it.
        end = max(item.end for item in syntax.items_in(node.body))
        renamed = {e.name: self.names.fresh(e.name) for e in entries if self.last_written.get(e.name, 0) > end}
        for entry in entries:
            entry.name = renamed.get(entry.name, entry.name)
            self.locals[entry.name] = entry
        body = rename_body(body, {}, renamed) if renamed else body
        own = {entry.name for entry in entries} - {name for inner in loops_in(body) for name in inner.locals}
        locals = tuple(dict.fromkeys(each.target for each in statements_in(body) if each.target in own))
        loop = Loop(index, body, node.is_reversed, locals, self.scope.file.span(node))
        return (*zeros_for(self.scope, loop, self.names), loop)


def _check_once(scope: Scope, definition: syntax.Def, body: syntax.Body, checkpoints: list[Checkpoint] | None) -> Def:
    check_names(scope, definition)
    parameters = declare_inputs(scope, definition.parameters)
    items = _Pass(scope, definition, checkpoints)
    checked = items.check([*definition.outputs, *body])
    _check_written(scope, definition)
    refuse_intricate_bounds(checked)

    known = scope.tensors | items.locals
    entries = [known[name] for name in dict.fromkeys(statement.target for statement in statements_in(checked))]
    tensors = {e.name: Tensor(e.name, e.type, e.shape, e.declared or e.inlined, e.span) for e in entries}
    # A requirement may date from before a declared size got its value.
    requirements = tuple(
        replace(requirement, condition=substitute(requirement.condition, scope.sizes))
        for requirement in scope.requirements.values()
    )
    name = definition.name.name
    return Def(name, parameters, scope.outputs, tensors, checked, requirements, definition.span)


def _check_written(scope: Scope, definition: syntax.Def) -> None:
    written = {name for name, entry in scope.tensors.items() if entry.written}
    for output in map(_name, definition.outputs):
        if output.name not in written:
            close = closest(output.name, sorted(written - set(scope.outputs)))
            hint = f"{close} is written: is it the same tensor?" if close else "write it, or remove it"
            raise scope.error(output, f"the output {output.name} is never written", hint)
    _refuse_unwritten(scope.tensors.values())


def _refuse_unwritten(entries: Iterable[ScopeEntry]) -> None:
    for entry in entries:
        if not entry.is_input and not entry.written:
            message = f"{entry.name} is declared but never written"
            raise SourceError(message, entry.span, hint="write it, or remove the declaration")
