"""The sizes and costs from which each pass acts.

Most passes pay only on arrays that are too large for the reference interpreter to check. So tests pass in a record
with lower values:

    pipeline.lower(program, cpu, Recipe(Thresholds(factorise_min_points=1)))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

LONG_SUM = 8192  # terms; see `ir/nests/long_sums.py`
MAX_LOOK_BACK = 32  # turns in a sum that is written out; as a vector, 20 that were just stored took twice as long


@dataclass(frozen=True)
class Thresholds:
    """Costs are in the units of `ir/nests/cost.py`. A name starts with its pass."""

    running_min_terms: int = 24  # on Zen 3 a scan takes up to twice as long as all terms at 8, and half as long at 24
    running_stored_cost: int = 8  # of a term, from which a scan with few channels does not compute it itself
    running_block_terms: int = 80  # 48 to 256 are as fast; the rows of a power of two would share sets of the cache
    running_block_multiple: int = 16  # `loop_min_lanes`: a last set with fewer blocks would be transposed by elements
    running_min_blocked_terms: int = 4096  # from here blocks gain a quarter or more
    running_channels: int = 16  # two chunks; at 50 channels, blocks took 3 to 5 times as long
    running_adjacent_channels: int = 2  # blocks of 2 or 3 interleaved channels took 1.2 and 2 times as long

    checkpoint_min_bytes: int = 256 << 20  # of all histories
    checkpoint_min_inputs: int = 4  # the same, in units of all inputs
    checkpoint_max_share: float = 0.5  # of the histories' bytes that may remain

    window_min_points: int = 512
    window_min_overlap: int = 2  # how often the windows reach each element

    cases_min_points: int = 1 << 16  # below this, the further nests cost more than the idle points
    cases_max_work: float = 0.25  # the share of the points that may remain

    hoist_min_sharing: int = 32  # uses of each element, from which scaling a copy of an operand costs a fifth or less

    factorise_min_points: int = 4096
    factorise_min_terms: int = 4  # of an inner sum that saves no loop, but gets a register tile or a second user
    factorise_store_cost: int = 8  # of an element of the new array
    factorise_max_work: float = 0.6  # the share of the work that may remain

    precompute_min_points: int = 1024
    precompute_min_cost: int = 8
    precompute_unpacking_uses: int = (
        16  # with fewer, a register tile shares a cheap unpacking as well as an array would
    )
    precompute_large_uses: int = 16  # of a part that is larger than any array; fewer share it inside a tile

    shared_min_points: int = 1 << 18
    shared_min_cost: int = 12  # that the later sums save at each point; one exp gained 1.4 to 2 times
    shared_min_uses: int = 8  # of each operand; a value of a stored table would only double the table

    gathered_min_points: int = 1 << 15
    gathered_min_uses: float = 1  # of each element; a transposed copy costs under half of what a gather does
    gathered_min_channels: int = 8  # which fill a vector

    winners_min_points: int = 1 << 14  # with fewer, further nests cost more than they save
    winners_table_points: int = 1 << 17  # likewise, as these are a dozen
    winners_table_uses: int = 16  # of each element; distances in 3 dimensions have 6, and gained a quarter
    winners_mask_terms: int = 32  # a word has a bit for each
    winners_sole_terms: int = 96  # at 49 and 72, two scatters took as long as the sums that they replaced
    winners_place_terms: int = 48  # going to one place takes as long as testing so many in vectors of 8
    winners_scatter_terms: int = 8  # for each total; with fewer, clearing the target and missing the cache cost more
    winners_number_uses: int = 16  # of each element, whose check takes a pass through memory
    winners_number_points: int = 1 << 20
    winners_nan_terms: int = 8  # whose tests cost what a copy of the total does
    winners_nan_points: int = 1 << 17

    dot_min_points: int = 512
    dot_max_work: float = 1  # as a share of that without a dot instruction
    dot_store_cost: int = 6  # of an element of a narrow copy
    dot_sum_cost: int = 2  # of a term in the sum that makes up for an offset

    sparse_min_cells: int = 3  # of the target, for each point: the scatter's points are then visited three times

    stage_min_points: int = 1 << 14
    stage_min_cost: int = 8  # of a point's subscripts and tests, for each 16 elements of its row

    widen_min_points: int = LONG_SUM  # that can reach one element
    widen_bucket_points: int = 512  # on average, which leaves room for uneven data
    widen_small_target: int = 1 << 15  # single elements reach a target of this size as fast in float64

    spread_min_points: int = 1 << 16
    spread_min_lanes: int = 8
    spread_cell_points: int = 8  # the least that a share should add to each of its cells, on average

    # A unit is the size of the inputs, or of the outputs.
    panel_min_units: int = 8  # scratch memory may take so many before the largest are cut into panels,
    panel_min_bytes: int = 31 << 20  # and so much more
    panel_any_size: bool = True  # whether that holds at all run-time sizes, or only at the typical ones
    panel_uncached_bytes: int = 2 << 20  # from here on, a cheap table is computed again rather than fetched
    panel_units: int = 2  # the panels of one loop may take so many,
    panel_bytes: int = 14 << 20  # and so much more
    panel_cached_bytes: int = 8 << 20  # they take no more than this, unless further rows share an operand
    panel_group_columns: int = 2048  # of a panel whose rows go through a group; with 0, it has them all
    panel_wait_cost: int = 1 << 20  # of starting a nest on all threads and waiting for the last
    panel_clears_margins: bool = False  # rows beyond a table's edge, which are read though their values go unused
    panel_rows: int | None = None  # of a block; by default those that fit

    pairs_min_depth: int = 8  # terms for each pair; with fewer, a table's arithmetic is no contraction
    pairs_min_side: int = 32  # rows or columns; fewer rows would leave lanes idle
    pairs_min_points: int = 1 << 14  # of a table
    pairs_min_columns: int = 256  # with no diagonal; at 100 to 200, groups were up to a fifth faster
    pairs_block_rows: int | None = None  # by default, those that waste the least
    pairs_block_columns: int = 96  # 72 to 128 are as fast; at 192, a column's operand leaves the first-level cache
    pairs_min_chunks: int = 16
    pairs_kept_bytes: int = 8 << 20  # that a worker may hold between trips, beyond half the size of the arguments
    pairs_share_bytes: int = 8 << 20  # that all shares may take, beyond twice that size
    pairs_always: bool = False  # otherwise only with an exponential or a diagonal

    group_cache_bytes: int | None = None  # where a block of rows stays; by default the machine's
    group_large_bytes: int | None = None  # an array worth keeping there; by default one that does not fit
    group_block_rows: int | None = None  # the fewest rows in a block; by default what the members' tiles need
    group_min_chunks: int = 32
    group_enough_chunks: int = 64
    group_min_gain: float = 0  # in bytes that no longer come from far memory
    group_partials_cost: float = 3  # partial results are cleared, written and merged

    join_min_points: int = 1 << 22  # below this, further parallel loops cost more than idle lanes
    join_copy_cycles: float = 1.5  # of an element of a transposed copy that does not fit the cache
    join_max_work: float = 0.96  # the share of the estimated cycles that may remain

    short_min_points: int = 1 << 14
    short_min_sharing: int = 16  # points for each element of a new array

    pieces_min_points: int = 1 << 14  # below this, a call gains a few microseconds, and each piece has to be compiled
    pieces_min_length: int = 16  # along memory; shorter pieces would each pass over the same cache lines

    loop_min_slice: int = 8  # points, which fill a vector
    loop_state_bytes: int = 1024  # a larger state would not stay in registers
    loop_min_lanes: int = 16  # of a block of channels: two chains of AVX2 vectors
    loop_stream_work: int = 1 << 14  # of a block's turn, if each reads new rows; at 4,096 a filter took a fifth longer
    loop_min_rows: int = 8  # of a block whose turns multiply them by a matrix; 4 to 16 were as fast for a GRU
    loop_chunk_work: int = 1 << 18  # blocks with less go to a thread several at a time
    loop_pool_work: int = 1 << 18  # a turn with this much is worth sharing out, if the loop has no channels
    loop_strip_bytes: int = 8192  # of each staged operand, so that a few fit the first-level cache
    loop_guess_turns: int = 1 << 14  # which give each stretch 500 turns to forget a wrong guess
    loop_piece_points: int = 64  # of a row, which go through all maps together
    loop_lodge_bytes: int = 1 << 19  # a smaller history stays in the second-level cache
    loop_min_strip: int = 8  # turns, which fill a vector

    winograd_min_gain: float = 1.2  # in estimated cycles; of random layers near that, none above it was slower
    winograd_box_patches: int = 256  # from here, transforming the filter again for each box costs under 2%
    winograd_max_bytes: int = 6 << 20  # of a transformed box and filter, which should stay in the last-level cache
    winograd_float_boxes: int = 256  # whose results one float32 total may take; more get further shares, or float64

    clear_min_bytes: int = 24 << 20  # on Zen 3, bypassing the caches is a tenth quicker at 16 MiB, and twice at 30
    carry_max_blocks: int = 16  # more totals of blocks than this are added up in float64
    padding_min_terms: int = 64  # of each total, to pay for checking it
    padding_look_points: float = 8  # that must be saved for each value of a factor that needs a check of its own
    # Taken half the time at random on Zen 3, a branch slows an exp (12) by 10 to 35%, and an atan2 (48) not at all.
    skip_min_cost: int = 48
    poll_work: int = 1 << 23  # about a millisecond of arithmetic, and a fifth of a second if all loads miss

    gpu_threads: int | None = None  # that keep the card busy; by default the machine's
    gpu_running_min_terms: int = 256  # an estimate: below it, all terms take less time than a scan's further launches
    gpu_max_blocks: int = 2**31 - 1  # of a grid, in CUDA
    gpu_group_min_points: int = 512  # of a thread block's turn
    gpu_group_min_bytes: int = 128  # of consecutive memory in a turn: one cache line
    gpu_pairs_min_points: int = 1 << 20  # an estimate: a smaller table stays in the second-level cache of any card
    gpu_pairs_blocks: tuple[tuple[int, int], ...] = (
        (64, 64),
        (64, 32),
        (32, 32),
        (32, 64),
    )  # rows and columns, best first
    gpu_peeled_multiple: int = 16  # the longest side of a thread's tile
    gpu_row_steps: int = 64  # an estimate: a thread takes so many in the time of a launch that looks for longer ranges
    gpu_row_excess: int = 4  # times the typical length, from which a row may be worth a block
    gpu_rows_first_points: int = 1 << 16  # with fewer, a thread for each row is done in the time of a further launch
    gpu_inner_sum_terms: int = 16  # of a scatter's point; fewer cost less than storing their total
    gpu_inner_sum_points: int = 1 << 18
    gpu_spread_cells: int = 1 << 15  # an estimate: atomics on so many elements keep all of the second-level cache busy
    gpu_cell_points: int = 64  # the least that a share of a scatter should add to each of its cells, on average
    gpu_place_terms: int = 256  # an estimate: a matrix product tests so many places in the time of going to one
    gpu_roomy_terms: int = 32  # of an inner sum of any size; fewer are quicker to add again than to fetch
    gpu_running_blocked_terms: int = 512  # an estimate: a thread takes so many in the time of the blocks' launches
    gpu_chain_points: int = 256  # likewise, of a nest beside a loop, in the time of that nest's own launch
    gpu_in_order_points: int = 32  # an estimate: a thread adds so many in the time of a deterministic sum's launches
    # Times, as the bytes that the second-level cache moves meanwhile. Estimates, from counts of instructions.
    gpu_launch_bytes: int = 12 << 20
    gpu_narrow_load_bytes: float = 2.25  # a 16-bit element, loaded alone, takes a dozen instructions

    # A loop runs in one launch. These are estimates, as no GPU has been timed.
    gpu_thread_points: int = 4  # of a nest that a thread runs alone; with more, a warp's lanes would do it sooner
    gpu_many_workers: int = 512  # from here on, threads fill many warps even if each has to run
    gpu_many_thread_points: int = 32  # this many points, which still fit in its registers
    gpu_thread_bytes: int = 512  # of its own arrays: half of the registers that it can have
    gpu_block_bytes: int = 24 * 1024  # likewise, of the shared memory that a block has without asking
    gpu_launch_work: int = 1 << 18  # what one block does in the time of a launch, and of filling and draining the card
    gpu_panel_wait_cost: int = 1 << 27  # an estimate: what a whole card computes in the 5 microseconds of a launch
    gpu_panel_cached_bytes: int = 32 << 20  # most of the second-level cache of an A100 or an H100
    gpu_launch_turns: int = 4096  # a few milliseconds; more go into one launch only if they walk along an array

    def with_gpu_panels(self) -> Thresholds:
        return replace(
            self,
            panel_wait_cost=self.gpu_panel_wait_cost,
            panel_cached_bytes=self.gpu_panel_cached_bytes,
            panel_group_columns=0,
            panel_clears_margins=True,  # so that a check for reads of unwritten memory finds only faults
        )

    def suits_threads(self, runs: Sequence[tuple[int, int]], workers: int) -> bool:
        """Whether a GPU's workers should be threads, not blocks, if each runs nests of so many points so often."""
        points = self.gpu_many_thread_points if workers >= self.gpu_many_workers else self.gpu_thread_points
        return sum(volume * times for volume, times in runs) <= points * sum(times for _, times in runs)
