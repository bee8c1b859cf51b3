"""Moving data between lanes: strided loads and stores, transposes, and sums across lanes.

transpose(code, [[a0 a1 a2 a3], [b0 b1 b2 b3]], 4)   ->   [a0 b0], [a1 b1], [a2 b2], [a3 b3]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tcdsl.arith.integers import power_of_two_above
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Builder, Offset, lane_mask, lane_values, zero
from tcdsl.ir.loops.nodes import Address, Buffer, Literal, Value
from tcdsl.ir.nests.cost import MAX_SHUFFLED_STRIDE
from tcdsl.ir.types import Type

_HALVED_BYTES = 32  # shuffles across the halves of such a vector take twice as long as others


def _lane_offsets(code: Builder, buffer: Buffer, start: Offset, stride: int, lanes: int) -> Address:
    steps = Literal(tuple(lane * stride for lane in range(lanes)), Type.INT64, lanes)
    return Address(buffer, code.op("+", code.scalar(start - start.constant), steps), start.constant)


def _windows(stride: int, lanes: int) -> list[tuple[int, list[int]]]:
    """Consecutive runs of memory that hold a strided vector: each one's offset, and its cells' lanes or -1."""
    first = min(0, stride * (lanes - 1))
    starts = range(first, first + abs(stride) * (lanes - 1) + 1, lanes)
    cells = [range(start, start + lanes) for start in starts]
    return [
        (run.start, [c // stride if c % stride == 0 and 0 <= c // stride < lanes else -1 for c in run]) for run in cells
    ]


def _window_mask(code: Builder, mask: Value, owners: list[int]) -> Value:
    lanes = len(owners)
    if isinstance(mask, Literal):
        live = lane_values(Literal(mask.value, Type.BOOL, lanes))
        return lane_mask([owner >= 0 and bool(live[owner]) for owner in owners])
    if mask.lanes == 1:
        return code.both(mask, lane_mask([owner >= 0 for owner in owners]))
    return code.shuffle(mask, Literal(False, Type.BOOL, lanes), [o if o >= 0 else lanes for o in owners])


def _live_lanes(mask: Literal, lanes: int) -> list[int]:
    return [lane for lane, is_live in enumerate(lane_values(Literal(mask.value, Type.BOOL, lanes))) if is_live]


def _plain_windows(stride: int, lanes: int, live: Sequence[int]) -> list[tuple[int, list[int]]]:
    """As `_windows`, but between the outermost live cells, which needs no mask. There are none if those are close."""
    first, last = sorted((stride * live[0], stride * live[-1]))
    starts = [min(start, last + 1 - lanes) for start in range(first, last + 1, lanes) if last + 1 - first >= lanes]
    owners = {stride * lane: lane for lane in live}
    return [(start, [owners.pop(cell, -1) for cell in range(start, start + lanes)]) for start in starts]


def load_strided(code: Builder, buffer: Buffer, start: Offset, stride: int, lanes: int, mask: Value) -> Value:
    if stride == 1 or lanes == 1 or mask == NEVER:
        return code.load(code.address(buffer, start), lanes, mask)
    live = _live_lanes(mask, lanes) if isinstance(mask, Literal) else None
    if stride == 0 or abs(stride) > MAX_SHUFFLED_STRIDE:
        if live is None:
            return code.load(_lane_offsets(code, buffer, start, stride, lanes), lanes, mask)
        # No processor's gather beats scalar loads whose addresses are displacements.
        scalars = {lane: code.load(code.address(buffer, start + stride * lane)) for lane in live}
        return code.pack([scalars.get(lane, zero(buffer.type)) for lane in range(lanes)])
    if mask == ALWAYS and stride > 2 and lanes == 8 and buffer.type.bytes == 4:
        return _load_by_halves(code, buffer, start, stride)
    # The cells between two that are read belong to the same allocation.
    plain = _plain_windows(stride, lanes, live) if live else []
    result: Value = zero(buffer.type, lanes)
    for offset, owners in plain or _windows(stride, lanes):
        if max(owners) >= 0 and (wanted := ALWAYS if plain else _window_mask(code, mask, owners)) != NEVER:
            part = code.load(code.address(buffer, start + offset), lanes, wanted)
            picks = [lanes + owners.index(lane) if lane in owners else lane for lane in range(lanes)]
            result = code.shuffle(result, part, picks)
    return result


def load_from_pairs(code: Builder, buffer: Buffer, start: Offset, lanes: int, which: int) -> Value:
    """The first or second element of each pair from `start` on. The other one takes the same loads."""
    half = lanes // 2
    if lanes * buffer.type.bytes != _HALVED_BYTES:
        low, high = (code.load(code.address(buffer, start + offset), lanes) for offset in (0, lanes))
        return code.shuffle(low, high, range(which, 2 * lanes, 2))
    quarters = [code.load(code.address(buffer, start + offset), half) for offset in range(0, 2 * lanes, half)]
    low, high = (code.shuffle(quarters[n], quarters[n + 2], range(lanes)) for n in (0, 1))
    picks = [side + source + n for side in (0, half) for source in (0, lanes) for n in range(which, half, 2)]
    return code.shuffle(low, high, picks)


def _load_by_halves(code: Builder, buffer: Buffer, start: Offset, stride: int) -> Value:
    """Eight lanes, without the shuffles across the halves of a 256-bit vector, which take twice as long as others."""
    result: Value = zero(buffer.type, 8)
    for first in range(0, 4, 2 if stride == 3 else 1):
        offset = min(first * stride, 3 * stride - 3)
        low, high = (code.load(code.address(buffer, start + offset + half), 4) for half in (0, 4 * stride))
        cells = [lane % 4 * stride - offset for lane in range(8)]
        picks = [8 + lane // 4 * 4 + cell if 0 <= cell < 4 else lane for lane, cell in enumerate(cells)]
        result = code.shuffle(result, code.shuffle(low, high, range(8)), picks)
    return result


def store_strided(code: Builder, buffer: Buffer, start: Offset, stride: int, value: Value, mask: Value) -> None:
    if value.lanes > 1 and mask.lanes == 1 and not isinstance(mask, Literal):
        code.branch(mask, lambda: store_strided(code, buffer, start, stride, value, ALWAYS))
    elif stride == 1 or value.lanes == 1:
        code.store(code.address(buffer, start), value, mask)
    elif 0 < abs(stride) <= MAX_SHUFFLED_STRIDE:
        for offset, owners in _windows(stride, value.lanes):
            if (wanted := _window_mask(code, mask, owners)) != NEVER:
                code.store(code.address(buffer, start + offset), code.shuffle(value, value, owners), wanted)
    elif isinstance(mask, Literal):
        for lane in _live_lanes(mask, value.lanes):
            code.store(code.address(buffer, start + stride * lane), code.shuffle(value, value, [lane]))
    else:
        code.store(_lane_offsets(code, buffer, start, stride, value.lanes), value, mask)


def interleave(code: Builder, vectors: Sequence[Value]) -> Value:
    """One vector with the first lanes of all, then their second ones, and so on. They are a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    run = len(vectors) // 2
    low, high = interleave(code, vectors[:run]), interleave(code, vectors[run:])
    picks = [side + start + n for start in range(0, low.lanes, run) for side in (0, low.lanes) for n in range(run)]
    return code.shuffle(low, high, picks)


