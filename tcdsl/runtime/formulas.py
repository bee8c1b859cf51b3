"""Extents as one straight-line Python function of a kernel's symbols, for what has to be worked out at each call.

evaluator(((n, 768), (n + 3) // 4), count=1)(10)   ->  ((10, 768), 3)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from tcdsl.arith.extents import Extent, Symbol, Turn

Extents: TypeAlias = "Extent | Sequence[Extents]"

_OPERATIONS = {
    **{op: f"{{0}} {op} {{1}}" for op in "+-*%"},
    "/": "{0} // {1}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
}


class FunctionText:
    """The lines of one function, in which symbol 0 is `s0`. They hold only numbers and numbered names."""

    def __init__(self, parameters: Iterable[str]) -> None:
        self._lines = [f"def function({', '.join(parameters)}):"]
        self._steps: dict[str, str] = {}  # the name of each, so that a repeated one is done once
        self._turns: dict[Symbol, str] = {}  # of the open loops

    def add(self, line: str) -> None:
        self._lines.append("    " * len(self._turns) + line)

    @contextmanager
    def loop(self, turn: Turn, is_reversed: bool) -> Iterator[None]:
        """The lines that are added inside run once for each value of `turn`, which their values may hold."""
        name, values = f"i{len(self._turns)}", f"range{self.value((turn.range.start, turn.range.stop))}"
        self.add(f"for {name} in {f'reversed({values})' if is_reversed else values}:")
        outer, self._turns[turn] = dict(self._steps), name
        self.add("pass")
        yield
        self._steps = outer
        del self._turns[turn]

    def value(self, item: Extents) -> str:
        """A name or a number, or tuples of those. It adds the lines that work them out."""
        if isinstance(item, int):
            return f"{item:d}"
        if isinstance(item, Sequence):
            return listed(map(self.value, item))
        return item.fold("{:d}".format, lambda symbol: self._turns.get(symbol) or f"s{symbol.number:d}", self._step)

    def _step(self, op: str, left: str, right: str) -> str:
        formula = _OPERATIONS[op].format(left, right)
        if formula not in self._steps:
            self._steps[formula] = name = f"t{len(self._steps)}"
            self.add(f"{name} = {formula}")
        return self._steps[formula]

    def function(self, **constants: object) -> Callable[..., Any]:
        defined: dict[str, Callable[..., Any]] = {}
        exec("\n    ".join(self._lines), constants, defined)
        return defined["function"]


def listed(items: Iterable[str]) -> str:
    """The text of a tuple."""
    return f"({''.join([f'{item}, ' for item in items])})"


def evaluator(extents: Extents, count: int) -> Callable[..., Any]:
    """It takes the values of `count` symbols by their numbers, and gives tuples that are nested as `extents` is."""
    text = FunctionText(f"s{number}" for number in range(count))
    text.add(f"return {text.value(extents)}")
    return text.function()
