"""A gradient as two Functions that share saved values, for `vjp` and for other libraries' autograd.

parts = split(f, [(8, 3), (3,)], wrt="W")
results = parts.forward(x, w)                                       f's outputs, then the other saved values
parts.backward(x, w, *(results[n] for n in parts.saved), d_y)       what grad(f, wrt="W") gives

Both are ordinary Functions, so each splits again, along any floating argument and any floating result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tcdsl.api.cache import Lru
from tcdsl.api.function import Function
from tcdsl.api.gradient import Names, derived, from_source, names
from tcdsl.ir.nodes import reads
from tcdsl.runtime.disk_cache import remembered_data
from tcdsl.runtime.forks import compiler_entry
from tcdsl.sizes import bind_sizes

if TYPE_CHECKING:
    from tcdsl.autodiff.saving import Tape

Shapes = Sequence[tuple[int, ...] | int]


@dataclass(frozen=True)
class Split:
    forward: Function  # the function itself, unless more than its outputs is saved
    backward: Function  # takes the function's arguments, the saved values, then the seeds
    saved: tuple[int, ...]  # positions among forward's results
    seeded: tuple[int, ...]  # the positions among forward's results that the seeds belong to
    read: tuple[int, ...]  # the arguments whose elements backward reads; of other arrays it needs only the layout


_SPLITS: Lru[Split] = Lru(1024)


def split(function: Function, shapes: Shapes, wrt: Names = None, of: Names = None) -> Split:
    """`shapes` has each argument's shape, or a static scalar's value. They decide only what is too large to save."""
    chosen = names(wrt, "wrt"), names(of, "of")
    key = (function, tuple(shapes), chosen)
    return _SPLITS.get(key) or _SPLITS.put(key, _choose(function, shapes, *chosen))


@compiler_entry
def _choose(function: Function, shapes: Shapes, wrt: tuple[str, ...] | None, of: tuple[str, ...] | None) -> Split:
    origin = function._origin
    given = {parameter.name: shape for parameter, shape in zip(origin.generic.parameters, shapes, strict=True)}
    arrays = {name: shape for name, shape in given.items() if not isinstance(shape, int)}
    statics = {name: value for name, value in given.items() if isinstance(value, int)}

    def tape() -> Tape:
        from tcdsl.gradients import record

        return derived(function, ("tape", wrt, of), lambda: record(origin.generic, wrt, of))

    def decide() -> list[tuple[str, ...]]:
        return [tape().wrt, tape().of, tape().worth_saving(bind_sizes(origin.generic, arrays, statics))]

    choice = tuple(map(tuple, remembered_data(("saved", origin.key, wrt, of, given), decide)))

    def cut() -> Split:
        key = "split", origin.key, origin.orders, choice
        return _cut(function, choice, remembered_data(key, lambda: _sources(function, tape(), choice[2])))

    return derived(function, ("split", choice), cut)


def _sources(function: Function, tape: Tape, saved: Sequence[str]) -> list[Any]:
    """The forward def's results, their orders and its text if it is not the function itself; the backward def's."""
    primal, results = tape.primal, tape.results(saved)
    orders = [function._origin.orders.get(name) for name in primal.outputs]
    # A saved value is used beside the output or input that has its shape, so it takes that layout.
    layouts = {p.shape: p.name for p in reversed(primal.parameters) if not p.static}
    shapes = {primal.tensors[name].shape: order for name, order in zip(primal.outputs, orders, strict=True)}
    orders += [{**layouts, **shapes}.get(tape.shape(name)) for name in results[len(orders) :]]
    forward = None if results == primal.outputs else tape.forward_source(saved)
    return [results, orders, forward, tape.backward_source(saved)]


def _cut(function: Function, choice: Sequence[tuple[str, ...]], sources: Sequence[Any]) -> Split:
    from tcdsl.ir.printer import statement_expressions

    (wrt, of, saved), (results, orders, forward_source, backward_source) = choice, sources
    primal, forward = function._origin.generic, function
    if forward_source:
        orders = [tuple(order) if isinstance(order, list) else order for order in orders]
        forward = from_source(forward_source, "forward pass", function, orders)
    backward = from_source(backward_source, "backward pass", function, wrt)
    definition = backward._origin.generic
    used = {read.tensor for statement in definition.statements for read in reads(*statement_expressions(statement))}
    read = tuple(n for n, p in enumerate(definition.parameters[: len(primal.parameters)]) if p.name in used)
    return Split(forward, backward, tuple(map(results.index, saved)), tuple(map(results.index, of)), read)
