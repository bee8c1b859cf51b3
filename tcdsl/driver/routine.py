"""A def for one target, which gives the prepared call for any shapes and types.

routine = Routine(origin, "cpu")
signature = routine.signature([Spec((8, 3), "float32"), 2], Type.FLOAT32)   checks the shapes, and compiles nothing
routine.prepare(signature).layouts   ->  [((8,), (1,), float32)]
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from tcdsl.arith.sizes import bind_sizes, shape_of, updated_outputs
from tcdsl.driver.arguments import Argument
from tcdsl.driver.cpu import CpuCall
from tcdsl.driver.origin import Origin
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.signature import CallSignature
from tcdsl.driver.spec import Spec
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import dense_strides, element_strides
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import ShapeError, render
from tcdsl.support.lru import Lru
from tcdsl.support.untraced import handle_of

T = TypeVar("T")

# A prepared call has an entry under its signature, and `dispatch` adds one for each way in which it has been called.
PREPARED: Lru[PreparedCall] = Lru(1024)

MANY_VERSIONS = 200  # more than the layers of a large network ask of one def


class RecompileWarning(UserWarning):
    """A def is being compiled for very many shapes."""


class Routine:
    """With `fixed`, as for a Kernel, it takes only that signature's shapes and types, though in any strides."""

    def __init__(self, origin: Origin, target: str = "cpu", fixed: CallSignature | None = None) -> None:
        self.origin, self.target = origin, target
        self.definition = origin.generic
        self.is_cuda = target.startswith("cuda")
        self.accumulates = bool(updated_outputs(self.definition))
        self.handle = handle_of(self)
        self.num = fixed.num if fixed else None
        self._derived: dict[Hashable, Any] = {}
        self.fixed: PreparedCall | None = None
        if fixed:
            self.fixed = self.prepare(fixed)

    @compiler_entry
    def signature(self, arguments: Sequence[Argument], num: Type, on_gpu: bool = False) -> CallSignature:
        """For converted arguments, with outputs in the def's own layouts."""
        definition = self.origin.bound(num)
        statics, shapes, strides = {}, {}, {}
        for parameter, x in zip(definition.parameters, arguments, strict=True):
            if isinstance(x, int):
                statics[parameter.name] = x
            else:
                shapes[parameter.name] = x.shape
                strides[parameter.name] = dense_strides(x.shape) if isinstance(x, Spec) else element_strides(x)
        if self.fixed:
            _check_shapes(self.fixed, shapes)
        sizes = bind_sizes(definition, shapes, statics)
        for name in definition.outputs:
            shape = shape_of(definition.tensors[name], sizes)
            strides[name] = self.origin.output_strides(name, shape, lambda input: (shapes[input], strides[input]))
        target = "cuda" if on_gpu and not self.is_cuda else self.target
        return CallSignature(target, num, tuple(sizes.items()), tuple(strides.items()))

    def prepare(self, signature: CallSignature) -> PreparedCall:
        if self.fixed and signature == self.fixed.signature:
            return self.fixed
        return PREPARED.get((self.origin, signature)) or self._prepare_anew(signature)

    @compiler_entry
    def _prepare_anew(self, signature: CallSignature) -> PreparedCall:
        call = PREPARED.put((self.origin, signature), _back_end(signature.target)(self.origin, signature))
        if next(self.origin.versions) == MANY_VERSIONS:
            _warn_of_recompiling(self.definition.name)
        return call

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, made once for each key and kept as long as this routine is."""
        if key not in self._derived:
            self._derived.setdefault(key, compiler_entry(make)())
        result: T = self._derived[key]
        return result


def _back_end(target: str) -> type[PreparedCall]:
    # The others are imported on first use, to keep `import tcdsl` fast.
    if target == "reference":
        from tcdsl.driver.interpreted import InterpretedCall

        return InterpretedCall
    if target.startswith("cuda"):
        from tcdsl.driver.cuda import CudaCall

        return CudaCall
    return CpuCall


def _check_shapes(fixed: PreparedCall, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if shape != fixed.shapes[name]:
            raise ShapeError(
                f"{name} has the shape {shape}, but this kernel was compiled for {fixed.shapes[name]}",
                hint=f"call {fixed.definition.name} itself, which takes any shape, or compile it again",
            )


def _warn_of_recompiling(name: str) -> None:
    message = render(
        f"{name} has been compiled {MANY_VERSIONS} times, as each new shape, layout or static scalar recompiles it",
        hint="pad or crop the arguments to a few shapes",
    )
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tcdsl.", "torch._dynamo.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RecompileWarning, stacklevel=level)
