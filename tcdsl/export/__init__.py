"""A def as files that a C or C++ program uses without Python.

export(conv2d, specs, "cpu:haswell", "conv2d")   ->   {"conv2d.h": b"...", "conv2d.o": b"..."}
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.api.function import Function
from tcdsl.api.kernel import prepare_call
from tcdsl.driver.cpu import CpuCall
from tcdsl.driver.cuda import CudaCall
from tcdsl.driver.spec import Dynamic, Spec
from tcdsl.export.cpu import cpu_files
from tcdsl.export.cuda import cuda_files
from tcdsl.export.interface import Interface
from tcdsl.export.names import check_name
from tcdsl.support.errors import ArgumentError
from tcdsl.support.stack import with_deep_stack


@with_deep_stack
def export(
    function: Function, arguments: Sequence[Spec | Dynamic | int], target: str, name: str, dynamic: Sequence[str] = ()
) -> dict[str, bytes]:
    """The content of each file, by its name. `arguments` are as for `tcdsl.compile`.

    The C function is called `name`. It first takes the sizes that are Dynamic, whose names `dynamic` puts in order.
    """
    call = prepare_call(function, tuple(arguments), {}, target)
    if not isinstance(call, CpuCall | CudaCall):
        raise ArgumentError("the reference interpreter has no code to export", hint="use the target cpu or cuda")
    check_name(name, for_cuda=isinstance(call, CudaCall))
    interface = Interface(name, call, dynamic)
    return cuda_files(interface, call) if isinstance(call, CudaCall) else cpu_files(interface, call)
