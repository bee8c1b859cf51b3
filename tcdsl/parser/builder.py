"""The grammar's actions: each method turns the children of one rule of tc.lark into a syntax node.

lark calls them as it reduces, so no parse tree is built and nothing recurses.
"""

from __future__ import annotations

from functools import partialmethod
from typing import Any

from tcdsl.ir.types import Type
from tcdsl.parser import syntax

Children = list[Any]  # tokens and the results of other actions, as the rule lists them

TYPES = {type.value: type for type in Type if not type.is_weak} | {
    "byte": Type.UINT8,
    "int": Type.INT32,
    "half": Type.FLOAT16,
    "float": Type.FLOAT32,
    "double": Type.FLOAT64,
}
_BIT_LEVELS = (("|",), ("^",), ("&",), ("<<", ">>"))
COMPLEX_TYPES = {name: type for name, type in TYPES.items() if type.is_complex}  # these words are not reserved


def _name(token: Any) -> syntax.Name:
    return syntax.Name(token.value, start=token.start_pos, end=token.end_pos)


def _prefix(token: Any, operand: syntax.Node) -> syntax.Prefix:
    return syntax.Prefix(token.value, operand, start=token.start_pos, end=operand.end)


class SyntaxBuilder:
    def start(self, children: Children) -> tuple[Any, ...]:
        return tuple(children)

    parameters = outputs = dims = body = clauses = start

    def definition(self, children: Children) -> tuple[Any, ...]:
        """A Def's fields, but for its span, which needs the source."""
        keyword, name, parameters, outputs, body, brace = children
        return _name(name), parameters, outputs, body, keyword.start_pos, brace.end_pos

    def declaration(self, children: Children) -> syntax.Declaration:
        keyword, *rest = children
        dims = rest.pop(0) if isinstance(rest[0], tuple) else ()
        name, default = _name(rest[0]), rest[1] if rest[1:] else None
        type = TYPES[keyword.value]
        return syntax.Declaration(name, type, dims, default, start=keyword.start_pos, end=name.end)

    parameter = declaration

    def assignment(self, children: Children) -> syntax.Assignment:
        name, *rest = (child for child in children if child is not None)
        subscripts = rest.pop(0) if isinstance(rest[0], tuple) else None
        op, value, clauses = rest[0], rest[1], rest[2] if rest[2:] else ()
        end = (clauses[-1] if clauses else value).end
        return syntax.Assignment(_name(name), subscripts, op, value, clauses, start=name.start_pos, end=end)

    def operator(self, children: Children) -> str:
        return str(children[0]) if children else "="

    def subscripts(self, children: Children) -> tuple[syntax.Node, ...]:
        return tuple(children[:-1])

    def call(self, children: Children) -> syntax.Call:
        *targets, apply = children
        return syntax.Call(tuple(targets), apply, start=targets[0].start, end=apply.end)

    def loop(self, children: Children) -> syntax.Loop:
        keyword, variable, (low, high, is_reversed, end), body, _ = children
        return syntax.Loop(variable, low, high, is_reversed, body, start=keyword.start_pos, end=end)

    def turns(self, children: Children) -> tuple[syntax.Node, syntax.Node, bool, int]:
        """The bounds, whether they are reversed, and where they end."""
        if len(children) == 2:
            return children[0], children[1], False, children[1].end
        _, low, high, close = children
        return low, high, True, close.end_pos

    def hint(self, children: Children) -> None:
        """`<=> name(args)` is accepted and ignored."""

    def _plain(self, kind: type[syntax.Node], children: Children) -> syntax.Node:
        """The children are the node's fields."""
        return kind(*children, start=children[0].start, end=children[-1].end)

    range = partialmethod(_plain, syntax.Range)
    let = partialmethod(_plain, syntax.Let)
    exists = partialmethod(_plain, syntax.Exists)
    guard = partialmethod(_plain, syntax.Guard)
    select = partialmethod(_plain, syntax.Select)

    def _infix(self, kind: type[syntax.Chain | syntax.Compare], children: Children) -> syntax.Node:
        """Operands and operators take turns."""
        ops = tuple(token.value for token in children[1::2])
        return kind(tuple(children[::2]), ops, start=children[0].start, end=children[-1].end)

    chain = partialmethod(_infix, syntax.Chain)
    compare = partialmethod(_infix, syntax.Compare)

    def bit_chain(self, children: Children) -> syntax.Node:
        """Splits at the loosest operator that is there."""
        for level in _BIT_LEVELS:
            if cuts := [place for place in range(1, len(children), 2) if children[place].value in level]:
                parts = [self.bit_chain(children[: cuts[0]])]
                for cut, end in zip(cuts, [*cuts[1:], len(children)], strict=True):
                    parts += [children[cut], self.bit_chain(children[cut + 1 : end])]
                return self._infix(syntax.Chain, parts)
        operand: syntax.Node = children[0]
        return operand

    def prefix(self, children: Children) -> syntax.Prefix:
        return _prefix(*children)

    def padded(self, children: Children) -> syntax.Padded:
        read, *minus, default = children
        default = _prefix(minus[0], default) if minus else default
        return syntax.Padded(read, default, start=read.start, end=default.end)

    def literal(self, children: Children) -> syntax.Literal:
        (token,) = children
        return syntax.Literal(token.value, start=token.start_pos, end=token.end_pos)

    def dim(self, children: Children) -> syntax.Dim:
        name, axis = children
        return syntax.Dim(_name(name), axis.value[1:], start=name.start_pos, end=axis.end_pos)

    def cast(self, children: Children) -> syntax.Cast:
        keyword, *arguments, close = children
        return syntax.Cast(TYPES[keyword.value], tuple(arguments), start=keyword.start_pos, end=close.end_pos)

    def group(self, children: Children) -> syntax.Group:
        opening, inner, close = children
        return syntax.Group(inner, start=opening.start_pos, end=close.end_pos)

    def apply(self, children: Children) -> syntax.Apply:
        name, *arguments, close = children
        return syntax.Apply(_name(name), tuple(arguments), start=name.start_pos, end=close.end_pos)

    def name(self, children: Children) -> syntax.Name:
        return _name(children[0])
