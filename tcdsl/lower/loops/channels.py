"""Find the *channels* of some steps: the dimensions along which no value depends on another, in any turn.

for t { G(b, d) +=! W(d, k) * H(t - 1, b, k)   H(t, b, d) = tanh(G(b, d)) }      ->      b, but not d
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from tcdsl.arith.affine import form_of, interval, is_linear, slopes
from tcdsl.arith.extents import Extent, is_at_most, over_turns, turns_in, typical, typical_count
from tcdsl.ir.concrete.program import Abort, Array, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Expr, Var, reads
from tcdsl.lower.common.dataflow import own_axis
from tcdsl.lower.loops.boxes import offset_of, uses_of
from tcdsl.lower.loops.uses import Loop, Step, accesses_of, arrays_used, nests_of, written_in

_MAX_REPEATED = 4  # a nest that each block runs for itself may have this many times the points of one channel


@dataclass(frozen=True)
class Channel:
    """A nest without its index writes a temporary that each block of the channel can compute for itself.

    A nest may also reduce over the index, if none of the steps uses the result. In a loop it must add to its target.
    """

    extent: Extent
    axes: Mapping[str, int]  # of the arrays that the steps write

    @property
    def typical(self) -> int:
        return typical_count(self.extent)

    def subscripts_in(self, nest: Nest) -> set[Expr]:
        return {a.subscripts[self.axes[a.tensor]] for a in accesses_of(nest) if a.tensor in self.axes}

    def index_in(self, nest: Nest) -> str | None:
        return next((subscript.name for subscript in self.subscripts_in(nest) if isinstance(subscript, Var)), None)

    def is_summed_in(self, steps: Sequence[Step]) -> bool:
        return any(self.index_in(nest) in nest.reduced for nest in nests_of(steps))


def channels_of(loop: Loop, arrays: Mapping[str, Array], shared: Set[str]) -> list[Channel]:
    """The outermost in memory comes first. `shared` has the arrays that are used outside the loop too."""
    nests = nests_of([loop])
    if not nests:
        return []
    main = max(nests, key=lambda nest: (nest.written in loop.carried, _bare_points(nest)))
    array, found = arrays[main.written], list[Channel]()
    pitches = [abs(typical_count(stride)) for stride in array.strides or ()] or [0] * len(array.shape)
    for axis in sorted(range(len(array.shape)), key=lambda axis: -pitches[axis]):
        channel = followed(Channel(array.shape[axis], {array.name: axis}), [loop], arrays, shared)
        if channel and not turns_in(channel.extent) and are_distinct([*found, channel], nests):
            found.append(channel)
    return sorted(found, key=lambda channel: -_pitch(channel, nests, arrays))


def _pitch(channel: Channel, nests: Sequence[Nest], arrays: Mapping[str, Array]) -> int:
    """The least distance between two channels in an array that the turns move through."""
    pitches = [
        abs(typical(slope))
        for nest in nests
        for access in accesses_of(nest)
        if (slope := slopes(offset := offset_of(access, arrays)).get(channel.index_in(nest) or ""))
        if turns_in(offset.constant) or access is nest.target
    ]
    return min(pitches, default=0)


def _bare_points(nest: Nest) -> int:
    return nest.count(subscript.name for subscript in nest.target.subscripts if isinstance(subscript, Var))


def are_distinct(channels: Sequence[Channel], nests: Sequence[Nest]) -> bool:
    indices = [[index for channel in channels if (index := channel.index_in(nest))] for nest in nests]
    return all(len(own) == len(set(own)) for own in indices)


def followed(channel: Channel, steps: Sequence[Step], arrays: Mapping[str, Array], shared: Set[str]) -> Channel | None:
    """The channel with the axes of all that the steps write, if it is one of theirs."""
    if any(isinstance(step, Abort) for step in leaves(steps)):
        return None
    nests, written, axes = nests_of(steps), written_in(steps), dict(channel.axes)
    channel = Channel(channel.extent, axes)
    while more := _next_axes(channel, nests, written) or _unconnected_axis(channel, nests, shared):
        axes |= more
    if any(arrays[name].shape[axis] != channel.extent for name, axis in axes.items()):
        return None
    largest = max(nest.volume for nest in nests)
    for nest in nests:
        subscripts, index = channel.subscripts_in(nest), channel.index_in(nest)
        if not subscripts:
            is_fine = nest.written not in shared and nest.volume * channel.typical <= _MAX_REPEATED * largest
        elif len(subscripts) > 1 or index is None or nest.extents[index] != channel.extent:
            is_fine = False
        elif index in nest.reduced:
            users = [other for other in nests if nest.written in arrays_used([other])]
            is_unused = all(other.written == nest.written and channel.is_summed_in([other]) for other in users)
            is_unused &= all(other.reduction is nest.reduction for other in users)  # shares lose the order of turns
            is_unused &= all(
                read.tensor != nest.written for read in reads(nest.value, nest.taken, *nest.target.subscripts)
            )
            is_fine = (
                is_unused
                and not nest.ordered
                and not nest.ragged_left
                and (_only_adds(nest) or any(step is nest for step in steps))
            )
        else:
            is_fine = nest.written in axes or _writes_own_stretch(nest, index, steps)
        if not is_fine or index in (*nest.ordered, *nest.ragged):
            return None
    return channel


def _only_adds(nest: Nest) -> bool:
    return isinstance(nest.as_written().addend, Total)


def _writes_own_stretch(nest: Nest, index: str, steps: Sequence[Step]) -> bool:
    """As `Y(64*b + t)` does for each `b` if `t` stays below 64, where nothing else uses `Y`."""
    uses = list(uses_of(nest.written, steps))
    for form in map(form_of, nest.target.subscripts if len(uses) == 1 else ()):
        if (slope := form[Var(index)]) and is_linear(form):
            low, high = interval(form.without(Var(index)), nest.ranges)
            if is_at_most(over_turns(high, uses[0].around)[1] - over_turns(low, uses[0].around)[0] + 1, abs(slope)):
                return True
    return False


def _next_axes(channel: Channel, nests: Sequence[Nest], written: Set[str]) -> dict[str, int]:
    return {
        access.tensor: axis
        for nest in nests
        if (index := channel.index_in(nest))
        for access in accesses_of(nest)
        if access.tensor in written and access.tensor not in channel.axes
        if (axis := own_axis(access, index)) is not None
    }


def _unconnected_axis(channel: Channel, nests: Sequence[Nest], shared: Set[str]) -> dict[str, int]:
    """That of a second recurrence in the same loop, whose index is best known by its name."""
    names = {channel.index_in(nest) for nest in nests}
    for nest in (nest for nest in nests if nest.written in shared and not channel.subscripts_in(nest)):
        for index in sorted(nest.left, key=lambda index: index not in names):
            if nest.extents[index] == channel.extent and (axis := own_axis(nest.target, index)) is not None:
                return {nest.written: axis}
    return {}
