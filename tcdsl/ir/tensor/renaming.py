"""A statement with other expressions for its variables and scalars, and other names for its tensors and indices.

rename_statement(Y(i) = a * X(i), {"a": 2}, {"X": "A"}, {"i": "j"})   ->   Y(j) = 2 * A(j)
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.nodes import (
    Body,
    Def,
    Expr,
    Index,
    Loop,
    Padded,
    Read,
    Statement,
    Var,
    substitute,
    variables,
    walk,
)


def rename_statement(
    statement: Statement,
    values: Mapping[str, Expr] = MappingProxyType({}),
    tensors: Mapping[str, str] = MappingProxyType({}),
    indices: Mapping[str, str] = MappingProxyType({}),
) -> Statement:
    own = {index.name: indices.get(index.name, index.name) for index in statement.indices}

    def renamed(node: Expr) -> Expr:
        match node:
            case Var(name) if name in own:
                return Var(own[name])
            case Var(name) | Read(name, ()) if name in values:
                return values[name]
            case Read(name, subscripts, type) if name in tensors:
                return Read(tensors[name], subscripts, type)
            case Padded(name, subscripts, element, default, type) if name in tensors:
                return Padded(tensors[name], subscripts, element, default, type)
        return node

    mapped = rewrite_statement(statement, renamed)
    return replace(
        mapped,
        target=tensors.get(statement.target, statement.target),
        indices=tuple(Index(own[i.name], i.start, i.stop) for i in mapped.indices),
    )


def rename_body(
    body: Body, values: Mapping[str, Expr], tensors: Mapping[str, str], index_name: Callable[[str], str] = str
) -> Body:
    """`rename_statement` on each statement. `index_name` renames indices and the variables of loops."""
    items: list[Statement | Loop] = []
    for item in body:
        if isinstance(item, Statement):
            items.append(rename_statement(item, values, tensors, {i.name: index_name(i.name) for i in item.indices}))
            continue
        old = item.index
        index = Index(index_name(old.name), substitute(old.start, values), substitute(old.stop, values))
        inner = rename_body(item.body, {**values, old.name: Var(index.name)}, tensors, index_name)
        items.append(replace(item, index=index, body=inner, locals=tuple(tensors.get(x, x) for x in item.locals)))
    return tuple(items)


def expressions_in(definition: Def) -> list[Expr]:
    """Those of its shapes, loops and statements."""
    shapes = [*(p.shape for p in definition.parameters), *(tensor.shape for tensor in definition.tensors.values())]
    dims = [size for shape in shapes for size in shape]
    turns = [loop.index for loop in loops_in(definition.body)]
    heads = [part for turn in turns for part in (Var(turn.name), turn.start, turn.stop)]
    return [*dims, *heads, *(root for statement in definition.statements for root in statement.expressions)]


def names_in(definition: Def) -> set[str]:
    """Those of its tensors, scalars, sizes and indices."""
    return {*(p.name for p in definition.parameters), *definition.tensors, *variables(*expressions_in(definition))}


def rename_def(definition: Def, names: Mapping[str, str]) -> Def:
    if not names:
        return definition
    values = {old: Var(names[old]) for old in variables(*expressions_in(definition)) if old in names}

    def renamed(name: str) -> str:
        return names.get(name, name)

    def resized(shape: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(substitute(size, values) for size in shape)

    written = [replace(t, name=renamed(t.name), shape=resized(t.shape)) for t in definition.tensors.values()]
    return replace(
        definition,
        parameters=tuple(replace(p, name=renamed(p.name), shape=resized(p.shape)) for p in definition.parameters),
        outputs=tuple(map(renamed, definition.outputs)),
        tensors={tensor.name: tensor for tensor in written},
        body=rename_body(definition.body, values, names, renamed),
        requirements=tuple(replace(r, condition=substitute(r.condition, values)) for r in definition.requirements),
    )


def with_names_of(model: Def, definition: Def) -> Def:
    """`definition`, whose inputs, outputs and sizes take the names of those at their places in `model`."""
    pairs = list(zip(definition.outputs, model.outputs, strict=True))
    for own, other in zip(definition.parameters, model.parameters, strict=True):
        dims = zip(own.shape, other.shape, strict=True)
        pairs += [(own.name, other.name), *((a.name, b.name) for a, b in dims if type(a) is Var and type(b) is Var)]
    names = {old: new for old, new in dict(reversed(pairs)).items() if old != new}  # a size's first place counts
    own_names = names_in(definition)
    taken = {*own_names, *names.values()}
    displaced = own_names.intersection(names.values()).difference(names)
    return rename_def(definition, names | {name: unused_name(name, taken) for name in displaced})


def rewrite_statement(statement: Statement, rule: Callable[[Expr], Expr]) -> Statement:
    """Apply `rule` bottom-up, as `rewrite` does. A new node keeps the source position of the old one."""
    done: dict[Expr, Expr] = {}
    for node in walk(*statement.expressions):
        done[node] = rule(node.with_operands([done[operand] for operand in node.operands]))
    spans = {done[node]: span for node, span in statement.spans.items() if node in done}
    return replace(statement.map(done.__getitem__), spans=spans)


def unused_name(name: str, *taken: Collection[str]) -> str:
    """`name`, or `name_` and so on."""
    while any(name in names for names in taken):
        name += "_"
    return name
