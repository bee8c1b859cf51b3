"""JAX's adapter: the functions of `api.frameworks.Adapter`, for a call with a tracer or an array of a GPU.

call(f, [x, w, 2], out=None)   ->  y
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.arith.sizes import updated_outputs
from tcdsl.driver.routine import Routine
from tcdsl.driver.spec import Spec
from tcdsl.interop.jax import calls
from tcdsl.interop.jax.arguments import is_narrow, normalise, unwrap
from tcdsl.interop.jax.calls import Argument, Array, Slot, plan, shown
from tcdsl.interop.jax.primitive import apply
from tcdsl.ir.tensor.nodes import Parameter
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError

__all__ = ["call", "cast", "converted", "copy", "examples_of", "lost_types", "placeholder"]

converted = normalise
_remembered_plan = functools.lru_cache(maxsize=1024)(plan)  # for a loop of eager calls, half of whose time it takes


def call(routine: Routine, values: Sequence[Any], out: Any) -> Any:
    routine, definition = routine.as_chosen(), routine.definition
    if out is not None:
        message = f"{definition.name} cannot take out= while JAX is tracing it, as JAX's arrays never change"
        raise ArgumentError(message, hint="drop out=, and use the result")
    for name in updated_outputs(definition):
        raise ArgumentError(
            f"{definition.name} accumulates onto the caller's {name} (out=), which JAX cannot trace",
            next(statement.span for statement in definition.statements if statement.target == name),
            hint="add `!` to the operator to start afresh, or pass the old values as an input",
        )
    values, num = normalise(routine, values)
    parameters = routine.origin.bound(num).parameters
    arguments = tuple([_argument(routine, p, x, num) for p, x in zip(parameters, values, strict=True)])
    if any(map(kinds.is_traced, values)):
        planned = plan(routine, num, arguments, is_narrow())
        if not routine.is_cuda:
            planned.runnable()  # a subscript that the sizes put out of bounds is reported here, in the user's source
    else:
        has_constants = any(isinstance(x, Slot) and x.data is not None for x in arguments)
        planned = (plan if has_constants else _remembered_plan)(routine, num, arguments, is_narrow())
        on_gpu = [n for n, x in enumerate(values) if kinds.is_on_jax_accelerator(x)]
        if set(on_gpu).isdisjoint(planned.passed):  # only their shapes are read, but they say where the call runs
            planned = planned.passing(*on_gpu[:1])
    results = apply(planned, [copy(x) if n in planned.passed else None for n, x in enumerate(values)])
    return results[0] if len(results) == 1 else tuple(results)


def _argument(routine: Routine, parameter: Parameter, value: Any, num: Type) -> Argument:
    if isinstance(value, int):
        return value
    type, shape = parameter.type.given(num), tuple(value.shape)
    order = tuple(range(len(shape)))
    if isinstance(value, np.ndarray) and value.dtype != shown(type, is_narrow()):
        return Slot(shape, type, order, value.tobytes())
    preferred = routine.origin.orders.get(parameter.name)
    return Slot(shape, type, preferred if isinstance(preferred, tuple) else order)


def examples_of(routine: Routine, values: Sequence[Any]) -> list[Any]:
    """A Spec for each tracer."""
    parameters = routine.definition.parameters
    examples = [unwrap(parameter, value) for parameter, value in zip(parameters, values, strict=True)]
    for position, (parameter, x) in enumerate(zip(parameters, examples, strict=True)):
        if kinds.is_traced(x):
            is_own = not parameter.type.is_generic and x.dtype == shown(parameter.type, is_narrow())
            is_number = x.aval.weak_type and not x.ndim
            examples[position] = (
                x.dtype.type(0).item() if is_number else Spec(x.shape, parameter.type.value if is_own else x.dtype)
            )
    return examples


def lost_types(num: Type) -> frozenset[Type]:
    return calls.lost_types(num, is_narrow())


def copy(array: Array) -> Array:
    """JAX's arrays never change, but NumPy's may, before XLA has read them."""
    return array.copy() if isinstance(array, np.ndarray) and array.flags.writeable else array


def placeholder(array: Array) -> Array:
    """An array that a def never reads is not passed to it."""
    return array


def cast(array: Array, type: Type) -> Array:
    """For `tcdsl.ops`."""
    return array.astype(shown(type, is_narrow()))
