"""Bring a sum of integer products into a form that one of the processor's dot instructions takes.

Each factor becomes a narrow read plus a constant. One that is not may be stored first, if its values are narrow. Or
it gives up an *offset* that is the same for all terms, such as a zero point, or the 128 between int8 and uint8:

    sum of A(i, k) * B(k, j)      ->      S(j) = sum of B(k, j)      (sum of (A(i, k) + 128) * B(k, j)) - 128 * S(j)

All of this is exact, as int32 arithmetic wraps around. `schedule/cpu/dots.py` then puts in the instruction.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith import fold
from tcdsl.arith.affine import form_of, indices_of, is_linear
from tcdsl.arith.intervals import fits
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Array, expand
from tcdsl.ir.dot_instructions import DotInstruction
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Const, Expr, Padded, Read, Reduction, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.narrow.integers import INT, ZERO, in_int32, value_range
from tcdsl.lower.algorithms.narrow.products import Product, is_int32_sum, products, term_by_term, without_offset
from tcdsl.lower.common.parts import Part
from tcdsl.support.thresholds import Thresholds

_MAX_TERMS = 4  # in a row such as a*b + c*d, each of which becomes a nest
_TERM_COST = 2  # a multiplication and an addition
_GATHERED_COST = 0.25  # at each point, for a factor that is read through data and so cannot be packed


def narrow_products(
    program: NestProgram, instructions: Sequence[DotInstruction], thresholds: Thresholds
) -> NestProgram:
    arrays = dict(program.arrays)
    exact = [instruction for instruction in instructions if instruction.is_exact]
    maps: dict[str, Nest] = {}

    def narrowed(nest: Nest, depth: int = 1) -> list[Nest] | None:
        """None unless each product in the sum gains."""
        if depth < _MAX_TERMS and (terms := term_by_term(nest, arrays)):
            first = narrowed(terms[0], depth + 1)
            return [*first, *second] if first and (second := narrowed(terms[1], depth + 1)) else None
        ways = products(nest, arrays, maps)
        options = [option for way in ways for each in exact for option in _options(way, each, arrays, thresholds)]
        best = min(options, key=lambda option: option.work, default=None)
        return (
            _rewritten(best, arrays) if best and best.work <= thresholds.dot_max_work * _plain_work(ways[0]) else None
        )

    def expanded(nest: Nest) -> list[Nest]:
        nonlocal maps
        # A formula holds only until what it reads is written, which may be by the very nest that would use it.
        maps = {name: own for name, own in maps.items() if nest.written not in (name, *_arrays_read(own))}
        nests, taken = None, len(arrays)
        if exact and is_int32_sum(nest) and nest.volume >= thresholds.dot_min_points and not (nests := narrowed(nest)):
            for name in list(arrays)[taken:]:
                del arrays[name]
        if _is_a_formula(nest, arrays):
            maps[nest.written] = nest
        return nests or [nest]

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _arrays_read(nest: Nest) -> set[str]:
    return {read.tensor for read in reads(*nest.inputs)}


def _is_a_formula(nest: Nest, arrays: Mapping[str, Array]) -> bool:
    """Whether the nest is a map of integers that gives each element of its target from other arrays."""
    if nest.reduction or not nest.target.type.is_integer or not nest.always_stores:
        return False
    indices = [subscript.name if isinstance(subscript, Var) else "" for subscript in nest.target.subscripts]
    covers = (
        sorted(indices) == sorted(nest.extents) and tuple(map(nest.extents.get, indices)) == arrays[nest.written].shape
    )
    return covers and nest.written not in _arrays_read(nest)


@dataclass(frozen=True)
class _Reading:
    """A factor as `narrow + shift + offset`, of which the instruction gets the first two."""

    narrow: Expr
    shift: int
    offset: Expr
    stored: Part | None = None  # what puts `narrow` in an array, unless it is read where it is


def _readings(nest: Nest, factor: Expr, part: Type, arrays: Mapping[str, Array]) -> Iterator[_Reading]:
    """The ways to fit a factor into parts of this type."""
    for core, offset in dict.fromkeys([without_offset(nest, factor), (factor, ZERO)]):
        read = _as_read(core)
        low, high = read.type.limits if read else value_range(core)
        wanted = int(offset.value) if isinstance(offset, Const) else 0
        for shift in dict.fromkeys([wanted, 0, part.limits[0] - low]):
            if not fits((low + shift, high + shift), part):
                continue
            rest = in_int32("-", offset, shift)
            if read:
                yield _Reading(read, shift, rest)
            if read is None or _is_gathered(read):
                narrow = fold.cast(in_int32("+", core, shift), part)
                yield _Reading(narrow, 0, rest, Part.of(narrow, nest, arrays))


def _as_read(core: Expr) -> Expr | None:
    """A read in its array's own type, with a constant for any padding."""
    match core:
        case Read(_, _, type) if type.is_integer:
            return core
        case Padded(tensor, subscripts, element, Const() as default, type) if element.is_integer:
            if fits(value_range(default), element) and fits(element.limits, type):
                return Padded(tensor, subscripts, element, fold.cast(default, element), element)
    return None


