"""The backward pass over steps: each takes its tensor's gradient, and sends shares to the tensors that it read.

Y(i) +=! X(i + k) * W(k)   ->   to X:  d_X(i + k) += d_Y(i) * W(k)      to W:  d_W(k) += d_Y(i) * X(i + k)

Each read swaps roles with the write and keeps the domain, which gives a scatter; `accumulate` turns the scatters into
gathers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcdsl.ir.tensor.nodes import Expr, Read, Reduction, Statement, rewrite, variables
from tcdsl.transforms.autodiff.accumulate import Contribution, accumulate
from tcdsl.transforms.autodiff.adjoint import adjoints
from tcdsl.transforms.autodiff.arithmetic import conj, multiply
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.invariants import invariant_factors, invariant_terms
from tcdsl.transforms.autodiff.products import other_factors
from tcdsl.transforms.autodiff.reductions import count_ties, counts, exact_result, weighted
from tcdsl.transforms.autodiff.rules import Guarded
from tcdsl.transforms.autodiff.steps import Step, is_pointwise


def replaced(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return rewrite(root, lambda node: replacements.get(node, node)) if replacements else root


class Sweep:
    def __init__(self, draft: Draft, tensors: set[str]) -> None:
        self.draft = draft
        self.varying = tensors
        self.received: dict[str, list[Contribution]] = defaultdict(list)
        self.gradients: dict[str, str] = {}

    def send(self, tensor: str, domain: Statement, share: Guarded, at: Sequence[Expr] | None = None) -> None:
        """At each point of `domain`, add to `tensor`'s gradient, by default where `domain` writes."""
        if tensor in self.varying:
            subscripts = domain.subscripts if at is None else tuple(at)
            guards = domain.guards + share.guards
            scatter = Statement(tensor, subscripts, Reduction.SUM, False, domain.indices, guards, share.value)
            self.deliver(Contribution(scatter, variables(*domain.subscripts)))

    def deliver(self, contribution: Contribution) -> None:
        self.received[contribution.scatter.target].append(contribution)

    def send_seed(self, name: str, seed: str, like: Sequence[Expr]) -> None:
        whole = self.draft.everywhere(name, like)
        self.send(name, whole, Guarded((), self.draft.read(seed, whole.subscripts)))

    def total(self, tensor: str) -> list[Statement]:
        return accumulate(self.received.pop(tensor, ()), self.draft.lookup(tensor).shape, self.draft)

    def write(self, target: str, statements: Sequence[Statement]) -> None:
        self.draft.statements += [replace(statement, target=target) for statement in statements]

    def visit(self, step: Step) -> None:
        statement = step.statement
        if statement.target in self.received:
            self.gradients[statement.target] = self._gradient(statement.target)
        if statement.target not in self.gradients:
            return
        if statement.reduction is Reduction.LOGSUMEXP:
            self._visit_logsumexp(step, self.gradients[statement.target])
        else:
            self.pass_down(statement, self._seed_of_terms(step, self.gradients[statement.target]))

    def pass_down(self, statement: Statement, seed: Guarded) -> None:
        """Share out what the right side receives at each point."""
        draft = self.draft
        factors = invariant_factors(statement, self.varying, draft)
        self.varying.update(factor.target for factor in factors)
        standing: dict[Expr, Expr] = {factor.value: draft.read(factor.target, factor.subscripts) for factor in factors}
        restoring = {read: value for value, read in standing.items()}
        value = replaced(statement.value, standing)
        for read, share in adjoints(value, seed, self.varying, draft):
            *guards, term = (replaced(expr, restoring) for expr in (*share.guards, share.value))
            at = [replaced(subscript, restoring) for subscript in read.subscripts]
            self.send(read.tensor, statement, Guarded(tuple(guards), term), at)
        for factor in factors:
            self.visit(Step(factor))

    def _visit_logsumexp(self, step: Step, gradient: str) -> None:
        statement, draft = step.statement, self.draft
        result = exact_result(step, draft)
        if step.onto:
            whole = draft.everywhere(statement.target, statement.subscripts)
            at = (draft.read(name, whole.subscripts) for name in (gradient, step.onto, result))
            self.send(step.onto, whole, weighted(*at))
        self.pass_down_logsumexp(statement, *(draft.read(name, statement.subscripts) for name in (gradient, result)))

    def pass_down_logsumexp(self, statement: Statement, seed: Expr, total: Expr) -> None:
        shared, rest = invariant_terms(statement) if statement.reset else (None, statement.value)
        self._share_out(replace(statement, value=rest), weighted(seed, statement.value, total))
        if shared:
            self._share_out(shared, Guarded((counts(total),), seed))

    def _share_out(self, statement: Statement, seed: Guarded) -> None:
        for read, share in adjoints(statement.value, seed, self.varying, self.draft):
            self.send(read.tensor, statement, share, read.subscripts)

    def _gradient(self, name: str) -> str:
        """The tensor that holds a version's whole gradient. A mere copy of another is not made."""
        tensor, statements = self.draft.tensors[name], self.total(name)
        match statements:
            case [Statement(_, left, None, _, _, (), Read(source, right))] if (
                left == right and self.draft.lookup(source).shape == tensor.shape and self.is_final(source)
            ):
                return source
        gradient = self.declare_gradient(name)
        self.write(gradient, statements)
        return gradient

    def is_final(self, gradient: str) -> bool:
        """Whether it keeps the values that it has now."""
        return True

    def declare_gradient(self, name: str) -> str:
        draft, tensor = self.draft, self.draft.lookup(name)
        base = f"d_{name}_total" if f"d_{name}" in draft.parameters or name in draft.parameters else f"d_{name}"
        return draft.declare(base, tensor.type.arithmetic, tensor.shape, draft.depth(name))

    def _seed_of_terms(self, step: Step, gradient: str) -> Guarded:
        """What the right side receives at each point. The version that a step starts from gets its part."""
        statement, draft = step.statement, self.draft
        whole = draft.everywhere(statement.target, statement.subscripts)
        seed = draft.read(gradient, statement.subscripts)
        if statement.reduction in (None, Reduction.SUM) or is_pointwise(statement):
            if step.onto:
                self.send(step.onto, whole, Guarded((), draft.read(gradient, whole.subscripts)))
            return Guarded((), seed)
        if statement.reduction is Reduction.PRODUCT:
            return Guarded((), multiply(seed, conj(other_factors(statement, draft))))

        ties = count_ties(step, draft)
        tensor = draft.tensors[statement.target]
        share = draft.declare(f"d_{tensor.name}_share", tensor.type.arithmetic, tensor.shape)
        self.write(share, [replace(whole, value=ties.share_of(gradient, whole.subscripts))])
        if step.onto:
            kept = ties.is_kept(step.onto, whole.subscripts)
            self.send(step.onto, whole, Guarded((kept,), draft.read(share, whole.subscripts)))
        tied = ties.is_tied(statement.value, statement.subscripts)
        return Guarded((tied,), draft.read(share, statement.subscripts))
