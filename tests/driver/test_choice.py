"""Which kernel a call gets without being asked. Most calls here are only bound: nothing is compiled or run."""

import random
import tracemalloc

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.driver.arguments import layouts_of
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.routine import Routine
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import dense_strides
from tests.support.recipes import following
from tests.support.sweeps import sweep

SCORES = "def f(float(H, S, E) K, float(H, E) Q) -> (Y) { Y(h, s) +=! K(h, s, e) * Q(h, e) }"
DOUBLE = "def f(float(N) X) -> (Y) { Y(i) = 2 * X(i) }"


class Calls:
    """Binds the calls of a fresh copy of a Function. A tuple is a dense array's shape, and a list is a layout."""

    def __init__(self, function):
        function = tcdsl.define(function).f if isinstance(function, str) else function
        self.routine = Routine(routine_of(following(function, None)).origin, "reference")
        self.kernels = []

    def __call__(self, *values):
        layouts = [(x, dense_strides(x)) if type(x) is tuple else tuple(x) if type(x) is list else x for x in values]
        call = self.routine.bind(tuple(layouts), Type.FLOAT32)
        if call.prepared.signature not in self.kernels:
            self.kernels.append(call.prepared.signature)
        return call


def sizes_of(call):
    return {name: size if isinstance(size, int) else str(size) for name, size in call.prepared.signature.sizes}


def strides_of(call, name):
    return tuple(str(stride).replace(" ", "") for stride in dict(call.prepared.signature.strides)[name])


def is_exact(call):
    return not isinstance(call, BoundCall)


def conv():
    return Calls(tcdsl.library("conv").conv2d)


def test_the_first_call_is_exact_and_only_what_changes_becomes_a_symbol():
    calls = Calls(SCORES)
    assert is_exact(calls((4, 100, 8), (4, 8)))
    second = calls((4, 120, 8), (4, 8))
    assert (sizes_of(second), strides_of(second, "K")) == ({"H": 4, "S": "S", "E": 8}, ("8*S", "8", "1"))
    assert calls((4, 0, 8), (4, 8)).prepared is second.prepared
    assert is_exact(calls((4, 100, 8), (4, 8)))
    assert sizes_of(calls((6, 120, 8), (6, 8))) == {"H": "H", "S": "S", "E": 8}


def test_a_stride_is_a_number_until_it_changes():
    calls = Calls(SCORES)
    for length in 1, 2:
        call = calls([(4, length, 8), (8000, 8, 1)], (4, 8))
    assert strides_of(call, "K") == ("8000", "8", "1")
    call = calls([(4, 3, 8), (16000, 8, 1)], (4, 8))
    assert strides_of(call, "K") == ("K_stride0", "8", "1")
    assert calls((4, 77, 8), (4, 8)).prepared is call.prepared


@pytest.mark.parametrize("strides", [(8, 32, 1), (1600, 16, 2), (0, 8, 1), (800, -8, 1)])
def test_another_layout_is_another_family(strides):
    calls = Calls(SCORES)
    dense = [calls((4, length, 8), (4, 8)) for length in (50, 60)][-1]
    assert is_exact(calls([(4, 70, 8), strides], (4, 8)))
    assert strides_of(calls([(4, 80, 8), strides], (4, 8)), "K") == tuple(map(str, strides))
    assert calls((4, 90, 8), (4, 8)).prepared is dense.prepared


def test_sizes_that_change_together_share_a_symbol_and_a_broadcast_stays_apart():
    calls = Calls(tcdsl.library("linear").linear_bias)
    for rows in 10, 20:
        tied = calls((rows, 3), (5, 3), (rows, 5))
    assert sizes_of(tied) == {"N": "N", "C": 3, "M": 5, "R": "N"}
    for rows in 30, 40:
        broadcast = calls((rows, 3), (5, 3), (1, 5))
    assert sizes_of(broadcast) == {"N": "N", "C": 3, "M": 5, "R": 1}


def test_a_modulus_that_keeps_changing_becomes_a_symbol():
    calls = Calls("def f(float(M) X) -> (float(50) Y) { Y(i) = X(i % M) }")
    for size in [*range(1, 30), 1]:
        calls((size,))
    assert len(calls.kernels) == 3


def test_strides_and_divisors_stay_constants_and_offsets_do_not():
    calls = Calls("def f(float(N) X, int s, int p, int d) -> (float(4) Y) { Y(i) = X((s*i + p) / d) ?? 0 }")
    assert all(is_exact(calls((20 + s + d,), s, 0, d)) for s in (1, 2) for d in (1, 3))
    assert sizes_of(calls((25,), 2, -3, 3)) == {"s": 2, "p": "p", "d": 3, "N": 25}


def test_lengths_are_planned_long_but_filters_and_padding_are_not():
    calls = conv()
    calls((2, 3, 20, 20), (4, 3, 3, 3), 1, 1, 1)
    planned = calls((3, 3, 20, 200), (4, 3, 5, 5), 1, 2, 1).prepared.sizes
    assert [planned[name] for name in ("N", "IY", "IX", "KX", "pad")] == [64, 20, 200, 5, 2]


