"""A Function compiled ahead of its call, for one target and one set of shapes, in which sizes may be Dynamic.

kernel = compile(f, Spec((8,), "float32"), stride=2)
kernel(x); kernel.emit("llvm"); kernel.explain()
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapter_for
from tcdsl.api.function import Function, bind, routine_of, using_options
from tcdsl.api.leading import explain, leading_dimensions
from tcdsl.api.parameters import Parameters
from tcdsl.driver.arguments import Argument, convert
from tcdsl.driver.options import checked
from tcdsl.driver.origin import Origin
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.routine import Routine
from tcdsl.driver.signature import CallSignature, check_target
from tcdsl.driver.spec import Dynamic
from tcdsl.ir.tensor.printer import print_def, with_builtins_visible
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError, Error
from tcdsl.support.precision import Precision
from tcdsl.support.stack import with_deep_stack


class _Default(str):
    """Tells a target that was left out from the same one spelled out."""


CPU_OR_THEIRS = _Default("cpu")


class Kernel:
    """A def fixed to shapes, types, static scalars and a precision. It takes the arguments that it is not fixed to.

    Arrays in other strides than it was compiled for get code of their own. Only one with a Dynamic dimension is copied.
    """

    def __init__(self, origin: Origin, signature: CallSignature) -> None:
        routine, parameters = Routine(origin, signature.target, signature), origin.generic.parameters
        self._function = Function(routine)
        self._prepared = prepared = routine.prepare(signature)
        prepared.build()
        self._precision: str = origin.precision.value
        numbers = {name: size for name, size in signature.sizes if isinstance(size, int)}
        fixed = [p.name for p in parameters if p.static and p.name in numbers]
        self._statics = [(position, numbers[p.name]) for position, p in enumerate(parameters) if p.name in fixed]
        self._parameters = Parameters(origin.generic.name, [p for p in parameters if p.name not in fixed], fixed)
        self.__signature__: inspect.Signature = self._parameters.signature()

    @property
    def name(self) -> str:
        return self._function.name

    @property
    def target(self) -> str:
        return self._prepared.signature.target

    @property
    def precision(self) -> str:
        """That of the options when it was compiled: "strict" or "fast". It keeps that, in its gradients too."""
        return self._precision

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call uses besides inputs and outputs, at this thread count and typical sizes."""
        return self._prepared.workspace_bytes

    def __call__(self, /, *args: Any, out: Any = None, options: Any = None, **kwargs: Any) -> Any:
        if options is not None and isinstance(options, Mapping):
            self._check_precision(checked(options).get("precision", self._precision))
        values = list(self._parameters.bind(args, kwargs))
        for position, value in self._statics:
            values.insert(position, value)
        return self._function(*values, out=out, options=options)

    def _check_precision(self, wanted: str) -> None:
        if wanted != self._precision:
            raise ArgumentError(
                f"this call asks for {wanted} precision, but the kernel was compiled for {self._precision}",
                hint=f'pass options={{"precision": "{wanted}"}} to tcdsl.compile',
            )

    @with_deep_stack
    def emit(self, kind: str) -> str:
        """The kernel at one stage of compilation.

        "ir", "concrete", "nests" or "loops"; for a CPU "llvm" or "asm"; for a GPU "cuda", "deterministic", "ptx"
        or "resources".
        """
        if kind == "ir":
            heading = f"# {self._sizes}\n" if self._sizes else ""
            return heading + print_def(with_builtins_visible(self._prepared.definition))
        if kind not in self._prepared.forms:
            hint = f"it emits {', '.join(('ir', *self._prepared.forms))}"
            raise ArgumentError(f"a kernel for the target {self.target} has no {kind!r} form", hint=hint)
        return self._prepared.emit(kind)

    @with_deep_stack
    def explain(self) -> str:
        """A few lines on what was fused, tiled, vectorised and threaded. Slow paths are marked "slow:"."""
        precision = "precision: fast\n" * self._is_fast
        return f"{self.name}({self._sizes})\n{precision}{self._prepared.explain()}"

    @property
    def _is_fast(self) -> bool:
        return self._prepared.origin.precision is Precision.FAST

    @property
    def _sizes(self) -> str:
        sizes = self._prepared.signature.sizes
        return ", ".join(f"{name}={size if isinstance(size, int) else Dynamic(size.typical)}" for name, size in sizes)

    def __repr__(self) -> str:
        return f"<tcdsl.Kernel {self.name}({self._sizes}) for {self.target}{', fast precision' * self._is_fast}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Machine code is not stored: "cpu" may mean another processor where this is loaded.
        return Kernel, (self._prepared.origin, self._prepared.signature)


def compile(
    function: Function, /, *args: Any, target: str = CPU_OR_THEIRS, options: Any = None, **kwargs: Any
) -> Kernel:
    """Compile `function` for these arguments, which are arrays, numbers, Specs or Dynamics.

    `target` is "cpu" (this one), "cpu:<LLVM cpu name>", "cuda", "cuda:sm_90" or "reference". Left out, it is "cuda"
    for arrays on a GPU. Only running needs the device.
    """
    routine_of(function, "compile")
    with using_options(function, options):
        routine, signature, _ = signature_for(function, args, kwargs, target, "compile", takes_slices=True)
        return Kernel(routine.origin, signature)


def prepare_call(
    function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: str = CPU_OR_THEIRS
) -> PreparedCall:
    """The arrays of Specs are dense, at whatever sizes."""
    routine, signature, _ = signature_for(function, args, kwargs, target, "compile")
    return routine.prepare(signature)


def signature_for(
    function: Function,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    target: str,
    caller: str,
    takes_slices: bool = False,
) -> tuple[Routine, CallSignature, list[Argument]]:
    """For arguments as `compile` takes them. Also gives the arguments as a prepared call takes them."""
    origin = routine_of(function, caller).as_chosen().origin
    if "out" in kwargs:
        raise ArgumentError(f"tcdsl.{caller} takes no out=", hint="pass out= when calling the kernel")
    routine, values = Routine(origin, check_target(target)), bind(function, args, kwargs)
    if (leading := leading_dimensions(routine.definition)) is None:
        return _signature_for(routine, values, target, takes_slices)
    values, shape = leading.merged(values)
    try:
        return _signature_for(routine, values, target, takes_slices)
    except Error as error:
        explain(error, shape)
        raise


def _signature_for(
    routine: Routine, values: Sequence[Any], target: str, takes_slices: bool
) -> tuple[Routine, CallSignature, list[Argument]]:
    if adapter := adapter_for(routine, values, None):
        values = adapter.examples_of(routine, values)
    views = kinds.foreign_views(routine, values)[0]
    on_gpu = target is CPU_OR_THEIRS and any(isinstance(view, DeviceArray) for view in views)
    arguments, num = convert(routine.definition.parameters, views, bound=routine.origin.bound)
    return routine, routine.signature(arguments, num, on_gpu, takes_slices), arguments
