"""Forward mode for a def with loops: the same loops, with each statement's tangent beside it.

for t in 0:T { U(i) = sin(U(i)) }   ->   for t in 0:T { t_U(i) = t_U(i) * cos(U(i))   U(i) = sin(U(i)) }

A store's tangent goes first, as it reads what the store overwrites.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tcdsl.ir.tensor.bodies import expand_body
from tcdsl.ir.tensor.nodes import Def, Statement
from tcdsl.transforms.accesses import Site
from tcdsl.transforms.autodiff.accumulate import without_idle_indices
from tcdsl.transforms.autodiff.activity import has_slope
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.loops.footprints import cleared
from tcdsl.transforms.autodiff.loops.outline import Outline
from tcdsl.transforms.autodiff.step_tangents import write_tangent
from tcdsl.transforms.autodiff.steps import with_indices_used, write_step
from tcdsl.transforms.autodiff.tangent import tangent


def write_loop_tangents(definition: Def, names: dict[str, str], outputs: Mapping[str, str], draft: Draft) -> None:
    """`names` has the inputs' tangents, and gains the others."""
    outline = Outline(definition, draft, list(names), list(outputs), is_forward=True)
    for name in filter(outline.active.__contains__, outline.accesses.writers):
        tensor = draft.tensors[name]
        names[name] = outputs.get(name) or draft.declare(
            f"t_{name}", tensor.type.arithmetic, tensor.shape, draft.depth(name)
        )

    def with_tangent(site: Site) -> list[Statement]:
        step, target = outline.step(site), names.get(site.statement.target)
        with draft.within(site.turns):
            if target and site.statement.target in outline.mutable:
                return [*_of_store(site.statement, target, names, draft), site.statement]
            write_step(step, draft)
            if target:
                write_tangent(step, target, names, draft)
            return draft.take()

    sites = iter(outline.accesses.sites.values())
    draft.body = expand_body(outline.body, lambda _: with_tangent(next(sites)))


def _of_store(store: Statement, target: str, names: Mapping[str, str], draft: Draft) -> list[Statement]:
    slope = tangent(store.value, names, draft) if has_slope(store, draft) else None
    if slope is None:
        return [cleared(store, target, draft)] if store.reset or not store.reduction else []
    written = replace(store, target=target, value=slope.or_zero)
    # The guard that stands for an empty range would change which elements a `!` assigns.
    return [with_indices_used(written) if store.keeps_rest else without_idle_indices(written, draft)]
