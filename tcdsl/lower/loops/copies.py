"""Spare the copies with which a turn hands its states on to the next.

for t { N(i) = 2 * U(i)   U(i) = N(i) }          ->      for t { U(i) = 2 * U(i) }
for t { N(i) = U(i - 1)   U(i) = N(i) }          ->      for t { R((t + 1) % 2, i) = R(t % 2, i - 1) }
the same, with K(t, i) = U(i) first              ->      for t { K(t + 1, i) = K(t, i - 1) }
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcdsl.arith.extents import Extent, as_expr, is_at_most, size_of
from tcdsl.ir.concrete.program import Abort, Array
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import LoopedProgram, new_temporary
from tcdsl.ir.tensor.nodes import Expr, Padded, Read
from tcdsl.lower.common.dataflow import renamed
from tcdsl.lower.loops import boxes
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.stores import drop_needless_stores
from tcdsl.lower.loops.turns import direction, first_and_past
from tcdsl.lower.loops.uses import Step, arrays_used, carrying, loops_in, map_accesses, map_steps, reads_of, written_in
from tcdsl.support.thresholds import Thresholds

_MIN_TURNS = 4  # filling and emptying a ring takes two copies of each state


def copied_from(step: Step, arrays: Mapping[str, Array]) -> str | None:
    """The array of which a step makes an exact copy."""
    if not isinstance(step, Nest) or step.reduction or not isinstance(source := step.result_with(step.value), Read):
        return None
    old, new = arrays[source.tensor], arrays[step.written]
    is_same = source.subscripts == step.target.subscripts and old.shape == new.shape and old is not new
    return old.name if is_same and boxes.stored_box(step) == boxes.whole_box(new.shape) else None


def spare_copies(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    def spare(level: Level) -> None:
        while _spare_one(level):
            pass

    def rotate(level: Level) -> None:
        for position in level.ordered_loops():
            while chain := _chain(level, position, thresholds):
                position = _rotate(level, position, chain)

    return drop_needless_stores(on_each_level(on_each_level(program, spare), rotate))


def _is_local(name: str, level: Level, position: int) -> bool:
    loop = level.loop_at(position)
    return name in written_in([loop]) and name not in loop.carried and name not in level.used_besides([position])


def _spare_one(level: Level) -> bool:
    """Compute an array where it would be copied to."""
    steps = level.steps
    for at, copy in enumerate(steps):
        if (new := copied_from(copy, level.arrays)) is None or new in level.shared:
            continue
        [old], first = written_in([copy]), next(n for n, step in enumerate(steps) if new in arrays_used([step]))
        is_last = new not in arrays_used(steps[at + 1 :]) or not written_in(steps[at + 1 :]) & {old, new}
        is_free = is_last and old not in arrays_used(steps[first + 1 : at])
        if first < at and is_free and _may_overwrite(steps[first], old):
            steps[:] = [renamed(step, {new: old}) for step in steps if step is not copy]
            return True
    return False


def _may_overwrite(step: Step, name: str) -> bool:
    """Whether a step could have for its target an array that it may read."""
    if not isinstance(step, Nest):
        return name not in arrays_used([step])
    seen = [read.subscripts for read in reads_of(step) if read.tensor == name]
    is_once = step.estimate is None and not step.ordered and step.reduction is None
    return not seen or (is_once and set(seen) == {step.target.subscripts})


def _chain(level: Level, position: int, thresholds: Thresholds) -> list[str] | None:
    """A local array, the state that it is copied to, the one that that is copied to, and so on."""
    loop = level.loop_at(position)
    if any(loops_in(loop.body)):  # which outweighs the copies, and is better off with arrays that it only reads
        return None
    sources = {at: name for at, step in enumerate(loop.body) if (name := copied_from(step, level.arrays))}
    for last, name in sources.items():
        array = level.arrays[name]
        if not _is_local(name, level, position) or array.typical_size * array.type.bytes <= thresholds.loop_state_bytes:
            continue
        chain, at = [name], last + 1
        while found := [n for n, source in sources.items() if n < at and source == chain[-1]]:
            at = found[-1]
            [state] = written_in([loop.body[at]])
            others = [*loop.body[:at], *loop.body[at + 1 :]]
            if state in written_in(others) or state in arrays_used(loop.body[at + 1 :]) or state not in loop.carried:
                break
            chain.append(state)
        is_settled = name not in written_in(loop.body[last:])
        if len(chain) > 1 and is_settled and loop.typical_count >= _MIN_TURNS * len(chain) // 2:
            return chain
    return None


def _history_copy(level: Level, position: int, state: str) -> Nest | None:
    """The nest that fills a temporary with the state of each turn, if nothing would notice one more slice there."""
    loop = level.loop_at(position)
    for step in loop.body:
        if not isinstance(step, Nest) or step.reduction or step.written in level.shared:
            continue
        array, source = level.arrays[step.written], step.result_with(step.value)
        if not isinstance(source, Read) or source.tensor != state or array.shape[1:] != level.arrays[state].shape:
            continue
        slices = boxes.with_side(boxes.whole_box(array.shape), 0, (size_of(loop.turn),) * 2)
        is_copy = step.target.subscripts[1:] == source.subscripts and boxes.stored_box(step) == slices
        is_filled = first_and_past(loop) == (0, array.shape[0])
        others = [*level.steps[:position], *(other for other in loop.body if other is not step)]
        later = [
            use for use in boxes.uses_of(array.name, level.steps[position + 1 :]) if isinstance(use.access, Padded)
        ]
        is_inside = all(is_at_most(use.box[0][1] + 1, array.shape[0]) for use in later)
        if is_copy and is_filled and is_inside and array.name not in arrays_used(others):
            return step
    return None


def _rotate(level: Level, position: int, chain: Sequence[str]) -> int:
    """Gives the loop's new position."""
    loop, like = level.loop_at(position), level.arrays[chain[0]]
    first, past = first_and_past(loop)
    if copy := _history_copy(level, position, chain[1]) if len(chain) == 2 else None:
        ring = level.arrays[copy.written] = replace(level.arrays[copy.written], shape=(past + 1, *like.shape))
        loop = replace(loop, body=tuple(step for step in loop.body if step is not copy))
    else:
        ring = new_temporary(level.arrays, chain[1], like.type, (len(chain), *like.shape))

    def in_ring(access: Read | Padded, turn: Extent) -> Expr:
        place = turn * direction(loop) - chain.index(access.tensor)
        whole = access.with_operands((as_expr(place + 1 if copy else place % len(chain)), *access.operands))
        assert isinstance(whole, Read | Padded)
        return type(whole)(ring.name, *whole.fields[1:])

    def redirected(step: Nest | Abort) -> Nest | Abort:
        for name in chain:
            step = map_accesses(step, name, lambda access: in_ring(access, size_of(loop.turn)))
        return step

    body = carrying(map_steps((s for s in loop.body if written_in([s]).isdisjoint(chain[1:])), redirected), ring.name)
    cells = [whole_array(level.arrays[name]) for name in chain[1:]]
    starts = [assignment(_target(in_ring(cell, first)), extents, cell) for cell, extents in cells]
    ends = [assignment(cell, extents, in_ring(cell, past)) for cell, extents in cells]
    level.steps[position : position + 1] = [
        *starts,
        replace(loop, body=body, carried=loop.carried | {ring.name}),
        *ends,
    ]
    return position + len(starts)


def _target(expr: Expr) -> Read:
    assert isinstance(expr, Read)
    return expr
