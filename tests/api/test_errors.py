"""Each class of error names its cause and gives a hint."""

import numpy as np
import pytest

import tcdsl

X = np.float32([1, 2, 3])


def call(signature, body, *args, **kwargs):
    return lambda: tcdsl.define(f"def f({signature}) -> (Y) {{\n  {body}\n}}", "f.tc").f(*args, **kwargs)


def on_another_architecture():
    import platform

    cpu = "cpu:haswell" if platform.machine() in ("aarch64", "arm64") else "cpu:neoverse-n1"
    tcdsl.compile(tcdsl.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }").f, X, target=cpu)(X)


CASES = {
    "misspelt": (call("float(N) Input", "Y(i) = Inptu(i)"), tcdsl.SourceError, "named Inptu", "did you mean Input"),
    "syntax": (call("float(N) X", "Y(i) = X(i) ** 2"), tcdsl.SourceError, "`**`", "pow"),
    "type": (call("float(N) X", "Y(i) = X(i) ? 1 : 0"), tcdsl.SourceError, "must be bool", "compare"),
    "range": (call("float(N) X", "Y(i) = 1"), tcdsl.SourceError, "range of i", "where i in"),
    "rank": (call("float(N, M) X", "Y +=! X(i, j)", X), tcdsl.ShapeError, "rank", ""),
    "sizes": (call("float(N) A, float(N) B", "Y +=! A(i) * B(i)", X, X[:2]), tcdsl.ShapeError, "N", ""),
    "negative size": (call("float(N) X", "Y(i) = X(i + 5)", X), tcdsl.ShapeError, "N - 5", ""),
    "stride": (call("float(N) X, int s", "Y(i) = X(s*i)", X, 0), tcdsl.ShapeError, "s must be positive", "1 or more"),
    "missing": (call("float(N) X", "Y(i) = X(i)"), tcdsl.ArgumentError, "missing X", "pass X"),
    "extra": (call("float(N) X", "Y(i) = X(i)", X, X), tcdsl.ArgumentError, "takes 1 argument", "drop"),
    "dtype": (call("double(N) X", "Y(i) = X(i)", X), tcdsl.ArgumentError, "must be float64", "astype"),
    "no out": (call("float(N) X", "Y(i) += X(i)", X), tcdsl.ArgumentError, "Y", "!"),
    "read-only out": (
        call("float(N) X", "Y(i) = X(i)", X, out=np.broadcast_to(X, 3)),
        tcdsl.ArgumentError,
        "read-only",
        "",
    ),
    "proved": (call("float(N) X", "Y(i) = X(i + 1) where i in 0:N", X), tcdsl.BoundsError, "X(i + 1)", "??"),
    "lookup": (call("float(N) X, int(M) P", "Y(i) = X(P(i))", X, [0, -1]), tcdsl.BoundsError, "X(P(i))", ""),
    "division": (call("int(N) P", "Y(i) = 6 / P(i)", [3, 0]), tcdsl.DivisionError, "6 / P(i)", ""),
    "limit": (call("", f"Y = {'(' * 101}1{')' * 101}"), tcdsl.LimitError, "100 deep", "where"),
    "device": (on_another_architecture, tcdsl.DeviceError, "run", "cpu"),
}
ALSO = {
    tcdsl.ShapeError: ValueError,
    tcdsl.ArgumentError: TypeError,
    tcdsl.BoundsError: IndexError,
    tcdsl.DivisionError: ZeroDivisionError,
    tcdsl.DeviceError: RuntimeError,
}


@pytest.mark.parametrize(("action", "kind", "cause", "advice"), CASES.values(), ids=CASES)
def test_cause_and_hint(action, kind, cause, advice):
    with pytest.raises(kind) as caught:
        action()
    error = caught.value
    assert isinstance(error, tcdsl.Error) and isinstance(error, ALSO.get(kind, Exception))
    assert cause in error.message
    hint = str(error).partition("\n  help: ")[2]
    assert hint and advice in hint
    if kind in (tcdsl.SourceError, tcdsl.BoundsError, tcdsl.DivisionError):
        assert str(error).startswith(f"f.tc:2:{error.column}: ") and error.line == 2 and "^" in str(error)


SHIFTED = "def f(int(N, M) X, int(N) P) -> (int(N, 9) Y) {{ Y({}) = X(i, j) }}"


@pytest.mark.parametrize(("left", "sign"), [("j + P(i)", 1), ("P(i) - j", -1), ("-(j - 2*P(i)) - P(i)", -1)])
def test_a_row_shifted_by_data_has_one_writer(left, sign, target):
    x, p = np.int32([[1, 2, 3], [4, 5, 6]]), np.int32([2, 5])
    expected = np.zeros((2, 9), "int32")
    np.put_along_axis(expected, p[:, None] + sign * np.arange(3), x, axis=1)
    f = tcdsl.define(SHIFTED.format(f"i, {left}")).f
    np.testing.assert_array_equal(tcdsl.compile(f, x, p, target=target)(x, p), expected)


@pytest.mark.parametrize("left", ["i, j + P(j)", "0, j + P(i)", "i, j * P(i)", "i, j/2 + P(i)", "i, j + P(i) - j"])
def test_a_shift_that_may_collide_is_refused(left):
    with pytest.raises(tcdsl.SourceError, match="two points"):
        tcdsl.define(SHIFTED.format(left))


def test_a_shift_that_wraps_around_is_refused():
    with pytest.raises(tcdsl.ShapeError, match="two points"):
        tcdsl.define(SHIFTED.format("i, 4294967296*j + P(i)")).f([[1, 2]], [0])


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_are_counted_whatever_they_end_in(ending):
    with pytest.raises(tcdsl.SourceError) as raised:
        tcdsl.define(ending.join(["# a comment", "def f(float(N) X) -> (Y) {", "  Y(i) = Z(i)", "}"]))
    assert (raised.value.line, raised.value.column) == (3, 10)
