"""Calls to the C math library, one for each lane.

libm(builder, "tan", x)      # tanf for float32, tan for float64
"""

from __future__ import annotations

from tcdsl.codegen.llvm.builder import LlvmBuilder, Term
from tcdsl.ir.types import Type


def libm(b: LlvmBuilder, name: str, *operands: Term) -> Term:
    type, lanes = operands[0].type, operands[0].lanes
    symbol = f"{name}f" if type is Type.FLOAT32 else name
    if lanes == 1:
        return b.call(symbol, type, 1, *operands)

    def by_lane(b: LlvmBuilder, *vectors: Term) -> Term:
        results = [b.call(symbol, type, 1, *(b.extract(x, lane) for x in vectors)) for lane in range(lanes)]
        return b.vector(results, lanes)

    return b.outlined(f"libm.{name}", by_lane, *operands)
