"""Which statements of a file are calls, and whether inlining them ends within the limit.

T = square(X)   ->   a Call if `square` is a def of the file; otherwise it stays an Assignment
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.parser import syntax
from tcdsl.parser.syntax import Body
from tcdsl.parser.text import MAX_STATEMENTS, too_many_statements
from tcdsl.support.errors import SourceError
from tcdsl.support.spelling import did_you_mean


def resolve_bodies(file: syntax.File) -> dict[str, Body]:
    """Counting comes before any inlining, so that calls which double at each level are refused at once."""
    bodies = {
        name: _resolve(file, definition, definition.body, {parameter.name.name for parameter in definition.parameters})
        for name, definition in file.defs.items()
    }
    counts: dict[str, int] = {}
    active: dict[str, None] = {}

    def count(name: str) -> int:
        active[name] = None
        total = 0
        for item in syntax.items_in(bodies[name]):
            if isinstance(item, syntax.Call):
                callee = item.apply.callee.name
                if callee in active:
                    cycle = [*list(active)[list(active).index(callee) :], callee]
                    raise SourceError(
                        f"{callee} calls itself: {' -> '.join(cycle)}",
                        file.span(item.apply),
                        hint="calls are inlined, so recursion is not allowed",
                    )
                total += counts[callee] if callee in counts else count(callee)
            else:
                total += isinstance(item, syntax.Assignment)
            if total > MAX_STATEMENTS:
                raise too_many_statements(name, file.span(item))
        del active[name]
        counts[name] = total
        return total

    for name in bodies:
        count(name)
    return bodies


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
