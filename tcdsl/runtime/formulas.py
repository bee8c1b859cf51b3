"""Extents as one straight-line Python function of a kernel's symbols, for what has to be worked out at each call.

evaluator(((n, 768), (n + 3) // 4), count=1)(10)   ->  ((10, 768), 3)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from tcdsl.arith.extents import Extent

Extents: TypeAlias = "Extent | Sequence[Extents]"

_OPERATIONS = {
    **{op: f"{{0}} {op} {{1}}" for op in "+-*%"},
    "/": "{0} // {1}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
}


def evaluator(extents: Extents, count: int) -> Callable[..., Any]:
    """It takes the values of `count` symbols by their numbers, and gives tuples that are nested as `extents` is.

    Its text holds only numbers and numbered names.
    """
    names: dict[str, str] = {}  # of each step, so that a repeated one is done once

    def step(op: str, left: str, right: str) -> str:
        return names.setdefault(_OPERATIONS[op].format(left, right), f"t{len(names)}")

    def text(item: Extents) -> str:
        if isinstance(item, int):
            return f"{item:d}"
        if isinstance(item, Sequence):
            return f"({''.join([f'{text(part)}, ' for part in item])})"
        return item.fold("{:d}".format, lambda symbol: f"s{symbol.number:d}", step)

    result = text(extents)
    lines = [f"def evaluate({', '.join(f's{number}' for number in range(count))}):"]
    lines += [*(f"{name} = {formula}" for formula, name in names.items()), f"return {result}"]
    scope: dict[str, Callable[..., Any]] = {}
    exec("\n    ".join(lines), {}, scope)
    return scope["evaluate"]
