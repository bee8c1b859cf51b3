"""Move a loop's channels outside it, so that one worker takes a block of them through all turns.

    for t { H(t, c) = f(H(t - 1, c)) }   Y(c) +=! H(t, c)
    ->      for block in any order { for t { H(t, c) = f(H(t - 1, c)) }   Y(16*block + c) +=! H(t, c) }

The steps around the loop that have the same channels come along, and their temporaries shrink to one block.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TypeAlias

from tcdsl.arith.affine import expr_of, form_of, variable
from tcdsl.arith.extents import Extent, as_expr, is_at_most, maximum, minimum, new_turn, pieces, size_of, typical_volume
from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Role, Steps, expand, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram, fresh_name, new_temporary
from tcdsl.ir.nests.shares import merging
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Padded, Read, Var
from tcdsl.lower.common.dataflow import renamed
from tcdsl.lower.loops.channels import Channel, are_distinct, channels_of, followed
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.uses import (
    Loop,
    Step,
    arrays_used,
    conflict,
    is_contraction,
    loops_in,
    map_accesses,
    nests_of,
    written_in,
)

_MAX_SHARES = 4  # partial results may be this many times the largest argument

# The size of the blocks along each of a loop's channels, or None to keep it whole.
Chooser: TypeAlias = Callable[[Loop, Sequence[Channel], Mapping[str, Array]], Sequence[int | None]]


@dataclass(frozen=True)
class _Cut:
    channel: Channel
    size: int

    @property
    def count(self) -> Extent:
        return pieces(self.channel.extent, self.size)


def share_out_channels(
    program: LoopedProgram, choose: Chooser, may_join: Callable[[Loop, Step], bool] = lambda loop, step: True
) -> LoopedProgram:
    """Only the last channel that is cut may have blocks of more than one. `may_join` can turn steps away."""
    taken = {loop.turn.name for loop in loops_in(program.steps)}

    def change(level: Level) -> None:
        position = 0
        while position < len(level.steps) and not level.is_in_a_worker:
            loop = level.steps[position]
            if isinstance(loop, Repeat) and loop.order is not Order.ANY:
                channels = channels_of(loop, level.arrays, level.used_besides([position]))
                sizes = choose(loop, channels, level.arrays) if channels else []
                if cuts := [_Cut(channel, size) for channel, size in zip(channels, sizes, strict=True) if size]:
                    position = _Region(level, [position], cuts, functools.partial(may_join, loop)).grown().write(taken)
            position += 1

    return on_each_level(program, change)


@dataclass(frozen=True)
class _Region:
    level: Level
    members: list[int]  # positions, in order
    cuts: list[_Cut]
    admits: Callable[[Step], bool]

    @property
    def steps(self) -> list[Step]:
        return [self.level.steps[at] for at in self.members]

    def grown(self) -> _Region:
        region, steps = self, self.level.steps
        for at in range(self.members[0] + 1, len(steps)):
            if any(isinstance(step, Abort) for step in leaves([steps[at]])):
                break
            is_related = isinstance(steps[at], Repeat) or conflict([steps[at]], region.steps)
            if is_related and not conflict([steps[at]], region.late(at)):
                region = region.with_step(at)
        for at in reversed(range(region.members[-1])):
            passed = [steps[n] for n in range(at + 1, region.members[-1]) if n not in region.members]
            is_needed = at not in region.members and not written_in([steps[at]]).isdisjoint(arrays_used(region.steps))
            if is_needed and not conflict([steps[at]], passed) and not conflict([steps[at]], region.late(at)):
                region = region.with_step(at)
        return region

    def late(self, stop: int) -> list[Step]:
        """The other steps before `stop` that have to wait for a member."""
        first: list[Step] = []
        late: list[Step] = []
        for at, step in enumerate(self.level.steps[:stop]):
            if at in self.members:
                first.append(step)
            elif conflict([step], [*first, *late]):
                late.append(step)
        return late

    def with_step(self, at: int) -> _Region:
        """Or this region, if the step has other channels or is better off with all the threads."""
        step, arrays = self.level.steps[at], self.level.arrays
        if isinstance(step, Abort) or (isinstance(step, Nest) and is_contraction(step)):
            return self
        if any(loop.order is Order.ANY for loop in loops_in([step])) or not self.admits(step):
            return self
        region = replace(self, members=sorted([*self.members, at]))
        shared = self.level.used_besides(region.members)
        channels = [found for cut in self.cuts if (found := followed(cut.channel, region.steps, arrays, shared))]
        if len(channels) < len(self.cuts) or not are_distinct(channels, nests_of(region.steps)):
            return self
        region = replace(
            region, cuts=[_Cut(channel, cut.size) for channel, cut in zip(channels, self.cuts, strict=True)]
        )
        if not all(any(channel.index_in(nest) for nest in nests_of([step])) for channel in channels):
            return self
        if isinstance(step, Nest):
            shares = typical_volume(cut.count for cut in region.summed_in(step)) * step.count(step.left)
            largest = max(array.typical_size for array in arrays.values() if array.role is not Role.TEMPORARY)
            if region.summed_in(step) and shares > _MAX_SHARES * largest:
                return self
        return region

    def summed_in(self, nest: Nest) -> list[_Cut]:
        return [cut for cut in self.cuts if cut.channel.index_in(nest) in nest.reduced]

    def write(self, taken: set[str]) -> int:
        """Put the parallel loop in the members' place, and give its position."""
        level, last = self.level, self.members[-1]
        late = self.late(last)
        early = [
            s for at, s in enumerate(level.steps[:last]) if at not in self.members and all(s is not o for o in late)
        ]
        writer = _Writer(self, taken)
        level.steps[: last + 1] = [*early, writer.loop(), *writer.merges(), *late]
        return len(early)


