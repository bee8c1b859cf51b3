"""A call's arguments as JAX would take them: its types for tracers and NumPy's arrays, and weak ones that adapt.

def f(num(N) X, num a, int s):   normalise(f, [<float32 tracer>, <weak int32 tracer>, 3])
    ->  [<float32 tracer>, <float32 tracer>, 3], Type.FLOAT32
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tcdsl.api import kinds
from tcdsl.api.jax_types import adapts, is_weak, num_of
from tcdsl.driver.arguments import convert_to_run
from tcdsl.driver.routine import Routine
from tcdsl.interop.jax.calls import shown
from tcdsl.interop.jax.meshes import defers_a_sum
from tcdsl.ir.dtypes import NDArray, dtype_of, type_of
from tcdsl.ir.tensor.nodes import Parameter
from tcdsl.ir.types import Type
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError, DeviceError


def is_narrow() -> bool:
    return not jax.config.jax_enable_x64


def normalise(routine: Routine, values: Sequence[Any]) -> tuple[list[Any], Type]:
    """Checks everything but the shapes. Each becomes an int, JAX's array, or NumPy's of the parameter's own type."""
    parameters = routine.definition.parameters
    values = [unwrap(parameter, value) for parameter, value in zip(parameters, values, strict=True)]
    num = routine.num or num_of([x for p, x in zip(parameters, values, strict=True) if p.type is Type.NUM])
    types = [parameter.type.given(num) for parameter in routine.origin.bound(num).parameters]
    values = [x if p.static else _adapted(x, type) for p, x, type in zip(parameters, values, types, strict=True)]
    arguments, num = convert_to_run(parameters, list(map(_stand_in, values, types)), num, bound=routine.origin.bound)
    return [x if isinstance(x, jax.Array) else argument for x, argument in zip(values, arguments, strict=True)], num


def unwrap(parameter: Parameter, value: Any) -> Any:
    """Of another library's array, a NumPy view."""
    name = parameter.name
    if kinds.is_jax_constant(value) and is_weak(value) and not parameter.static:
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array):
        view = kinds.from_foreign(value, name) if kinds.is_foreign(value) else value
        if isinstance(view, DeviceArray):
            message = f"{name} is another library's array on a GPU, in a call that JAX is tracing"
            raise DeviceError(message, hint="convert it with jax.numpy.from_dlpack")
        return view
    if not kinds.is_traced(value) and value.is_deleted():
        raise ArgumentError(
            f"{name} has been deleted or donated", parameter.span, hint="pass one that holds its values"
        )
    if parameter.static:
        if kinds.is_traced(value):
            raise ArgumentError(
                f"{name} is static, so tcdsl needs its value, but JAX is tracing it",
                parameter.span,
                hint="pass a Python integer; jax.jit and jax.checkpoint keep one that is in static_argnums",
            )
        return np.asarray(value)
    if not isinstance(value.dtype, np.dtype) or type_of(value.dtype) is None:
        raise ArgumentError(f"{name} is {value.dtype}, which is not one of tcdsl's types", parameter.span)
    if not all(isinstance(size, int) for size in value.shape):
        message = f"{name} has the symbolic shape {value.shape}, but tcdsl needs its sizes"
        raise ArgumentError(message, parameter.span, hint="export the function for each shape")
    if defers_a_sum(value):
        message = f"{name} is sharded as unreduced or reduced, which tcdsl does not support"
        raise ArgumentError(message, parameter.span, hint="make it whole first, with jax.reshard or jax.lax.psum")
    return value


def _adapted(value: Any, wanted: Type) -> Any:
    """With the type that JAX has for `wanted`, if JAX would convert it without being asked."""
    if isinstance(value, jax.Array):
        return value.astype(shown(wanted, is_narrow())) if is_weak(value) and adapts(value, wanted) else value
    is_other = isinstance(value, np.ndarray) and type_of(value.dtype) is not wanted
    return value.astype(dtype_of(wanted)) if is_other and adapts(value, wanted) else value


def _stand_in(value: Any, wanted: Type) -> Any:
    """Something that the checks on NumPy's arguments judge as they should judge `value`."""
    if not isinstance(value, jax.Array):
        return value
    return _empty(dtype_of(wanted) if value.dtype == shown(wanted, is_narrow()) else value.dtype)


@functools.cache
def _empty(dtype: np.dtype[Any]) -> NDArray:
    return np.empty(0, dtype)
