"""A def as a Python callable.

f = tcdsl.define("def f(num(N) X) -> (S) { S +=! X(i) }").f
f([1, 2, 3])   ->  array(6.)
"""

from __future__ import annotations

import inspect
from typing import Any

from tcdsl.api.dispatch import Dispatcher
from tcdsl.api.origin import Orders, Origin
from tcdsl.api.parameters import Parameters
from tcdsl.errors import ArgumentError


class Function:
    """A def. A call compiles it for the arguments' shapes, strides and types, once, and runs it."""

    def __init__(self, origin: Origin) -> None:
        definition = origin.generic
        self._origin = origin
        self._parameters = Parameters(definition.name, definition.parameters)
        self._dispatcher = Dispatcher(origin, "cpu")
        self._derived: dict[object, Any] = {}
        self.__name__ = definition.name
        self.__signature__: inspect.Signature = self._parameters.signature()
        self.__doc__ = f"{self.name}{self.__signature__}\n\n{origin.file.defs[self.name].span.text}"

    @property
    def name(self) -> str:
        return self.__name__

    @property
    def source(self) -> str:
        """Text that `tcdsl.define` accepts: this def, and those that it calls."""
        return self._origin.source

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        return self._dispatcher.call(self._parameters.bind(args, kwargs), out)

    def __repr__(self) -> str:
        return f"<tcdsl.Function {self.name}{self.__signature__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self._origin,)

    def _with_orders(self, orders: Orders) -> Function:
        """The same def, returning the named outputs with their dimensions in other orders in memory."""
        origin = self._origin
        ranks = {p.name: len(p.shape) for p in origin.generic.parameters if not p.static}
        for name, order in orders.items():
            rank = len(origin.generic.tensors[name].shape)
            assert ranks[order] == rank if isinstance(order, str) else sorted(order) == list(range(rank))
        return Function(Origin(origin.file, origin.generic, {**origin.orders, **orders}, origin.is_gradient))


def check_function(value: object, caller: str) -> Function:
    if not isinstance(value, Function):
        message = f"tcdsl.{caller} takes a Function, but got a {type(value).__name__}"
        raise ArgumentError(message, hint="pass a def of a program, such as tcdsl.define(source).name")
    return value
