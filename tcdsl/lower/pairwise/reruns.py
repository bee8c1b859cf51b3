"""Check a region's claims, and run it again in a plain form where one fails.

    failed = whether any V(j, f) is not finite      failed'2 = whether any row is in doubt
    again if failed || failed'2 { for each block of rows { again if failed || a row of it is in doubt { ... } } }

A sum down the rows cannot take one block back, so with one of those all blocks run again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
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
from tcdsl.lower.loops.uses import Step
from tcdsl.lower.pairwise.claims import Claim
from tcdsl.lower.pairwise.frame import Frame
from tcdsl.lower.pairwise.region import Kind
from tcdsl.lower.pairwise.skipping import find_skipping
from tcdsl.lower.pairwise.writer import Method, RegionWriter


def checked(fast: Frame, claims: Sequence[Claim]) -> list[Step]:
    """The steps that follow those which were written in the frame `fast`."""
    region, arrays = fast.region, fast.arrays
    members = tuple(replace(m, nest=m.nest.as_written(), source=m.source.as_written()) for m in region.members)
    region = replace(region, members=members)
    skipping = find_skipping(region, arrays, may_claim=False)
    blocking = replace(fast.blocking, row_step=fast.blocking.rows)  # whole blocks take half the code
    frame = Frame(region, blocking, skipping.diagonals, arrays, fast.loop_names)
    writer = RegionWriter(frame, Method(skipping))

    alike: dict[tuple[tuple[str, Extent], ...], list[Expr]] = defaultdict(list)
    for claim in dict.fromkeys(claims):
        alike[claim.extents].append(claim.test)
    checks = [_check(dict(extents), tests, arrays) for extents, tests in alike.items()]
    if any(region.of_kind(Kind.DOWN)):
        return [*checks, frame.rerun(writer.steps(), _failed(checks))]

    of_rows = [nest for nest in checks if region.row in nest.extents and region.column not in nest.extents]
    own = [frame.placed(replace(nest, target=_flag(arrays)), is_padded=False) for nest in of_rows]
    for nest in own:
        arrays[nest.written] = replace(arrays[nest.written], role=Role.PRIVATE)
    is_needed = _failed([*own, *(nest for nest in checks if nest not in of_rows)])
    loop = frame.around([], [*own, frame.rerun(writer.block(), is_needed)])
    return [*checks, frame.rerun([loop], _failed(checks))]


def _flag(arrays: dict[str, Array]) -> Read:
    return Read(new_temporary(arrays, "failed", Type.INT32, ()).name, (), Type.INT32)


def _check(extents: dict[str, Extent], tests: Sequence[Expr], arrays: dict[str, Array]) -> Nest:
    """The nest that gives more than 0 if a test fails at some point."""
    fails = fold.select(conjunction(tests), fold.zero(Type.INT32), Const(1, Type.INT32))
    return Nest(_flag(arrays), extents, fails, Total(Type.INT32), Reduction.MAX, tuple(extents))


def _failed(checks: Iterable[Nest]) -> Expr:
    return any_of(fold.binary(">", nest.target, fold.zero(Type.INT32)) for nest in checks)
