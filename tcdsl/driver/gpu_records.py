"""The plans in a GPU's tuning record. `records.py` has the format, and the rule that a record only ever proposes.

"Y(i:64; k:512) from X": {"kind": "threads", "tile": {"k": 4}, "left": ["i"], "team": 32, ...}
"C(i:64, j:64; k:64) from A, B": {"kind": "product", "tile": [64, 32], "share": [4, 4], "depth": 16, ...}
"block of M(i:64; k:512) from X": {"kind": "block", "threads": 128}
"blocks of pairs": {"shape": [64, 32]}      for all attention-like regions of the kernel; with null, separate launches

An entry holds only what is free to choose. The rest, such as the widths of vectors, is worked out for each kernel, so
one record also serves unaligned arguments.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tcdsl.driver.recipe import Recipe
from tcdsl.driver.records import Plans, checked_as, names_in, nest_name, sizes_in, stored_under
from tcdsl.ir.types import Type
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.gpu.choice import BlockChoice, BlockPlan, Choice, GpuPlan
from tcdsl.schedule.gpu.contraction_form import merged
from tcdsl.schedule.gpu.contraction_plan import ContractionPlan, Copy
from tcdsl.schedule.gpu.plan import ThreadPlan
from tcdsl.schedule.gpu.space import GpuSpace, space_of
from tcdsl.support.thresholds import Thresholds

PAIRS = "blocks of pairs"
_NEVER = 1 << 62


def choice_name(choice: Choice | BlockChoice) -> str:
    if isinstance(choice, BlockChoice):
        return f"block of {nest_name(typical_nest(choice.nests[0]))}"
    return nest_name(typical_nest(choice.nest))


def pairs_options(thresholds: Thresholds) -> list[tuple[dict[str, Any], Thresholds]]:
    """Each entry that a record may have under PAIRS, with the thresholds that make the passes follow it."""
    shapes = thresholds.gpu_pairs_blocks
    blocked = [({"shape": list(shape)}, replace(thresholds, gpu_pairs_blocks=(shape,))) for shape in shapes]
    return [*blocked, ({"shape": None}, replace(thresholds, gpu_pairs_min_points=_NEVER))]


def with_plans(recipe: Recipe, plans: Plans, known: Mapping[str, GpuSpace] | None = None) -> Recipe:
    """`known` has spaces from an earlier lowering of this kernel, which spare listing a contraction's plans again."""

    def planner(choice: Choice | BlockChoice) -> GpuPlan | None:
        data = stored_under(name := choice_name(choice), plans)
        if known and (space := known.get(name)) and space.choice == choice:
            return decode(data, space) or (space.default if isinstance(space.default, ContractionPlan) else None)
        return None if data is None else decode(data, space_of(choice))

    named = (thresholds for data, thresholds in pairs_options(recipe.thresholds) if data == plans.get(PAIRS))
    return replace(recipe, gpu_planner=planner, thresholds=next(named, recipe.thresholds))


def encode(plan: GpuPlan) -> dict[str, Any]:
    match plan:
        case ThreadPlan():
            return {
                "kind": "threads",
                "tile": {index: size for index, size in plan.tile.items() if size > 1},
                "left": list(plan.left),
                "reduced": list(plan.reduced),
                "threads": plan.threads,
                "team": plan.team,
                "is_team_inner": plan.is_team_inner and plan.team > 1,
                "splits": plan.splits,
            }
        case ContractionPlan():
            return {
                "kind": "product",
                "tile": list(plan.tile),
                "share": list(plan.share),
                "depth": plan.depth,
                "tiled": list(plan.tiled.indices),
                "tensor_type": plan.tensor_type and plan.tensor_type.value,
                "along_depth": [copy.is_along_depth for copy in plan.copies],
                "async": [copy.is_async for copy in plan.copies],
                "stages": plan.stages,
                "splits": plan.splits,
            }
        case BlockPlan():
            return {"kind": "block", "threads": plan.threads}


def decode(data: Any, space: GpuSpace) -> GpuPlan | None:
    """None unless `data` is a legal plan in this space."""
    try:
        plan = _parsed(checked_as(dict, data), space)
    except (KeyError, TypeError, ValueError):
        return None
    return space.legal(plan)


def _parsed(data: dict[str, Any], space: GpuSpace) -> GpuPlan:
    def number(key: str) -> int:
        return checked_as(int, data[key])

    def flags(key: str) -> list[bool]:
        return [checked_as(bool, each) for each in checked_as(list, data[key])]

    def pair(key: str) -> tuple[int, int]:
        rows, columns = (checked_as(int, each) for each in checked_as(list, data[key]))
        return rows, columns

    match data["kind"]:
        case "threads":
            orders = names_in(data["left"]), names_in(data["reduced"])
            team = number("team"), checked_as(bool, data["is_team_inner"])
            return ThreadPlan(sizes_in(data["tile"]), *orders, number("threads"), *team, number("splits"))
        case "product":
            tiled = merged(space.nests[0], names_in(data["tiled"]))
            type = None if data["tensor_type"] is None else Type(data["tensor_type"])
            ways = zip(flags("along_depth"), flags("async"), strict=True)
            copies = tuple(Copy(is_along_depth, 1, 1, is_async) for is_along_depth, is_async in ways)
            shape = pair("tile"), pair("share"), number("depth"), tiled, type
            return ContractionPlan(*shape, copies, number("splits"), number("stages"))
        case "block":
            return BlockPlan(number("threads"))
    raise ValueError(data["kind"])
