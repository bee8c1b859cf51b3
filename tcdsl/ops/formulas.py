"""The library's defs as Functions, loaded on first use in a way that `torch.compile` can trace.

formula("conv", "grouped", (("O", (0, 3, 4, 5, 1, 2)),))   ->  a Function whose O has the channels innermost
"""

from __future__ import annotations

from typing import TypeAlias

from tcdsl.api.function import Function, with_orders
from tcdsl.api.program import library
from tcdsl.support.untraced import once

# Pairs of an output and its order in memory, as `with_orders` takes them.
Orders: TypeAlias = tuple[tuple[str, tuple[int, ...] | str], ...]


def formula(file: str, name: str, orders: Orders = ()) -> Function:
    return once(_load, file, name, orders)


def _load(file: str, name: str, orders: Orders) -> Function:
    function = library(file)[name]
    return with_orders(function, dict(orders)) if orders else function
