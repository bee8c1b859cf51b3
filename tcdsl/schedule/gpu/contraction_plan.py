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
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Const, Expr, Reduction, rewrite
from tcdsl.ir.types import Type
from tcdsl.schedule.cost_tables import GpuCosts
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
from tcdsl.schedule.machines import GPU_LINE_BYTES, SECTOR_BYTES, WARP
from tcdsl.support.thresholds import LONG_SUM

FRAGMENT = 16  # the tensor cores multiply square matrices of this size
_FRAGMENT_BYTES = 32  # a thread's share of one. PTX wants each of its rows aligned to this, though CUDA C asks only 16

_SIDES = (4, 8, 16, 32, 64, 128, 256)
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 96, 128, 192, 256, 384, 512)
_MAX_REGISTERS = 168  # as estimated; the compiler needs the rest of a thread's 255
_ALL_REGISTERS, _MAX_RESIDENT_BLOCKS = 2**16, 16  # of a multiprocessor


@dataclass(frozen=True)
class Copy:
    """How a block's threads fetch a source: `across` neighbours take `width` neighbouring values each."""

    is_along_depth: bool
    width: int
    across: int


@dataclass(frozen=True)
class ContractionPlan:
    tile: tuple[int, int]
    share: tuple[int, int]  # of the tile, for one thread; with tensor cores, for one warp
    depth: int
    tiled: Merged  # the reduced indices that run inside a tile; the others are the same throughout it
    half_type: Type | None  # what the tensor cores multiply, if they do
    copies: tuple[Copy, ...] = ()
    splits: int = 1

    @property
    def grid(self) -> tuple[int, int]:
        """How the tile is dealt out to threads, or to warps."""
        return self.tile[ROWS] // self.share[ROWS], self.tile[COLUMNS] // self.share[COLUMNS]

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * (WARP if self.half_type else 1)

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
        return maximum(minimum(self.splits, busy), _fewest_parts(form, steps * self.depth, form.outputs), 1)

    def padding(self, type: Type) -> int:
        """The elements after each line of a tile in shared memory, which move the next one to other banks."""
        return (_FRAGMENT_BYTES if self.half_type else VECTOR_BYTES) // type.bytes

    def staged_type(self, source: TileSource) -> Type:
        return self.half_type or source.expr.type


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


def candidate_plans(context: GpuContext, form: Contraction) -> dict[ContractionPlan, float]:
    """The plans that fit the GPU, with their cycles."""
    # Many tiles fetch alike.
    width = functools.cache(lambda s, along: vector_width(context, along, s.expr, s.condition, *map(expr_of, s.guards)))
    fetch = functools.cache(functools.partial(_best_copy, context.gpu.costs, form, width))
    timed: dict[ContractionPlan, float] = {}
    for plan in _shapes(context, form):
        fetches = [
            fetch(source, plan.tiled, plan.tile[source.side], plan.depth, plan.threads, plan.half_type)
            for source in form.sources
        ]
        timed.update(_splits(context, form, plan, fetches))
    return timed


def _shapes(context: GpuContext, form: Contraction) -> Iterator[ContractionPlan]:
    half = form.half_type
    if min(side.typical_size for side in form.sides) < FRAGMENT // 2 or (
        half is Type.BFLOAT16 and context.gpu.arch < 80
    ):
        half = None
    shares, depths = ((16, 32, 64), (16, 32, 64)) if half else ((4, 8), (8, 16))
    lengths = [[n for n in _SIDES if n < 2 * side.typical_size or n <= 32] for side in form.sides]
    orders = _depth_orders(form)
    for rows, columns, high, wide in itertools.product(*lengths, shares, shares):
        if high <= rows and wide <= columns:
            for depth, tiled in itertools.product(depths, orders):
                plan = ContractionPlan((rows, columns), (high, wide), depth, tiled, half)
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


