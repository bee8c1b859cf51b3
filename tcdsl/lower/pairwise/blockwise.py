"""The pass: find the regions that gain from blocks of pairs, and write each with its check and its plain form.

attention's seven nests      ->      the blocks, with diagonals and running statistics
                                     a check of what those rely on, and a rerun with neither
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import Size, typical_count, typical_volume
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.ir.tensor.nodes import Call, reads, walk
from tcdsl.lower.loops.uses import Step, arrays_used, loops_in, written_in
from tcdsl.lower.pairwise.blocking import choose_blocking, visited_pairs
from tcdsl.lower.pairwise.frame import Frame
from tcdsl.lower.pairwise.masks import under_its_guards
from tcdsl.lower.pairwise.region import Kind, Region, argument_bytes
from tcdsl.lower.pairwise.reruns import checked
from tcdsl.lower.pairwise.running import find_running
from tcdsl.lower.pairwise.search import find_region
from tcdsl.lower.pairwise.skipping import Skipping, find_skipping
from tcdsl.lower.pairwise.writer import Method, RegionWriter
from tcdsl.support.thresholds import Thresholds

_MAX_VISITED = 0.9  # of the pairs; if more are left, skipping does not pay for its checks
_MAX_DEPTH = 256  # terms of a pair, beyond which a plain matrix product's cache blocking is faster


def block_pairs(program: LoopedProgram, lanes: int, thresholds: Thresholds) -> LoopedProgram:
    steps, arrays = list(program.steps), dict(program.arrays)
    tried: set[str] = set()
    while seed := next((s for s in steps if isinstance(s, Nest) and s.reduced and s.written not in tried), None):
        tried.add(seed.written)
        for row, column in _sides(seed, arrays, thresholds):
            own = dict(arrays)
            if (region := find_region(steps, own, seed, row, column)) and (
                written := _written(region, own, {loop.turn.name for loop in loops_in(steps)}, lanes, thresholds)
            ):
                steps = [*region.before, *written, *region.after]
                tried |= written_in(written)
                used = {*arrays_used(steps), *program.arguments}
                arrays = {name: array for name, array in own.items() if name in used}
                break
    return replace(program, steps=tuple(steps), arrays=arrays)


def _sides(seed: Nest, arrays: Mapping[str, Array], thresholds: Thresholds) -> Iterator[tuple[int, int]]:
    """The axes of a reduction's target that could be a table's rows and columns: no operand has both."""
    if seed.count(seed.reduced) < thresholds.pairs_min_depth or seed.count(seed.left) < thresholds.pairs_min_points:
        return
    shape, indices = arrays[seed.written].shape, [indices_of(subscript) for subscript in seed.target.subscripts]
    operands = [indices_of(read) for read in reads(seed.value) if not indices_of(read).isdisjoint(seed.reduced)]
    long = [axis for axis, side in enumerate(shape) if typical_count(side) >= thresholds.pairs_min_side]
    for row, column in itertools.permutations([axis for axis in long if len(indices[axis]) == 1], 2):
        kinds = {(indices[row] <= operand, indices[column] <= operand) for operand in operands}
        if {(True, False), (False, True)} <= kinds and (True, True) not in kinds:
            yield row, column


def _written(
    region: Region, arrays: dict[str, Array], loops: set[str], lanes: int, thresholds: Thresholds
) -> list[Step] | None:
    if not any(member.nest.reduction for member in region.of_kind(Kind.ACROSS, Kind.DOWN)):
        return None
    region = replace(region, members=tuple(replace(m, nest=under_its_guards(m.nest, region)) for m in region.members))
    skipping = find_skipping(region, arrays)
    blocking = choose_blocking(region, skipping.diagonals, arrays, lanes, thresholds)
    visited = visited_pairs(region, skipping.diagonals, blocking.rows) / visited_pairs(region, (), blocking.rows)
    is_fixed = not any(isinstance(extent, Size) for extent in region.extents.values())
    if is_fixed and visited > _MAX_VISITED:
        skipping = Skipping()
    if not visited or not _gains(region, skipping, thresholds):
        return None
    may_keep = _room_to_keep(region, arrays, thresholds) // (blocking.rows * region.columns)
    method = Method(skipping, find_running(region), may_keep, may_multiply_by_zero=True)
    writer = RegionWriter(Frame(region, blocking, skipping.diagonals, arrays, loops), method)
    steps = writer.steps()
    return [*steps, *checked(writer.frame, writer.claims)] if writer.claims else steps


def _room_to_keep(region: Region, arrays: Mapping[str, Array], thresholds: Thresholds) -> int:
    """For each worker. With a run-time count of columns, only the arguments that grow with it make room."""
    columns = region.extents[region.column]
    if not isinstance(columns, Size):
        return argument_bytes(arrays) // 2 + thresholds.pairs_kept_bytes
    growing = {name: array for name, array in arrays.items() if columns in array.shape}
    return argument_bytes(growing) // 2 + min(0, thresholds.pairs_kept_bytes)


def _gains(region: Region, skipping: Skipping, thresholds: Thresholds) -> bool:
    """Over groups and panels, which are as fast for a small table, and need not transpose one that is stored."""
    terms = [member.nest.value for member in region.of_kind(Kind.ACROSS, Kind.DOWN)]
    has_exponentials = any(isinstance(node, Call) and node.function in ("exp", "exp2") for node in walk(*terms))
    is_stored = any(member.nest.reduction is None for member in region.of_kind(Kind.DOWN))
    depth = max(typical_volume(region.own_extents(member.nest).values()) for member in region.of_kind(Kind.PAIR))
    is_long = region.columns >= thresholds.pairs_min_columns and depth <= min(region.rows, _MAX_DEPTH)
    return bool(skipping.diagonals) or (has_exponentials and is_long and not is_stored) or thresholds.pairs_always
