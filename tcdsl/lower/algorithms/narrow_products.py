"""Bring a sum of integer products into a form that one of the processor's dot instructions takes.

Each factor becomes a narrow read plus a constant. One that is not may be stored first, if its values are narrow. Or
it gives up an *offset* that is the same for all terms, such as a zero point, or the 128 between int8 and uint8:

    sum of A(i, k) * B(k, j)      ->      S(j) = sum of B(k, j)      (sum of (A(i, k) + 128) * B(k, j)) - 128 * S(j)

All of this is exact, as int32 arithmetic wraps around. `schedule/cpu/dots.py` then puts in the instruction.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import most, volume
from tcdsl.arith.intervals import INTEGERS, Interval, fits, of_node, of_operation
from tcdsl.ir.concrete.program import Array, expand
from tcdsl.ir.dot_instructions import DotInstruction
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr, Padded, Read, Reduction, Unary, Var, walk
from tcdsl.ir.types import Type
from tcdsl.lower.common.parts import Part
from tcdsl.support.thresholds import Thresholds

_INT = Type.INT32
_ZERO = fold.zero(_INT)
_TERM_COST = 2  # a multiplication or a conversion, and an addition
_MAX_FACTORS = 8  # repeated squaring makes exponentially many


def narrow_products(
    program: NestProgram, instructions: Sequence[DotInstruction], thresholds: Thresholds
) -> NestProgram:
    arrays = dict(program.arrays)
    exact = [instruction for instruction in instructions if instruction.is_exact]

    def expanded(nest: Nest) -> Iterator[Nest]:
        product = _product(nest) if exact and nest.volume >= thresholds.dot_min_points else None
        if product:
            options = [option for each in exact for option in _options(product, each, arrays, thresholds)]
            if options and (best := min(options, key=lambda option: option.work)).work <= _plain_work(
                product, thresholds
            ):
                yield from _rewritten(product, best, arrays)
                return
        yield nest

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


@dataclass(frozen=True)
class _Product:
    """The nest's total is `scale` times the sum of the two factors' product, in int32."""

    nest: Nest
    factors: tuple[Expr, Expr]
    scale: Expr


def _product(nest: Nest) -> _Product | None:
    type = nest.value.type
    if nest.reduction is not Reduction.SUM or not nest.reduced or not type.is_integer or nest.ragged:
        return None
    terms = most(volume(nest.extents[index] for index in nest.reduced))
    if type.bits > _INT.bits and not fits(of_operation("*", [(0, terms), _range(nest.value)], INTEGERS), _INT):
        return None
    every = list(itertools.islice(_factors(nest.value), _MAX_FACTORS + 1))
    inner = sorted((f for f in every if not nest.is_outer(f)), key=lambda factor: len(indices_of(factor)))
    while len(inner) > 2:  # a factor joins one that has all its indices
        host = next((n for n, other in enumerate(inner) if n and indices_of(inner[0]) <= indices_of(other)), None)
        if host is None:
            return None
        inner[host] = _arithmetic("*", inner[host], inner[0])
        del inner[0]
    if len(every) > _MAX_FACTORS or len(inner) < 2:
        return None
    if not indices_of(inner[0]).intersection(indices_of(inner[1]), nest.reduced):
        return None
    scale = functools.reduce(functools.partial(_arithmetic, "*"), [Const(1, _INT), *filter(nest.is_outer, every)])
    return _Product(nest, (inner[0], inner[1]), scale)


def _factors(expr: Expr) -> Iterator[Expr]:
    match expr := _uncast(expr):
        case Binary("*", left, right, type) if type is not Type.INDEX:
            yield from _factors(left)
            yield from _factors(right)
        case Unary("-", inner, type) if type is not Type.INDEX:
            yield Const(-1, _INT)
            yield from _factors(inner)
        case _:
            yield expr


def _uncast(expr: Expr) -> Expr:
    """Without the conversions that keep its low 32 bits."""
    while isinstance(expr, Cast) and expr.operand.type.is_integer and expr.type.bits >= _INT.bits:
        expr = expr.operand
    return expr


def _arithmetic(op: str, left: Expr, right: Expr) -> Expr:
    return fold.binary(op, fold.cast(left, _INT), fold.cast(right, _INT))


def _range(root: Expr) -> Interval:
    """Holds every value of an integer expression."""
    known: dict[Expr, Interval] = {}
    for node in walk(root):
        if node.type.is_float:
            continue
        span: Interval | None = None
        match node:
            case Const(value):
                span = int(value), int(value)
            case Cast(operand):
                span = known.get(operand)
            case Padded(_, _, element, default) if not element.is_float:
                span = INTEGERS.hull(*element.limits, *known[default])
            case Unary("-", operand):
                span = -known[operand][1], -known[operand][0]
            case Binary("+" | "-" as op, left, right):
                span = of_operation(op, [known[left], known[right]], INTEGERS)
            case Binary("/" | "%", _, divisor) if known[divisor][0] <= 0 <= known[divisor][1]:
                pass  # the rules for intervals leave out a divisor of 0
            case _ if node.type is not Type.BOOL:
                span = of_node(node, known.__getitem__, INTEGERS)
        known[node] = span if span and fits(span, node.type) else node.type.limits
    return known[root]


@dataclass(frozen=True)
class _Reading:
    """A factor as `narrow + shift + offset`, of which the instruction gets the first two."""

    factor: Expr
    narrow: Expr
    shift: int
    offset: Expr
    stored: Part | None = None  # what puts `narrow` in an array, unless it is a read


def _readings(nest: Nest, factor: Expr, part: Type, arrays: Mapping[str, Array]) -> Iterator[_Reading]:
    """The ways to fit a factor into parts of this type."""
    for core, offset in dict.fromkeys([_without_offset(nest, factor), (factor, _ZERO)]):
        read = _as_read(core)
        low, high = read.type.limits if read else _range(core)
        wanted = int(offset.value) if isinstance(offset, Const) else 0
        for shift in dict.fromkeys([wanted, 0, part.limits[0] - low]):
            if fits((low + shift, high + shift), part):
                rest = _arithmetic("-", offset, fold.cast(fold.number(shift), _INT))
                if read:
                    yield _Reading(factor, read, shift, rest)
                else:
                    narrow = fold.cast(_arithmetic("+", core, fold.cast(fold.number(shift), _INT)), part)
                    yield _Reading(factor, narrow, 0, rest, Part.of(narrow, nest, arrays))


def _without_offset(nest: Nest, factor: Expr) -> tuple[Expr, Expr]:
    match factor:
        case Binary("+" | "-" as op, left, right, type) if type is not Type.INDEX and nest.is_outer(right):
            core, offset = _without_offset(nest, _uncast(left))
            return core, _arithmetic(op, offset, right)
        case Binary("+", left, right, type) if type is not Type.INDEX and nest.is_outer(left):
            return _without_offset(nest, Binary("+", right, left, type))
    return factor, _ZERO


def _as_read(core: Expr) -> Expr | None:
    """A read in its array's own type, with a constant for any padding."""
    match core:
        case Read(_, _, type) if type.is_integer:
            return core
        case Padded(tensor, subscripts, element, Const() as default) if element.is_integer and fits(
            _range(default), element
        ):
            return Padded(tensor, subscripts, element, fold.cast(default, element), element)
    return None


