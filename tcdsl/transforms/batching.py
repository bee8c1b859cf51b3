"""A def with one more index, which runs it on every item of a batch in one kernel.

with_batch(f, ["X"])   for f(float(N) X, float a) -> (S) { S +=! a * X(i) }
    ->  f(float(BATCH, N) X, float a) -> (S) { S(item) +=! a * X(item, i) }
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tcdsl.ir.tensor.bodies import loops_in, map_body
from tcdsl.ir.tensor.nodes import Const, Def, Expr, Index, Padded, Read, Statement, Var, rewrite, variables
from tcdsl.ir.tensor.renaming import unused_name
from tcdsl.ir.types import Type


def with_batch(definition: Def, inputs: Sequence[str]) -> Def:
    """`inputs`, and every output, get the batch as their first dimension."""
    varying = _varying(definition, inputs)
    taken = _names(definition)
    size, item = Var(unused_name("BATCH", taken)), Var(unused_name("item", taken))
    index = Index(item.name, Const(0, Type.INDEX), size)
    return replace(
        definition,
        parameters=tuple(
            replace(p, shape=(size, *p.shape), default=None) if p.name in varying else p for p in definition.parameters
        ),
        tensors={
            name: replace(t, shape=(size, *t.shape)) if name in varying else t for name, t in definition.tensors.items()
        },
        body=map_body(definition.body, lambda s: _for_each(s, index, varying) if s.target in varying else s),
    )


def _varying(definition: Def, inputs: Sequence[str]) -> set[str]:
    """The tensors that get the batch dimension. The other temporaries are computed once."""
    sources = [(s.target, s.tensors_read) for s in definition.statements]
    varying = {*inputs, *definition.outputs}
    while added := {target for target, names in sources if names & varying} - varying:
        varying |= added
    return varying


def _for_each(statement: Statement, index: Index, varying: Collection[str]) -> Statement:
    item = Var(index.name)

    def subscripted(node: Expr) -> Expr:
        if isinstance(node, Read | Padded) and node.tensor in varying:
            if isinstance(node, Read):
                return Read(node.tensor, (item, *node.subscripts), node.type)
            return node.with_operands((item, *node.operands))
        return node

    each = statement.map(lambda expr: rewrite(expr, subscripted))
    return replace(each, subscripts=(item, *each.subscripts), indices=(index, *each.indices))


def _names(definition: Def) -> set[str]:
    parameters, statements = definition.parameters, definition.statements
    return {
        *definition.tensors,
        *[parameter.name for parameter in parameters],
        *variables(*[size for parameter in parameters for size in parameter.shape]),
        *[loop.index.name for loop in loops_in(definition.body)],
        *[index.name for statement in statements for index in statement.indices],
    }
