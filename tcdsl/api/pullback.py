"""A call that keeps what its gradient needs.

y, pullback = vjp(f, x, w)
pullback(d_y)   ->  what grad(f)(x, w, d_y) gives, without running f's reductions again
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapter_for
from tcdsl.api.function import Function, bind, function_of, routine_of, using_options
from tcdsl.api.leading import explain, leading_dimensions
from tcdsl.driver.arguments import convert_to_run
from tcdsl.driver.derived import differentiable
from tcdsl.driver.dispatch import place_of
from tcdsl.driver.options import chosen
from tcdsl.driver.outputs import unpack
from tcdsl.driver.routine import Routine
from tcdsl.driver.split import split
from tcdsl.runtime.arrays import placeholder_strides
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError, BoundsError, DivisionError, Error, LimitError, ShapeError


def vjp(
    function: Function, /, *args: Any, out: Any = None, options: Any = None, **kwargs: Any
) -> tuple[Any, Callable[..., Any]]:
    """Run `function`, and return its outputs and a pullback.

    The pullback takes a seed for each floating output and returns the gradient of each floating input. It
    has its own copy of what it needs, so the arguments and outputs may change, and it may be called again.
    """
    routine = routine_of(function, "vjp")
    if options is not None:
        with using_options(function, options):
            return vjp(function, *args, out=out, **kwargs)
    values, leading = bind(function, args, kwargs), leading_dimensions(routine.definition)
    if leading is None:
        return _vjp(function, values, out)
    values, shape = leading.merged(values)
    try:
        results, pullback = _vjp(function, values, None if out is None else leading.targets(out, shape))
    except Error as error:
        explain(error, shape)
        raise
    outputs = leading.restored(results, shape) if out is None else leading.filled(results, out, shape)
    return outputs, leading.around_pullback(pullback, shape)


def _vjp(function: Function, values: Sequence[Any], out: Any) -> tuple[Any, Callable[..., Any]]:
    routine, forward_options = routine_of(function), chosen()
    definition = routine.definition
    adapter = adapter_for(routine, values, out)
    copy, placeholder = (adapter.copy, adapter.placeholder) if adapter else (_copy, _placeholder)
    if adapter:
        (arguments, num), example = adapter.converted(routine, values), None
    else:
        views, example = kinds.foreign_views(routine, values)
        place = place_of(routine, views)
        arguments, num = convert_to_run(definition.parameters, views, bound=routine.origin.bound)
        if place:  # what was a list
            arguments = [place.upload(x) if isinstance(x, np.ndarray) and x.ndim else x for x in arguments]
    if not num.is_float:
        message = f"num is {num.value} in this call of {function.name}, and {num.value} values have no gradient"
        raise ArgumentError(message, hint="pass floating arrays for the num arguments")
    shapes = [value if isinstance(value, int) else value.shape for value in arguments]
    parts = split(differentiable(routine, num), shapes, without=adapter.lost_types(num) if adapter else frozenset())
    kept = [x if isinstance(x, int) else (copy if n in parts.read else placeholder)(x) for n, x in enumerate(arguments)]
    results, count = _run(parts.forward, function, arguments, out), len(definition.outputs)
    kept += [copy(results[n]) if n < count else results[n] for n in parts.saved]
    backward, seeded = function_of(parts.backward), [definition.outputs[n] for n in parts.seeded]

    def pullback(*seeds: Any) -> Any:
        if len(seeds) != len(seeded):
            raise ArgumentError(
                f"the pullback of {function.name} takes a seed for each floating output ({', '.join(seeded)}), "
                f"but got {len(seeds)}",
                hint=f"call pullback({', '.join(f'd_{name}' for name in seeded)})",
            )
        gradients = backward(*kept, *seeds, options=None if chosen() == forward_options else forward_options)
        return gradients if example is None else kinds.results_like(gradients, example)

    outputs = results[0] if count == 1 else results[:count]
    return outputs if example is None or out is not None else kinds.results_like(outputs, example), pullback


def _run(forward: Routine, function: Function, arguments: Sequence[Any], out: Any) -> tuple[Any, ...]:
    routine = routine_of(function)
    given = unpack(routine.definition, out)
    if forward is routine:
        results = function(*arguments, out=out)
        return tuple(results) if len(given) > 1 else (results,)
    extra = (None,) * (len(forward.definition.outputs) - len(given))
    try:
        return tuple(function_of(forward)(*arguments, out=None if out is None else (*given, *extra)))
    except (BoundsError, DivisionError, LimitError, ShapeError) as error:
        fault = error
    function(*arguments)  # fails in the same way, but points at the user's source
    raise fault


def _copy(array: Any) -> Any:
    """In the same dimension order. A NumPy array that is broadcast stays so."""
    array = kinds.gpu_view(array)
    if isinstance(array, DeviceArray):
        return array.astype(array.dtype)
    array = np.asarray(array)
    if all(array.strides):
        return array.copy(order="K")
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    return np.broadcast_to(distinct.copy(order="K"), array.shape)


def _placeholder(array: Any) -> Any:
    """With the same shape, type and dimension order, but next to no memory."""
    strides = placeholder_strides(array.shape, array.strides)
    memory = np.zeros(1 + sum([size * stride for size, stride in zip(array.shape, strides, strict=True)]), array.dtype)
    host = np.ndarray(array.shape, array.dtype, memory, 0, [stride * array.itemsize for stride in strides])
    return array.place.upload(host) if isinstance(array, DeviceArray) else host