def interleaved_pieces(code: Builder, vectors: Sequence[Value]) -> list[Value]:
    """What `interleave` gives, in pieces as long as the vectors. They are a power of two, or an odd number."""
    if len(vectors) == 1:
        return [*vectors]
    if len(vectors) % 2:
        return _blended_pieces(code, vectors)
    run, lanes = len(vectors) // 2, vectors[0].lanes
    pairs = zip(interleaved_pieces(code, vectors[:run]), interleaved_pieces(code, vectors[run:]), strict=True)
    return [code.shuffle(a, b, _interleaving(lanes, lanes, run, half)) for a, b in pairs for half in (0, 1)]


def _blended_pieces(code: Builder, vectors: Sequence[Value]) -> list[Value]:
    """No two lanes of a vector end in the same lane, so each vector is permuted once and the rest is blending."""
    count, lanes = len(vectors), vectors[0].lanes
    placed = [
        code.shuffle(vector, vector, sorted(range(lanes), key=lambda lane: (lane * count + number) % lanes))
        for number, vector in enumerate(vectors)
    ]
    pieces = []
    for start in range(0, count * lanes, lanes):
        piece = placed[0]
        for number in range(1, count):
            picks = [lane + lanes * ((start + lane) % count == number) for lane in range(lanes)]
            piece = code.shuffle(piece, placed[number], picks)
        pieces.append(piece)
    return pieces


