"""The library's defs as Functions, loaded on first use in a way that `torch.compile` can trace.

formula("conv", "convolution", (("O", (0, 3, 4, 5, 1, 2)),))   ->  a Function whose O has the channels innermost
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeAlias

from tcdsl.api.function import Function
from tcdsl.api.program import library

# Pairs of an output and its order in memory, as `Function._with_orders` takes them.
Orders: TypeAlias = tuple[tuple[str, tuple[int, ...] | str], ...]

# Attributes rather than a dict: a tracer copies a dict when it first meets it, and would miss later entries.
_made = types.ModuleType("formulas")
_names: dict[tuple[Any, ...], str] = {}


def formula(file: str, name: str, orders: Orders = ()) -> Function:
    return once(_load, file, name, orders)


def once(make: Callable[..., Function], *constants: Any) -> Function:
    """`make(*constants)`, which runs once and is never traced."""
    function: Function = getattr(_made, _name_of(make, *constants))
    return function


def _load(file: str, name: str, orders: Orders) -> Function:
    function = library(file)[name]
    return function._with_orders(dict(orders)) if orders else function


def _name_of(*key: Any) -> str:
    name = _names.get(key)
    if name is None:
        function = key[0](*key[1:])
        name = f"{function.name}_{id(function)}"
        setattr(_made, name, function)
        name = _names.setdefault(key, name)
    return name


# This is what `torch.compiler.assume_constant_result` does, without importing PyTorch.
_name_of._dynamo_marked_constant = True  # type: ignore[attr-defined]
