"""A call that keeps what its gradient needs.

y, pullback = vjp(f, x, w)
pullback(d_y)   ->  what grad(f)(x, w, d_y) gives, without running f's reductions again
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcdsl.api.arguments import convert
from tcdsl.api.function import Function, check_function
from tcdsl.api.split import split
from tcdsl.errors import ArgumentError, BoundsError, DivisionError
from tcdsl.ir.dtypes import NDArray


def vjp(function: Function, /, *args: Any, out: Any = None, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
    """Run `function`, and return its outputs and a pullback.

    The pullback takes a seed for each floating output and returns the gradient of each floating input. It
    has its own copy of what it needs, so the arguments and outputs may change, and it may be called again.
    """
    definition = check_function(function, "vjp")._origin.generic
    arguments, num = convert(definition.parameters, function._parameters.bind(args, kwargs))
    if not num.is_float:
        message = f"num is {num.value} in this call of {function.name}, and {num.value} values have no gradient"
        raise ArgumentError(message, hint="pass floating arrays for the num arguments")
    parts = split(function, [value if isinstance(value, int) else value.shape for value in arguments])
    kept = [_copy(x) if n in parts.read and isinstance(x, np.ndarray) else x for n, x in enumerate(arguments)]
    results, count = _run(parts.forward, function, arguments, out), len(definition.outputs)
    kept += [_copy(np.asarray(results[n])) if n < count else results[n] for n in parts.saved]
    seeded = [definition.outputs[n] for n in parts.seeded]

    def pullback(*seeds: Any) -> Any:
        if len(seeds) != len(seeded):
            raise ArgumentError(
                f"the pullback of {function.name} takes a seed for each floating output ({', '.join(seeded)}), "
                f"but got {len(seeds)}",
                hint=f"call pullback({', '.join(f'd_{name}' for name in seeded)})",
            )
        return parts.backward(*kept, *seeds)

    return results[0] if count == 1 else results[:count], pullback


def _run(forward: Function, function: Function, arguments: Sequence[Any], out: Any) -> tuple[Any, ...]:
    count = len(function._origin.generic.outputs)
    given = (None,) * count if out is None else out if isinstance(out, tuple) else (out,)
    if forward is function or len(given) != count:  # the call itself refuses a wrong count
        results = function(*arguments, out=out)
        return tuple(results) if count > 1 else (results,)
    extra = (None,) * (len(forward._origin.generic.outputs) - count)
    try:
        return tuple(forward(*arguments, out=None if out is None else (*given, *extra)))
    except (BoundsError, DivisionError) as error:
        fault = error
    function(*arguments)  # fails in the same way, but points at the user's source
    raise fault


def _copy(array: NDArray) -> NDArray:
    """In the same dimension order. What is broadcast stays so."""
    if all(array.strides):
        return array.copy(order="K")
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    return np.broadcast_to(distinct.copy(order="K"), array.shape)
