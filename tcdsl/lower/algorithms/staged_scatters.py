"""Work out a scatter's costly places and terms beforehand, in vectors. Its own points go one by one.

H(int(floor(8*X(i)))) += exp(W(i))      ->      P(i) = int(floor(8*X(i))), or -1 outside H      T(i) = exp(W(i))
                                                H(P(i)) += T(i) if P(i) >= 0
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import at_least_zero, bounds_of, form_of, indices_of
from tcdsl.arith.extents import Extent, as_expr, most
from tcdsl.arith.logic import conjunction, conjuncts
from tcdsl.ir.concrete.program import Array, expand
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.shifts import shifted, taps_of
from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr, Padded, Read, Select, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.common.parts import replace_outermost
from tcdsl.support.thresholds import Thresholds

_PLACE = Type.INT32
_NOWHERE = Const(-1, _PLACE)


def stage_scatters(program: NestProgram, thresholds: Thresholds) -> NestProgram:
    arrays = dict(program.arrays)
    largest = max((array.typical_size for array in arrays.values()), default=0)

    def expanded(nest: Nest) -> Iterator[Nest]:
        places = [subscript for subscript in nest.target.subscripts if any(reads(subscript))]
        taps = taps_of(places, nest)
        moving = frozenset().union(*map(indices_of, places)) - taps
        points = nest.count(moving)
        is_plain = nest.ordered and nest.addend is not None and not (nest.data_guards or nest.estimate or nest.rerun)
        if not (is_plain and places and thresholds.stage_min_points <= points * nest.count(taps) and points <= largest):
            yield nest
            return
        fits = all(most(size) <= _PLACE.limits[1] for size in arrays[nest.written].shape)
        if taps or (not fits and all(map(shifted, places))):
            yield from _with_stored_centres(nest, moving, arrays, thresholds)
            return
        tests = [test for test in conjuncts(nest.condition) if indices_of(test) and indices_of(test) <= moving]
        is_costly = cost(*places, *tests) >= thresholds.stage_min_cost * max(1, nest.volume / points / 16)
        yield from _staged(nest, moving, tests, arrays) if is_costly and fits else [nest]

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _storing(value: Expr, nest: Nest, moving: frozenset[str], arrays: dict[str, Array]) -> Nest:
    extents = {index: extent for index, extent in nest.extents.items() if index in moving}
    array = new_temporary(arrays, nest.written, value.type, tuple(extents.values()))
    return assignment(Read(array.name, tuple(map(Var, extents)), array.type), extents, value)


def _with_stored_centres(
    nest: Nest, moving: frozenset[str], arrays: dict[str, Array], thresholds: Thresholds
) -> list[Nest]:
    """Store the 32-bit places as they are, and leave their tests. An interpolation's taps all step from one."""
    centres = [parts.base for parts in map(shifted, nest.target.subscripts) if parts and any(reads(parts.base))]
    parts = [part for part in (*centres, *_costly_parts(nest.value, moving)) if not isinstance(part, Read)]
    if cost(*parts) < thresholds.stage_min_cost * max(1, nest.volume / nest.count(moving) / 16):
        return [nest]
    steps = {part: _storing(part, nest, moving, arrays) for part in dict.fromkeys(parts)}
    stored: dict[Expr, Expr] = {part: step.target for part, step in steps.items()}
    return [*steps.values(), nest.map(lambda expr: replace_outermost(expr, stored))]


def _staged(nest: Nest, moving: frozenset[str], tests: list[Expr], arrays: dict[str, Array]) -> list[Nest]:
    steps: list[Nest] = []

    def stored(value: Expr) -> Read:
        steps.append(_storing(value, nest, moving, arrays))
        return steps[-1].target

    subscripts, kept = [], [test for test in conjuncts(nest.condition) if test not in tests]
    for subscript, size in zip(nest.target.subscripts, arrays[nest.written].shape, strict=True):
        if any(reads(subscript)):
            is_inside = conjunction([*tests, *_inside(subscript, size)])
            place = stored(Select(is_inside, fold.cast(subscript, _PLACE), _NOWHERE, _PLACE))
            kept += [Binary(">", place, _NOWHERE, Type.BOOL)] if tests else []  # so that these points are not counted
            subscript, tests = Cast(place, Type.INDEX), []
        subscripts.append(subscript)
    value = replace_outermost(nest.value, {part: stored(part) for part in _costly_parts(nest.value, moving)})
    target = Read(nest.written, tuple(subscripts), nest.target.type)
    result = replace_outermost(nest.result, {nest.target: target})
    return [*steps, replace(nest, target=target, value=value, result=result, condition=conjunction(kept))]


def _inside(subscript: Expr, size: Extent) -> list[Expr]:
    """In 32 bits where the data has no more, as a vector holds twice as many of those."""
    if isinstance(subscript, Cast) and subscript.operand.type is _PLACE:
        data, end = subscript.operand, fold.cast(as_expr(size), _PLACE)
        return [Binary(">", data, _NOWHERE, Type.BOOL), Binary("<", data, end, Type.BOOL)]
    return list(map(at_least_zero, bounds_of([form_of(subscript)], [size])))


def _costly_parts(value: Expr, moving: frozenset[str]) -> list[Expr]:
    """The largest that all of a row shares, and that cost more than a store and a load."""
    found, seen, pending = [], set(), [value]
    while pending:
        if (node := pending.pop()) in seen or isinstance(node, Read | Padded) or not node.type.is_float:
            continue
        seen.add(node)
        if not indices_of(node) <= moving:
            pending += node.operands
        elif indices_of(node) and cost(node) > 3:
            found.append(node)
    return found