class _Writer:
    def __init__(self, region: _Region, taken: set[str]) -> None:
        self.region, self.cuts, self.arrays, self.taken = region, region.cuts, region.level.arrays, taken
        self.summing = [step for step in region.steps if isinstance(step, Nest) and region.summed_in(step)]
        self.shares = {nest.written: self._shares(nest) for nest in self.summing}
        self.private = written_in(region.steps) - region.level.used_besides(region.members) - self.shares.keys()

    def _shares(self, nest: Nest) -> Array:
        shape = (*(cut.count for cut in self.region.summed_in(nest)), *nest.left_extents.values())
        return new_temporary(self.arrays, nest.written, nest.value.type.stored, shape)

    def merges(self) -> Iterator[Nest]:
        for nest in self.summing:
            array = self.shares[nest.written]
            blocks = {
                f"@block{axis}": count for axis, count in enumerate(array.shape[: len(array.shape) - len(nest.left)])
            }
            share = Read(array.name, tuple(map(Var, (*blocks, *nest.left))), array.type)
            yield merging(nest.as_written(), share, blocks, nest.left_extents)

    def loop(self, numbers: Sequence[Extent] = ()) -> Loop:
        """That over the next cut, inside the blocks with these numbers."""
        cut = self.cuts[len(numbers)]
        extent, whole = cut.channel.extent, cut.channel.extent // cut.size

        def inside(number: Extent) -> Steps[Nest]:
            if len(numbers) + 1 < len(self.cuts):
                return (self.loop([*numbers, number]),)
            if whole == cut.count:
                return self._block([*numbers, number], cut.size)
            # Each of the two runs once or not at all. Whole blocks keep a fixed size that way.
            full = self._any_order(number, minimum(number + 1, whole), lambda n: self._block([*numbers, n], cut.size))
            rest = self._any_order(maximum(number, whole), number + 1, lambda _: self._rest([*numbers, whole], extent))
            return (full, rest)

        # Single channels keep the name that the loop's own statements have for them.
        indices = filter(None, map(cut.channel.index_in, nests_of(loops_in(self.region.steps))))
        return self._any_order(0, cut.count, inside, next(indices, "block") if cut.size == 1 else "block")

    def _any_order(
        self, start: Extent, stop: Extent, body: Callable[[Extent], Steps[Nest]], like: str = "block"
    ) -> Loop:
        names = (f"block{n or ''}" if like == "block" else like + "'" * (n + 1) for n in itertools.count())
        self.taken.add(name := next(name for name in names if name not in self.taken))
        turn = new_turn(name, start, stop)
        steps = () if is_at_most(stop, start) else body(size_of(turn))
        shared = written_in(self.region.steps) - self.private | {array.name for array in self.shares.values()}
        return Repeat(turn, Order.ANY, steps, frozenset(shared & written_in(steps)))

    def _rest(self, numbers: Sequence[Extent], extent: Extent) -> Steps[Nest]:
        return self._block(numbers, extent % self.cuts[-1].size)

    def _block(self, numbers: Sequence[Extent], last_size: Extent) -> Steps[Nest]:
        sizes = [*(cut.size for cut in self.cuts[:-1]), last_size]
        blocks = [
            _Block(cut.channel, n, n * cut.size, size) for cut, n, size in zip(self.cuts, numbers, sizes, strict=True)
        ]
        names = {}
        for name in sorted(self.private):
            sides = {block.channel.axes[name]: block.size for block in blocks if name in block.channel.axes}
            shape = tuple(sides.get(axis, side) for axis, side in enumerate(self.arrays[name].shape))
            names[name] = fresh_name(name, self.arrays)
            self.arrays[names[name]] = replace(self.arrays[name], name=names[name], shape=shape)
        steps = expand(
            self.region.steps, lambda nest: [_in_blocks(self._leaving(nest, blocks), nest, blocks, self.private)]
        )
        return tuple(renamed(step, names) for step in steps)

    def _leaving(self, nest: Nest, blocks: Sequence[_Block]) -> Nest:
        """A nest that reduces over a channel leaves a share for each block."""
        if not (array := self.shares.get(nest.written)):
            return nest
        numbers = [as_expr(block.number) for block in blocks if block.channel.index_in(nest) in nest.reduced]
        share = Read(array.name, (*numbers, *map(Var, nest.left)), array.type)
        return replace(nest.as_written(), target=share, result=Total(array.type))


@dataclass(frozen=True)
class _Block:
    channel: Channel
    number: Extent
    start: Extent
    size: Extent


def _in_blocks(nest: Nest, like: Nest, blocks: Sequence[_Block], private: Set[str]) -> Nest:
    extents, values = dict(nest.extents), {}
    for block in blocks:
        if (index := block.channel.index_in(like)) and block.size == 1:
            del extents[index]
            values[index] = as_expr(block.start)
        elif index:
            extents[index], values[index] = block.size, expr_of(variable(index) + block.start)

    def within(access: Read | Padded) -> Read | Padded:
        starts = {b.channel.axes[access.tensor]: b.start for b in blocks if access.tensor in b.channel.axes}
        moved = access.with_operands(
            [
                expr_of(form_of(old) - starts[axis]) if axis in starts else old
                for axis, old in enumerate(access.operands)
            ]
        )
        assert isinstance(moved, Read | Padded)
        return moved

    nest = nest.reindex(extents, values)
    for name in private:
        nest = map_accesses(nest, name, within)
    return nest
