"""Options: where they come from, whom they reach, and what is refused."""

import asyncio
import threading

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.driver.split import split
from tcdsl.ir.types import Type
from tests.support.recipes import following

EXACT = {"dynamic": False}


@pytest.fixture
def f():
    return following(tcdsl.define("def f(num(N) X) -> (Y) { Y(i) = X(i) * X(i) }").f, None, "reference")


def kernels_for(f, sizes, **kwargs):
    before = f.kernel_count
    for n in sizes:
        assert f(np.full(n, 3.0), **kwargs).tolist() == [9] * n
    return f.kernel_count - before


def test_a_call_overrides_a_block_and_a_block_the_environment(f, monkeypatch):
    monkeypatch.setenv("TCDSL_DYNAMIC", "0")
    assert kernels_for(f, range(10, 14)) == 4
    with tcdsl.options(dynamic="auto"):
        assert kernels_for(f, range(20, 24)) == 2
        assert kernels_for(f, range(30, 34), options=EXACT) == 4
        with tcdsl.options():
            assert kernels_for(f, [40] * 9) == 0
    assert kernels_for(f, [40]) == 1


def test_a_shape_that_has_had_an_exact_kernel_keeps_it(f):
    assert kernels_for(f, [10] + [11] * 9) == 2
    assert kernels_for(f, [11], options=EXACT) == 1
    layouts = (((11,), (1,)),)
    assert not routine_of(f).bind(layouts, Type.FLOAT64).prepared.signature.symbols


def test_a_block_ends_with_an_error_too(f):
    with pytest.raises(tcdsl.ShapeError), tcdsl.options(dynamic=False):
        f(np.ones((2, 2)))
    assert kernels_for(f, range(10, 14)) == 2


def test_a_block_holds_for_its_own_thread(f):
    counts = []
    with tcdsl.options(dynamic=False):
        thread = threading.Thread(target=lambda: counts.append(kernels_for(f, range(10, 14))))
        thread.start()
        thread.join()
    assert counts == [2]


def test_a_block_holds_for_its_own_task(f):
    async def exact(is_inside, is_done):
        with tcdsl.options(dynamic=False):
            is_inside.set()
            await is_done.wait()
            return kernels_for(f, range(20, 24))

    async def automatic(is_inside, is_done):
        await is_inside.wait()
        is_done.set()
        return kernels_for(f, range(10, 14))

    async def both():
        events = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(exact(*events), automatic(*events))

    assert asyncio.run(both()) == [4, 2]


@pytest.mark.parametrize(("forward", "backward", "count"), [(False, "auto", 4), ("auto", False, 2)])
def test_a_pullback_has_the_options_of_its_call(f, forward, backward, count):
    for n in range(10, 14):
        pullback = tcdsl.vjp(f, np.full(n, 3.0), options={"dynamic": forward})[1]
        with tcdsl.options(dynamic=backward):
            assert pullback(np.ones(n)).tolist() == [6] * n
    assert split(routine_of(f), [(3,)]).backward.origin.kernel_count == count


def test_einsum_takes_options():
    f = tcdsl.einsum_function("q->", np.ones(2, "int16"))
    before = f.kernel_count
    assert [tcdsl.einsum("q->", np.ones(n, "int16"), options=EXACT) for n in (2, 3, 4)] == [2, 3, 4]
    assert f.kernel_count - before == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamik": False}, "there is no option dynamik(.|\n)*dynamic"),
        ({"dynamic": True}, "the option dynamic cannot be True(.|\n)*pass 'auto' or False"),
        ({"dynamic": 0}, "cannot be 0"),
        ({"precision": "tf32"}, "the option precision cannot be 'tf32'(.|\n)*pass 'strict' or 'fast'"),
        ({"precision": None}, "the option precision cannot be None"),
        ({"dynamic": np.ones(2)}, "cannot be array"),
        ({1: 2}, "there is no option 1"),
        ("dynamic", "options must be a dict, but is a str"),
    ],
)
def test_an_unknown_option_or_value_is_refused_everywhere(f, options, message):
    x = np.ones(2)
    kernel = tcdsl.compile(f, x, target="reference")
    for call in (
        lambda: f(x, options=options),
        lambda: kernel(x, options=options),
        lambda: tcdsl.compile(f, x, options=options),
        lambda: tcdsl.autotune(f, x, options=options),
        lambda: tcdsl.vjp(f, x, options=options),
        lambda: tcdsl.einsum("i", x, options=options),
    ):
        with pytest.raises(tcdsl.ArgumentError, match=message):
            call()


def test_a_block_is_checked_when_it_is_made_and_the_variable_when_it_is_needed(f, monkeypatch):
    with pytest.raises(tcdsl.ArgumentError, match="there is no option fast"):
        tcdsl.options(fast=True)
    monkeypatch.setenv("TCDSL_DYNAMIC", "never")
    with pytest.raises(tcdsl.ArgumentError, match="TCDSL_DYNAMIC is 'never', but must be 0, 1 or auto"):
        f(np.ones(2))


def test_a_parameter_named_options_goes_by_position():
    f = tcdsl.define("def f(float(N) X, float options = 1) -> (Y) { Y(i) = options * X(i) }").f
    kernel = tcdsl.compile(f, [1, 2], 3, target="reference", options=EXACT)
    assert kernel([1, 2], 3, options=EXACT).tolist() == [3, 6]
    for call in f, kernel, lambda *args, **kwargs: tcdsl.compile(f, *args, **kwargs):
        with pytest.raises(tcdsl.ArgumentError, match="the keyword options is tcdsl's own"):
            call([1, 2], options=3)
