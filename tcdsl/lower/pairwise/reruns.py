"""Check a region's claims, and run it again in a plain form where one fails.

    failed = whether any V(j, f) is not finite      failed'2 = whether any row is in doubt
    again if failed || failed'2 { for each block of rows { again if failed || a row of it is in doubt { ... } } }

A sum down the rows cannot take one block back, so with one of those all blocks run again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.extents import Extent
from tcdsl.arith.logic import any_of, conjunction
from tcdsl.ir.concrete.program import Array, Role
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Const, Expr, Read, Reduction
from tcdsl.ir.types import Type
from tcdsl.lower.loops.uses import Loop, Step
from tcdsl.lower.pairwise.claims import Claim
from tcdsl.lower.pairwise.frame import Frame
from tcdsl.lower.pairwise.region import Kind, Region
from tcdsl.lower.pairwise.skipping import find_skipping
from tcdsl.lower.pairwise.writer import Method, RegionWriter


def checked(fast: Frame, claims: Sequence[Claim]) -> list[Step]:
    """The steps that follow those which were written in the frame `fast`."""
    writer, checks = _plain_writer(fast, set(Kind)), _checks(claims, fast.arrays)
    is_whole = any(fast.region.of_kind(Kind.DOWN))
    steps = writer.steps() if is_whole else [_blocks_in_doubt(writer, checks)]
    return [*checks, writer.frame.rerun(steps, _failed(checks))]


def checked_by_each_block(fast: Frame, claims: Sequence[Claim]) -> list[Step]:
    """For a GPU's sweep, whose host must not wait to learn the outcome. Its tables keep the bits of other sweeps'."""
    writer, checks = _plain_writer(fast, {Kind.ACROSS}), _checks(claims, fast.arrays)
    return [*(nest for nest in checks if not _is_of_rows(nest, fast.region)), _blocks_in_doubt(writer, checks)]


def _plain_writer(fast: Frame, as_written: Collection[Kind]) -> RegionWriter:
    region, arrays = fast.region, fast.arrays
    members = tuple(
        replace(m, nest=m.nest.as_written(), source=m.source.as_written()) if m.kind in as_written else m
        for m in region.members
    )
    region = replace(region, members=members)
    skipping = find_skipping(region, arrays, may_claim=False)
    blocking = replace(fast.blocking, row_step=fast.blocking.rows)  # whole blocks take half the code
    frame = Frame(region, blocking, skipping.diagonals, arrays, fast.loop_names)
    return RegionWriter(frame, Method(skipping))


def _checks(claims: Sequence[Claim], arrays: dict[str, Array]) -> list[Nest]:
    alike: dict[tuple[tuple[str, Extent], ...], list[Expr]] = defaultdict(list)
    for claim in dict.fromkeys(claims):
        alike[claim.extents].append(claim.test)
    return [_check(dict(extents), tests, arrays) for extents, tests in alike.items()]


def _is_of_rows(check: Nest, region: Region) -> bool:
    return region.row in check.extents and region.column not in check.extents


def _blocks_in_doubt(writer: RegionWriter, checks: Sequence[Nest]) -> Loop:
    frame, arrays = writer.frame, writer.arrays
    of_rows = [nest for nest in checks if _is_of_rows(nest, frame.region)]
    own = [frame.placed(replace(nest, target=_flag(arrays)), is_padded=False) for nest in of_rows]
    for nest in own:
        arrays[nest.written] = replace(arrays[nest.written], role=Role.PRIVATE)
    is_needed = _failed([*own, *(nest for nest in checks if nest not in of_rows)])
    return frame.around([], [*own, frame.rerun(writer.block(), is_needed)])


def _flag(arrays: dict[str, Array]) -> Read:
    return Read(new_temporary(arrays, "failed", Type.INT32, ()).name, (), Type.INT32)


def _check(extents: dict[str, Extent], tests: Sequence[Expr], arrays: dict[str, Array]) -> Nest:
    """The nest that gives more than 0 if a test fails at some point."""
    fails = fold.select(conjunction(tests), fold.zero(Type.INT32), Const(1, Type.INT32))
    return Nest(_flag(arrays), extents, fails, Total(Type.INT32), Reduction.MAX, tuple(extents))


def _failed(checks: Iterable[Nest]) -> Expr:
    return any_of(fold.binary(">", nest.target, fold.zero(Type.INT32)) for nest in checks)
