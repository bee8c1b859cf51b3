"""Bugs planted in the compiler's own output are found: the checker sees the constructs that are really emitted."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tests.support.cuda.machine import Finding
from tests.support.cuda.simulator import simulate

PROGRAM = tcdsl.define("""
def product(num(M, K) A, num(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }
def total(num(N) X) -> (S) { S +=! X(i) }
def twice(num(N) X) -> (Y) { Y(i) = 2 * X(i) }
def bins(num(N) X, int32(N) I) -> (num(4) Y) { Y(I(i)) +=! X(i) }
""")


def emitted(function, *inputs):
    """The module, which works, and its arrays."""
    module = tcdsl.compile(function, *inputs, target="cuda:sm_80")._prepared.module()
    expected = function(*inputs)
    arrays = [*inputs, np.zeros_like(expected)]
    assert simulate(module, arrays) is None
    np.testing.assert_array_equal(arrays[-1], expected)
    return module, arrays


def planted(module, pattern, replacement):
    source, count = re.subn(pattern, replacement, module.source)
    assert count, f"the text has no {pattern}"
    return replace(module, source=source)


def product(dtype):
    return PROGRAM.product, np.ones((70, 96), dtype), np.ones((96, 72), dtype)


@pytest.mark.parametrize(
    "call",
    [product("float32"), product("float16"), (PROGRAM.total, np.ones(5000))],
    ids=["tiles", "tensor cores", "reduction"],
)
def test_without_barriers(call):
    module, arrays = emitted(*call)
    with pytest.raises(Finding, match=r"race|uninitialised|in flight"):
        simulate(planted(module, r"__syncthreads\(\)", ""), arrays)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_with_a_wait_for_too_few_copies(dtype):
    module, arrays = emitted(*product(dtype))
    with pytest.raises(Finding, match="in flight"):
        simulate(planted(module, r"await_copies<(\d)>", r"await_copies<\1 + 1>"), arrays)


def test_without_atomics():
    module, arrays = emitted(PROGRAM.bins, np.ones(500, np.float32), np.arange(500, dtype=np.int32) % 4)
    with pytest.raises(Finding, match="race"):
        simulate(planted(module, r"\batomicAdd\(", "[](auto* to, auto value) { return *to += value; }("), arrays)


@pytest.mark.parametrize("call", [product("float32"), product("float16"), (PROGRAM.twice, np.ones(999))], ids=range(3))
def test_with_short_arrays(call):
    module, arrays = emitted(*call)
    for k, array in enumerate(arrays):
        verb = "write" if array is arrays[-1] else "read"
        with pytest.raises(Finding, match=f"out of bounds: {verb} .* argument {k}"):
            simulate(module, [*arrays[:k], array.ravel()[:-1], *arrays[k + 1 :]])


def test_with_an_array_less_aligned_than_promised():
    module, (a, b, c) = emitted(*product("float32"))
    with pytest.raises(Finding, match="misaligned"):
        simulate(module, [a, np.ones(b.size + 1, b.dtype)[1:], c])
