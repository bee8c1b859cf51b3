"""While a matrix product with a fixed tile runs in a worker's loop, prefetch what the loop's other nests will need.

    for t { U = transform(block t of W);  M += V * U }      ->      each tile of M asks for some lines of block t + 1

Such a block is many short runs of memory, which the processor's own prefetchers do not follow. With a filter of 9 MiB
and a single small image, this saves up to a quarter of the time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tcdsl.arith.affine import form_of, interval, is_linear
from tcdsl.arith.extents import Extent, size_of, typical, with_turn
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.loops.builder import Builder, Offset, fixed, integer, offset_of
from tcdsl.ir.loops.nodes import Buffer, Prefetch, Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.common.operands import LINE_BYTES, operand, operands
from tcdsl.schedule.common.steps import FlatLoop
from tcdsl.schedule.cpu.plan import Tile

_MAX_TILE_LINES = 32  # more at once would wait for one another


@dataclass(frozen=True)
class _Block:
    buffer: Buffer
    start: Extent
    run: int  # elements in a row
    axes: tuple[tuple[int, int], ...]  # the count and the stride of each along which there are several runs
    is_written: bool

    @property
    def runs(self) -> int:
        return math.prod(count for count, _ in self.axes)

    @property
    def lines(self) -> list[int]:
        """An element in each line of a run, wherever that starts."""
        return [*range(0, self.run - 1, LINE_BYTES // self.buffer.type.bytes), self.run - 1]


def block_prefetcher(
    code: Builder, buffers: Mapping[str, Buffer], loop: FlatLoop, product: FlatNest, tile: Tile, far_bytes: int
) -> Callable[[], None] | None:
    """Writes the prefetches of one tile of the product. Call this before its loops."""
    blocks = [*_blocks(buffers, loop, product, far_bytes)]
    tiles = math.prod(ceil_div(product.typical_extents[i], tile.size(i)) for i in product.free if i in product.left)
    if not 0 < sum(ceil_div(block.runs, tiles) * len(block.lines) for block in blocks) <= _MAX_TILE_LINES:
        return None
    counter = code.declare("ahead", integer(0))

    def write() -> None:
        done = offset_of(code.pin(counter))
        code.assign(counter, code.scalar(done + 1))
        for block in blocks:
            each = ceil_div(block.runs, tiles)
            for number in (done * each + step for step in range(each)):
                is_left = code.non_negative(-number + block.runs - 1)
                code.branch(is_left, functools.partial(_prefetch_run, code, block, number))

    return write


def _prefetch_run(code: Builder, block: _Block, number: Offset) -> None:
    number = code.within(code.pin(code.scalar(number)), 0, block.runs - 1)
    digits = code.digits(number, [count for count, _ in block.axes])
    first = sum((digit * stride for digit, (_, stride) in zip(digits, block.axes, strict=True)), fixed(block.start))
    for step in block.lines:
        code.emit(Prefetch(code.address(block.buffer, first + step), block.is_written))


def _blocks(buffers: Mapping[str, Buffer], loop: FlatLoop, product: FlatNest, far_bytes: int) -> Iterator[_Block]:
    """Of large arguments: those that the nests before the product use in the next turn, and the others in this one."""
    turn = size_of(loop.turn) + 1
    for nest in (step for step in loop.body if isinstance(step, FlatNest)):
        if nest.written == product.written:
            turn = size_of(loop.turn)
        for source in (*operands(nest, *nest.inputs), operand(nest.target, nest.typical_extents)):
            buffer, offset = buffers[source.element.array], form_of(source.element.offset)
            is_far = buffer.space is Space.ARGUMENT and typical(buffer.size) * buffer.type.bytes > far_bytes
            if not is_far or not is_linear(offset):
                continue
            run, axes = 1, list[tuple[int, int]]()
            for stride, count in sorted((abs(step), nest.typical_extents[i]) for i, step in source.strides.items()):
                if not axes and (stride - run) * buffer.type.bytes < LINE_BYTES:
                    run += stride * (count - 1)
                else:
                    axes.insert(0, (count, stride))
            start = with_turn(interval(offset, nest.ranges)[0], loop.turn, turn)
            yield _Block(buffer, start, run, tuple(axes), source.element is nest.target)
