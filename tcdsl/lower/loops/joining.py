"""Move a nest from before or after a loop into it, one slice in each turn. What no turn reaches stays: the *margins*.

    H(t) = 0   for t in 1:T { H(t) = f(H(t - 1)) }   Y(t) = g(H(t))
    ->      H(0) = 0   for t in 1:T { H(t) = 0   H(t) = f(H(t - 1))   Y(t) = g(H(t)) }   Y(0) = g(H(0))

That lets `stores.py` drop the zeros, and `states.py` the history.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tcdsl.arith.affine import at_least_zero, coefficients, expr_of, form_of, indices_of, may_fail, variable
from tcdsl.arith.extents import Extent, as_expr, is_at_most, maximum, minimum, most, volume
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.nests.values import Total, combined, converted
from tcdsl.ir.tensor.nodes import Expr, Read, Var
from tcdsl.ir.types import Type
from tcdsl.lower.loops.boxes import are_apart, box_of, uses_of, with_side
from tcdsl.lower.loops.levels import Level
from tcdsl.lower.loops.turns import Track, first_and_past, track_of, written_track
from tcdsl.lower.loops.uses import Loop, Step, conflict, is_contraction, read_in, reads_of, written_in
from tcdsl.support.thresholds import LONG_SUM, Thresholds

_CHEAP = 8  # the cost of a value that hides behind a turn's latency even without lanes


def sink_producers(level: Level, position: int, thresholds: Thresholds) -> int:
    """Gives the loop's new position."""
    for at in reversed(range(position)):
        nest, loop = level.steps[at], level.loop_at(position)
        if not isinstance(nest, Nest) or nest.reduction or nest.ragged or nest.written in read_in([nest]):
            continue
        name, between, box = nest.written, level.steps[at + 1 : position], box_of(nest.target, nest)
        track = track_of(loop, (use.access for use in uses_of(name, [loop]) if not are_apart(use.box, box)))
        if not track or not (place := _place_on(track, nest.target)) or read_in([nest]) & written_in([*between, loop]):
            continue
        start, stop = track.passed(loop)
        if not all(are_apart(use.box, with_side(box, track.axis, (start, stop - 1))) for use in uses_of(name, between)):
            continue
        margins, each = _divided(nest, *place, loop, level.arrays)
        is_only_for_the_loop = name not in level.used_besides([at, position])
        if _has_lanes(each, thresholds) and (name in loop.carried or is_only_for_the_loop):
            level.steps[position] = replace(loop, body=(each, *loop.body), carried=loop.carried | {name})
            level.steps[at : at + 1] = margins
            position += len(margins) - 1
    return position


def join_readers(level: Level, position: int, thresholds: Thresholds) -> int:
    """Those of a history, if that leaves it none but of its last slices. Gives the loop's new position."""
    for name in sorted(written_in([level.steps[position]]) - level.shared):
        trial = replace(level, steps=list(level.steps), arrays=dict(level.arrays))
        if (moved := _join_all(trial, position, name, thresholds)) is not None:
            level.steps[:], position = trial.steps, moved
            level.arrays |= trial.arrays
    return position


def _join_all(level: Level, position: int, name: str, thresholds: Thresholds) -> int | None:
    loop = level.loop_at(position)
    if not (track := written_track(loop, name)):
        return None
    last = track.at(loop.turn, first_and_past(loop)[1])
    readers = [
        step
        for step in level.steps[position + 1 :]
        if any(last.lag(use.access) is None for use in uses_of(name, [step]) if not use.is_write)
    ]
    for reader in readers:
        if (moved := _join(level, position, _position(level, reader), thresholds)) is None:
            return None
        position = moved
    return position


def _join(level: Level, position: int, at: int, thresholds: Thresholds) -> int | None:
    """What the reader needs from between joins first."""
    reader = level.steps[at]
    if not isinstance(reader, Nest) or reader.ordered or reader.ragged or is_contraction(reader):
        return None
    for needed in [step for step in level.steps[position + 1 : at] if conflict([step], [reader])]:
        if not isinstance(needed, Nest):
            return None
        is_free = not conflict([needed], level.steps[position : (own := _position(level, needed))])
        if is_free:
            level.steps.insert(position, level.steps.pop(own))
        if (moved := position + 1 if is_free else _join(level, position, own, thresholds)) is None:
            return None
        position = moved
    at, loop = _position(level, reader), level.loop_at(position)
    between = level.steps[position + 1 : at]
    if not all(isinstance(step, Nest) for step in between) or conflict(between, [reader]):
        return None
    if not (place := _place_in_step(reader, loop)) or not _may_write(reader, place, loop):
        return None
    if place[0] in reader.reduced and any(reader.is_outer(expr_of(guard)) for guard in reader.guards):
        return None  # it skips whole totals, which each turn would have to visit
    if place[0] in reader.reduced and _outgrows_histories(reader, loop, thresholds):
        return None
    before, nest, after = (
        _accumulating(reader, level, loop) if place[0] in reader.reduced else ([], reader.as_written(), [])
    )
    margins, each = _divided(nest, *place, loop, level.arrays)
    is_masked = each.reduction and each.addend is None and each.condition is not _sliced(nest, *place).condition
    is_few = before and each.volume < thresholds.loop_min_slice  # a running total would keep `guessing.py` out
    if is_masked or is_few or not _has_lanes(each, thresholds):
        return None
    level.steps[at : at + 1] = [*margins, *after]
    joined = replace(loop, body=(*loop.body, each), carried=loop.carried | {nest.written})
    level.steps[position : position + 1] = [*before, joined]
    return position + len(before)


