"""The library's defs as Functions, loaded on first use in a way that `torch.compile` can trace.

formula("conv", "grouped", (("O", (0, 3, 4, 5, 1, 2)),))   ->  a Function whose O has the channels innermost
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapters
from tcdsl.api.function import Function, with_orders
from tcdsl.api.program import library
from tcdsl.support.untraced import once

# Pairs of an output and its order in memory, as `with_orders` takes them.
Orders: TypeAlias = tuple[tuple[str, tuple[int, ...] | str], ...]


def formula(file: str, name: str, orders: Orders = (), kind: int = 0) -> Function:
    """Each `kind` has a Function of its own, so its calls share no kernel with run-time sizes with another's."""
    return once(_load, file, name, orders, kind)


def kind_for(size: int, most: int) -> int:
    """A size up to `most` is a kind, for a formula that is far slower there if that size is a run-time one."""
    torch = sys.modules.get("torch")
    is_traced = type(size) is not int or (torch is not None and torch.compiler.is_compiling())
    return 0 if is_traced or size > most else size


def operate(
    operator: Callable[..., Any],
    outline: Callable[..., Any] | None,
    arrays: tuple[Any, ...],
    options: tuple[Any, ...] = (),
) -> Any:
    """`operator(*arrays, *options)`. On tensors, its checks and views are made once for all calls of one *outline*.

    Without an outline, that is for all calls with the same shapes and strides.
    `outline` takes the arrays' shapes, with None for an absent one, and then the options. It gives a pair:

    - All that the operator asks of the shapes, besides their ranks and what its formula checks too. None means that
      this call shares nothing with others.
    - The first array's leading sizes, if they are merged into the formula's first axis and split again in the result.
    """
    if kinds.is_torch(arrays[0]):
        return adapters.torch.operate(operator, outline, arrays, options)
    return operator(*arrays, *options)


def _load(file: str, name: str, orders: Orders, kind: int) -> Function:
    function = library(file)[name]
    return with_orders(function, dict(orders)) if orders or kind else function
