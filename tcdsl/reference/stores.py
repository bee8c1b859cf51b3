"""The values of a statement's points, put into its target. Nothing changes until all of them are known.

`max=` with the values [5, 7, 1] at the positions [0, 0, 2] of [6, 6, 6]   ->   [7, 6, 6]
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.tensor.nodes import Reduction, Statement
from tcdsl.ir.types import Type
from tcdsl.reference.conversions import cast

_COMBINE: dict[Reduction, np.ufunc] = {
    Reduction.SUM: np.add,
    Reduction.PRODUCT: np.multiply,
    Reduction.MIN: np.minimum,
    Reduction.MAX: np.maximum,
    Reduction.LOGSUMEXP: np.logaddexp,
    Reduction.ARGMIN: np.minimum,
    Reduction.ARGMAX: np.maximum,
}
_FEW = 8  # sorting the positions costs less than copying a target that has this many times more elements


class Terms(NamedTuple):
    """Some points of a statement, in order."""

    positions: NDArray  # in the flattened target
    values: NDArray
    reduced: Sequence[NDArray]  # the values of the reduced indices


def store(target: NDArray, type: Type, statement: Statement, terms: Iterator[Terms], assigned: NDArray | None) -> None:
    """`assigned` has the positions that a `!` resets, if not all."""
    reduction, flat = statement.reduction, target.reshape(-1)
    touched: NDArray | slice = slice(None)
    if assigned is not None:
        touched = np.unique(assigned)
    elif not statement.reset:
        # So that a turn of a loop does not copy the whole tensor for the slice that it writes.
        head = list(itertools.islice(terms, 2))
        if len(head) == 1 and _FEW * len(head[0].positions) < flat.size:
            touched = np.unique(head[0].positions)
        terms = itertools.chain(head, terms)
    if not isinstance(touched, slice):
        terms = (part._replace(positions=np.searchsorted(touched, part.positions)) for part in terms)

    working = type.double if reduction and type.is_float else type
    new = flat[touched].astype(dtype_of(working))
    if reduction and statement.reset:
        new[:] = reduction.identity(type).value
    if reduction and reduction.gives_index:
        _find_extremes(new, _COMBINE[reduction], terms)
    else:
        for positions, values, _ in terms:
            if reduction:
                _COMBINE[reduction].at(new, positions, cast(values, working))
            else:
                new[positions] = cast(values, working)
    flat[touched] = cast(new, type)


def _find_extremes(found: NDArray, combine: np.ufunc, terms: Iterator[Terms]) -> None:
    """Set each element to the reduced index of its first extreme. `combine` prefers a NaN to any number."""
    seen = np.zeros(found.size, np.bool_)
    best = None
    for positions, values, (index,) in terms:
        best = np.zeros(found.size, values.dtype) if best is None else best
        is_new = ~seen[positions]
        best[positions[is_new]] = values[is_new]
        seen[positions] = True
        before = best[positions]
        combine.at(best, positions, values)
        after = best[positions]
        wins = (is_new | ~_same(before, after)) & _same(values, after)
        elements, first = np.unique(positions[wins], return_index=True)
        found[elements] = index[wins][first].astype(found.dtype)


def _same(a: NDArray, b: NDArray) -> NDArray:
    same: NDArray = (a == b) | (np.isnan(a) & np.isnan(b))
    return same