def _outgrows_histories(reader: Nest, loop: Loop, thresholds: Thresholds) -> bool:
    """Whether its running totals could be a large table, with an element for each pair of the histories' channels."""
    histories = [read for read in reads_of(reader) if read.tensor in written_in([loop])]
    is_pairwise = not any(indices_of(read).issuperset(reader.left) for read in histories)
    is_larger = reader.count(reader.left) > sum(map(reader.points_of, histories)) or any(
        map(reader.varies, reader.left)
    )
    most_bytes = most(volume(reader.left_extents.values())) * reader.value.type.bytes
    return is_pairwise and is_larger and most_bytes >= thresholds.panel_cached_bytes


def _position(level: Level, step: Step) -> int:
    return next(at for at, other in enumerate(level.steps) if other is step)


def _has_lanes(each: Nest, thresholds: Thresholds) -> bool:
    """Whether a slice is about as cheap for each point as the whole nest, which has lanes along the turns."""
    return each.volume >= thresholds.loop_min_slice or cost(each.value, each.result) <= _CHEAP


def _place_on(track: Track, access: Expr) -> tuple[str, Track] | None:
    """The index that alone moves an access along a track, and the values with which it meets the lead."""
    form = form_of(access.operands[track.axis])
    if len(form.terms) != 1 or not (steps := coefficients(form)):
        return None
    [(index, slope)] = steps.items()
    own = Track(track.axis, track.step * slope, (track.lead - form.constant) * slope)
    return (index, own) if abs(slope) == 1 else None


def _place_in_step(reader: Nest, loop: Loop) -> tuple[str, Track] | None:
    """As `_place_on`, so that all that the reader needs of the loop has been written."""
    places = []
    for read in (read for read in reads_of(reader) if read.tensor in written_in([loop])):
        if not (track := written_track(loop, read.tensor)) or not (place := _place_on(track, read)):
            return None
        places.append(place)
    if not places or len({(index, track.step) for index, track in places}) > 1:
        return None
    index, first = places[0]
    delays = [(first.lead - track.lead) * first.step for _, track in places]
    known = [delay for delay in delays if isinstance(delay, int)]
    return (index, replace(first, lead=first.lead - max(known) * first.step)) if known == delays else None


def _may_write(reader: Nest, place: tuple[str, Track], loop: Loop) -> bool:
    """Whether the loop leaves its target alone, or is done with each slice of that when the reader comes to it."""
    accesses = [use.access for use in uses_of(reader.written, loop.body)]
    track = track_of(loop, accesses)
    if track is None or any(track.lag(access) for access in accesses):
        return not accesses
    own = _place_on(track, reader.target)
    return own is not None and (own[0], own[1].step, own[1].lead) == (place[0], place[1].step, place[1].lead)


def _accumulating(nest: Nest, level: Level, loop: Loop) -> tuple[list[Nest], Nest, list[Nest]]:
    """A reduction over the turns as one that adds to running totals, between their start and their use."""
    nest = nest.as_written()
    assert nest.reduction is not None
    is_long = nest.is_float_sum and most(volume([loop.count])) > LONG_SUM
    type = Type.FLOAT64 if is_long else nest.value.type.stored
    array = new_temporary(level.arrays, nest.written, type, tuple(nest.left_extents.values()))
    totals = Read(array.name, tuple(map(Var, nest.left)), type)
    adding = replace(
        nest, target=totals, result=combined(nest.reduction, totals, converted(Total(nest.value.type), type))
    )
    start = assignment(totals, nest.left_extents, nest.reduction.identity(type))
    return [start], adding, [nest.finished(converted(totals, nest.value.type))]


def _divided(nest: Nest, index: str, track: Track, loop: Loop, arrays: Mapping[str, Array]) -> tuple[list[Nest], Nest]:
    """The margins, and the slice for each turn, in which `index` is the track's lead."""
    each, extent = _sliced(nest, index, track), nest.extents[index]
    inside = form_of(as_expr(track.lead)), form_of(as_expr(extent - 1 - track.lead))
    is_clipped = (Var(index), extent) in zip(nest.target.subscripts, arrays[nest.written].shape, strict=True)
    tests = [at_least_zero(form) for form in inside if may_fail(form, {}) and not is_clipped]
    start, stop = track.passed(loop)
    margins = [*_part(nest, index, 0, minimum(start, extent)), *_part(nest, index, maximum(stop, 0), extent)]
    return margins, replace(each, condition=conjunction([each.condition, *tests])) if tests else each


def _sliced(nest: Nest, index: str, track: Track) -> Nest:
    return nest.at(index, track.lead).as_a_map()


def _part(nest: Nest, index: str, start: Extent, stop: Extent) -> Iterator[Nest]:
    if stop - start == 1:
        yield nest.at(index, start).as_a_map()
    elif not is_at_most(stop, start):
        yield nest.reindex({**nest.extents, index: stop - start}, {index: expr_of(variable(index) + start)})
