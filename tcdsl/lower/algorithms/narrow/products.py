"""The ways to see an integer sum as one of products of two factors.

3 * A(i, k) * M(k) * B(k, j)      ->      3 times the sum of (A(i, k) * M(k)) * B(k, j)
((X(i + k) ?? z) - z) * W(k)      ->      also (X(i + k) - z) * W(k), under a guard that keeps i + k inside X
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tcdsl.arith import fold
from tcdsl.arith.affine import bounds_of, form_of, indices_of, is_linear, may_fail, simplify
from tcdsl.arith.extents import most, volume
from tcdsl.arith.intervals import INTEGERS, fits, of_operation
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Binary, Const, Expr, Padded, Read, Reduction, Unary, Var, variables
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.narrow.integers import INT, ZERO, in_int32, uncast, value_range

_MAX_FACTORS = 8  # repeated squaring makes exponentially many


@dataclass(frozen=True)
class Product:
    """The nest's total is `scale` times the sum of the two factors' product, in int32."""

    nest: Nest
    factors: tuple[Expr, ...]
    scale: Expr


def is_int32_sum(nest: Nest) -> bool:
    """Whether it is a sum of integers whose total follows from its low 32 bits."""
    type = nest.value.type
    if nest.reduction is not Reduction.SUM or not nest.reduced or not type.is_integer or nest.ragged:
        return False
    terms = most(volume(nest.extents[index] for index in nest.reduced))
    return type.bits <= INT.bits or fits(of_operation("*", [(0, terms), value_range(nest.value)], INTEGERS), INT)


def term_by_term(nest: Nest, arrays: dict[str, Array]) -> tuple[Nest, Nest] | None:
    """A sum of `a + b` as one of `a`, into a new array, and one of `b`."""
    match uncast(nest.value):
        case Binary("+" | "-" as op, left, right, type) if type is not Type.INDEX:
            array = new_temporary(arrays, nest.written, INT, tuple(nest.left_extents.values()))
            target = Read(array.name, tuple(map(Var, nest.left)), INT)
            first = replace(nest, target=target, value=fold.cast(left, INT), result=Total(INT), ordered=())
            result = nest.result_with(fold.cast(in_int32(op, target, Total(INT)), nest.value.type))
            return first, replace(nest, value=fold.cast(right, INT), result=result)
    return None


def products(nest: Nest, arrays: Mapping[str, Array], maps: Mapping[str, Nest]) -> list[Product]:
    """`maps` has the arrays whose every element is still what the formula of one map gives."""
    if (written := _as_written(nest)) is None:
        return []
    opened = written
    for side in range(len(written.factors)):
        opened = _opened(opened, side, arrays, maps)
    return [written] if opened.factors == written.factors else [written, opened]


def _as_written(nest: Nest) -> Product | None:
    every = list(itertools.islice(_factors(nest.value), _MAX_FACTORS + 1))
    inner = sorted((f for f in every if not nest.is_outer(f)), key=lambda factor: len(indices_of(factor)))
    while len(inner) > 2:  # a factor joins one that has all its indices
        first = inner.pop(0)
        host = next((n for n, other in enumerate(inner) if indices_of(first) <= indices_of(other)), None)
        if host is None:
            return None
        inner[host] = in_int32("*", inner[host], first)
    if len(every) > _MAX_FACTORS or len(inner) < 2:
        return None
    if not indices_of(inner[0]).intersection(indices_of(inner[1]), nest.reduced):
        return None
    scale = functools.reduce(functools.partial(in_int32, "*"), [Const(1, INT), *filter(nest.is_outer, every)])
    return Product(nest, tuple(inner), scale)


def _factors(expr: Expr) -> Iterator[Expr]:
    match expr := uncast(expr):
        case Binary("*", left, right, type) if type is not Type.INDEX:
            yield from _factors(left)
            yield from _factors(right)
        case Unary("-", inner, type) if type is not Type.INDEX:
            yield Const(-1, INT)
            yield from _factors(inner)
        case _:
            yield expr


def without_offset(nest: Nest, factor: Expr) -> tuple[Expr, Expr]:
    """The factor as a sum of two, of which the second is the same for all terms."""
    match factor:
        case Binary("+" | "-" as op, left, right, type) if type is not Type.INDEX and nest.is_outer(right):
            core, offset = without_offset(nest, uncast(left))
            return core, in_int32(op, offset, right)
        case Binary("+", left, right, type) if type is not Type.INDEX and nest.is_outer(left):
            return without_offset(nest, Binary("+", right, left, type))
    return factor, ZERO


def _opened(product: Product, side: int, arrays: Mapping[str, Array], maps: Mapping[str, Nest]) -> Product:
    """With guards in place of padding that makes this factor 0, and a wide array's formula in place of its read."""
    nest = product.nest
    core, offset = without_offset(nest, product.factors[side])
    if isinstance(core, Padded) and core.element.is_integer and _cancel(core.default, offset):
        forms = [form_of(subscript) for subscript in core.subscripts]
        bounds = bounds_of(forms, arrays[core.tensor].shape)
        guards = [bound.primitive() for bound in bounds if may_fail(bound, nest.ranges)]
        if all(map(is_linear, guards)) and fits(core.element.limits, core.type):
            nest = replace(nest, guards=tuple(dict.fromkeys([*nest.guards, *guards])))
            core = Read(core.tensor, core.subscripts, core.element)
    if isinstance(core, Read) and core.type.bits >= INT.bits and (writer := maps.get(core.tensor)):
        places = dict(zip(variables(writer.target), core.subscripts, strict=True))
        core = uncast(simplify(writer.result_with(writer.value), nest.ranges, places))
    elif nest is product.nest:
        return product
    factors = [uncast(in_int32("+", core, offset)) if n == side else old for n, old in enumerate(product.factors)]
    return Product(nest, tuple(factors), product.scale)


def _cancel(default: Expr, offset: Expr) -> bool:
    return in_int32("+", default, offset) is ZERO or offset is in_int32("-", ZERO, default)
