"""Forward mode: a def to the def of its tangents.

f(A, B) -> (Y)   ->   f_jvp(A, B, t_A, t_B) -> (t_Y)

The steps are visited first to last, and each tangent is written over its step's own domain.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.nodes import Def, reads
from tcdsl.transforms.autodiff.activity import flowing, varying_tensors
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.loops.tangents import write_loop_tangents
from tcdsl.transforms.autodiff.step_tangents import write_tangent
from tcdsl.transforms.autodiff.steps import Step, write_steps


def forward(definition: Def, wrt: Sequence[str], of: Sequence[str]) -> Def:
    """`wrt` are floating inputs and `of` floating outputs."""
    draft = Draft(definition)
    names = {name: draft.add_input(f"t_{name}", draft.parameters[name]) for name in wrt}
    outputs = {name: draft.declare(f"t_{name}", draft.tensors[name].type, draft.tensors[name].shape) for name in of}

    if any(loops_in(definition.body)):
        write_loop_tangents(definition, names, outputs, draft)
    else:
        _write_tangents(definition, names, outputs, draft)
    draft.statements += [draft.everywhere(target) for name, target in outputs.items() if name not in names]
    return draft.finish(f"{definition.name}_jvp", list(outputs.values()))


def _write_tangents(definition: Def, names: dict[str, str], outputs: Mapping[str, str], draft: Draft) -> None:
    """`names` has the inputs' tangents, and gains the others."""
    steps = write_steps(definition, draft)
    for step in _needed(steps, varying_tensors(steps, list(names), draft), list(outputs)):
        tensor = draft.tensors[step.statement.target]
        if not step.joins:
            own = outputs.get(tensor.name) or draft.declare(f"t_{tensor.name}", tensor.type.arithmetic, tensor.shape)
            names[tensor.name] = own
        write_tangent(step, names[tensor.name], names, draft)


def _needed(steps: Sequence[Step], varying: Collection[str], of: Sequence[str]) -> list[Step]:
    """Only these may ask for a derivative that is not implemented."""
    needed: set[str | None] = set(of)
    for step in reversed(steps):
        if step.statement.target in needed:
            nodes = flowing(step.statement.value, varying)
            needed |= {step.onto, *(read.tensor for read in set(reads(step.statement.value)).intersection(nodes))}
    return [step for step in steps if step.statement.target in needed and step.statement.target in varying]
