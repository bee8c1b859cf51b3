"""Operation counts against counts made by hand, and the measuring kernels run."""

import math

import pytest

from tcdsl.check import check
from tcdsl.parser import parse
from tcdsl.support.errors import Source
from tcdsl.tuning.flops import count_flops
from tcdsl.tuning.measure import best_time, peak_bandwidth, peak_flops


def flops(body, **sizes):
    source = f"def f(float(N) X, float(K) W) -> (Y) {{ {body} }}"
    return count_flops(check(parse(Source("f.tc", source)), "f"), sizes)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("Y(i) = X(i)", 0),
        ("Y(i) = exp(X(i)) + 1", 2 * 100),
        ("Y(i) +=! X(i + k) * W(k)", 2 * 96 * 5),
        ("Y(i) +=! (X(i + k - 2) ?? 0) * W(k) where i in 0:N", 2 * 100 * 5),
        ("Y(i) = v * v where v = X(i) + 1", 2 * 100),
        ("T(i) = 2 * X(i)  Y() +=! T(i)", 2 * 100),
        ("Y(i) = X(i) > 0 ? 2 * X(i) : 0", 100),
        ("Y(i) +=! X(i) * W(k) where k in 3:1", 0),
    ],
)
def test_exact_counts(body, count):
    assert flops(body, N=100, K=5) == count


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("Y(i) +=! X(j) where i in 0:N, j in 0:i + 1", 100 * 101 // 2),
        ("Y(i) +=! X(j) where i in 0:N, j in 0:N, if j < 0.5*i", 50 * 50),
        ("Y(i) +=! j <= i ? X(i) * X(j) : 0 where i in 0:N, j in 0:N", 100 * 101),
        ("Y(i) = i < 50 ? X(i) : X(i) * X(i) + 1 where i in 0:N", 2 * 50),
        (
            "Y(j) +=! X(d / 3) * W(k) where j in 0:3*N + K, d = j - k, if d % 3 == 0 && 0 <= d / 3 < N",
            2 * 100 * 5,
        ),
    ],
)
def test_guarded_points_do_not_count(body, count):
    assert flops(body, N=100, K=5) == pytest.approx(count, rel=0.02)


def test_best_time_makes_the_calls_asked_for():
    calls = []
    assert math.isfinite(best_time(lambda: calls.append(1), seconds=0, calls=5))
    assert len(calls) == 5


def test_peaks_can_be_measured():
    for peak in [peak_flops("float32"), peak_flops("float64"), peak_bandwidth()]:
        assert 0 < peak < math.inf
