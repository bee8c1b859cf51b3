"""Cut a region into *sweeps*: regions that need one trip along their columns, and in which no sum runs down the rows.

    attention's gradient      ->      Top, Total and Mixed;   d_Q;   d_K and d_V, with rows and columns swapped

Each sweep computes the tables that it needs again. On a GPU that costs less than shares for thousands of workers would.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Read, Var, substitute
from tcdsl.lower.loops.uses import read_in
from tcdsl.lower.pairwise.region import Kind, Member, MisfitError, Region
from tcdsl.lower.pairwise.running import find_running
from tcdsl.lower.pairwise.search import is_light
from tcdsl.lower.pairwise.storage import trips_of


def sweeps_of(region: Region, arrays: dict[str, Array], room: int) -> list[Region | Nest]:
    """In order, with the nests that run between them. Partial sums may take `room` bytes each."""
    summed = {member.nest.written for member in region.of_kind(Kind.DOWN) if member.nest.reduction}
    forward, turned, merges = list[Member](), list[Member](), list[Nest]()
    for member in region.of_kind(Kind.ACROSS, Kind.ROW, Kind.DOWN):
        nest = member.nest
        if nest.written not in summed:
            forward.append(member)
        elif nest.reduced == (region.row,) and not nest.ordered and read_in([nest]).isdisjoint(summed):
            turned.append(replace(member, kind=Kind.ACROSS))
        else:
            swept = region.column if region.column in nest.reduced else region.row
            partial, merge = _in_parts(member, swept, arrays, room)
            (forward if swept == region.column else turned).append(partial)
            merges.append(merge)
    swapped = replace(region, row=region.column, column=region.row)
    return [*_cut(region, forward), *([_with(swapped, turned)] if turned else []), *merges]


def _in_parts(member: Member, swept: str, arrays: dict[str, Array], room: int) -> tuple[Member, Nest]:
    """A member that reduces only the index `swept`, and the nest that reduces the others of its results."""
    nest, source = member.nest, member.source
    kept = {index: n for index, n in source.extents.items() if swept not in indices_of(member.places[index])}
    if nest.ordered or swept not in nest.reduced or len(kept) != len(source.extents) - 1:
        raise MisfitError
    array = new_temporary(arrays, nest.written, nest.value.type, tuple(kept.values()))
    if array.typical_size * array.type.bytes > room or array.type.stored is not array.type:
        raise MisfitError
    parts = Read(array.name, tuple(map(Var, kept)), array.type)
    cell = substitute(parts, member.places)
    assert isinstance(cell, Read)
    total = Total(array.type)
    partial = replace(nest, target=cell, reduced=(swept,), result=nest.estimate or total)
    reduced = tuple(index for index in source.reduced if index in kept)
    merge = Nest(source.target, kept, parts, source.result_with(total), source.reduction, reduced)
    return Member(Kind.ACROSS, partial, partial, member.places), merge.as_a_map()


def _cut(region: Region, members: Sequence[Member]) -> Iterator[Region | Nest]:
    taken: list[Member] = []
    for member in members:
        is_a_row = member.kind is Kind.ROW
        if taken and not (is_light(member.source) if is_a_row else _takes_one_trip(_with(region, [*taken, member]))):
            yield _with(region, taken)
            taken = []
        if is_a_row and not taken:
            yield member.source
        else:
            taken.append(member)
    if taken:
        yield _with(region, taken)


def _takes_one_trip(sweep: Region) -> bool:
    return not any(trips_of(sweep)[0].values()) or find_running(sweep) is not None


def _with(region: Region, members: Sequence[Member]) -> Region:
    """The region of these members and of the tables that they need. A table follows the results that it reads."""
    kept = list(members)
    for table in reversed(list(region.of_kind(Kind.PAIR))):
        if readers := [at for at, member in enumerate(kept) if table.nest.written in read_in([member.nest])]:
            kept.insert(readers[0], table)
    return replace(region, members=tuple(kept))
