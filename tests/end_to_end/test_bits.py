"""The bit operators, against Python's integers, NumPy and PyTorch."""

import contextlib
import itertools
import operator

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.arith import bits
from tcdsl.ir.tensor.printer import print_def
from tests.support.bits import FORMULAS, INTEGER_TYPES, expected_of, operands, source_of
from tests.support.defs import define, run
from tests.support.sweeps import sweep

TARGETS = ["reference", "cpu"]
PAIRS = list(itertools.product(INTEGER_TYPES, repeat=2))


@pytest.mark.parametrize(
    ("left", "right"),
    sweep(PAIRS, quick=[("int8", "uint8"), ("uint32", "int64"), ("int32", "uint64"), ("uint64", "int16")]),
)
def test_values_and_types(left, right):
    a, b = operands(left, right)
    for target in TARGETS:
        results = run(define(source_of(left, right)), a, b, target=target)
        for formula, actual, expected in zip(FORMULAS, results, expected_of(a, b), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True, err_msg=f"{formula} on {target}")


@pytest.mark.parametrize(
    "formula",
    [
        "a | b ^ a & b << 2 + 1",
        "a << 1 >> 3 << 2 & b | 5 | a ^ b ^ 9",
        "(a | b) & (a ^ 3) << (b & 3)",
        "a & 12 == b & 12",
        "~a * 3 - ~-b >> 1 < -~a | 1",
        "0 <= a ^ 1 < b",
        "(a < 9) & (b > 2) ^ (a > b) | (a == 3)",
        "(a & 56) + (a & ~7) + (a & -1) + (a & 0) + (a & 5) + (a >> 0) + (a << 2 | 3) + (a << 2 ^ 4)",
        "a << 3 | b & 7",
        "(a << 40 | b & 255) >> 37",
        "a & (1 << 40) - 1 >> 35",
    ],
)
def test_precedence_is_that_of_python_for_data_and_for_indices(formula):
    function = define(f"""def f(int64(N) A, int64(N) B) -> (int64(N) Y, int64(N) Z) {{
      Y(i) = {formula} where a = A(i), b = B(i)
      Z(i) = {formula} where a = i - 20, b = 50 - 3*i
    }}""")
    i = np.arange(45)
    expected = [eval(formula, {"a": int(n) - 20, "b": 50 - 3 * int(n)}) for n in i]
    for actual in *run(function, i - 20, 50 - 3 * i), *function(i - 20, 50 - 3 * i):
        assert actual.tolist() == expected
    definition = routine_of(function).definition
    assert routine_of(define(print_def(definition))).definition.body == definition.body


@pytest.mark.parametrize("op", [operator.and_, operator.or_, operator.xor])
def test_bools(op):
    a, b = np.random.default_rng(0).random((2, 70)) < 0.5
    symbol = {"and_": "&", "or_": "|", "xor": "^"}[op.__name__]
    function = define(
        f"def f(bool(N) A, bool(N) B) -> (Y, Z) {{ Y(i) = A(i) {symbol} B(i)  Z(i) = (i < 9) {symbol} B(i) }}"
    )
    for target in TARGETS:
        results = run(function, a, b, target=target)
        np.testing.assert_array_equal(results, [op(a, b), op(np.arange(70) < 9, b)], strict=True)


def test_narrow_results_are_computed_in_narrow_lanes():
    a, b = operands("uint8", "int8")
    function = define("""def f(uint8(N) A, int8(N) B) -> (uint8(N) Y) {
      Y(i) = (A(i) >> 4 | A(i) << 4) ^ ~B(i) >> 2 & B(i) << 9 | (A(i) << 3) >> 9 | B(i) >> 20 & 1
    }""")
    x, y = a.astype(int), b.astype(int)
    expected = (x >> 4 | x << 4) ^ ~y >> 2 & y << 9 | (x << 3) >> 9 | y >> 20 & 1
    np.testing.assert_array_equal(function(a, b), expected.astype(np.uint8))
    assert "int32" not in tcdsl.compile(function, a, b).emit("loops")


def test_bounds_hold_for_every_pair_of_small_ranges():
    spans = [(low, high) for low in (-9, -1, 0, 1, 4, 6) for high in (-2, 0, 1, 5, 8, 66) if low <= high]
    for (op, apply), a, b in itertools.product(bits.OPERATIONS.items(), spans, spans):
        values = [apply(x, y) for x in range(a[0], min(a[1], 20) + 1) for y in range(b[0], b[1] + 1)]
        low, high = bits.bounds(op, a, b)
        assert low <= min(values) <= max(values) <= high, (op, a, b)


# A subscript, and how many values of `i` are inferred for 24 elements, or else given.
SUBSCRIPTS = {"i ^ 1": 24, "i ^ 5": 24, "i >> 1": 48, "i >> s": 96, "i << 1 | 1": 12, "i << s": 6, "~i + N": 24}
GIVEN = {"i & 7": 30, "i & 10": 30, "i | 3": 24, "i & ~s": 24, "i ^ i >> 1": 16, "i & i - 1": 24, "(i ^ 3) >> 1": 40}


