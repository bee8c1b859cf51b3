"""The loops around a region's blocks, and the arrays of one worker.

    T(h, i, j) = f(i, j)      ->      for j in 0:96, i in 0:64:  T'(j, i) = f(64*i'block + i, 96*j'trip + j)

A worker's arrays have the rows innermost, so lanes run along the rows. Then no reduction crosses the lanes, and what
belongs to a column is broadcast from where it lies, with no packed copy. A short last block of rows is computed whole.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tcdsl.arith.affine import Form, expr_of, indices_of, variable
from tcdsl.arith.extents import Extent, Turn, as_expr, maximum, minimum, most, new_turn, pieces, size_of, turns_in
from tcdsl.ir.concrete.program import Array, Order, Repeat, Role, row_major
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.tensor.nodes import Expr, Read, Var
from tcdsl.ir.types import Type
from tcdsl.lower.loops.uses import Loop, Step, arrays_used, written_in
from tcdsl.lower.pairwise.blocking import Blocking, column_limits, column_range
from tcdsl.lower.pairwise.region import Region

# Subscripts of a worker's arrays: the row and column within the block, and the column within the trip.
_ROW, _COLUMN, _TRIP_COLUMN = Var("@row"), Var("@column"), Var("@trip")
TRIP = "trip"  # ends the name of a loop over blocks of columns
_ALIASING_BYTES = 256  # rows that lie a multiple of this apart would use a quarter of the first-level cache's sets
_LINE_BYTES = 64


class Frame:
    def __init__(
        self,
        region: Region,
        blocking: Blocking,
        diagonals: Sequence[Form],
        arrays: dict[str, Array],
        loop_names: set[str],
    ) -> None:
        self.region, self.blocking, self.arrays, self.loop_names = region, blocking, arrays, loop_names
        self._held: set[str] = set()  # the worker's arrays
        self.batch = {index: self._turn(index, "", region.extents[index]) for index in region.batch}
        blocks = pieces(region.extents[region.row], blocking.rows)
        self.slot = self._turn(region.row, "share", blocking.slots) if (blocking.slots or 1) != 1 else None
        self.slot_number: Extent = size_of(self.slot) if self.slot else 0
        # Slots take turns, so that each gets long and short rows of a triangle.
        slots = blocking.slots or 1
        self.row_block = self._turn(region.row, "block", pieces(blocks - self.slot_number, slots))
        self.first_row = (size_of(self.row_block) * slots + self.slot_number) * blocking.rows
        rows = region.extents[region.row]
        is_even = rows % blocking.rows == 0
        self.real_rows = blocking.rows if is_even else minimum(blocking.rows, rows - self.first_row)
        # A run-time count may be 1, as when a key cache grows, and a whole block would then take many times as long.
        vectors = pieces(self.real_rows, blocking.row_step) * blocking.row_step
        is_whole = isinstance(rows, int) or blocking.row_step >= blocking.rows
        self._padded_rows = blocking.rows if is_whole else minimum(blocking.rows, vectors)

        start, stop = column_range(region, diagonals, self.first_row, blocking.rows)
        starts, stops = column_limits(region, diagonals, self.first_row, blocking.rows)
        widths = [width for a in starts for b in stops if not turns_in(width := b - a)]
        self.longest_trip = maximum(1, minimum(region.extents[region.column], *widths))
        self.column_block = self._turn(region.column, TRIP, pieces(stop - start, blocking.columns))
        self._passed = size_of(self.column_block) * blocking.columns
        self.first_column = start + self._passed
        if isinstance(stop - start, int) and (
            most(stop - start) <= blocking.columns or (stop - start) % blocking.columns == 0
        ):
            self.block_columns = minimum(stop - start, blocking.columns)
        else:
            self.block_columns = minimum(blocking.columns, stop - self.first_column)

    def _turn(self, index: str, role: str, count: Extent | None) -> Turn:
        name = index.partition("'")[0] + "'" + role
        while name in self.loop_names:
            name += "'"
        self.loop_names.add(name)
        return new_turn(name, 0, count or 0)

    def _private(self, like: str, type: Type, sides: Mapping[Var, Extent]) -> Read:
        rows = self.blocking.rows
        pitch = rows + (_LINE_BYTES // type.bytes if sides and rows * type.bytes % _ALIASING_BYTES == 0 else 0)
        shape = (*sides.values(), pitch)
        name = fresh_name(like, self.arrays)
        self.arrays[name] = Array(name, type, shape, Role.PRIVATE, row_major(shape))
        self._held.add(name)
        return Read(name, (*sides, _ROW), type)

    def of_rows(self, like: str, type: Type, extents: Mapping[str, Extent] | None = None) -> Read:
        """A new array with an element for each row of the block, and each point of `extents`."""
        return self._private(like, type, {Var(index): extent for index, extent in (extents or {}).items()})

    def of_pairs(self, like: str, type: Type, is_for_a_trip: bool) -> Read:
        sides = {_TRIP_COLUMN: self.longest_trip} if is_for_a_trip else {_COLUMN: self.blocking.columns}
        return self._private(like, type, sides)

    def placed(self, nest: Nest, is_padded: bool = True) -> Nest:
        """The nest for one block. A worker's own array gets rows past the last too, whose reads are masked off."""
        region = self.region
        row, column = variable(region.row), variable(region.column)
        values: dict[str, Expr] = {index: size_of(turn) for index, turn in self.batch.items()}
        values |= {region.row: expr_of(row + self.first_row), region.column: expr_of(column + self.first_column)}
        values |= {_ROW.name: Var(region.row), _COLUMN.name: Var(region.column)}
        values[_TRIP_COLUMN.name] = expr_of(column + self._passed)
        is_whole = is_padded and self.arrays[nest.written].role is Role.PRIVATE
        sides = {region.column: self.block_columns, region.row: self._padded_rows if is_whole else self.real_rows}
        extents = region.own_extents(nest) | {index: side for index, side in sides.items() if index in nest.extents}
        values |= {index: as_expr(0) for index, extent in extents.items() if extent == 1 and index not in values}
        if self.blocking.held and not self._held.isdisjoint(arrays_used([nest])):
            nest = replace(nest, block=nest.block or self.blocking.held)
        return nest.reindex(extents, values)

    def row_extents(self, *values: Expr, own: Mapping[str, Extent] | None = None) -> dict[str, Extent]:
        """Those of a nest over the block's rows."""
        used = frozenset().union(*map(indices_of, values))
        kept = {index: extent for index, extent in (own or {}).items() if index in used}
        return {**kept, self.region.row: self.region.extents[self.region.row]}

    def _loop(self, turn: Turn, order: Order, body: Iterable[Step], local: Collection[str] = ()) -> Loop:
        steps = tuple(body)
        written = written_in(steps)
        shared = {name for name in written if self.arrays[name].role is not Role.PRIVATE or name in local}
        return Repeat(turn, order, steps, frozenset(shared))

    def trip(self, body: Sequence[Step], carried: Collection[str]) -> Loop:
        return self._loop(self.column_block, Order.UP, body, carried)

    def rerun(self, body: Sequence[Step], is_needed: Expr) -> Loop:
        return replace(self._loop(self._turn("again", "", 1), Order.UP, body), rerun_if=is_needed)

    def around(self, start: Sequence[Step], block: Sequence[Step]) -> Loop:
        """The parallel loop. A worker runs `start` once for each chunk, and `block` for each of its blocks of rows."""
        steps = list(block)
        for index in self.blocking.in_order:
            steps = [self._loop(self.batch[index], Order.UP, steps)]
        loop = self._loop(self.row_block, Order.ANY if self.blocking.slots is None else Order.UP, steps)
        steps = [*start, loop]
        spread = [turn for index, turn in self.batch.items() if index not in self.blocking.in_order]
        if self.blocking.slots == 1 and not spread:
            spread = [self._turn("alone", "", 1)]
        for turn in reversed([*spread, *filter(None, [self.slot])]):
            steps = [loop := self._loop(turn, Order.ANY, steps)]
        return loop
