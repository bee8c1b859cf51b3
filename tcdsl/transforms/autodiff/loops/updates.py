"""Statements that put contributions into a gradient that changes in place, at the cost of those contributions.

d_U(i + 1) += a(i)   d_U(i) += b(i)          ->   d_U(i) += (1 <= i ? a(i - 1) : 0) + b(i)
d_Y(t - k) += c(k) where k in 1:K            ->   the same: a gather would pass over all of d_Y in each turn
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcdsl.arith.polynomials import polynomial
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Expr, Reduction, Statement, reads, variables
from tcdsl.transforms.autodiff.accumulate import Contribution, accumulate, without_idle_indices
from tcdsl.transforms.autodiff.arithmetic import add
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.loops.footprints import is_whole, without_sure_guards
from tcdsl.transforms.autodiff.rules import Guarded
from tcdsl.transforms.autodiff.steps import is_pointwise


def adding(gradient: str, contributions: Sequence[Contribution], draft: Draft) -> list[Statement]:
    shape = draft.tensors[gradient].shape
    wide = [x for x in contributions if not draft.turns or _spans(x.scatter, shape, draft)]
    scatters: dict[Statement, Expr] = {}  # by their domains
    for scatter in (x.scatter for x in contributions if x not in wide):
        domain = replace(scatter, value=ZERO)
        scatters[domain] = add(scatters[domain], scatter.value) if domain in scatters else scatter.value
    narrow = [without_idle_indices(replace(domain, value=value), draft) for domain, value in scatters.items()]
    return [
        without_sure_guards(replace(statement, target=gradient, reduction=Reduction.SUM, reset=False), draft)
        for statement in (*accumulate(wide, shape, draft), *narrow)
    ]


def _spans(scatter: Statement, shape: Sequence[Expr], draft: Draft) -> bool:
    """Whether it reaches about all of each axis that it moves along."""
    turns = {turn.name for turn in draft.turns}
    for subscript, size in zip(scatter.subscripts, shape, strict=True):
        moving = [index for index in scatter.indices if index.name in variables(subscript)]
        bounds = [bound for index in moving for bound in (index.start, index.stop)]
        if moving and (turns.intersection(variables(subscript, *bounds)) or reads(*bounds)):
            return False
        extents = [polynomial(index.stop) - polynomial(index.start) for index in moving]
        if moving and variables(size) and not any(extent.mentions(variables(size)) for extent in extents):
            return False
    return True


def replacing(gradient: str, contributions: Sequence[Contribution], draft: Draft) -> list[Statement]:
    """All of `gradient` becomes the sum. The contributions may read what it was before."""
    tensor = draft.tensors[gradient]
    statements = [without_sure_guards(x, draft) for x in accumulate(contributions, tensor.shape, draft)]
    if not statements:
        return [draft.everywhere(gradient)]
    *others, last = statements
    if is_pointwise(last) and is_whole(last, tensor.shape) and draft.turns:
        statements[-1] = last = replace(last, guards=(), value=Guarded(last.guards, last.value).or_zero)
    first = statements[0]
    is_carried = draft.depth(gradient) < len(draft.turns)
    resets_all = (first.reset and not is_carried) or (is_whole(first, tensor.shape) and not assigned_part(first)[1])
    is_read = [gradient in statement.tensors_read for statement in statements]
    if resets_all and not any(is_read[1:]):
        return [replace(statement, target=gradient) for statement in statements]
    total = draft.declare(f"{gradient}_sum", tensor.type, tensor.shape)
    if others and is_pointwise(last) and is_whole(last, tensor.shape) and not last.guards:
        value = add(draft.read(total, last.subscripts), last.value)
        return [
            *(replace(x, target=total) for x in others),
            replace(last, target=gradient, reduction=None, value=value),
        ]
    whole = draft.everywhere(gradient, last.subscripts)
    return [*(replace(x, target=total) for x in statements), replace(whole, value=draft.read(total, whole.subscripts))]
