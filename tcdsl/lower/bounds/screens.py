"""Spare a check its walk through ranges from data, by a quicker look that nearly always finds nothing.

    failure min=! ... where i in 0:N, e in Start(i):Start(i + 1), if Column(e) < 0 || Column(e) >= N
    ->  suspect max=! 1 where e in 0:E, if Column(e) < 0 || Column(e) >= N      and the walk only if suspect == 1

This *screen* may find a point that no range holds. The walk then decides.
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import as_expr, typical_volume
from tcdsl.arith.logic import conjuncts
from tcdsl.ir.nests.ragged import LONG_ROW
from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr, Index, Read, Reduction, Statement, reads, rewrite
from tcdsl.ir.types import Type
from tcdsl.lower.common.conversions import compare_integers
from tcdsl.lower.common.exactness import box_around

SUSPECT = Const(1, Type.INT32)  # a vector holds twice as many of these as of points' numbers
_MIN_POINTS = 64  # fewer are not worth a nest


def screen(search: Statement) -> Statement | None:
    """For a search whose ranges are confined, and whose last guard says whether a point fails."""
    path, own = conjuncts(*search.guards[:-1]), frozenset().union(*map(indices_of, search.guards[-1:]))
    if all(indices_of(read) <= own for read in reads(*search.bounds, *path)):
        return None
    box = box_around(search.indices)
    points, rows = (typical_volume(box[i][1] - box[i][0] + 1 for i in side) for side in (own, box.keys() - own))
    if points < _MIN_POINTS:
        return None
    failure = rewrite(search.guards[-1], _narrowed)
    walk = replace(search, reduction=Reduction.MAX, guards=(*search.guards[:-1], failure), value=SUSPECT)
    if points > LONG_ROW * rows:
        return walk
    indices = tuple(Index(name, as_expr(low), as_expr(high + 1)) for name, (low, high) in box.items() if name in own)
    guards = (*(test for test in path if indices_of(test) <= own), failure)
    return replace(walk, indices=indices, guards=guards)


def _narrowed(node: Expr) -> Expr:
    """A test of a subscript in the data's own type, of which a vector holds more."""
    match node:
        case Binary("<" | ">=" as op, Cast(Read() as data, Type.INDEX), Const() as limit) if data.type is Type.INT32:
            return compare_integers(op, data, limit)
    return node
