"""A call as one equation of a jaxpr.

apply(call, [x, w, None])   ->  [y], and the equation   y = tcdsl[call=conv] x w
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tcdsl.interop.jax import eager, lowering, meshes
from tcdsl.interop.jax.calls import Array, Call, shown

call_p = Primitive("tcdsl")
call_p.multiple_results = True


def apply(call: Call, values: Sequence[Array | None]) -> list[Array]:
    """`values` has an item for each parameter. Those that are not operands may be None."""
    results = call_p.bind(*meshes.alike([values[n] for n in call.passed]), call=call)
    axes = meshes.varying_axes(*[jax.typeof(x) for x in values if x is not None])
    return [meshes.varied(y, axes) for y in results]


def result_avals(*operands: Any, call: Call) -> list[Any]:
    return [meshes.aval_beside(operands, slot.shape, shown(slot.type, call.is_narrow)) for slot in call.results]


call_p.def_abstract_eval(result_avals)
call_p.def_impl(functools.partial(eager.run, call_p.bind))
mlir.register_lowering(call_p, lowering.on_cpu, platform="cpu")
mlir.register_lowering(call_p, lowering.on_cuda, platform="cuda")
mlir.register_lowering(call_p, lowering.elsewhere)
