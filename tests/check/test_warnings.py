"""Valid code that is almost always a mistake, and its neighbours that are not. Those of loops are in test_loops.py."""

import warnings
from unittest import mock

import pytest

import tcdsl
from tcdsl.api.program import library_names
from tcdsl.check import ExtentWarning
from tcdsl.cli import main
from tcdsl.support.resources import folder
from tests.support.paths import ROOT

HEAD = """def scaled(float x) -> (y) { y = x * 2 }
def quotient(int a, int b) -> (y) { y = a / b }  def halved(int n) -> (y) { y = n * 0.5 }
def f(float(N, K) A, float(K) X, float(N) B, int(N) P, int(K + 1) Start, float c, int D) -> (Y) {
"""


def warnings_of(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tcdsl.define(text, "f.tc")
    return caught


def underlined(warning):
    _, line, carets, *_ = str(warning.message).splitlines()
    return line[carets.index("^") : len(carets)]


DOUBTFUL = {
    "Y(n) +=! A(n, k) * X(k) + B(n)": "B(n)",
    "Y(n) +=! c * B(n) + A(n, k) * X(k) + B(n)": "c * B(n)",
    "Y(n) = 0 * B(n)  Y(n) += A(n, k) * X(k) - Y(n)": "Y(n)",
    "Y(n) +=! A(n, k) + b where b = exp(B(n))": "b",
    "Y(n) +=! B(n + k) * X(k) + B(n) where n in 0:N, if n + k < N": "B(n)",
    "Y(n) = B(n)  for t in 0:D { Y(n) +=! A(n, k) * X(k) + Y(n) }": "Y(n)",
    "Y(i) = pow(10000, -2*i/D) where i in 0:N": "-2*i/D",
    "Y(i) = B(i) * (i / N) + (i / N) * c": "i / N",
    "Y(i) = 1 / 2 * B(i)": "1 / 2",
    "Y(i) = -(P(i) / D) + 0.5": "P(i) / D",
    "Y(i) = B(i) * h where h = N / 2": "N / 2",
    "Y(i) = B(i) where if ceil(N / 2) > i + c": "N / 2",
    "Y(i) = scaled(i / N) where i in 0:N": "i / N",
    "Y(i) = B(i)  Y(i) *= 1 / N": "1 / N",
    "Y(i) = B(i) * (N * (N - 2) / 2)": "N * (N - 2) / 2",
    "Y(n) +=! (k > 0 & k < 3 ? X(k) : 0) + A(n, k)": "0 & k",
}


@pytest.mark.parametrize("body", DOUBTFUL)
def test_a_slip_gets_one_warning_with_carets(body):
    [warning] = warnings_of(HEAD + body + "\n}")
    assert (warning.category, underlined(warning)) == (tcdsl.SourceWarning, DOUBTFUL[body])


def test_they_come_back_from_the_disk_cache(cache_folder):
    text = HEAD + "Y(n) +=! A(n, k) * (k / K) + B(n) }"
    cold = [(warning.category, str(warning.message)) for warning in warnings_of(text)]
    with mock.patch("tcdsl.check.check_quietly", side_effect=AssertionError):
        assert [(warning.category, str(warning.message)) for warning in warnings_of(text)] == cold
    assert len(cold) == 2


SOUND = [
    "Y(n) +=! A(n, k) * X(k)  Y(n) += B(n)",
    "Y(n) +=! (A(n, k) * X(k) + B(n))",
    "Y(n) +=! A(n, k) * X(k) + 1 + c + n",
    "Y(n) +=! A(n, k) * X(k) + B(n) / K",
    "Y(n) +=! A(n, k) - B(n) * X(k)",
    "Y(n) max=! A(n, k) + B(n)",
    "Y(n) logsumexp=! A(n, k) + B(n)",
    "Y(n) +=! B(n) + P(n)",
    "Y(n) +=! B(n) - A(n, k) where if k == P(n)",
    "M(n) max=! A(n, k)  Y(n) +=! A(n, k) - M(n)",
    "Y(n) = B(n)  Y(n) += B(n) + X(k) where k in 0:K, n in Start(k):Start(k + 1)",
    "Y(n) +=! B(n) + X(k) where if Start(k) <= n < Start(k + 1)",
    "Y(i) = pow(10000, -2*float(i)/D) where i in 0:N",
    "Y(i) = pow(10000, -2.0*i/D) where i in 0:N",
    "Y(i) = B(i) * int(i / 2) + float(i / 3) + floor(i / 4)",
    "Y(i) = B(i) * (i - N / 2) + (i % 2) * c",
    "Y(i) = B(i) * (4 / 2) + (2*i / 2) * c",
    "Y(i) = B(i / 2) * (i / 2)",
    "Y(i) = B(i) * (i >> 1)",
    "Y +=! B(i) / (N / 2) where i in 0:N / 2",
    "Y(i) = B(i) * quotient(P(i), D)",
    "Y(i) = B(i) * halved(P(i) / 2)",
    "Y(i) = B(i) * (i / D) + c * (i % D)",
    "Y +=! B(i) * B(j) / (N * (N - 1) / 2) where if j < i",
    "Y(i) = P(i)  Y(i) += i / 2",
    "Y(i) = B(i) / N < i / 2 ? P(i) / 2 : 0",
]


@pytest.mark.parametrize("body", SOUND)
def test_code_that_shows_its_meaning_gets_none(body):
    assert not warnings_of(HEAD + body + "\n}")


def test_a_sum_may_be_named_after_a_builtin_in_its_terms():
    f = tcdsl.define("def f(float(N) X) -> (Y) { abs +=! abs(X(k)) + abs(X(k) - 1)  Y = 2 * abs }").f
    assert f([-1, 3]) == 16


def test_leading_dimensions_are_named_as_written():
    [warning] = warnings_of("def f(float(..., K) A, float(...) B) -> (Y) { Y(...) +=! A(..., k) + B(...) }")
    assert "Y(...) += B(...)" in str(warning.message)


def test_a_slip_in_a_called_def_is_reported_once():
    callee = "def g(int i, int n) -> (y) { y = exp(i / n) }\n"
    [warning] = warnings_of(callee + "def f(int(N) P) -> (Y) { Y(i) = g(P(i), N) + g(i, 2)  Z = g(1, N) }")
    assert str(warning.message).startswith("f.tc:1:38")


def test_tcdsl_check_shows_them_with_their_fixes(tmp_path, capsys, monkeypatch, golden):
    monkeypatch.chdir(tmp_path)
    body = "  Z(n) +=! A(n, k) * X(k) + B(n)\n  Y(i) = Z(i) * pow(10000, -2*i/D)\n}\n"
    (tmp_path / "slips.tc").write_text(HEAD + body)
    assert not main(["check", "slips.tc"])
    golden("errors/slips.txt", capsys.readouterr().err)


@pytest.mark.parametrize("head", ["h / (H / G)", "h*G / H", "h / 2", "h % G"])
def test_grouped_heads_have_no_doubtful_extent(head):
    assert not warnings_of(f"""
    def f(float(H, T, D) Q, float(G, T, D) K, float(G, T, D) V, float(H) Gate) -> (O) {{
      S(h, i, j) +=! Q(h, i, d) * K({head}, j, d)
      O(h, i, d) +=! Gate(h) * S(h, i, j) * V({head}, j, d)
      O(h, i, d) += Q(h, i, d)
    }}""")


def test_an_exact_division_of_sizes_is_assumed_and_nothing_more():
    text = "def f(float(H) Q, float(G) K, float(M) R) -> (Y) {{ T(h) = K(h / (H / G))  Y(h) = T(h) * {}(h) }}"
    assert not warnings_of(text.format("Q"))
    assert [warning.category for warning in warnings_of(text.format("R"))] == [ExtentWarning]


@pytest.mark.parametrize("name", library_names())
def test_the_library_has_none(name):
    assert not warnings_of((folder("library") / f"{name}.tc").read_text(encoding="utf-8"))


def test_the_benchmarks_and_examples_have_none():
    paths = [path for name in ("benchmarks", "examples") for path in (ROOT / name).rglob("*.tc")]
    assert paths and not [warning for path in paths for warning in warnings_of(path.read_text(encoding="utf-8"))]


def test_derivatives_do_not_repeat_them():
    with pytest.warns(tcdsl.SourceWarning):
        f = tcdsl.define("def f(float(N) X) -> (Y) { T(n) +=! X(k) * (k / N) + X(n)  Y(n) = sin(T(n)) }").f
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tcdsl.grad(f)([0, 0], [1, 1]).tolist() == [2, 2]