def _best_copy(
    costs: GpuCosts,
    form: Contraction,
    widths: Callable[[TileSource, Merged], int],
    source: TileSource,
    tiled: Merged,
    length: int,
    depth: int,
    threads: int,
    half: Type | None,
) -> _Fetch:
    side, size = form.sides[source.side], (half or source.expr.type).bytes
    bounds = {*(bound for element in source.elements for bound in element.bounds), *map(expr_of, source.guards)}
    tests = [bound for bound in bounds if not indices_of(bound).isdisjoint(tiled.indices)]
    is_decoded = len(tiled.indices) > 1 and tiled.typical_extents[-1] % depth != 0
    fetches = []
    for is_along_depth in (False, True):
        fast, slow = (tiled, side) if is_along_depth else (side, tiled)
        run = depth if is_along_depth else length
        width = min(widths(source, fast), run, VECTOR_BYTES // size)
        if is_along_depth:
            # A warp that transposes one sector of each row meets no bank twice in the padded tile.
            across = min(run // width, WARP) if half else SECTOR_BYTES // size // width
        else:
            across = min(run // width, WARP if is_decoded else threads)
        down = min(threads // across, length * depth // run)
        counts = (run // width // across, length * depth // run // down)
        depths, places = counts if is_along_depth else counts[::-1]
        loads = depths * places
        stores = width if is_along_depth and not half else 1  # a transposed vector is stored value by value
        instructions = loads * (costs.load_instructions + stores + len(tests) + cost(source.expr))
        instructions += places * (len(bounds) - len(tests))
        instructions += depths * costs.decode_instructions * len(tiled.indices) * is_decoded
        words = max(1, width * size // 4) * len(source.elements[:2])
        registers = loads * max(1, words) + places * (2 + len(bounds) / 2) * max(1, len(source.elements))
        warps = loads * across * down / WARP
        lines, sectors = (
            warps * sum(_touched(element, fast, slow, width, across, unit) for element in source.elements)
            for unit in (GPU_LINE_BYTES, SECTOR_BYTES)
        )
        copy = Copy(is_along_depth, width, across)
        fetches.append(_Fetch(copy, instructions, registers, lines + warps * stores, sectors * SECTOR_BYTES))
    rate = WARP * costs.instructions_per_cycle
    return min(fetches, key=lambda f: f.instructions * threads / rate + f.lines + f.bytes / costs.l2_bytes_per_cycle)


@functools.lru_cache(maxsize=4096)
def _touched(element: Element, fast: Merged, slow: Merged, width: int, across: int, unit: int) -> int:
    """How many stretches of `unit` bytes the first warp's load touches."""
    strides = strides_of(element)

    def offsets(group: Merged, numbers: range) -> list[int]:
        digits = list(zip(group.indices, row_major(group.typical_extents), group.typical_extents, strict=True))
        return [sum(n // weight % extent * strides.get(i, 0) for i, weight, extent in digits) for n in numbers]

    near, far = offsets(fast, range(0, min(across, WARP) * width, width)), offsets(slow, range(ceil_div(WARP, across)))
    return len({(a + b) * element.type.bytes // unit for a in near for b in far})


def _splits(
    context: GpuContext, form: Contraction, plan: ContractionPlan, fetches: list[_Fetch]
) -> Iterator[tuple[ContractionPlan, float]]:
    """The plan with its best split and its cycles, unless a multiprocessor cannot hold it."""
    gpu, nest, costs = context.gpu, form.nest, context.gpu.costs
    warps, area, words = plan.threads // WARP, math.prod(plan.tile), nest.value.type.bytes // 4
    pad = plan.padding(Type.FLOAT16)  # the widest that a staged type has
    staged = sum((plan.tile[s.side] + pad) * (plan.depth + pad) * plan.staged_type(s).bytes for s in form.sources)
    shared = max(2 * staged, plan.tile[ROWS] * (plan.tile[COLUMNS] + plan.padding(Type.FLOAT32)) * 4 * words)
    read = sum(plan.share[s.side] * plan.staged_type(s).bytes for s in form.sources) * plan.depth
    if plan.half_type:
        arithmetic = area * plan.depth / costs.tensor_instruction_products
        reads, operands = warps * read / GPU_LINE_BYTES, sum(plan.share) / 2
    else:
        each = 1 if form.term is None else 1 + cost(form.term) - cost(*form.held, *(s.expr for s in form.sources))
        if each > 16 and max(plan.share) > 4:
            return
        lanes = WARP if gpu.arch >= 86 else WARP // 2  # of a scheduler's float unit
        arithmetic, reads = area * plan.depth * words * max(1, each) / lanes, warps * read / costs.shared_read_bytes
        operands = read / plan.depth / 2
    registers = area / plan.threads * words * (1 + len(form.held)) + operands + sum(f.registers for f in fetches)
    if registers > _MAX_REGISTERS or shared > gpu.shared_bytes:
        return
    overhead = warps * (costs.step_instructions + sum(fetch.instructions for fetch in fetches))
    issued = (arithmetic + reads * costs.shared_read_instructions + overhead) / costs.instructions_per_cycle
    fetched = sum(fetch.bytes for fetch in fetches) / costs.l2_bytes_per_cycle
    step = max(issued, reads + sum(fetch.lines for fetch in fetches), fetched)
    step += (issued + fetched) * costs.imperfect_overlap
    block_registers = int(plan.threads * (registers + costs.uncounted_registers))
    fit = max(1, min(_ALL_REGISTERS // block_registers, gpu.shared_bytes // shared, _MAX_RESIDENT_BLOCKS))
    steps = nest.count(nest.reduced) // plan.tiled.typical_size * ceil_div(plan.tiled.typical_size, plan.depth)
    outputs, processors, latency = nest.count(nest.left), gpu.multiprocessors, costs.memory_latency_cycles
    tiles = plan.typical_tiles(form)

    def cycles(splits: int) -> float:
        blocks = ceil_div(tiles * splits, processors)
        resident = min(blocks, fit)
        # The resident blocks each take a step in this time, which is at least the wait for memory.
        period = max(resident * step * (1 + costs.stall_warps / (resident * warps)), latency)
        run = blocks / resident * (ceil_div(steps, splits) * period + 2 * latency)
        run += blocks * area / costs.results_per_cycle
        merge = 2 * splits * outputs * 4 * words / processors / costs.l2_bytes_per_cycle
        return run + (costs.launch_cycles + merge if splits > 1 else 0)

    fewest = typical(_fewest_parts(form, steps * plan.depth, outputs))
    most = 1 if nest.is_repeatable else min(steps // 4, 4 * fit * processors // tiles)
    best = min([fewest, *(splits for splits in _SPLITS if fewest < splits <= most)], key=cycles)
    yield replace(plan, copies=tuple(fetch.copy for fetch in fetches), splits=best), cycles(best)


def _fewest_parts(form: Contraction, terms: Extent, outputs: Extent) -> Extent:
    """For precision, a long float32 sum is split, as far as there is room for the parts."""
    type = form.nest.value.type
    if form.reduction is not Reduction.SUM or type is not Type.FLOAT32 or form.nest.is_repeatable:
        return 1
    return minimum(pieces(terms, LONG_SUM), most_parts(outputs, type))
