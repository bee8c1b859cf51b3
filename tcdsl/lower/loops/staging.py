"""Cut a worker's innermost loop into *strips* of turns, and move what a strip reads and writes in bulk.

    for t { S(c) = f(S(c), X(c, t))   Y(c, t) = S(c) }
    ->      for strip {
              In(s, c) = X(c, 128*strip + s)
              for s { S(c) = f(S(c), In(s, c))   Out(s, c) = S(c) }
              Y(c, 128*strip + s) = Out(s, c)
            }

Where turns run along memory, those copies are transposes, which give the channels contiguous lanes. Where there are
too few channels for lanes, the costly values that wait for no other turn are staged too, with lanes along the turns.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tcdsl.arith.affine import (
    Form,
    coefficients,
    expr_of,
    form_of,
    indices_of,
    is_linear,
    simplify,
    slopes,
    variable,
)
from tcdsl.arith.extents import (
    Extent,
    Turn,
    as_expr,
    is_at_most,
    minimum,
    most,
    new_turn,
    pieces,
    size_of,
    typical,
    with_turn,
)
from tcdsl.ir.concrete.program import Array, Repeat, Role, row_major
from tcdsl.ir.nests.cost import MAX_SHUFFLED_STRIDE
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import LoopedProgram, new_temporary
from tcdsl.ir.nests.values import converted
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, Var, reads
from tcdsl.lower.loops.boxes import offset_of
from tcdsl.lower.loops.invariants import unchanging_parts, with_parts
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.turns import holds_turn, in_turn, shape_of, turn_as_index
from tcdsl.lower.loops.uses import Loop, Step, arrays_used, loops_in, nests_of, read_in, value_cost, written_in
from tcdsl.support.thresholds import Thresholds

_STEP = "@step"
_MIN_POINTS = 4  # fewer channels are read and written one by one as quickly
_MIN_COST = 4  # of a value that lanes along the turns make cheaper, its store and its load included
_LONG_RUN = 8
_MAX_STRIP = 512


def pitch_in_time(access: Read | Padded, turn: Turn, arrays: Mapping[str, Array]) -> int:
    """How far it typically moves in memory from turn to turn."""
    start = offset_of(access, arrays).constant
    return abs(typical(with_turn(start, turn, size_of(turn) + 1) - start))


def stage_strips(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    def change(level: Level) -> None:
        for position in level.ordered_loops() if level.is_in_a_worker else ():
            loop = level.loop_at(position)
            if not any(loops_in(loop.body)) and loop.typical_count >= thresholds.loop_min_strip:
                level.steps[position] = _Stager(loop, level.arrays, thresholds).staged()

    return on_each_level(program, change)


def _strip_length(count: Extent, fitting: int, unit: int) -> int:
    """One that divides the turns, if there is one near, so that the copies have a fixed shape."""
    lengths = sorted(range(unit, 2 * fitting + 1, unit), key=lambda length: abs(length - fitting))
    even = (length for length in lengths if isinstance(count, int) and 2 * length >= fitting)
    return next((length for length in even if count % length == 0 or is_at_most(count, length)), lengths[0])


@dataclass
class _Stager:
    loop: Loop
    arrays: dict[str, Array]
    thresholds: Thresholds
    copies: dict[object, Read] = field(default_factory=dict)

    def staged(self) -> Loop:
        loop, written = self.loop, written_in([self.loop])
        nests = [nest for nest in nests_of([loop]) if not nest.ragged and not holds_turn(loop.turn, *shape_of(nest))]
        inputs = [(nest, part) for nest in nests for part in unchanging_parts(nest, written, self._wanted_in(nest))]
        outputs = [nest for nest in nests if self._is_staged_output(nest)]
        sizes = [
            nest.points_of(part) * part.type.stored.bytes for nest, part in [*inputs, *((n, n.target) for n in outputs)]
        ]
        if not sizes:
            return loop
        fitting = max(self.thresholds.loop_min_strip, self.thresholds.loop_strip_bytes // max(sizes))
        length = _strip_length(loop.count, min(_MAX_STRIP, fitting), self.thresholds.loop_min_strip)
        strip = new_turn(f"{loop.turn.name}'strip", 0, pieces(loop.count, length))
        is_one = is_at_most(loop.count, length)
        first = loop.turn.range.start + (0 if is_one else size_of(strip) * length)
        is_even = isinstance(loop.count, int) and loop.count % length == 0
        count = length if is_even else minimum(length, loop.turn.range.stop - first)
        step = new_turn(loop.turn.name, 0, count)
        before: list[Nest] = []
        after: list[Nest] = []

        def buffer(nest: Nest, part: Expr) -> tuple[Read, Expr, dict[str, Extent]]:
            """An element of a new array for the part, the part itself, and the indices of both, in a whole strip."""
            own = {index: extent for index, extent in nest.extents.items() if index in indices_of(part)}
            order = sorted(own, key=lambda index: nest.typical_extents[index] >= self.thresholds.loop_min_slice)
            shape = (most(count), *(own[index] for index in order))
            array = new_temporary(self.arrays, next(iter(reads(part)), nest.target).tensor, part.type.stored, shape)
            self.arrays[array.name] = replace(array, role=Role.PRIVATE, strides=row_major(shape))
            extents = {_STEP: count, **own}
            ranges = {index: (0, extent - 1) for index, extent in extents.items()}
            spread = simplify(turn_as_index(part, loop.turn, expr_of(variable(_STEP) + first)), ranges)
            return Read(array.name, tuple(map(Var, (_STEP, *order))), array.type), spread, extents

        def in_this_turn(cell: Read) -> Read:
            return Read(cell.tensor, (as_expr(size_of(loop.turn) - first), *cell.subscripts[1:]), cell.type)

        body: list[Step] = []
        for each in loop.body:
            assert not isinstance(each, Repeat)
            stored: dict[Expr, Expr] = {}
            for nest, part in (pair for pair in inputs if pair[0] is each):
                key = (part, *(nest.extents[index] for index in sorted(indices_of(part))))
                if key not in self.copies:
                    self.copies[key], spread, extents = buffer(nest, part)
                    before.append(assignment(self.copies[key], extents, spread))
                stored[part] = converted(in_this_turn(self.copies[key]), part.type)
            changed = with_parts(each, stored) if isinstance(each, Nest) else each
            if isinstance(changed, Nest) and any(each is nest for nest in outputs):
                cell, target, extents = buffer(changed, changed.target)
                assert isinstance(target, Read)
                after.append(assignment(target, extents, cell))
                changed = replace(changed, target=in_this_turn(cell))
            body.append(in_turn(changed, loop.turn, first + size_of(step)))
        inner = Repeat(step, loop.order, tuple(body), loop.carried | read_in(after))
        return Repeat(strip, loop.order, (*before, inner, *after), loop.carried)

    def _wanted_in(self, nest: Nest) -> Callable[[Expr], bool]:
        def is_wanted(part: Expr) -> bool:
            if isinstance(part, Read | Padded) and self._runs_along_turns(part, nest):
                return True
            is_costly = value_cost(part) >= _MIN_COST
            return (
                is_costly and nest.points_of(part) < self.thresholds.loop_min_slice and holds_turn(self.loop.turn, part)
            )

        return is_wanted

    def _runs_along_turns(self, access: Read | Padded, nest: Nest) -> bool:
        """Whether it has no long run of memory in a turn, but has in a strip."""
        steps = slopes(offset_of(access, self.arrays))
        run = nest.count(index for index, step in steps.items() if abs(typical(step)) <= MAX_SHUFFLED_STRIDE)
        points, pitch = nest.points_of(access), pitch_in_time(access, self.loop.turn, self.arrays)
        size = points * self.arrays[access.tensor].type.bytes * self.thresholds.loop_min_strip
        is_apart = points >= _MIN_POINTS and run < min(points, _LONG_RUN)
        return is_apart and 0 < pitch <= max(run, MAX_SHUFFLED_STRIDE) and size <= self.thresholds.loop_strip_bytes

    def _is_staged_output(self, nest: Nest) -> bool:
        """The loop must store each of the strip's elements once, and do nothing else with the array."""
        others = [step for step in self.loop.body if step is not nest]
        is_alone = nest.written not in {*arrays_used(others), *read_in([nest])}
        is_sure = not nest.ordered and nest.always_stores
        is_apart = any(self._moves_on(form_of(subscript)) for subscript in nest.target.subscripts)
        is_plain = all(is_linear(form_of(subscript)) for subscript in nest.target.subscripts)
        return is_alone and is_sure and is_apart and is_plain and self._runs_along_turns(nest.target, nest)

    def _moves_on(self, form: Form) -> bool:
        """Whether a subscript has other values in each turn."""
        turn = self.loop.turn
        is_step = with_turn(form.constant, turn, size_of(turn) + 1) - form.constant in (1, -1)
        return (
            is_step
            and len(form.terms) <= 1
            and all(is_at_most(self.loop.count, abs(c)) for c in coefficients(form).values())
        )
