"""Splitting a reduction: workers each reduce a *share* of the terms, and a second nest merges the shares in order.

Y(i) = f(sum over k of X(i, k))      ->      T(s, i) = sum over share s of k of X(i, k)
                                             Y(i) = f(sum over s of T(s, i))
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcdsl.arith.affine import expr_of, scaled, total, variable
from tcdsl.arith.extents import Extent, volume
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Array, row_major
from tcdsl.ir.nests.nest import AnyNest, FlatNest, Nest, assignment, whole_array
from tcdsl.ir.nests.values import Element, Total, converted
from tcdsl.ir.tensor.nodes import Expr, rewrite


def clearing(shares: Array, nest: Nest) -> Nest:
    """The nest that empties the shares, if `nest` is to add to them bit by bit."""
    assert nest.reduction is not None
    return assignment(*whole_array(shares), nest.reduction.identity(shares.type))


def merging(nest: AnyNest, share: Expr, counts: Mapping[str, Extent], left: Mapping[str, Extent]) -> AnyNest:
    """The nest that gives the result of `nest` from its shares. `share` reads one, at indices `counts` and `left`."""
    merged = Total(share.type)
    result = rewrite(nest.result, lambda node: converted(merged, node.type) if isinstance(node, Total) else node)
    merge = replace(nest, extents={**counts, **left}, value=share, result=result, reduced=tuple(counts))
    return replace(merge, guards=(), condition=TRUE, ordered=(), ragged={}).with_estimated_term(share)


def shares_size(nest: FlatNest, count: Extent) -> Extent:
    return count * volume(nest.left_extents.values())


def flat_share(nest: FlatNest, array: str, number: str, order: Sequence[str]) -> Element:
    """Share `number` of a total, in a dense array whose further axes are the left indices in `order`."""
    strides = row_major([1, *(nest.extents[index] for index in order)])
    offset = total(scaled(variable(index), stride) for index, stride in zip([number, *order], strides, strict=True))
    return Element(array, expr_of(offset), (), None, nest.value.type)


def leaving(nest: FlatNest, share: Element) -> FlatNest:
    """The nest that stores its bare total as a share. Which terms are its own is up to the schedule."""
    return replace(nest, target=share, result=Total(share.type))
