"""Routines that are made from another: a transform prints a def's text, which is parsed and checked like any other.

gradient(f, wrt=("A",))             for f(A, B) -> (Y) is f_grad(A, B, d_Y) -> (d_A)
tangent(f, wrt=("A",))              is f_jvp(A, B, t_A) -> (t_Y)
batched(f, ("A",), Type.FLOAT32)    is f(A, B) -> (Y), where A and Y have one more dimension

The texts of derivatives are kept on the disk, so the transforms are imported only where they run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from tcdsl.driver.origin import FormerText, reparse
from tcdsl.driver.routine import Routine
from tcdsl.ir.types import Type
from tcdsl.runtime.disk_cache import remembered_data
from tcdsl.support.errors import Source

Chosen: TypeAlias = tuple[str, ...] | None  # names of inputs or of outputs; None for all the floating ones


def gradient(routine: Routine, wrt: Chosen = None, of: Chosen = None) -> Routine:
    def derive() -> str:
        from tcdsl.transforms.derivatives import gradient_source

        return gradient_source(routine.definition, wrt, of)

    def make() -> Routine:
        inputs = [p.name for p in routine.definition.parameters if p.type.is_float] if wrt is None else wrt
        text = remembered_data(("grad", routine.origin.key, wrt, of), derive)
        return from_source(text, "gradient", routine, inputs, FormerText(routine.origin, False, wrt, of))

    return routine.derived(("grad", wrt, of), make)


def tangent(routine: Routine, wrt: Chosen = None, of: Chosen = None) -> Routine:
    def derive() -> str:
        from tcdsl.transforms.derivatives import tangent_source

        return tangent_source(routine.definition, wrt, of)

    def make() -> Routine:
        text = remembered_data(("jvp", routine.origin.key, wrt, of), derive)
        return from_source(text, "tangent", routine, former=FormerText(routine.origin, True, wrt, of))

    return routine.derived(("jvp", wrt, of), make)


def differentiable(routine: Routine, num: Type) -> Routine:
    """What to differentiate for a call with this `num`: a derivative that leaves it open holds only for real floats."""

    def make() -> Routine:
        from tcdsl.transforms.autodiff.source import derived_source

        definition, orders = routine.origin.bound(num), routine.origin.orders
        text = derived_source(definition, definition)
        return from_source(text, f"{num.value} form", routine, [orders.get(name) for name in definition.outputs])

    return routine.derived(("bound", num), make) if num.is_complex or not num.is_float else routine


def batched(routine: Routine, inputs: tuple[str, ...], num: Type) -> Routine:
    """`inputs`, and every output, have the batch as their first dimension."""

    def make() -> Routine:
        from tcdsl.transforms.autodiff.source import derived_source
        from tcdsl.transforms.batching import with_batch

        definition = routine.origin.bound(num)
        orders = [routine.origin.orders.get(name) for name in definition.outputs]
        shifted = [(0, *[axis + 1 for axis in order]) if isinstance(order, tuple) else None for order in orders]
        return from_source(derived_source(with_batch(definition, inputs), definition), "vmap", routine, shifted)

    return routine.derived(("batched", inputs, num), make)


def from_source(
    text: str,
    kind: str,
    primal: Routine,
    orders: Sequence[tuple[int, ...] | str | None] = (),
    former: FormerText | None = None,
    saved: Sequence[int] = (),
) -> Routine:
    """`orders` has the layouts of the first outputs. An input is named as in `primal`; it may have been renamed.

    `saved` has the positions of saved temporaries, among the parameters and then the outputs.
    """
    parsed = reparse(Source(f"<{kind} of {primal.definition.name}>", text), None, {}, True)
    pairs = zip(primal.definition.parameters, parsed.generic.parameters, strict=False)
    renamed = {old.name: new.name for old, new in pairs}
    layouts = {
        output: renamed[order] if isinstance(order, str) else order
        for output, order in zip(parsed.generic.outputs, orders, strict=False)
        if order is not None
    }
    recipe, precision = primal.origin.recipe, primal.origin.precision
    names = [*(parameter.name for parameter in parsed.generic.parameters), *parsed.generic.outputs]
    kept = (*(renamed[name] for name in primal.origin.saved if name in renamed), *(names[at] for at in saved))
    origin = replace(parsed, orders=layouts, former=former, recipe=recipe, precision=precision, saved=kept)
    return Routine(origin, primal.target, is_dynamic=primal.is_dynamic)
