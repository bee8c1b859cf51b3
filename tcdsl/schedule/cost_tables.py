"""The figures of the cost models: a table for each family of CPUs and one for GPUs, which a machine holds as `costs`.

    cpu_costs("znver3", vector_bytes=32, is_arm=False)      ->  ZEN_3
    replace(cpu, costs=CpuCosts(latency_cycles=3))          ->  a CPU with a table of its own

`ZEN_3` was fitted on that processor by `python -m benchmarks.regret`. The other families' tables are `ZEN_3` with the
known differences of their cores, and `ANY_GPU` holds estimates: none of those has been measured. A `penalty` is a share
of the time that is added, and a `factor` multiplies the time.
"""

from typing import NamedTuple  # every warm start loads this file, and dataclasses of this size are slow to define


class CpuCosts(NamedTuple):
    """Of one core, by default Zen 3's. `cpu/tile_costs.py` describes tiles and steps, and `cpu/blocking.py` blocks."""

    store_cost: int = 6  # about the operations that take as long as writing a float and fetching it again

    # A step takes as long as its busiest resource. Operations are on vectors.
    multiplications_per_cycle: float = 2
    builtin_factor: float = 1.8  # on the costs of exp and the like, whose long chains leave the units idle
    operations_per_cycle: float = 2.8
    shuffles_per_cycle: float = 2.1
    instructions_per_cycle: float = 7.9
    latency_cycles: float = 3.8  # of an addition to an accumulator
    overlapped_points: float = 43  # a reduction with so few waits half as long, as the next tile's starts early
    loop_instructions: float = 2.4
    loop_entry_cycles: float = 0.95
    tile_entry_cycles: float = 0.95

    # Loads.
    load_cycles: float = 0.49
    scalar_load_cycles: float = 0.51
    unaligned_load_cycles: float = 0.72
    vector_stall_cycles: float = 0.066  # of each load, which overlap with nothing
    scalar_stall_cycles: float = 0.011
    word_stall_cycles: float = 0.15  # more for a broadcast word, as dot instructions leave few slots for loads
    assembly_stall_cycles: float = 0.35  # of each further load that a vector is put together from
    strided_load_shuffles: float = 1  # for each unit of a short stride
    strided_lane_cycles: float = 0.29  # at a long stride
    strided_lane_shuffles: float = 0.71
    masked_lane_cycles: float = 0.98  # more, if a border crosses such lanes
    gather_lane_cycles: float = 0.79
    aliased_lane_cycles: float = 3  # at a place from data, if all lanes compete for one set of the cache
    ragged_gather_lane_cycles: float = 3  # in the last step of a range from data
    part_shuffles: float = 1.9  # to interleave or widen the parts of a word, or to broadcast it

    # Stores.
    store_cycles: float = 0.24
    partial_store_cycles: float = 0.85  # more, for a number of lanes that is not a power of two
    masked_store_cycles: float = 2  # with AVX-512, for each unit of a short stride
    strided_store_lane_cycles: float = 0.74
    scatter_lane_cycles: float = 3
    phase_store_cycles: float = 1.9  # of a vector that is interleaved with its neighbours first
    reduce_round_cycles: float = 2.5  # of each halving that combines a vector's lanes
    fold_cycles: float = 3.1  # of each accumulator, where several are combined into one vector
    reduced_store_cycles: float = 2
    transpose_shuffle_cycles: float = 0.67  # a tile is transposed if its target does not run along its lanes
    extract_cycles: float = 0.17  # of a row of that which is half a vector or less
    store_overlap: float = 0.2  # the share of a tile's stores that runs beside the next one's steps,
    overlap_cycles: float = 40  # for so long at most

    # Guards that differ inside a tile become masks.
    mask_instructions: float = 1.2  # to compute one
    vector_mask_use_instructions: float = 1.3
    scalar_mask_use_instructions: float = 1.1
    constant_mask_instructions: float = 0.23
    mask_operations: float = 0.33  # the vector operations in each of those instructions
    mask_stall_cycles: float = 0.15  # of each, which overlap with nothing
    border_test_cycles: float = 0.42
    max_masked_share: float = 0.5  # of the tiles; if more need masks, all are charged
    min_border_share: float = 0.6  # of the points; a guard that so many pass cuts only the edges

    # An extent that is a run-time size is covered by a ladder of tiles, as in `cpu/tile_loops.py`.
    likely_size_factors: tuple[float, ...] = (1, 1, 1, 0.6, 0.77, 1.15, 1.4)  # on the typical extent
    second_rung_share: float = 0.8  # of a whole tile's time, as it waits longer for its accumulators
    last_rung_factor: float = 3  # on the time of a row or vector that goes alone
    run_time_mask_factor: float = 2  # no mask along such an extent is a constant
    # For a tile that uses every register, and has taps or more vectors than rows. On Zen 3, several such spilled.
    run_time_spill_penalty: float = 0.05
    run_time_rows: int = 6  # with more rows of an operand in a tile, some strides make them compete in the cache
    run_time_rows_factor: float = 1.15

    # The size of the code.
    code_instruction_cycles: float = 30  # charged once, so that small nests get small code
    variant_penalty: float = 0.0092  # for each further copy of the tile's code, which a short last tile needs
    point_penalty: float = 0.00046  # for each unrolled point
    spill_penalty: float = 0.039  # for each of the spare registers that is lacking
    spare_registers: float = 3.2  # that LLVM wants where all operands are whole vectors
    fragile_spare_registers: float = 0.41  # and where a tile has taps, or more vectors than rows
    mask_registers: float = 1.3  # that a tile needs besides, if its lanes are masked at borders
    spilled_total_penalty: float = 0.11  # for each register that it has not got
    word_spill_penalty: float = 0.1

    # Packing, for each vector of the copy.
    pack_vector_cycles: float = 1.8
    pack_word_vector_cycles: float = 2.2
    pack_transposed_vector_cycles: float = 2.4
    short_read_penalty: float = 0.62  # on that, for each vector's worth of lanes that short rows leave empty
    short_write_penalty: float = 0.7
    pack_mask_cycles: float = 0.81  # for each load of a transposed or gathered vector, if the operand is padded
    pack_border_cycles: float = 1  # more, at the ends of rows that are padded
    pack_element_cycles: float = 0.87
    pack_row_cycles: float = 1.1
    pack_block_cycles: float = 52  # once for each block
    pack_operand_cycles: float = 300  # while the blocks are not known: once for each packed operand,
    pack_factor: float = 1.5  # and on the copying

    # Memory, for each line of 64 bytes. `cpu/plan_costs.py` explains near and far lines, and jumps.
    l2_share: float = 0.9  # of the cache: a box of this size loses half its lines
    l3_bytes: float = 16_000_000  # that a core can count on, likewise
    near_line_cycles: float = 0.27
    near_jump_cycles: float = 0.28
    near_scalar_jump_cycles: float = 0.68
    near_exposed_share: float = 0.06  # that no arithmetic hides
    near_jump_exposed_share: float = 0.68
    crowd_factor: float = 3.8  # on the square of the lines that a set holds, from which it loses half
    mapped_pages: float = 58  # whose addresses the first-level TLB holds
    page_lookup_cycles: float = 1.1
    far_line_cycles: float = 2.4
    far_jump_cycles: float = 4.2
    far_exposed_share: float = 0.26
    far_jump_exposed_share: float = 0.9
    memory_line_cycles: float = 3.6  # more, from beyond the third-level cache
    memory_jump_cycles: float = 30
    written_line_factor: float = 1
    prefetched_runs: float = 33  # that the prefetchers follow at once
    prefetched_written_runs: float = 40
    rival_runs_share: float = 0.66  # of other arrays' runs, which count as well
    crowded_runs_share: float = 0.9  # of those that share their sets, which are lost
    shared_page_share: float = 0.26  # of the lines, which they miss if several runs move through one page
    shared_page_bytes: float = 930  # and lie this far apart
    walked_share: float = 0.2  # of the jumps, which the prefetches of `cpu/walks.py` leave
    written_jump_factor: float = 0.55
    copy_line_cycles: float = 4.8  # a copy has no arithmetic to do while it waits
    transposed_line_penalty: float = 0.47
    copy_jump_cycles: float = 4.1
    shared_copy_line_cycles: float = 6.5

    # Blocks.
    block_cycles: float = 63
    partial_total_cycles: float = 1.2  # to carry a vector of totals from one block of a reduction to the next
    near_total_cycles: float = 0.57  # more, if the block is larger than the first-level cache,
    far_total_cycles: float = 2.3  # and than the second
    merge_line_cycles: float = 3.9  # of each share of a split reduction

    # Threads.
    min_parallel_cycles: float = 50_000  # less work than this is not worth waking a thread for
    parallel_loop_cycles: float = 4000  # of a further one, which packs for all workers or merges their totals
    typical_workers: int = 4
    idle_chunks: float = 1.2  # the time that workers lose at the end of a parallel loop
    chunk_cycles: float = 10_000  # the search starts from chunks of about this much work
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
    panel_store_cost: int = 160  # in a panel, which each pass computes again, and whose launches leave the card idle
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
    step_instructions: float = 32  # besides the arithmetic and the copying; counted in the machine code, like the next
    load_instructions: float = 3
    decode_instructions: float = 4  # to work out one reduced index from the depth
    tensor_instruction_bytes: float = (
        512  # of one factor of the products that tensor cores make in an instruction's time
    )
    shared_read_bytes: float = 8  # that a thread reads from shared memory in a cycle
    shared_read_instructions: float = 0.5  # in each such cycle
    imperfect_overlap: float = 0.125  # the share of every resource's time that is added all the same
    stall_warps: float = 2  # so many resident warps take twice the time, as they cannot fill each other's stalls
    tensor_stall_warps: float = 1  # fewer, as one warp keeps a tensor core busy between its other instructions
    window_misses: float = 0.5  # the share of an overlapping window's loads that the first-level cache does not serve
    barrier_cycles: float = 80  # from a lone block's last arithmetic of one step to its first of the next
    late_copies: float = 0.25  # the share of memory's latency that a lone block waits in each step, if one step ahead
    results_per_cycle: float = 6
    uncounted_registers: int = 32  # of a thread, beyond those for its totals, operands and copies


