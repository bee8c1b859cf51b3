"""The guard to suggest when a subscript such as `h - k` leaves its tensor, as in a hand-written convolution gradient.

d_I(h) +=! d_O(h - k) * W(k)   ->   if 0 <= h - k < d_O.0
"""

from __future__ import annotations

from collections.abc import Collection

from tcdsl.arith.polynomials import polynomial
from tcdsl.check.protection import slope
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Padded, Read, reads, variables

DERIVE_IT = "If this is a gradient, `tcdsl grad` derives it from the forward def, guards included"


def backward_axes(read: Read | Padded, left: Collection[str], indices: Collection[str]) -> list[int]:
    """The axes whose subscripts hold a left index, and fall as a reduced index rises."""
    axes = []
    for axis, subscript in enumerate(read.subscripts):
        moving = [name for name in variables(subscript) if name in indices]
        reduced = [name for name in moving if name not in left]
        if 0 < len(reduced) < len(moving) and not reads(subscript):
            value = polynomial(subscript)
            axes += [axis] * any(slope(value, frozenset([name])) < 0 for name in reduced)
    return axes


def guard_clause(read: Read | Padded, axes: Collection[int]) -> str:
    return "if " + " && ".join(f"0 <= {brief(read.subscripts[axis])} < {read.tensor}.{axis}" for axis in axes)