def _is_gathered(read: Expr) -> bool:
    return not all(is_linear(form_of(subscript)) for subscript in read.operands if subscript.type is Type.INDEX)


@dataclass(frozen=True)
class _Option:
    work: float  # in operations on one lane
    product: Product
    readings: tuple[_Reading, _Reading]


def _options(
    product: Product, instruction: DotInstruction, arrays: Mapping[str, Array], thresholds: Thresholds
) -> Iterator[_Option]:
    nest = product.nest

    def work_of(own: _Reading, other: _Reading) -> float:
        changes = bool(own.shift) + (own.narrow.type.bits < instruction.left.bits)
        work = nest.points_of(own.narrow) * changes / instruction.parts
        if own.stored:
            work += own.stored.size * (cost(own.narrow) + thresholds.dot_store_cost)
        elif _is_gathered(own.narrow):
            work += nest.volume * _GATHERED_COST
        if own.offset is not ZERO:
            steps = _steps_of_a_sum(nest, indices_of(other.narrow) | indices_of(other.offset))
            work += sum(map(nest.count, steps)) * thresholds.dot_sum_cost
        return work

    for left, right in product.factors, product.factors[::-1]:
        for first, second in itertools.product(
            _readings(nest, left, instruction.left, arrays), _readings(nest, right, instruction.right, arrays)
        ):
            work = nest.volume * instruction.operations / instruction.parts
            yield _Option(work + work_of(first, second) + work_of(second, first), product, (first, second))


def _plain_work(product: Product) -> float:
    nest = product.nest
    return nest.volume * _TERM_COST + sum(nest.points_of(factor) * cost(factor) for factor in product.factors)


def _rewritten(option: _Option, arrays: dict[str, Array]) -> list[Nest]:
    """The sum of (a + p) * (b + q) is that of a * b, plus q times that of a, plus p times that of b + q."""
    nest, before, narrowed = option.product.nest, [], []
    for reading in option.readings:
        narrow = reading.narrow
        if reading.stored:
            writer, narrow = reading.stored.store(arrays)
            before.append(writer)
        narrowed.append(in_int32("+", narrow, reading.shift))
    (a, b), (p, q) = narrowed, (reading.offset for reading in option.readings)
    total: Expr = Total(INT)
    for offset, term in (q, a), (p, in_int32("+", b, q)):
        if offset is not ZERO:
            before += _sum(nest, term, arrays)
            total = in_int32("+", total, in_int32("*", offset, before[-1].target))
    result = nest.result_with(fold.cast(in_int32("*", total, option.product.scale), nest.value.type))
    return [*before, replace(nest, value=in_int32("*", a, b), result=result)]


def _steps_of_a_sum(nest: Nest, used: frozenset[str]) -> list[frozenset[str]]:
    """The indices of each nest that sums a term with these over the nest's points.

    Reduced indices that no guard has go first: a filter is summed over its channels once, not for every border pixel.
    """
    tested = indices_of(nest.taken)
    if nest.taken is TRUE or tested.issuperset(nest.reduced):
        return [used.union(tested, nest.reduced)]
    untested = frozenset(nest.reduced) - tested
    return [used | untested, used - untested | tested]


def _sum(nest: Nest, term: Expr, arrays: dict[str, Array]) -> list[Nest]:
    """The last of these leaves the sum of another term, over the same points, in a new array."""
    *_, last = steps = _steps_of_a_sum(nest, indices_of(term))
    sums = []
    for indices in steps:
        extents = {index: extent for index, extent in nest.extents.items() if index in indices}
        reduced = tuple(i for i in nest.reduced if i in indices and (indices is last or i not in last))
        left = [index for index in extents if index not in reduced]
        array = new_temporary(arrays, nest.written, INT, tuple(extents[index] for index in left))
        target = Read(array.name, tuple(map(Var, left)), INT)
        own = Nest(target, extents, term, Total(INT), Reduction.SUM, reduced)
        sums.append(replace(own, guards=nest.guards, condition=nest.condition).as_a_map() if indices is last else own)
        term = target
    return sums