STREAMS = {
    "growing from 1": lambda draw: range(1, 101),
    "growing from 100": lambda draw: range(100, 200),
    "growing fast": lambda draw: range(1, 10_000, 100),
    "random": lambda draw: draw.sample(range(1, 513), 100),
    "random and short": lambda draw: draw.choices(range(1, 20), k=100),
}


@pytest.mark.parametrize("seed", sweep(range(10), [0]))
@pytest.mark.parametrize("stream", STREAMS)
def test_a_hundred_sizes_take_four_kernels_at_most(stream, seed):
    draw = random.Random(seed)
    linear, images = Calls(tcdsl.library("linear").linear), conv()
    for first, second in zip(STREAMS[stream](draw), STREAMS[stream](draw), strict=True):
        linear((first, 768), (3072, 768))
        images((8, 64, first, second), (64, 64, 3, 3), 1, 1, 1)
    assert max(len(linear.kernels), len(images.kernels)) <= 4


def test_the_layers_of_a_network_settle_on_exact_kernels():
    calls, layers = conv(), [(64, 56)] * 4 + [(128, 28)] * 3 + [(256, 14)] * 3 + [(512, 7)] * 3
    steps = [[is_exact(calls((8, c, n, n), (c, c, 3, 3), 1, 1, 1)) for c, n in layers] for _ in range(12)]
    assert not all(steps[0]) and all(steps[-1])
    assert len(calls.kernels) <= 6


def test_single_rows_soon_get_a_kernel_for_every_layer():
    calls, weights = Calls(tcdsl.library("linear").linear), [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 6
    for rows in 12, 1, 1, 1, 1, 1, 1:
        step = [calls((rows, weight[1]), weight) for weight in weights]
    assert all(sizes_of(call) == {"N": 1, "C": "C", "M": "M"} for call in step)


def test_far_larger_sizes_earn_a_plan_of_their_own():
    calls = Calls(tcdsl.library("linear").linear)
    planned = [calls((rows, 768), (768, 768)).prepared.sizes["N"] for rows in (10, 11, *range(5000, 5010), 12)]
    assert planned[:3] == [10, 64, 64] and planned[-2] >= 5000 and planned[-1] == 64


def test_a_shape_that_keeps_coming_back_is_not_lost_among_others():
    calls = Calls(DOUBLE)
    for size in range(2, 3000):
        calls((size,))
        regular = calls((300_000,))
    assert is_exact(regular)


def test_a_kept_call_is_counted_as_one_that_is_bound_each_time():
    def calls_until_exact(keeps):
        calls = Calls(DOUBLE)
        count, call = 0, calls((2**20 + 1,)) and calls((2**20,))
        while not is_exact(call):
            count, call = count + 1, call if keeps and call.again() else calls((2**20,))
        return count

    assert 100 < calls_until_exact(keeps=True) == calls_until_exact(keeps=False)


def test_memory_stays_flat():
    routine = Calls(DOUBLE).routine
    used = []
    for start in 2, 3000:
        tracemalloc.start()
        for size in range(start, start + 1000 * (1 + 3 * len(used))):
            routine.bind((((size,), (1,)),), Type.FLOAT32)
        used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert used[1] < 1.2 * used[0]


def test_a_scalar_beyond_the_limits_gets_an_exact_kernel_and_spoils_nothing():
    calls = Calls("def f(float(N) X, int64 at) -> (float(N) Y) { Y(i) = X(i + at) ?? 0 }")
    assert [is_exact(calls((5,), at)) for at in (0, 1, 2**50, 2)] == [True, False, True, False]
    assert len(calls.kernels) == 3


def random_view(draw, rank):
    shape = [draw.choice([0, 1, 1, 2, 3, 3, 4, 5]) for _ in range(rank)]
    memory = np.empty([2 * size + draw.choice([0, 3]) if draw.random() < 0.2 else size for size in shape], "f")
    x = memory[tuple(slice(size) for size in shape)]
    x = x[..., :: draw.choice([1, 1, 1, -1, 2])][:: draw.choice([1, 1, 1, -1])]
    x = np.broadcast_to(x[:, :1], x.shape) if draw.random() < 0.15 else x
    return x.transpose(draw.choice([range(rank), draw.sample(range(rank), rank)]))


@pytest.mark.parametrize("seed", sweep(range(40), range(3)))
def test_a_bound_call_has_the_exact_signature_in_any_stream_of_views(seed):
    draw = random.Random(seed)
    function = tcdsl.define("def f(float(A, B, C) X) -> (S) { S +=! X(a, b, c) * X(a, b, c) }").f
    routine = Calls(tcdsl.grad(function)).routine
    for _ in range(60):
        x = random_view(draw, 3)
        layouts = layouts_of([x, np.zeros((), "f")])
        call = routine.bind(layouts, Type.FLOAT32)
        exact = routine.signature_of(layouts, Type.FLOAT32)
        assert call.layouts[0][:2] == (x.shape, dict(exact.strides)["d_X"])
        bound = call.prepared.signature.at(getattr(call, "symbols", ()))
        assert bound.sizes == exact.sizes
        for (_, ours), (_, theirs) in zip(bound.strides, exact.strides, strict=True):
            assert all(a == b for a, b, size in zip(ours, theirs, x.shape, strict=False) if size > 1 and x.size)
