"""The start and the end of a loop, as the scope sees them.

for t in 0:T {   ->   `t` is known, like a size
}                ->   `t` and the body's own tensors are not
"""

from __future__ import annotations

from tcdsl.check.expressions import Resolver
from tcdsl.check.positive import require_positive_statics
from tcdsl.check.scope import OpenLoop, Scope, ScopeEntry
from tcdsl.ir.tensor.nodes import Index
from tcdsl.parser import syntax
from tcdsl.support.spelling import did_you_mean


def open_loop(scope: Scope, node: syntax.Loop) -> Index:
    name = node.variable.name
    scope.claim(node.variable, "loop's variable")
    resolver = Resolver(scope)
    hint = f"loop to the greatest bound, and guard the statements, as in `where if {name} < Length(b)`"
    bounds = [resolver.static(bound, "loop's bound", hint) for bound in (node.low, node.high)]
    for unknown, use in resolver.free.items():
        hint = (
            did_you_mean(unknown, scope.sizes)
            or "a loop's bounds use sizes, integer scalars and outer loops' variables"
        )
        raise scope.error(use, f"there is no size or scalar named {unknown}", hint)
    scope.refuse_open(scope.file.span(node), *bounds)
    require_positive_statics(scope, bounds, (), resolver.spans)
    index = Index(name, *bounds)
    scope.loops.append(OpenLoop(node, index, syntax.written_in(node.body)))
    return index


def close_loop(scope: Scope) -> list[ScopeEntry]:
    """The locals, which leave the scope."""
    node = scope.loops.pop().node
    names = [name for name, entry in scope.tensors.items() if entry.depth > len(scope.loops)]
    scope.ended.update(dict.fromkeys(names, node))
    return [scope.tensors.pop(name) for name in names]
