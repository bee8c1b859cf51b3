"""The .tc text of a def's derivatives.

def f(float(N) X) -> (Y) { Y(i) = sin(X(i)) }
->   def f_grad(float(N) X, float(N) d_Y) -> (float(N) d_X) { d_X(i) = d_Y(i) * cos(X(i)) }
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith.sizes import updated_outputs
from tcdsl.ir.tensor.nodes import Def, Parameter, Tensor
from tcdsl.support.errors import ArgumentError, SourceError
from tcdsl.support.spelling import did_you_mean
from tcdsl.transforms.autodiff.forward import forward
from tcdsl.transforms.autodiff.reverse import reverse
from tcdsl.transforms.autodiff.saving import Tape
from tcdsl.transforms.autodiff.source import derived_source
from tcdsl.transforms.halves import widen_half_temporaries
from tcdsl.transforms.running.separate import separate_running_reductions


def gradient_source(definition: Def, wrt: Sequence[str] | None = None, of: Sequence[str] | None = None) -> str:
    """`wrt` defaults to every floating input, and `of` to every floating output."""
    return derived_source(reverse(_prepared(definition), *_choices(definition, wrt, of)), definition)


def tangent_source(definition: Def, wrt: Sequence[str] | None = None, of: Sequence[str] | None = None) -> str:
    return derived_source(forward(_prepared(definition), *_choices(definition, wrt, of)), definition)


def former_source(definition: Def, is_forward: bool, wrt: Sequence[str] | None, of: Sequence[str] | None) -> str:
    """A derivative as the first release wrote it, with no rewriting before. It only serves to find tuning records."""
    return derived_source((forward if is_forward else reverse)(definition, *_choices(definition, wrt, of)), definition)


def record(definition: Def, wrt: Sequence[str] | None = None, of: Sequence[str] | None = None) -> Tape:
    """Both sweeps of the gradient, ready to be cut into a forward and a backward def."""
    return Tape(_prepared(definition), *_choices(definition, wrt, of))


def _prepared(definition: Def) -> Def:
    return separate_running_reductions(widen_half_temporaries(definition))


def _choices(definition: Def, wrt: Sequence[str] | None, of: Sequence[str] | None) -> tuple[list[str], list[str]]:
    _refuse_updates(definition)
    inputs = _chosen(definition, wrt, definition.parameters, "input")
    outputs = _chosen(definition, of, [definition.tensors[name] for name in definition.outputs], "output")
    return inputs, outputs


def _refuse_updates(definition: Def) -> None:
    for name in updated_outputs(definition):
        statement = next(statement for statement in definition.statements if statement.target == name)
        raise SourceError(
            f"{definition.name} accumulates onto the caller's {name} (out=), so it has no gradient",
            statement.span,
            hint="add `!` to the operator to start afresh, or pass the old values as an input",
        )


def _chosen(definition: Def, names: Sequence[str] | None, among: Sequence[Parameter | Tensor], role: str) -> list[str]:
    types = {tensor.name: tensor.type for tensor in among}
    floating = [name for name, type in types.items() if type.is_float]
    choices = f"the floating {role}s are {', '.join(floating)}"
    if not floating:
        message = f"{definition.name} has no floating {role}, so it has no gradient"
        raise SourceError(message, definition.span, hint="integer and bool values have no gradient")
    if names is None:
        return floating
    if not names:
        raise ArgumentError(f"a gradient needs at least one {role}", hint=choices)
    for position, name in enumerate(names):
        if name not in types:
            hint = did_you_mean(name, floating) or choices
            raise ArgumentError(f"{definition.name} has no {role} named {name!r}", hint=hint)
        if name not in floating:
            message = f"{name} is {types[name].value}, and integer and bool values have no gradient"
            raise ArgumentError(message, hint=choices)
        if name in names[:position]:
            raise ArgumentError(f"the {role} {name} is listed twice", hint="list each name once")
    return list(names)
