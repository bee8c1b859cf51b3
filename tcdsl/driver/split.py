"""A gradient as two routines that share saved values, for `vjp` and for other libraries' autograd.

parts = split(f, [(8, 3), (3,)], wrt=("W",))
parts.forward    takes x and w, and gives f's outputs, then the other saved values
parts.backward   takes x, w, the results at `parts.saved` and d_y, and gives what the gradient does

Both are ordinary routines, so each splits again, along any floating argument and any floating result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tcdsl.arith.sizes import evaluate, sizes_to_solve
from tcdsl.driver.derived import Chosen, from_source
from tcdsl.driver.plain import from_plain, to_plain
from tcdsl.driver.routine import Routine
from tcdsl.driver.signature import size_places, size_solver
from tcdsl.ir.tensor.nodes import Expr, Var
from tcdsl.ir.types import Type
from tcdsl.runtime.disk_cache import remembered_data
from tcdsl.runtime.forks import compiler_entry
from tcdsl.runtime.formulas import FunctionText, listed
from tcdsl.support.errors import Error

if TYPE_CHECKING:
    from tcdsl.transforms.autodiff.saving import Tape

Shapes = Sequence[tuple[int, ...] | int]

_MOST_SAVED = 4  # the size of one saved tensor, in units of all inputs and outputs together
# Attention's scores must be so many times smaller, and have no guard. Saving them spares a backward pass a fifth of its
# work, but the forward pass can then neither skip blocks nor keep them in the cache.
_SCORES_DISCOUNT = 4
_SPARE_ELEMENTS = 1 << 22  # all saved tensors together may have so many more


@dataclass(frozen=True)
class Split:
    forward: Routine  # the routine itself, unless more than its outputs is saved
    backward: Routine  # takes the routine's arguments, the saved values, then the seeds
    saved: tuple[int, ...]  # positions among forward's results
    seeded: tuple[int, ...]  # the positions among forward's results that the seeds belong to
    read: tuple[int, ...]  # the arguments whose elements backward reads; of other arrays it needs only the layout


def split(
    routine: Routine, shapes: Shapes, wrt: Chosen = None, of: Chosen = None, without: frozenset[Type] = frozenset()
) -> Split:
    """`shapes` has each argument's shape, or a static scalar's value. They decide only what is too large to save.

    They are not checked. If they are wrong, `forward` says so, and the routine itself says it best.
    No value that has one of the types `without` is saved.
    """
    room = routine.derived(("room", wrt, of), lambda: _room(routine, wrt, of))
    try:
        small = room(shapes)
    except (IndexError, Error):
        small = ()

    def choose() -> Split:
        rule = "small", small, sorted([type.value for type in without])
        return _choose(routine, wrt, of, rule, lambda tape: tape.worth_saving(small, without))

    return routine.derived(("split", wrt, of, small, without), choose)


def _room(routine: Routine, wrt: Chosen, of: Chosen) -> Callable[[Shapes], tuple[str, ...]]:
    """A function that names the reduced temporaries which are small enough to save. Each new shape calls it."""
    definition, key = routine.definition, ("reduced", routine.origin.key, wrt, of)

    def look() -> Any:
        tape = _tape(routine, wrt, of)
        return to_plain((tape.reduced(), tape.scores()))

    reduced, scores = from_plain(remembered_data(key, look))
    if not reduced:
        return lambda _: ()
    places = size_places(definition).items()
    sizes = {name: f"x[{n}]" if axis is None else f"x[{n}][{axis}]" for name, (n, axis) in places}
    solved = {size.name for size in sizes_to_solve(definition)}
    formulas: list[Expr] = []

    def size(dim: Expr) -> str:
        if type(dim) is Var and dim.name not in solved:
            return sizes[dim.name]
        formulas.append(dim)
        return f"int(evaluate(formulas[{len(formulas) - 1}], sizes))"

    def elements(shape: Sequence[Expr]) -> str:
        return f"prod({listed(map(size, shape))})"

    inputs = ["1" if p.static else f"prod(x[{n}])" for n, p in enumerate(definition.parameters)]
    outputs = [elements(definition.tensors[name].shape) for name in definition.outputs]

    def count(name: str) -> str:
        if name not in scores:
            return elements(reduced[name])
        tests = [f"{_SCORES_DISCOUNT} * {elements(reduced[name])} < limit", *map(size, scores[name])]
        return f"({elements(reduced[name])} if {' and '.join(tests)} else limit + 1)"

    counts = listed(map(count, reduced))
    text = FunctionText(["x"])
    if formulas:
        text.add(f"sizes = solve({listed(sizes.values())})")
    text.add(f"limit = {_MOST_SAVED} * sum({listed([*inputs, *outputs])})")
    text.add(f"return fitting(names, {counts}, limit)")
    helpers = {"prod": math.prod, "fitting": _fitting, "evaluate": evaluate}
    return text.function(names=list(reduced), solve=size_solver(definition), formulas=formulas, **helpers)


def _fitting(names: Sequence[str], counts: Sequence[int], limit: int) -> tuple[str, ...]:
    """The largest go first, where there is no room for all."""
    kept = [(count, name) for count, name in zip(counts, names, strict=True) if count <= limit]
    while sum([count for count, _ in kept]) > limit + _SPARE_ELEMENTS:
        kept.remove(max(kept))
    return tuple([name for _, name in kept])


def split_at_outputs(
    routine: Routine, wrt: Sequence[str], of: Sequence[str], among: Sequence[str] | None = None
) -> Split:
    """For a routine that has run already: only outputs are saved, and with `among`, only those."""
    chosen = tuple(wrt), tuple(of)
    rule = "outputs", None if among is None else tuple(among)

    def taken(tape: Tape) -> Sequence[str]:
        return tape.taken_from(tape.usable(tape.primal.outputs) if among is None else among)

    return routine.derived(("split", chosen, rule), lambda: _choose(routine, *chosen, rule, taken))


def dependent(routine: Routine, inputs: Sequence[str]) -> list[int]:
    """The positions of the outputs that a path with a derivative joins to any of `inputs`."""

    def connect() -> list[list[str]]:
        from tcdsl.transforms.autodiff.connections import connected_inputs

        return list(map(sorted, connected_inputs(routine.definition).values()))

    joined = routine.derived("connections", lambda: remembered_data(("connections", routine.origin.key), connect))
    return [position for position, sources in enumerate(joined) if any(name in sources for name in inputs)]


def second_order(parts: Split, wrt: Sequence[str]) -> tuple[Sequence[int], Sequence[int]]:
    """`parts.seeded` and `parts.read`, widened for the seeds that a derivative of `backward` gives saved values."""
    forward, backward = parts.forward, parts.backward
    parameters, outputs = forward.definition.parameters, forward.definition.outputs

    def widen() -> tuple[Sequence[int], Sequence[int]]:
        taken = zip(parts.saved, backward.definition.parameters[len(parameters) :], strict=False)
        varying = [(n, p.name) for n, p in taken if n not in parts.seeded and n in dependent(forward, wrt)]
        seeded = sorted([*parts.seeded, *[n for n, name in varying if dependent(backward, [name])]])
        unread = [p.name for n, p in enumerate(parameters) if not p.static and n not in parts.read]
        if len(seeded) == len(parts.seeded) or not unread:
            return seeded, parts.read
        of, saved = tuple([outputs[n] for n in seeded]), [outputs[n] for n in parts.saved]
        key = "needed", forward.origin.key, wrt, of, saved
        needed = remembered_data(key, lambda: sorted(_tape(forward, tuple(wrt), of).needed(saved)))
        return seeded, [n for n, p in enumerate(parameters) if n in parts.read or p.name in needed]

    return backward.derived("second order", widen)


def _tape(routine: Routine, wrt: Chosen, of: Chosen) -> Tape:
    from tcdsl.transforms.derivatives import record

    return routine.derived(("tape", wrt, of), lambda: record(routine.definition, wrt, of))


@compiler_entry
def _choose(
    routine: Routine,
    wrt: Chosen,
    of: Chosen,
    rule: object,
    pick: Callable[[Tape], Sequence[str]],
) -> Split:
    """`pick` gives the values to save, and `rule` stands for it in the cache."""
    origin = routine.origin

    def decide() -> list[Sequence[str]]:
        tape = _tape(routine, wrt, of)
        return [tape.wrt, tape.of, pick(tape)]

    choice = tuple(map(tuple, remembered_data(("saved", origin.key, wrt, of, rule), decide)))

    def cut() -> Split:
        key = "split", origin.key, origin.orders, choice
        sources = remembered_data(key, lambda: _sources(routine, _tape(routine, wrt, of), choice[2]))
        return _cut(routine, choice, sources)

    return routine.derived(("split", choice), cut)


def _sources(routine: Routine, tape: Tape, saved: Sequence[str]) -> list[Any]:
    """The forward def's results, their orders and its text if it is not the routine itself; the backward def's."""
    primal, results = tape.primal, tape.results(saved)
    orders = [routine.origin.orders.get(name) for name in primal.outputs]
    # A saved value is used beside the output or input that has its shape, so it takes that layout.
    layouts = {p.shape: p.name for p in reversed(primal.parameters) if not p.static}
    shapes = {primal.tensors[name].shape: order for name, order in zip(primal.outputs, orders, strict=True)}
    orders += [{**layouts, **shapes}.get(tape.shape(name)) for name in results[len(orders) :]]
    forward = None if results == primal.outputs else tape.forward_source(saved)
    return [results, orders, forward, tape.backward_source(saved)]


def _cut(routine: Routine, choice: Sequence[tuple[str, ...]], sources: Sequence[Any]) -> Split:
    (wrt, of, saved), (results, orders, forward_source, backward_source) = choice, sources
    primal, forward = routine.definition, routine
    inputs = len(primal.parameters)
    if forward_source:
        orders = [tuple(order) if isinstance(order, list) else order for order in orders]
        added = range(inputs + len(primal.outputs), inputs + len(results))
        forward = from_source(forward_source, "forward pass", routine, orders, saved=added)
    taken = [inputs + n for n, name in enumerate(saved) if name not in primal.outputs or name in routine.origin.saved]
    backward = from_source(backward_source, "backward pass", routine, wrt, saved=taken)
    definition = backward.definition
    used = {name for statement in definition.statements for name in statement.tensors_read}
    read = tuple(n for n, p in enumerate(definition.parameters[:inputs]) if p.name in used)
    return Split(forward, backward, tuple(map(results.index, saved)), tuple(map(results.index, of)), read)