@pytest.mark.parametrize("subscript", sweep([*SUBSCRIPTS, *GIVEN], quick=[*SUBSCRIPTS, "i & ~s", "i ^ i >> 1"]))
def test_subscripts_are_proved_and_have_gradients(subscript):
    clause = f"where i in 0:{GIVEN[subscript]}" if subscript in GIVEN else ""
    function = define(f"def f(double(N) X, int s) -> (Y) {{ Y(i) = sin(X({subscript})) {clause} }}")
    i = torch.arange({**SUBSCRIPTS, **GIVEN}[subscript])
    x = torch.rand(24, dtype=torch.float64, requires_grad=True)
    actual, expected = function(x, 2), x[eval(subscript, {"i": i, "s": 2, "N": 24})].sin()
    seed = torch.rand_like(expected)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, x, seed)) for y in (actual, expected)])
    assert "abort" not in tcdsl.compile(function, x.detach().numpy(), 2).emit("concrete")


def test_the_gradient_of_a_xor_is_a_gather():
    assert "d_X(i) " in tcdsl.grad(define("def f(float(N) X) -> (Y) { Y(i) = X(i ^ 1) }")).source


def test_a_subscript_that_leaves_its_tensor_at_some_run_time_sizes():
    function = define("def f(float(N) X) -> (Y) { Y(i) = X(i ^ 1) }")
    for size in 4, 6, 7, 100, 33, 0, 1, 2:
        x = np.arange(size, dtype=np.float32)
        if size % 2:
            with pytest.raises(tcdsl.BoundsError, match=f"i={size - 1} the subscript is {size}"):
                function(x)
        else:
            assert function(x).tolist() == [n ^ 1 for n in range(size)]


@pytest.mark.parametrize("target", TARGETS)
def test_left_subscripts_guards_ranges_and_sizes(target):
    function = define("""def f(double(1 << L) X, int L) -> (double(1 << L) A, double(1 << L) B, C, D) {
      A(i ^ 5) = X(i)
      B(i << 2 | j) = X(j << L - 2 | i) where i in 0:X.0 >> 2, j in 0:4
      C(m) +=! X(k) where m in 0:X.0, if k & m == k
      D(m) +=! X(k) where m in 0:X.0, k in m & m - 1:m | 1
    }""")
    x, i = np.arange(32.0) ** 2, np.arange(32)
    subsets, runs = [x[i & m == i].sum() for m in i], [x[m & m - 1 : m | 1].sum() for m in i]
    expected = x[i ^ 5], x.reshape(4, 8).T.ravel(), subsets, runs
    np.testing.assert_array_equal(run(function, x, 5, target=target), expected)


LOOPS = {
    "hadamard": "for t in 0:L { Y(i) = (i >> t & 1 == 0 ? Y(i) : -Y(i)) + Y(i ^ 1 << t) }",
    "halves": """for t in 0:L {
      Y(i) = (i & h == 0 ? 1 : -1) * Y(i | h) + Y(i & ~h) where h = 1 << t, i in 0:N }""",
    "bitonic": """for s in 1:L + 1 { for t in reversed(0:s) {
      Y(i) = (i >> s & 1) == (i >> t & 1) ? min(Y(i), y) : max(Y(i), y) where y = Y(i ^ 1 << t) } }""",
    "butterflies": """for t in 0:L {
      Y(g*2*h + s*h + j) = Y(g*2*h + j) + (1 - 2*s) * Y(g*2*h + h + j)
        where h = 1 << t, g in 0:N / (2*h), s in 0:2, j in 0:h }""",
    "blocks": """for t in 0:L {
      Y(g*(1 << t + 1) + j) = Y(k & ~(1 << t)) + (1 - 2*(j >> t)) * Y(k | 1 << t)
        where k = g*(1 << t + 1) + j, g in 0:N >> t + 1, j in 0:2 << t }""",
    "scan": "for t in 0:L { Y(i) = Y(i) + Y(i - (1 << t)) where i in 1 << t:N }",
    "tree": "for t in 1:L + 1 { Y(i) = Y(i) + Y(i + (N >> t)) where i in 0:N >> t }",
}


