"""Choose the temporaries' layouts, turn subscripts into offsets, and merge indices that run on in memory.

Y(n, h, w) = X(n, h, w) * S(n)      ->      Y[12*n + w] = X[12*n + w] * S[n]   with w in 0:12
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tcdsl.arith.affine import (
    Form,
    Ranges,
    at_least_zero,
    bounds_of,
    expr_of,
    form_of,
    may_fail,
    opaque_indices,
    slopes,
)
from tcdsl.arith.extents import Extent, typical, volume, widest
from tcdsl.arith.fold import number
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Abort, Array, Repeat
from tcdsl.ir.nests.nest import FlatNest, Nest
from tcdsl.ir.nests.program import FlatProgram, Group, GroupedProgram
from tcdsl.ir.nests.values import Element, converted
from tcdsl.ir.tensor.nodes import Cast, Const, Expr, Padded, Read, Select, rewrite
from tcdsl.ir.types import Type
from tcdsl.lower.common.layouts import laid_out, offset_of_read


def flatten(program: GroupedProgram) -> FlatProgram:
    arrays = laid_out(program)
    # An array has room for its widest turn, but `??` has to see its ends in this one.
    in_a_turn = {name: replace(array, shape=program.arrays[name].shape) for name, array in arrays.items()}
    steps = tuple(_flat_step(step, in_a_turn) for step in program.steps)
    return FlatProgram(program.name, arrays, program.arguments, steps)


def _flat_step(
    step: Nest | Group[Nest] | Abort | Repeat[Nest | Group[Nest]], arrays: Mapping[str, Array]
) -> FlatNest | Group[FlatNest] | Abort | Repeat[FlatNest | Group[FlatNest]]:
    if isinstance(step, Repeat):
        body = tuple(_flat_step(inner, arrays) for inner in step.body)
        return Repeat(step.turn, step.order, body, step.carried, step.rerun_if and _elements(step.rerun_if, arrays, {}))
    if isinstance(step, Abort):
        return step.map(lambda expr: _elements(expr, arrays, {}))
    if isinstance(step, Nest):
        return merge_indices(_flat_nest(step, arrays))
    indices, writes = tuple(step.extents), frozenset(nest.written for nest in step.body)
    members = (replace(_flat_nest(nest, arrays), group_indices=indices, group_writes=writes) for nest in step.body)
    return Group(step.extents, step.run, tuple(map(merge_indices, members)))


def _flat_nest(nest: Nest, arrays: Mapping[str, Array]) -> FlatNest:
    flat = functools.partial(_elements, arrays=arrays, ranges=nest.ranges, is_inside=nest.tile is not None)
    target, value, result, condition = map(flat, (nest.target, nest.value, nest.result, nest.condition))
    assert isinstance(target, Element)
    guards = tuple(form_of(flat(expr_of(guard))) for guard in nest.guards)
    return FlatNest(
        target,
        nest.extents,
        value,
        result,
        nest.reduction,
        nest.reduced,
        guards,
        condition,
        nest.ordered,
        nest.ragged,
        nest.tile,
        nest.rerun and replace(nest.rerun, flag=flat(nest.rerun.flag)),
        is_repeatable=nest.is_repeatable,
        is_compared=nest.is_compared,
        has_no_nans=nest.has_no_nans,
        block=nest.block,
    )


def undecided(bounds: Iterable[Form], ranges: Ranges) -> tuple[Expr, ...]:
    """Those of `bounds` that can be negative."""
    return tuple(dict.fromkeys(expr_of(bound.primitive()) for bound in bounds if may_fail(bound, ranges)))


def _elements(expr: Expr, arrays: Mapping[str, Array], ranges: Ranges, is_inside: bool = False) -> Expr:
    """`is_inside` vouches for all but padded reads."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Read | Padded):
            return node
        array = arrays[node.tensor]
        forms = [form_of(subscript) for subscript in node.subscripts]
        shape = array.shape if isinstance(node, Padded) else map(widest, array.shape)
        bounds = () if is_inside and isinstance(node, Read) else undecided(bounds_of(forms, shape), ranges)
        offset = expr_of(offset_of_read(node, array))
        plain = Element(array.name, offset, bounds, None, array.type)
        return plain if isinstance(node, Read) else with_default(plain, node.default)

    return rewrite(expr, rule)


def with_default(element: Element, default: Expr) -> Expr:
    """`element ?? default`, in the default's type."""
    if not element.bounds:
        return converted(element, default.type)
    if fill := _fill(default, element.type):
        return converted(Element(element.array, element.offset, element.bounds, fill, element.type), default.type)
    inside = conjunction(at_least_zero(form_of(bound)) for bound in element.bounds)
    return Select(inside, converted(element, default.type), default, default.type)


def _fill(default: Expr, type: Type) -> Const | None:
    """`default` as a constant of the array's own type, if that loses nothing."""
    if not isinstance(default, Const):
        return None
    if default.type is type:
        return default
    if default.has_no_bits_set or (type.is_float and math.isinf(default.value)):
        return Const(float(default.value) if type.is_float else False if type is Type.BOOL else 0, type)
    return None


def _forms(nest: FlatNest) -> list[Form]:
    """Every linear form through which the nest sees its indices."""
    forms = list(nest.guards)
    seen: set[Expr] = set()
    pending = [nest.target, nest.value, nest.condition, nest.result]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.type is Type.INDEX and not isinstance(node, Cast):
                forms.append(form_of(node))
            else:
                pending += node.operands
    return forms


def _is_product(value: Extent, a: Extent, b: Extent) -> bool:
    """The typical values rule most out, and cost far less than a product of formulas."""
    return typical(value) == typical(a) * typical(b) and value == a * b


def merge_indices(nest: FlatNest) -> FlatNest:
    """Make one index of each two that every access walks through as one."""
    while not nest.block:
        forms = _forms(nest)
        columns = [slopes(form) for form in forms]
        hidden = frozenset().union(*map(opaque_indices, forms))
        hidden |= frozenset(nest.reduced if nest.is_repeatable else ())
        for outer, inner in itertools.permutations([i for i in nest.free if i not in hidden], 2):
            run = nest.extents[inner]
            is_alike = (outer in nest.reduced) == (inner in nest.reduced)
            if is_alike and all(_is_product(column.get(outer, 0), run, column.get(inner, 0)) for column in columns):
                extents = {**nest.extents, inner: volume([run, nest.extents[outer]])}
                del extents[outer]
                nest = nest.reindex(extents, {outer: number(0)})
                break
        else:
            break
    return nest
