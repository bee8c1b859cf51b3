"""Guards to loop bounds, so that a loop never visits the points that a guard rules out.

for k in 0:3: if i - k >= 0: ...      ->      for k in 0:min(3, i + 1): ...
"""

from __future__ import annotations

from collections.abc import Mapping

from tcdsl.arith.affine import Form, opaque_indices, slopes, solved_for
from tcdsl.arith.extents import Extent, is_nonnegative, maximum, minimum
from tcdsl.ir.loops.builder import Builder, Offset, fixed, offset_of
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.common.evaluate import Evaluator, Point


def extremes(evaluator: Evaluator, form: Form, tile: Mapping[str, Extent]) -> tuple[Offset, Offset]:
    """The least and greatest value of `form` in a tile of these sizes, at the evaluator's origin."""
    start = evaluator.offset(form, Point())
    reaches = [(slope, tile.get(index, 1) - 1) for index, slope in slopes(form).items()]
    return start + sum(minimum(c, 0) * n for c, n in reaches), start + sum(maximum(c, 0) * n for c, n in reaches)


def loop_bounds(code: Builder, start: Offset, stop: Offset, slope: Extent, rest: Offset) -> tuple[Offset, Offset]:
    """The part of `x in start:stop` where `slope*x + rest >= 0`."""
    rises = is_nonnegative(slope)
    step = slope if rises else -slope
    reach = code.divide(rest, maximum(step, 1))
    end = -reach if rises else reach + 1
    if not is_nonnegative(step - 1):  # a run-time slope of 0 leaves all of the loop or none
        own, other = map(code.scalar, (start, stop) if rises else (stop, start))
        flat = code.select(code.non_negative(rest), own, other)
        end = offset_of(code.select(code.non_negative(fixed(step - 1)), code.scalar(end), flat))
    return (code.maximum(start, end), stop) if rises else (start, code.minimum(stop, end))


def range_of(evaluator: Evaluator, nest: FlatNest, index: str, box: Mapping[str, Extent]) -> tuple[Offset, Offset]:
    """The values of `index` at which the guards may hold in a box of the others, at the evaluator's origin."""
    start, stop = fixed(0), fixed(nest.extents[index])
    for guard in nest.guards:
        if (solved := solved_for(guard, index)) and opaque_indices(guard).isdisjoint(box):
            start, stop = loop_bounds(evaluator.code, start, stop, solved[0], extremes(evaluator, solved[1], box)[1])
    return start, stop
