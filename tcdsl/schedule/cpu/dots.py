"""Give a sum of narrow products to a dot instruction, by splitting a reduced index into words.

    sum for k in 0:64 of int32(A.at(64*i + k)) * int32(B.at(8*k + j))
    ->   sum for k in 0:32 of vpmaddwd(word(A.at(64*i + 2*k), A.at(64*i + 2*k + 1)), word(B.at(16*k + j), ...))

From here on a word is an operand like any other, which the tile reads in place or from a packed copy.
`lower/algorithms/narrow/` has brought integer products into this form.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import (
    Form,
    at_least_zero,
    expr_of,
    form_of,
    indices_of,
    interval,
    is_linear,
    opaque_indices,
    simplify,
    total,
    variable,
)
from tcdsl.arith.extents import most, pieces, volume
from tcdsl.arith.fold import binary, select, zero
from tcdsl.arith.integers import round_up
from tcdsl.arith.intervals import INTEGERS, Interval, fits, of_operation
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import expand
from tcdsl.ir.dot_instructions import DotInstruction
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import FlatProgram, Group
from tcdsl.ir.nests.values import Dot, Element, Total, Word
from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr, Reduction, Var, rewrite, walk
from tcdsl.ir.types import Type
from tcdsl.lower.layout.flatten import undecided
from tcdsl.schedule.common.operands import operand
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.cpu.ragged import untiled
from tcdsl.schedule.cpu.tiling import best_tiles
from tcdsl.schedule.machines import Cpu
from tcdsl.support.thresholds import Thresholds

_MAX_INDICES_TRIED = 2
_EXACT_IN_FLOAT32 = 1 << 24


def use_dot_instructions(
    program: FlatProgram, cpu: Cpu, instructions: Sequence[DotInstruction], thresholds: Thresholds
) -> FlatProgram:
    def fastest(nest: FlatNest) -> FlatNest:
        if nest.volume < thresholds.dot_min_points or not (choices := list(_choices(_in_integers(nest), instructions))):
            return nest
        cycles, best = min(((_cycles(choice, cpu), choice) for choice in choices), key=lambda pair: pair[0])
        return best if cycles <= thresholds.dot_max_work * _cycles(nest, cpu) else nest

    def changed(step: FlatNest | Group[FlatNest]) -> list[FlatNest | Group[FlatNest]]:
        return [replace(step, body=tuple(map(fastest, step.body))) if isinstance(step, Group) else fastest(step)]

    return replace(program, steps=expand(program.steps, changed))


def _cycles(nest: FlatNest, cpu: Cpu) -> float:
    return best_tiles(typical_nest(nest), cpu)[0].cycles


@dataclass(frozen=True)
class _Factor:
    """`element + shift`. The element has a fill: where it had none, one that makes the factor 0 if there is one."""

    element: Element
    shift: int

    @staticmethod
    def of(expr: Expr) -> _Factor | None:
        shift = 0
        match expr:
            case Binary("+", left, Const(int(value))):
                expr, shift = left, value
        if not isinstance(expr, Cast) or not isinstance(old := expr.operand, Element):
            return None
        cancels = shift and old.type.is_integer and fits((-shift, -shift), old.type)
        fill = old.fill or (Const(-shift, old.type) if cancels else zero(old.type))
        return _Factor(Element(old.array, old.offset, old.bounds, fill, old.type), shift)

    @property
    def limits(self) -> Interval:
        least, greatest = self.element.type.limits
        return least + self.shift, greatest + self.shift

    def under(self, guard: Form) -> _Factor:
        """With the guard as one more bound, if it then is 0 where the guard fails and gains no index."""
        old = self.element
        if not self.is_zero_outside or not indices_of(expr_of(guard)) <= indices_of(old):
            return self
        bounds = tuple(dict.fromkeys([*old.bounds, expr_of(guard)]))
        return _Factor(Element(old.array, old.offset, bounds, old.fill, old.type), self.shift)

    @property
    def is_zero_outside(self) -> bool:
        return isinstance(self.element.fill, Const) and self.element.fill.value + self.shift == 0

    @property
    def bounds(self) -> list[Form]:
        return [form_of(bound) for bound in self.element.bounds]


def _in_integers(nest: FlatNest) -> FlatNest:
    """A float sum of integer products as an int32 one, if no term rounds and the total cannot wrap around."""
    match nest.value:
        case Cast(Binary("*", left, right, Type.INT32)):
            integers = [left, right]
        case Binary("*", Cast(left), Cast(right)) if left.type.is_integer and right.type.is_integer:
            integers = [Cast(left, Type.INT32), Cast(right, Type.INT32)]
        case _:
            return nest
    factors = [factor for factor in map(_Factor.of, integers) if factor and factor.element.type.is_integer]
    if not nest.is_float_sum or len(factors) < 2:
        return nest
    largest = max(map(abs, of_operation("*", [factor.limits for factor in factors], INTEGERS)))
    terms = most(volume(nest.extents[index] for index in nest.reduced))
    if largest > _EXACT_IN_FLOAT32 or largest * terms > Type.INT32.limits[1]:
        return nest
    result = rewrite(nest.result, lambda node: Cast(Total(Type.INT32), node.type) if isinstance(node, Total) else node)
    return replace(nest, value=Binary("*", integers[0], integers[1], Type.INT32), result=result)


def _choices(nest: FlatNest, instructions: Sequence[DotInstruction]) -> Iterator[FlatNest]:
    """For each size of word, the quickest instruction along the indices that leave the fewest parts empty."""
    if nest.reduction is not Reduction.SUM or not (isinstance(nest.value, Binary) and nest.value.op == "*"):
        return
    first, second = map(_Factor.of, nest.value.operands)
    if first is None or second is None:
        return
    tested = {node.array for node in walk(nest.condition) if isinstance(node, Element)}
    if {first.element.array, second.element.array} & tested:  # a word's part must not be an operand of its own too
        return
    fitting = {
        instruction.parts: (instruction, factors)
        for instruction in sorted(instructions, key=lambda instruction: -instruction.operations)
        for factors in ((second, first), (first, second))
        if _takes(instruction, *factors) and instruction.total is nest.value.type
    }
    for instruction, factors in fitting.values():
        splits = (_split(nest, index, instruction, factors) for index in _ranked(nest, factors, instruction.parts))
        yield from [split for split in splits if split][:_MAX_INDICES_TRIED]


def _takes(instruction: DotInstruction, *factors: _Factor) -> bool:
    for factor, part in zip(factors, (instruction.left, instruction.right), strict=True):
        type = factor.element.type
        if not (type.is_integer and part.is_integer):
            if type is not part:
                return False
        elif not fits(factor.limits, part):
            return False
    return True


def _ranked(nest: FlatNest, factors: Sequence[_Factor], parts: int) -> list[str]:
    """The reduced indices that can be split, the likeliest first."""
    forms = [*nest.guards, *(form for f in factors for form in (form_of(f.element.offset), *f.bounds))]
    barred = indices_of(nest.condition).union(untiled(nest), nest.ragged, *map(opaque_indices, forms))
    sources = [operand(factor.element, nest.typical_extents) for factor in factors]
    sources.sort(key=lambda source: -source.distinct(nest.typical_extents))

    def rank(index: str) -> tuple[float, ...]:
        extent = nest.typical_extents[index]
        return (round_up(extent, parts) / extent, *(source.strides[index] != 1 for source in sources), -extent)

    common = [i for i in nest.reduced if i not in barred and all(i in source.strides for source in sources)]
    return sorted(common, key=rank)


def _split(nest: FlatNest, index: str, instruction: DotInstruction, factors: Sequence[_Factor]) -> FlatNest | None:
    """None unless one of the factors is 0 at each of a word's parts that is no term of the sum.

    Those are the parts beyond the index's end, and those where a guard fails. Of floats both have to be, as 0 * inf
    is NaN.
    """
    count, extent = instruction.parts, nest.extents[index]
    extents = {**nest.extents, index: pieces(extent, count)}
    ranges = {name: (0, length - 1) for name, length in extents.items()}
    places = [{index: expr_of(variable(index) * count + part)} for part in range(count)]

    def at_parts(forms: Iterable[Form]) -> list[list[Form]]:
        return [[form_of(simplify(expr_of(form), ranges, place)) for place in places] for form in forms]

    end = -variable(index) + extent - 1
    has_rest = extent % count != 0
    guards = [guard for guard in nest.guards if index in indices_of(expr_of(guard))]
    enough = any if instruction.is_exact else all
    if has_rest and not enough(factor.is_zero_outside for factor in factors):
        return None
    for guard in guards:
        if not enough(f.is_zero_outside and guard in f.bounds for f in factors):
            factors = [factor.under(guard) for factor in factors]
        if not is_linear(guard) or not enough(f.is_zero_outside and guard in f.bounds for f in factors):
            return None
    ends = [_window_end(nest, index, factor) or end for factor in factors]
    if not enough(factor.is_zero_outside and own is end for factor, own in zip(factors, ends, strict=True)):
        ends = [end if factor.is_zero_outside else own for factor, own in zip(factors, ends, strict=True)]

    words = []
    for factor, own, type in zip(factors, ends, (instruction.left, instruction.right), strict=True):
        old = factor.element
        offsets, *bounds = at_parts([form_of(old.offset), *factor.bounds, *([own] if has_rest else [])])
        parts = (
            Element(old.array, expr_of(offset), undecided(tests, ranges), old.fill, old.type)
            for offset, *tests in zip(offsets, *bounds, strict=True)
        )
        words.append(Word(tuple(parts), factor.shift, type))
    # The loops still skip the words in which every part fails a guard.
    loosest = [forms[-1 if guard[Var(index)] > 0 else 0] for guard, forms in zip(guards, at_parts(guards), strict=True)]
    kept = [*(guard for guard in nest.guards if guard not in guards), *map(form_of, undecided(loosest, ranges))]
    if nest.estimate:
        term = _bounded(nest.estimate.term, index, [*guards, *[end] * has_rest])
        terms = (simplify(term, ranges, place) for place in places)
        nest = nest.with_estimated_term(functools.reduce(functools.partial(binary, "+"), terms))
    split = replace(nest, extents=extents, value=Dot(instruction.name, *words), guards=tuple(kept))
    single = {index: expr_of(variable(index) * 0)} if extents[index] == 1 else {}
    return split.reindex({name: n for name, n in extents.items() if name not in single}, single) if single else split


def _bounded(term: Expr, index: str, tests: Sequence[Form]) -> Expr:
    """The term where the tests hold. Elsewhere it is 0, and reads nothing along the index."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Element) or index not in indices_of(node):
            return node
        bounds = tuple(dict.fromkeys([*node.bounds, *map(expr_of, tests)]))
        return Element(node.array, node.offset, bounds, node.fill, node.type)

    return select(conjunction(map(at_least_zero, tests)), rewrite(term, rule), zero(term.type))


def _window_end(nest: FlatNest, index: str, factor: _Factor) -> Form | None:
    """For `k` in `X(i + k)`: a bound that only keeps parts inside X, so that a copy's windows can still overlap."""
    for axis in operand(factor.element, nest.typical_extents).axes:
        if index in axis.weights and axis.is_window(nest.typical_extents):
            along = total(variable(other) * weight for other, weight in axis.weights.items())
            low, high = interval(along, nest.ranges)
            return -along + high if axis.weights[index] > 0 else along - low
    return None
