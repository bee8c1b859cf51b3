"""From text to machine code. What depends on the sizes of a call is here, with its passes in order.

.tc text      parser.parse, check.check       ->  Def           sizes are symbols
Def           derivatives.gradient_source     ->  .tc text      a derivative starts again from the top
Def           fix                             ->  Concrete      sizes, strides and types are fixed
Concrete      lower, or lower_for_gpu         ->  LoopKernel    by way of nests
LoopKernel    interruptible                   ->  LoopKernel    that Ctrl-C can stop; not for an export
LoopKernel    assemble                        ->  object code   for a CPU, through LLVM
LoopKernel    print_cuda, nvrtc.compile_cuda  ->  cubin         for a GPU, through CUDA C
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from tcdsl.arith.extents import Extent
from tcdsl.arith.size_formulas import Sizes
from tcdsl.codegen.llvm import print_llvm
from tcdsl.driver.recipe import DEFAULT, Recipe
from tcdsl.ir.concrete.program import Concrete
from tcdsl.ir.dot_instructions import DotInstruction
from tcdsl.ir.loops.nodes import LoopKernel
from tcdsl.ir.nests.program import GroupedProgram, LoopedProgram
from tcdsl.ir.tensor.nodes import Def
from tcdsl.lower.algorithms.compound_reductions import expand_compound_reductions
from tcdsl.lower.algorithms.disjoint_rows import free_disjoint_rows
from tcdsl.lower.algorithms.estimates import estimates_for_cpu, estimates_for_gpu
from tcdsl.lower.algorithms.factorise import Room, factorise
from tcdsl.lower.algorithms.gpu_scatters import spread_atomics, sum_before_scattering
from tcdsl.lower.algorithms.integer_scatters import add_in_integers, add_launches_in_integers, go_to_places_in_integers
from tcdsl.lower.algorithms.long_scatters import widen_scatters
from tcdsl.lower.algorithms.low_exponentials import use_low_exponentials
from tcdsl.lower.algorithms.narrow.narrow_products import narrow_products
from tcdsl.lower.algorithms.row_totals import total_rows_first
from tcdsl.lower.algorithms.running_reductions import scan_running_reductions
from tcdsl.lower.algorithms.scans import ScanLimits
from tcdsl.lower.algorithms.scatters import spread_scatters
from tcdsl.lower.algorithms.shared_entries import share_entries
from tcdsl.lower.algorithms.short_reductions import write_out_short_reductions
from tcdsl.lower.algorithms.sparse_scatters import round_reached_elements
from tcdsl.lower.algorithms.staged_scatters import stage_scatters
from tcdsl.lower.algorithms.winners.hints import follow_hints
from tcdsl.lower.algorithms.winners.lookups import spare_lookups
from tcdsl.lower.algorithms.winners.nans import set_nans_aside
from tcdsl.lower.algorithms.winners.numbers import rule_out_nans
from tcdsl.lower.algorithms.winners.places import go_to_places
from tcdsl.lower.algorithms.winners.tables import visit_winners
from tcdsl.lower.algorithms.winners.ties import keep_winners
from tcdsl.lower.algorithms.winograd.costs import Core
from tcdsl.lower.algorithms.winograd.rewrite import use_winograd
from tcdsl.lower.bounds.proof import prove_bounds
from tcdsl.lower.bounds.turn_formulas import store_turn_formulas
from tcdsl.lower.checkpoints.checkpoints import keep_checkpoints
from tcdsl.lower.fuse.fuse import fuse_epilogues, inline_maps
from tcdsl.lower.fuse.gathered_copies import copy_gathered_arrays
from tcdsl.lower.fuse.picks import picks_to_maps
from tcdsl.lower.fuse.precompute import precompute
from tcdsl.lower.fuse.redundant import remove_dead, remove_repeats
from tcdsl.lower.fuse.shared_values import share_costly_values
from tcdsl.lower.group.block_groups import form_block_groups
from tcdsl.lower.group.groups import form_groups
from tcdsl.lower.layout.channel_copies import copy_with_channels_last
from tcdsl.lower.layout.clamps import clamp_gathers
from tcdsl.lower.layout.flatten import flatten
from tcdsl.lower.layout.joined_axes import join_axes
from tcdsl.lower.layout.pieces import cut_into_pieces
from tcdsl.lower.layout.short_axes import span_short_axes
from tcdsl.lower.loops.block_sizes import block_sizes
from tcdsl.lower.loops.blocks import share_out_channels
from tcdsl.lower.loops.borders import straighten_borders
from tcdsl.lower.loops.chains import shorten_chains
from tcdsl.lower.loops.copies import spare_copies
from tcdsl.lower.loops.endless import cut_endless_loops
from tcdsl.lower.loops.gpu_workers import GpuChooser
from tcdsl.lower.loops.guessing import guess_states
from tcdsl.lower.loops.histories import shorten_histories
from tcdsl.lower.loops.interleaving import interleave_maps
from tcdsl.lower.loops.invariants import hoist_invariants
from tcdsl.lower.loops.lodging import lodge_histories
from tcdsl.lower.loops.repeats import share_repeats
from tcdsl.lower.loops.staging import stage_strips
from tcdsl.lower.loops.stretches import grouping_stretchwise, stretchwise
from tcdsl.lower.loops.taps import write_out_taps
from tcdsl.lower.loops.uses import loops_in
from tcdsl.lower.loops.workers import has_small_turns, keep_states_near, make_private, run_small_turns_alone
from tcdsl.lower.normalise.cases import split_cases
from tcdsl.lower.normalise.versions import to_nests
from tcdsl.lower.normalise.windows import straighten_windows
from tcdsl.lower.pairwise.blockwise import block_pairs
from tcdsl.lower.pairwise.gpu import Card, block_pairs_for_gpu
from tcdsl.lower.panels.budget import Budget, Trial
from tcdsl.lower.panels.panels import cut_into_panels, is_over_budget
from tcdsl.lower.specialise.assigning import split_assignments
from tcdsl.lower.specialise.specialise import specialise
from tcdsl.runtime.jit import compile_object
from tcdsl.schedule.common.skipping import skip_unneeded
from tcdsl.schedule.cpu.dots import use_dot_instructions
from tcdsl.schedule.cpu.kernel import schedule
from tcdsl.schedule.cpu.narrow_arithmetic import narrow_arithmetic
from tcdsl.schedule.cpu.polls import with_polls
from tcdsl.schedule.gpu.kernel import schedule_for_gpu
from tcdsl.schedule.gpu.pairs.plan import resident_blocks
from tcdsl.schedule.machines import WARP, Cpu, Gpu
from tcdsl.support.precision import Precision
from tcdsl.support.stack import with_deep_stack
from tcdsl.support.thresholds import Thresholds
from tcdsl.transforms.halves import widen_half_temporaries


@with_deep_stack
def fix(
    definition: Def, sizes: Sizes, strides: Mapping[str, tuple[Extent, ...]], precision: Precision = Precision.STRICT
) -> Concrete:
    run = DEFAULT.run
    definition = run(widen_half_temporaries, definition)  # an undeclared float16 temporary is stored as float32
    definition = run(store_turn_formulas, definition)  # a bound such as int(pow(2, t)) is treated as data
    unproved = prove_bounds(definition, sizes)  # refute a subscript, prove it, or leave it to run time
    program = run(specialise, definition, sizes, strides, unproved)  # numbers for sizes; conversions and checks
    return replace(program, precision=precision)


@with_deep_stack
def lower(program: Concrete, cpu: Cpu, recipe: Recipe = DEFAULT, rerun_site: int | None = None) -> LoopKernel:
    """With `rerun_site`, the kernel fails with that site where a sum that is not finite would have to run again."""
    run, thresholds = recipe.run, recipe.thresholds
    nests = run(clamp_gathers, nests_for_cpu(program, cpu, recipe))  # a checked subscript needs no mask
    flat = run(flatten, nests)  # layouts for temporaries; subscripts become offsets
    flat = run(use_dot_instructions, flat, cpu, _dots(program, cpu), thresholds)  # several narrow terms in each lane
    flat = run(narrow_arithmetic, flat)  # bytes stay bytes, where that gives the same values
    loops = run(schedule, flat, cpu, thresholds, recipe.planner, rerun_site)  # tiles, blocks, packed copies, chunks
    return run(skip_unneeded, loops, thresholds)  # branches around costly values that no lane needs


@with_deep_stack
def lower_for_gpu(program: Concrete, gpu: Gpu, aligned: bool = True, recipe: Recipe = DEFAULT) -> LoopKernel:
    """`aligned` says that the address of every argument is a multiple of 16."""
    run, thresholds = recipe.run, recipe.thresholds
    flat = run(flatten, nests_for_gpu(program, gpu, recipe))
    # Launches, blocks and tiles.
    loops = run(schedule_for_gpu, flat, gpu, thresholds, aligned, recipe.gpu_planner, program.precision)
    return run(skip_unneeded, loops, thresholds)


@with_deep_stack
def nests_for_cpu(program: Concrete, cpu: Cpu, recipe: Recipe) -> GroupedProgram:
    run, thresholds = recipe.run, recipe.thresholds
    nests = _normalise(program, ScanLimits.of_cpu(thresholds), recipe)
    nests = recipe.run_stretchwise(visit_winners, nests, thresholds)  # a table's gradient is 0 but at its winners
    fused = _fuse(nests, cpu.costs.store_cost, recipe, room=Room.ALL)
    bounded = _algorithms_for_cpu(fused, program, cpu, recipe)
    if _has_more_arrays(fused, nests) and is_over_budget(bounded, program.saved, thresholds, _trial(cpu, thresholds)):
        lean = _fuse(nests, cpu.costs.store_cost, recipe)
        bounded = bounded if lean.steps == fused.steps else _algorithms_for_cpu(lean, program, cpu, recipe)
    if not any(loops_in(bounded.steps)):  # panels and blocks have their memory planned already
        each = recipe.run_stretchwise
        bounded = each(span_short_axes, bounded, cpu.vector_bytes // 4, thresholds)  # lanes cross groups of channels
        bounded = each(use_low_exponentials, each(remove_repeats, bounded))  # those of a softmax cannot overflow
    grouped = run(
        grouping_stretchwise(form_groups), bounded, cpu.l2_bytes, thresholds
    )  # a block of rows stays in cache
    grouped = run(follow_hints, grouped)  # a sum of zeros is skipped
    if not cpu.triple.startswith(("aarch64", "arm64")):  # Arm's one instruction keeps a NaN
        grouped = run(rule_out_nans, grouped, thresholds)
    if program.precision is Precision.FAST:
        core = Core(cpu.vector_bytes, cpu.registers, cpu.l2_bytes)
        direct = recipe.show("direct", grouped)
        grouped = run(use_winograd, direct, core, thresholds, recipe.picker)  # fewer products for three taps
    grouped = run(join_axes, recipe.show("apart", grouped), cpu.vector_bytes, thresholds)  # short sides become one
    grouped = run(cut_into_pieces, recipe.show("uncut", grouped), thresholds)  # a concatenation becomes plain copies
    return recipe.show("grouped", grouped)


@with_deep_stack
def nests_for_gpu(program: Concrete, gpu: Gpu, recipe: Recipe) -> GroupedProgram:
    run, each, thresholds = recipe.run, recipe.run_stretchwise, recipe.thresholds
    nests = _normalise(program, ScanLimits.of_gpu(gpu.threads, thresholds), recipe)
    nests = each(write_out_short_reductions, nests)  # as maps, they can be inlined
    fused = _fuse(nests, gpu.costs.store_cost, recipe, Room.PRODUCTS)
    bounded, budget = _algorithms_for_gpu(fused, program, gpu, recipe), thresholds.with_gpu_panels()
    if _has_more_arrays(fused, nests) and is_over_budget(bounded, program.saved, budget, _gpu_trial(gpu, budget)):
        lean = _fuse(nests, gpu.costs.store_cost, recipe)
        bounded = bounded if lean.steps == fused.steps else _algorithms_for_gpu(lean, program, gpu, recipe)
    grouped = run(grouping_stretchwise(form_block_groups), bounded, gpu.multiprocessors, thresholds)  # in shared memory
    if program.is_deterministic:
        grouped = run(add_launches_in_integers, grouped, thresholds)
    if not any(loops_in(nests.steps)):  # panels and blocks have their memory planned already
        copied = run(copy_with_channels_last, grouped, gpu.tensor_types(program.precision), thresholds)
        if copied is grouped or not Budget(bounded, program.saved, budget).is_broken_by(grouped, copied):
            grouped = copied
    return recipe.show("grouped", grouped)


def _has_more_arrays(fused: LoopedProgram, nests: LoopedProgram) -> bool:
    return any(array is not nests.arrays.get(name) for name, array in fused.arrays.items())


def _algorithms_for_cpu(nests: LoopedProgram, program: Concrete, cpu: Cpu, recipe: Recipe) -> LoopedProgram:
    """From fused nests to those that keep to the budget for scratch memory."""
    run, each, thresholds = recipe.run, recipe.run_stretchwise, recipe.thresholds
    nests = _winners(nests, recipe)
    nests = each(narrow_products, nests, cpu.dots, thresholds)  # integer factors come to fit a dot instruction
    nests = each(remove_dead, each(estimates_for_cpu, nests))  # a sum whose factors were moved may have to run again
    nests = run(stretchwise(share_entries, in_workers=False), nests, thresholds)  # inner sums of a ragged softmax
    nests = run(stretchwise(free_disjoint_rows, in_workers=False), nests, thresholds)  # ranges that do not overlap
    nests = each(round_reached_elements, nests, thresholds)  # a half-precision table is not converted whole
    nests = run(stretchwise(stage_scatters, in_workers=False), nests, thresholds)  # places are computed in vectors
    nests = each(widen_scatters, nests, thresholds, may_count=True)  # one element's long sum is carried in float64
    nests = each(remove_repeats, nests)  # several scatters may ask whether the same ranges overlap
    nests = _loops_for_cpu(nests, cpu, recipe)
    blocked = run(block_pairs, nests, cpu.vector_bytes // 4, thresholds)  # attention goes a block of scores at a time
    bounded = _bounded(blocked, program, cpu, recipe)
    if blocked.steps != nests.steps and is_over_budget(bounded, program.saved, thresholds, _trial(cpu, thresholds)):
        bounded = _bounded(nests, program, cpu, recipe)  # the blocks need a table that panels can then no longer cut
    return bounded


def _without_lookups(nests: LoopedProgram, recipe: Recipe) -> LoopedProgram:
    each = recipe.run_stretchwise
    spared = each(spare_lookups, nests, recipe.thresholds)  # the term at the place of a maximum is that maximum
    return nests if spared.steps == nests.steps else each(remove_dead, each(fuse_epilogues, each(remove_dead, spared)))


def _winners(nests: LoopedProgram, recipe: Recipe) -> LoopedProgram:
    each, thresholds = recipe.run_stretchwise, recipe.thresholds
    nests = each(
        keep_winners, _without_lookups(nests, recipe), thresholds
    )  # the gradient of a maximum searches only once
    return each(go_to_places, nests, thresholds)  # a sum in which data picks one place goes straight there


def _bounded(nests: LoopedProgram, program: Concrete, cpu: Cpu, recipe: Recipe) -> LoopedProgram:
    run, thresholds = recipe.run, recipe.thresholds
    nests = run(stretchwise(set_nans_aside, in_workers=False), nests, thresholds)  # a search rarely meets a NaN
    nests = run(stretchwise(copy_gathered_arrays, in_workers=False), nests, thresholds)  # channels come innermost
    nests = run(stretchwise(spread_scatters, in_workers=False), nests, thresholds)  # lanes and threads for collisions
    # Where groups would leave a temporary that dwarfs the arguments, it is computed in blocks for each pass over it.
    return run(cut_into_panels, recipe.show("whole", nests), program.saved, thresholds, _trial(cpu, thresholds))


def _trial(cpu: Cpu, thresholds: Thresholds) -> Trial:
    def scratch(program: GroupedProgram) -> tuple[Extent, Extent]:
        loops = schedule(flatten(follow_hints(program)), cpu, thresholds, None, None)
        return loops.workspace_bytes, loops.private_bytes

    return Trial(lambda program: grouping_stretchwise(form_groups)(program, cpu.l2_bytes, thresholds), scratch)


def _algorithms_for_gpu(nests: LoopedProgram, program: Concrete, gpu: Gpu, recipe: Recipe) -> LoopedProgram:
    """From fused nests to those that keep to the budget for the workspace."""
    nests = _without_lookups(nests, recipe)
    if has_loops := any(loops_in(nests.steps)):  # these go first, or their passes would take blocks of pairs for loops
        nests = _loops_for_gpu(_sums_for_gpu(nests, program, recipe, in_workers=True), gpu, recipe)

    def finished(nests: LoopedProgram) -> LoopedProgram:
        nests = nests if has_loops else _sums_for_gpu(nests, program, recipe, in_workers=False)
        return _bounded_for_gpu(nests, program, gpu, recipe)

    card = Card(gpu.multiprocessors, functools.partial(resident_blocks, gpu, program.precision))
    budget = recipe.thresholds.with_gpu_panels()
    blocked = recipe.run(block_pairs_for_gpu, nests, card, program.precision, recipe.thresholds)  # no table of scores
    bounded = finished(blocked)
    if blocked.steps != nests.steps and is_over_budget(bounded, program.saved, budget, _gpu_trial(gpu, budget)):
        return finished(nests)  # the blocks need a table that panels can then no longer cut
    return bounded


def _sums_for_gpu(nests: LoopedProgram, program: Concrete, recipe: Recipe, in_workers: bool) -> LoopedProgram:
    run, thresholds = recipe.run, recipe.thresholds
    if not in_workers:  # the passes on loops would give its scatters to single threads
        nests = run(stretchwise(go_to_places_in_integers, in_workers), nests, thresholds)  # data picks one place
    nests = run(sum_before_scattering, nests, thresholds)  # with tiles or teams
    nests = run(stretchwise(remove_dead, in_workers), run(stretchwise(estimates_for_gpu, in_workers), nests))
    nests = run(stretchwise(total_rows_first, in_workers), nests, thresholds)  # threads can then share each range
    if program.is_deterministic:
        nests = run(stretchwise(free_disjoint_rows, in_workers), nests, thresholds)  # these need no atomics
        nests = run(add_in_integers, nests, thresholds)  # whose atomics give the same sum in any order
    nests = run(stretchwise(widen_scatters, in_workers), nests, thresholds, may_count=False)
    return run(spread_atomics, nests, thresholds)  # a small target gets copies


def _bounded_for_gpu(nests: LoopedProgram, program: Concrete, gpu: Gpu, recipe: Recipe) -> LoopedProgram:
    each, thresholds = recipe.run_stretchwise, recipe.thresholds.with_gpu_panels()
    trial = _gpu_trial(gpu, thresholds)
    if is_over_budget(nests, program.saved, thresholds, trial):
        lean = each(remove_dead, each(inline_maps, nests, gpu.costs.panel_store_cost))  # cheap tables need no panels
        nests = nests if is_over_budget(lean, program.saved, thresholds, trial) else lean
    return recipe.run(cut_into_panels, recipe.show("whole", nests), program.saved, thresholds, trial)


def _gpu_trial(gpu: Gpu, thresholds: Thresholds) -> Trial:
    def group(program: LoopedProgram) -> GroupedProgram:
        return grouping_stretchwise(form_block_groups)(program, gpu.multiprocessors, thresholds)

    def scratch(program: GroupedProgram) -> tuple[Extent, Extent]:
        return schedule_for_gpu(flatten(program), gpu, thresholds, aligned=True).workspace_bytes, 0

    return Trial(group, scratch)


def _dots(program: Concrete, cpu: Cpu) -> list[DotInstruction]:
    return [instruction for instruction in cpu.dots if instruction.is_exact or program.precision is Precision.FAST]


def _loops_for_cpu(nests: LoopedProgram, cpu: Cpu, recipe: Recipe) -> LoopedProgram:
    if not any(loops_in(nests.steps)):
        return nests
    run, thresholds, lanes = recipe.run, recipe.thresholds, cpu.vector_bytes // 4
    nests = run(straighten_borders, nests)  # a wrapped or clamped neighbour is read as a plain one
    nests = run(hoist_invariants, nests, thresholds)  # what no turn changes is computed once
    choose = functools.partial(block_sizes, lanes=lanes, thresholds=thresholds)
    nests = run(share_out_channels, nests, choose)  # a worker takes a block of channels through all turns
    nests = run(shorten_histories, nests, thresholds)  # only the slices that are read again are kept
    nests = run(share_repeats, nests, thresholds)  # a costly value is computed once, for all nests and the next turn
    nests = run(spare_copies, nests, thresholds)  # a state is updated in place, or takes turns with another
    nests = run(lodge_histories, nests, thresholds)  # a history lives in the output that replaces it
    nests = run(shorten_chains, nests)  # a state enters a minimum or maximum last
    nests = run(guess_states, nests, thresholds)  # with few channels, stretches of turns become the channels
    nests = run(share_out_channels, nests, choose)
    is_small = functools.partial(has_small_turns, work=thresholds.loop_pool_work)
    nests = run(run_small_turns_alone, nests, is_small)  # threads do not wait for one another in each
    nests = run(keep_states_near, nests, thresholds)  # a worker's states can stay in registers
    nests = run(make_private, nests, lanes)  # each worker has its own temporaries
    nests = run(stage_strips, nests, thresholds)  # turns that run along memory are transposed in strips
    return run(interleave_maps, nests, thresholds)  # a long row goes through a turn's maps piece by piece


def _loops_for_gpu(nests: LoopedProgram, gpu: Gpu, recipe: Recipe) -> LoopedProgram:
    if not any(loops_in(nests.steps)):
        return nests
    run, thresholds = recipe.run, recipe.thresholds
    nests = run(hoist_invariants, nests, thresholds)
    chooser = GpuChooser(nests, gpu.multiprocessors, thresholds)
    nests = run(cut_endless_loops, nests, chooser.fits_a_launch, thresholds)  # no launch runs for ever
    nests = run(share_out_channels, nests, chooser.block_sizes, chooser.may_join)  # a thread or a block for each
    nests = run(shorten_histories, nests, thresholds)
    nests = run(spare_copies, nests, thresholds)
    nests = run(run_small_turns_alone, nests, chooser.fits_one_block)  # one launch of one thread or block
    return run(make_private, run(keep_states_near, nests, thresholds), WARP)


def _normalise(program: Concrete, scans: ScanLimits, recipe: Recipe) -> LoopedProgram:
    run, thresholds = recipe.run, recipe.thresholds
    program = run(keep_checkpoints, program, thresholds)  # a huge history is recomputed, a segment at a time
    program = run(split_assignments, program)  # `op=!` on a slice becomes a reduction and an `=`
    program = run(scan_running_reductions, program, scans)  # a loop keeps the total so far
    program = run(expand_compound_reductions, program)  # logsumexp, argmax and argmin become two reductions each
    program = run(straighten_windows, program, thresholds)  # a clamped, mirrored or wrapped window gets a plain copy
    program = run(split_cases, program, thresholds)  # narrow alternatives of a guard are reduced one by one
    nests = run(to_nests, program, thresholds)  # dense boxes of indices, with one writer for each element
    return run(write_out_taps, nests)  # a short sum over the last few turns becomes a map


def _fuse(nests: LoopedProgram, store_cost: int, recipe: Recipe, room: Room = Room.NONE) -> LoopedProgram:
    """Decide which values are stored."""
    each, thresholds = recipe.run_stretchwise, recipe.thresholds
    nests = each(remove_dead, recipe.show("unfused", nests))  # what is never read
    nests = each(remove_repeats, nests)  # what is computed twice
    nests = each(picks_to_maps, nests)  # zeros with one value in each row need no scatter
    nests = each(remove_dead, each(inline_maps, nests, store_cost))  # a cheap map moves into its readers
    nests = each(factorise, nests, thresholds, room)  # a sum of products goes index by index
    nests = each(remove_dead, each(fuse_epilogues, nests))  # a map of a reduction's result moves into its store
    if is_roomy := room is Room.ALL:
        nests = each(share_costly_values, nests, thresholds)  # what several sums compute at each point
    nests = each(precompute, nests, thresholds, is_roomy)  # a costly part that many points share gets an array
    return recipe.show("fused", each(remove_repeats, nests))


@with_deep_stack
def excess_bytes(program: Concrete, shared: Extent, private: Extent, recipe: Recipe) -> Extent:
    """By how much a call's scratch memory is over the budget, if it can be at any run-time size; otherwise 0."""
    arguments = LoopedProgram(program.name, program.arrays, program.arguments, ())
    return Budget(arguments, program.saved, recipe.thresholds).excess_bytes(shared, private)


@with_deep_stack
def interruptible(loops: LoopKernel, recipe: Recipe) -> LoopKernel:
    return recipe.run(with_polls, loops, recipe.thresholds)


@with_deep_stack
def assemble(loops: LoopKernel, cpu: Cpu) -> bytes:
    return compile_object(print_llvm(loops, cpu, is_standalone=False), cpu)
