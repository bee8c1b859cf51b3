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
from tcdsl.arith.affine import expr_of, variable
from tcdsl.arith.extents import Extent, maximum, minimum, pieces, size_of
from tcdsl.arith.logic import any_of, conjunction
from tcdsl.ir.concrete.program import Array, Order, Repeat, Role
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Const, Expr, Read, Reduction, Var
from tcdsl.ir.types import Type
from tcdsl.lower.loops.uses import Loop, Step, written_in
from tcdsl.lower.pairwise.claims import Claim
from tcdsl.lower.pairwise.frame import Frame
from tcdsl.lower.pairwise.region import Kind, Region
from tcdsl.lower.pairwise.skipping import find_skipping
from tcdsl.lower.pairwise.writer import Method, RegionWriter

_PIECE = "@piece"


def checked(fast: Frame, claims: Sequence[Claim]) -> list[Step]:
    """The steps that follow those which were written in the frame `fast`."""
    writer, checks = _plain_writer(fast, set(Kind)), _checks(claims, fast.arrays)
    if any(fast.region.of_kind(Kind.DOWN)):
        return [*checks, writer.frame.rerun(writer.steps(), _failed(checks))]
    of_rows = [nest for nest in checks if _is_of_rows(nest, fast.region)]
    loop = _blocks_in_doubt(writer, of_rows, [nest for nest in checks if nest not in of_rows])
    return [*checks, writer.frame.rerun([loop], _failed(checks))]


def checked_by_each_block(fast: Frame, loop: Loop, claims: Sequence[Claim]) -> list[Step]:
    """A GPU's sweep and its rerun, with few launches and no wait for the host. Tables keep their bits."""
    writer, checks, region = _plain_writer(fast, {Kind.ACROSS}), _checks(claims, fast.arrays), fast.region
    apart = [nest for nest in checks if not _is_of_rows(nest, region)]
    dealt = [nest for nest in apart if region.column in nest.extents and region.row not in nest.extents]
    parts = [_dealt_out(nest, fast) for nest in dealt]
    apart = [nest for nest in apart if nest not in dealt]
    own = [*(nest for nest in checks if _is_of_rows(nest, region)), *(gathering for _, gathering in parts)]
    return [_followed_by(loop, [piece for piece, _ in parts]), *apart, _blocks_in_doubt(writer, own, apart)]


def _dealt_out(check: Nest, fast: Frame) -> tuple[Nest, Nest]:
    """The piece of a check of columns that each block of rows makes, and the check of all those of one table."""
    region, column = fast.region, fast.region.column
    blocks = pieces(region.extents[region.row], fast.blocking.rows)
    sides = {**{index: region.extents[index] for index in region.batch}, _PIECE: blocks}
    array = new_temporary(fast.arrays, "failed", Type.INT32, tuple(sides.values()))
    flags = Read(array.name, tuple(map(Var, sides)), array.type)
    length = pieces(region.extents[column], maximum(blocks, 1))
    first = size_of(fast.row_block) * length
    values: dict[str, Expr] = {index: size_of(turn) for index, turn in fast.batch.items()}
    extents = {index: n for index, n in check.extents.items() if index not in values}
    extents[column] = minimum(length, region.extents[column] - first)
    values |= {_PIECE: size_of(fast.row_block), column: expr_of(variable(column) + first)}
    piece = replace(check, target=flags).reindex(extents, values)
    return piece, Nest(check.target, sides, flags, Total(Type.INT32), Reduction.MAX, tuple(sides))


def _followed_by(loop: Loop, nests: Sequence[Nest]) -> Loop:
    """With these at the end of each block of rows."""
    inner = loop.body[0]
    is_outer = isinstance(inner, Repeat) and inner.order is Order.ANY
    body = (_followed_by(inner, nests),) if isinstance(inner, Repeat) and is_outer else (*loop.body, *nests)
    return replace(loop, body=body, carried=loop.carried | written_in(nests))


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


def _blocks_in_doubt(writer: RegionWriter, checks: Sequence[Nest], earlier: Sequence[Nest]) -> Loop:
    """Each block makes its own part of the `checks`. The `earlier` ones hold or fail for all."""
    frame, arrays = writer.frame, writer.arrays
    own = [frame.placed(replace(nest, target=_flag(arrays)), is_padded=False) for nest in checks]
    for nest in own:
        arrays[nest.written] = replace(arrays[nest.written], role=Role.PRIVATE)
    is_needed = _failed([*own, *earlier])
    return frame.around([], [*own, frame.rerun(writer.block(), is_needed)])


def _flag(arrays: dict[str, Array]) -> Read:
    return Read(new_temporary(arrays, "failed", Type.INT32, ()).name, (), Type.INT32)


def _check(extents: dict[str, Extent], tests: Sequence[Expr], arrays: dict[str, Array]) -> Nest:
    """The nest that gives more than 0 if a test fails at some point."""
    fails = fold.select(conjunction(tests), fold.zero(Type.INT32), Const(1, Type.INT32))
    return Nest(_flag(arrays), extents, fails, Total(Type.INT32), Reduction.MAX, tuple(extents))


def _failed(checks: Iterable[Nest]) -> Expr:
    return any_of(fold.binary(">", nest.target, fold.zero(Type.INT32)) for nest in checks)
