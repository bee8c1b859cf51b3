"""Estimate the cycles that a nest takes with each of many register tiles, at once, in NumPy arrays.

A *tile* is the points of a nest that are unrolled into straight code. Its *lane* index runs along the vectors. A
*step* is one pass through the tile's reduction loops, which updates each of its accumulators:

    Y(i, j) +=! A(i, k) * B(k, j) in tiles of 6 x 64, with 16 lanes along j      ->      24 accumulators, a step per k

The figures come from `cpu.costs`. Traffic from beyond the second-level cache is left to `blocking.py`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tcdsl.arith.affine import Form, Ranges, coefficients, expr_of, hidden_indices, indices_of, interval, is_linear
from tcdsl.arith.extents import limits, typical
from tcdsl.ir.dot_instructions import DOT_INSTRUCTIONS
from tcdsl.ir.nests.cost import MAX_SHUFFLED_STRIDE, computed_nodes, cost, own_cost
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.ir.nests.values import Dot, Word
from tcdsl.ir.tensor.nodes import Binary, Expr, Reduction, walk
from tcdsl.ir.types import Type
from tcdsl.schedule.common.operands import (
    LINE_BYTES,
    Operand,
    absorbed_guards,
    find_axes,
    is_update,
    operand,
    operands,
    refills,
)
from tcdsl.schedule.cost_tables import CpuCosts
from tcdsl.schedule.cpu.bands import banded_indices, live_share, parallel_guards, trips
from tcdsl.schedule.cpu.ragged import untiled
from tcdsl.schedule.cpu.tile import MIN_PEELED_EXTENT
from tcdsl.schedule.machines import Cpu

# A number for each candidate, by its taps, its packing and its shape. Most vary along few of these, and are broadcast.
Table: TypeAlias = npt.NDArray[np.float64]
Flags: TypeAlias = npt.NDArray[np.bool_]

_ZERO, _ONE = np.zeros(1), np.ones(1)
_MAX_INSTRUCTIONS = 700  # in one step of a tile: bounds the compile time
_PAGE_BYTES = 4096


def pack_cycles(source: Operand, lane: str | None, width: int, extents: Mapping[str, int], costs: CpuCosts) -> float:
    """The work of copying one element into a packed buffer."""
    nearest = source.axes[0]
    stride = source.in_values(nearest.stride)
    if stride > MAX_SHUFFLED_STRIDE or width == 1:
        return costs.pack_element_cycles * source.parts / source.adjacent_parts
    is_transposed = lane in source.indices and lane not in nearest.weights
    run = source.runs(extents, gap=nearest.stride * source.element.type.bytes)[1]
    run_values = run / (source.adjacent_parts * source.element.type.bytes)
    vector_cycles = costs.pack_transposed_vector_cycles if is_transposed else costs.pack_vector_cycles
    if source.parts > 1 and lane is not None and lane in nearest.weights:
        is_strided = abs(nearest.weights[lane]) > 1  # its parts take several shuffles each
        vector_cycles = costs.pack_transposed_vector_cycles if is_strided else costs.pack_word_vector_cycles
    return vector_cycles * max(1, stride) / min(width, run_values)


def _all(flags: Iterable[Flags]) -> Flags:
    return functools.reduce(operator.and_, flags)


class Model:
    """What all of a nest's tiles have in common."""

    def __init__(self, nest: TypicalNest, cpu: Cpu, ranges: Ranges, max_accumulators: int) -> None:
        self.nest, self.cpu, self.ranges = nest, cpu, ranges
        self.operands = operands(nest, nest.value, nest.condition)
        self.target = operand(nest.target, nest.extents)
        self.footprints = {source.expr: source.distinct(nest.extents) for source in self.operands}
        self.inner_guards = [guard for guard in nest.guards if not nest.is_outer(expr_of(guard))]
        self.absorbed = {source.expr: absorbed_guards(nest, source) for source in self.operands if self.inner_guards}
        inner = [guard for guard in self.inner_guards if is_linear(guard) and nest.reduction]
        shares = [(list(coefficients(band[0])), live_share(nest, band)) for band in parallel_guards(inner)]
        self.borders = [(indices, live) for indices, live in shares if cpu.costs.min_border_share <= live < 1]
        self.banded = {index for index in banded_indices(nest) if nest.extents[index] >= MIN_PEELED_EXTENT}
        # In a scatter such as Y(I(i), j), the index i is better spent on threads than on scattered lanes.
        self.free = [index for index in nest.free if not (nest.ordered and index in self.target.hidden)]
        self.free = [index for index in self.free if index not in untiled(nest)]
        nodes = list(computed_nodes(nest.value, nest.condition))
        subscripts = set(walk(*(source.element.offset for source in self.operands)))
        types = [node.type for node in nodes if node not in subscripts and indices_of(node)]  # others stay scalars
        widest = max(4, *(type.bytes for type in types if type is not Type.INDEX), nest.value.type.bytes)
        self.element_bytes, self.full_width = widest, cpu.vector_bytes // widest
        self.work: dict[frozenset[str], float] = {}  # the operations, by the indices that they depend on
        is_product = isinstance(nest.value, Binary) and nest.value.op == "*" and nest.reduction is Reduction.SUM
        is_product |= isinstance(nest.value, Dot)
        for node in nodes:
            indices = frozenset(nest.extents) if is_product and node is nest.value else indices_of(node)
            self.work[indices] = self.work.get(indices, 0) + own_cost(node)
        if nest.reduction and not is_product:
            steps = 1 if nest.reduction in (Reduction.SUM, Reduction.PRODUCT) else 2
            self.work[frozenset(nest.extents)] = self.work.get(frozenset(nest.extents), 0) + steps
        self.result_cost = cost(nest.result)
        self.point_cost = max(1, sum(map(own_cost, nodes)) + len(self.operands) // 3)
        self.temporaries = 1 if self.point_cost <= 2 else 2 if self.point_cost < 16 else 6  # in registers
        self.additions = 0  # at each point, after a dot instruction that makes none; other units take these
        if isinstance(nest.value, Dot):
            self.additions = DOT_INSTRUCTIONS[nest.value.instruction].operations - 1
            self.temporaries = 1 + self.additions
        room = cpu.registers - 2 if nest.reduction else max(cpu.registers // 2, self.full_width)
        if cpu.vector_bytes == 16:  # there, a broadcast operand takes a register of its own while it waits
            room = min(room, cpu.registers * 3 // 4)
        self.max_accumulators = max(1, min(room, max_accumulators, _MAX_INSTRUCTIONS // self.point_cost))


class Candidates:
    """Tiles with the same lanes. `sizes` counts the lane index in vectors; a tap's size is 1 where it is a loop."""

    def __init__(
        self, model: Model, lane: str | None, width: int, units: Mapping[str, int], sizes: dict[str, Table]
    ) -> None:
        self.model, self.nest, self.lane, self.width, self.sizes = model, model.nest, lane, width, sizes
        nest, costs = model.nest, model.cpu.costs
        self.costs = costs
        self.spans = {i: (np.minimum(n * width, nest.extents[i]) if i == lane else n) - 1 for i, n in sizes.items()}
        tiles = {index: np.ceil(units[index] / size) for index, size in sizes.items()}
        # Costs use the mean tile, which takes the short last one into account.
        self.mean = {index: units[index] / tiles[index] for index in sizes}
        laddered = [index for index in sizes if index in nest.most and index in nest.left]
        for index in laddered:
            tiles[index], self.mean[index] = self._laddered_tiles(index), sizes[index]
        held = [index for index in sizes if index not in nest.reduced or index == lane]
        self.accumulators, self.points = self._product(self.mean, held), self._product(self.mean, sizes)
        self.tiles = self._product(tiles, nest.left) * math.prod(nest.extents[i] for i in nest.left if i not in sizes)
        self.loops = {index: self._trips(index) for index in nest.reduced}
        self.steps = self._product(self.loops, self.loops)
        longest = functools.reduce(np.maximum, self.loops.values(), _ONE)
        has_loops = functools.reduce(operator.or_, map(self._is_looped, nest.reduced), np.False_)
        self.loop_entries = self.steps / longest * has_loops
        self.loads = {source.expr: self._distinct(source, self.mean) for source in model.operands}
        self.arithmetic = sum((self._product(self.mean, on) * work for on, work in model.work.items()), _ZERO)
        self.store = self._store_cycles()
        points = self._product(sizes, sizes)
        copies = {index: np.where(units[index] % size, 2.0, 1.0) for index, size in sizes.items()}
        copies |= dict.fromkeys(laddered, _ONE)
        variants = self._product(copies, sizes)
        self.instructions = variants * (points * model.point_cost + self.store)
        kept = [np.where((n := self._distinct(source, sizes)) < points, n, 0) for source in model.operands]
        largest = functools.reduce(np.maximum, kept, _ZERO)  # that operand is loaded as it is needed
        registers = self._product(sizes, held) + sum(kept) - largest + model.temporaries
        is_small = points * model.point_cost <= _MAX_INSTRUCTIONS
        self.fits = (points == 1) | is_small & (registers <= model.cpu.registers + (0 if nest.reduction else 2))
        self.free_registers = model.cpu.registers - registers
        may_spill = bool(nest.reduction) and all(lane in source.indices for source in model.operands)
        spill_penalty = costs.spill_penalty * (may_spill & (registers > model.cpu.registers - costs.spare_registers))
        if nest.most and nest.reduction:
            registers = registers + (lane in nest.most and lane in nest.reduced)  # the last step's mask
            totals, vectors = self._product(sizes, held), sizes.get(lane or "", _ONE)
            is_fragile = (registers >= model.cpu.registers) & ((points > totals) | (vectors * vectors > totals))
            excess = 1 + np.maximum(registers - model.cpu.registers, 0)
            spill_penalty = spill_penalty + costs.run_time_spill_penalty * excess * is_fragile
        self.code_factor = 1 + costs.variant_penalty * (variants - 1) + costs.point_penalty * points + spill_penalty

    def _laddered_tiles(self, index: str) -> Table:
        """What covering a run-time extent costs, in whole tiles for its typical value: the mean over likely ones."""
        size, costs, total = self.sizes[index], self.costs, _ZERO
        second, alone = np.round(size * 2 / 3), np.minimum(costs.last_rung_factor / size, 1)
        for factor in costs.likely_size_factors:
            length = math.ceil(round(self.nest.extents[index] * factor) / (self.width if index == self.lane else 1))
            whole, rest = np.divmod(length, size)
            exactly = np.where(rest >= second, costs.second_rung_share + (rest - second) * alone, rest * alone)
            overlapped = (rest > 0) * np.where(rest <= second, costs.second_rung_share, 1)
            total = total + (whole + np.where(is_update(self.nest) | (whole == 0), exactly, overlapped)) / factor
        return total / len(costs.likely_size_factors)

    def _product(self, tables: Mapping[str, Table], indices: Iterable[str]) -> Table:
        factors = [tables[index] for index in indices if index in tables]
        return math.prod(factors[1:], start=factors[0]) if factors else _ONE

    def _span(self, index: str) -> Table:
        """How far a tile reaches along an index."""
        return self.spans.get(index, _ZERO)

    def _reach(self, form: Form) -> Table:
        terms = [abs(c) * self.spans[index] for index, c in coefficients(form).items() if index in self.spans]
        return sum(terms[1:], terms[0]) if terms else _ZERO

    def _is_looped(self, index: str) -> Flags | np.bool_:
        """Whether a reduced index has a loop, and is not unrolled whole."""
        return np.True_ if index == self.lane or index not in self.sizes else self.sizes[index] == 1

    def _trips(self, index: str) -> Table:
        """How often the loop of a reduced index runs, for a tile in the middle of the nest."""
        count: Table = _ONE * trips(self.nest, self.model.ranges, index, self._span)
        if index == self.lane:
            return np.ceil(count / self.width) / self.mean[index]
        return np.where(self._is_looped(index), count, 1)

    def _distinct(self, source: Operand, sizes: Mapping[str, Table]) -> Table:
        """The number of different values of an operand in a tile."""
        count = self._product(sizes, source.hidden)
        for axis in source.axes:
            rows = {index: abs(w) for index, w in axis.weights.items() if index in sizes and index != self.lane}
            if len(rows) > 1:
                length = 1 + sum(w * (sizes[index] - 1) for index, w in rows.items())
                count = count * np.minimum(self._product(sizes, rows), length)
            elif rows:
                count = count * self._product(sizes, rows)
            if self.lane and self.lane in axis.weights:
                count = count * sizes[self.lane]
        return count

    def _vector_load(self, stride: int) -> float:
        is_shuffled = 0 < stride <= MAX_SHUFFLED_STRIDE
        return self.costs.unaligned_load_cycles * stride if is_shuffled else self.costs.gather_lane_cycles * self.width

    def _vector_store(self, stride: int, width: Table | int) -> Table | float:
        if 0 < abs(stride) <= MAX_SHUFFLED_STRIDE:
            return self.costs.store_cycles if stride == 1 else self.costs.strided_store_cycles * abs(stride)
        return self.costs.scatter_lane_cycles * width

    def _store_cycles(self) -> Table:
        lane, width, target, costs = self.lane, self.width, self.model.target, self.costs
        result, reduce_round = self.model.result_cost / costs.operations_per_cycle, costs.reduce_round_cycles
        own = 0 if lane in target.hidden else target.strides.get(lane or "", 0)
        if lane is None:
            return self.accumulators * (costs.store_cycles + result)
        if lane in self.nest.reduced:
            each = reduce_round * math.log2(width) + costs.reduced_store_cycles + result
            cycles = self.accumulators / self.mean[lane] * each
        else:
            cycles = self.accumulators * (self._vector_store(own, width) + result)
        # If the target runs along an unrolled index instead of the lanes, the tile is transposed in registers.
        limit = min(abs(own) - 1, MAX_SHUFFLED_STRIDE) if own else MAX_SHUFFLED_STRIDE
        near = [i for i in self.sizes if 0 < abs(target.strides.get(i, 0)) <= limit and i not in target.hidden]
        for index in sorted(near, key=lambda index: -abs(target.strides[index])):
            groups = self.accumulators / self.mean[index] * np.ceil(self.sizes[index] / width)
            rounds = np.ceil(np.log2(np.minimum(self.sizes[index], width)))
            store = costs.transposed_store_factor * self._vector_store(target.strides[index], width) + result
            if lane in self.nest.reduced:
                finish = reduce_round * (math.log2(width) - rounds) + store
                transposed = reduce_round * self.accumulators + groups / self.mean[lane] * finish
            else:
                shuffles = costs.transpose_shuffle_cycles * rounds * 2**rounds
                transposed = groups * (shuffles + min(width, self.nest.extents[lane]) * store)
            cycles = np.where(self.sizes[index] > 1, transposed, cycles)
        return cycles

    def _mask_instructions(self, form: Form, reach: Table, users: Table) -> Table:
        """The mean extra work per step of a constraint that only some tiles satisfy throughout."""
        low, high = limits(interval(form, self.model.ranges))
        indices = [*coefficients(form), *hidden_indices(form)]
        costs = self.costs
        share = np.maximum((reach - low) / (high - low + 1), 0) if is_linear(form) else _ONE
        share = np.where(share > costs.max_masked_share, 1, share)
        for index, step in coefficients(form).items() if form in self.nest.guards else ():
            if index in self.loops and index != self.lane and self.nest.extents[index] >= MIN_PEELED_EXTENT:
                share = np.minimum(share, reach / abs(step) / self.loops[index])
        each_use = costs.vector_mask_use_instructions if self.lane in indices else costs.scalar_mask_use_instructions
        work = share * (costs.mask_instructions * self._product(self.mean, indices) + each_use * users)
        if not self.nest.most.keys().isdisjoint(indices):
            return work * costs.run_time_mask_factor
        return np.where(reach >= high - low, 0 if self.model.cpu.has_masks else users, work)

    def cycles(self, is_packed: Mapping[Expr, Flags]) -> Table:
        """Of the whole nest, given where some operands are packed. A tile that does not fit takes infinitely many."""
        nest, model, lane, width, costs = self.nest, self.model, self.lane, self.width, self.costs
        load_cycles = load_count = l2_bytes = copies = _ZERO
        arithmetic, slowdown, masks = self.arithmetic, _ONE, self._masks(is_packed)
        for source in model.operands:
            loads, is_vector = self.loads[source.expr], lane in source.indices
            stride = 0 if lane in source.hidden else source.in_values(abs(source.strides.get(lane or "", 0)))
            windows = [axis for axis in source.axes if lane in axis.weights and axis.is_window(nest.extents)]
            each: Table | float = self._vector_load(stride) if is_vector else costs.load_cycles
            operations: Table | float = stride if 1 < stride <= MAX_SHUFFLED_STRIDE else 0  # for each load
            factor = self._cache_factor(source, is_vector)
            if isinstance(source.expr, Word):
                each, operations = self._word_in_place(source, source.expr)
                factor = factor * self._apart_factor(source, source.expr)
            if (packed := is_packed.get(source.expr)) is not None:
                from_copy = costs.unaligned_load_cycles if windows and stride == 1 else costs.load_cycles
                each = np.where(packed, from_copy, each)
                operations = np.where(packed, -own_cost(source.expr), operations)
                factor = np.where(packed, self._band_factor(source), factor)
                copies = copies + packed * self._copy_cycles(source)
            arithmetic, slowdown = arithmetic + loads * operations, slowdown * factor
            load_cycles, load_count = load_cycles + loads * each, load_count + loads
            if is_vector and model.footprints[source.expr] * model.element_bytes > model.cpu.l1_bytes * costs.l1_share:
                # In a sliding window such as X(i + k), neighbouring values of k find their line in the cache.
                taps = [index for axis in windows for index in axis.weights if index != lane and stride == 1]
                hits = self._product(self.sizes | {i: nest.extents[i] * _ONE for i in taps if i in nest.reduced}, taps)
                l2_bytes = l2_bytes + loads * width * model.element_bytes / np.minimum(hits, costs.max_window_hits)
        instructions = arithmetic + self.points * model.additions + load_count + masks + costs.loop_instructions
        resources = [
            (arithmetic + masks * costs.mask_operations) / costs.operations_per_cycle,
            load_cycles,
            instructions / costs.instructions_per_cycle,
            l2_bytes / costs.l2_bytes_per_cycle,
        ]
        if nest.reduction:  # each addition to an accumulator waits for the one before
            chain = costs.latency_cycles * self.points / self.accumulators
            resources.append(chain * np.minimum(1, self.steps / costs.full_latency_steps))
        busiest = functools.reduce(np.maximum, resources)
        step = busiest + costs.imperfect_overlap * sum(resources) + masks * costs.mask_stall_cycles
        loops = self._live_share() * self.steps * step * slowdown + costs.loop_entry_cycles * self.loop_entries
        tile = loops + self.store + costs.tile_entry_cycles + self._ragged_tail_cycles()
        total = self.tiles * tile * self.code_factor + copies + costs.code_instruction_cycles * self.instructions
        return np.where(self.fits, total, np.inf)

    def _word_in_place(self, source: Operand, word: Word) -> tuple[float, float]:
        """The cycles of its loads, and the operations that put it together."""
        costs = self.costs
        changes = (word.part_type.bits > source.element.type.bits) * costs.part_shuffle_operations + bool(word.shift)
        if self.lane not in source.indices:
            loads = source.parts if word.step != 1 or source.bounds else 1
            operations = changes + loads - 1
            return loads * costs.load_cycles, operations + bool(operations) * costs.part_shuffle_operations
        stride = 0 if self.lane in source.hidden else abs(source.strides.get(self.lane, 0))
        if stride == source.adjacent_parts == source.parts:
            return self._vector_load(1), changes
        picks = 2 * stride if 1 < stride <= MAX_SHUFFLED_STRIDE else 0  # a shuffle and a blend for each load
        shuffles = source.parts * (1 + picks) - 1
        return source.parts * self._vector_load(stride), changes + shuffles * costs.part_shuffle_operations

    def _apart_factor(self, source: Operand, word: Word) -> Table:
        """The slowdown from interleaving parts in the tile: they take registers, and may use only slivers of lines."""
        costs, size = self.costs, source.element.type.bytes
        if self.lane not in source.indices or source.strides.get(self.lane) == source.adjacent_parts == source.parts:
            return _ONE
        spills: Table = np.maximum(source.parts - self.free_registers, 0) * (self.sizes[self.lane] > 1)
        slivers: Table = np.maximum(LINE_BYTES / ((self._span(self.lane) + 1) * size), 1)
        has_own_lines = abs(typical(word.step)) * size >= LINE_BYTES
        return (1 + costs.spill_penalty * spills) * (1 + costs.sliver_penalty * (slivers - 1) * has_own_lines)

    def _ragged_tail_cycles(self) -> float:
        """Lanes along a range from data end each row with a masked step, whose gathers may branch for each lane."""
        if self.lane not in self.nest.ragged or self.model.cpu.vector_bytes == 64:
            return 0
        gathers = sum(self.lane in source.hidden for source in self.model.operands)
        return self.costs.masked_gather_lane_cycles * self.width * gathers

    def _masks(self, is_packed: Mapping[Expr, Flags]) -> Table:
        """The instructions in a step for the guards and bounds that no packed copy stands in for."""
        model, masks = self.model, _ZERO
        for guard in model.inner_guards:
            reach = self._reach(guard)
            is_kept = math.prod([~packed for expr, packed in is_packed.items() if guard in model.absorbed[expr]])
            masks = masks + (reach > 0) * self._mask_instructions(guard, reach, self.points) * is_kept
        for source in model.operands:
            for bound in (bound for bound in source.bounds if bound not in model.inner_guards):
                users = self.loads[source.expr] * (1 if model.cpu.has_masks else self.width)
                work = self._mask_instructions(bound, self._reach(bound), users)
                masks = masks + work * ~is_packed.get(source.expr, np.False_)
        return masks

    def _copy_cycles(self, source: Operand) -> float:
        nest, costs = self.nest, self.costs
        size = math.prod(axis.length(nest.extents) for axis in find_axes(source.element, nest.extents, self.lane))
        per_element = pack_cycles(source, self.lane, max(self.width, 4), nest.extents, costs)
        return costs.pack_operand_cycles + costs.pack_factor * (size * refills(nest, source)) * per_element

    def _band_factor(self, source: Operand) -> Table:
        """The slowdown from packing a band: it cannot be cut into blocks, so even one tile's copy holds all of it."""
        model = self.model
        if not (banded := model.banded & source.indices):
            return _ONE
        sizes = [self.nest.extents[index] if index in banded else self._span(index) + 1 for index in source.indices]
        panel = math.prod(sizes, start=_ONE) * model.element_bytes
        return np.maximum(1, panel / (model.cpu.l2_bytes * self.costs.band_l2_share)) ** 2

    def _live_share(self) -> Table:
        """The share of the steps that guards do not skip, beyond what `_trips` has found."""
        share = _ONE
        for indices, live in self.model.borders:
            # Loop bounds skip single points, and a tile that holds all of a border leaves its points out.
            spans = [(self._span(index), self.nest.extents[index] - 1) for index in indices]
            is_looped = _all(span == 0 for span, _ in spans)
            counted = self._product(
                {i: self.loops[i] / self.nest.extents[i] for i in indices if i in self.loops}, indices
            )
            is_unrolled = self.lane not in indices and _all(span == whole for span, whole in spans)
            share = share * np.where(is_unrolled, live, np.where(is_looped, live / counted, 1))
        for guard in self.nest.guards:
            if is_linear(guard) and guard not in self.model.inner_guards:
                low, high = limits(interval(guard, self.model.ranges))
                share = share * np.clip((high + 1 + self._reach(guard)) / (high - low + 1), 0, 1)
        return share

    def _cache_factor(self, source: Operand, is_vector: bool) -> Table:
        """The slowdown from reading an operand in place, at strides that caches and prefetchers handle badly."""
        nest, size, costs = self.nest, source.element.type.bytes, self.costs
        footprint = self.model.footprints[source.expr]
        if footprint * source.bytes <= self.model.cpu.l1_bytes * costs.l1_share:
            return _ONE
        far = [index for index, stride in source.strides.items() if abs(stride) * size > LINE_BYTES]
        streams = self._product(self.sizes, [index for index in far if index != self.lane])
        streams_factor = 1 + costs.stream_penalty * (streams - 1)
        if not nest.most.keys().isdisjoint(source.indices):  # some call's strides will make the rows compete
            streams_factor = streams_factor * np.where(streams > costs.max_aliased_rows, costs.aliased_rows_factor, 1)
        if nest.volume < costs.min_reuse * footprint:
            # Rows less than a page apart break up what would be one stream for the prefetcher.
            near = [index for index in far if abs(source.strides[index]) * size < _PAGE_BYTES and index != self.lane]
            run = (self._span(self.lane) + 1) * size if self.lane else size
            breaks = [
                np.where(abs(source.strides[index]) * size > run + LINE_BYTES, self._span(index), 0) for index in near
            ]
            return streams_factor + costs.stream_break_penalty * sum(breaks)
        aliased = [index for index in far if source.strides[index] * size % costs.aliasing_bytes == 0]
        is_crowded = self._product(self.sizes, aliased) > costs.max_aliased_rows
        factor = np.where(is_crowded, costs.aliased_rows_factor, 1.0) * streams_factor
        # A copy also fetches far memory in order, ahead of the arithmetic that would wait for it.
        if footprint * source.bytes > self.model.cpu.l2_bytes:
            factor = factor * (costs.beyond_l2_masked_factor if source.bounds else costs.beyond_l2_factor)
        walks = [index for index in far if index in nest.reduced and nest.extents[index] >= costs.min_walk_steps]
        if any(index in aliased for index in walks):
            factor = factor * costs.aliased_walk_factor
        return factor * (costs.vector_walk_factor if is_vector else costs.scalar_walk_factor) if walks else factor
