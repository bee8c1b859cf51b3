"""The frameworks that take over a call on their arrays, in order to differentiate and trace it, and their adapters.

adapter_for([tensor, 2], out=None)   ->  the module tcdsl.interop.pytorch.entry
adapter_for([ndarray, 2], out=None)  ->  None

An adapter is imported when the first of its arrays is seen, so tcdsl never imports a framework before the user has.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from tcdsl.driver.routine import Routine
from tcdsl.ir.types import Type
from tcdsl.support.untraced import once

# A framework's module: the name of its class of arrays, and its adapter.
_FRAMEWORKS = {"torch": ("Tensor", "tcdsl.interop.pytorch.entry")}


class Adapter(Protocol):
    """`values` has one for each parameter, as the user gave it."""

    def call(self, routine: Routine, values: Sequence[Any], out: Any) -> Any: ...

    def einsum(self, spec: str, arrays: Sequence[Any], out: Any) -> Any:
        """For when the framework is reading the call, and cannot follow the making of a def."""

    def examples_of(self, routine: Routine, values: Sequence[Any]) -> list[Any]:
        """For `tcdsl.compile`: with views or Specs in place of the framework's arrays."""

    def converted(self, routine: Routine, values: Sequence[Any]) -> tuple[list[Any], Type]:
        """For `tcdsl.vjp`: an int or one of the framework's arrays for each value, and the type of `num`."""

    def copy(self, array: Any) -> Any:
        """In the same dimension order."""

    def placeholder(self, array: Any) -> Any:
        """With the same shape, type and dimension order, but next to no memory."""


def adapter_for(values: Sequence[Any], out: Any) -> Adapter | None:
    """That of a framework which has an array among a call's values, or in its `out=`."""
    for name, (array_class, _) in _FRAMEWORKS.items():
        if name in sys.modules:
            kind = getattr(sys.modules[name], array_class)
            for value in values:
                if isinstance(value, kind):
                    return once(_load, name)
    return None if out is None else adapter_for(out if isinstance(out, tuple) else (out,), None)


def adapter_of(name: str) -> Adapter:
    return once(_load, name)


def _load(name: str) -> Adapter:
    return importlib.import_module(_FRAMEWORKS[name][1])
