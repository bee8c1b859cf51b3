"""How a sum's indices cover its operands: how many elements each has, and which index runs along its memory.

For C(i, j) +=! A(i, k) * B(k, j) in row-major arrays, A runs along the sum, and B along the target.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from tcdsl.arith.affine import form_of, indices_of, scaled, slopes, total
from tcdsl.arith.extents import typical, typical_count
from tcdsl.ir.concrete.program import Array, row_major
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.nodes import Expr, Statement, Var, reads
from tcdsl.lower.common.exactness import box_around

_MIN_USES = 8  # of each element of a further array; with fewer, taking the parts apart in registers is faster
_SPARE_ELEMENTS = 1 << 22  # that a further array may have if all others are smaller, as a DFT's matrix does


class Geometry:
    """`arrays` have their complex types and ranks."""

    def __init__(self, statement: Statement, arrays: Mapping[str, Array]) -> None:
        self._statement, self._arrays = statement, arrays
        self.box = box_around(statement.indices)
        self.left = frozenset().union(*map(indices_of, statement.subscripts))
        self.target_order = self._completed(self._by_stride(statement.target, statement.subscripts), self.left)

    def count(self, indices: Collection[str]) -> int:
        return math.prod(typical_count(self.box[index][1] - self.box[index][0] + 1) for index in indices)

    def is_reused(self, indices: Collection[str]) -> bool:
        return self.count(indices) * _MIN_USES <= self.count(self.box)

    def is_worth_storing(self, indices: Collection[str]) -> bool:
        largest = max(array.typical_size for array in self._arrays.values())
        return self.is_reused(indices) and self.count(indices) <= max(largest, _SPARE_ELEMENTS)

    def order(self, *values: Expr) -> list[str]:
        """Their indices from the outermost in memory to the innermost. The first read to have an index decides."""
        order: list[str] = []
        for read in reads(*values):
            order[:0] = [index for index in self._by_stride(read.tensor, read.subscripts) if index not in order]
        return self._completed(order, frozenset().union(*map(indices_of, values)))

    def runs_along_the_target(self, value: Expr) -> bool:
        return not indices_of(value).isdisjoint(self.target_order[-1:])

    def runs_along_the_sum(self, value: Expr) -> bool:
        return self.left.isdisjoint(self.order(value)[-1:])

    def has_box_of_totals(self) -> bool:
        """Whether each point of the left indices has an element of its own, whatever the reduced ones are."""
        subscripts, (indices, _) = self._statement.subscripts, assigned_part(self._statement)
        is_bare = all(isinstance(subscript, Var) or not indices_of(subscript) for subscript in subscripts)
        return is_bare and all(indices_of(end) <= self.left for index in indices for end in (index.start, index.stop))

    def _by_stride(self, name: str, subscripts: Collection[Expr]) -> list[str]:
        array = self._arrays[name]
        pairs = zip(subscripts, array.strides or row_major(array.shape), strict=True)
        steps = slopes(total(scaled(form_of(subscript), stride) for subscript, stride in pairs))
        return sorted((index for index in steps if self.count([index]) > 1), key=lambda i: -abs(typical(steps[i])))

    @staticmethod
    def _completed(order: list[str], indices: frozenset[str]) -> list[str]:
        return [*sorted(indices.difference(order)), *order]
