"""Move a loop's channels outside it, so that one worker takes a block of them through all turns.

    for t { H(t, c) = f(H(t - 1, c)) }   Y(c) +=! H(t, c)
    ->      for block in any order { for t { H(t, c) = f(H(t - 1, c)) }   Y(16*block + c) +=! H(t, c) }

The steps around the loop that have the same channels come along, and their temporaries shrink to one block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TypeAlias

from tcdsl.arith.extents import typical_volume
from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Role, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops.block_writer import BlockWriter, Cut, shares_shape, summing
from tcdsl.lower.loops.channels import Channel, are_distinct, channels_of, followed
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.uses import (
    Loop,
    Step,
    arrays_used,
    conflict,
    is_contraction,
    loops_in,
    nests_of,
    read_in,
    written_in,
)

_MAX_SHARES = 4  # partial results may be this many times the largest argument
_MAX_GROWTH = 8  # a loop whose turns are wider than that has more channels, and wants blocks of its own

# The size of the blocks along each of a loop's channels, or None to keep it whole.
Chooser: TypeAlias = Callable[[Loop, Sequence[Channel], Mapping[str, Array]], Sequence[int | None]]


def share_out_channels(
    program: LoopedProgram, choose: Chooser, may_join: Callable[[Loop, Step], bool] = lambda loop, step: True
) -> LoopedProgram:
    """Only the last channel that is cut may have blocks of more than one. `may_join` can turn steps away."""
    taken = {loop.turn.name for loop in loops_in(program.steps)}

    def change(level: Level) -> None:
        position = 0
        while position < len(level.steps) and not level.is_in_a_worker:
            loop = level.steps[position]
            is_ordered = isinstance(loop, Repeat) and all(each.order is not Order.ANY for each in loops_in([loop]))
            if is_ordered and (region := _best_region(level, position, choose, may_join)):
                position = region.write(taken)
            position += 1

    return on_each_level(program, change)


def _best_region(
    level: Level, position: int, choose: Chooser, may_join: Callable[[Loop, Step], bool]
) -> _Region | None:
    """Fewer channels are better than more, if a loop that reads this one's histories can then come along."""
    loop, arrays = level.loop_at(position), level.arrays
    histories = written_in([loop]) - level.shared
    later = [at for at, step in enumerate(level.steps) if at > position and isinstance(step, Repeat)]
    partners = [at for at in later if _mostly_reads(level.steps[at], histories, arrays)]
    both, shared = [loop, *(level.steps[at] for at in partners)], level.used_besides([position, *partners])
    own = channels_of(loop, arrays, level.used_besides([position]))
    joint = {at: found for at, channel in enumerate(own) if (found := followed(channel, both, arrays, shared))}
    choices = [
        list(joint),
        [at for at, channel in joint.items() if not channel.is_summed_in(both)],
        list(range(len(own))),
        [at for at, channel in enumerate(own) if not channel.is_summed_in([loop])],
    ]
    regions = []
    for chosen in filter(None, dict.fromkeys(map(tuple, choices))):
        channels = [own[at] for at in chosen]
        cuts = [
            Cut(channel, size) for channel, size in zip(channels, choose(loop, channels, arrays), strict=True) if size
        ]
        region = _Region(level, [position], cuts, functools.partial(may_join, loop))
        if cuts and not region.has_bulky_shares():
            regions.append(region.grown())
            if {*partners} <= {*regions[-1].members}:
                return regions[-1]
    return regions[-1] if regions else None


def _mostly_reads(step: Step, names: Set[str], arrays: Mapping[str, Array]) -> bool:
    """Whether one of these arrays is among the largest that a step reads."""
    sizes = {name: arrays[name].typical_size for name in read_in([step])}
    return any(2 * size >= max(sizes.values()) for name, size in sizes.items() if name in names)


@dataclass(frozen=True)
class _Region:
    level: Level
    members: list[int]  # positions, in order
    cuts: list[Cut]
    admits: Callable[[Step], bool]

    @property
    def steps(self) -> list[Step]:
        return [self.level.steps[at] for at in self.members]

    def grown(self) -> _Region:
        region, steps = self, self.level.steps
        for at in range(self.members[0] + 1, len(steps)):
            if _has_checks([steps[at]]):
                break
            if isinstance(steps[at], Repeat) or conflict([steps[at]], region.steps):
                region = region.with_step(at)
        for at in reversed(range(region.members[-1])):
            if at not in region.members and not written_in([steps[at]]).isdisjoint(arrays_used(region.steps)):
                region = region.with_step(at)
        return region

    def late(self) -> list[int] | None:
        """The steps between the members that have to wait for one of them, unless another has to wait for those."""
        steps, first, late = self.level.steps, list[Step](), list[int]()
        for at in range(self.members[0], self.members[-1] + 1):
            waits = conflict([steps[at]], (steps[other] for other in late))
            if at in self.members and waits:
                return None
            if at in self.members:
                first.append(steps[at])
            elif waits or conflict([steps[at]], first):
                late.append(at)
        return None if _has_checks([steps[at] for at in late]) else late

    def with_step(self, at: int) -> _Region:
        """Or this region, if the step has other channels or is better off with all the threads."""
        step, region = self.level.steps[at], replace(self, members=sorted([*self.members, at]))
        if isinstance(step, Abort) or (isinstance(step, Nest) and is_contraction(step)) or not self.admits(step):
            return self
        if any(loop.order is Order.ANY for loop in loops_in([step])) or region.late() is None:
            return self
        if isinstance(step, Repeat) and _widest([step]) > _MAX_GROWTH * _widest(loops_in(self.steps)):
            return self
        arrays, shared = self.level.arrays, self.level.used_besides(region.members)
        channels = [found for cut in self.cuts if (found := followed(cut.channel, region.steps, arrays, shared))]
        if len(channels) < len(self.cuts) or not are_distinct(channels, nests_of(region.steps)):
            return self
        region = replace(
            region, cuts=[Cut(channel, cut.size) for channel, cut in zip(channels, self.cuts, strict=True)]
        )
        has_all = all(any(channel.index_in(nest) for nest in nests_of([step])) for channel in channels)
        return region if has_all and not region.has_bulky_shares() else self

    def has_bulky_shares(self) -> bool:
        arrays = self.level.arrays
        largest = max(array.typical_size for array in arrays.values() if array.role is not Role.TEMPORARY)
        shapes = (shares_shape(*found, arrays[found[0].written]) for found in summing(self.steps, self.cuts))
        return any(typical_volume(shape) > _MAX_SHARES * largest for shape in shapes)

    def write(self, taken: set[str]) -> int:
        """Put the parallel loop in the members' place, and give its position."""
        level, end, late = self.level, self.members[-1] + 1, self.late() or []
        early = [step for at, step in enumerate(level.steps[:end]) if at not in self.members and at not in late]
        writer = BlockWriter(self.steps, self.cuts, level.arrays, level.used_besides(self.members), taken)
        level.steps[:end] = [*early, *writer.written(), *(level.steps[at] for at in late)]
        return len(early)


def _widest(loops: Iterable[Step]) -> int:
    """The most results of one nest in a turn."""
    return max((nest.count(nest.left) for nest in nests_of(loops)), default=0)


def _has_checks(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, Abort) for step in leaves(steps))
