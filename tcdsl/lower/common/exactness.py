"""Which index arithmetic is exact, so that passes may rearrange it, and which is so *large* that it may wrap around.

    i * 6364136223846793005      is large
    i*M + j                      is exact, on the condition that N*M stays below 2^52, if these are run-time sizes

A product of different sizes counts points or elements, so no call that could finish breaks such a condition.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tcdsl.arith import fold
from tcdsl.arith.affine import form_of, interval
from tcdsl.arith.extents import Extent, Range, Size, has_a_square, has_sizes, most
from tcdsl.arith.intervals import Interval
from tcdsl.arith.knowledge import Knowledge
from tcdsl.ir.tensor.nodes import Cast, Expr, Index, Statement, Var, walk
from tcdsl.ir.types import Type

# The passes subtract such numbers from one another, and the last vector's lanes run on past a range.
LARGEST_EXACT = 1 << 52
_MAX_WEIGHT = 1 << 20  # times a count of points, which may then be up to 2^32; a greater factor is that of a hash


@dataclass(frozen=True)
class Exactness:
    known: Knowledge  # from constant ranges alone
    large: frozenset[Expr]
    conditions: tuple[Size, ...]  # each must be 0 or more


def exactness(statement: Statement, may_assume: bool = True) -> Exactness:
    """Unless it `may_assume` them, it has no conditions."""
    known = Knowledge.of_ranges(_constant_box(statement.indices))
    nodes = list(walk(*statement.expressions))
    # A cast holds data, of which nothing is assumed.
    large = [n for n in nodes if n.type is Type.INDEX and not isinstance(n, Cast) and _is_large(known.interval(n))]
    if not large or not may_assume or not has_sizes(*statement.bounds, *large):
        return Exactness(known, frozenset(large), ())
    ranges, in_bounds = box_around(statement.indices), set(walk(*statement.bounds))
    conditions: dict[Extent, None] = {}
    for node in list(large):
        low, high = interval(form_of(node), ranges)
        ends = [end for end in (-low, high) if most(end) > LARGEST_EXACT]
        is_counted = node in in_bounds or isinstance(node, Var)  # a loop runs that far
        if all(isinstance(e, Size) and e.typical <= LARGEST_EXACT and (is_counted or _is_count(e)) for e in ends):
            large.remove(node)
            conditions.update(dict.fromkeys(LARGEST_EXACT - end for end in ends))
    return Exactness(known, frozenset(large), tuple(size for size in conditions if isinstance(size, Size)))


def box_around(indices: Sequence[Index]) -> dict[str, Range]:
    """A range for each index that depends on no other. It holds if no bound is large."""
    ranges: dict[str, Range] = {}
    for index in indices:
        ranges[index.name] = interval(form_of(index.start), ranges)[0], interval(form_of(index.stop), ranges)[1] - 1
    return ranges


def _constant_box(indices: Sequence[Index]) -> list[Index]:
    """From `k in 0:n` itself, Knowledge would conclude that `n` is positive."""
    box: list[Index] = []
    for index in indices:
        known = Knowledge.of_ranges(box)
        start, stop = known.interval(index.start)[0], known.interval(index.stop)[1]
        box.append(Index(index.name, fold.number(start), fold.number(stop)))
    return box


def _is_large(span: Interval) -> bool:
    return max(-span[0], span[1]) > LARGEST_EXACT


def _is_count(size: Size) -> bool:
    """Whether its factors are small, and no symbol is multiplied by itself."""

    def combine(op: str, a: int, b: int) -> int:
        return a * b if op == "*" else a if op == "/" else a + b

    weight: int = size.fold(int.__abs__, lambda _: 1, combine)
    return weight <= _MAX_WEIGHT and not has_a_square(size)
