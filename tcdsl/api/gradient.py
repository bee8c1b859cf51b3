"""Gradients as Functions, made by parsing their printed source.

grad(f, wrt=("A",))   for f(A, B) -> (Y) is f_grad(A, B, d_Y) -> (d_A)
"""

from __future__ import annotations

from collections.abc import Iterable

from tcdsl.api.function import Function, check_function
from tcdsl.api.origin import Origin, reparse
from tcdsl.errors import ArgumentError, Source
from tcdsl.stack import with_deep_stack

Names = str | Iterable[str] | None


def grad(function: Function, /, wrt: Names = None, of: Names = None) -> Function:
    """The reverse-mode gradient: it takes `function`'s arguments, then `d_<output>` for each of `of`.

    It returns a gradient for each of `wrt`, laid out as that input is. The defaults are every floating
    input and every floating output.
    """
    origin = check_function(function, "grad")._origin
    key = _names(wrt, "wrt"), _names(of, "of")
    if key not in function._gradients:
        function._gradients.setdefault(key, Function(_differentiate(origin, *key)))
    return function._gradients[key]


def _names(names: Names, role: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise ArgumentError(f"{role} must be a name or a sequence of names", hint=f'for example {role}=("X", "W")')
    return listed


@with_deep_stack
def _differentiate(origin: Origin, wrt: tuple[str, ...] | None, of: tuple[str, ...] | None) -> Origin:
    from tcdsl.gradients import gradient_source

    primal = origin.generic
    text = gradient_source(primal, wrt, of)
    parsed = reparse(Source(f"<gradient of {primal.name}>", text), None, {}, True)
    inputs = [p.name for p in primal.parameters if p.type.is_float] if wrt is None else wrt
    return Origin(parsed.file, parsed.generic, dict(zip(parsed.generic.outputs, inputs, strict=True)), True)
