"""Forward mode: a def to the def of its tangents.

f(A, B) -> (Y)   ->   f_jvp(A, B, t_A, t_B) -> (t_Y)

The steps are visited first to last, and each tangent is written over its step's own domain.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Def, Expr, Reduction, Statement, reads
from tcdsl.transforms.autodiff.accumulate import without_idle_indices
from tcdsl.transforms.autodiff.activity import flowing, varying_tensors
from tcdsl.transforms.autodiff.arithmetic import choose
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.products import other_factors
from tcdsl.transforms.autodiff.reductions import count_ties, exact_result, weighted
from tcdsl.transforms.autodiff.rules import Guarded
from tcdsl.transforms.autodiff.steps import Step, is_pointwise, with_indices_used, write_steps
from tcdsl.transforms.autodiff.tangent import tangent


def forward(definition: Def, wrt: Sequence[str], of: Sequence[str]) -> Def:
    """`wrt` are floating inputs and `of` floating outputs."""
    draft = Draft(definition)
    names = {name: draft.add_input(f"t_{name}", draft.parameters[name]) for name in wrt}
    outputs = {name: draft.declare(f"t_{name}", draft.tensors[name].type, draft.tensors[name].shape) for name in of}

    steps = write_steps(definition, draft)
    for step in _needed(steps, varying_tensors(steps, wrt, draft), of):
        tensor = draft.tensors[step.statement.target]
        if not step.joins:
            own = outputs.get(tensor.name) or draft.declare(f"t_{tensor.name}", tensor.type.arithmetic, tensor.shape)
            names[tensor.name] = own
        _write_tangent(step, names[tensor.name], names, draft)
    draft.statements += [draft.everywhere(target) for name, target in outputs.items() if name not in names]
    return draft.finish(f"{definition.name}_jvp", list(outputs.values()))


def _needed(steps: Sequence[Step], varying: Collection[str], of: Sequence[str]) -> list[Step]:
    """Only these may ask for a derivative that is not implemented."""
    needed: set[str | None] = set(of)
    for step in reversed(steps):
        if step.statement.target in needed:
            nodes = flowing(step.statement.value, varying)
            needed |= {step.onto, *(read.tensor for read in set(reads(step.statement.value)).intersection(nodes))}
    return [step for step in steps if step.statement.target in needed and step.statement.target in varying]


def _write_tangent(step: Step, target: str, names: Mapping[str, str], draft: Draft) -> None:
    statement = step.statement
    whole = draft.everywhere(target, statement.subscripts)
    start: Expr | None = draft.read(names[step.onto], whole.subscripts) if step.onto and step.onto in names else None
    slope = tangent(statement.value, names, draft, statement.span)
    if statement.reduction is Reduction.LOGSUMEXP:
        result = exact_result(step, draft)
        if step.onto and start:
            start = weighted(start, *(draft.read(name, whole.subscripts) for name in (step.onto, result))).or_zero
        share = slope and weighted(slope.value, statement.value, draft.read(result, statement.subscripts))
        term = Guarded((*slope.guards, *share.guards), share.value).or_zero if slope and share else None
        _write_sum(whole, start, statement, term, draft)
    elif statement.reduction is None or is_pointwise(statement):
        written = replace(statement, target=target, reduction=None, reset=False, value=slope.or_zero if slope else ZERO)
        draft.statements.append(with_indices_used(written))
    elif statement.reduction is Reduction.SUM:
        _write_sum(whole, start, statement, slope.or_zero if slope else None, draft)
    elif statement.reduction is Reduction.PRODUCT:
        _write_sum(whole, None, statement, slope.times(other_factors(statement, draft)) if slope else None, draft)
    else:
        ties, tensor = count_ties(step, draft), draft.tensors[target]
        total = draft.declare(f"{target}_sum", tensor.type.arithmetic, tensor.shape)
        if step.onto and start:
            start = choose(ties.is_kept(step.onto, whole.subscripts), start, ZERO)
        tied = ties.is_tied(statement.value, statement.subscripts)
        term = choose(tied, slope.or_zero, ZERO) if slope else None
        _write_sum(replace(whole, target=total), start, statement, term, draft)
        draft.statements.append(replace(whole, value=ties.share_of(total, whole.subscripts)))


def _write_sum(whole: Statement, start: Expr | None, domain: Statement, term: Expr | None, draft: Draft) -> None:
    """Write `start` over `whole`, plus the sum of `term` over `domain`."""
    if start or not term:
        draft.statements.append(replace(whole, value=start or ZERO))
    if term:
        total = replace(domain, target=whole.target, reduction=Reduction.SUM, reset=not start, value=term)
        draft.statements.append(without_idle_indices(total, draft))
