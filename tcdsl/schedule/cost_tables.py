"""The figures of the cost models: a table for CPUs and one for GPUs, which a machine holds as its `costs`.

    cpu.costs.latency_cycles                            ->  4
    replace(cpu, costs=CpuCosts(latency_cycles=3))      ->  a CPU with a table of its own

All CPUs get `ZEN_5`, which was fitted on that processor with AVX-512. All GPUs get `ANY_GPU`, which holds estimates:
no GPU has run this code. A `penalty` is a share of the time that is added, and a `factor` multiplies the time.
"""

from typing import NamedTuple  # every warm start loads this file, and dataclasses of this size are slow to define


class CpuCosts(NamedTuple):
    """Of one core. Tiles and their steps are described in `cpu/tile_costs.py`, and blocks in `cpu/blocking.py`."""

    store_cost: int = 6  # about the operations that take as long as writing a float and fetching it again

    # A step takes as long as its busiest resource.
    operations_per_cycle: float = 2  # on vectors
    instructions_per_cycle: float = 5
    l2_bytes_per_cycle: float = 24
    latency_cycles: float = 4  # of an addition to an accumulator
    full_latency_steps: float = 8  # a shorter reduction overlaps with the next tile's
    imperfect_overlap: float = 0.08  # the share of every resource's time that is added all the same
    loop_instructions: float = 3
    loop_entry_cycles: float = 4
    tile_entry_cycles: float = 4

    # Loads and stores, of a vector or a scalar.
    load_cycles: float = 0.5
    unaligned_load_cycles: float = 1
    gather_lane_cycles: float = 1.3
    masked_gather_lane_cycles: float = 9  # short of AVX-512; measured on Zen 3, where no mask can be predicted
    store_cycles: float = 1
    strided_store_cycles: float = 2  # for each unit of a short stride
    scatter_lane_cycles: float = 6
    reduce_round_cycles: float = 1.5  # of each halving that combines a vector's lanes
    reduced_store_cycles: float = 2
    transpose_shuffle_cycles: float = 0.7  # a tile is transposed if its target does not run along its lanes
    transposed_store_factor: float = 1.5
    part_shuffle_operations: float = 2  # of a shuffle that interleaves or widens the parts of a word, or broadcasts it

    # Guards that differ inside a tile become masks.
    mask_instructions: float = 3  # to compute one
    vector_mask_use_instructions: float = 1
    scalar_mask_use_instructions: float = 2
    mask_operations: float = 0.5  # the vector operations in each of those instructions
    mask_stall_cycles: float = 0.25  # of each, which overlap with nothing
    max_masked_share: float = 0.5  # of the tiles; if more need masks, all are charged
    min_border_share: float = 0.6  # of the points; a guard that so many pass cuts only the edges

    # An extent that is a run-time size is covered by a ladder of tiles, as in `cpu/tile_loops.py`.
    likely_size_factors: tuple[float, ...] = (1, 1, 1, 0.6, 0.77, 1.15, 1.4)  # on the typical extent
    second_rung_share: float = 0.8  # of a whole tile's time, as it waits longer for its accumulators
    last_rung_factor: float = 3  # on the time of a row or vector that goes alone
    run_time_mask_factor: float = 2  # no mask along such an extent is a constant
    # For a tile that uses every register, and has taps or more vectors than rows. On Zen 3, several such spilled.
    run_time_spill_penalty: float = 0.05

    # The size of the code.
    code_instruction_cycles: float = 30  # charged once, so that small nests get small code
    variant_penalty: float = 0.012  # for each further copy of the tile's code, which a short last tile needs
    point_penalty: float = 0.0004  # for each unrolled point
    spill_penalty: float = 0.1
    spare_registers: int = 3  # with fewer, LLVM spills where all operands are whole vectors

    # Packing.
    pack_element_cycles: float = 1.5
    pack_vector_cycles: float = 5
    pack_word_vector_cycles: float = 2.5  # on Zen 3, packing int8 rows pays from about 12 rows of the other operand
    pack_transposed_vector_cycles: float = 8
    pack_operand_cycles: float = 300  # once for each packed operand
    pack_block_cycles: float = 50  # once for each block of it
    pack_factor: float = 1.5  # on the copying, while the blocks are not known
    band_l2_share: float = 0.25  # of the cache; a banded operand's copy that is larger slows the tile down

    # Operands that do not fit the first-level cache.
    l1_share: float = 0.5  # of the cache, for one operand
    max_window_hits: float = 3  # the loads of a sliding window that share one fetch from the second level
    min_reuse: float = 32  # uses of each element; with fewer, the operand is streamed
    stream_penalty: float = 0.01  # for each further row that a tile reads at once
    stream_break_penalty: float = 0.08  # for each of those that is less than a page from the last
    aliasing_bytes: int = 2048  # rows that are a multiple of this apart compete for the same cache sets
    max_aliased_rows: int = 6
    aliased_rows_factor: float = 1.15
    beyond_l2_factor: float = 1.02
    beyond_l2_masked_factor: float = 1.06
    min_walk_steps: int = 16  # a *walk* is a reduction of this length that reads a new line at each step
    scalar_walk_factor: float = 1.06
    vector_walk_factor: float = 1.12
    aliased_walk_factor: float = 1.15
    sliver_penalty: float = 0.06  # for each further tile that reads words from the same lines; fitted on Zen 3

    # Blocks. The first two also bound a plan's packed copies, so lowering them can make a tuned plan illegal.
    block_l2_share: float = 0.65  # of the cache, for a block's operands
    max_l2_bytes: int = 2 << 20  # a larger cache counts as this
    near_share: float = 0.25  # of that room; an operand that fits stays in the cache, and others are *far*
    near_bytes_per_cycle: float = 48
    far_bytes_per_cycle: float = 14
    far_run_cycles: float = 12  # until the prefetcher has found a new stretch of memory
    block_cycles: float = 250
    partial_total_cycles: float = 3  # to carry a vector of totals from one block of a reduction to the next

    # Threads.
    min_parallel_cycles: float = 50_000  # less work than this is not worth waking a thread for
    parallel_loop_cycles: float = 4000  # of a further one, which packs for all workers or merges their totals
    typical_workers: int = 4
    idle_chunks: float = 1.2  # the time that workers lose at the end of a parallel loop
    enough_chunks: int = 96  # more gain nothing
    many_workers: int = 64
    large_nest_cycles: float = 6_000_000  # from here on, a nest should have a chunk for each of many workers
    few_chunks_penalty: float = 0.06  # if it has not

    # Prefetching in groups.
    prefetch_min_line_cycles: float = 7  # with less arithmetic there is nothing to hide the fetching behind
    prefetch_min_share: float = 0.1  # of a turn's time, for a nest to take part
    prefetch_min_step_lines: float = 0.2  # with fewer, memory is not what the nest waits for
    prefetch_max_step_lines: float = 16


