"""Defs that are called inside expressions."""

import pickle
import random

import numpy as np
import pytest

import tcdsl
from tcdsl.ir.tensor.printer import print_def, print_expr
from tests.support.checking import checked, requirements
from tests.support.defs import last_def
from tests.support.random_programs.program import dtype_named
from tests.support.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("error::tcdsl.SourceWarning")

SILU = "def silu(num x) -> (y) { y = x * sigmoid(x) }\n"
CLAMP = "def clamp(num x, num low, num high) -> (y) { y = min(max(x, low), high) }\n"
STEP = "def step(int i, int s, int k = 0) -> (j) { j = s * i  j += k }\n"


def value_of(text):
    return print_expr(checked(text).statements[-1].value)


def test_a_call_is_the_expression_written_out():
    assert value_of(SILU + "def f(num(N) X) -> (Y) { Y(i) = silu(X(i)) }") == "X(i) * sigmoid(X(i))"


def test_num_is_bound_for_each_call():
    f = last_def("""
    def mean(num a, num b) -> (y) { y = (a + b) / 2 }
    def f(int(N) I, float(N) X, double(N) D) -> (A, B, C, E, F) {
      A(i) = mean(I(i), 2)  B(i) = mean(I(i), X(i))  C(i) = mean(X(i), D(i))  E(i) = mean(I(i), 0.5)  F = mean(N, 2)
    }""")
    results = f([3], [0.5], [1e-12])
    assert [y.dtype for y in results] == [np.int32, np.float32, np.float64, np.float64, np.float64]
    assert [y.item() for y in results] == [2, 1.75, (0.5 + 1e-12) / 2, 1.75, 1.5]


def test_an_argument_is_evaluated_only_where_the_result_needs_it():
    f = last_def("""
    def either(bool c, int a, int b) -> (y) { y = b  y = a where if c }
    def f(int(N) X) -> (int(N) Y) { Y(i) = i + 1 < N ? either(X(i) != 0, X(i + 1) / X(i), -1) : 7 }""")
    assert f([2, 6, 0, 5]).tolist() == [3, 0, -1, 7]


def test_an_ignored_argument_still_has_its_indices():
    f = last_def("""
    def first(num a, num b) -> (y) { y = a }
    def f(float(N) X, float(N, K) W) -> (Y) { Y(i) +=! first(X(i), W(i, k)) }""")
    x, w = np.float32([1, 2]), np.full((2, 3), np.nan, np.float32)
    assert f(x, w).tolist() == [3, 6]
    d_x, d_w = tcdsl.grad(f)(x, w, [1, 10])
    assert d_x.tolist() == [3, 30] and not d_w.any()


def test_ranges_are_inferred_through_calls():
    definition = checked(STEP + "def f(float(N) X, float(K) W, int s) -> (Y) { Y(i) +=! X(step(i, s, k)) * W(k) }")
    written = checked("def f(float(N) X, float(K) W, int s) -> (Y) { Y(i) +=! X(s*i + k) * W(k) }")
    assert print_def(definition) == print_def(written) and requirements(definition) == ["s > 0"]


@pytest.mark.parametrize("body", ["j = step(i, 2) + 1", "j = step(i, 2, 1)", "j = 2 * int64(i) + 1"])
def test_ranges_are_inferred_through_the_calls_of_a_callee(body):
    f = last_def(f"{STEP}def odd(int i, int n) -> (j) {{ {body} }} def f(int(N) X) -> (Y) {{ Y(i) = X(odd(i, N)) }}")
    assert f([1, 2, 3, 4, 5]).tolist() == [2, 4]


def test_num_is_an_integer_wherever_one_must_stand():
    f = last_def(f"""{CLAMP}def f(int(N) X) -> (int(N) A, float(N) B, int(N) C, float(N) D, float(N) E) {{
      A(i) = X(k) where j = clamp(i - 1, 0, N - 1), k = N - 1 - j
      B(i) = X(j) + j / 2 where j = clamp(i, 0, 1)
      C(i) = clamp(i, 0, 1) << 3
      D(i) = random(5, clamp(i, 0, 1))
      E(i) = random(5, min(i, 1))
    }}""")
    a, b, c, d, e = (y.tolist() for y in f([1, 2, 4]))
    assert (a, b, c, d) == ([4, 4, 2], [1, 2.5, 2.5], [0, 8, 8], e)


def test_the_printed_def_shows_a_builtin_that_the_caller_hides():
    f, x = (
        last_def(SILU + "def f(float(N) X) -> (Y) { sigmoid(i) = 2 * X(i)  Y(i) = silu(sigmoid(i)) }"),
        np.float32([1]),
    )
    printed = tcdsl.compile(f, x, target="reference").emit("ir")
    assert last_def(printed)(x).item() == pytest.approx(2 / (1 + np.exp(-2)))


