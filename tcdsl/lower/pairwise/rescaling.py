"""The small nests that keep a row's statistics up to date from block to block, and the tests that they were sound.

now(i) = max(M(i), lowest)      ratio(i) = exp(before(i) - now(i))      ...      before(i) = now(i)
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tcdsl.arith import fold
from tcdsl.arith.affine import at_least_zero
from tcdsl.arith.extents import size_of
from tcdsl.arith.logic import any_of, conjunction, logical_not
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.values import Total, converted
from tcdsl.ir.tensor.nodes import Call, Const, Expr, Read, Var, reads, rewrite, walk
from tcdsl.lower.common.parts import replace_outermost
from tcdsl.lower.pairwise.claims import is_finite
from tcdsl.lower.pairwise.frame import Frame
from tcdsl.lower.pairwise.running import Earlier, Running, so_far

RATIO = "@ratio"  # the name of their arrays
# A ratio above 1 means that earlier terms were too small, and may have underflowed. Rounding gives less than this.
_MAX_RATIO = 1.01


class Rescaler:
    def __init__(self, frame: Frame, running: Running, totals: Mapping[str, Read]) -> None:
        self.frame, self.running = frame, running
        writers = frame.region.writers
        self.totals = {name: converted(total, writers[name].nest.value.type) for name, total in totals.items()}
        self.present = {x: frame.of_rows(reads(x)[0].tensor, x.type) for x in running.is_scale}
        self.earlier = {x: frame.of_rows(reads(x)[0].tensor, x.type) for x in running.is_scale}
        self._updated: set[Expr] = set()
        self._ratios: dict[Expr, Read] = {}

    def at_present(self, value: Expr) -> Expr:
        return replace_outermost(value, {**self.present, **{Earlier(x): cell for x, cell in self.earlier.items()}})

    def cheaper(self, value: Expr) -> Expr:
        """A shifted exponential is hardly ever above 1, and its overflow only puts its total in doubt."""

        def rule(node: Expr) -> Expr:
            is_shifted = isinstance(node, Call) and node.function == "exp" and {*self.present.values()} & {*reads(node)}
            return Call("low_exp", node.operands, node.type) if is_shifted else node

        return rewrite(value, rule)

    def _statistics(self, name: str) -> list[Expr]:
        return [node.statistic for node in walk(self.running.ratios[name]) if isinstance(node, Earlier)]

    def _for_each_row(self, cell: Read, value: Expr) -> Nest:
        return assignment(cell, self.frame.row_extents(), value)

    def starting(self) -> list[Nest]:
        return [self._for_each_row(cell, fold.zero(cell.type)) for cell in self.earlier.values()]

    def before(self, name: str) -> tuple[list[Nest], Read | None]:
        """What has to run before a member takes a block's terms, and the ratio for its total so far."""
        if (ratio := self.running.ratios.get(name)) is None:
            return [], None
        nests = []
        for statistic in [statistic for statistic in self._statistics(name) if statistic not in self._updated]:
            value = so_far(statistic, self.frame.region, self.totals, self.running.is_scale[statistic])
            nests.append(self._for_each_row(self.present[statistic], value))
            self._updated.add(statistic)
        if ratio not in self._ratios:
            value, type = self.at_present(ratio), ratio.type
            checked = fold.select(fold.binary("<=", value, Const(_MAX_RATIO, type)), value, Const(math.nan, type))
            is_first = fold.binary("==", size_of(self.frame.column_block), fold.number(0))
            self._ratios[ratio] = self.frame.of_rows(RATIO, type)
            nests.append(self._for_each_row(self._ratios[ratio], fold.select(is_first, fold.zero(type), checked)))
        return nests, self._ratios[ratio]

    def ending(self) -> list[Nest]:
        return [self._for_each_row(self.earlier[x], cell) for x, cell in self.present.items()]

    def doubt(self, nest: Nest) -> Expr:
        """Whether a statistic ended as one that the terms would not have survived, or as other than was used."""
        is_nonzero = fold.binary("!=", Total(nest.value.type), fold.zero(nest.value.type))
        doubts = []
        for statistic in self._statistics(nest.written):
            is_bad = logical_not(is_finite(statistic))
            if self.running.is_scale[statistic]:
                is_bad = fold.either(is_bad, fold.binary("==", statistic, fold.zero(statistic.type)))
            has_moved = fold.binary("!=", statistic, self.earlier[statistic])
            doubts += [fold.both(self._may_have_terms(nest), is_bad), fold.both(is_nonzero, has_moved)]
        return any_of(doubts)

    def _may_have_terms(self, nest: Nest) -> Expr:
        """False for a row whose guards each leave out all columns, as the first has under `j < i`."""
        region = self.frame.region
        column, last = Var(region.column), region.extents[region.column] - 1
        guards = [guard for guard in nest.guards if region.is_a_diagonal(guard)]
        return conjunction(at_least_zero(guard.without(column) + max(0, guard[column]) * last) for guard in guards)
