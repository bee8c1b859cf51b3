"""Estimate the cycles that a nest takes with each of many register tiles, at once, in NumPy arrays.

A *tile* is the points of a nest that are unrolled into straight code. Its *lane* index runs along the vectors. A
*step* is one pass through the tile's reduction loops, which updates each of its accumulators:

    Y(i, j) +=! A(i, k) * B(k, j) in tiles of 6 x 64, with 16 lanes along j      ->      24 accumulators, a step per k

The figures come from `cpu.costs`. All data is taken to be in the first-level cache; `plan_costs.py` adds the rest.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tcdsl.arith.affine import Form, coefficients, hidden_indices, interval, is_linear
from tcdsl.arith.extents import limits
from tcdsl.ir.nests.cost import MAX_SHUFFLED_STRIDE, own_cost
from tcdsl.ir.nests.values import Word
from tcdsl.ir.tensor.nodes import Expr
from tcdsl.schedule.common.operands import (
    LINE_BYTES,
    Operand,
    is_aliasing,
    is_update,
    refills,
)
from tcdsl.schedule.cpu.bands import trips
from tcdsl.schedule.cpu.copy_costs import copy_axes, copy_cycles, copy_of
from tcdsl.schedule.cpu.lane_gathers import pairing_index
from tcdsl.schedule.cpu.tables import Flags, Table, busiest
from tcdsl.schedule.cpu.tile import MIN_PEELED_EXTENT
from tcdsl.schedule.cpu.tile_work import MAX_INSTRUCTIONS, TileWork

_ZERO, _ONE = np.zeros(1), np.ones(1)
_CHEAP_POINT = 6  # operations


def _all(flags: Iterable[Flags]) -> Flags:
    return functools.reduce(operator.and_, flags)


class _Load(NamedTuple):
    """What reading one value of an operand takes."""

    cycles: Table | float  # of the load units
    shuffles: Table | float = 0
    operations: Table | float = 0
    instructions: Table | float = 1  # of the loads


class Candidates:
    """Tiles with the same lanes. `sizes` counts the lane index in vectors; a tap's size is 1 where it is a loop."""

    def __init__(
        self, work: TileWork, lane: str | None, width: int, units: Mapping[str, int], sizes: dict[str, Table]
    ) -> None:
        self.work, self.nest, self.lane, self.width, self.sizes = work, work.nest, lane, width, sizes
        nest, costs = work.nest, work.cpu.costs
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
        self.loads = {s.expr: self._distinct(s, self.mean) * self._share(s.indices) for s in work.operands}
        counts = [(self._product(self.mean, on) * self._share(on), own) for on, own in work.operations.items()]
        self.arithmetic = sum((count * own.total for count, own in counts), _ZERO)
        self.multiplications = sum((count * own.multiplications for count, own in counts), _ZERO)
        self.store = self._store_cycles()
        points = self._product(sizes, sizes)
        copies = {index: np.where(units[index] % size, 2.0, 1.0) for index, size in sizes.items()}
        copies |= dict.fromkeys(laddered, _ONE)
        variants = self._product(copies, sizes)
        self.instructions = variants * (points * work.point_cost + self.store)
        in_vectors = [
            source for source in work.operands if lane in source.indices or source.expr not in work.subscripts
        ]
        kept = [np.where((n := self._distinct(source, sizes)) < points, n, 0) for source in in_vectors]
        largest = functools.reduce(np.maximum, kept, _ZERO)  # that operand is loaded as it is needed
        registers = self._product(sizes, held) + sum(kept) - largest + work.temporaries
        is_small = points * work.point_cost <= MAX_INSTRUCTIONS
        self.fits = (points == 1) | is_small & (registers <= work.cpu.registers + (0 if nest.reduction else 2))
        self.free_registers = work.cpu.registers - registers - work.constants
        self.code_factor = 1 + costs.variant_penalty * (variants - 1) + costs.point_penalty * points
        if nest.reduction:
            self.code_factor = self.code_factor + self._spill_penalty(registers, points, self._product(sizes, held))

    @property
    def _spill_weight(self) -> float:
        """Beside costly arithmetic, a spill matters little."""
        return min(1, _CHEAP_POINT / self.work.point_cost)

    def _spill_penalty(self, registers: Table, points: Table, totals: Table) -> Table:
        """LLVM orders a step's loads early, so tiles that need nearly all registers spill some of the time."""
        nest, lane, costs = self.nest, self.lane, self.costs
        vectors = self.sizes.get(lane or "", _ONE)
        are_all_vectors = all(lane in source.indices for source in self.work.operands)
        is_fragile = (points > totals) | (vectors * vectors > totals)
        wanted = np.where(
            are_all_vectors, costs.spare_registers, np.where(is_fragile, costs.fragile_spare_registers, 0)
        )
        penalty = costs.spill_penalty * self._spill_weight * np.clip(wanted - self.free_registers, 0, 3)
        if not nest.most:
            return penalty
        registers = registers + (lane in nest.most and lane in nest.reduced)  # the last step's mask
        excess = np.maximum(registers + 1 - self.work.cpu.registers, 0)
        return penalty + costs.run_time_spill_penalty * excess * is_fragile

    def _share(self, indices: frozenset[str]) -> Table:
        """Of the steps that work out a value of these indices: one that no reduced index changes is kept."""
        return 1 / self.steps if indices.isdisjoint(self.nest.reduced) else _ONE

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
        count: Table = _ONE * trips(self.nest, self.work.ranges, index, self._span)
        if index == self.lane:
            vectors = np.ceil(count / self.width)  # a loop that guards bound has no short last step
            return np.where(
                count < self.nest.extents[index], np.ceil(vectors / self.sizes[index]), vectors / self.mean[index]
            )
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

    def _load(self, source: Operand, lane: str | None) -> _Load:
        """In place, with the lanes along `lane`."""
        costs = self.costs
        if lane not in source.indices:
            is_converted = source.element.type.bytes < 4 and self.width > 1  # as a scalar, and then broadcast
            return _Load(costs.scalar_load_cycles, is_converted * costs.part_shuffles)
        if lane and lane in source.hidden:
            tap = self.sizes.get(pairing_index(source.element, lane) or "") if lane == self.lane else None
            loads = self.width if tap is None else self.width * np.ceil(tap / 2) / tap
            return _Load(costs.gather_lane_cycles * loads, loads, 0, loads)
        stride = abs(source.strides.get(lane or "", 0))
        if source.hidden and stride > MAX_SHUFFLED_STRIDE and is_aliasing(stride, source.element.type):
            return _Load(costs.aliased_lane_cycles * self.width, self.width, 0, self.width)
        return self._vector_load(source.in_values(abs(source.strides.get(lane or "", 0))), source.bounds)

    def _vector_load(self, stride: int, bounds: Sequence[Form] = ()) -> _Load:
        costs, width = self.costs, self.width
        if stride == 1:
            return _Load(costs.unaligned_load_cycles)
        if 0 < stride <= MAX_SHUFFLED_STRIDE:
            return _Load(costs.unaligned_load_cycles * stride, costs.strided_load_shuffles * stride, 0, stride)
        is_masked = any(self.lane in coefficients(bound) for bound in bounds)
        cycles = (costs.strided_lane_cycles + is_masked * costs.masked_lane_cycles) * width
        return _Load(cycles, costs.strided_lane_shuffles * width, 0, width)

    def _vector_store(self, stride: int, lanes: Table | int) -> Table | float:
        """`lanes` may be fewer than a vector has."""
        costs = self.costs
        if stride == 1:
            is_uneven: Flags = np.frexp(lanes)[0] != 0.5
            return costs.store_cycles + costs.partial_store_cycles * is_uneven
        if stride == 0:
            return costs.scatter_lane_cycles * lanes
        if abs(stride) <= MAX_SHUFFLED_STRIDE and self.work.cpu.vector_bytes == 64:
            return costs.masked_store_cycles * abs(stride)
        return costs.strided_store_lane_cycles * lanes

    def _result_cycles(self, along: str | None) -> Table | float:
        """Of the work on a vector of totals that runs along this index."""
        loads = sum(self._load(source, along).cycles for source in self.work.late_operands)
        return self.work.result_cost / self.costs.operations_per_cycle + loads

    def _store_cycles(self) -> Table:
        lane, width, target, costs = self.lane, self.width, self.work.target, self.costs
        own = 0 if lane in target.hidden else target.strides.get(lane or "", 0)
        if lane is None:
            return self.accumulators * (costs.store_cycles + self._result_cycles(None))
        if lane in self.nest.reduced:
            each = costs.reduce_round_cycles * (width.bit_length() - 1) + costs.reduced_store_cycles
            cycles = self.accumulators / self.mean[lane] * (each + self._result_cycles(None))
        else:
            store = self._vector_store(own, min(width, self.nest.extents[lane]))
            cycles = self.accumulators * (store + self._result_cycles(lane))
        # If the target runs along an unrolled index instead of the lanes, the tile is transposed in registers.
        limit = min(abs(own) - 1, MAX_SHUFFLED_STRIDE) if own else MAX_SHUFFLED_STRIDE
        near = [i for i in self.sizes if 0 < abs(target.strides.get(i, 0)) <= limit and i not in target.hidden]
        for index in sorted(near, key=lambda index: -abs(target.strides[index])):
            cycles = np.where(self.sizes[index] > 1, self._transposed_store_cycles(lane, index), cycles)
            if target.strides[index] == 1 and self.nest.extents[index] == own < min(MAX_SHUFFLED_STRIDE + 1, width):
                interleaved = self.accumulators * (costs.phase_store_cycles + self._result_cycles(lane))
                cycles = np.where(self.sizes[index] == own, interleaved, cycles)
        return cycles

    def _transposed_store_cycles(self, lane: str, index: str) -> Table:
        costs, width, size = self.costs, self.width, self.sizes[index]
        groups = self.accumulators / self.mean[index] * np.ceil(size / width)
        rows = size / np.ceil(size / width)
        rounds: Table = np.frexp(np.ceil(rows) - 1)[1].astype(float)  # of halving them
        store = self._vector_store(self.work.target.strides[index], rows) + costs.extract_cycles * (2 * rows <= width)
        store = store + self._result_cycles(index)
        if lane in self.nest.reduced:
            finish = costs.reduce_round_cycles * (width.bit_length() - 1 - rounds) + store
            return costs.fold_cycles * self.accumulators + groups / self.mean[lane] * finish
        shuffles = costs.transpose_shuffle_cycles * np.ldexp(rounds, rounds.astype(int))
        cycles: Table = groups * (shuffles + min(width, self.nest.extents[lane]) * store)
        return cycles

    def _mask_instructions(self, form: Form, reach: Table, users: Table) -> Table:
        """The mean extra work per step of a constraint that only some tiles satisfy throughout."""
        low, high = limits(interval(form, self.work.ranges))
        indices = [*coefficients(form), *hidden_indices(form)]
        costs = self.costs
        share = np.maximum((reach - low) / (high - low + 1), 0) if is_linear(form) else _ONE
        share = np.where(share > costs.max_masked_share, 1, share)
        for index, step in coefficients(form).items() if form in self.nest.guards else ():
            if index in self.loops and index != self.lane and self.nest.extents[index] >= MIN_PEELED_EXTENT:
                share = np.minimum(share, reach / abs(step) / self.loops[index])
        each_use = costs.vector_mask_use_instructions if self.lane in indices else costs.scalar_mask_use_instructions
        count = share * (costs.mask_instructions * self._product(self.mean, indices) + each_use * users)
        if not self.nest.most.keys().isdisjoint(indices):
            return count * costs.run_time_mask_factor
        return np.where(reach >= high - low, costs.constant_mask_instructions * users * (self.lane in indices), count)

    def cycles(self, is_packed: Mapping[Expr, Flags]) -> tuple[Table, Table]:
        """Of the whole nest, given where some operands are packed: of the tiles, and of the packing.

        A tile that does not fit takes infinitely many.
        """
        nest, work, costs = self.nest, self.work, self.costs
        load_cycles = load_count = shuffles = stalls = copies = _ZERO
        arithmetic, slowdown, masks = self.arithmetic, _ONE, self._masks(is_packed)
        for source in work.operands:
            load = (
                self._word_in_place(source, source.expr)
                if isinstance(source.expr, Word)
                else self._load(source, self.lane)
            )
            factor = self._in_place_factor(source)
            if (packed := is_packed.get(source.expr)) is not None:
                load = _Load(
                    *(np.where(packed, *pair) for pair in zip(self._load_from_copy(source), load, strict=True))
                )
                factor = np.where(packed, 1, factor)
                copies = copies + packed * self._copy_cycles(source)
            loads = self.loads[source.expr]
            load_cycles, load_count = load_cycles + loads * load.cycles, load_count + loads * load.instructions
            arithmetic, shuffles = arithmetic + loads * load.operations, shuffles + loads * load.shuffles
            each_stall = costs.vector_stall_cycles if self.lane in source.indices else costs.scalar_stall_cycles
            is_broadcast_word = source.parts > 1 and self.lane not in source.indices
            each_stall = each_stall + is_broadcast_word * costs.word_stall_cycles
            assembly = (load.instructions - 1) * costs.assembly_stall_cycles
            stalls, slowdown = stalls + loads * (each_stall + assembly), slowdown * factor
        if nest.reduction:  # a total that has to wait in memory holds up every step
            lacking = self._lane_masks(is_packed) * costs.mask_registers - self.free_registers
            slowdown = slowdown * (1 + costs.spilled_total_penalty * self._spill_weight * np.clip(lacking, 0, 2))
        instructions = arithmetic + load_count + shuffles + masks + costs.loop_instructions
        resources = [
            np.maximum(
                self.multiplications / costs.multiplications_per_cycle,
                (arithmetic + shuffles + masks * costs.mask_operations) / costs.operations_per_cycle,
            ),
            shuffles / costs.shuffles_per_cycle,
            load_cycles,
            instructions / costs.instructions_per_cycle,
        ]
        live_steps, live_points = self._live_shares()
        resources = [cycles * live_points for cycles in resources]
        if nest.reduction:  # each addition to an accumulator waits for the one before
            chain = costs.latency_cycles * self.points / self.accumulators
            resources.append(chain * self.steps * self.points / (self.steps * self.points + costs.overlapped_points))
        step = busiest(*resources) + stalls * live_points + masks * costs.mask_stall_cycles
        loops = live_steps * self.steps * step * slowdown + costs.loop_entry_cycles * self.loop_entries
        # Short tiles' stores run beside the next one's steps.
        beside = costs.store_overlap * np.minimum(np.minimum(loops, self.store), costs.overlap_cycles)
        tile = loops + self.store - beside + costs.tile_entry_cycles + self._ragged_tail_cycles()
        total = self.tiles * tile * self.code_factor + costs.code_instruction_cycles * (self.instructions + shuffles)
        return np.where(self.fits, total, np.inf), copies

    def _load_from_copy(self, source: Operand) -> _Load:
        """Packing has converted the values, too."""
        costs, lane = self.costs, self.lane
        is_window = any(lane in axis.weights and axis.is_window(self.nest.extents) for axis in source.axes)
        cycles = costs.unaligned_load_cycles if is_window else costs.load_cycles
        return _Load(cycles if lane in source.indices else costs.scalar_load_cycles, 0, -own_cost(source.expr))

    def _word_in_place(self, source: Operand, word: Word) -> _Load:
        costs = self.costs
        widening = (word.part_type.bits > source.element.type.bits) * costs.part_shuffles
        if self.lane not in source.indices:
            loads = source.parts if word.step != 1 or source.bounds else 1
            is_changed = word.part_type.bits > source.element.type.bits or word.shift or loads > 1
            shuffles = widening + loads - 1 + bool(is_changed) * costs.part_shuffles
            return _Load(loads * costs.scalar_load_cycles, shuffles, bool(word.shift), loads)
        stride = 0 if self.lane in source.hidden else abs(source.strides.get(self.lane, 0))
        if stride == source.adjacent_parts == source.parts:
            return _Load(costs.unaligned_load_cycles, widening, bool(word.shift))
        part, count = self._vector_load(stride), source.parts
        merges = (count * (1 + part.shuffles) - 1) * costs.part_shuffles
        return _Load(count * part.cycles, widening + merges, bool(word.shift), count * part.instructions)

    def _in_place_factor(self, source: Operand) -> Table:
        """The slowdown from the registers that interleaving a word takes, and from rows at run-time strides."""
        costs, lane, factor = self.costs, self.lane, _ONE
        if source.parts > 1 and lane and lane in source.indices and source.strides.get(lane) != source.adjacent_parts:
            spills = np.maximum(source.parts - self.free_registers, 0) * (self.sizes[lane] > 1)
            factor = 1 + costs.word_spill_penalty * spills
        if not self.nest.most.keys().isdisjoint(source.indices):  # at some sizes, they compete for the cache's sets
            far = [i for i, stride in source.strides.items() if abs(stride) * source.bytes > LINE_BYTES and i != lane]
            factor = factor * np.where(
                self._product(self.sizes, far) > costs.run_time_rows, costs.run_time_rows_factor, 1
            )
        return factor

    def _ragged_tail_cycles(self) -> float:
        """Lanes along a range from data end each row with a masked step, whose gathers are slow short of AVX-512."""
        if self.lane not in self.nest.ragged or self.work.cpu.vector_bytes == 64:
            return 0
        gathers = sum(self.lane in source.hidden for source in self.work.operands)
        return self.costs.ragged_gather_lane_cycles * self.width * gathers

    def _masks(self, is_packed: Mapping[Expr, Flags]) -> Table:
        """The instructions in a step for the guards and bounds that no packed copy stands in for."""
        work, masks = self.work, _ZERO
        for guard in work.inner_guards:
            reach = self._reach(guard)
            is_kept = math.prod([~packed for expr, packed in is_packed.items() if guard in work.absorbed[expr]])
            masks = masks + (reach > 0) * self._mask_instructions(guard, reach, self.points) * is_kept
        for source in work.operands:
            for bound in (bound for bound in source.bounds if bound not in work.inner_guards):
                count = self._mask_instructions(bound, self._reach(bound), self.loads[source.expr])
                masks = masks + count * ~is_packed.get(source.expr, np.False_)
        return masks

    def _lane_masks(self, is_packed: Mapping[Expr, Flags]) -> Table:
        """1 where some tiles mask their lanes, and otherwise 0."""
        work, masked = self.work, [_ZERO]
        for source in work.operands:
            if any(self.lane in coefficients(bound) for bound in source.bounds):
                masked.append(_ONE * ~is_packed.get(source.expr, np.False_))
        absorbed = {guard for guards in work.absorbed.values() for guard in guards}
        masked += [_ONE for guard in work.inner_guards if self.lane in coefficients(guard) and guard not in absorbed]
        return functools.reduce(np.maximum, masked)

    def _copy_cycles(self, source: Operand) -> Table:
        nest, lane, costs = self.nest, self.lane, self.costs
        lengths = [axis.length(nest.extents) * _ONE for axis in copy_axes(nest, source, lane)]
        copy, cells = copy_of(nest, source, lane, self.work.cpu), math.prod(lengths, start=_ONE) * refills(nest, source)
        read_row = source.runs(nest.extents)[1] / (source.adjacent_parts * source.element.type.bytes) * _ONE
        return costs.pack_operand_cycles + costs.pack_factor * copy_cycles(copy, cells, read_row, lengths[0], costs)

    def _live_shares(self) -> tuple[Table, Table]:
        """Of the steps that guards do not skip, beyond what `_trips` has found; and of a step's points."""
        share = in_step = _ONE
        for indices, live in self.work.borders:
            # Loop bounds skip single points, and a tile that holds all of a border leaves its points out.
            spans = [(self._span(index), self.nest.extents[index] - 1) for index in indices]
            is_looped = _all(span == 0 for span, _ in spans)
            counted = self._product(
                {i: self.loops[i] / self.nest.extents[i] for i in indices if i in self.loops}, indices
            )
            is_unrolled = self.lane not in indices and _all(span == whole for span, whole in spans)
            share, in_step = share * np.where(is_looped, live / counted, 1), in_step * np.where(is_unrolled, live, 1)
        for guard in self.nest.guards:
            if is_linear(guard) and guard not in self.work.inner_guards:
                low, high = limits(interval(guard, self.work.ranges))
                share = share * np.clip((high + 1 + self._reach(guard)) / (high - low + 1), 0, 1)
        return share, in_step
