"""The pass for a GPU: each sweep of a region becomes a launch, in which a thread block takes a block of rows.

attention's seven nests      ->      the blocks, with diagonals and running statistics
                                     the blocks again, each of which ends at once unless it is in doubt
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tcdsl.arith.extents import typical_volume
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.concrete.program import Array, Repeat
from tcdsl.ir.nests.nest import HeldBlock, Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.ir.nests.values import half_factors
from tcdsl.ir.tensor.nodes import COMPARISONS, Binary, Call, Const, Reduction, walk
from tcdsl.ir.types import Type
from tcdsl.lower.loops.uses import Loop, Step
from tcdsl.lower.pairwise.blocking import Blocking, visited_pairs
from tcdsl.lower.pairwise.blockwise import depth_of, has_exponentials, rewrite_regions, simplified, worthwhile_skipping
from tcdsl.lower.pairwise.frame import Frame
from tcdsl.lower.pairwise.region import Kind, Member, MisfitError, Region, argument_bytes
from tcdsl.lower.pairwise.reruns import checked_by_each_block
from tcdsl.lower.pairwise.running import find_running
from tcdsl.lower.pairwise.skipping import Skipping, find_skipping
from tcdsl.lower.pairwise.sweeps import sweeps_of
from tcdsl.lower.pairwise.writer import Method, RegionWriter
from tcdsl.support.precision import Precision
from tcdsl.support.thresholds import Thresholds

_MAX_PLAIN_DEPTH = 128  # with more terms for a pair, storing the table is a small part of two plain matrix products
_MAX_DEPTH = 256  # beyond it, only tiles fit whose threads load too much for each multiply-add
_PARTS_ARGUMENTS = 2  # the memory that a sweep's partial sums may take, in units of the arguments


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    resident: Callable[[Loop, Mapping[str, Array]], int]  # how many of a loop's blocks fit on a multiprocessor


def block_pairs_for_gpu(
    program: LoopedProgram, card: Card, precision: Precision, thresholds: Thresholds
) -> LoopedProgram:
    def write(region: Region, arrays: dict[str, Array], loops: set[str]) -> list[Step] | None:
        try:
            return _Sweeps(arrays, loops, card, precision is Precision.FAST, thresholds).steps(simplified(region))
        except MisfitError:
            return None

    return rewrite_regions(program, thresholds, write)


@dataclass(frozen=True)
class _Draft:
    """A sweep in blocks of one shape, with the arrays and the names of loops that there would then be."""

    steps: list[Step]
    arrays: dict[str, Array]
    loops: set[str]
    resident: int


@dataclass(frozen=True)
class _Sweeps:
    arrays: dict[str, Array]
    loops: set[str]
    card: Card
    is_fast: bool
    thresholds: Thresholds

    def steps(self, region: Region) -> list[Step]:
        room = _PARTS_ARGUMENTS * argument_bytes(self.arrays) + self.thresholds.pairs_share_bytes
        parts = sweeps_of(region, self.arrays, room)
        sweeps = [part for part in parts if isinstance(part, Region)]
        if not all(_suits_a_tile(member, sweep) for sweep in sweeps for member in sweep.members):
            raise MisfitError
        skippings = [find_skipping(sweep, self.arrays) for sweep in sweeps]
        if not self.thresholds.pairs_always and not self._gains(region, sweeps, skippings):
            raise MisfitError
        half_type = next(filter(None, (half_factors(m.nest.value) for m in region.of_kind(Kind.PAIR))), None)
        is_quick = self.is_fast and not _compares_exponentials(region)
        steps: list[Step] = []
        for part in parts:
            steps += [part] if isinstance(part, Nest) else self._fitted(part, skippings.pop(0), half_type, is_quick)
        return steps

    def _workers(self, sweep: Region, rows: int) -> int:
        return typical_volume(sweep.extents[index] for index in sweep.batch) * ceil_div(sweep.rows, rows)

    def _gains(self, region: Region, sweeps: list[Region], skippings: list[Skipping]) -> bool:
        """Over separate products, which can split their sums to fill the card, and lose little on a small table."""
        thresholds = self.thresholds
        fewest_rows = min(rows for rows, _ in thresholds.gpu_pairs_blocks)
        is_busy = all(2 * self._workers(sweep, fewest_rows) >= self.card.multiprocessors for sweep in sweeps)
        if not is_busy or region.pairs < thresholds.gpu_pairs_min_points or depth_of(region) > _MAX_DEPTH:
            return False
        is_stored = any(member.nest.reduction is None for member in region.of_kind(Kind.DOWN))
        is_dear = has_exponentials(region) or (depth_of(region) <= _MAX_PLAIN_DEPTH and len(sweeps) == 1)
        return any(skipping.diagonals for skipping in skippings) or (is_dear and not is_stored)

    def _fitted(self, sweep: Region, skipping: Skipping, half_type: Type | None, has_quick_exp: bool) -> list[Step]:
        """With the most rows that fit and fill the card, and if it can, so that two blocks share a multiprocessor."""
        shapes, held = self.thresholds.gpu_pairs_blocks, HeldBlock(sweep.row, sweep.column, half_type)
        filling = [shape for shape in shapes if self._workers(sweep, shape[0]) >= self.card.multiprocessors]
        shapes = (*filling, *(shape for shape in reversed(shapes) if shape not in filling))
        for rows, alike in itertools.groupby(shapes, lambda shape: shape[0]):
            fitting: list[_Draft] = []
            for _, columns in alike:
                blocking = Blocking(rows, rows, columns, (), None, held, self.is_fast, has_quick_exp)
                draft = self._draft(sweep, blocking, skipping)
                if draft.resident > 1:
                    return self._adopted(draft)
                fitting += [draft] if draft.resident else []
            if fitting:
                return self._adopted(fitting[0])
        raise MisfitError

    def _draft(self, sweep: Region, blocking: Blocking, skipping: Skipping) -> _Draft:
        arrays, loops = dict(self.arrays), set(self.loops)
        steps = _written(sweep, blocking, skipping, arrays, loops)
        fast, *reruns = [self.card.resident(step, arrays) for step in steps if isinstance(step, Repeat)]
        return _Draft(steps, arrays, loops, fast if all(reruns) else 0)

    def _adopted(self, draft: _Draft) -> list[Step]:
        self.arrays.update(draft.arrays)
        self.loops.update(draft.loops)
        return draft.steps


def _compares_exponentials(region: Region) -> bool:
    """Or takes their extreme. They may then meet an `exp` of the same number that is computed outside the terms."""
    nests = [member.nest for member in region.members]
    nodes = walk(*(root for nest in nests for root in nest.inputs))
    tests = [node for node in nodes if isinstance(node, Binary) and node.op in COMPARISONS and not _is_a_bound(node)]
    extremes = [nest.value for nest in nests if nest.reduction in (Reduction.MAX, Reduction.MIN)]
    return any(isinstance(node, Call) and node.function == "exp" for node in walk(*tests, *extremes))


def _is_a_bound(test: Binary) -> bool:
    """Whether it compares a constant with what is no difference or ratio, and so does not look for a tie."""
    parts = walk(test, into=lambda node: () if isinstance(node, Call) and node.function == "exp" else node.operands)
    is_relative = any(isinstance(part, Binary) and part.op in ("+", "-", "/") for part in parts)
    return any(isinstance(side, Const) for side in test.operands) and not is_relative


def _suits_a_tile(member: Member, sweep: Region) -> bool:
    """Whether it is a map of pairs or a product of matrices: all that registers can hold."""
    nest, own = member.nest, sweep.own_extents(member.nest)
    if member.kind is Kind.ROW or not own:
        return not nest.ordered
    (index, extent), *others = own.items()
    is_in_place = (index in nest.reduced) == (member.kind is Kind.PAIR) and member.kind is not Kind.DOWN
    return is_in_place and not others and isinstance(extent, int) and extent > 0


def _written(
    sweep: Region, blocking: Blocking, skipping: Skipping, arrays: dict[str, Array], loops: set[str]
) -> list[Step]:
    if not visited_pairs(sweep, skipping.diagonals, blocking.rows):
        raise MisfitError
    skipping = worthwhile_skipping(sweep, skipping, blocking.rows)
    members = (replace(m, nest=m.nest.as_written()) if m.kind is Kind.ROW else m for m in sweep.members)
    sweep = replace(sweep, members=tuple(members))
    has_halves = blocking.held is not None and blocking.held.half_type is not None
    method = Method(
        skipping, find_running(sweep), may_multiply_by_zero=True, may_split=has_halves and not blocking.may_round
    )
    writer = RegionWriter(Frame(sweep, blocking, skipping.diagonals, arrays, loops), method)
    *fills, loop = writer.steps()
    assert isinstance(loop, Repeat)
    return [*fills, *(checked_by_each_block(writer.frame, loop, writer.claims) if writer.claims else [loop])]
