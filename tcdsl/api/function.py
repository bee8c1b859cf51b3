"""A def as a Python callable.

f = tcdsl.define("def f(num(N) X) -> (S) { S +=! X(i) }").f
f([1, 2, 3])   ->  array(6.)
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapter_for
from tcdsl.api.leading import leading_dimensions
from tcdsl.api.parameters import Parameters
from tcdsl.driver import dispatch
from tcdsl.driver.options import is_fast, using
from tcdsl.driver.origin import Orders, Origin
from tcdsl.driver.routine import Routine
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError, UnknownName

_ndarray = np.ndarray


def _only_on_kernels(name: str) -> property:
    def refuse(function: Function) -> NoReturn:
        hint = f"use tcdsl.compile({function.name}, *args).{name}"
        raise UnknownName(f"a Function has no {name}: its code depends on the arguments' shapes", hint=hint)

    return property(refuse, doc=f"Only a Kernel, which `tcdsl.compile` gives, has `{name}`.")


class Function:
    """A def. A call compiles it for the arguments' types and shapes, unless it has code for them, and runs it."""

    def __init__(self, routine: Routine, merges: bool = True) -> None:
        """Without `merges`, it takes `...` as exactly one dimension."""
        definition = routine.definition
        self._routine = routine
        self._parameters = Parameters(definition.name, definition.parameters)
        self._count = len(definition.parameters)
        self._leading = leading_dimensions(definition) if merges else None
        self._merged = self._leading and Function(routine, merges=False)
        self.__name__ = definition.name
        self.__signature__: inspect.Signature = self._parameters.signature()
        self.__doc__ = f"{self.name}{self.__signature__}\n\n{routine.origin.file.text(self.name)}"

    @property
    def name(self) -> str:
        return self.__name__

    @property
    def source(self) -> str:
        """Text that `tcdsl.define` accepts: this def, and those that it calls."""
        return self._routine.origin.source

    @property
    def kernel_count(self) -> int:
        """How many kernels this def has compiled, or loaded from the disk, in this process."""
        origin = self._routine.origin
        return sum(each.kernel_count for each in (origin, *origin.twins.values()))

    # Not `__getattr__`, which would slow down every other attribute of a call.
    emit = _only_on_kernels("emit")
    explain = _only_on_kernels("explain")
    workspace_bytes = _only_on_kernels("workspace_bytes")

    def __call__(self, /, *args: Any, out: Any = None, options: Any = None, **kwargs: Any) -> Any:
        if options is not None:
            with using_options(self, options):
                return self(*args, out=out, **kwargs)
        routine = self._routine
        values = args if len(args) == self._count and not kwargs else self._parameters.bind(args, kwargs)
        if self._leading is not None:
            return self._leading.call(self._merged, routine, values, out)
        key = dispatch.key_of(routine, values)
        if key is not None and (out is None or type(out) is _ndarray):
            if is_fast():  # asked no earlier, as `torch.compile` reads the way that tensors take
                routine = routine.at_fast_precision()
                key = dispatch.key_for(routine, key)
            return dispatch.call(routine, values, out, key)
        adapter = adapter_for(routine, values, out)
        return self._call_converting(values, out) if adapter is None else adapter.call(routine, values, out)

    def _call_converting(self, values: Sequence[Any], out: Any) -> Any:
        routine = self._routine.as_chosen()
        views, example = kinds.foreign_views(routine, values)
        if out is None:
            results = dispatch.call(routine, views, None)
            return results if example is None else kinds.results_like(results, example)
        given = out if isinstance(out, tuple) else (out,)
        targets = tuple(map(kinds.gpu_view, given))
        results = dispatch.call(routine, views, targets)
        # New outputs beside those given are of the same kind.
        example = next((item for item, target in zip(given, targets, strict=True) if item is not target), example)
        filled = [
            item if item is not None else kinds.to_kind_of(y, example) if isinstance(y, DeviceArray) else y
            for item, y in zip(given, results if len(given) > 1 else (results,), strict=True)
        ]
        return tuple(filled) if len(filled) > 1 else filled[0]

    def __repr__(self) -> str:
        return f"<tcdsl.Function {self.name}{self.__signature__}>"

    def _repr_html_(self) -> str:
        from tcdsl.parser.highlight import as_html

        return as_html(self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._routine.origin,)


@functools.lru_cache(maxsize=128)
def _restore(origin: Origin) -> Function:
    """Copies are one Function, so that they share its derivatives."""
    return Function(Routine(origin))


def routine_of(value: object, caller: str = "compile") -> Routine:
    """What lies under a Function, for the rest of tcdsl. `caller` names the public function that was given it."""
    if not isinstance(value, Function):
        message = f"tcdsl.{caller} takes a Function, but got a {type(value).__name__}"
        raise ArgumentError(message, hint="pass a def of a program, such as tcdsl.define(source).name")
    return value._routine


def function_of(routine: Routine) -> Function:
    """The one Function of a derived routine."""
    return routine.derived("function", lambda: Function(routine))


def bind(function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """A value for each parameter, as a call of `function` matches them."""
    return function._parameters.bind(args, kwargs)


def using_options(function: Function, options: object) -> AbstractContextManager[None]:
    """For the `options=` of a call, which does not reach a parameter of that name."""
    if options is not None and not isinstance(options, Mapping):
        function._parameters.refuse_keyword("options")
    return using(options)


def with_orders(function: Function, orders: Orders) -> Function:
    """The same def, returning the named outputs with their dimensions in other orders in memory.

    The order of an input is for a framework that lays its arrays out as it is told to.
    """
    origin = function._routine.origin
    ranks = {p.name: len(p.shape) for p in origin.generic.parameters if not p.static}
    for name, order in orders.items():
        rank = ranks[name] if name in ranks else len(origin.generic.tensors[name].shape)
        assert ranks[order] == rank if isinstance(order, str) else sorted(order) == list(range(rank))
    return Function(Routine(replace(origin, orders={**origin.orders, **orders})))
