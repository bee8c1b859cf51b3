"""Finds the outer loops of a very deep nest, whose variables LLVM is not to follow.

24 loops inside one another   ->   the outer 20

LLVM's strength reduction takes time that is exponential in the loops which an address steps through: most of a minute
for a transpose of 24 axes. It stops at a variable that goes through `freeze`, and outer loops gain nothing from it.
"""

from __future__ import annotations

from tcdsl.ir.loops.nodes import For, Instruction
from tcdsl.ir.loops.traverse import blocks_of

_MOST_FOLLOWED = 14  # loops; a 3-D convolution has no more
_INNER = 4


def hidden_levels(loop: For) -> int:
    """For an outermost loop."""
    height = _height(loop)
    return height - _INNER if height > _MOST_FOLLOWED else 0


def _height(instruction: Instruction) -> int:
    inner = (_height(each) for block in blocks_of(instruction) for each in block if blocks_of(each))
    return isinstance(instruction, For) + max(inner, default=0)
