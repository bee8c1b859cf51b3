"""The instructions that add several products to each 32-bit lane of a total.

A lane of an operand is a *word*: two or four narrow *parts*, the first in the lowest bits.

    vpdpbusd(a, b, total)      ->      total + a[0] * b[0] + ... + a[3] * b[3], for uint8 parts in a and int8 parts in b

Those on integers wrap around and never saturate, so they give what int32 arithmetic does.
"""

from typing import NamedTuple

from tcdsl.ir.types import Type

WORD = Type.INT32


class DotInstruction(NamedTuple):
    name: str  # its mnemonic, and its operation in the loop IR
    left: Type  # of the first operand's parts
    right: Type
    operations: int = 1  # 2 if it leaves the addition to the total to another instruction

    @property
    def parts(self) -> int:
        return WORD.bits // self.left.bits

    @property
    def total(self) -> Type:
        return self.left.arithmetic

    @property
    def is_exact(self) -> bool:
        """Those on floats flush subnormal numbers to zero, and Arm's does not round to the nearest."""
        return self.left.is_integer


# x86's pmaddubsw is not here, as it saturates.
DOT_INSTRUCTIONS = {
    instruction.name: instruction
    for instruction in (
        DotInstruction("pmaddwd", Type.INT16, Type.INT16, operations=2),
        DotInstruction("vpmaddwd", Type.INT16, Type.INT16, operations=2),
        DotInstruction("vpdpwssd", Type.INT16, Type.INT16),
        DotInstruction("vpdpbusd", Type.UINT8, Type.INT8),
        DotInstruction("vpdpbssd", Type.INT8, Type.INT8),
        DotInstruction("vpdpbuud", Type.UINT8, Type.UINT8),
        DotInstruction("vdpbf16ps", Type.BFLOAT16, Type.BFLOAT16),
        DotInstruction("sdot", Type.INT8, Type.INT8),
        DotInstruction("udot", Type.UINT8, Type.UINT8),
        DotInstruction("usdot", Type.UINT8, Type.INT8),
        DotInstruction("bfdot", Type.BFLOAT16, Type.BFLOAT16),
    )
}