def in_torch(name, x):
    levels = range(len(x).bit_length() - 1)
    if name == "bitonic":
        return x.sort().values
    if name == "scan":
        return x.cumsum(0)
    for t in levels:
        if name == "tree":
            half = len(x) >> t + 1
            x = torch.cat([x[:half] + x[half : 2 * half], x[half:]])
        else:
            low, high = x.reshape(-1, 2, 1 << t).unbind(1)
            x = torch.stack([low + high, low - high], 1).ravel()
    return x


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["hadamard"]))
def test_loops_with_powers_of_two(name):
    function = define(f"def f(double(N) X, int L) -> (Y) {{ Y(i) = X(i)  {LOOPS[name]} }}")
    for levels in 3, 5:  # the second call has run-time sizes
        x = torch.rand(1 << levels, dtype=torch.float64, requires_grad=True)
        seed = torch.rand_like(x)
        results = function(x, levels), in_torch(name, x)
        torch.testing.assert_close(*[(y, *torch.autograd.grad(y, x, seed)) for y in results])
    with pytest.raises(tcdsl.BoundsError) if name in ("hadamard", "halves", "bitonic") else contextlib.nullcontext():
        function(np.ones(12), 4)


@pytest.mark.parametrize("name", ["butterflies", "blocks", "tree"])
def test_ranges_and_left_subscripts_with_powers_of_two(name):
    function = define(f"def f(double(N) X, int L) -> (Y) {{ Y(i) = X(i)  {LOOPS[name]} }}")
    x = torch.arange(16.0, dtype=torch.float64) ** 2
    assert function(x.numpy(), 4).tolist() == in_torch(name, x).tolist()


def test_a_power_of_two_that_must_stay_positive_is_checked_by_the_call():
    function = define("def f(float(N) X, int L) -> (Y) { Y(i) = X(i)  for t in 0:L { Y(i) += X(i / (1 << t)) } }")
    assert function([1, 2, 4, 8], 3).tolist() == [4, 6, 11, 19]
    with pytest.raises(tcdsl.ShapeError, match="must be positive"):
        function([1, 2, 4, 8], 64)


@pytest.mark.parametrize("bounds", ["0:min(1 << j, 5)", "max((1 << j) - 1, -3):2", "0:min(4611686018427387904 * j, 5)"])
def test_a_range_whose_end_wraps_around_is_empty(bounds):
    function = define(f"def f(int(N) X) -> (int(N) Y) {{ Y(j) +=! X(k + 3) where j in 0:N, k in {bounds} }}")
    x = np.arange(67, dtype=np.int32)
    actual = function(x)
    assert actual[63] == 0
    np.testing.assert_array_equal(actual, run(function, x)[0])


def test_a_fast_fourier_transform():
    function = define("""def f(complex128(1 << L) X, int L) -> (Y) {
      Reversed(i) +=! (i >> b & 1) << L - 1 - b where i in 0:X.0, b in 0:L
      Y(i) = X(Reversed(i))
      for t in 0:L { Y(i) = Y(i & ~h) + exp(-1j * pi * (i & 2*h - 1) / h) * Y(i | h) where h = 1 << t }
    }""")
    x = np.random.default_rng(0).standard_normal(128).view(np.complex128)
    np.testing.assert_allclose(function(x, 6), np.fft.fft(x), atol=1e-12)


@pytest.mark.parametrize(("rows", "terms"), [(1, 256), (40, 256), (3, 72)])
def test_a_product_with_four_bit_weights_is_not_gathered(rows, terms):
    function = define("""def f(float(M, K) X, uint8(N, K / 2) B, float(N, (K + 31) / 32) S) -> (Y) {
      Y(m, n) +=! X(m, k) * float((B(n, k / 2) >> 4 * (k % 2) & 15) - 8) * S(n, k / 32)
    }""")
    rng = np.random.default_rng(0)
    x, scales = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(rows, terms), (50, (terms + 31) // 32)])
    packed = rng.integers(0, 256, (50, terms // 2), np.uint8)
    weights = (np.stack([packed & 15, packed >> 4], -1).reshape(50, -1) - 8.0) * scales.repeat(32, 1)[:, :terms]
    kernel = tcdsl.compile(function, x, packed, scales)
    np.testing.assert_array_equal(kernel(x, packed, scales), x @ weights.T)
    assert "not linear" not in kernel.explain()


def test_a_subscript_from_a_def_of_scalars():
    function = define("""def partner(int i, int m) -> (j) { j = (i >> 1) ^ m }
    def f(float(N) X) -> (Y) { Y(i) = X(partner(i, 2)) where i in 0:2*N }""")
    assert function([0, 1, 2, 3]).tolist() == [2, 2, 3, 3, 0, 0, 1, 1]


def test_num_is_judged_once_it_is_bound():
    function = define("def f(num(N) A) -> (Y) { Y(i) = ~A(i) & 6 ^ A(i) >> 1 }")
    a = np.arange(-4, 9, dtype=np.int16)
    assert function(a).tolist() == (~a & 6 ^ a >> 1).tolist()
    with pytest.raises(tcdsl.Error, match="takes integers"):
        function(a.astype(np.float32))


def test_comparisons_joined_without_brackets_get_a_warning():
    with pytest.warns(tcdsl.SourceWarning, match="binds more tightly"):
        define("def f(float(N) X) -> (Y) { Y(i) = i > 0 & i < 3 ? X(i) : 0 where i in 0:N }")
