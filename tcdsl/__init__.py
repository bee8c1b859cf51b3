"""A tensor-expression compiler: write the formula, get fast kernels and their gradients.

dot = tcdsl.define("def dot(num(N) A, num(N) B) -> (S) { S +=! A(i) * B(i) }").dot
dot([1, 2], [3, 4])                    ->  array(11.)
tcdsl.grad(dot)([1, 2], [3, 4], 1)     ->  (array([3., 4.]), array([1., 2.]))
"""

from tcdsl import ops
from tcdsl.api.autotune import autotune, autotuning
from tcdsl.api.einsum import einsum, einsum_function
from tcdsl.api.function import Function
from tcdsl.api.gradient import grad, jvp
from tcdsl.api.kernel import Kernel, compile
from tcdsl.api.program import Program, define, library, load
from tcdsl.api.pullback import vjp
from tcdsl.driver.device_copies import copy_into as _copy_into
from tcdsl.driver.options import options
from tcdsl.driver.routine import RecompileWarning
from tcdsl.driver.spec import Dynamic, Spec
from tcdsl.errors import (
    ArgumentError,
    BoundsError,
    DeviceError,
    DivisionError,
    Error,
    ExtentWarning,
    LimitError,
    ShapeError,
    SourceError,
    SourceWarning,
)
from tcdsl.runtime.device.array import DeviceArray as _DeviceArray
from tcdsl.runtime.threads import get_num_threads, set_num_threads
from tcdsl.support.moved import keep_importable as _keep_importable

__version__ = "0.1.0"

# An array on a GPU is copied by a kernel, which `runtime` cannot compile for itself.
_DeviceArray.copy_from = _copy_into

__all__ = [
    "ArgumentError",
    "BoundsError",
    "DeviceError",
    "DivisionError",
    "Dynamic",
    "Error",
    "ExtentWarning",
    "Function",
    "Kernel",
    "LimitError",
    "Program",
    "RecompileWarning",
    "ShapeError",
    "SourceError",
    "SourceWarning",
    "Spec",
    "autotune",
    "autotuning",
    "compile",
    "define",
    "einsum",
    "einsum_function",
    "get_num_threads",
    "grad",
    "jvp",
    "library",
    "load",
    "ops",
    "options",
    "set_num_threads",
    "vjp",
]


# Tracebacks and pickles name a class by its module, so give the errors the one that will never move.
for _name in __all__:
    if _name.endswith(("Error", "Warning")):
        globals()[_name].__module__ = __name__
_keep_importable()
