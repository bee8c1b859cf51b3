"""Chooses how a contraction is tiled, by estimating a multiprocessor's cycles.

    candidate_plans(context, matmul)   ->  {tiles of 128 x 64, 8 x 8 for each thread, 16 deep, in 2 parts: 91000, ...}

A block of threads computes one *tile* of the result. The *depth* is the reduction, as K in an M x N x K matrix product.
At each *step*, the block copies a slice of the depth of each operand (a *source*) to shared memory, and multiplies.

Cycles are counted at typical sizes, and vectors are only as wide as all sizes allow.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tcdsl.arith.affine import expr_of, form_of, has_slopes_only, indices_of, slopes
from tcdsl.arith.extents import Extent, common_factor, maximum, minimum, pieces, product, typical
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.concrete.program import row_major
from tcdsl.ir.loops.nodes import Space
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Const, Expr, Reduction, rewrite
from tcdsl.ir.types import Type
from tcdsl.schedule.common.memory import ALIGNMENT
from tcdsl.schedule.gpu.builder import VECTOR_BYTES, GpuContext, most_parts
from tcdsl.schedule.gpu.contraction_form import (
    COLUMNS,
    ROWS,
    Contraction,
    Merged,
    TileSource,
    by_falling_stride,
    elements_of,
    merged,
    strides_of,
)
from tcdsl.schedule.machines import BANK_ROW_BYTES, GPU_LINE_BYTES, SECTOR_BYTES, WARP
from tcdsl.support.thresholds import LONG_SUM

FRAGMENT, FRAGMENT_BYTES = 16, 32  # tensor cores take matrices of so many rows or columns, and so many bytes deep

_SIDES = (4, 8, 16, 32, 64, 128, 256)
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 96, 128, 192, 256, 384, 512)
_MAX_REGISTERS = 168  # as estimated; the compiler needs the rest of a thread's 255
_MAX_TENSOR_REGISTERS = 208  # the compiler needs fewer where it does not have to order a thousand multiply-adds
MAX_STAGES = 4
_LEAST_ASYNC_BYTES = 4
_RESERVED_SHARED_BYTES = 1024  # for each resident block, beyond the most that one can have
_ALL_REGISTERS, _MAX_RESIDENT_BLOCKS = 2**16, 16  # of a multiprocessor


@dataclass(frozen=True)
class Copy:
    """How a block's threads fetch a source: `across` neighbours take `width` neighbouring values each."""

    is_along_depth: bool
    width: int
    across: int
    is_async: bool = False  # straight to shared memory, rather than through registers


@dataclass(frozen=True)
class ContractionPlan:
    tile: tuple[int, int]
    share: tuple[int, int]  # of the tile, for one thread; with tensor cores, for one warp
    depth: int
    tiled: Merged  # the reduced indices that run inside a tile; the others are the same throughout it
    tensor_type: Type | None  # what the tensor cores multiply, if they do; they round FLOAT32 to TF32
    copies: tuple[Copy, ...] = ()
    splits: int = 1
    stages: int = 2  # how many steps' operands shared memory holds
    is_tuned: bool = False

    @property
    def grid(self) -> tuple[int, int]:
        """How the tile is dealt out to threads, or to warps."""
        return self.tile[ROWS] // self.share[ROWS], self.tile[COLUMNS] // self.share[COLUMNS]

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * (WARP if self.tensor_type else 1)

    def tile_counts(self, form: Contraction) -> list[Extent]:
        return [pieces(side.size, length) for side, length in zip(form.sides, self.tile, strict=True)]

    def typical_tiles(self, form: Contraction) -> int:
        counts = (ceil_div(side.typical_size, length) for side, length in zip(form.sides, self.tile, strict=True))
        return form.batch.typical_size * math.prod(counts)

    def parts(self, form: Contraction) -> Extent:
        """How many parts a call cuts the depth into: `splits`, but fewer if it has more tiles than is typical.

        A sum that has grown long gets more.
        """
        nest, tiles = form.nest, form.batch.size * product(self.tile_counts(form))
        if nest.is_repeatable:
            return 1
        steps = merged(nest, (index for index in nest.reduced if index not in self.tiled.indices)).size
        steps *= pieces(self.tiled.size, self.depth)
        if isinstance(tiles, int) and isinstance(steps, int):
            return self.splits
        busy = 1 if self.splits == 1 else pieces(self.splits * self.typical_tiles(form), maximum(tiles, 1))
        return maximum(minimum(self.splits, busy), fewest_parts(form, steps * self.depth, form.outputs), 1)

    def staged_type(self, source: TileSource) -> Type:
        return self.tensor_type or source.expr.type

    def slot_size(self, source: TileSource) -> int:
        """The elements of one step's tile. Without tensor cores, each line is padded to move on to other banks."""
        padding = 0 if self.tensor_type else VECTOR_BYTES // source.expr.type.bytes
        return (self.tile[source.side] + padding) * self.depth

    @property
    def pairs_rows(self) -> bool:
        """Whether a fragment of TF32 has the even rows and then the odd ones, so that a lane reads two at once."""
        return self.tensor_type is Type.FLOAT32 and not self.copies[ROWS].is_along_depth

    def totals_pitch(self, type: Type) -> int:
        """From one row of totals to the next in shared memory, so that a warp's stores meet no bank twice."""
        vectors = 2 if self.tensor_type and not self.pairs_rows else 1
        return self.tile[COLUMNS] + vectors * VECTOR_BYTES // type.bytes

    def shared_bytes(self, form: Contraction) -> int:
        """The totals take the place of the staged tiles."""
        slots = (self.stages * self.slot_size(source) * self.staged_type(source).bytes for source in form.sources)
        type = form.nest.value.type
        totals = self.tile[ROWS] * self.totals_pitch(type) * type.bytes
        return max(
            sum(ceil_div(size, ALIGNMENT) * ALIGNMENT for size in slots), ceil_div(totals, ALIGNMENT) * ALIGNMENT
        )


