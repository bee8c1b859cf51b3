"""A call outside `jit`, as under a bare `jax.grad`. On a GPU it becomes an executable, as only those get XLA's stream.

run(call_p.bind, x, w, call=call)   ->  [y], on the device of x and w
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np

from tcdsl.api import kinds
from tcdsl.driver import dispatch
from tcdsl.driver.live import enrol
from tcdsl.interop.jax import handler, host
from tcdsl.interop.jax.calls import Array, Call, Code, Slot, code_of, layouts_of

Bind = Callable[..., list[Array]]


def run(bind: Bind, *operands: Array, call: Call) -> list[Array]:
    """`bind` is that of the primitive."""
    example = next(filter(kinds.is_on_jax_accelerator, operands), None)
    if example is None:
        return host.run_eagerly(call, operands)
    from tcdsl.driver.cuda import is_watched  # a slow import, which the CPU does without

    results = _compiled(bind, call, operands)
    if is_watched():  # by the tuner, which cannot see what XLA launches
        host.repeat_on_gpu(call, operands, next(iter(example.sharding.addressable_devices)).local_hardware_id)
    return results


def _compiled(bind: Bind, call: Call, operands: Sequence[Array]) -> list[Array]:
    if constants := {n: x.data for n, x in enumerate(call.arguments) if isinstance(x, Slot) and x.data is not None}:
        # They become operands, or else each new seed or list of indices would have XLA compile again.
        values, call = call.spread(operands), call.without_constants()
        operands = [np.frombuffer(constants[n], np.uint8) if n in constants else values[n] for n in call.passed]
    prepared, _ = code = _chosen(call)
    function = _jitted(bind, call, code)
    with jax.disable_jit(False):
        if not prepared.may_stop_midway:
            return function(*operands)
        with handler.own_errors():
            results: list[Array] = jax.block_until_ready(function(*operands))
            return results


def _chosen(call: Call) -> Code:
    """As for any other array, sizes that change become run-time ones. XLA compiles far sooner than NVRTC."""
    layouts = layouts_of(call.arguments)
    key = call.routine.handle, "xla", call.num, layouts
    if (found := dispatch.recall(key)) is None:
        found = call.routine.bind(layouts, call.num, on_gpu=True)
        assert found is not None  # the arrays are dense
        dispatch.remember(key, found)
    return code_of(found)


@functools.lru_cache(maxsize=1024)
def _jitted(bind: Bind, call: Call, code: Code) -> Bind:
    function: Bind = jax.jit(functools.partial(bind, call=replace(call, code=code)))
    return function


class _Retuning:
    """An executable keeps the code that it was compiled with, but an eager call is to follow the tuner."""

    def follow(self, key: str, record: bytes | None) -> None:
        _jitted.cache_clear()


enrol(_RETUNING := _Retuning())
