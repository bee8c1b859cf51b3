"""Tuning records: the plans of a kernel's nests as JSON, which later releases must go on reading.

{"format": 1, "about": {...}, "plans": {"Y(i:64, j:64; k:64) from A, B": {"lane": "j", "width": 16, ...}}}

A record only ever proposes. Each plan is checked against the nest that today's compiler made, and a nest
without a legal one is left to the cost model. At fast precision, an entry such as "algorithm of Y(...)" says how a
convolution uses Winograd's algorithm, or with {} that it does not.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from tcdsl.ir.nests.nest import Nest, TypicalNest
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.tensor.nodes import Expr
from tcdsl.lower.algorithms.winograd.choice import Options, Picker
from tcdsl.lower.algorithms.winograd.plan import WinogradPlan
from tcdsl.schedule.common.operands import operands
from tcdsl.schedule.cpu.kernel import Planner
from tcdsl.schedule.cpu.plan import CpuPlan, Tile
from tcdsl.schedule.cpu.space import is_legal
from tcdsl.schedule.machines import Cpu

FORMAT = 1

Plans: TypeAlias = Mapping[str, Any]  # by `nest_name`, each as `encode` gives it

T = TypeVar("T")


def write_record(plans: Plans, about: Mapping[str, object]) -> bytes:
    """`about` is for people. Only its "sizes" are read back, to tell which calls need not look for a record."""
    return json.dumps({"format": FORMAT, "about": about, "plans": plans}, indent=1).encode() + b"\n"


def read_record(record: bytes | None) -> Plans:
    """Nothing, if it is missing, damaged or in an unknown format."""
    content = _parsed(record)
    plans = content.get("plans")
    return plans if content.get("format") == FORMAT and isinstance(plans, dict) else {}


def is_newer(record: bytes | None) -> bool:
    version = _parsed(record).get("format")
    return isinstance(version, int) and version > FORMAT


def _parsed(record: bytes | None) -> dict[str, Any]:
    try:
        content = json.loads(record or b"{}")
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def planner_of(plans: Plans) -> Planner:
    return lambda nest, cpu: decode(stored_plan(nest, plans), nest, cpu)


def stored_plan(nest: TypicalNest, plans: Plans) -> Any:
    return stored_under(nest_name(nest), plans)


def stored_under(name: str, plans: Plans) -> Any:
    """The nest's own plan, or else one from a release that numbered the same temporaries differently."""
    if name in plans:
        return plans[name]
    twin = next((other for other in plans if unnumbered(other) == unnumbered(name)), None)
    if twin is None or not isinstance(data := plans[twin], dict):
        return None
    names = dict(zip(*(each.partition(" from ")[2].split(", ") for each in (twin, name)), strict=True))
    lists = {key: data[key] for key in ("packed", "shared") if isinstance(data.get(key), list)}
    return data | {key: [names.get(str(old)) for old in value] for key, value in lists.items()}


def nest_name(nest: TypicalNest) -> str:
    """Nests of one kernel that have the same name share a plan."""
    sources = ", ".join(sorted(_operands(nest)))
    return _heading(nest) + (f" from {sources}" if sources else "")


def _heading(nest: Nest | TypicalNest) -> str:
    sides = [", ".join(f"{i}:{nest.extents[i]}" for i in sorted(side)) for side in (nest.left, nest.reduced)]
    return f"{nest.written}({'; '.join(sides).removesuffix('; ')})"


def algorithm_name(options: Options) -> str:
    return f"algorithm of {unnumbered(_heading(options.nest))}"


def encode_algorithm(plan: WinogradPlan | None) -> dict[str, Any]:
    if plan is None:
        return {}
    return {
        "outputs": {window.position: each.outputs for window, each in plan.algorithms.items()},
        "lane": plan.column,
        "box": plan.typical_box,
        "threads_take_boxes": plan.threads_take_boxes,
        "shares": plan.shares,
        "tile": [plan.tile_rows, plan.panel],
    }


def matching(data: Any, options: Options) -> list[WinogradPlan | None]:
    """A record can only name one of today's options. Where it names none, this is empty."""
    return [plan for plan in (None, *options.plans) if encode_algorithm(plan) == data]


def picker_of(plans: Plans) -> Picker | None:
    def pick(options: Options) -> WinogradPlan | None:
        return [*matching(plans.get(algorithm_name(options)), options), options.default][0]

    return pick if any(name.startswith("algorithm of ") for name in plans) else None


def unnumbered(name: str) -> str:
    """A nest's name without the numbers of its temporaries, as in `Y'2`."""
    return re.sub(r"'\d+", "", name)


def _operands(nest: TypicalNest) -> dict[str, Expr]:
    named: dict[str, Expr] = {}
    for source in operands(nest, nest.value, nest.condition):
        named[fresh_name(source.element.array, named)] = source.expr
    return named


def encode(plan: CpuPlan, nest: TypicalNest) -> dict[str, Any]:
    tile, named = plan.tile, _operands(nest)
    return {
        "lane": tile.lane,
        "width": tile.width,
        "tile": dict(tile.sizes),
        "packed": [name for name, expr in named.items() if expr in tile.packed],
        "shared": [name for name, expr in named.items() if expr in plan.shared],
        "order": list(plan.order),
        "blocks": {index: size for index, size in plan.blocks.items() if size < nest.extents[index]},
        "block_order": list(plan.block_order),
        "splits": plan.splits,
        "cycles": round(tile.cycles),
    }


def decode(data: Any, nest: TypicalNest, cpu: Cpu) -> CpuPlan | None:
    """None unless `data` is a legal plan for this nest."""
    try:
        named = _operands(nest)
        tile = Tile(
            None if data["lane"] is None else checked_as(str, data["lane"]),
            checked_as(int, data["width"]),
            sizes_in(data["tile"]),
            tuple(named[name] for name in names_in(data["packed"])),
            checked_as(int, data["cycles"]),
        )
        plan = CpuPlan(
            tile,
            names_in(data["order"]),
            {**nest.extents, **sizes_in(data["blocks"])},
            names_in(data["block_order"]),
            checked_as(int, data["splits"]),
            tuple(named[name] for name in names_in(data["shared"])),
        )
    except (KeyError, TypeError):
        return None
    return plan if is_legal(nest, plan, cpu) else None


def checked_as(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(value)
    return value


def names_in(value: Any) -> tuple[str, ...]:
    return tuple(checked_as(str, name) for name in checked_as(list, value))


def sizes_in(value: Any) -> dict[str, int]:
    return {index: checked_as(int, size) for index, size in checked_as(dict, value).items()}