def vector_width(context: GpuContext, along: Merged, expr: Expr, *tests: Expr) -> int:
    """How many neighbours in `along` are one aligned vector in each element of `expr`, and pass the same tests."""
    elements = elements_of(expr, *tests)
    if not elements or any(not has_slopes_only(form_of(e.offset)) or not has_zero_fill(e) for e in elements):
        return 1
    around = [rewrite(root, lambda n: Const(0, n.type) if isinstance(n, Element) else n) for root in (expr, *tests)]
    varying = frozenset().union(*map(indices_of, [*around, *(bound for e in elements for bound in e.bounds)]))
    weights, width = along.weights, VECTOR_BYTES
    for element in elements:
        offset = form_of(element.offset)
        strides, length = slopes(offset), 1
        for index, extent in zip(along.indices[::-1], along.extents[::-1], strict=True):
            if index in varying or strides.get(index) != weights[index]:
                break
            length *= common_factor(extent)
            del strides[index]
        widest = context.widest(context.memory.buffers[element.array])
        width = math.gcd(width, widest, length, *map(common_factor, (offset.constant, *strides.values())))
    return width


def has_zero_fill(element: Element) -> bool:
    """Whether the 0 that a masked load gives will do outside the element's bounds."""
    return element.fill is None or (isinstance(element.fill, Const) and element.fill.has_no_bits_set)


def is_reused(context: GpuContext, form: Contraction, element: Element) -> bool:
    """Whether it is read through windows that overlap, so that a block loads the same memory again and again."""
    return form.nest.points_of(element) >= 2 * typical(context.memory.buffers[element.array].size)


def candidate_plans(context: GpuContext, form: Contraction, every: bool = False) -> dict[ContractionPlan, float]:
    """The plans that fit the GPU, with their cycles.

    Each shape has its best number of stages, and tensor cores if it can, unless `every` plan is wanted.
    """
    # Many tiles fetch alike.
    width = functools.cache(functools.partial(_source_width, context))
    fetch = functools.cache(functools.partial(_best_fetch, context, form, width))
    tensor_type = tensor_type_of(context, form)
    most_shared = context.gpu.shared_bytes if every else context.gpu.portable_shared_bytes
    timed: dict[ContractionPlan, float] = {}
    for type in dict.fromkeys([tensor_type, None] if every else [tensor_type]):
        for plan in _shapes(form, type):
            fetches = [fetch(s, plan.tiled, plan.tile[s.side], plan.depth, plan.threads, type) for s in form.sources]
            found = list(_timed(context, form, plan, fetches, most_shared))
            timed.update(found if every else sorted(found, key=lambda pair: pair[1])[:1])
    return timed


