"""Thresholds under which the passes act on arrays small enough for the reference interpreter to check."""

import math
from dataclasses import replace

from tcdsl.support.thresholds import Thresholds

# Small shapes get the tiles, groups and rests that large ones do on a real GPU.
TINY_GPU = Thresholds(
    gpu_threads=4,
    gpu_running_min_terms=2,
    gpu_group_min_points=4,
    gpu_group_min_bytes=4,
    gpu_peeled_multiple=2,
    gpu_launch_bytes=0,
    gpu_narrow_load_bytes=1e9,
)

# What runs a GPU's loops, whatever their size.
_NO_THREADS = replace(TINY_GPU, gpu_thread_points=0, gpu_many_thread_points=0, gpu_chain_points=1 << 40)
_THREADS = replace(TINY_GPU, gpu_thread_points=1 << 20, gpu_many_thread_points=1 << 20, gpu_chain_points=1 << 40)
GPU_LOOP_FORMS = {
    "host": replace(_NO_THREADS, gpu_launch_work=0, loop_state_bytes=0),
    "threads": _THREADS,
    "blocks": _NO_THREADS,
    "threads in the workspace": replace(_THREADS, gpu_thread_bytes=0, gpu_launch_turns=2, loop_min_slice=1),
    "blocks in the workspace": replace(_NO_THREADS, gpu_block_bytes=0, gpu_launch_turns=3, gpu_max_blocks=2),
}


def low_thresholds(rng):
    rows = rng.randint(1, 3)
    return Thresholds(
        running_min_terms=rows - 1,
        running_stored_cost=4 * rows,
        running_block_terms=rows + 1,
        running_block_multiple=rows,
        running_min_blocked_terms=4,
        running_adjacent_channels=rows,
        running_channels=(1, 2, 4)[rows - 1],
        checkpoint_min_bytes=(0, 200, 1 << 62)[rows - 1],
        checkpoint_min_inputs=0,
        checkpoint_max_share=math.inf,
        window_min_points=2,
        window_min_overlap=1,
        cases_min_points=1,
        cases_max_work=4,
        hoist_min_sharing=2,
        factorise_min_points=1,
        factorise_min_terms=2,
        factorise_store_cost=0,
        factorise_max_work=4,
        precompute_min_points=8,
        precompute_min_cost=2,
        precompute_unpacking_uses=2,
        precompute_large_uses=2 * rows,
        shared_min_points=1,
        shared_min_cost=2,
        shared_min_uses=0,
        gathered_min_points=1,
        gathered_min_uses=0,
        gathered_min_channels=rows + 1,
        winners_min_points=1,
        winners_table_points=1,
        winners_table_uses=1,
        winners_mask_terms=(32, 4, 0)[rows - 1],
        winners_sole_terms=(5, 2, 1)[rows - 1],
        winners_place_terms=(5, 2, 1)[rows - 1],
        winners_scatter_terms=0,
        winners_number_uses=(0, 1, 16)[rows - 1],
        winners_number_points=1,
        winners_nan_terms=rows,
        winners_nan_points=1,
        dot_min_points=2,
        dot_max_work=math.inf,
        dot_store_cost=(0, 6, 1000)[rows - 1],
        dot_sum_cost=(1000, 2, 0)[rows - 1],
        sparse_min_cells=0,
        stage_min_points=(1, 1, 1 << 62)[rows - 1],
        stage_min_cost=0,
        widen_min_points=3,
        widen_bucket_points=2,
        widen_small_target=8,
        spread_min_points=2,
        spread_min_lanes=2,
        spread_cell_points=1,
        pairs_min_depth=1,
        pairs_min_side=2,
        pairs_min_points=(1, 1, 1 << 62)[rows - 1],  # the last leaves all tables to groups and panels
        pairs_block_rows=rows + 1,
        pairs_block_columns=4 - rows,
        pairs_min_chunks=4,
        pairs_always=True,
        group_large_bytes=1,
        group_block_rows=rows,
        group_min_chunks=2,
        group_enough_chunks=3,
        group_min_gain=-math.inf,
        group_partials_cost=(3, 0, -100)[rows - 1],  # below 0, it prefers groups that sum over their rows
        join_min_points=1,
        join_copy_cycles=(0, -1, 1.5)[rows - 1],
        join_max_work=math.inf,
        short_min_points=1,
        short_min_sharing=1 if rows > 1 else 2,
        pieces_min_points=1,
        pieces_min_length=rows,
        loop_min_slice=rng.choice([1, 8]),
        loop_state_bytes=rng.choice([0, 64, 1024]),
        loop_min_lanes=rng.choice([1, 2, 3, 16]),
        loop_stream_work=rng.choice([1, 64]),
        loop_min_rows=rows,
        loop_chunk_work=rng.choice([1, 256, 1 << 18]),
        loop_pool_work=rng.choice([16, 1 << 18, 1 << 18]),
        loop_strip_bytes=rng.choice([128, 512]),
        loop_guess_turns=rng.choice([2, 1 << 14]),
        loop_piece_points=rng.choice([1, 2, 64]),
        loop_lodge_bytes=0,
        loop_min_strip=rng.choice([1, 2]),
        winograd_min_gain=0,
        winograd_box_patches=(1, 3, 8)[rows - 1],
        winograd_float_boxes=2,
        clear_min_bytes=(0, 1 << 62, 1 << 62)[rows - 1],
        carry_max_blocks=2,
        padding_min_terms=1,
        padding_look_points=0,
        skip_min_cost=2,
        poll_work=40,
        gpu_running_min_terms=rows - 1,
    )


def with_panels(thresholds):
    """Every temporary that can be computed a few rows at a time is, which leaves little for groups."""
    rows = (thresholds.group_block_rows or 4) + 1
    return replace(thresholds, panel_min_units=0, panel_min_bytes=0, panel_bytes=1 << 40, panel_rows=rows)
