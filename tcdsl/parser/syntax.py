"""The syntax tree: what was written, with no meaning given to any name yet.

Y(i) = a + b - 1   ->   Assignment(Name("Y"), (Name("i"),), "=", Chain((a, b, 1), ("+", "-")), ())
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from tcdsl.ir.types import Type
from tcdsl.support.errors import Source, Span


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """Stands at the characters `start:end` of its file."""

    start: int = field(kw_only=True)
    end: int = field(kw_only=True)

    @property
    def children(self) -> Iterator[Node]:
        names: tuple[str, ...] = self.__match_args__
        for name in names:
            value = getattr(self, name)
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, Node):
                    yield item


@dataclass(frozen=True, eq=False, slots=True)
class Literal(Node):
    """A number, `inf`, `nan`, `true` or `false`."""

    text: str


@dataclass(frozen=True, eq=False, slots=True)
class Name(Node):
    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Dim(Node):
    """`tensor.axis`"""

    tensor: Name
    axis: str


@dataclass(frozen=True, eq=False, slots=True)
class Apply(Node):
    """A read, a builtin or a call of a def."""

    callee: Name
    arguments: tuple[Node, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Cast(Node):
    type: Type
    arguments: tuple[Node, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Group(Node):
    """`(inner)`"""

    inner: Node


@dataclass(frozen=True, eq=False, slots=True)
class Prefix(Node):
    op: str
    operand: Node


@dataclass(frozen=True, eq=False, slots=True)
class Padded(Node):
    """`read ?? default`"""

    read: Node
    default: Node


@dataclass(frozen=True, eq=False, slots=True)
class Chain(Node):
    """Operators of one precedence, which apply from left to right."""

    operands: tuple[Node, ...]
    ops: tuple[str, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Compare(Node):
    """`a < b`, or `a <= b < c` and longer."""

    operands: tuple[Node, ...]
    ops: tuple[str, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Select(Node):
    condition: Node
    then: Node
    otherwise: Node


@dataclass(frozen=True, eq=False, slots=True)
class Range(Node):
    index: Name
    low: Node
    high: Node


@dataclass(frozen=True, eq=False, slots=True)
class Let(Node):
    name: Name
    value: Node


@dataclass(frozen=True, eq=False, slots=True)
class Exists(Node):
    value: Node


@dataclass(frozen=True, eq=False, slots=True)
class Guard(Node):
    """`if condition`"""

    condition: Node


@dataclass(frozen=True, eq=False, slots=True)
class Assignment(Node):
    target: Name
    subscripts: tuple[Node, ...] | None  # None without brackets
    op: str  # as written: "=", "+=", "max=!"
    value: Node
    clauses: tuple[Range | Let | Exists | Guard, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Call(Node):
    """`A, B = f(X)`"""

    targets: tuple[Name, ...]
    apply: Apply


@dataclass(frozen=True, eq=False, slots=True)
class Declaration(Node):
    """An input, or an output or temporary with a type and shape. Only an input has a default."""

    name: Name
    type: Type
    dims: tuple[Node, ...]
    default: Node | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Loop(Node):
    """`for variable in low:high { body }`. It stands at the text before the `{`."""

    variable: Name
    low: Node
    high: Node
    is_reversed: bool
    body: Body


Body: TypeAlias = tuple[Assignment | Call | Declaration | Loop, ...]


@dataclass(frozen=True, eq=False)
class Def:
    name: Name
    parameters: tuple[Declaration, ...]
    outputs: tuple[Declaration | Name, ...]
    body: Body
    span: Span

    @functools.cached_property
    def applied(self) -> set[str]:
        """The names that stand before arguments, and are no tensor anywhere in the def: builtins and other defs."""
        signature = (*self.parameters, *self.outputs)
        declared = [item.name for item in (*signature, *items_in(self.body)) if isinstance(item, Declaration)]
        tensors = {name.name for name in (*declared, *self.outputs) if isinstance(name, Name)} | written_in(self.body)
        return {node.callee.name for node in descendants(*signature, *self.body) if isinstance(node, Apply)} - tensors


@dataclass(frozen=True, eq=False)
class File:
    source: Source
    defs: Mapping[str, Def]

    def span(self, node: Node) -> Span:
        return Span(self.source, node.start, node.end)


def descendants(*roots: Node) -> Iterator[Node]:
    """The roots and every node below them, in the order of the text."""
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Name):
            pending += reversed(list(node.children))


def items_in(body: Body) -> Iterator[Assignment | Call | Declaration | Loop]:
    """In the order of the text: each loop is followed by what is in it."""
    for item in body:
        yield item
        if isinstance(item, Loop):
            yield from items_in(item.body)


def own_parts(item: Node) -> tuple[Node, ...]:
    """An item, or of a loop only the bounds."""
    return (item.low, item.high) if isinstance(item, Loop) else (item,)


def targets(item: Node) -> tuple[Name, ...]:
    """What a statement writes."""
    return item.targets if isinstance(item, Call) else (item.target,) if isinstance(item, Assignment) else ()


def written_in(body: Body) -> set[str]:
    return {target.name for item in items_in(body) for target in targets(item)}


def ungrouped(node: Node) -> Node:
    while isinstance(node, Group):
        node = node.inner
    return node