def copies_of(context: GpuContext, form: Contraction, plan: ContractionPlan, source: TileSource) -> list[Copy]:
    """Every way in which the plan can fetch a source. Another may change the plan's `shared_bytes`."""
    shape = plan.tiled, plan.tile[source.side], plan.depth, plan.threads, plan.tensor_type
    return [fetch.copy for fetch in _fetches(context, form, functools.partial(_source_width, context), source, *shape)]


def tensor_type_of(context: GpuContext, form: Contraction) -> Type | None:
    """What tensor cores would multiply, if they can and may."""
    is_wide = min(side.typical_size for side in form.sides) >= FRAGMENT // 2
    return form.factor_type if is_wide and form.factor_type in context.gpu.tensor_types(context.precision) else None


def _source_width(context: GpuContext, source: TileSource, along: Merged) -> int:
    return vector_width(context, along, source.expr, source.condition, *map(expr_of, source.guards))


def _shapes(form: Contraction, tensor_type: Type | None) -> Iterator[ContractionPlan]:
    shares: tuple[int, ...] = (4, 8)
    depths: tuple[int, ...] = (8, 16)
    if tensor_type:
        shares, depths = (16, 32, 64), tuple(n * FRAGMENT_BYTES // tensor_type.bytes for n in (1, 2, 4))
    lengths = [[n for n in _SIDES if n < 2 * side.typical_size or n <= 32] for side in form.sides]
    orders = _depth_orders(form)
    for rows, columns, high, wide in itertools.product(*lengths, shares, shares):
        if high <= rows and wide <= columns:
            for depth, tiled in itertools.product(depths, orders):
                plan = ContractionPlan((rows, columns), (high, wide), depth, tiled, tensor_type)
                if 2 * WARP <= plan.threads <= 8 * WARP:
                    yield plan


def _depth_orders(form: Contraction) -> list[Merged]:
    """The choices for `tiled`: each reduced index alone, and those with the smallest strides in each source.

    Only the slowest may have a run-time extent, as each load would otherwise divide by it.
    """
    nest = form.nest
    if nest.is_repeatable:  # see fixed_order.py
        return [merged(nest, nest.reduced[-1:])]
    # Kept outside the tile, an index that only the batch restricts has its empty steps skipped.
    free = {*form.batch.indices, *nest.reduced}
    restricted = {i for guard in nest.guards if (used := indices_of(expr_of(guard))) <= free for i in used}
    usable = [index for index in nest.reduced if index not in restricted] or list(nest.reduced)
    orders = [by_falling_stride(usable, strides_of(e)) for source in form.sources for e in source.elements[:1]]
    choices = [[index] for index in usable] + [order[start:] for order in orders for start in range(len(order))]
    found = dict.fromkeys(merged(nest, choice) for choice in choices)
    return [tiled for tiled in found if all(isinstance(extent, int) for extent in tiled.extents[1:])]


@dataclass(frozen=True)
class _Fetch:
    """What one source costs at each step."""

    copy: Copy
    instructions: float  # of each thread
    registers: float
    lines: float  # of the whole block: the first-level cache serves one in a cycle
    bytes: float


def _best_fetch(
    context: GpuContext,
    form: Contraction,
    widths: Callable[[TileSource, Merged], int],
    source: TileSource,
    tiled: Merged,
    length: int,
    depth: int,
    threads: int,
    tensor_type: Type | None,
) -> _Fetch:
    """In the direction that costs least, and that way by asynchronous copies if there are any."""
    costs = context.gpu.costs
    rate = WARP * costs.instructions_per_cycle
    fetches = _fetches(context, form, widths, source, tiled, length, depth, threads, tensor_type)
    best = {fetch.copy.is_along_depth: fetch for fetch in fetches}.values()
    return min(best, key=lambda f: f.instructions * threads / rate + f.lines + f.bytes / costs.l2_bytes_per_cycle)


def _can_be_copied(context: GpuContext, source: TileSource, tensor_type: Type | None) -> bool:
    """Whether its tile holds nothing but zeros and the elements of one array in the GPU's main memory."""
    staged = source.staged(tensor_type)
    if context.gpu.arch < 80 or not isinstance(staged, Element) or source.elements != [staged]:
        return False
    is_global = context.memory.buffers[staged.array].space in (Space.ARGUMENT, Space.WORKSPACE)
    return is_global and has_zero_fill(staged) and not elements_of(source.condition)


def _fetches(
    context: GpuContext,
    form: Contraction,
    widths: Callable[[TileSource, Merged], int],
    source: TileSource,
    tiled: Merged,
    length: int,
    depth: int,
    threads: int,
    tensor_type: Type | None,
) -> Iterator[_Fetch]:
    costs, side, size = context.gpu.costs, form.sides[source.side], (tensor_type or source.expr.type).bytes
    bounds = {*(bound for element in source.elements for bound in element.bounds), *map(expr_of, source.guards)}
    tests = [bound for bound in bounds if not indices_of(bound).isdisjoint(tiled.indices)]
    is_decoded = len(tiled.indices) > 1 and tiled.typical_extents[-1] % depth != 0
    ways = (False, True) if _can_be_copied(context, source, tensor_type) else (False,)
    for is_along_depth, is_async in itertools.product((False, True), ways):
        fast, slow = (tiled, side) if is_along_depth else (side, tiled)
        run, is_turned = depth if is_along_depth else length, is_along_depth and not tensor_type
        width = 1 if is_turned and is_async else min(widths(source, fast), run, VECTOR_BYTES // size)
        if is_async and width * size < _LEAST_ASYNC_BYTES:
            continue
        if is_along_depth:
            # A warp that transposes one sector of each row meets no bank twice in the padded tile.
            across = SECTOR_BYTES // size // width if is_turned else min(run // width, WARP)
        else:
            across = min(run // width, WARP if is_decoded else threads)
        down = min(threads // across, length * depth // run)
        counts = (run // width // across, length * depth // run // down)
        depths, places = counts if is_along_depth else counts[::-1]
        loads = depths * places
        stores = width if is_turned else 1  # a transposed vector is stored value by value
        work = 0 if is_async else stores + cost(source.staged(tensor_type))
        instructions = loads * (costs.load_instructions + len(tests) + work)
        instructions += places * (len(bounds) - len(tests))
        instructions += depths * costs.decode_instructions * len(tiled.indices) * is_decoded
        words = max(1, width * size // 4) * len(source.elements[:2])
        registers = loads * max(1, words) * (not is_async)
        registers += places * (2 + len(bounds) // 2) * max(1, len(source.elements)) + depths * is_async
        warps = loads * across * down / WARP
        lines, sectors = (
            warps * sum(touched(element, fast, slow, width, across, unit) for element in source.elements)
            for unit in (GPU_LINE_BYTES, SECTOR_BYTES)
        )
        if any(is_reused(context, form, element) for element in source.elements):
            sectors *= costs.window_misses
        written = warps * (stores if is_turned else ceil_div(WARP * width * size, BANK_ROW_BYTES))
        copy = Copy(is_along_depth, width, across, is_async)
        yield _Fetch(copy, instructions, registers, lines + written, sectors * SECTOR_BYTES)


@functools.lru_cache(maxsize=4096)
def touched(element: Element, fast: Merged, slow: Merged, width: int, across: int, unit: int) -> int:
    """How many stretches of `unit` bytes the first warp's load touches."""
    strides = strides_of(element)

    def offsets(group: Merged, numbers: range) -> list[int]:
        digits = list(zip(group.indices, row_major(group.typical_extents), group.typical_extents, strict=True))
        return [sum(n // weight % extent * strides.get(i, 0) for i, weight, extent in digits) for n in numbers]

    near, far = offsets(fast, range(0, min(across, WARP) * width, width)), offsets(slow, range(ceil_div(WARP, across)))
    return len({(a + b) * element.type.bytes // unit for a in near for b in far})


def _timed(
    context: GpuContext, form: Contraction, plan: ContractionPlan, fetches: list[_Fetch], most_shared: int
) -> Iterator[tuple[ContractionPlan, float]]:
    """The plan with each number of stages that a multiprocessor can hold, with its best split and its cycles."""
    gpu, nest, costs = context.gpu, form.nest, context.gpu.costs
    warps, area, words = plan.threads // WARP, math.prod(plan.tile), nest.value.type.bytes // 4
    copies = tuple(fetch.copy for fetch in fetches)
    read = sum(plan.share[s.side] * plan.staged_type(s).bytes for s in form.sources) * plan.depth
    if plan.tensor_type:
        arithmetic = area * plan.depth * plan.tensor_type.bytes / costs.tensor_instruction_bytes
        reads, operands = warps * read / BANK_ROW_BYTES, sum(plan.share) / 2
        if plan.tensor_type is Type.FLOAT32:
            arithmetic += reads * (1 if gpu.arch >= 90 else 2)  # each word is rounded
    else:
        each = 1 if form.term is None else 1 + cost(form.term) - cost(*form.held, *(s.expr for s in form.sources))
        if each > 16 and max(plan.share) > 4:
            return
        lanes = WARP if gpu.arch >= 86 else WARP // 2  # of a scheduler's float unit
        arithmetic, reads = area * plan.depth * words * max(1, each) / lanes, warps * read / costs.shared_read_bytes
        operands = read / plan.depth / 2
    registers = area / plan.threads * words * (1 + len(form.held)) + operands + sum(f.registers for f in fetches)
    if registers > (_MAX_TENSOR_REGISTERS if plan.tensor_type else _MAX_REGISTERS):
        return
    overhead = warps * (costs.step_instructions + sum(fetch.instructions for fetch in fetches))
    issued = (arithmetic + reads * costs.shared_read_instructions + overhead) / costs.instructions_per_cycle
    fetched = sum(fetch.bytes for fetch in fetches) / costs.l2_bytes_per_cycle
    step = max(issued, reads + sum(fetch.lines for fetch in fetches), fetched)
    step += (issued + fetched + reads * bool(plan.tensor_type)) * costs.imperfect_overlap
    stall_warps = costs.tensor_stall_warps if plan.tensor_type else costs.stall_warps
    block_registers = int(plan.threads * (registers + costs.uncounted_registers))
    steps = nest.count(nest.reduced) // plan.tiled.typical_size * ceil_div(plan.tiled.typical_size, plan.depth)
    outputs, processors, latency = nest.count(nest.left), gpu.multiprocessors, costs.memory_latency_cycles
    tiles = plan.typical_tiles(form)

    def cycles(splits: int, fit: int, ahead: int) -> float:
        blocks = ceil_div(tiles * splits, processors)
        resident = min(blocks, fit)
        # The resident blocks each take a step in this time. Copies have `ahead` of them to wait for memory.
        period = max(resident * step * (1 + stall_warps / (resident * warps)), latency / ahead)
        period += (costs.barrier_cycles + latency * costs.late_copies / ahead**2) / resident
        run = blocks / resident * (ceil_div(steps, splits) * period + 2 * latency)
        run += blocks * area / costs.results_per_cycle
        merge = 2 * splits * outputs * 4 * words / processors / costs.l2_bytes_per_cycle
        return run + (costs.launch_cycles + merge if splits > 1 else 0)

    fewest = typical(fewest_parts(form, steps * plan.depth, outputs))
    for stages in range(2, MAX_STAGES + 1) if any(copy.is_async for copy in copies) else [2]:
        staged = replace(plan, copies=copies, stages=stages)
        if (shared := staged.shared_bytes(form)) > most_shared:
            return
        room = (gpu.shared_bytes + _RESERVED_SHARED_BYTES) // (shared + _RESERVED_SHARED_BYTES)
        fit = max(1, min(_ALL_REGISTERS // block_registers, room, _MAX_RESIDENT_BLOCKS))
        ahead = stages - 1 if all(copy.is_async for copy in copies) else 1
        most = 1 if nest.is_repeatable else min(steps // 4, 4 * fit * processors // tiles)
        time, best = min((cycles(n, fit, ahead), n) for n in [fewest, *(n for n in _SPLITS if fewest < n <= most)])
        yield (
            replace(staged, splits=best),
            time + stages * overhead / costs.instructions_per_cycle,
        )  # for the last copies


def fewest_parts(form: Contraction, terms: Extent, outputs: Extent) -> Extent:
    """For precision, a long float32 sum is split, as far as there is room for the parts."""
    type = form.nest.value.type
    if form.reduction is not Reduction.SUM or type is not Type.FLOAT32 or form.nest.is_repeatable:
        return 1
    return minimum(pieces(terms, LONG_SUM), most_parts(outputs, type))
