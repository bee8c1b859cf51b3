"""A def for one target, which gives the prepared call for any shapes and types.

routine = Routine(origin, "cpu")
signature = routine.signature([Spec((8, 3), "float32"), 2], Type.FLOAT32)   checks the shapes, and compiles nothing
routine.prepare(signature).layouts   ->  [((8,), (1,), float32)]
routine.bind((((8, 3), (3, 1)), 2), Type.FLOAT32)   ->  that call, or one of a kernel with run-time sizes
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from tcdsl.arith.sizes import bind_sizes, shape_of, updated_outputs
from tcdsl.driver import options
from tcdsl.driver.arguments import Argument, layouts_of
from tcdsl.driver.bound import Call
from tcdsl.driver.choice import Chooser
from tcdsl.driver.cpu import CpuCall
from tcdsl.driver.origin import Origin
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.signature import CallSignature, Layouts
from tcdsl.driver.spec import is_declared_dynamic
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import canonical_strides
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import ShapeError, render
from tcdsl.support.lru import Lru
from tcdsl.support.precision import Precision
from tcdsl.support.untraced import handle_of

if TYPE_CHECKING:
    from tcdsl.driver.declared import DeclaredCalls

T = TypeVar("T")

# A prepared call has an entry under its signature, and `dispatch` adds one for each way in which it has been called.
PREPARED: Lru[PreparedCall] = Lru(1024)

MANY_VERSIONS = 200  # more than the layers of a large network ask of one def


class RecompileWarning(UserWarning):
    """A def is being compiled for very many shapes."""


class Routine:
    """With `fixed`, as for a Kernel, it takes only that signature's shapes and types, though in any strides."""

    def __init__(
        self, origin: Origin, target: str = "cpu", fixed: CallSignature | None = None, is_dynamic: bool | None = None
    ) -> None:
        self.origin, self.target = origin, target
        self.definition = origin.generic
        self.is_cuda = target.startswith("cuda")
        self.accumulates = bool(updated_outputs(self.definition))
        self.handle = handle_of(self)
        self.num = fixed.num if fixed else None
        # Whether sizes that change become run-time ones, if that is not left to the options: a Kernel's derivatives
        # are as it is.
        self.is_dynamic = bool(fixed.symbols) if fixed else is_dynamic
        self.static_limits = [(n, *p.type.limits) for n, p in enumerate(self.definition.parameters) if p.static]
        self.unconverted: dict[Hashable, Type] = {}  # `num`, by the types of arguments that `dispatch` took as they are
        self._derived: dict[Hashable, Any] = {}
        self._fast: Routine | None = None
        self.fixed: PreparedCall | None = None
        self.declared: DeclaredCalls | None = None  # if `fixed` has run-time sizes
        if fixed:
            self._fix(fixed)

    @compiler_entry
    def _fix(self, signature: CallSignature) -> None:
        self.fixed = self.prepare(signature)
        if signature.symbols:
            from tcdsl.driver.declared import DeclaredCalls

            self.declared = DeclaredCalls(self.fixed, self.prepare)

    def as_chosen(self) -> Routine:
        """The routine for the precision that the options ask for now.

        Only the ways into tcdsl ask. What is derived from a routine has its precision, whenever and wherever it runs.
        """
        return self.at_fast_precision() if options.is_fast() else self

    def at_fast_precision(self) -> Routine:
        """A Kernel's routine keeps its own."""
        if self._fast is None and not self.fixed:
            origin = self.origin.at(Precision.FAST)
            self._fast = self.derived("fast", lambda: Routine(origin, self.target, is_dynamic=self.is_dynamic))
        return self._fast or self

    def bind(self, layouts: Layouts, num: Type, on_gpu: bool = False) -> Call | None:
        """What runs one call, whose arguments have been converted and have these layouts.

        Only a Kernel with run-time sizes gives None: it takes the arrays at `declared.varying` as dense copies.
        """
        if declared := self.declared:
            if (call := declared.bind(layouts)) or declared.fits_if_dense(layouts):
                return call
            declared.refuse(self.signature_of(layouts, num, on_gpu))
        exact, target = partial(self.signature_of, layouts, num, on_gpu), self._target(on_gpu)
        if not self.fixed:
            chooser, is_dynamic = self._chooser(target, num), self.is_dynamic
            if is_dynamic is None:
                is_dynamic = (chooser.has_families and options.is_still_dynamic()) or options.is_dynamic()
            if is_dynamic:
                return chooser.bind(layouts, exact, self.prepare)
        return self.prepare(exact())

    def _chooser(self, target: str, num: Type) -> Chooser:
        choosers = self.origin.choosers
        chooser: Chooser = choosers.get((target, num)) or choosers.setdefault((target, num), Chooser(self.origin))
        return chooser

    @compiler_entry
    def signature(
        self, arguments: Sequence[Argument], num: Type, on_gpu: bool = False, takes_slices: bool = False
    ) -> CallSignature:
        """For converted arguments, which may hold Dynamics. `takes_slices` is that of `declared_signature`."""
        if not any(map(is_declared_dynamic, arguments)):
            return self.signature_of(layouts_of(arguments), num, on_gpu)
        from tcdsl.driver.declared import declared_signature

        return declared_signature(self.origin, self._target(on_gpu), num, arguments, takes_slices)

    @compiler_entry
    def signature_of(self, layouts: Layouts, num: Type, on_gpu: bool = False) -> CallSignature:
        """For exact sizes, with outputs in the def's own layouts."""
        definition = self.origin.bound(num)
        statics, shapes, strides = {}, {}, {}
        for parameter, layout in zip(definition.parameters, layouts, strict=True):
            if isinstance(layout, int):
                statics[parameter.name] = layout
            else:
                shapes[parameter.name], strides[parameter.name] = tuple(layout[0]), canonical_strides(*layout)
        if self.fixed:
            _check_shapes(self.fixed, shapes)
        sizes = bind_sizes(definition, shapes, statics)
        for name in definition.outputs:
            shape = shape_of(definition.tensors[name], sizes)
            strides[name] = self.origin.output_strides(name, shape, lambda input: (shapes[input], strides[input]))
        return CallSignature(self._target(on_gpu), num, tuple(sizes.items()), tuple(strides.items()))

    def _target(self, on_gpu: bool) -> str:
        return "cuda" if on_gpu and not self.is_cuda else self.target

    def prepare(self, signature: CallSignature) -> PreparedCall:
        if self.fixed and signature == self.fixed.signature:
            return self.fixed
        return PREPARED.get((self.origin, signature)) or self._prepare_anew(signature)

    @compiler_entry
    def _prepare_anew(self, signature: CallSignature) -> PreparedCall:
        call = PREPARED.put((self.origin, signature), _back_end(signature.target)(self.origin, signature))
        if not call.typical:
            self._chooser(signature.target, signature.num).note_exact(signature)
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
        wanted = fixed.extents[name]
        differs = [isinstance(extent, int) and extent != size for extent, size in zip(wanted, shape, strict=False)]
        if len(shape) != len(wanted) or any(differs):
            listed = ", ".join(map(str, wanted)) + "," * (len(wanted) == 1)
            raise ShapeError(
                f"{name} has the shape {shape}, but this kernel was compiled for ({listed})",
                hint=f"call {fixed.definition.name} itself, which takes any shape, or compile it again",
            )


def _warn_of_recompiling(name: str) -> None:
    message = render(
        f"{name} has been compiled {MANY_VERSIONS} times, for other shapes, layouts or static scalars",
        hint='use tcdsl.Dynamic or dynamic="auto" for sizes, and few values for a stride or a divisor',
    )
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tcdsl.", "torch._dynamo.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RecompileWarning, stacklevel=level)