class GpuCosts(NamedTuple):
    """Of one multiprocessor, whose first-level cache serves one line in a cycle."""

    store_cost: int = 40  # as for a CPU
    instructions_per_cycle: float = 4  # each for a whole warp
    l2_bytes_per_cycle: float = 24
    memory_latency_cycles: float = 600
    launch_cycles: float = 4000

    # Nests of any kind, as in `gpu/plan.py`. Cycles are a warp's.
    thread_entry_cycles: float = 4
    loop_cycles: float = 1  # of each step
    index_cycles: float = 1  # to work out one index from a thread's or a step's number
    bound_cycles: float = 0.125  # to test one bound of a masked load
    result_line_cycles: float = 2  # of a line that is read or written after the reduction
    shuffle_cycles: float = 2
    min_occupancy: float = 0.5  # of the threads that keep the card busy; more loads in flight make up for the rest
    min_team_steps: int = 4  # of each thread, below which sharing a reduction costs more than it gives
    min_split_steps: int = 32  # of each thread, below which a second launch does

    # Contractions, as in `gpu/contraction_plan.py`.
    step_instructions: float = 16  # besides the arithmetic and the copying
    load_instructions: float = 2
    decode_instructions: float = 4  # to work out one reduced index from the depth
    tensor_instruction_products: float = 256
    shared_read_bytes: float = 8  # that a thread reads from shared memory in a cycle
    shared_read_instructions: float = 0.5  # in each such cycle
    imperfect_overlap: float = 0.125  # as for a CPU
    stall_warps: float = 2  # so many resident warps take twice the time, as they cannot fill each other's stalls
    results_per_cycle: float = 6
    uncounted_registers: int = 32  # of a thread, beyond those for its totals, operands and copies


ZEN_5 = CpuCosts()
ANY_GPU = GpuCosts()
