"""Scratch memory: buffers take the lowest free place, and give it back after their last use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from tcdsl.arith.integers import round_up
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.loops.nodes import Buffer, Space
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.types import Type

_ALIGNMENT = 64

Step = TypeVar("Step")


class Memory:
    def __init__(self, arguments: tuple[Buffer, ...], names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self.buffers = {buffer.name: buffer for buffer in arguments}
        self.peak = dict.fromkeys(Space, 0)
        self._live: dict[str, tuple[Space, int, int]] = {}

    def new_name(self, like: str) -> str:
        name = fresh_name(like, self._names)
        self._names[name] = None
        return name

    def allocate(self, name: str, type: Type, size: int, space: Space) -> Buffer:
        length = round_up(size * type.bytes, _ALIGNMENT)
        position = 0
        for start, end in sorted((start, end) for where, start, end in self._live.values() if where is space):
            if position + length <= start:
                break
            position = end
        self._live[name] = (space, position, position + length)
        self.peak[space] = max(self.peak[space], position + length)
        self.buffers[name] = Buffer(name, type, space, position, size)
        return self.buffers[name]

    def holding(self, steps: Sequence[Step], used: Sequence[Sequence[Array]], space: Space) -> Iterator[Step]:
        """Each step in turn, with memory for the arrays that it uses."""
        last_use = {array.name: number for number, arrays in enumerate(used) for array in arrays}
        for number, step in enumerate(steps):
            for array in used[number]:
                if array.name not in self._live:
                    self.allocate(array.name, array.type, array.size, space)
            yield step
            self.release(*{array.name for array in used[number] if last_use[array.name] == number})

    def release(self, *names: str) -> None:
        for name in names:
            del self._live[name]