ZEN_3 = CpuCosts()
# A vector is a whole line, so an unaligned one takes two. Masks are nearly free, and shuffles take two sources.
# Tiles draw on the second-level cache twice as fast, and on Zen 5 those with the fewest vector loads were the quickest.
ZEN_5 = ZEN_3._replace(
    operations_per_cycle=3,
    load_cycles=0.5,
    scalar_load_cycles=0.5,
    unaligned_load_cycles=1.1,
    vector_stall_cycles=0.25,
    scalar_stall_cycles=0.05,
    strided_load_shuffles=0.7,
    store_cycles=1,
    partial_store_cycles=0,
    transpose_shuffle_cycles=0.7,
    mask_instructions=2,
    vector_mask_use_instructions=1,
    scalar_mask_use_instructions=2,
    spare_registers=3,
    mask_registers=0.1,
    pack_vector_cycles=3,
    pack_word_vector_cycles=3.5,
    pack_transposed_vector_cycles=5,
    near_line_cycles=2,
    crowd_factor=1,
)
# Fewer units and narrower decoding, and a third-level cache that is slower and shared by more cores.
SKYLAKE = ZEN_3._replace(
    operations_per_cycle=2.3,
    shuffles_per_cycle=1,
    instructions_per_cycle=5,
    load_cycles=0.5,
    scalar_load_cycles=0.5,
    store_cycles=1,
    transpose_shuffle_cycles=1,
    pack_transposed_vector_cycles=4,
    l3_bytes=8_000_000,
    far_line_cycles=4,
    far_jump_cycles=6,
)
SKYLAKE_SERVER = ZEN_5._replace(
    operations_per_cycle=2,
    shuffles_per_cycle=1,
    instructions_per_cycle=5,
    transpose_shuffle_cycles=1,
    pack_transposed_vector_cycles=6,
    l3_bytes=8_000_000,
    far_line_cycles=7,
    far_jump_cycles=10,
    copy_line_cycles=8,
    shared_copy_line_cycles=12,
)
# Vectors of 16 bytes seldom cross a line, and there are registers to spare.
NEOVERSE = ZEN_3._replace(
    operations_per_cycle=2.3,
    load_cycles=0.5,
    scalar_load_cycles=0.5,
    unaligned_load_cycles=0.55,
    store_cycles=0.7,
    spare_registers=3,
    pack_vector_cycles=1.2,
    pack_transposed_vector_cycles=2,
    far_line_cycles=4,
)
ANY_GPU = GpuCosts()


def cpu_costs(name: str, vector_bytes: int, is_arm: bool) -> CpuCosts:
    """`name` is LLVM's."""
    if is_arm:
        return NEOVERSE
    if name.startswith("znver"):
        return ZEN_5 if vector_bytes == 64 else ZEN_3
    return SKYLAKE_SERVER if vector_bytes == 64 else SKYLAKE
