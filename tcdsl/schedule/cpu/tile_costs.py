"""The cycles that a nest takes with each of many register tiles, costed at once as rows of NumPy arrays.

The model is of a core that starts two vector operations and two loads a cycle.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tcdsl.arith.affine import Form, Ranges, coefficients, expr_of, hidden_indices, indices_of, interval, is_linear
from tcdsl.ir.nests.cost import computed_nodes, cost, own_cost
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.tensor.nodes import Binary, Reduction, walk
from tcdsl.ir.types import Type
from tcdsl.schedule.common.operands import LINE_BYTES, Operand, absorbed_guards, find_axes, operand, operands, refills
from tcdsl.schedule.common.vectors import MAX_SHUFFLED_STRIDE
from tcdsl.schedule.cpu.bands import banded_indices, live_share, parallel_guards, trips
from tcdsl.schedule.cpu.tile import MIN_PEELED_EXTENT
from tcdsl.schedule.machines import Cpu

Column: TypeAlias = npt.NDArray[np.float64]  # one number for each candidate tile

_LATENCY = 4
_ISSUE_WIDTH = 5
_L2_BYTES_PER_CYCLE = 24
_MAX_INSTRUCTIONS = 700  # in one step of a tile: bounds the compile time
_CYCLES_PER_INSTRUCTION = 30  # charged once, so that small nests get small code
_PAGE_BYTES = 4096
_MIN_BORDER_SHARE = 0.6  # a guard that more points pass cuts only the edges


def pack_cycles(source: Operand, lane: str | None, width: int, extents: Mapping[str, int]) -> float:
    """The work of copying one element into a packed buffer."""
    nearest = source.axes[0]
    if nearest.stride > MAX_SHUFFLED_STRIDE or width == 1:
        return 1.5
    is_turned = lane in source.indices and lane not in nearest.weights
    run = source.runs(extents, gap=nearest.stride * source.element.type.bytes)[1] / source.element.type.bytes
    return (8 if is_turned else 5) * max(1, nearest.stride) / min(width, run)


class Model:
    """What all of a nest's tiles have in common."""

    def __init__(self, nest: FlatNest, cpu: Cpu, ranges: Ranges, max_accumulators: int) -> None:
        self.nest, self.cpu, self.ranges = nest, cpu, ranges
        self.operands = operands(nest, nest.value, nest.condition)
        self.target = operand(nest.target, nest.extents)
        inner = [g for g in nest.guards if is_linear(g) and not nest.is_outer(expr_of(g)) and nest.reduction]
        shares = [(list(coefficients(band[0])), live_share(nest, band)) for band in parallel_guards(inner)]
        self.borders = [(indices, live) for indices, live in shares if _MIN_BORDER_SHARE <= live < 1]
        self.banded = {index for index in banded_indices(nest) if nest.extents[index] >= MIN_PEELED_EXTENT}
        # An index that moves a scatter's cell is better spent on threads than on scattered lanes.
        self.free = [index for index in nest.free if not (nest.ordered and index in self.target.hidden)]
        nodes = list(computed_nodes(nest.value, nest.condition))
        subscripts = set(walk(*(source.element.offset for source in self.operands)))
        types = [node.type for node in nodes if node not in subscripts]
        widest = max(4, *(type.bytes for type in types if type is not Type.INDEX), nest.value.type.bytes)
        self.element_bytes, self.full_width = widest, cpu.vector_bytes // widest
        self.work: dict[frozenset[str], float] = {}
        is_product = isinstance(nest.value, Binary) and nest.value.op == "*" and nest.reduction is Reduction.SUM
        for node in nodes:
            indices = frozenset(nest.extents) if is_product and node is nest.value else indices_of(node)
            self.work[indices] = self.work.get(indices, 0) + own_cost(node)
        if nest.reduction and not is_product:
            steps = 1 if nest.reduction in (Reduction.SUM, Reduction.PRODUCT) else 2
            self.work[frozenset(nest.extents)] = self.work.get(frozenset(nest.extents), 0) + steps
        self.result_cost = cost(nest.result)
        self.point_cost = max(1, sum(map(own_cost, nodes)) + len(self.operands) // 3)
        self.temporaries = 1 if self.point_cost <= 2 else 2 if self.point_cost < 16 else 6
        room = cpu.registers - 2 if nest.reduction else max(cpu.registers // 2, self.full_width)
        if cpu.vector_bytes == 16:  # there, a broadcast operand takes a register of its own while it waits
            room = min(room, cpu.registers * 3 // 4)
        self.max_accumulators = max(1, min(room, max_accumulators, _MAX_INSTRUCTIONS // self.point_cost))


class Candidates:
    """Tiles with the same lanes and unrolled reduction. `sizes` counts the lane index in vectors."""

    def __init__(
        self,
        model: Model,
        lane: str | None,
        width: int,
        units: Mapping[str, int],
        sizes: dict[str, Column],
        count: int,
    ) -> None:
        self.model, self.nest, self.lane, self.width, self.sizes = model, model.nest, lane, width, sizes
        nest = model.nest
        self.one = np.ones(count)
        tiles = {index: np.ceil(units[index] / size) for index, size in sizes.items()}
        # Costs use the mean tile, which takes the short last one into account.
        self.mean = {index: units[index] / tiles[index] for index in sizes}
        held = [index for index in sizes if index not in nest.reduced or index == lane]
        self.accumulators, self.points = self._product(self.mean, held), self._product(self.mean, sizes)
        self.tiles = self._product(tiles, nest.left) * math.prod(nest.extents[i] for i in nest.left if i not in sizes)
        self.loops = {index: self._trips(index) for index in nest.reduced if index not in sizes or index == lane}
        self.steps = self._product(self.loops, self.loops)
        longest = functools.reduce(np.maximum, self.loops.values(), self.one)
        self.loop_entries = self.steps / longest if self.loops else 0.0
        self.loads = {source.expr: self._distinct(source, self.mean) for source in model.operands}
        self.arithmetic = sum((self._product(self.mean, on) * work for on, work in model.work.items()), 0 * self.one)
        self.store = self._store_cycles()
        points = self._product(sizes, sizes)
        variants = self._product({i: np.where(units[i] % size, 2.0, 1.0) for i, size in sizes.items()}, sizes)
        self.instructions = variants * (points * model.point_cost + self.store)
        kept = [np.where((n := self._distinct(source, sizes)) < points, n, 0) for source in model.operands]
        registers = (
            self._product(sizes, held)
            + sum(kept)
            - functools.reduce(np.maximum, kept, 0 * self.one)
            + model.temporaries
        )
        is_small = points * model.point_cost <= _MAX_INSTRUCTIONS
        self.fits = (points == 1) | is_small & (registers <= model.cpu.registers + (0 if nest.reduction else 2))
        # LLVM keeps a register or two to itself where it has whole vectors to choose from.
        is_tight = all(lane in source.indices for source in model.operands) & (registers > model.cpu.registers - 3)
        self.bias = 1 + 0.012 * (variants - 1) + 0.0004 * points + 0.1 * is_tight * bool(nest.reduction)

    def _product(self, columns: Mapping[str, Column], indices: Iterable[str]) -> Column:
        return functools.reduce(np.multiply, [columns[index] for index in indices if index in columns], self.one)

    def _span(self, index: str) -> Column:
        """How far a tile reaches along an index."""
        size = self.sizes.get(index, self.one) * (self.width if index == self.lane else 1)
        return np.minimum(size, self.nest.extents.get(index, 1)) - 1

    def _reach(self, form: Form) -> Column:
        return sum((abs(c) * self._span(index) for index, c in coefficients(form).items()), 0 * self.one)

    def _trips(self, index: str) -> Column:
        """How often the loop of a reduced index runs, for a tile in the middle of the nest."""
        count: Column = self.one * trips(self.nest, self.model.ranges, index, self._span)
        return np.ceil(count / self.width) / self.mean[index] if index == self.lane else count

    def _distinct(self, source: Operand, sizes: Mapping[str, Column]) -> Column:
        """The number of different values of an operand in a tile."""
        count = self._product(sizes, source.hidden)
        for axis in source.axes:
            rows = {index: abs(w) for index, w in axis.weights.items() if index in sizes and index != self.lane}
            distinct = self._product(sizes, rows)
            if len(rows) > 1:
                distinct = np.minimum(distinct, 1 + sum(w * (sizes[index] - 1) for index, w in rows.items()))
            count = count * distinct * (sizes[self.lane] if self.lane and self.lane in axis.weights else 1)
        return count

    def _vector_store(self, stride: int, width: Column | int) -> Column | float:
        return 1.0 if stride == 1 else 2.0 * abs(stride) if 0 < abs(stride) <= MAX_SHUFFLED_STRIDE else 6.0 * width

    def _store_cycles(self) -> Column:
        lane, width, target = self.lane, self.width, self.model.target
        result = self.model.result_cost / 2
        own = 0 if lane in target.hidden else target.strides.get(lane or "", 0)
        if lane is None:
            return self.accumulators * (1 + result)
        if lane in self.nest.reduced:
            cycles = self.accumulators / self.mean[lane] * (1.5 * math.log2(width) + 2 + result)
        else:
            cycles = self.accumulators * (self._vector_store(own, width) + result)
        limit = min(abs(own) - 1, MAX_SHUFFLED_STRIDE) if own else MAX_SHUFFLED_STRIDE
        near = [i for i in self.sizes if 0 < abs(target.strides.get(i, 0)) <= limit and i not in target.hidden]
        for index in sorted(near, key=lambda index: -abs(target.strides[index])):
            groups = self.accumulators / self.mean[index] * np.ceil(self.sizes[index] / width)
            rounds = np.ceil(np.log2(np.minimum(self.sizes[index], width)))
            store = 1.5 * self._vector_store(target.strides[index], width) + result
            if lane in self.nest.reduced:
                turned = 1.5 * self.accumulators + groups / self.mean[lane] * (
                    1.5 * (math.log2(width) - rounds) + store
                )
            else:
                turned = groups * (0.7 * rounds * 2**rounds + min(width, self.nest.extents[lane]) * store)
            cycles = np.where(self.sizes[index] > 1, turned, cycles)
        return cycles

    def _mask_instructions(self, form: Form, users: Column) -> Column:
        """The mean extra work per step of a constraint that only some tiles satisfy throughout."""
        low, high = interval(form, self.model.ranges)
        indices = [*coefficients(form), *hidden_indices(form)]
        reach = self._reach(form)
        share = np.clip((reach - low) / (high - low + 1), 0, 1) if is_linear(form) else self.one
        share = np.where(share > 0.5, 1, share)
        for index, step in coefficients(form).items() if form in self.nest.guards else ():
            if index in self.loops and index != self.lane and self.nest.extents[index] >= MIN_PEELED_EXTENT:
                share = np.minimum(share, reach / abs(step) / self.loops[index])
        scalar_cost = 1 if self.lane in indices else 2
        work = share * (3 * self._product(self.mean, indices) + scalar_cost * users)
        return np.where(reach >= high - low, 0 if self.model.cpu.has_masks else users, work)

    def cycles(self, packed: tuple[Operand, ...]) -> Column:
        nest, model, lane, width = self.nest, self.model, self.lane, self.width
        absorbed = [guard for source in packed for guard in absorbed_guards(nest, source)]
        load_cycles, load_count, l2_bytes, masks = (0 * self.one for _ in range(4))
        arithmetic, slowdown, copies = self.arithmetic, self.one, 0.0
        inner_guards = [guard for guard in nest.guards if not nest.is_outer(expr_of(guard))]
        for guard in inner_guards:
            if guard not in absorbed:
                masks = masks + np.where(self._reach(guard) > 0, self._mask_instructions(guard, self.points), 0)
        for source in model.operands:
            loads, is_vector = self.loads[source.expr], lane in source.indices
            stride = 0 if lane in source.hidden else abs(source.strides.get(lane or "", 0))
            windows = [axis for axis in source.axes if lane in axis.weights and axis.is_window(nest.extents)]
            footprint = source.distinct(nest.extents)
            if source in packed:
                each = 1.0 if windows and stride == 1 else 0.5
                size = math.prod(axis.length(nest.extents) for axis in find_axes(source.element, nest.extents, lane))
                size *= refills(nest, source)
                if banded := model.banded & source.indices:
                    # A band cannot be cut into blocks, so the copy for even one tile holds all of it.
                    sizes = [nest.extents[i] if i in banded else self._span(i) + 1 for i in source.indices]
                    panel = functools.reduce(np.multiply, sizes, self.one) * model.element_bytes
                    slowdown = slowdown * np.maximum(1, panel / (model.cpu.l2_bytes / 4)) ** 2
                copies += 300 + 1.5 * size * pack_cycles(source, lane, max(width, 4), nest.extents)
                arithmetic = arithmetic - (loads if source.expr is not source.element else 0)
            else:
                each = 0.5 if not is_vector else float(stride) if 0 < stride <= MAX_SHUFFLED_STRIDE else 1.3 * width
                arithmetic = arithmetic + (loads * stride if 1 < stride <= MAX_SHUFFLED_STRIDE else 0)
                for bound in source.bounds:
                    extra = self._mask_instructions(bound, loads * (1 if model.cpu.has_masks else width))
                    masks = masks + (0 if bound in inner_guards else extra)
                slowdown = slowdown * self._cache_penalty(source, is_vector)
            load_cycles, load_count = load_cycles + loads * each, load_count + loads
            if is_vector and footprint * model.element_bytes > model.cpu.l1_bytes // 2:
                # Neighbouring taps of a sliding window find their line in the first-level cache.
                taps = [index for axis in windows for index in axis.weights if index != lane and stride == 1]
                hits = self._product(self.sizes | {i: nest.extents[i] * self.one for i in nest.reduced}, taps)
                l2_bytes = l2_bytes + loads * width * model.element_bytes / np.minimum(hits, 3)
        limits = [
            (arithmetic + masks / 2) / 2,
            load_cycles,
            (arithmetic + load_count + masks + 3) / _ISSUE_WIDTH,
            l2_bytes / _L2_BYTES_PER_CYCLE,
        ]
        chain = _LATENCY * self.points / self.accumulators * np.minimum(1, self.steps / 8) if nest.reduction else 0
        step = np.maximum(functools.reduce(np.maximum, limits), chain) + 0.08 * (sum(limits) + chain) + masks / 4
        tile = self._live_share() * self.steps * step * slowdown + 4 * self.loop_entries + self.store + 4
        total = self.tiles * tile * self.bias + copies + _CYCLES_PER_INSTRUCTION * self.instructions
        return np.where(self.fits, total, np.inf)

    def _live_share(self) -> Column:
        """The share of the steps that guards do not skip, beyond what `_trips` has found."""
        share = self.one
        for indices, live in self.model.borders:
            # Loop bounds skip single points, and a tile that holds all of a border leaves its points out.
            spans = [(self._span(index), self.nest.extents[index] - 1) for index in indices]
            is_looped = np.all([span == 0 for span, _ in spans], axis=0)
            counted = self._product({i: self.loops[i] / self.nest.extents[i] for i in self.loops}, indices)
            is_unrolled = np.all([span == whole for span, whole in spans], axis=0) & (self.lane not in indices)
            share = share * np.where(is_unrolled, live, np.where(is_looped, live / counted, 1))
        for guard in self.nest.guards:
            if is_linear(guard) and self.nest.is_outer(expr_of(guard)):
                low, high = interval(guard, self.model.ranges)
                share = share * np.clip((high + 1 + self._reach(guard)) / (high - low + 1), 0, 1)
        return share

    def _cache_penalty(self, source: Operand, is_vector: bool) -> Column:
        """What reading an operand in place loses to strides that the caches and prefetchers handle badly."""
        nest, size = self.nest, source.element.type.bytes
        footprint = source.distinct(nest.extents)
        if footprint * size <= self.model.cpu.l1_bytes // 2:
            return self.one
        far = [index for index, stride in source.strides.items() if abs(stride) * size > LINE_BYTES]
        streams = self._product(self.sizes, [index for index in far if index != self.lane])
        if nest.volume < 32 * footprint:
            # Rows less than a page apart break up what would be one stream for the prefetcher.
            near = [index for index in far if abs(source.strides[index]) * size < _PAGE_BYTES and index != self.lane]
            run = (self._span(self.lane) + 1) * size if self.lane else size
            breaks = [
                np.where(abs(source.strides[index]) * size > run + LINE_BYTES, self._span(index), 0) for index in near
            ]
            return 1 + 0.01 * (streams - 1) + 0.08 * sum(breaks)
        aliased = [index for index in far if source.strides[index] * size % 2048 == 0]
        penalty = np.where(self._product(self.sizes, aliased) > 6, 1.15, 1.0) * (1 + 0.01 * (streams - 1))
        # A copy also fetches far memory in order, ahead of the arithmetic that would wait for it.
        if footprint * size > self.model.cpu.l2_bytes:
            penalty = penalty * (1.06 if source.bounds else 1.02)
        if any(index in nest.reduced and nest.extents[index] >= 16 for index in aliased):
            penalty = penalty * 1.15
        is_walked_far = any(index in nest.reduced and nest.extents[index] >= 16 for index in far)
        return penalty * (1.0 if not is_walked_far else 1.12 if is_vector else 1.06)
