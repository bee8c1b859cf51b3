"""The nests of a block of pairs in one set of indices, and the operands that its products need in shared memory.

    S(j, i) = sum over e of Q(i, e) * K(j, e)      ->      sources Q(row, own) and K(column, own), with depth own
    O(f, i) += sum over j of P(j, i) * V(j, f)     ->      sources P(row, column) and V(column, own), with depth column

Besides the row and the column, a nest has one index of its *own* at most.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, replace

from tcdsl.arith.affine import expr_of, indices_of, variable
from tcdsl.arith.extents import Extent, Size, Turn, most, turns_in
from tcdsl.arith.fold import number
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Binary, Expr, Reduction, Var, rewrite, walk
from tcdsl.ir.types import Type
from tcdsl.schedule.gpu.builder import VECTOR_BYTES
from tcdsl.schedule.gpu.contraction_form import elements_of, tests_of
from tcdsl.schedule.gpu.contraction_plan import has_zero_fill

ROW, COLUMN, OWN = "@row", "@column", "@own"
TF32 = Type.UINT32  # in a float source: the words that the operation `tf32` gives
SPAN = 32  # a block computes a multiple of this many columns, and of values of an own index


def padded(extent: Extent) -> int:
    return ceil_div(max(most(extent), 1), SPAN) * SPAN


def in_block(nest: FlatNest, rows: int, held: Collection[str]) -> FlatNest:
    """With ROW, COLUMN and OWN for its indices, and no access to memory from the points that pad the block."""
    assert nest.block is not None
    sides = {nest.block.row: ROW, nest.block.column: COLUMN}
    names = {index: sides.get(index, OWN) for index, n in nest.extents.items() if index in sides or n != 1}
    extents = {name: nest.extents[index] for index, name in names.items()}
    values = {index: Var(names[index]) if index in names else number(0) for index in nest.extents}
    nest = replace(nest, reduced=tuple(names[index] for index in nest.reduced if index in names))
    nest = nest.reindex(extents, values)
    ends = {
        index: expr_of(-variable(index) + extent - 1)
        for index, extent in extents.items()
        if extent != (rows if index == ROW else padded(extent))
    }

    def bounded(node: Expr) -> Expr:
        if not isinstance(node, Element) or node.array in held:
            return node
        bounds = (*node.bounds, *(end for index, end in ends.items() if index in indices_of(node)))
        return Element(node.array, node.offset, tuple(dict.fromkeys(bounds)), node.fill, node.type)

    return nest.map(lambda expr: rewrite(expr, bounded))


@dataclass(frozen=True)
class Source:
    """A matrix in shared memory. It has a *line* for each row or each column, which runs along the index `run`."""

    expr: Expr
    line: str
    run: str
    lines: Extent
    length: Extent
    type: Type  # of its cells

    @property
    def is_a_copy(self) -> bool:
        """Whether its cells hold nothing but the bits of an array's elements."""
        return isinstance(self.expr, Element) and has_zero_fill(self.expr) and self.type is self.expr.type

    @property
    def pitch(self) -> int:
        """An odd number of vectors, so that eight lines start in different banks."""
        return padded(self.length) + VECTOR_BYTES // self.type.bytes

    @property
    def is_a_table(self) -> bool:
        """Whether it is computed from registers, and read only by the warp that has its rows."""
        return self.run == COLUMN

    @property
    def name(self) -> str:
        return next((element.array for element in elements_of(self.expr)), "table").partition("'")[0]


@dataclass(frozen=True)
class Product:
    """A reduction over `depth` with a result for each row and each value of `side`."""

    nest: FlatNest
    side: str
    depth: str
    sources: Mapping[Expr, Source]  # by the part of the term that each stands for
    # That of the rows and that of the side, if a term is nothing but their product. Then padding with 0 adds nothing.
    factors: tuple[Expr, Expr] | None
    tensor_type: Type | None = None  # what tensor cores multiply, if they are used; FLOAT32 stands for TF32
    terms: tuple[tuple[Expr, Expr], ...] = ()  # on those: the factors, or several pairs of their parts


def as_product(nest: FlatNest, held: Collection[str], trips: Set[Turn]) -> Product | None:
    """`trips` count the blocks of columns. A source of the rows is copied before those, so it cannot depend on them."""
    sides = [index for index in nest.left if index != ROW]
    if not (sides and nest.reduced):
        return None
    (side,), (depth,) = sides, nest.reduced

    def source_of(node: Expr) -> Source | None:
        indices, arrays = indices_of(node), {element.array for element in elements_of(node)}
        if depth not in indices or {ROW, side} <= indices or node.type is Type.INDEX:
            return None
        line, run = (ROW, depth) if ROW in indices else (COLUMN, OWN)
        is_moving = any(isinstance(part, Size) and not trips.isdisjoint(turns_in(part)) for part in walk(node))
        if run == OWN and (not arrays.isdisjoint(held) or (line == ROW and is_moving)):
            return None
        type = node.type if node.type.bytes >= 4 else Type.FLOAT32  # which holds every narrower value
        return Source(node, line, run, nest.extents[line], nest.extents[run], type) if arrays else None

    def parts() -> Iterator[tuple[Expr, Source]]:
        roots = nest.value, *tests_of(nest, is_outer=False)
        for node in walk(*roots, into=lambda node: () if source_of(node) else node.operands):
            if source := source_of(node):
                yield node, source

    sources = dict(parts())
    return Product(nest, side, depth, sources, _factors(nest, sources))


def _factors(nest: FlatNest, sources: Mapping[Expr, Source]) -> tuple[Expr, Expr] | None:
    if nest.reduction is not Reduction.SUM or not isinstance(nest.value, Binary) or nest.value.op != "*":
        return None
    by_line = {sources[x].line: x for x in nest.value.operands if x in sources}
    return (by_line[ROW], by_line[COLUMN]) if len(by_line) == 2 and not tests_of(nest, is_outer=False) else None
