"""The start and the end of a loop, as the scope sees them.

for t in 0:T {   ->   `t` is known, like a size
}                ->   `t` and the body's own tensors are not
"""

from __future__ import annotations

from collections.abc import Iterator

from tcdsl.arith.size_formulas import intricate_parts
from tcdsl.check.cautions import warn_of_countdown
from tcdsl.check.expressions import Resolver
from tcdsl.check.inline import FreshNames
from tcdsl.check.positive import require_positive_statics
from tcdsl.check.scope import OpenLoop, Scope, ScopeEntry
from tcdsl.ir.tensor.build import ZERO, literal
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Body, Index, Loop, Statement, Var, divisions, statements_in, variables
from tcdsl.parser import syntax
from tcdsl.support.errors import SourceError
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
    # A call checks the divisors of the other bounds as it works them out.
    varying = [bound for bound in bounds if not scope.turns.keys().isdisjoint(variables(bound))]
    for division in divisions(*varying):
        if division.type.is_integer and literal(division.right) in (None, 0):
            scope.require_positive(division.right, "divides in a loop's bound", resolver.spans.get(division))
    index = Index(name, *bounds)
    warn_of_countdown(scope, index, scope.file.span(node))
    scope.loops.append(OpenLoop(node, index, syntax.written_in(node.body)))
    return index


def refuse_intricate_bounds(body: Body, turns: frozenset[str] = frozenset()) -> None:
    """A loop may come from a called def, whose scalars are only now known to be loops' variables."""
    for loop in (item for item in body if isinstance(item, Loop)):
        for bound in (bound for bound in (loop.index.start, loop.index.stop) if intricate_parts(bound, turns)):
            name = min(turns.intersection(variables(bound)))
            message = f"a loop's bound can use {name} only in plain integer arithmetic, which {brief(bound)} is not"
            test = f"{loop.index.name} {'<' if bound is loop.index.stop else '>='} {brief(bound)}"
            raise SourceError(message, loop.span, hint=f"loop over more, and guard the statements: `where if {test}`")
        refuse_intricate_bounds(loop.body, turns | {loop.index.name})


def close_loop(scope: Scope) -> list[ScopeEntry]:
    """The locals, which leave the scope."""
    node = scope.loops.pop().node
    names = [name for name, entry in scope.tensors.items() if entry.depth > len(scope.loops)]
    scope.ended.update(dict.fromkeys(names, node))
    return [scope.tensors.pop(name) for name in names]


def zeros_for(scope: Scope, loop: Loop, names: FreshNames) -> Iterator[Statement]:
    """For each tensor that the loop reads, and that is still only declared after it, a statement that clears it."""
    for name in sorted({name for statement in statements_in(loop.body) for name in statement.tensors_read}):
        entry = scope.tensors.get(name)
        if entry and not scope.has_value(entry):
            assert loop.span is not None
            scope.refuse_open(loop.span, *entry.shape)
            indices = tuple(Index(names.index(f"i{axis}"), ZERO, size) for axis, size in enumerate(entry.shape))
            yield Statement(
                name, tuple(Var(index.name) for index in indices), None, False, indices, (), ZERO, loop.span
            )
