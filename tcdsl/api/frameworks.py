"""The frameworks that take over a call on their arrays, in order to differentiate and trace it, and their adapters.

adapter_for(f, [tensor, 2], out=None)   ->  the module tcdsl.interop.pytorch.entry
adapter_for(f, [ndarray, 2], out=None)  ->  None

An adapter is imported when the first of its arrays is seen, so tcdsl never imports a framework before the user has.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from tcdsl.api import kinds
from tcdsl.driver.routine import Routine
from tcdsl.ir.types import Type


class _Framework(NamedTuple):
    module: str  # that holds its class of arrays
    array_class: str
    adapter: str


# On the CPU, JAX's arrays that hold values are read through DLPack, like any other library's.
_FRAMEWORKS = {
    "torch": _Framework("torch", "Tensor", "tcdsl.interop.pytorch.entry"),
    "jax": _Framework("jax.core", "Tracer", "tcdsl.interop.jax.entry"),
}


class Adapter(Protocol):
    """`values` has one for each parameter, as the user gave it."""

    def call(self, routine: Routine, values: Sequence[Any], out: Any) -> Any: ...

    def einsum(self, spec: str, arrays: Sequence[Any], out: Any, keywords: Mapping[str, Any]) -> Any:
        """For when the framework is reading the call, and cannot follow the making of a def."""

    def examples_of(self, routine: Routine, values: Sequence[Any]) -> list[Any]:
        """For `tcdsl.compile`: with views or Specs in place of the framework's arrays."""

    def converted(self, routine: Routine, values: Sequence[Any]) -> tuple[list[Any], Type]:
        """For `tcdsl.vjp`: an int or one of the framework's arrays for each value, and the type of `num`."""

    def lost_types(self, num: Type) -> frozenset[Type]:
        """Those that the framework would round, so that no value of theirs may be saved for a backward pass."""

    def copy(self, array: Any) -> Any:
        """In the same dimension order."""

    def placeholder(self, array: Any) -> Any:
        """With the same shape, type and dimension order, but next to no memory."""


def adapter_for(routine: Routine, values: Sequence[Any], out: Any) -> Adapter | None:
    """That of a framework which has an array among a call's values, or in its `out=`."""
    adapter = _by_class(values)
    if adapter is not None:
        return adapter
    if out is not None:
        return _by_class(out if isinstance(out, tuple) else (out,))
    return adapters.jax if kinds.is_call_for_xla(routine, values) else None


def _by_class(values: Sequence[Any]) -> Adapter | None:
    for name, framework in _FRAMEWORKS.items():
        module = sys.modules.get(framework.module)
        if module is not None:
            array_class = getattr(module, framework.array_class)
            for value in values:
                if isinstance(value, array_class):
                    adapter: Adapter = getattr(adapters, name)
                    return adapter
    return None


def _load(name: str) -> ModuleType:
    if name not in _FRAMEWORKS:
        raise AttributeError(name)
    adapter = importlib.import_module(_FRAMEWORKS[name].adapter)
    setattr(adapters, name, adapter)
    return adapter


# `adapters.torch` is loaded on first use. It is a module because `torch.compile` asks one for a missing attribute,
# where it would trace any other object's way of loading.
adapters = ModuleType("adapters")
adapters.__getattr__ = _load  # type: ignore[method-assign]
