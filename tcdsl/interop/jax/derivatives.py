"""Forward and reverse mode. JAX gets the second by transposing the part of the first that is linear in the tangents.

y, t_y = jvp(f)(x, t_x)   is   y, saved = tcdsl[f_forward] x;   t_y = tcdsl_tangent[f] x saved t_x

The second equation runs `f_jvp(x, t_x)`, and its transpose is `f_backward(x, saved, d_y)`, so reverse mode reuses what
the forward pass saved. Both are ordinary calls, which gives every higher order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tcdsl.driver.derived import differentiable, tangent
from tcdsl.driver.routine import Routine
from tcdsl.driver.split import Split, dependent, split, split_at_outputs
from tcdsl.interop.jax import meshes
from tcdsl.interop.jax.batching import over_items
from tcdsl.interop.jax.calls import Array, Call, lost_types, plan
from tcdsl.interop.jax.primitive import apply, call_p, result_avals
from tcdsl.support.errors import ArgumentError

tangent_p = Primitive("tcdsl_tangent")
tangent_p.multiple_results = True


@dataclass(frozen=True, repr=False)
class Linearised:
    """The operands are those of `primal`, the results of `forward` at `parts.saved`, and the tangents at `wrt`."""

    primal: Call
    forward: Call
    parts: Split
    wrt: tuple[int, ...]  # positions among the parameters

    def __repr__(self) -> str:
        return repr(self.primal)

    def cut(self, operands: Sequence[Any]) -> tuple[list[Any], Sequence[Any], Sequence[Any]]:
        """An item for each of the primal's parameters, the saved values, and the tangents."""
        count, last = len(self.primal.passed), len(operands) - len(self.wrt)
        return self.primal.spread(operands[:count]), operands[count:last], operands[last:]

    def values(self, operands: Sequence[Any]) -> list[Any]:
        """An item for each parameter of `as_call`."""
        values, _, tangents = self.cut(operands)
        return [*values, *tangents]

    def as_call(self) -> Call:
        """That of the tangents' def, which reverse mode never needs."""
        primal = self.primal
        routine = tangent(primal.routine, primal.names(self.wrt), primal.output_names(self.parts.seeded))
        arguments = (*primal.arguments, *map(primal.slot, self.wrt))
        linear = frozenset(range(len(primal.arguments), len(arguments)))
        return plan(routine, primal.num, arguments, primal.is_narrow, linear=linear)


