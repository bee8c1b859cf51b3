"""Which loops a GPU runs inside one launch, and how many channels each thread or block of threads takes.

for t { Y(c, t) = A(c) * Y(c, t - 1) + X(c, t) }          one channel each, for a thread
for t { H(t, b, d) +=! W(d, k) * H(t - 1, b, k) }         one b each, for a block, unless launching each turn is faster
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import Size
from tcdsl.arith.integers import ceil_div, divisor_near
from tcdsl.ir.concrete.program import Array, Role, typical_runs
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops.channels import Channel
from tcdsl.lower.loops.endless import is_endless
from tcdsl.lower.loops.turns import written_track
from tcdsl.lower.loops.uses import (
    Loop,
    Step,
    is_contraction,
    loops_in,
    nests_of,
    read_in,
    reads_of,
    work_of,
    written_in,
)
from tcdsl.support.thresholds import Thresholds

_WARP_RESULTS, _BLOCK_RESULTS = 32, 256  # one for each thread
_MAX_JOINED = 8  # times the work of a loop: room for a costly reader of a cheap one, which spares storing its history


def _idling(nest: Nest) -> int:
    """How many times longer a block takes over a scatter, whose points in order go to one thread."""
    busy = nest.count(index for index in nest.left if index in nest.free)
    return ceil_div(_WARP_RESULTS, max(busy, 1)) if nest.ordered else 1


def _share(nest: Nest, channels: Sequence[Channel]) -> int:
    """How many parts these channels cut a nest into."""
    return math.prod(channel.typical for channel in channels if channel.index_in(nest))


@dataclass(frozen=True)
class GpuChooser:
    """For the loops of one program."""

    program: LoopedProgram
    multiprocessors: int
    thresholds: Thresholds

    def fits_one_block(self, loop: Loop) -> bool:
        return self._beats_launches(loop, lambda nest: work_of([nest])) and self._ends(loop)

    def _beats_launches(self, loop: Loop, work: Callable[[Nest], int]) -> bool:
        """Whether a multiprocessor with this much of each nest is done before the host could have launched them."""
        levels = ([step for step in each.body if isinstance(step, Nest)] for each in loops_in([loop]))
        limit = self.thresholds.gpu_launch_work
        return all(sum(work(nest) * _idling(nest) for nest in nests) <= len(nests) * limit for nests in levels)

    def fits_a_launch(self, loop: Loop, channels: Sequence[Channel]) -> bool:
        return self.fits_one_block(loop) or any(self.block_sizes(loop, channels, self.program.arrays))

    def may_join(self, loop: Loop, step: Step) -> bool:
        """A loop's workers may be few, so a step that would dwarf it gets a launch of its own."""
        most = max(_MAX_JOINED * work_of([loop]), self.thresholds.gpu_launch_work)
        is_held_up = isinstance(step, Nest) and self._would_be_held_up(loop, step)
        return work_of([step]) <= most and self._ends(step) and not is_held_up

    def _would_be_held_up(self, loop: Loop, nest: Nest) -> bool:
        """Whether few threads would have long shares of a nest that no turn takes in, and that spares no memory."""
        runs = list(typical_runs(loop))
        threads = max((each.count(each.left) for each, _ in runs), default=1)
        is_apart = nest.reduction is not None or nest.volume > _MAX_JOINED * threads * max(
            (n for _, n in runs), default=1
        )
        is_few = threads < _WARP_RESULTS * self.multiprocessors
        is_long = nest.volume > threads * self.thresholds.gpu_chain_points
        return is_apart and is_few and is_long and not self._spares_memory(loop, nest)

    def _spares_memory(self, loop: Loop, nest: Nest) -> bool:
        """Whether it reads a temporary larger than any argument, or only histories that nothing else needs."""
        arrays, own = self.program.arrays, written_in([loop])
        read = {name for name in read_in([nest]) if name in arrays and arrays[name].role is Role.TEMPORARY}
        others = read_in([x for x in nests_of(self.program.steps) if x.written not in (*own, nest.written)])
        largest = max(arrays[name].typical_size for name in self.program.arguments)
        return set() < read <= own - others or any(arrays[name].typical_size > largest for name in read)

    def _ends(self, step: Step) -> bool:
        return not any(is_endless(loop, self.thresholds) for loop in loops_in([step]))

    def block_sizes(self, loop: Loop, channels: Sequence[Channel], arrays: Mapping[str, Array]) -> list[int | None]:
        """A `Chooser` of `blocks.py`."""
        whole = self._summed_later(loop, channels, arrays)
        cut = [channel for channel in channels if channel not in whole]
        size = self._size(loop, cut) if cut and self._ends(loop) else None
        return [None if size is None or channel in whole else size if channel is cut[-1] else 1 for channel in channels]

    def _summed_later(self, loop: Loop, channels: Sequence[Channel], arrays: Mapping[str, Array]) -> list[Channel]:
        """Short channels over which a history is reduced in each turn. A worker needs all of them to drop it."""
        tracks = {name: written_track(loop, name) for name in loop.carried if arrays[name].role is Role.TEMPORARY}
        readers = [
            nest
            for nest in nests_of(self.program.steps)
            for read in reads_of(nest)
            if (track := tracks.get(read.tensor)) and set() < indices_of(read.subscripts[track.axis]) <= {*nest.left}
        ]
        found: list[Channel] = []
        for channel in sorted(channels, key=lambda channel: channel.typical):
            is_short = math.prod(each.typical for each in (*found, channel)) <= _BLOCK_RESULTS
            if is_short and any(channel.index_in(nest) in nest.reduced for nest in readers):
                found.append(channel)
        return found

    def _size(self, loop: Loop, cut: Sequence[Channel]) -> int | None:
        """That of a worker's block along the last channel, or None if the host should launch each turn."""
        runs, count, last = list(typical_runs(loop)), math.prod(channel.typical for channel in cut), cut[-1]
        if self.thresholds.suits_threads([(ceil_div(nest.volume, _share(nest, cut)), n) for nest, n in runs], count):
            return 1
        results = max(ceil_div(nest.count(nest.left), _share(nest, cut)) for nest, _ in runs)
        least, most = ceil_div(_WARP_RESULTS, results), ceil_div(_BLOCK_RESULTS, results)
        size = min(max(least, min(most, count // self.multiprocessors)), last.typical)
        if not isinstance(last.extent, Size):
            size = divisor_near(last.extent, 1, size)
        blocks = ceil_div(count, size)
        if blocks >= self.multiprocessors and not any(is_contraction(nest) for nest, _ in runs):
            return size
        taken = size * ceil_div(blocks, self.multiprocessors)
        return size if self._beats_launches(loop, lambda nest: work_of([nest]) * taken // _share(nest, cut)) else None