def test_a_condition_on_indices_makes_its_scalars_static_through_a_call():
    near = "def near(int i, int j, int w) -> (b) { b = j <= i && i - j < w }\n"
    text = "def f(int(N) X, int w, int v) -> (int(N) Y) {{ Y(i) +=! X(j) where if {}, if {} }}"
    called = checked(near + text.format("near(i, j, w)", "near(X(i), 0, v)"))
    assert [parameter.name for parameter in called.parameters if parameter.static] == ["w"]
    assert print_expr(called.statements[0].guards[0]) == "j <= i && i - j < w"


def test_calls_stand_in_dimensions_bounds_guards_names_and_static_arguments():
    text = f"""{STEP}{CLAMP}
    def inside(int i, int n) -> (is) {{ is = 0 <= i < n }}
    def every(float(N) X, int s) -> (Y) {{ Y(i) = X(s*i) }}
    def f(float(N) X) -> (float(step(N, 2)) Y, Z) {{
      Y(i) +=! X(j) + X(clamp(k - 1, 0, N - 1)) where j = step(i, 1, -k), k in 0:step(1, 2), if inside(j, N)
      for t in 0:step(N, 1, -1) {{ Y(t) += 100 }}
      Z = every(X, step(1, 2))
    }}"""
    assert "int(" not in print_def(checked(text)).replace("int(N", "")
    y, z = last_def(text)([1, 2, 4])
    assert (y.tolist(), z.tolist()) == ([102, 105, 8, 5, 0, 0], [1, 4])


def test_a_hash_wraps_in_a_subscript_as_it_does_elsewhere():
    f = last_def("""
    def hash(int n) -> (h) { h = (n * 1103515245 + 12345) % 7 }
    def f(int(7) X) -> (int(50) A, int(50) B) { A(i) = X(hash(i))  B(i) = hash(i) }""")
    expected = (np.arange(50, dtype=np.int32) * np.int32(1103515245) + 12345) % 7
    np.testing.assert_array_equal(f(np.arange(7, dtype=np.int32)), [expected, expected])


def test_only_declared_halves_are_rounded():
    f = last_def("""
    def kept(num x) -> (y) { square = x * x  y = square / x }
    def rounded(num x) -> (y) { num square  square = x * x  y = square / x }
    def same(half x) -> (y) { y = x }
    def f(half(N) X) -> (A, B, C) { A(i) = kept(X(i))  B(i) = rounded(X(i))  C(i) = same(X(i) * X(i)) / X(i) }""")
    assert [y.item() for y in f(np.float16([300]))] == [300, np.inf, np.inf]


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_errors_point_at_the_callee_s_division_and_the_caller_s_read(target):
    program = tcdsl.define("""def ratio(int a, int b) -> (y) { y = a / b }
    def f(int(N) X, int(N) P) -> (Y) { Y(i) = ratio(6, X(P(i))) }""")
    x = np.int32([0, 1])
    kernel = tcdsl.compile(program.f, x, x, target=target)
    with pytest.raises(tcdsl.DivisionError) as division:
        kernel(x, x)
    with pytest.raises(tcdsl.BoundsError) as bounds:
        kernel(x, x + 1)
    assert (division.value.line, division.value.column, bounds.value.line, bounds.value.column) == (1, 38, 2, 56)


def test_source_and_pickles_hold_just_the_defs_that_are_called():
    unused = "def abs(float x) -> (y) { y = 1 }\ndef T(float x) -> (y) { y = f(x) + 1 }\n"
    own = "def f(float x) -> (y) { T = abs(x) + 0  y = silu(T()) * 2 }\n"
    f = tcdsl.define(SILU + unused + own).f
    assert f.source == SILU + "\n" + own
    assert pickle.loads(pickle.dumps(f))(-1) == tcdsl.define(f.source).f(-1) == pytest.approx(2 / (1 + np.exp(-1)))


def test_a_changed_callee_is_not_served_from_the_cache():
    for factor in (2, 3):
        f = last_def(f"def g(num x) -> (y) {{ y = {factor} * x }}\ndef f(float(N) X) -> (Y) {{ Y(i) = g(X(i)) }}")
        assert (f([1]).item(), tcdsl.grad(f)([1], [1]).item()) == (factor, factor)


def test_a_statement_still_calls_a_def_named_like_a_builtin():
    f = last_def("def relu(float x) -> (y) { y = 5 }\ndef f(float x) -> (y) { y = relu(x) }")
    assert f(-1) == 5


