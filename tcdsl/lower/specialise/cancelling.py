"""Cancel a run-time size from a window's bounds, before its square can make them count as large.

i*N / N      ->      i                  ((i + 1)*N + N - 1) / N      ->      i + 1
"""

from __future__ import annotations

from tcdsl.arith.affine import expr_of, form_of, scaled, slopes, variable
from tcdsl.arith.extents import Size, is_nonnegative
from tcdsl.ir.tensor.nodes import Binary, Expr, Statement, rewrite
from tcdsl.ir.types import Type


def with_sizes_cancelled(statement: Statement) -> Statement:
    return statement.map(lambda root: rewrite(root, _cancelled))


def _cancelled(node: Expr) -> Expr:
    """The size may be taken as positive, since no result rests on a division by 0."""
    match node:
        case Binary("/", left, Size() as size, Type.INDEX) if is_nonnegative(size):
            numerator = form_of(left)
            for quotient in (variable(index) + step for index in slopes(numerator) for step in (0, 1)):
                rest = numerator - scaled(quotient, size)
                if not rest.terms and rest.constant in (0, size - 1):
                    return expr_of(quotient)
    return node
