"""Derivatives as Functions, made by parsing their printed source.

grad(f, wrt=("A",))   for f(A, B) -> (Y) is f_grad(A, B, d_Y) -> (d_A)
jvp(f, wrt=("A",))    is f_jvp(A, B, t_A) -> (t_Y)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tcdsl.api.function import Function, check_function
from tcdsl.driver.origin import Origin, reparse
from tcdsl.interop.untraced import held, is_compiling, once
from tcdsl.runtime.disk_cache import remembered_data
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import ArgumentError, Source

Names = str | Iterable[str] | None
T = TypeVar("T")


def grad(function: Function, /, wrt: Names = None, of: Names = None) -> Function:
    """The reverse-mode gradient: it takes `function`'s arguments, then `d_<output>` for each of `of`.

    It returns a gradient for each of `wrt`, laid out as that input is. The defaults are every floating
    input and every floating output.
    """
    check_function(function, "grad")
    chosen = names(wrt, "wrt"), names(of, "of")
    if is_compiling():
        return once(_by_handle, grad, function._handle, *chosen)
    return derived(function, ("grad", chosen), lambda: _gradient(function, *chosen))


def jvp(function: Function, /, wrt: Names = None, of: Names = None) -> Function:
    """The forward-mode derivative: it takes `function`'s arguments, then `t_<input>` for each of `wrt`.

    It returns a tangent for each of `of`. The defaults are every floating input and every floating output.
    """
    check_function(function, "jvp")
    chosen = names(wrt, "wrt"), names(of, "of")
    if is_compiling():
        return once(_by_handle, jvp, function._handle, *chosen)
    return derived(function, ("jvp", chosen), lambda: _tangent(function, *chosen))


def _by_handle(derive: Callable[..., Function], handle: str, wrt: Names, of: Names) -> Function:
    return derive(held(handle), wrt, of)


def derived(function: Function, key: object, make: Callable[[], T]) -> T:
    """What `make` gives, made once for each function and key."""
    if key not in function._derived:
        function._derived.setdefault(key, compiler_entry(make)())
    result: T = function._derived[key]
    return result


def names(given: Names, role: str) -> tuple[str, ...] | None:
    if given is None:
        return None
    listed = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in listed):
        raise ArgumentError(f"{role} must be a name or a sequence of names", hint=f'for example {role}=("X", "W")')
    return listed


def from_source(
    text: str,
    kind: str,
    function: Function,
    orders: Sequence[tuple[int, ...] | str | None] = (),
    former: Callable[[], str] | None = None,
) -> Function:
    """`orders` has the layouts of the first outputs. An input is named as in `function`; it may have been renamed."""
    primal = function._origin.generic
    parsed = reparse(Source(f"<{kind} of {primal.name}>", text), None, {}, True)
    renamed = {old.name: new.name for old, new in zip(primal.parameters, parsed.generic.parameters, strict=False)}
    layouts = {
        output: renamed[order] if isinstance(order, str) else order
        for output, order in zip(parsed.generic.outputs, orders, strict=False)
        if order is not None
    }
    return Function(
        Origin(parsed.file, parsed.generic, layouts, True, former, function._origin.recipe), function._target
    )


def _gradient(function: Function, wrt: tuple[str, ...] | None, of: tuple[str, ...] | None) -> Function:
    primal = function._origin.generic

    def derive() -> str:
        from tcdsl.transforms.derivatives import gradient_source

        return gradient_source(primal, wrt, of)

    inputs = [p.name for p in primal.parameters if p.type.is_float] if wrt is None else wrt
    text = remembered_data(("grad", function._origin.key, wrt, of), derive)
    return from_source(text, "gradient", function, inputs, _former(function._origin, False, wrt, of))


def _tangent(function: Function, wrt: tuple[str, ...] | None, of: tuple[str, ...] | None) -> Function:
    def derive() -> str:
        from tcdsl.transforms.derivatives import tangent_source

        return tangent_source(function._origin.generic, wrt, of)

    text = remembered_data(("jvp", function._origin.key, wrt, of), derive)
    return from_source(text, "tangent", function, former=_former(function._origin, True, wrt, of))


def _former(origin: Origin, is_forward: bool, wrt: Sequence[str] | None, of: Sequence[str] | None) -> Callable[[], str]:
    """Only a user who has tuning records ever calls the result."""

    def parsed(text: str) -> Origin:
        return reparse(Source("<former>", text), None, {}, True)

    @compiler_entry
    def derive() -> str:
        from tcdsl.transforms.derivatives import former_source

        primal = parsed(origin.former()) if origin.former else origin
        return parsed(former_source(primal.generic, is_forward, wrt, of)).source

    return functools.cache(lambda: remembered_data(("former", origin.key, is_forward, wrt, of), derive))
