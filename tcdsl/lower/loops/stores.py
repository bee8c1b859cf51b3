"""Drop stores that nothing reads, and the parts of arrays that only they reached.

S(c) = 0   S(c) = S(c) + X(t, c)      ->      S(c) = 0 + X(t, c)
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import at_least_zero, coefficients, expr_of, form_of, simplify
from tcdsl.arith.extents import is_at_most
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Abort, Array, Role, Steps, expand, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.ir.tensor.nodes import Const, Expr, Padded, Read, Var, reads, rewrite
from tcdsl.lower.loops import boxes
from tcdsl.lower.loops.boxes import uses_of
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.uses import Step, arrays_used, loops_in, map_accesses, map_steps, nests_of, read_in, written_in

_MOST = 0.75  # of a grid


def drop_overwritten(level: Level) -> None:
    level.steps[:] = [part for at in range(len(level.steps)) for part in _in_slices(level, at)]
    for at in reversed(range(len(level.steps))):
        if isinstance(nest := level.steps[at], Nest) and _is_taken_over(level, at, nest):
            del level.steps[at]


def _in_slices(level: Level, at: int) -> list[Step]:
    """A fill or a copy as one for each place on a short axis, if the next nests store those one by one."""
    fill = level.steps[at]
    if not isinstance(fill, Nest) or not _is_a_copy(fill) or fill.written in read_in([fill]):
        return [fill]
    targets = [step.target for step in level.steps[at + 1 :] if isinstance(step, Nest) and step.written == fill.written]
    for axis, index in enumerate(fill.target.subscripts):
        count = fill.extents[index.name] if isinstance(index, Var) else None
        places = {target.subscripts[axis] for target in targets}
        if (
            isinstance(index, Var)
            and isinstance(count, int)
            and count <= len(places)
            and places >= {*map(fold.number, range(count))}
        ):
            return [fill.at(index.name, place) for place in range(count)]
    return [fill]


def _is_taken_over(level: Level, at: int, nest: Nest) -> bool:
    """Whether a later nest stores all that this one does. If that one updates the values, it now computes them."""
    box, shape = boxes.box_of(nest.target, nest), level.arrays[nest.written].shape
    for position, step in enumerate(level.steps[at + 1 :], at + 1):
        uses = [use for use in uses_of(nest.written, [step]) if not boxes.are_apart(use.box, box)]
        seen = {use.access for use in uses if not use.is_write}
        stored = boxes.stored_box(step) if isinstance(step, Nest) and step.written == nest.written else None
        if stored is not None and not seen and _merge_with_border(level, at, position):
            return True
        if stored is None or not boxes.contains(stored, box, shape):
            if uses:
                return False
            continue
        assert isinstance(step, Nest)
        if not seen:
            return True
        is_plain = nest.reduction is None and boxes.stored_box(nest) == stored and seen == {step.target}
        is_plain &= step.target not in reads(*map(expr_of, step.data_guards))
        if is_plain and read_in([nest]).isdisjoint(written_in(level.steps[at : position + 1])):
            level.steps[position] = _with_old_value(step, nest)
            return True
        return False
    return False


def _merge_with_border(level: Level, at: int, position: int) -> bool:
    """A copy of a grid and a new value for its interior become one map, which chooses."""
    copy, inner = level.steps[at], level.steps[position]
    assert isinstance(copy, Nest) and isinstance(inner, Nest)
    whole, part = boxes.stored_box(copy), boxes.box_of(inner.target, inner)
    if whole is None or inner.reduction or not _is_a_copy(copy) or not isinstance(copy.value, Read):
        return False
    is_most = _MOST * boxes.typical_size(whole) <= boxes.typical_size(part) and whole != part
    is_inside = all(is_at_most(a[0], b[0]) and is_at_most(b[1], a[1]) for a, b in zip(whole, part, strict=True))
    is_alone = copy.written not in {*read_in([copy, inner]), *arrays_used(level.steps[at + 1 : position])}
    if not (is_most and is_inside and is_alone and read_in([copy]).isdisjoint(written_in(level.steps[at:position]))):
        return False
    places = zip(map(form_of, copy.target.subscripts), part, strict=True)
    inside = conjunction(at_least_zero(form) for place, (low, high) in places for form in (place - low, -place + high))
    new = fold.select(simplify(inside, copy.ranges), _stored_at(inner, copy.target, copy), copy.value)
    level.steps[position] = replace(copy, value=new)
    return True


def _with_old_value(update: Nest, first: Nest) -> Nest:
    old = _stored_at(first, update.target, update)
    value, result, condition = (
        rewrite(expr, lambda node: old if node is update.target else node)
        for expr in (update.value, update.result, update.condition)
    )
    return replace(update, value=value, result=result, condition=condition)


def _stored_at(writer: Nest, read: Read, reader: Nest) -> Expr:
    """What a map with a `stored_box` has left there."""
    values: dict[str, Expr] = {}
    for own, theirs in zip(map(form_of, writer.target.subscripts), read.subscripts, strict=True):
        values |= {index: expr_of((form_of(theirs) - own.constant) * c) for index, c in coefficients(own).items()}
    return simplify(writer.result_with(writer.value), reader.ranges, values)


def _forward_copies(level: Level) -> None:
    """A copy of a copy, or of a constant, is made from the original."""
    for at, first in enumerate(level.steps):
        if not isinstance(first, Nest) or not _is_a_copy(first) or first.written in read_in([first]):
            continue
        box, shape = boxes.stored_box(first), level.arrays[first.written].shape
        for position, step in enumerate(level.steps[at + 1 :], at + 1) if box is not None else ():
            if not written_in([step]).isdisjoint([first.written, *read_in([first])]):
                break
            if isinstance(step, Nest) and _is_a_copy(step) and isinstance(read := step.value, Read):
                assert box is not None
                if read.tensor == first.written and boxes.contains(box, boxes.box_of(read, step), shape):
                    level.steps[position] = replace(step, value=_stored_at(first, read, step))


def _is_a_copy(nest: Nest) -> bool:
    return nest.reduction is None and isinstance(nest.result_with(nest.value), Read | Const)


def drop_needless_stores(program: LoopedProgram) -> LoopedProgram:
    def change(level: Level) -> None:
        _forward_copies(level)
        drop_overwritten(level)

    program = on_each_level(program, change)
    arrays = dict(program.arrays)
    steps = _live(map_steps(program.steps, lambda step: _without_reads_outside(step, arrays)), program.arguments)
    for name in sorted({name for loop in loops_in(steps) for name in loop.carried} & read_in(steps)):
        if arrays[name].role is Role.TEMPORARY and arrays[name].strides is None:
            arrays[name], steps = _trimmed(arrays[name], steps)
    steps = _live(steps, program.arguments)
    used = {*program.arguments, *read_in(steps)}
    return replace(program, steps=steps, arrays={name: array for name, array in arrays.items() if name in used})


def _live(steps: Steps[Nest], arguments: Iterable[str]) -> Steps[Nest]:
    live = {*arguments, *read_in(step for step in leaves(steps) if isinstance(step, Abort))}
    while more := read_in(nest for nest in nests_of(steps) if nest.written in live) - live:
        live |= more
    return _without_empty_loops(expand(steps, lambda nest: [nest] if nest.written in live else []))


def _without_empty_loops(steps: Steps[Nest]) -> Steps[Nest]:
    kept = [step for step in steps if any(leaves([step]))]
    return tuple(s if isinstance(s, Nest | Abort) else replace(s, body=_without_empty_loops(s.body)) for s in kept)


def _without_reads_outside(step: Nest | Abort, arrays: Mapping[str, Array]) -> Nest | Abort:
    """Those of temporaries, which may have lost all their stores."""

    def rule(node: Expr) -> Expr:
        is_target = isinstance(step, Nest) and node is step.target
        if is_target or not isinstance(node, Read | Padded) or arrays[node.tensor].role is not Role.TEMPORARY:
            return node
        if not boxes.are_apart(boxes.box_of(node, step), boxes.whole_box(arrays[node.tensor].shape)):
            return node
        return node.default if isinstance(node, Padded) else fold.zero(node.type)

    return step.map(lambda expr: rewrite(expr, rule))


def _trimmed(array: Array, steps: Steps[Nest]) -> tuple[Array, Steps[Nest]]:
    """Cut down to the box that is read, if whole nests store outside that."""
    uses = list(uses_of(array.name, steps))
    if all(use.is_write for use in uses):
        return array, steps
    wanted = boxes.hull((use.box for use in uses if not use.is_write), array.shape)
    writes = [use for use in uses if use.is_write]
    idle = [use.step for use in writes if boxes.are_apart(use.box, wanted)]
    if not 0 < len(idle) < len(writes) or any(is_at_most(length, 0) for length in boxes.lengths(wanted)):
        return array, steps
    steps = expand(steps, lambda nest: [] if any(nest is other for other in idle) else [nest])
    steps = map_steps(steps, lambda step: map_accesses(step, array.name, lambda a: boxes.moved(a, array.name, wanted)))
    return replace(array, shape=boxes.lengths(wanted)), steps
