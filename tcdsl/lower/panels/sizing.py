"""How many rows a sweep takes at a time, and what it then costs.

logits of 8,192 x 50,257 from 768 features      ->      1,024 rows, which pay for fetching the weights again
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tcdsl.arith.extents import Extent, Size, maximum, minimum, product, widest
from tcdsl.arith.integers import ceil_div, even_piece
from tcdsl.ir.nests.nest import Nest
from tcdsl.lower.loops.uses import value_cost
from tcdsl.lower.panels.boxes import Demand, Part, Spans
from tcdsl.lower.panels.budget import Budget, Probe
from tcdsl.lower.panels.sweeps import Sweep

# In the units of `ir/nests/cost.py`, of which a core gets through about 32 in a cycle.
_BYTE_COST = 16  # of an operand that is fetched, and perhaps packed, again for each panel
_TRIP_COST = 36  # of storing an element of a panel and reading it again, which took 0.3 ns on Zen 3
_MAX_OVERHEAD = 0.02
_MAX_REDUNDANCY = 8  # times the cost of its tables, for a sweep that computes some of them again in each turn
MAX_GROUP_TERMS = 127  # for each element of a table; a nest with more needs the large blocks of a whole panel
_GROUP_OPERAND_BYTES = 1 << 18  # of what a panel's columns read and write, which a group goes through for each block
_TILE_ROWS = 16  # a block of many rows is a multiple of this, unless it divides the extent


@dataclass(frozen=True)
class Sizing:
    """Costs are those at `probe`. Panels of single rows may take `stretch` times their room."""

    demand: Demand
    budget: Budget
    probe: Probe
    stretch: float

    def fits(self, extents: Sequence[Extent], panels: Iterable[Part]) -> bool:
        ones = [1] * len(extents)
        smallest = [(self._shape(part, ones), self.demand.arrays[part.array].type.bytes) for part in panels]
        return all(
            sum(math.prod(map(probe, shape)) * size for shape, size in smallest)
            <= self.stretch * self.budget.room(probe)
            for probe in self.budget.probes
        )

    def panel_cost(self, extents: Sequence[Extent], panels: list[Part]) -> float:
        """That of computing each whole table once for each of its panels."""
        if not self.fits(extents, panels):
            return math.inf
        return sum(self._table_cost(part.array) for part in panels)

    def _table_cost(self, name: str) -> int:
        return sum(self._work(nest, {}, ()) for nest in self.demand.tables.writers[name])

    def is_cheap(self, tables: Sequence[str], cost: int = _TRIP_COST) -> bool:
        """Whether they cost no more than this together, for each element of the largest."""
        elements = max(self.probe.elements(self.demand.arrays[name]) for name in tables)
        return sum(map(self._table_cost, tables)) <= cost * elements

    def gain(self, sweep: Sweep) -> float:
        """Over each member's computing its own tables."""
        once = self.panel_cost(sweep.extents, self.demand.panels(sweep.needs))
        if once == math.inf or self._redundant_cost(sweep) > _MAX_REDUNDANCY * once:
            return -math.inf
        apart = (name for member in sweep.members for name in {part.array for part in member.needs})
        return sum(self._table_cost(name) for name in apart if name in self.demand.tables) - self._cost(sweep)

    def _cost(self, sweep: Sweep) -> float:
        """All that it takes beyond its members' own arithmetic."""
        blocks, turns = self._turns(sweep)
        wait = self.budget.thresholds.panel_wait_cost
        work = sum(self._work(nest, spans, blocks) + wait for nest, spans in self._producers(sweep))
        fetched = sum(self._bytes(part, blocks) for part in self._stored(sweep))
        return turns * (work + _BYTE_COST * fetched)

    def _redundant_cost(self, sweep: Sweep) -> int:
        """That of the nests which lack a dimension, and so compute the same again in other turns."""
        blocks, turns = self._turns(sweep)
        lacking = [
            (n, spans) for n, spans in self._producers(sweep) if len({s[0] for s in spans.values()}) < len(blocks)
        ]
        return turns * sum(self._work(nest, spans, blocks) for nest, spans in lacking)

    def _turns(self, sweep: Sweep) -> tuple[list[int], int]:
        extents = list(map(self.probe, sweep.extents))
        blocks = list(map(min, extents, map(self.probe, self.blocks(sweep))))
        return blocks, math.prod(map(ceil_div, extents, blocks))

    def blocks(self, sweep: Sweep, workers: int = 1) -> list[Extent]:
        """A dimension is cut only if the least block of each before it leaves no room for all of it."""
        panels, count = self.demand.panels(sweep.needs), len(sweep.extents)
        least = [self._least(sweep, panels, dimension) for dimension in range(count - 1)] + [1]
        sizes = []
        for dimension, extent in enumerate(map(widest, sweep.extents)):
            row = self._row_bytes(panels, [*least[:dimension], 1, *map(widest, sweep.extents[dimension + 1 :])])
            if fixed := self.budget.thresholds.panel_rows:
                sizes.append(minimum(fixed, maximum(extent, 1)))
            elif isinstance(row, Size) or isinstance(extent, Size):
                sizes.append(maximum(least[dimension], self.budget.room_at_run_time // maximum(row * workers, 1)))
            else:
                most = max(least[dimension], min(map(self.budget.room, self.budget.probes)) // (row * workers))
                wanted = max(self._efficient(sweep, dimension), self.budget.thresholds.panel_cached_bytes // row)
                sizes.append(_even(extent, min(most, wanted), most))
        return sizes

    def blocks_for_groups(self, sweep: Sweep) -> Iterator[list[Extent]]:
        """Blocks that are far too large to store: a few thousand columns, if a group can cut the rows, and all."""
        panels = self.demand.panels(sweep.needs)
        largest = max(self.probe.elements(self.demand.arrays[part.array]) for part in panels)
        nests = [nest for nest, _ in self._producers(sweep)] + [member.nest for member in sweep.members]
        if len(sweep.extents) > 1 or any(self._points(nest) > MAX_GROUP_TERMS * largest for nest in nests):
            return
        if any(member.maximum for member in sweep.members):
            return
        [extent], most = sweep.extents, self.budget.thresholds.panel_group_columns
        if most and sweep.finished.keys().isdisjoint(part.array for part in sweep.needs):
            column = sum(self._bytes(part, [1]) for part in self._stored(sweep) if any(part.box))
            size = min(most, max(most // 8, _GROUP_OPERAND_BYTES // max(1, column)))
            yield [_even(extent, size, 2 * size) if isinstance(extent, int) else size]
        yield [extent]

    def _points(self, nest: Nest) -> int:
        return math.prod(map(self.probe, nest.extents.values()))

    def _row_bytes(self, panels: Iterable[Part], blocks: Sequence[Extent]) -> Extent:
        arrays = self.demand.arrays
        return sum(product(self._shape(part, blocks)) * arrays[part.array].type.bytes for part in panels)

    def _shape(self, part: Part, blocks: Sequence[Extent]) -> list[Extent]:
        """Only one axis for each dimension counts as cut, so that the size grows no faster than a block."""
        shape, seen = [], set()
        for span, side in zip(part.box, self.demand.arrays[part.array].shape, strict=True):
            is_cut = span is not None and span.dimension not in seen
            shape.append(span.length(blocks[span.dimension]) + span.step - 1 if span and is_cut else widest(side))
            seen.add(span and span.dimension)
        return shape

    def _least(self, sweep: Sweep, panels: list[Part], dimension: int) -> int:
        """As many rows as are efficient, but no more than a square block has."""
        smallest, power = self._row_bytes(panels, [1] * len(sweep.extents)), 1 / len(sweep.extents)
        side = min((self.budget.room(probe) / probe(smallest)) ** power for probe in self.budget.probes)
        return max(1, min(self._efficient(sweep, dimension), int(side), self.probe(sweep.extents[dimension])))

    def _efficient(self, sweep: Sweep, dimension: int) -> int:
        """The rows that pay for fetching or computing again what all of them share."""
        blocks = [1 if other == dimension else self.probe(extent) for other, extent in enumerate(sweep.extents)]
        own, shared = 1, 0
        for nest, spans in [*self._producers(sweep), *((member.nest, member.spans) for member in sweep.members)]:
            if any(span.dimension == dimension for span in spans.values()):
                own += self._work(nest, spans, blocks)
            else:
                shared += self._work(nest, spans, blocks)
        for part in self._stored(sweep):
            if not any(span and span.dimension == dimension for span in part.box):
                shared += _BYTE_COST * self._bytes(part, blocks)
        return max(1, math.ceil(shared / (_MAX_OVERHEAD * own)))

    def _producers(self, sweep: Sweep) -> Iterator[tuple[Nest, Spans]]:
        return (writer for part in self.demand.panels(sweep.needs) for writer in self.demand.writers(part))

    def _stored(self, sweep: Sweep) -> Iterator[Part]:
        """What each turn fetches of other arrays. A total is both read and written."""
        yield from (part for part in sweep.needs if part.array not in self.demand.tables)
        for member in sweep.members:
            yield from [self.demand.part(member.nest.target, member.nest, member.spans)] * (1 + member.accumulates)

    def _bytes(self, part: Part, blocks: Sequence[int]) -> int:
        array = self.demand.arrays[part.array]
        sides = zip(part.box, array.shape, strict=True)
        lengths = (span.length(blocks[span.dimension]) if span else side for span, side in sides)
        return math.prod(map(self.probe, lengths)) * array.type.bytes

    def _work(self, nest: Nest, spans: Spans, blocks: Sequence[int]) -> int:
        cut = {index: span.length(blocks[span.dimension]) for index, span in spans.items()}
        return math.prod(map(self.probe, {**nest.extents, **cut}.values())) * (1 + value_cost(nest.value))


def _even(extent: int, wanted: int, most: int) -> int:
    """A size near `wanted`. One that divides the extent gives every turn the same code."""
    count = ceil_div(extent, wanted)
    near = sorted(range(ceil_div(2 * count, 3), min(3 * count // 2, count + 4096) + 1), key=lambda n: abs(n - count))
    dividing = (extent // n for n in near[:8192] if extent % n == 0 and extent // n <= most)
    size = even_piece(extent, wanted)
    return next(dividing, size - size % _TILE_ROWS if size > 4 * _TILE_ROWS else size)
