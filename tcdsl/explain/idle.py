"""Guards that do not become loop bounds, so that a nest visits points only to skip them.

Y(i) +=! X(k) where if i*k % 100 == 0      ->      "slow: a guard on i, k leaves about 97% of the points idle, ..."
"""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator

import numpy as np

from tcdsl.arith.affine import at_least_zero, indices_of, solved_for
from tcdsl.arith.extents import at_typical
from tcdsl.arith.logic import conjunction, conjuncts
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import COMPARISONS, CONNECTIVES, Binary, Expr, Select, reads, walk
from tcdsl.reference.expressions import sample
from tcdsl.support.spelling import listed

_SAMPLES = 512
_FEW_POINTS = 1024  # idle or not, these take no time


def idle_points(nest: Nest) -> Iterator[str]:
    if nest.volume < _FEW_POINTS:
        return
    bounds: list[Expr] = []
    tests = [test for test in conjuncts(nest.condition) if not nest.is_outer(test) or not nest.reduced]
    for guard in nest.guards:
        test = at_least_zero(guard)
        looped = indices_of(test).intersection(nest.reduced)
        is_bound = bool(nest.reduced) and all(solved_for(guard, index) for index in looped)
        (bounds if is_bound else tests).append(test)
    on_indices = [test for test in tests if indices_of(test)]
    if (
        on_indices
        and (share := _idle_share(nest, *(at_typical(conjunction(each)) for each in (bounds, on_indices)))) > 0.5
    ):
        yield (
            f"slow: a guard on {_names(nest, *on_indices)} leaves about {min(share, 0.99):.0%} of the points idle, "
            "as it does not become loop bounds"
        )
    for test in tests:
        if nest.reduced and _picks_by_data(test, nest):
            sources = listed(dict.fromkeys(read.tensor for read in reads(test)))
            yield f"slow: a guard picks points by the values of {sources}, so all of {_names(nest, test)} are visited"


def _names(nest: Nest, *tests: Expr) -> str:
    used = frozenset().union(*map(indices_of, tests))
    return ", ".join(index.replace("@", "") for index in nest.extents if index in used)


def _picks_by_data(test: Expr, nest: Nest) -> bool:
    """Whether integers from a tensor are compared with an index, or with others across the whole nest."""
    for node in walk(test):
        if isinstance(node, Binary) and node.op in COMPARISONS and node.left.type.is_integer and reads(node):
            sides = [indices_of(side) for side in node.operands]
            if all(sides) and sides[0] != sides[1]:
                return True
    return False


def _idle_share(nest: Nest, visited: Expr, taken: Expr) -> float:
    """Of a seeded sample of the visited points. A test of data counts as passed."""
    generator = random.Random(0)
    rows = [[generator.randrange(extent) for extent in nest.typical_extents.values()] for _ in range(_SAMPLES)]
    points = dict(zip(nest.extents, np.array(rows).T, strict=True))

    @functools.cache  # lets share their conditions
    def may_hold(test: Expr) -> NDArray:
        if isinstance(test, Binary) and test.op in CONNECTIVES:
            left, right = map(may_hold, test.operands)
            return left & right if test.op == "&&" else left | right
        if isinstance(test, Select) and (chosen := sample(test.condition, points, {})) is not None:
            return np.where(chosen, may_hold(test.then), may_hold(test.otherwise))
        holds = sample(test, points, {})
        return np.ones(_SAMPLES, bool) if holds is None else holds

    return float(np.sum(may_hold(visited) & ~may_hold(taken)) / max(1, np.sum(may_hold(visited))))
