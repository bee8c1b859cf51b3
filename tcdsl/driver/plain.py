"""A Def or extents as lists, numbers and strings that JSON can hold, and back. Reading builds only the IR's classes.

from_plain(to_plain(definition), source) == definition
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from tcdsl.ir.tensor import nodes
from tcdsl.ir.tensor.nodes import Def, Expr
from tcdsl.ir.types import Type
from tcdsl.support.errors import Source, Span

_CLASSES = (
    *(nodes.Const, nodes.Var, nodes.Read, nodes.Padded, nodes.Cast, nodes.Unary, nodes.Binary, nodes.Select),
    *(nodes.Call, nodes.Index, nodes.Statement, nodes.Loop, nodes.Tensor, nodes.Parameter),
    *(nodes.Requirement, Def, nodes.Reduction, Type),
)


def to_plain(root: object, with_spans: bool = True) -> list[Any]:
    """A row for each expression, operands first, so that none is nested or repeated; then one for the root."""
    rows: list[Any] = []
    numbers: dict[Expr, int] = {}

    def row(node: Any) -> list[Any]:
        names = [name for name in node.__match_args__ if with_spans or name not in ("span", "spans")]
        return [type(node).__name__, *[plain(getattr(node, name)) for name in names]]

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if isinstance(value, Expr):
            for node in () if value in numbers else nodes.walk(value):
                if node not in numbers:
                    rows.append(row(node))
                    numbers[node] = len(rows) - 1
            return ["row", numbers[value]]
        if isinstance(value, Enum):
            return [type(value).__name__, value.value]
        if isinstance(value, tuple):
            return ["tuple", *map(plain, value)]
        if isinstance(value, Span):
            return ["span", value.start, value.end]
        if isinstance(value, Mapping):
            return ["dict", *map(plain, value.items())]
        return row(value)

    rows.append(plain(root))
    return rows


def from_plain(rows: list[Any], source: Source | None = None) -> Any:
    """`source` is the text that the spans of a Def lie in."""
    built: list[Any] = []
    makers: dict[str, Callable[..., Any]] = {
        **{kind.__name__: kind for kind in _CLASSES},
        "row": built.__getitem__,
        "complex": complex,
        "tuple": lambda *items: items,
        "span": lambda start, end: source and Span(source, start, end),
        "dict": lambda *pairs: dict(pairs),
    }

    if any(row[0] == "Symbol" for row in rows):  # else importing these would only slow the start
        from tcdsl.arith.extents import Size, Symbol
        from tcdsl.arith.polynomials import Polynomial

        makers |= {kind.__name__: kind for kind in (Size, Symbol, Polynomial)}

    def build(row: list[Any]) -> Any:
        return makers[row[0]](*[build(item) if type(item) is list else item for item in row[1:]])

    for row in rows:
        built.append(build(row))
    return built[-1]