def interleaved_mask_pieces(code: Builder, masks: Sequence[Value], lanes: int) -> list[Value]:
    """Constants give constants, and a scalar that all share stays one."""
    if masks[0].lanes == 1 and len(set(masks)) == 1:
        return [*masks]
    if not all(isinstance(mask, Literal) for mask in masks):
        return interleaved_pieces(code, [code.spread(mask, lanes) for mask in masks])
    live = [_live_lanes(mask, lanes) for mask in masks if isinstance(mask, Literal)]
    flags = [lane in own for lane in range(lanes) for own in live]
    return [lane_mask(flags[start : start + lanes]) for start in range(0, len(flags), lanes)]


def interleave_masks(code: Builder, masks: Sequence[Value], lanes: int) -> Value:
    """Constants give a constant."""
    spread = [code.spread(mask, lanes) for mask in masks]
    constants = [lane_values(mask) for mask in spread if isinstance(mask, Literal)]
    if len(constants) < len(masks):
        return interleave(code, spread)
    return lane_mask([bool(flag) for flags in zip(*constants, strict=True) for flag in flags])


def transpose(code: Builder, rows: Sequence[Value], columns: int) -> list[Value]:
    """The first `columns` columns of `rows`, each as a vector of the least power of two that holds it."""
    lanes, height = rows[0].lanes, power_of_two_above(len(rows))
    block = min(lanes, 16 // rows[0].type.bytes)
    # cells[v][l] says which (row, column) lane l of vector v holds. Each round swaps one bit of the row number
    # with one of the lane number; those inside a 128-bit block come first, as they are the cheap shuffles.
    vectors: list[Value | None] = [*rows, *[None] * (height - len(rows))]
    cells = [[(row, column) for column in range(lanes)] for row in range(height)]
    distance = 1
    while distance < height:
        span = max(block, 2 * distance)
        for low in (row for row in range(height) if not row & distance):
            pair = (low, low + distance)
            sources, held = [vectors[row] for row in pair], cells[pair[0]] + cells[pair[1]]
            for half, row in enumerate(pair):
                picks = _interleaving(lanes, span, distance, half)
                cells[row] = [held[pick] for pick in picks]
                is_needed = any(r < len(rows) and column < columns for r, column in cells[row])
                first, second = sources[0] or sources[1], sources[1] or sources[0]
                vectors[row] = code.shuffle(first, second, picks) if is_needed and first and second else None
        distance *= 2
    starts = {column: (v, lane) for v, held in enumerate(cells) for lane, (row, column) in enumerate(held) if not row}
    result = []
    for column in range(columns):
        vector, lane = vectors[starts[column][0]], starts[column][1]
        assert vector is not None
        result.append(code.shuffle(vector, vector, range(lane, lane + height)))
    return result


@functools.cache
def _interleaving(lanes: int, span: int, run: int, half: int) -> Sequence[int]:
    """Within each `span` lanes, alternate runs from the given half of two vectors."""
    return [
        source * lanes + start + half * span // 2 + position + lane
        for start in range(0, lanes, span)
        for position in range(0, span // 2, run)
        for source in (0, 1)
        for lane in range(run)
    ]


def fold_lanes(code: Builder, vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A vector whose lane `n` combines all lanes of `vectors[n]`."""
    width = power_of_two_above(len(vectors))
    level = list(vectors)
    while len(level) > 1 or level[0].lanes > width:
        count = level[0].lanes * min(2, len(level))
        pairs = [(level[n], level[min(n + 1, len(level) - 1)]) for n in range(0, len(level), 2)]
        level = [combine(*(code.shuffle(a, b, range(odd, count, 2)) for odd in (0, 1))) for a, b in pairs]
    return level[0]
