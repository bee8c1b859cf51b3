"""The condition under which each node of a statement is evaluated.

    if g:  c ? X(i) : (d && X(i) > 0 ? Y(i) : 0)
    X(i)  ->  g && (c || !c && d)

A node that several places share gets one disjunction, so the work stays linear in the size of the DAG.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tcdsl.arith import fold
from tcdsl.arith.extents import Extent, as_expr
from tcdsl.arith.knowledge import Knowledge
from tcdsl.arith.logic import FALSE, TRUE, conjuncts, logical_not
from tcdsl.ir.tensor.nodes import Binary, Expr, Padded, Select, Statement, walk
from tcdsl.lower.common.conversions import Converter


@dataclass(frozen=True, eq=False)
class Path:
    """A conjunction of lowered conditions: the parent's, then `last`. Equal prefixes are shared."""

    root: Knowledge
    parent: Path | None = None
    last: Expr = TRUE
    condition: Expr = TRUE
    depth: int = 0
    _children: dict[Expr, Path] = field(default_factory=dict, repr=False)

    @cached_property
    def known(self) -> Knowledge:
        return self.root if self.parent is None else self.parent.known.assuming(self.last)

    def assuming(self, condition: Expr) -> Path:
        path = self
        for conjunct in conjuncts(condition, negate=logical_not):
            if conjunct not in path._children:
                whole = fold.both(path.condition, conjunct)
                path._children[conjunct] = Path(self.root, path, conjunct, whole, path.depth + 1)
            path = path._children[conjunct]
        return path

    def union(self, other: Path) -> Path:
        if FALSE in (self.condition, other.condition):
            return other if self.condition is FALSE else self
        common, theirs = self, other
        while common is not theirs:
            if common.depth < theirs.depth:
                common, theirs = theirs, common
            assert common.parent is not None
            common = common.parent
        are_opposite = self.parent is other.parent and self.last is logical_not(other.last)
        if are_opposite or common in (self, other):
            return common
        return common.assuming(fold.either(self.condition, other.condition))


def find_paths(
    statement: Statement, converter: Converter, known: Knowledge, is_wanted: Callable[[Expr], bool]
) -> tuple[dict[Expr, Path], Path]:
    """The paths of the wanted nodes, and the path of the store."""
    nodes = list(walk(*statement.guards, *statement.subscripts, statement.value))
    leads_to_wanted: set[Expr] = set()
    for node in nodes:
        if is_wanted(node) or not leads_to_wanted.isdisjoint(node.operands):
            leads_to_wanted.add(node)
    paths: dict[Expr, Path] = {}

    def reach(node: Expr, path: Path, condition: Expr = TRUE) -> None:
        if node in leads_to_wanted:
            path = path.assuming(condition)
            paths[node] = paths[node].union(path) if node in paths else path

    store = Path(known)
    for guard in statement.guards:
        reach(guard, store)
        store = store.assuming(converter.expression(guard))
    for root in (*statement.subscripts, statement.value):
        reach(root, store)
    for node in reversed(nodes):
        if node in leads_to_wanted:
            for operand, condition in zip(node.operands, _conditions(node, converter), strict=True):
                reach(operand, paths[node], condition)
    return paths, store


def _conditions(node: Expr, converter: Converter) -> Sequence[Expr]:
    """For each operand, when `node` evaluates it."""
    match node:
        case Select(condition):
            taken = converter.expression(condition)
            return TRUE, taken, logical_not(taken)
        case Binary("&&", left):
            return TRUE, converter.expression(left)
        case Binary("||", left):
            return TRUE, logical_not(converter.expression(left))
        case Padded(tensor, subscripts):
            padding: Expr = FALSE
            for subscript, size in zip(subscripts, converter.shapes[tensor], strict=True):
                padding = fold.either(padding, outside(converter.subscript(subscript), size))
            return [*(TRUE for _ in subscripts), padding]
    return [TRUE] * len(node.operands)


def outside(subscript: Expr, size: Extent) -> Expr:
    if size == 0:
        return TRUE
    return fold.either(fold.binary("<", subscript, fold.number(0)), fold.binary(">=", subscript, as_expr(size)))
