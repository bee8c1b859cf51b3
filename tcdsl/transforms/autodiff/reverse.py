"""Reverse mode: a def to the def of its gradient.

f(A, B) -> (Y)   ->   f_grad(A, B, d_Y) -> (d_A, d_B)

The steps are visited last to first; see sweep.py.
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.nodes import Def
from tcdsl.transforms.autodiff.activity import varying_tensors
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.loops.backward import write_reversed_loops
from tcdsl.transforms.autodiff.steps import write_steps
from tcdsl.transforms.autodiff.sweep import Sweep


def reverse(definition: Def, wrt: Sequence[str], of: Sequence[str]) -> Def:
    """`wrt` are floating inputs and `of` floating outputs. Forward values are recomputed as needed."""
    draft = Draft(definition)
    return draft.finish(f"{definition.name}_grad", write_gradients(definition, wrt, of, draft))


def write_gradients(definition: Def, wrt: Sequence[str], of: Sequence[str], draft: Draft) -> list[str]:
    """Add the seeds and both sweeps to `draft`, and return the gradients' names."""
    seeds = {name: draft.add_input(f"d_{name}", definition.tensors[name]) for name in of}
    inputs = [draft.parameters[name] for name in wrt]
    outputs = [draft.declare(f"d_{p.name}", p.type, p.shape) for p in inputs]
    if any(loops_in(definition.body)):
        write_reversed_loops(definition, dict(zip(wrt, outputs, strict=True)), seeds, draft)
        return outputs

    steps = write_steps(definition, draft)
    sweep = Sweep(draft, varying_tensors(steps, wrt, draft))
    for step in steps:
        if (name := step.statement.target) in seeds and not step.joins:
            sweep.send_seed(name, seeds[name], step.statement.subscripts)
    for step in reversed(steps):
        sweep.visit(step)
    for name, output in zip(wrt, outputs, strict=True):
        sweep.write(output, sweep.total(name) or [draft.everywhere(output)])
    return outputs
