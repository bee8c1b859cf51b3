"""Give lanes to a long loop with too few channels, by guessing the states at the starts of many *stretches* of turns.

A stable filter forgets: started from any state a while earlier, it comes to the very same bits. So all stretches run
at once, each from such a guess. Then the true state goes from one to the next, and a stretch whose guess was wrong
runs again. The results are always those of the plain loop.

    for t in the first few turns { S = f(S, X(t)) ... }
    G(b) = S   for s in -L/2:0 { G(b) = f(G(b), X(L*b + s)) }   Start(b) = G(b)
    for s in 0:L { G(b) = f(G(b), X(L*b + s))   Y(L*b + s) = G(b) }
    for b { if S is Start(b): S = G(b)   else: for s in 0:L { S = f(S, X(L*b + s))   Y(L*b + s) = S } }
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from tcdsl.arith import fold
from tcdsl.arith.affine import expr_of, is_index_arithmetic, scaled, variable
from tcdsl.arith.extents import Extent, as_expr, maximum, new_turn, size_of, turns_in
from tcdsl.arith.logic import conjunction, logical_not
from tcdsl.ir.concrete.program import Array, Order, Repeat
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import LoopedProgram, new_temporary
from tcdsl.ir.nests.values import Total, combined, converted
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Padded, Read, Reduction, Select, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.common.dataflow import renamed
from tcdsl.lower.loops.boxes import stored_box
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.turns import holds_turn, in_turn, shape_of, turn_as_index, written_track
from tcdsl.lower.loops.uses import Loop, Step, accesses_of, map_accesses, nests_of, read_in, reads_of, written_in
from tcdsl.support.thresholds import Thresholds

Access = TypeVar("Access", bound=Read | Padded)

_LANE = "@stretch"
_MAX_STRETCHES = 256
_TURNS_FOR_A_THREAD = 16  # times `loop_guess_turns`; fewer stretches are longer, and have more time to forget


def guess_states(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    def change(level: Level) -> None:
        for at in reversed(range(len(level.steps))) if not level.is_in_a_worker else ():
            loop = level.steps[at]
            if isinstance(loop, Repeat) and _may_forget(loop, thresholds):
                stretches = _Stretches(loop, level.arrays, thresholds)
                level.steps[at : at + 1] = stretches.steps() if stretches.length else [loop]

    return on_each_level(program, change)


def _may_forget(loop: Loop, thresholds: Thresholds) -> bool:
    nests = [step for step in loop.body if isinstance(step, Nest)]
    if loop.order is Order.ANY or loop.typical_count < thresholds.loop_guess_turns or len(nests) < len(loop.body):
        return False
    written, states = written_in(nests), _states(loop)
    for nest in nests:
        is_small = nest.count(nest.left) < thresholds.loop_min_slice and not holds_turn(loop.turn, *shape_of(nest))
        # Another plan would add in another order, and no guess would be right to the bit.
        is_ordered = nest.reduction in (Reduction.SUM, Reduction.PRODUCT)
        is_switched = nest.reduction is None or nest.written not in loop.carried
        if not is_small or not is_switched or stored_box(nest) is None or is_ordered or nest.ragged:
            return False
        if any(holds_turn(loop.turn, *a.subscripts) for a in accesses_of(nest) if a.tensor in written & read_in(nests)):
            return False
        if nest.written in states and (_never_forgets(nest) or not nest.target.type.is_float):
            return False
    is_driven = any(holds_turn(loop.turn, read) for nest in nests for read in reads_of(nest))
    is_sliced = (written_track(loop, name) for name in written - read_in(nests))
    return bool(states) and is_driven and all(is_sliced) and not turns_in(loop.count)


def _states(loop: Loop) -> list[str]:
    return sorted(loop.carried & written_in([loop]) & read_in([loop]))


def _never_forgets(nest: Nest) -> bool:
    """Whether a state is plainly a running total or extreme: its old value is one term, and no other holds it."""
    own = [term for term in _terms(nest.result_with(nest.value)) if any(r.tensor == nest.written for r in reads(term))]
    return len(own) == 1 and isinstance(own[0], Read | Padded) and own[0].subscripts == nest.target.subscripts


def _terms(value: Expr) -> Iterator[Expr]:
    match value:
        case Binary("+" | "-") | Call("logaddexp" | "min" | "max") | Cast():
            for operand in value.operands:
                yield from _terms(operand)
        case Select(condition, then, otherwise) if is_index_arithmetic(condition):
            yield from (*_terms(then), *_terms(otherwise))
        case _:
            yield value


class _Stretches:
    def __init__(self, loop: Loop, arrays: dict[str, Array], thresholds: Thresholds) -> None:
        self.loop, self.arrays, self.nests = loop, arrays, nests_of([loop])
        threads = 1 << (loop.typical_count // (_TURNS_FOR_A_THREAD * thresholds.loop_guess_turns)).bit_length() >> 1
        self.count = min(_MAX_STRETCHES, thresholds.loop_min_lanes * max(1, threads))
        # An odd number of cache lines, so that the stretches do not compete for the same sets.
        unit = 2 * thresholds.loop_min_strip
        self.length = maximum(0, loop.count // (2 * unit * (self.count + 1)) * 2 * unit - unit)
        start, stop = loop.turn.range.start, loop.turn.range.stop
        self.is_down = loop.order is Order.DOWN
        self.base = start if self.is_down else stop - self.count * self.length
        self.lead_in = (start + self.count * self.length, stop) if self.is_down else (start, self.base)
        self.states = [arrays[name] for name in _states(loop)]
        inner = sorted(written_in([loop]) & read_in([loop]))
        self.guesses = {name: self._for_each_stretch(arrays[name]) for name in inner}
        self.starts = {state.name: self._for_each_stretch(state) for state in self.states}

    def _for_each_stretch(self, array: Array) -> Array:
        return new_temporary(self.arrays, array.name, array.type, (*array.shape, self.count))

    def steps(self) -> Iterator[Step]:
        yield self._plain(*self.lead_in, 0, self.nests)
        for state in self.states:
            cell, extents = whole_array(state)
            yield assignment(_at(cell, self.guesses[state.name], Var(_LANE)), {**extents, _LANE: self.count}, cell)
        warm_up = self.length // 2
        first = self.length if self.is_down else -warm_up
        yield self._in_lanes(first, warm_up, [nest for nest in self.nests if nest.written in self.guesses])
        for state in self.states:
            cell, extents = whole_array(state)
            start, guess = (_at(cell, arrays[state.name], Var(_LANE)) for arrays in (self.starts, self.guesses))
            yield assignment(start, {**extents, _LANE: self.count}, guess)
        yield self._in_lanes(0, self.length, self.nests)
        yield self._checking()

    def _plain(self, start: Extent, stop: Extent, offset: Extent, nests: Sequence[Nest]) -> Loop:
        turn = new_turn(self.loop.turn.name, start, stop)
        body = tuple(in_turn(nest, self.loop.turn, offset + size_of(turn)) for nest in nests)
        return replace(self.loop, turn=turn, body=body)

    def _in_lanes(self, first: Extent, count: Extent, nests: Sequence[Nest]) -> Loop:
        turn = new_turn(self.loop.turn.name, 0, count)
        value = expr_of(scaled(variable(_LANE), self.length) + self.base + first + size_of(turn))

        def widened(nest: Nest) -> Nest:
            nest = nest.map(functools.partial(turn_as_index, turn=self.loop.turn, value=value))
            for name, guess in self.guesses.items():
                nest = map_accesses(nest, name, functools.partial(_at, array=guess, stretch=Var(_LANE)))
            return nest.reindex({**nest.extents, _LANE: self.count}, {})

        carried = {self.guesses[name].name if name in self.guesses else name for name in self.loop.carried}
        return Repeat(turn, self.loop.order, tuple(map(widened, nests)), frozenset(carried))

    def _checking(self) -> Loop:
        turn = new_turn(f"{self.loop.turn.name}'stretch", 0, self.count)
        flag = new_temporary(self.arrays, "missed", Type.BOOL, ())
        missed, stretch = Read(flag.name, (), Type.BOOL), as_expr(size_of(turn))
        tests, skips = [assignment(missed, {}, Const(False, Type.BOOL))], []
        for state in self.states:
            cell, extents = whole_array(state)
            differs = _differ(cell, _at(cell, self.starts[state.name], stretch))
            result = combined(Reduction.SUM, missed, Total(Type.BOOL))
            tests.append(Nest(missed, extents, differs, result, Reduction.SUM, tuple(extents)).as_a_map())
            skip = assignment(cell, extents, _at(cell, self.guesses[state.name], stretch))
            skips.append(replace(skip, condition=logical_not(missed)))
        again = [_only_if(missed, nest) if nest.written in self.loop.carried else nest for nest in self.nests]
        # With locals of its own, the worker can keep them in registers.
        locals_ = [self.arrays[name] for name in sorted(written_in(again) - self.loop.carried)]
        own = {array.name: new_temporary(self.arrays, array.name, array.type, array.shape).name for array in locals_}
        again = nests_of([renamed(nest, own) for nest in again])
        rerun = self._plain(0, self.length, self.base + size_of(turn) * self.length, again)
        return replace(self.loop, turn=turn, body=(*tests, rerun, *skips))


def _at(access: Access, array: Array, stretch: Expr) -> Access:
    """The same element in one stretch's copy."""
    return type(access)(array.name, (*access.subscripts, stretch), *access.fields[2:])


def _differ(a: Expr, b: Expr) -> Expr:
    """A NaN differs from all, and 0 from -0."""
    type = a.type.arithmetic
    a, b = converted(a, type), converted(b, type)
    signs = [Call("copysign", (Const(1.0, type), x), type) for x in (a, b)]
    return fold.either(fold.binary("!=", a, b), fold.binary("!=", *signs))


def _only_if(condition: Expr, nest: Nest) -> Nest:
    return replace(nest, condition=conjunction([condition, nest.condition]))