@dataclass(frozen=True)
class _Option:
    work: float  # in operations on one lane
    first: _Reading
    second: _Reading


def _options(
    product: _Product, instruction: DotInstruction, arrays: Mapping[str, Array], thresholds: Thresholds
) -> Iterator[_Option]:
    nest = product.nest
    for left, right in product.factors, product.factors[::-1]:
        for pair in itertools.product(
            _readings(nest, left, instruction.left, arrays), _readings(nest, right, instruction.right, arrays)
        ):
            work = nest.volume * instruction.operations / instruction.parts
            for own, other in pair, pair[::-1]:
                work += nest.points_of(own.narrow) * bool(own.shift) / instruction.parts
                if own.stored:
                    work += own.stored.size * (cost(own.narrow) + thresholds.dot_store_cost)
                if own.offset is not _ZERO:
                    work += nest.count(_indices_of_sum(nest, other.factor)) * thresholds.dot_sum_cost
            yield _Option(work, *pair)


def _plain_work(product: _Product, thresholds: Thresholds) -> float:
    nest = product.nest
    work = nest.volume * _TERM_COST + sum(nest.points_of(factor) * cost(factor) for factor in product.factors)
    return work * thresholds.dot_max_cycles


def _indices_of_sum(nest: Nest, term: Expr) -> list[str]:
    used = indices_of(term) | indices_of(nest.taken)
    return [index for index in nest.extents if index in used or index in nest.reduced]


def _rewritten(product: _Product, option: _Option, arrays: dict[str, Array]) -> Iterator[Nest]:
    """The sum of (a + p) * (b + q) is that of a * b, plus q times that of a, plus p times that of b + q."""
    nest, narrowed = product.nest, []
    for reading in option.first, option.second:
        narrow = reading.narrow
        if reading.stored:
            writer, narrow = reading.stored.store(arrays)
            yield writer
        narrowed.append(_arithmetic("+", narrow, Const(reading.shift, _INT)))
    total: Expr = Total(_INT)
    second = _arithmetic("+", narrowed[1], option.second.offset)
    for offset, term in (option.second.offset, narrowed[0]), (option.first.offset, second):
        if offset is not _ZERO:
            writer = _sum(nest, term, arrays)
            yield writer
            total = _arithmetic("+", total, _arithmetic("*", offset, writer.target))
    result = nest.result_with(fold.cast(_arithmetic("*", total, product.scale), nest.value.type))
    yield replace(nest, value=_arithmetic("*", *narrowed), result=result)


def _sum(nest: Nest, term: Expr, arrays: dict[str, Array]) -> Nest:
    """Sums another term over the same points, into a new array."""
    extents = {index: nest.extents[index] for index in _indices_of_sum(nest, term)}
    left = [index for index in extents if index not in nest.reduced]
    array = new_temporary(arrays, nest.written, _INT, tuple(extents[index] for index in left))
    target = Read(array.name, tuple(map(Var, left)), _INT)
    return replace(nest, target=target, extents=extents, value=term, result=Total(_INT), ordered=())
