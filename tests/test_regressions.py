"""Faults that random programs found, each with its right value."""

import numpy as np
import pytest

import tcdsl
from tcdsl.schedule.cpu import kernel as cpu_kernel
from tcdsl.schedule.cpu.blocking import whole_plan
from tcdsl.schedule.cpu.plan import Tile
from tests.guard_pages import Placed


@pytest.mark.parametrize("size", [9, 17, 33])
@pytest.mark.parametrize(
    "wide, narrow", [("float32", "bfloat16"), ("int32", "int16"), ("int32", "int8"), ("int64", "int32")]
)
def test_a_last_lane_that_is_narrowed_is_stored_narrow(wide, narrow, size, target):
    function = tcdsl.define(f"def f({wide}(N) X) -> ({narrow}(N) Y) {{ Y(i) = X(i) * X(i) }}").f
    values = (np.arange(size) % 11).astype(wide)
    kernel = tcdsl.compile(function, values, target=target)
    out = Placed(np.zeros_like(kernel(values)), [1], at_end=False)
    kernel(values, out=out.array)
    assert out.array.tolist() == (values * values).tolist()
    assert out.surroundings_intact()


def test_lanes_of_a_run_time_mask_that_are_always_false_read_nothing(target, monkeypatch):
    def plan(nest, _):
        lane = min(nest.extents, key=lambda index: nest.extents[index] != 3)
        return whole_plan(nest, Tile(lane, 16, {lane: 16}, ()))

    monkeypatch.setattr(cpu_kernel, "best_plan", plan)
    source = """def f(float(5, 5) X) -> (float(31) Y) {
      Y(3*i) += X(-i / 3 + 4, -i / 3 + 4) where i in 0:4, if i != 0
    }"""
    values = np.arange(25, dtype=np.float32).reshape(5, 5)
    out = Placed(np.ones(31, np.float32), [1], at_end=False)
    tcdsl.compile(tcdsl.define(source).f, values, target=target)(values, out=out.array)
    assert out.array.tolist() == [19 if n in (3, 6, 9) else 1 for n in range(31)]


def test_a_product_over_a_range_whose_divisor_has_no_known_sign_has_a_gradient(target):
    source = "def f(double(N) X, int M) -> (double(M) Y) { Y(o) *=! X(k) where k in o*N / (M + 1):(o + 1)*N / (M + 1) }"
    values, seed = np.arange(2.0, 9.0), np.array([0.5, -3.0])
    kernel = tcdsl.compile(tcdsl.grad(tcdsl.define(source).f), values, 2, seed, target=target)
    assert kernel(values, seed).tolist() == [1.5, 1, -15, -12, 0, 0, 0]
