"""A def with fixed sizes as files that a C or C++ program uses without Python.

export(conv2d, specs, "cpu:haswell", "conv2d")   ->   {"conv2d.h": b"...", "conv2d.o": b"..."}
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.api.function import Function
from tcdsl.api.kernel import plan_call
from tcdsl.driver import pipeline
from tcdsl.driver.dispatch import Dispatcher
from tcdsl.driver.native import Native
from tcdsl.driver.spec import Spec
from tcdsl.export.cpu import cpu_files
from tcdsl.export.cuda import cuda_files
from tcdsl.export.interface import Interface
from tcdsl.export.names import check_name
from tcdsl.runtime.targets import gpu_target
from tcdsl.support.errors import ArgumentError
from tcdsl.support.stack import with_deep_stack


@with_deep_stack
def export(function: Function, arguments: Sequence[Spec | int], target: str, name: str) -> dict[str, bytes]:
    """The content of each file, by its name. `arguments` are as for `tcdsl.compile`; `name` is the C function's."""
    plan, _ = plan_call(function, tuple(arguments), {}, target, "export")
    family, _, model = plan.target.partition(":")
    if family == "reference":
        raise ArgumentError("the reference interpreter has no code to export", hint="use the target cpu or cuda")
    check_name(name, for_cuda=family == "cuda")
    origin = function._origin
    definition, sizes = origin.bound(plan.num), dict(plan.sizes)
    if family == "cuda":
        program = pipeline.fix(definition, sizes, dict(plan.strides))
        return cuda_files(Interface(name, origin.source, definition, sizes, program), gpu_target(model or None))
    native = Dispatcher(origin, plan.target).executable(plan).backend  # it knows the tuned schedule, if there is one
    assert isinstance(native, Native)
    return cpu_files(Interface(name, origin.source, definition, sizes, native.program), native.lower(), native.cpu)
