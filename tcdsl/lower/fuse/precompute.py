"""Store the costly parts of a value that many points share.

Y(i) +=! exp(X(i + k)) * W(k)      ->      T(u) = exp(X(u))   Y(i) +=! T(i + k) * W(k)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tcdsl.ir.concrete.program import Array, expand
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import BIT_OPERATORS, Binary, Expr, Padded, Read, reads, walk
from tcdsl.ir.types import Type
from tcdsl.lower.common.parts import Part, replace_outermost
from tcdsl.lower.normalise.hoist import shared_products
from tcdsl.support.thresholds import Thresholds

_MAX_LOOKS = 32  # at parts that could be small only through sliding subscripts; each look walks the part


def precompute(program: NestProgram, thresholds: Thresholds, is_roomy: bool = False) -> NestProgram:
    """If it `is_roomy`, a part with many uses may have any size, as later passes will keep to the budget."""
    arrays = dict(program.arrays)
    largest = max((array.typical_size for array in arrays.values()), default=0)

    def expanded(nest: Nest) -> Iterator[Nest]:
        stored: dict[Expr, Expr] = {}
        max_size = max(largest, nest.volume // thresholds.precompute_large_uses if is_roomy else 0)
        for part in _costly_parts(nest, arrays, max_size, thresholds):
            writer, stored[part.value] = part.store(arrays)
            yield from expanded(writer)
        if stored and nest.estimate:
            nest = nest.with_estimated_term(replace_outermost(nest.estimate.term, stored))
        yield replace(nest, value=replace_outermost(nest.value, stored)) if stored else nest

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _costly_parts(nest: Nest, arrays: Mapping[str, Array], max_size: int, thresholds: Thresholds) -> list[Part]:
    """The largest such parts."""
    parts, seen, pending = [], set(), [nest.value]
    scaled = shared_products(nest, thresholds)
    limit = min(max_size, nest.volume // 4)
    while pending and nest.volume >= thresholds.precompute_min_points:
        node = pending.pop()
        if node in seen or node.type is Type.INDEX or isinstance(node, Read | Padded | Total):
            continue
        seen.add(node)
        is_worth_a_look = len(seen) <= _MAX_LOOKS or nest.points_of(node) <= limit
        if not is_worth_a_look or (part := Part.of(node, nest, arrays)).size > limit:
            pending += node.operands
        elif node.type.is_float:
            is_shared_unpacking = part.size * thresholds.precompute_unpacking_uses <= nest.volume and _unpacks(node)
            if cost(node) >= thresholds.precompute_min_cost or node in scaled or is_shared_unpacking:
                parts.append(part)
    return parts


def _unpacks(value: Expr) -> bool:
    """A packed copy converts an operand's elements, but cannot take their bits apart."""
    return any(isinstance(node, Binary) and node.op in BIT_OPERATORS and reads(node) for node in walk(value))
