"""Which statements of a file are calls, and whether inlining those and the calls in expressions ends within the limits.

T = square(X)   ->   a Call if `square` is a def of the file; otherwise it stays an Assignment
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.parser import syntax
from tcdsl.parser.syntax import Body
from tcdsl.parser.text import MAX_INLINED_NODES, MAX_STATEMENTS, expressions_too_long, too_many_statements
from tcdsl.support.errors import SourceError
from tcdsl.support.spelling import did_you_mean


@dataclass
class _Size:
    """Of a def with its calls written out."""

    statements: int = 0
    nodes: int = 0  # of syntax
    inlined: int = 0  # the nodes that calls in expressions bring


def resolve_bodies(file: syntax.File) -> dict[str, Body]:
    """Counting comes before any inlining, so that calls which double at each level are refused at once."""
    bodies = {
        name: _resolve(file, definition, definition.body, {parameter.name.name for parameter in definition.parameters})
        for name, definition in file.defs.items()
    }
    sizes: dict[str, _Size] = {}
    active: dict[str, None] = {}

    def size_of(call: syntax.Apply) -> _Size:
        callee = call.callee.name
        if callee in active:
            cycle = [*list(active)[list(active).index(callee) :], callee]
            hint = "calls are inlined, so recursion is not allowed"
            raise SourceError(f"{callee} calls itself: {' -> '.join(cycle)}", file.span(call), hint=hint)
        return sizes.get(callee) or measure(callee)

    def measure(name: str) -> _Size:
        active[name] = None
        definition = file.defs[name]
        size, called = _Size(), callable_names(file, definition)
        for item in (*definition.parameters, *definition.outputs, *syntax.items_in(bodies[name])):
            size.statements += isinstance(item, syntax.Assignment)
            own = item.apply if isinstance(item, syntax.Call) else None
            for node in syntax.descendants(*syntax.own_parts(item)) if len(file.defs) > 1 or called or own else ():
                size.nodes += 1
                if isinstance(node, syntax.Apply) and (node is own or node.callee.name in called):
                    callee = size_of(node)
                    size.statements += callee.statements
                    size.nodes += callee.nodes
                    size.inlined += callee.inlined if node is own else callee.nodes
                    if size.inlined > MAX_INLINED_NODES:
                        raise expressions_too_long(name, file.span(node))
            if size.statements > MAX_STATEMENTS:
                raise too_many_statements(name, file.span(item))
        del active[name]
        sizes[name] = size
        return size

    for name in bodies:
        measure(name)
    return bodies


def callable_names(file: syntax.File, definition: syntax.Def) -> set[str]:
    """The defs that `definition` applies, and that no builtin and no tensor of its own hides."""
    return {name for name in definition.applied if name in file.defs and name not in BUILTINS}


def _resolve(file: syntax.File, definition: syntax.Def, items: Body, readable: set[str]) -> Body:
    body = []
    for item in items:
        if isinstance(item, syntax.Assignment):
            item = _as_call(file, definition, item, readable) or item
        match item:
            case syntax.Loop():
                item = replace(item, body=_resolve(file, definition, item.body, set(readable)))
            case syntax.Assignment(target):
                readable.add(target.name)
            case syntax.Call(targets, syntax.Apply(callee)):
                if callee.name not in file.defs:
                    hint = did_you_mean(callee.name, file.defs) or "only a def can have several results"
                    raise SourceError(f"there is no def named {callee.name}", file.span(callee), hint=hint)
                readable.update(target.name for target in targets)
        body.append(item)
    return tuple(body)


def _as_call(
    file: syntax.File, definition: syntax.Def, item: syntax.Assignment, readable: Collection[str]
) -> syntax.Call | None:
    match item:
        case syntax.Assignment(target, None, "=", syntax.Apply(syntax.Name(name)) as apply, ()):
            wraps_builtin = name == definition.name.name and name in BUILTINS
            if name in file.defs and name not in readable and not wraps_builtin:
                return syntax.Call((target,), apply, start=item.start, end=item.end)
    return None
