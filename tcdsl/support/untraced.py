"""Making a Function inside code that `torch.compile` reads, without it reading the compiler too.

once(make, "conv", 2)   ->  what make("conv", 2) gave when it was first asked for
held(handle_of(f))      ->  f

Up to PyTorch 2.11, only constants can be passed to a function that is not traced, so an object goes by its handle.
"""

from __future__ import annotations

import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Attributes rather than a dict: a tracer copies a dict when it first meets it, and would miss later entries.
_made = types.ModuleType("made")
_names: dict[tuple[Any, ...], str] = {}
_held: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def is_compiling() -> bool:
    """Is `torch.compile` reading this call, rather than Python running it?"""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def unread(function: Callable[P, T]) -> Callable[P, T]:
    """After a graph break, `torch.compile` reads every function that runs. On the compiler that takes it seconds."""
    disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
    return disable(function) if disable else function


def handle_of(value: object) -> str:
    """Call it outside traced code. It is random, as a saved graph's guard must not take another object for this one."""
    handle = os.urandom(12).hex()
    _held[handle] = value
    return handle


def held(handle: str) -> Any:
    return _held[handle]


def once(make: Callable[..., T], *constants: Any) -> T:
    """`make(*constants)`, which is kept for good and is never traced."""
    made: T = getattr(_made, _name_of(make, *constants))
    return made


def _name_of(*key: Any) -> str:
    name = _names.get(key)
    if name is None:
        made = key[0](*key[1:])
        name = f"made_{id(made)}"
        setattr(_made, name, made)
        name = _names.setdefault(key, name)
    return name


# This is what `torch.compiler.assume_constant_result` does, without importing PyTorch.
_name_of._dynamo_marked_constant = True  # type: ignore[attr-defined]
