"""Matching a call's arguments to a def's parameters, by position, name and default.

def f(float(N) X, int s = 1, int p = 0):   bind((x,), {"p": 2})   ->  [x, 1, 2]
"""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Mapping, Sequence
from typing import Any

from tcdsl.driver.options import DEFAULTS
from tcdsl.ir.tensor.nodes import Parameter
from tcdsl.support.errors import ArgumentError
from tcdsl.support.spelling import counted, suggest

RESERVED = frozenset({"out", "target", "seconds", "options"})

_MISSING = inspect.Parameter.empty


class Parameters:
    """The parameters of `owner`. `fixed` names the static scalars that a Kernel no longer takes."""

    def __init__(self, owner: str, parameters: Sequence[Parameter], fixed: Sequence[str] = ()) -> None:
        self._owner = owner
        self._parameters = parameters
        self._fixed = fixed
        self._defaults = [_MISSING if p.default is None else p.default for p in parameters]
        self._positions = {p.name: i for i, p in enumerate(parameters) if p.name not in RESERVED}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """A value for each parameter, in order."""
        given, count = len(args), len(self._defaults)
        if given == count and not kwargs:
            return args
        if given > count:
            names = ", ".join(p.name for p in self._parameters)
            raise ArgumentError(
                f"{self._owner} takes {counted(count, 'argument')} ({names}), but got {given}",
                note=f"fixed when it was compiled: {', '.join(self._fixed)}" if self._fixed else None,
                hint="drop the extra ones; an array for the result is passed as out=",
            )
        values = [*args, *self._defaults[given:]]
        for name, value in kwargs.items():
            position = self._positions.get(name, -1)
            if position < given:
                raise self._bad_keyword(name)
            values[position] = value
        for value in values:
            if value is _MISSING:
                raise self._missing([p for p, v in zip(self._parameters, values, strict=True) if v is _MISSING])
        return values

    def signature(self) -> inspect.Signature:
        """The closest that Python's rules allow. Every parameter can in fact be passed by position."""
        names = [p.name for p in self._parameters]
        unnameable = [i for i, name in enumerate(names) if name in RESERVED or keyword.iskeyword(name)]
        positional = max(unnameable, default=-1) + 1
        defaults = list(self._defaults)
        # Python lets no required positional-only parameter follow a default.
        required = max((i for i in range(positional) if defaults[i] is _MISSING), default=0)
        defaults[:required] = [_MISSING] * required
        shown: list[inspect.Parameter] = []
        kind: inspect._ParameterKind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        for i, (name, default) in enumerate(zip(names, defaults, strict=True)):
            if default is _MISSING and i > 0 and defaults[i - 1] is not _MISSING:
                kind = inspect.Parameter.KEYWORD_ONLY
            own_kind = inspect.Parameter.POSITIONAL_ONLY if i < positional else kind
            shown.append(inspect.Parameter(name, own_kind, default=default))
        return inspect.Signature(shown)

    def refuse_keyword(self, name: str) -> None:
        """If a parameter has this name, which is reserved."""
        if any(p.name == name for p in self._parameters):
            raise self._bad_keyword(name)

    def _bad_keyword(self, name: str) -> ArgumentError:
        if name in self._positions:
            return ArgumentError(f"{self._owner} got {name} twice", hint="pass it by position or by name")
        if name in self._fixed:
            message = f"{name} was fixed when {self._owner} was compiled"
            return ArgumentError(message, hint=f"leave it out, or compile again with another {name}")
        if any(p.name == name for p in self._parameters):
            return ArgumentError(f"the keyword {name} is tcdsl's own", hint=f"pass {name} by position")
        hint = suggest(name, (p.name for p in self._parameters), "parameters")
        if name == "target":
            hint = "choose a target with tcdsl.compile(f, ..., target=...)"
        elif name in DEFAULTS:
            hint = f'it is an option: pass options={{"{name}": ...}}, or use `with tcdsl.options({name}=...)`'
        return ArgumentError(f"{self._owner} has no parameter {name}", hint=hint)

    def _missing(self, missing: Sequence[Parameter]) -> ArgumentError:
        names = ", ".join(p.name for p in missing)
        how = "by position" if any(p.name in RESERVED for p in missing) else "by position or by name"
        return ArgumentError(f"{self._owner} is missing {names}", missing[0].span, hint=f"pass {names} {how}")
