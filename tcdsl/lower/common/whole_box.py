"""The indices of a statement that visits every element of an array.

whole_box((8, 3))   ->   (i0 in 0:8, i1 in 0:3), (i0, i1)
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith import fold
from tcdsl.arith.extents import Extent, as_expr
from tcdsl.ir.tensor.nodes import Expr, Index, Var


def whole_box(shape: Sequence[Extent]) -> tuple[tuple[Index, ...], tuple[Expr, ...]]:
    """The indices, and the subscripts of the element at hand."""
    indices = tuple(Index(f"i{axis}", fold.number(0), as_expr(size)) for axis, size in enumerate(shape))
    return indices, tuple(Var(index.name) for index in indices)