def _jvp(call: Call, values: Sequence[Array | None], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
    """Both sequences have an item for each parameter."""
    call = _through(differentiable(call.routine, call.num), call)
    wrt = tuple([n for n in call.passed if call.slot(n).type.is_float and type(tangents[n]) is not ad.Zero])
    of = [n for n in dependent(call.routine, call.names(wrt)) if call.results[n].type.is_float] if wrt else []
    found = {}
    if of:
        parts = _split(call, wrt, of)
        forward = _through(parts.forward, call)
        results = apply(forward, values)
        operands = [*[values[n] for n in call.passed], *[results[n] for n in parts.saved], *[tangents[n] for n in wrt]]
        linearised = Linearised(call, forward, parts, wrt)
        found = dict(zip(of, tangent_p.bind(*meshes.alike(operands), of=linearised), strict=True))
    else:
        results = apply(call, values)
    results = results[: len(call.results)]
    return results, [
        found[n] if n in found else ad.Zero(jax.typeof(y).to_tangent_aval()) for n, y in enumerate(results)
    ]


def _through(routine: Routine, call: Call) -> Call:
    """The call with another routine, which takes the same arguments."""
    return (
        call if routine is call.routine else plan(routine, call.num, call.arguments, call.is_narrow, call, call.linear)
    )


def _split(call: Call, wrt: Sequence[int], of: Sequence[int]) -> Split:
    shapes = [x if isinstance(x, int) else x.shape for x in call.arguments]
    return split(call.routine, shapes, call.names(wrt), call.output_names(of), lost_types(call.num, call.is_narrow))


def _gradients(
    forward: Call, parts: Split, values: Sequence[Array | None], saved: Mapping[int, Array], seeds: Mapping[int, Array]
) -> list[Array]:
    """A def's gradient is the adjoint of its derivative. For complex numbers, JAX's transpose is its conjugate."""
    slots = [forward.results[n] for n in (*parts.saved, *parts.seeded)]
    backward = plan(parts.backward, forward.num, (*forward.arguments, *slots), forward.is_narrow)
    given = [*values, *[saved[n] for n in parts.saved], *[_conjugate(seeds[n]) for n in parts.seeded]]
    return list(map(_conjugate, apply(backward, given)))


def _conjugate(x: Array) -> Array:
    return jnp.conj(x) if jnp.iscomplexobj(x) else x


def _transpose_tangent(cotangents: Sequence[Any], *operands: Any, of: Linearised) -> list[Array | None]:
    forward, parts = of.forward, of.parts
    values, saved, tangents = of.cut(operands)
    if any(map(ad.is_undefined_primal, values)):
        return _transpose_at_point(cotangents, operands, of)
    # Zeros for the absent seeds would cost time, and turn an infinite slope into NaN.
    seeds = {n: seed for n, seed in zip(parts.seeded, cotangents, strict=True) if type(seed) is not ad.Zero}
    wrt = tuple([n for n, t in zip(of.wrt, tangents, strict=True) if ad.is_undefined_primal(t)])
    found = {}
    if seeds and wrt:
        if (wrt, tuple(seeds)) != (of.wrt, parts.seeded):
            names = forward.names(wrt), forward.output_names(list(seeds)), forward.output_names(parts.saved)
            parts = split_at_outputs(forward.routine, *names)
        gradients = _gradients(forward, parts, values, dict(zip(of.parts.saved, saved, strict=True)), seeds)
        found = dict(zip(wrt, gradients, strict=True))
    return [None] * (len(operands) - len(tangents)) + _fitted([found.get(n) for n in of.wrt], tangents)


def _transpose_at_point(cotangents: Sequence[Any], operands: Sequence[Any], of: Linearised) -> list[Array | None]:
    """The derivative of a def that is linear in one argument, along another, is linear in the first too."""
    call, values = replace(of.as_call(), linear=of.primal.linear), of.values(operands)
    gradients = call.spread(_transpose_call(cotangents, *[values[n] for n in call.passed], call=call))
    saved = [None] * len(of.parts.saved)
    return [*[gradients[n] for n in of.primal.passed], *saved, *gradients[len(of.primal.arguments) :]]


def _transpose_call(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Array | None]:
    """For a def that is itself linear, as under `jax.linear_transpose`. Its gradient is the same at any point."""
    values, call = call.spread(operands), _through(differentiable(call.routine, call.num), call)
    wrt = [n for n in call.passed if ad.is_undefined_primal(values[n])]
    seeds = {
        n: seed for n, seed in enumerate(cotangents) if type(seed) is not ad.Zero and call.results[n].type.is_float
    }
    if not (wrt and seeds):
        return [None] * len(operands)
    parts = split_at_outputs(call.routine, call.names(wrt), call.output_names(list(seeds)), ())
    if not call.linear.issuperset(set(wrt) & set(parts.read)):
        raise _not_linear(call, wrt)
    for n in wrt:
        values[n] = jnp.zeros(values[n].aval.shape, values[n].aval.dtype) if n in parts.read else None
    found = dict(zip(wrt, _gradients(call, parts, values, {}, seeds), strict=True))
    return _fitted([found.get(n) for n in call.passed], operands)


def _fitted(gradients: Sequence[Array | None], operands: Sequence[Any]) -> list[Array | None]:
    return [
        None if gradient is None else meshes.varied(gradient.astype(x.aval.dtype), meshes.varying_axes(x.aval))
        for gradient, x in zip(gradients, operands, strict=True)
    ]


def _not_linear(call: Call, wrt: Sequence[int]) -> ArgumentError:
    message = f"{call} cannot be transposed, as it is not linear in {', '.join(call.names(wrt))}"
    return ArgumentError(message, hint="use jax.vjp, which transposes its derivative")


def _tangent_avals(*operands: Any, of: Linearised) -> list[Any]:
    avals = result_avals(*operands, call=of.primal)
    return [avals[n] for n in of.parts.seeded]


def _run_tangent(*operands: Array, of: Linearised) -> list[Array]:
    return apply(of.as_call(), of.values(operands))


def _jvp_of_call(operands: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    return _jvp(call, call.spread(operands), call.spread(tangents))


def _jvp_of_tangent(operands: Sequence[Array], tangents: Sequence[Any], *, of: Linearised) -> tuple[Any, Any]:
    return _jvp(of.as_call(), of.values(operands), of.values(tangents))


def _batch_tangent(axis: Any, operands: Sequence[Array], dims: Sequence[Any], *, of: Linearised) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return tangent_p.bind(*operands, of=of), [None] * len(of.parts.seeded)
    return over_items(of.as_call(), of.values(operands), of.values(dims), axis)


ad.primitive_jvps[call_p] = _jvp_of_call
ad.primitive_transposes[call_p] = _transpose_call
tangent_p.def_abstract_eval(_tangent_avals)
tangent_p.def_impl(_run_tangent)
mlir.register_lowering(tangent_p, mlir.lower_fun(_run_tangent, multiple_results=True))
ad.primitive_jvps[tangent_p] = _jvp_of_tangent
ad.primitive_transposes[tangent_p] = _transpose_tangent
batching.fancy_primitive_batchers[tangent_p] = _batch_tangent
