"""Whether histories are too large to keep, and how many turns a segment then has.

20,000 turns that each keep as much as a checkpoint holds   ->   141 turns, so 142 checkpoints and 141 slices

Where that depends on run-time sizes, the length is a formula. It is all the turns for a call whose histories fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from tcdsl.arith.extents import Extent, Size, Symbol, is_at_most, maximum, minimum, pieces, typical, volume
from tcdsl.arith.size_formulas import is_true
from tcdsl.ir.concrete.program import Array
from tcdsl.lower.checkpoints.histories import History
from tcdsl.lower.checkpoints.replays import Stages
from tcdsl.lower.checkpoints.steps import read_in
from tcdsl.support.thresholds import Thresholds

_TANGENT_AT = 10  # times the least count with checkpoints. Up to 100 times, that takes a sixth more memory at most
_ROOTS = (16, 512)  # where tangents touch if that count is unknown. Each further one slows compiling
_HUGE = 1 << 24  # stands for a run-time size that is far above its typical value


def bytes_of(arrays: Iterable[Array]) -> Extent:
    total: Extent = 0
    for array in arrays:
        total += array.size * array.type.bytes
    return total


def segment_length(stages: Stages, kept: Extent, inputs: Extent, thresholds: Thresholds) -> Extent | None:
    """None if no call is better off with checkpoints. `kept` and `inputs` are the bytes of all histories and inputs."""
    walks = stages.walks
    count, histories = walks.turns.stop - walks.turns.start, walks.histories.values()
    limit = maximum(thresholds.checkpoint_min_bytes, inputs * thresholds.checkpoint_min_inputs)
    each: Extent = 0
    state = bytes_of(walks.arrays[name] for replay in stages.replays.values() for name in replay.states)
    for history in histories:
        each, state = each + _slice_bytes(history), state + _slice_bytes(history) * history.depth
    # Formulas slow compiling about threefold. So sizes that may never come count only for what a loop overwrites.
    copies = [x for at in stages.replays for x in stages.own(at) if x.array.name not in read_in([walks.loops[at]])]
    for number, at in enumerate(_calls([count, each, state, kept, limit])):
        if at(bytes_of(x.array for x in copies) if number else kept) <= at(limit) or min(at(count), at(each)) < 1:
            continue
        best = max(1, math.isqrt(at(count) * max(at(state), 1) // at(each)))
        spare = (best - 1) * at(each) + at(pieces(count, best) * state)  # one turn's slices are kept in any case
        if spare > thresholds.checkpoint_max_share * at(count * each):
            continue
        if best == 1 and (isinstance(count, int) or state == 0):
            return 1  # at every size, so that the loops inside can have segments too
        fitting = typical(limit) // each if isinstance(each, int) else None
        root = _near_divisor(best, count) if isinstance(count, int) else _root(count, fitting)
        return root if is_at_most(limit + 1, kept) else maximum(root, count * is_true("<=", kept, limit))
    return None


def _slice_bytes(history: History) -> Extent:
    shape = history.array.shape
    return volume([*shape[: history.axis], *shape[history.axis + 1 :]]) * history.array.type.bytes


def _calls(values: Sequence[Extent]) -> Iterator[Callable[[Extent], int]]:
    """Ways to work out a formula: at the typical sizes, with one of them huge, and with all."""
    symbols = list(dict.fromkeys(x for value in values if isinstance(value, Size) for x in value.symbols))

    def with_huge(huge: Sequence[Symbol]) -> Callable[[Extent], int]:
        return lambda x: x if isinstance(x, int) else x.at(lambda s: min(s.most, _HUGE) if s in huge else s.typical)

    return map(with_huge, [[], *([symbol] for symbol in symbols), symbols])


def _near_divisor(length: int, count: int) -> int:
    """Segments of equal length have plainer loops."""
    near = range(length - length // 4, length + length // 4 + 1)
    return min((n for n in near if count % n == 0), key=lambda n: abs(n - length), default=length)


def _root(count: Extent, fitting: int | None) -> Extent:
    """About the square root, by its tangents, for counts above the most that are `fitting`."""
    points = _ROOTS if fitting is None else [max(2, math.isqrt(_TANGENT_AT * fitting))]
    return minimum(*(maximum(count, 0) // (2 * point) + point // 2 for point in points))
