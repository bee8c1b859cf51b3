"""A product of a block of pairs on tensor cores: each warp multiplies its 16 rows by 16 columns at a time.

S = Q K'      both factors come from shared memory, by `ldmatrix`
O = P V       P is in the registers that held S: a thread's totals are just what it has to give of the next factor
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tcdsl.arith.extents import most
from tcdsl.ir.loops.builder import zero
from tcdsl.ir.loops.nodes import MultiplyMatrices, Value
from tcdsl.ir.tensor.nodes import Expr
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Point
from tcdsl.schedule.gpu.builder import VECTOR_BYTES
from tcdsl.schedule.gpu.pairs.forms import COLUMN, ROW, Product
from tcdsl.schedule.gpu.pairs.stages import Stages

_SIDE = 16  # of a warp's matrix of totals
_PART = 8  # rows of one of the four matrices that make up a factor


def tensor_totals(stages: Stages, product: Product, points: Sequence[Point]) -> list[Value]:
    code, type, factors = stages.code, product.tensor_type, _Factors(stages, product)
    assert type is not None
    corners = dict.fromkeys(point.steps[product.side] // _SIDE * _SIDE for point in points)
    totals = {corner: code.declare("acc", zero(Type.FLOAT32, 8)) for corner in corners}
    for start in range(0, most(product.nest.extents[product.depth]), 2 * factors.vector):
        of_rows, of_side = functools.cache(factors.of_rows), functools.cache(factors.of_side)
        for left, right in product.terms:
            for corner, total in totals.items():
                code.emit(MultiplyMatrices(total, of_rows(left, start), of_side(right, corner, start), type))
    done = {corner: code.pin(total, "total") for corner, total in totals.items()}

    def total_at(row: int, place: int) -> Value:
        return code.lane(done[place // _SIDE * _SIDE], place % _SIDE // _PART * 4 + row // _PART * 2 + place % 2)

    return [total_at(point.steps[ROW], point.steps[product.side]) for point in points]


class _Factors:
    """The words that a thread gives of each factor, for the depth from `start`. See MultiplyMatrices for their order.

    In TF32 a thread has columns 2w and 2w + 1 of a table, which stand in for the depths w and w + 4 of both factors.
    """

    def __init__(self, stages: Stages, product: Product) -> None:
        assert product.tensor_type is not None
        self.stages, self.code, self.registers, self.product = stages, stages.code, stages.registers, product
        self.type, self.vector = product.tensor_type, VECTOR_BYTES // product.tensor_type.bytes
        warps = self.registers.layout.threads // (4 * _PART)
        _, self._high, self._low, self._line = self.code.digits(self.registers.thread, [warps, 2, 2, _PART])
        self._evaluator = self.registers.evaluator(product.nest)

    def of_rows(self, factor: Expr, start: int) -> Value:
        code = self.code
        if self.product.depth != COLUMN:
            line = self.registers.first_row + self._low * _PART + self._line
            address = self.stages.address(self.product.sources[factor], line, self._high * self.vector + start)
            return code.load_matrices(address, is_transposed=False)
        if self.type is Type.FLOAT32:
            words = [
                code.op("tf32", self._cell(factor, r, start + n), type=Type.UINT32) for n in (0, 1) for r in (0, _PART)
            ]
            return code.pack(words)
        pairs = [[self._cell(factor, r, start + c + n) for n in (0, 1)] for c in (0, _PART) for r in (0, _PART)]
        return code.pack([code.op(f"two_{self.type.value}", *pair, type=Type.UINT32) for pair in pairs])

    def _cell(self, factor: Expr, row: int, column: int) -> Value:
        point = Point({ROW: row, COLUMN: column})
        exists = self._evaluator.exists([COLUMN], point)
        return self.code.select(exists, self._evaluator.value(factor, point), zero(factor.type))

    def of_side(self, factor: Expr, corner: int, start: int) -> Value:
        code, registers = self.code, self.registers
        address = functools.partial(self.stages.address, self.product.sources[factor])
        if self.product.depth != COLUMN:
            line, place = self._high * _PART + self._line + corner, self._low * self.vector + start
            return code.load_matrices(address(line, place), is_transposed=False)
        if self.type is not Type.FLOAT32:
            line, place = self._low * _PART + self._line + start, self._high * _PART + corner
            return code.load_matrices(address(line, place), is_transposed=True)
        line, place = registers.mate * 2 + start, registers.team + corner
        return code.pack([code.load(address(line + n, place + c)) for c in (0, _PART) for n in (0, 1)])
