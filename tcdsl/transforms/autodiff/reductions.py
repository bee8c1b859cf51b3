"""The slope of a minimum, maximum or logsumexp along each of its terms, with the helper tensors that it takes.

Y(i) max=! X(i + k)         ->   1 / Y_ties(i) where X(i + k) == Y(i)
Y(i) logsumexp=! X(i + k)   ->   exp(X(i + k) - Y(i)) where X(i + k) != -inf
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tcdsl.arith.logic import any_of
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ONE, ZERO
from tcdsl.ir.tensor.nodes import Const, Expr, Padded, Read, Reduction, Select, Statement, Unary
from tcdsl.ir.types import Type, promote
from tcdsl.transforms.autodiff.arithmetic import multiply
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.rules import Guarded
from tcdsl.transforms.autodiff.steps import Step, write_step


@dataclass(frozen=True)
class Ties:
    """The tensors of `draft` that hold a minimum or maximum before rounding, and how many terms equal it."""

    draft: Draft
    best: str
    count: str

    def is_tied(self, value: Expr, at: tuple[Expr, ...]) -> Expr:
        """A NaN term is what makes the result NaN, so it counts as tied."""
        return any_of([build.binary("==", value, self.draft.read(self.best, at)), build.call("isnan", value)])

    def is_kept(self, start: str, at: tuple[Expr, ...]) -> Expr:
        """Whether the tensor that the reduction started from is among the ties."""
        return self.is_tied(self.draft.read(start, at), at)

    def share_of(self, total: str, at: tuple[Expr, ...]) -> Expr:
        return build.binary("/", self.draft.read(total, at), build.call("max", self.draft.read(self.count, at), ONE))


def count_ties(step: Step, draft: Draft) -> Ties:
    statement = step.statement
    tensor = draft.tensors[statement.target]
    best = exact_result(step, draft)
    ties = Ties(draft, best, draft.declare(f"{tensor.name}_ties", Type.INT32, tensor.shape))
    if step.onto:
        whole = draft.everywhere(ties.count, statement.subscripts)
        kept = ties.is_kept(step.onto, whole.subscripts)
        draft.statements.append(replace(whole, value=build.select(kept, ONE, ZERO)))
    tied = build.select(ties.is_tied(statement.value, statement.subscripts), ONE, ZERO)
    draft.statements.append(replace(statement, target=ties.count, reduction=Reduction.SUM, value=tied))
    return ties


def weighted(seed: Expr, term: Expr, total: Expr) -> Guarded:
    """`seed` times the share that `term` has in the logsumexp `total`."""
    return Guarded((counts(term),), multiply(seed, build.call("exp", build.binary("-", term, total))))


def counts(term: Expr) -> Expr:
    """Whether it adds something to a logsumexp."""
    return build.binary("!=", term, build.unary("-", build.const(math.inf)))


def exact_type(statement: Statement, stored_as: Type) -> Type:
    """The type that holds the result of a minimum, maximum or logsumexp without rounding it again."""
    value = statement.value
    is_picked = statement.reduction is not Reduction.LOGSUMEXP and _is_stored(value)
    return promote(value.type if is_picked else value.type.arithmetic, stored_as)


def _is_stored(value: Expr) -> bool:
    """Whether `value` is picked from tensors, with no arithmetic whose result its type would round."""
    match value:
        case Read():
            return True
        case Const(number, type):
            return type.is_weak and (number == 0 or not math.isfinite(number))
        case Unary("-", operand):
            return _is_stored(operand)
        case Padded(element=element, default=default):
            return element is value.type and _is_stored(default) and _fits(default, value)
        case Select(_, then, otherwise) if not isinstance(then, Select) and not isinstance(otherwise, Select):
            return all(_is_stored(arm) and _fits(arm, value) for arm in (then, otherwise))
    return False


def _fits(part: Expr, whole: Expr) -> bool:
    return part.type.is_weak or part.type is whole.type


def exact_result(step: Step, draft: Draft) -> str:
    """A tensor of the `exact_type` with the step's result."""
    tensor = draft.tensors[step.statement.target]
    type = exact_type(step.statement, tensor.type)
    if type is tensor.type:
        return tensor.name
    exact = draft.declare(f"{tensor.name}_exact", type, tensor.shape)
    unrounded_step = replace(step, statement=replace(step.statement, target=exact))
    # The rounded result then needs no reduction of its own.
    own = [at for at, statement in enumerate(draft.statements) if statement.target == tensor.name]
    draft.statements, later = draft.statements[: own[0]], draft.statements[own[-1] + 1 :]
    write_step(unrounded_step, draft)
    whole = draft.everywhere(tensor.name, step.statement.subscripts)
    draft.statements += [replace(whole, value=draft.read(exact, whole.subscripts)), *later]
    return exact
