"""Scratch memory: buffers take the lowest free place, and give it back after their last use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from tcdsl.arith.extents import Extent, Size, is_at_most, maximum, pieces, widest
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.loops.nodes import Buffer, Space
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.types import Type

ALIGNMENT = 64

Step = TypeVar("Step")


class Memory:
    def __init__(self, arguments: tuple[Buffer, ...], names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self.buffers = {buffer.name: buffer for buffer in arguments}
        self.peak: dict[Space, Extent] = dict.fromkeys(Space, 0)
        self._live: list[tuple[Buffer, Extent]] = []  # each with its end; those of one space by rising position

    def new_name(self, like: str) -> str:
        name = fresh_name(like, self._names)
        self._names[name] = None
        return name

    def allocate(self, name: str, type: Type, size: Extent, space: Space, holds_pairs: bool = False) -> Buffer:
        size = widest(size)
        # One with a run-time size is never empty, as a masked load reads its first element.
        length = pieces(size * type.bytes + isinstance(size, Size), ALIGNMENT) * ALIGNMENT
        position: Extent = 0
        place = len(self._live)
        for number, (other, end) in enumerate(self._live):
            if other.space is space:
                if is_at_most(position + length, other.position):
                    place = number
                    break
                position = end
        buffer = self.buffers[name] = Buffer(name, type, space, position, size, size, holds_pairs)
        self._live.insert(place, (buffer, position + length))
        self.peak[space] = maximum(self.peak[space], position + length)
        return buffer

    def holding(self, steps: Sequence[Step], used: Sequence[Sequence[Array]], space: Space) -> Iterator[Step]:
        """Each step in turn, with memory for the arrays that it uses."""
        last_use = {array.name: number for number, arrays in enumerate(used) for array in arrays}
        for number, step in enumerate(steps):
            for array in (each for own in used[number] for each in (*_outliving(own, used, number, last_use), own)):
                if all(buffer.name != array.name for buffer, _ in self._live):
                    self.allocate(array.name, array.type, array.size, space, array.holds_pairs)
            yield step
            self.release(*{array.name for array in used[number] if last_use[array.name] == number})

    def release(self, *names: str) -> None:
        self._live = [(buffer, end) for buffer, end in self._live if buffer.name not in names]


def _outliving(array: Array, used: Sequence[Sequence[Array]], number: int, last_use: Mapping[str, int]) -> list[Array]:
    """The smaller arrays that would come to lie above one of run-time size, and keep others from using its place."""
    if isinstance(array.size, int) or any(array in arrays for arrays in used[:number]):
        return []
    last, size = last_use[array.name], array.typical_size * array.type.bytes
    later = (other for arrays in used[number : last + 1] for other in arrays if last_use[other.name] > last)
    return [other for other in later if 2 * other.typical_size * other.type.bytes <= size]
