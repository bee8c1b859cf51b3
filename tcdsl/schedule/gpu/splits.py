"""A reduction split between thread blocks: each leaves its share in the workspace, for a second launch to merge.

split = split_reduction(context, nest, parts, "Y_parts", order, ("part", "part"))
split.finish(code, store_results)      in the first launch
with code.only_if(split.is_split): write_plain(context, split.merge)

A run-time number of parts may come to 1. Then the first launch stores the results itself, and there is no second.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.extents import Extent, minimum
from tcdsl.ir.loops.builder import fixed
from tcdsl.ir.loops.nodes import Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.shares import flat_share, leaving, merging, shares_size
from tcdsl.schedule.gpu.builder import GpuBuilder, GpuContext


@dataclass(frozen=True)
class Split:
    parts: Extent
    whole: FlatNest
    first: FlatNest  # stores a share
    merge: FlatNest | None

    @staticmethod
    def none(nest: FlatNest) -> Split:
        return Split(1, nest, nest, None)

    @property
    def is_split(self) -> Extent:
        """1 or 0."""
        return minimum(self.parts - 1, 1)

    def finish(self, code: GpuBuilder, store: Callable[[FlatNest], None]) -> None:
        """`store` writes the code that stores a nest's results."""
        code.branch(code.non_negative(fixed(self.parts - 2)), lambda: store(self.first), lambda: store(self.whole))


def split_reduction(
    context: GpuContext, nest: FlatNest, parts: Extent, name: str, order: Sequence[str], numbers: tuple[str, str]
) -> Split:
    """`order` lays out the left indices in a share. `numbers` are the indices that count shares in the two nests."""
    if parts == 1:
        return Split.none(nest)
    size = shares_size(nest, parts) * minimum(parts - 1, 1)
    array = context.scratch(name, nest.value.type.stored, size, Space.WORKSPACE).name
    written, read = (flat_share(nest, array, number, order) for number in numbers)
    first = replace(leaving(nest, written), extents={numbers[0]: parts, **nest.extents})
    return Split(parts, nest, first, merging(nest, read, {numbers[1]: parts}, nest.left_extents))
