"""Make a range from data of each range that is no plain formula of a loop's variable, as no box would be known for it.

for t { Y(t) +=! X(k) where k in 0:int(pow(2, t)) }   ->   for t { bound = int(pow(2, t))  ... where k in 0:bound }
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith.size_formulas import intricate_parts
from tcdsl.arith.sizes import all_tensors
from tcdsl.ir.tensor.nodes import (
    BIT_OPERATORS,
    Binary,
    Body,
    Cast,
    Def,
    Expr,
    Index,
    Loop,
    Read,
    Statement,
    Tensor,
    reads,
    variables,
)
from tcdsl.ir.tensor.renaming import unused_name
from tcdsl.lower.common.parts import replace_outermost


def store_turn_formulas(definition: Def) -> Def:
    tensors = dict(definition.tensors)

    def stored(statement: Statement, turns: frozenset[str]) -> list[Statement]:
        own, scalars = {index.name for index in statement.indices}, dict[Expr, Read]()
        for part in (part for bound in statement.bounds for part in intricate_parts(bound, turns)):
            is_cast = isinstance(part, Cast) and part.type.is_integer and not part.type.is_weak
            is_bits = isinstance(part, Binary) and part.op in BIT_OPERATORS
            if (is_cast or is_bits) and part not in scalars and own.isdisjoint(variables(part)) and not reads(part):
                name = unused_name("bound", tensors, [tensor.name for tensor in all_tensors(definition)])
                tensors[name], scalars[part] = Tensor(name, part.type.stored, ()), Read(name, (), part.type.stored)
        indices = tuple(
            Index(index.name, *(replace_outermost(end, {**scalars}) for end in (index.start, index.stop)))
            for index in statement.indices
        )
        writes = [
            Statement(read.tensor, (), None, False, (), (), part, statement.span) for part, read in scalars.items()
        ]
        return [*writes, replace(statement, indices=indices)]

    def changed(body: Body, turns: frozenset[str]) -> tuple[Body, list[str]]:
        """With the new scalars that it holds outside any inner loop."""
        items: list[Statement | Loop] = []
        for item in body:
            if isinstance(item, Loop):
                inner, new = changed(item.body, turns | {item.index.name})
                items.append(replace(item, body=inner, locals=(*item.locals, *new)))
            else:
                items += stored(item, turns) if turns else [item]
        return tuple(items), [
            x.target for x in items if isinstance(x, Statement) and x.target not in definition.tensors
        ]

    body = changed(definition.body, frozenset())[0]
    return definition if len(tensors) == len(definition.tensors) else replace(definition, body=body, tensors=tensors)