@pytest.mark.parametrize("first", ["x + 1", " + ".join(["sin(x)"] * 2000)], ids=["short", "long"])
def test_calls_that_double_at_each_level_are_refused_at_once(first):
    lines = [f"def f0(float x) -> (y) {{ y = {first} }}"]
    lines += [f"def f{n + 1}(float x) -> (y) {{ y = 2 * f{n}(f{n}(x)) }}" for n in range(60)]
    with pytest.raises(tcdsl.LimitError, match="calls"):
        tcdsl.define("\n".join(lines))


def test_a_shared_argument_is_not_copied():
    nested = "square(" * 60 + "X(i)" + ")" * 60
    f = last_def(f"def square(num x) -> (y) {{ y = x * x }}\ndef f(double(N) X) -> (Y) {{ Y(i) = {nested} }}")
    assert f([1, 0.5]).tolist() == [1, 0]
    assert tcdsl.grad(f)([1, 0.5], [1, 1]).tolist() == [2.0**60, 0]


def test_derivatives_match_pytorch():
    torch = pytest.importorskip("torch")
    f = last_def(SILU + "def f(num(N) X, num(N) G) -> (Y) { Y(i) = silu(X(i)) * silu(silu(G(i))) }")
    x, g = torch.randn(2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    silu = torch.nn.functional.silu
    torch.testing.assert_close(f(x, g), silu(x) * silu(silu(g)))
    assert torch.autograd.gradgradcheck(f, (x, g), check_fwd_over_rev=True)


TYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "uint32", "int64"]


def random_call(rng):
    """A def with a call, and the same with a tensor for each scalar, so that stores do the conversions."""
    floats = rng.random() < 0.6
    types = TYPES[:4] if floats else TYPES[4:]
    inputs = {f"X{n}": rng.choice(TYPES if floats else types) for n in range(2)}
    parameters = {name: rng.choice(types) for name in "ab"}
    arguments = {"a": rng.choice(["X0(i)", "X0(i) * 7", "X0(i) - i"]), "b": rng.choice(["X1(i)", "X1(i) * X0(i)", "3"])}
    known, lines = list(parameters), []
    for position in range(count := rng.randint(1, 5)):
        name = "y" if position == count - 1 else rng.choice("tuy")
        p, q = (f"{{{rng.choice(known)}}}" for _ in range(2))
        value = rng.choice([f"{p} * {q}", f"{p} - {q} * 9", f"max({p}, {q})", f"{p} / 3", "100", f"{p} > 2 ? {q} : 1"])
        operator = rng.choice(["=", "=", "max=", "min="] + ["+=", "*="] * (not floats)) if name in known else "="
        if name not in known and name != "y" and rng.random() < 0.4:
            lines.append(f"{rng.choice(types)}{{shape}} {name}")
        guard = rng.choice(["", "", f"if {p} < {q}"])
        lines.append(f"{{{name}}} {operator} {value}" + (f" where {{range}}{guard}" if guard else "{where}"))
        known.append(name)
    body, head = "\n".join(lines), f"def f({', '.join(f'{type}(N) {name}' for name, type in inputs.items())}) -> (Y)"
    scalars = body.format(shape="", range="", where="", **{name: name for name in known})
    tensors = body.format(shape="(N)", range="i in 0:N, ", where=" where i in 0:N", **{n: f"{n}(i)" for n in known})
    stores = "".join(f"{type}(N) {name}  {name}(i) = {arguments[name]}\n" for name, type in parameters.items())
    called = f"def g({', '.join(f'{type} {name}' for name, type in parameters.items())}) -> (y) {{ {scalars} }}\n"
    called += f"{head} {{ Y(i) = g({arguments['a']}, {arguments['b']}) where i in 0:N }}"
    return called, f"{head} {{ {stores}{tensors}\nY(i) = y(i) }}", inputs.values()


@pytest.mark.filterwarnings("ignore::tcdsl.SourceWarning")
@pytest.mark.parametrize("seed", sweep(range(400), quick=range(12)))
def test_a_random_call_equals_its_statements_on_tensors(seed):
    called, stored, types = random_call(random.Random(seed))
    numbers = np.random.default_rng(seed)
    arrays = [numbers.uniform(0, 30, 20).astype(dtype_named(type)) for type in types]
    expected = tcdsl.compile(last_def(stored), *arrays, target="reference")(*arrays)
    for text in (called, print_def(checked(called))):
        result = last_def(text)(*arrays)
        assert result.dtype == expected.dtype, text
        np.testing.assert_array_equal(result.astype(float), expected.astype(float), text)
