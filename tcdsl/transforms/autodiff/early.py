"""An *early* gradient: the forward def of one number finds that for a seed of 1, and the backward def only scales it.

f(X) -> (Y)   ->   f_forward(X) -> (Y, d_X)   and   f_backward(X, unit_X, d_Y) -> (d_X) { d_X(i) = d_Y * unit_X(i) }

That spares computing again what is too large to save. A 16-bit input's is kept in float32, as a seed may be large
precisely because it would underflow. The number is real: a complex seed's two parts would each need a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import Def, Tensor
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.reuse import reusing_stored
from tcdsl.transforms.autodiff.source import derived_source


def forward_source(primal: Def, draft: Draft, gradients: Sequence[str]) -> str:
    """`draft` holds both sweeps, with one seed."""
    whole = draft.finish(f"{primal.name}_forward", [*primal.outputs, *gradients])
    seed = whole.parameters[-1]
    whole = reusing_stored(whole, [seed.name])
    tensors = {seed.name: Tensor(seed.name, seed.type, (), declared=True), **whole.tensors}
    tensors |= {name: replace(tensors[name], type=tensors[name].type.arithmetic) for name in gradients}
    one = replace(draft.everywhere(seed.name), value=build.const(1))
    return derived_source(
        replace(whole, parameters=primal.parameters, tensors=tensors, body=(one, *whole.body)), primal
    )


def backward_source(primal: Def, wrt: Sequence[str], of: str) -> str:
    draft = Draft(primal)
    inputs = [draft.parameters[name] for name in wrt]
    units = [draft.add_input(f"unit_{x.name}", replace(x, type=x.type.arithmetic)) for x in inputs]
    seed = draft.read(draft.add_input(f"d_{of}", primal.tensors[of]), ())
    gradients = [draft.declare(f"d_{x.name}", x.type, x.shape) for x in inputs]
    for unit, gradient in zip(units, gradients, strict=True):
        whole = draft.everywhere(gradient)
        draft.statements.append(replace(whole, value=build.binary("*", seed, draft.read(unit, whole.subscripts))))
    return derived_source(draft.finish(f"{primal.name}_backward", gradients), primal, units)
