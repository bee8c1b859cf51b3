"""How many planes a scatter may reach at a time, if they all compete for the same sets of the cache.

Y(c, Row(p), Col(p)) += X(c, p), with planes of 32 x 32 floats      ->      c goes in blocks of 4, each through all of p
"""

from __future__ import annotations

from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.schedule.common.operands import PAGE_BYTES, operand

_MAX_PLANES = 4  # half the ways of a first-level cache, as an interpolation reaches two rows of each


def plane_limits(nest: TypicalNest) -> dict[str, int]:
    """For the free indices that step by whole pages, unless another runs along memory."""
    target = operand(nest.target, nest.extents)
    strides = {index: abs(target.strides.get(index, 0)) for index in nest.free if index not in target.hidden}
    if not nest.ordered or not target.hidden or 1 in strides.values():
        return {}
    aliased = [index for index, stride in strides.items() if stride and stride * target.bytes % PAGE_BYTES == 0]
    return {index: _MAX_PLANES for index in aliased if nest.extents[index] > _MAX_PLANES and index not in nest.most}
