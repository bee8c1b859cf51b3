"""Derivatives as Functions.

grad(f, wrt=("A",))   for f(A, B) -> (Y) is f_grad(A, B, d_Y) -> (d_A)
jvp(f, wrt=("A",))    is f_jvp(A, B, t_A) -> (t_Y)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tcdsl.api.function import Function, function_of, routine_of
from tcdsl.driver.derived import Chosen, gradient, tangent
from tcdsl.driver.routine import Routine
from tcdsl.support.errors import ArgumentError
from tcdsl.support.untraced import held, is_compiling, once

Names = str | Iterable[str] | None
Derive = Callable[[Routine, Chosen, Chosen], Routine]


def grad(function: Function, /, wrt: Names = None, of: Names = None) -> Function:
    """The reverse-mode gradient: it takes `function`'s arguments, then `d_<output>` for each of `of`.

    It returns a gradient for each of `wrt`, laid out as that input is. The defaults are every floating
    input and every floating output.
    """
    return _derivative(gradient, routine_of(function, "grad"), wrt, of)


def jvp(function: Function, /, wrt: Names = None, of: Names = None) -> Function:
    """The forward-mode derivative: it takes `function`'s arguments, then `t_<input>` for each of `wrt`.

    It returns a tangent for each of `of`. The defaults are every floating input and every floating output.
    """
    return _derivative(tangent, routine_of(function, "jvp"), wrt, of)


def _derivative(derive: Derive, routine: Routine, wrt: Names, of: Names) -> Function:
    chosen = _names(wrt, "wrt"), _names(of, "of")
    if is_compiling():
        return once(_by_handle, derive, routine.handle, *chosen)
    return routine.derived((derive, chosen), lambda: function_of(derive(routine, *chosen)))


def _by_handle(derive: Derive, handle: str, wrt: Chosen, of: Chosen) -> Function:
    return function_of(derive(held(handle), wrt, of))


def _names(given: Names, role: str) -> Chosen:
    if given is None:
        return None
    listed = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in listed):
        raise ArgumentError(f"{role} must be a name or a sequence of names", hint=f'for example {role}=("X", "W")')
    return listed
