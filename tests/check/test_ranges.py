"""Range inference, rule by rule, and the proof that `=` has one writer for each element."""

import itertools
import random
import re

import numpy as np
import pytest
import scipy.signal

import tcdsl
from tcdsl.arith.sizes import evaluate
from tcdsl.check import ExtentWarning
from tcdsl.support.errors import SourceError
from tests.support.checking import checked, ranges, requirements
from tests.support.sweeps import long

INPUTS = "float(N) X, float(K) W, int(M) P, float(N, N) L, int s, int d, int p"


def definition_of(body, outputs="Y"):
    return checked(f"def f({INPUTS}) -> ({outputs}) {{ {body} }}")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        # 1: given ranges, and the left side of a tensor that is declared or written
        ("Y(i) +=! X(k) * W(i) where k in i:N", "i in 0:K, k in i:N"),
        ("Y +=! X(k) * W(i) where k in i:N", "i in 0:K, k in i:N"),
        ("float(M) T  T(i) = X(i)  Y(i) = T(i)", "i in 0:M"),
        ("Y(i) = X(i)  Y(i + 2) = 0", "i in 0:N - 2"),
        ("Y(i) = 1 where exists X(2*i + 1)", "i in 0:N / 2"),
        # 2: rounds
        ("Y(i) +=! X(s*i + k) * W(k)", "i in 0:(N - K) / s + 1, k in 0:K"),
        ("Y(i) +=! X(i + d*k) * W(k)", "i in 0:N + d - K*d, k in 0:K"),
        ("Y(i) = X(i / s)", "i in 0:N*s"),
        ("Y(i) = X(N - 1 - 2*i)", "i in 0:(N + 1) / 2"),
        ("Y(i) = X(i) + X(2*i)", "i in 0:(N + 1) / 2"),
        ("Y(i) +=! X(i + j) * W(k) where j in 0:k + 1", "i in 0:N - K + 1, k in 0:K, j in 0:k + 1"),
        ("Y(i) +=! X(i) * L(i, k) * X(i + k)", "i in 0:N, k in 0:N"),
        # 3: taps are never lost
        ("Y(i) +=! X(i + k) * W(K - 1 - k) where i in 0:N", "i in 0:N, k in 0:K"),
        ("Y(i) +=! X(i + k) * (W(k) ?? 0) where i in 0:2", "i in 0:2, k in 0:K"),
        ("Y(i) +=! X(i + k) where i in 0:2", "i in 0:2, k in 0:N - 1"),
        # 4: origins
        ("Y +=! X(k + 2)", "k in -2:N - 2"),
        ("Y(i) = X(i)  Y(i) = X(i - 1)", "i in 1:N"),
        # 5: protection
        ("Y(i) = i > 0 ? X(i) - X(i - 1) : 0", "i in 0:N"),
        ("Y(i) = X(i) + (i < K ? W(i) : 0)", "i in 0:N"),
        ("Y(i) = X(i) + (i >= K ? 0 : W(i))", "i in 0:N"),
        ("Y(i) = X(i) + (!(K <= i/2) && W(i) > 0)", "i in 0:N"),
        ("Y(i) = X(i) + (i < 0 || i >= K || W(i) > 0)", "i in 0:N"),
        ("Y(i) = X(i) + (i == p ? W(i) : 0)", "i in 0:N"),
        ("Y(i) +=! L(i, k) where if k <= i", "i in 0:N, k in 0:N"),
        ("Y(i) = X(i) > 0 ? X(i + 1) : 0", "i in 0:N - 1"),
        ("Y(i) = i < P(0) ? X(i) : 0", "i in 0:N"),
        ("Y(i) = (i < 1 ? a : 0) + a where a = X(i + 1)", "i in 0:N - 1"),
        ("Y(i) = X(i + 1) + (W(i) ?? 0)", "i in 0:N - 1"),
        ("Y(i) +=! X(i + k) * (W(k) ?? 0)", "i in 0:N - K + 1, k in 0:K"),
        # 6: lookups
        ("Y(i) = X(P(i) + i) ?? 0", "i in 0:M"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_inferred_ranges(body, expected):
    assert ranges(definition_of(body).statements[-1]) == expected


def test_a_start_that_depends_on_sizes_is_left_to_the_call():
    assert requirements(definition_of("Y(i) +=! X(i - k) * W(k)")) == ["K - 1 <= 0"]


def test_a_size_that_cancels_as_a_stride_may_be_zero():
    definition = checked("def f(float(H, W) A, float(H*W) X) -> (Y) { Y(i, j) = X(i*W + j) * A(0, j) }")
    assert (ranges(definition.statements[0]), requirements(definition)) == ("i in 0:H, j in 0:W", [])


def test_the_smaller_extent_wins_with_a_warning():
    with pytest.warns(ExtentWarning, match="N in X and K in W") as caught:
        definition = definition_of("Y(i) = X(i) + W(i)  Y(0) = double(1)")
    assert ranges(definition.statements[0]) == "i in 0:min(K, N)"
    assert len(caught) == 1


@pytest.mark.parametrize("count", [50, long(150)])
def test_an_inferred_range_is_the_largest_that_stays_in_bounds(count):
    rng = random.Random(0)
    for _ in range(count):
        a, b, c = rng.choice([1, 2, 3, -1, -2, "s", "-s"]), rng.choice([1, -1, 2, "p"]), rng.randint(-3, 3)
        subscript = f"({a}*i + {b}*k + {c}) / {rng.choice([1, 1, 2, -3, 'd'])} + {rng.choice([0, 1, 'p'])}"
        statement = definition_of(f"Y +=! X({subscript}) * W(k)").statements[0]
        sizes = {name: rng.randint(1, 4) for name in ("K", "s", "d", "p")} | {"N": rng.randint(1, 12)}
        written = statement.value.left.subscripts[0]
        inside = [
            i
            for i in range(-80, 80)
            if all(0 <= evaluate(written, {**sizes, "i": i, "k": k}) < sizes["N"] for k in (0, sizes["K"] - 1))
        ]
        index = statement.indices[0]
        assert list(range(evaluate(index.start, sizes), evaluate(index.stop, sizes))) == inside, subscript


@pytest.mark.parametrize(
    ("statement", "conditional"),
    [
        ("Y(N - 1 - i, 0) = X(i)", False),
        ("Y(s*i + p, i) = X(i)", False),
        ("Y(i*K + k, 0) = X(i) * W(k)", False),
        ("Y(2*i + k, 0) = X(i) where k in 0:2", False),
        ("Y(i + k, i - k) = X(i) * W(k)", False),
        ("Y(i / s, i % s) = X(i)", False),
        ("Y(i % 4 * N + i / 4, 0) = X(i)", False),
        ("Y((i + p) % N, 0) = X(i)", False),
        ("Y(i / 2, 0) = X(i) where if i % 2 == 0", False),
        ("Y(i, P(i)) = 1", False),
        ("Y(2*i + k, 0) = X(i) * W(k)", True),
        ("Y(s*i + d*k, 0) = X(i) * W(k)", True),
    ],
)
def test_one_writer(statement, conditional):
    definition = definition_of(statement, "float(M, M) Y")
    assert any("two points" in requirement.message for requirement in definition.requirements) == conditional


@pytest.mark.parametrize("count", [80, long(250)])
def test_an_accepted_assignment_never_writes_an_element_twice(count):
    rng = random.Random(0)

    def subscript():
        terms = [f"{rng.choice([0, 1, 1, -1, 2, 3, 's', 'K', 'N'])}*{index}" for index in "ik"]
        whole = f"({' + '.join(terms)})"
        return rng.choice([whole, whole, f"{whole} / 2", f"{whole} % 2", f"{whole} % N", f"i / 2 + {whole} % 2 * s"])

    accepted = 0
    for _ in range(count):
        text = (
            f"Y({subscript()}, {subscript()}) = 1 where i in 0:N, k in {rng.choice(['0:K', '0:2', '0:i', 'i:i + s'])}"
        )
        try:
            definition = definition_of(text, "float(M, M) Y")
        except SourceError:
            continue
        (statement,) = definition.statements
        for N, K, s in itertools.product((1, 2, 5), (0, 1, 3), (1, 2)):
            sizes = {"N": N, "K": K, "s": s}
            if all(evaluate(requirement.condition, sizes) for requirement in definition.requirements):
                accepted += 1
                inner = statement.indices[1]
                points = [
                    {**sizes, "i": i, "k": k}
                    for i in range(N)
                    for k in range(*(evaluate(end, {**sizes, "i": i}) for end in (inner.start, inner.stop)))
                ]
                elements = {tuple(evaluate(s, point) for s in statement.subscripts) for point in points}
                assert len(elements) == len(points), (text, sizes)
    assert accepted > 4 * count


@pytest.mark.parametrize(
    "signature, ranges",
    [
        ("float(M, N) G, float(J, K) W) -> (Y)", ""),
        ("float(M, N) G, float(2, 3) W) -> (Y)", ""),
        ("float(M, N) G, float(J, K) W) -> (float(M + J - 1, N + K - 1) Y)", ""),
        ("float(M, N) G, float(J, K) W) -> (Y)", "h in 0:M + J - 1, w in 0:N + K - 1"),
    ],
)
def test_the_advice_for_a_handwritten_gradient_gives_the_full_convolution(signature, ranges):
    def call(*clauses):
        where = ", ".join(filter(None, clauses))
        statement = "Y(h, w) +=! G(h - j, w - k) * W(j, k)"
        return tcdsl.define(f"def f({signature} {{ {statement} {'where' * bool(where)} {where} }}").f(G, W)

    G, W = np.arange(20, dtype=np.float32).reshape(4, 5), np.float32([[1, 2, 3], [4, 5, 7]])
    with pytest.raises(tcdsl.Error, match="`tcdsl grad`") as raised:
        call(ranges)
    advice = re.search("`(?:where )?(.*?)`", str(raised.value).partition("help:")[2])[1]
    np.testing.assert_array_equal(call(ranges, advice), scipy.signal.convolve2d(G, W))
