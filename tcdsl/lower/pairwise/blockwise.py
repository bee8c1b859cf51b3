"""The pass: find the regions that gain from blocks of pairs, and write each with its check and its plain form.

attention's seven nests      ->      the blocks, with diagonals and running statistics
                                     a check of what those rely on, and a rerun with neither
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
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
    return rewrite_regions(program, thresholds, functools.partial(_written, lanes=lanes, thresholds=thresholds))


def rewrite_regions(
    program: LoopedProgram,
    thresholds: Thresholds,
    write: Callable[[Region, dict[str, Array], set[str]], list[Step] | None],
) -> LoopedProgram:
    """`write` also gets the arrays and the names of the loops, to add its own. None leaves a region alone."""
    steps, arrays = list(program.steps), dict(program.arrays)
    tried: set[str] = set()
    while seed := next((s for s in steps if isinstance(s, Nest) and s.reduced and s.written not in tried), None):
        tried.add(seed.written)
        for row, column in _sides(seed, arrays, thresholds):
            own = dict(arrays)
            region = find_region(steps, own, seed, row, column)
            if not region or not any(member.nest.reduction for member in region.of_kind(Kind.ACROSS, Kind.DOWN)):
                continue
            if written := write(region, own, {loop.turn.name for loop in loops_in(steps)}):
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
    region = simplified(region)
    skipping = find_skipping(region, arrays)
    blocking = choose_blocking(region, skipping.diagonals, arrays, lanes, thresholds)
    skipping = worthwhile_skipping(region, skipping, blocking.rows)
    if not visited_pairs(region, skipping.diagonals, blocking.rows) or not _gains(region, skipping, thresholds):
        return None
    may_keep = _room_to_keep(region, arrays, thresholds) // (blocking.rows * region.columns)
    method = Method(skipping, find_running(region), may_keep, may_multiply_by_zero=True)
    writer = RegionWriter(Frame(region, blocking, skipping.diagonals, arrays, loops), method)
    steps = writer.steps()
    return [*steps, *checked(writer.frame, writer.claims)] if writer.claims else steps


def simplified(region: Region) -> Region:
    return replace(region, members=tuple(replace(m, nest=under_its_guards(m.nest, region)) for m in region.members))


def worthwhile_skipping(region: Region, skipping: Skipping, rows: int) -> Skipping:
    visited = visited_pairs(region, skipping.diagonals, rows) / visited_pairs(region, (), rows)
    is_fixed = not any(isinstance(extent, Size) for extent in region.extents.values())
    return Skipping() if is_fixed and visited > _MAX_VISITED else skipping


def has_exponentials(region: Region) -> bool:
    terms = [member.nest.value for member in region.of_kind(Kind.ACROSS, Kind.DOWN)]
    return any(isinstance(node, Call) and node.function in ("exp", "exp2") for node in walk(*terms))


def depth_of(region: Region) -> int:
    """The most terms that a table has for one pair."""
    return max(typical_volume(region.own_extents(member.nest).values()) for member in region.of_kind(Kind.PAIR))


def _room_to_keep(region: Region, arrays: Mapping[str, Array], thresholds: Thresholds) -> int:
    """For each worker. With a run-time count of columns, only the arguments that grow with it make room."""
    columns = region.extents[region.column]
    if not isinstance(columns, Size):
        return argument_bytes(arrays) // 2 + thresholds.pairs_kept_bytes
    growing = {name: array for name, array in arrays.items() if columns in array.shape}
    return argument_bytes(growing) // 2 + min(0, thresholds.pairs_kept_bytes)


def _gains(region: Region, skipping: Skipping, thresholds: Thresholds) -> bool:
    """Over groups and panels, which are as fast for a small table, and need not transpose one that is stored."""
    is_stored = any(member.nest.reduction is None for member in region.of_kind(Kind.DOWN))
    is_long = region.columns >= thresholds.pairs_min_columns and depth_of(region) <= min(region.rows, _MAX_DEPTH)
    return (
        bool(skipping.diagonals) or (has_exponentials(region) and is_long and not is_stored) or thresholds.pairs_always
    )
