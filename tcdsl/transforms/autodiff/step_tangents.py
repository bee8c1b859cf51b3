"""The tangent of one step, over the step's own domain.

Y(i) +=! X(i + k) * W(k)   ->   t_Y(i) +=! t_X(i + k) * W(k) + X(i + k) * t_W(k)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Expr, Reduction, Statement
from tcdsl.transforms.autodiff.accumulate import without_idle_indices
from tcdsl.transforms.autodiff.arithmetic import choose
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.products import other_factors
from tcdsl.transforms.autodiff.reductions import count_ties, exact_result, weighted
from tcdsl.transforms.autodiff.rules import Guarded
from tcdsl.transforms.autodiff.steps import Step, is_pointwise, with_indices_used
from tcdsl.transforms.autodiff.tangent import tangent


def write_tangent(step: Step, target: str, names: Mapping[str, str], draft: Draft) -> None:
    statement = step.statement
    whole = draft.everywhere(target, statement.subscripts)
    start: Expr | None = draft.read(names[step.onto], whole.subscripts) if step.onto and step.onto in names else None
    slope = tangent(statement.value, names, draft)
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
