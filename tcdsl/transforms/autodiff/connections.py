"""Which inputs each output is joined to by a path that has a derivative, as autograd judges what requires grad.

f(X, W) -> (Y, Z) { Y(i) = floor(X(i)) * W(i)  Z(i) = X(i) > 0 ? detach(X(i)) : W(i) }
->   {"Y": {"X", "W"}, "Z": {"W"}}

Only `detach` and integer or bool values cut a path. `floor` does not: it has a slope, which is 0.
"""

from __future__ import annotations

from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.nodes import Call, Def, Expr, Padded, Read, walk
from tcdsl.transforms.autodiff.activity import has_slope
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.steps import write_steps


def connected_inputs(definition: Def) -> dict[str, set[str]]:
    draft = Draft(definition)
    inputs = {parameter.name: {parameter.name} for parameter in definition.parameters}
    if any(loops_in(definition.body)):
        return _through_loops(definition, inputs, draft)
    for step in write_steps(definition, draft):
        target = step.statement.target
        sources = [*_connected_reads(step.statement.value), *filter(None, [step.onto, target if step.joins else None])]
        inputs[target] = set().union(*[inputs[name] for name in sources if has_slope(step.statement, draft)])
    return {name: inputs[name] for name in definition.outputs}


def _through_loops(definition: Def, inputs: dict[str, set[str]], draft: Draft) -> dict[str, set[str]]:
    """A tensor that changes in place is joined to all that any of its statements reads."""
    inputs |= {name: set() for name in definition.tensors}
    count = -1
    while count < (count := sum(map(len, inputs.values()))):
        for statement in definition.statements:
            for name in _connected_reads(statement.value) if has_slope(statement, draft) else ():
                inputs[statement.target] |= inputs[name]
    return {name: inputs[name] for name in definition.outputs}


def _connected_reads(root: Expr) -> list[str]:
    reached, tensors = {root}, []
    for node in reversed(list(walk(root))):
        if node in reached and node.type.is_float and not (isinstance(node, Call) and node.function == "detach"):
            reached.update(node.operands)
            if isinstance(node, Read | Padded):
                tensors.append(node.tensor)
    return tensors
