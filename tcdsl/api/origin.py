"""What a Function is made from: one def of a parsed file, checked once for each type that `num` takes.

Origin(file, "f").generic            ->  the Def with `num` unbound
Origin(file, "f").bound(Type.INT8)   ->  the Def for int8
"""

from __future__ import annotations

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tcdsl.errors import ArgumentError, Source
from tcdsl.ir.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.parser import parse, syntax
from tcdsl.stack import with_deep_stack

# For an output: its dimensions from outermost to innermost, or the input whose order it follows.
Orders: TypeAlias = Mapping[str, tuple[int, ...] | str]

_filtering = threading.RLock()


class Origin:
    def __init__(self, file: syntax.File, generic: Def, orders: Orders, is_gradient: bool = False) -> None:
        self.file = file
        self.generic = generic
        self.orders = orders
        self.is_gradient = is_gradient
        self._bound: dict[Type, Def] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return reparse, (self.file.source, self.generic.name, self.orders, self.is_gradient)

    def __deepcopy__(self, memo: object) -> Origin:
        return self

    @with_deep_stack
    def bound(self, num: Type) -> Def:
        if num not in self._bound:
            name = self.generic.name
            if self.is_gradient and not num.is_float:
                message = f"{name} is a gradient, and {num.value} values have none"
                raise ArgumentError(message, hint="pass floating arrays for the num arguments")
            is_generic = re.search(r"\bnum\b", self.source)
            self._bound[num] = check(self.file, name, num) if is_generic else self.generic
        return self._bound[num]

    @property
    def source(self) -> str:
        """The def's text, with that of the defs that it calls."""
        defs = self.file.defs
        needed, pending = set(), [self.generic.name]
        while pending:
            name = pending.pop()
            if name in defs and name not in needed:
                needed.add(name)
                pending += _callees(defs[name])
        return "\n".join(f"{defs[name].span.text}\n" for name in defs if name in needed)


def check(file: syntax.File, name: str, num: Type = Type.NUM) -> Def:
    import tcdsl.check  # on first use, to keep `import tcdsl` fast

    return tcdsl.check.check(file, name, num)


def _callees(definition: syntax.Def) -> Iterator[str]:
    """Every name that may be a call: `A = f(X)` is one unless a tensor hides f."""
    for statement in definition.body:
        match statement:
            case syntax.Call(apply=apply) | syntax.Assignment(subscripts=None, value=syntax.Apply() as apply):
                yield apply.callee.name


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    # Two threads that saved and restored the filters out of step would leave warnings off for good.
    with _filtering, warnings.catch_warnings(action="ignore"):
        yield


@with_deep_stack
def reparse(source: Source, name: str | None, orders: Orders, is_gradient: bool) -> Origin:
    """An Origin from text that was generated or seen before, so that its warnings would be noise.

    With no name, it is the last def.
    """
    with quietly():
        file = parse(source)
        return Origin(file, check(file, name or list(file.defs)[-1]), orders, is_gradient)
