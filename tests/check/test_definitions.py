"""Types, static scalars, declarations, calls and limits."""

from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.check import check
from tcdsl.ir.tensor.nodes import walk
from tcdsl.ir.tensor.printer import print_def, print_expr
from tcdsl.ir.tensor.verify import verify
from tcdsl.ir.types import Type
from tcdsl.parser import parse
from tcdsl.support.errors import CompilerBug, LimitError, ShapeError, Source, SourceError
from tests.support.checking import checked, ranges, requirements
from tests.support.paths import ROOT


def run(text, *args):
    return tcdsl.compile(tcdsl.define(text).f, *args, target="reference")(
        *(arg for arg, p in zip(args, checked(text).parameters, strict=False) if not p.static)
    )


@pytest.mark.parametrize("path", ["benchmarks/workloads.tc", "tests/cases/border_guards.tc"])
def test_printing_and_checking_again_gives_the_same_ranges(path):
    file = parse(Source(path, (ROOT / path).read_text()))
    for name in file.defs:
        definition = check(file, name)
        again = checked(print_def(definition))
        assert again.tensors == definition.tensors
        assert list(map(ranges, again.statements)) == list(map(ranges, definition.statements))


@pytest.mark.parametrize(
    ("body", "type"),
    [
        ("Y(i) = i + X.0 where exists X(i)", "int32"),
        ("Y = 5000000000", "int64"),
        ("Y = 0.5 * N", "float32"),
        ("Y(i) = I8(i)", "int8"),
        ("Y(i) = -I8(i)", "int32"),
        ("Y(i) = i > 0 ? I8(i) : 300", "int16"),
        ("Y max=! U8(i)", "uint8"),
        ("Y +=! U8(i)", "int32"),
        ("Y +=! X(i) > 0", "int32"),
        ("Y max=! X(i) > 0", "bool"),
        ("Y +=! H(i) * 0.5", "float16"),
        ("Y(i) = H(i) + B(i)", "float32"),
        ("Y(i) = U32(i)  Y(i) += 1", "uint32"),
        ("Y = 0  Y += U32(i)", "uint32"),
        ("Y = 0.0  Y += H(i)", "float16"),
        ("Y(i) = I8(i)  Y(0) = U8(0)", "int16"),
        ("Y(i) = U8(i)  Y(0) = -1", "int16"),
        ("T = 0  Y = T  T += X(i)", "float32"),
        ("A = 0  C = 0  Y = A  A = C  C = H(0)", "float16"),
        ("uint8(N) T  T(i) = U32(i)  Y(i) = T(i)", "uint8"),
    ],
)
def test_the_type_of_an_undeclared_tensor(body, type):
    inputs = "float(N) X, int8(N) I8, uint8(N) U8, uint32(N) U32, half(N) H, bfloat16(N) B"
    assert checked(f"def f({inputs}) -> (Y) {{ {body} }}").tensors["Y"].type is Type(type)


def test_num_is_bound_by_each_check():
    text = "def f(num(N) X) -> (Y, Z) { Y +=! X(i)  Z = 0.5 }"
    for num, types in [("num", "num num_float"), ("int8", "int32 float32"), ("float64", "float64 float64")]:
        assert [t.type.value for t in checked(text, Type(num)).tensors.values()] == types.split()
    text = "def f(num(N) X) -> (int(N) Y) { Y(i) = X(i) }"
    assert checked(text, Type.INT8).tensors["Y"].type is checked(text).tensors["Y"].type is Type.INT32
    with pytest.raises(SourceError, match="cast"):
        checked(text, Type.FLOAT32)


@pytest.mark.parametrize(
    ("body", "static", "required"),
    [
        ("Y(i) = X(i) * s / s", False, []),
        ("Y(i) = X(i) > s ? 1 : 0", False, []),
        ("Y(i) = X(i) where if s > 0", False, []),
        ("Y(i) = X(i + s) where i in 0:N", True, []),
        ("Y(i) = X(j) where j = i + s(), i in 0:N", True, []),
        ("Y(i) = keep ? X(i) : 0 where keep = i >= s", True, []),
        ("Y +=! X(k) where k in 0:s", True, []),
        ("float(s) T  T(i) = 0  Y = 1", True, []),
        ("Y(i) = X(N - 1 - i*s) ?? 0 where i in 0:N", True, ["s > 0"]),
        ("Y(i) = X(i % s) where i in 0:N", True, ["s > 0"]),
        ("Y(i) = s > 1 ? X(i / (s - 1)) : 0 where i in 0:N", True, []),
        ("Y(i) = X(i) / s where i in 0:s", True, []),
        ("Y = every(X, 2*s)", True, ["2*s > 0"]),
    ],
)
def test_static_scalars(body, static, required):
    every = "def every(float(N) X, int n) -> (Y) { Y(i) = X(n*i) }"
    definition = checked(f"{every} def f(float(N) X, int s = 2) -> (Y) {{ {body} }}")
    assert (definition.parameters[1].static, requirements(definition)) == (static, required)


def test_a_size_that_only_an_output_declares_takes_the_inferred_extent():
    definition = checked("def f(float(N) X) -> (float(M) Y, float(2*M) Z) { Y(i) = X(i + 1) / M  Z(i) = M }")
    assert [print_expr(tensor.shape[0]) for tensor in definition.tensors.values()] == ["N - 1", "2*(N - 1)"]
    assert print_expr(definition.statements[0].value) == "X(i + 1) / (N - 1)"


CALLEES = """
def scaled(num(M) A, num a, int s = 1) -> (B, n) { T(i) = a * A(s*i)  B(i) = T(i)  n = T.0 }
def reverse(float(M) A) -> (B) { B(i) = A(M - 1 - i) }
def add(float(M) A, float(M) C) -> (B) { B(i) += A(i) + C(i) }
"""
X = np.array([1, 2, 3, 4], np.float32)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Y, n = scaled(X, 10, 2)", [10, 30]),
        ("T, i = scaled(X, X(1))  Y(M) = T(M) + i", [6, 8, 10, 12]),
        ("Y = reverse(X)  Y = reverse(Y)", [1, 2, 3, 4]),
        ("Y = reverse(X)  Y = add(Y, X)", [9, 8, 7, 6]),
        ("Y = reverse(X)  Y(0) = double(0.1)", [0.1, 3, 2, 1]),
        ("float(K) T  T = reverse(X)  Y(i) = T(i) + K", [8, 7, 6, 5]),
    ],
)
def test_calls(body, expected):
    assert run(f"{CALLEES} def f(float(N) X) -> (Y) {{ {body} }}", X).tolist() == expected


def test_a_callees_sizes_must_agree():
    text = f"{CALLEES} def f(float(N) X, float(K) W) -> (Y) {{ Y(i) = X(i)  Y = add(X, W) }}"
    assert run(text, X, X).tolist() == [3, 6, 9, 12]
    with pytest.raises(ShapeError, match="C of add"):
        run(text, X, X[:3])


def test_a_def_may_wrap_the_builtin_of_its_name():
    assert checked("def tanh(float x) -> (y) { y = tanh(x) }").statements[0].value.function == "tanh"


def doubling(levels):
    defs = [f"def f{n + 1}(float(N) X) -> (Y) {{ T = f{n}(X)  Y = f{n}(T) }}" for n in range(levels)]
    return "\n".join(["def f0(float(N) X) -> (Y) { Y(i) = X(i) + 1 }", *defs])


def with_rank(rank):
    return f"def f(float({', '.join(['N'] * rank)}) X) -> (Y) {{ Y = 1 }}"


def with_indices(count):
    return f"def f(float(N) X) -> (Y) {{ Y +=! {' * '.join(f'X(i{n})' for n in range(count))} }}"


def with_statements(count):
    return f"def f() -> (Y) {{ {'Y = a <= b where a = 1, b = 2 == 2 ' * count} }}"


@pytest.mark.parametrize(
    ("program", "within", "beyond"),
    [(with_rank, 64, 65), (with_indices, 128, 129), (with_statements, 5000, 5001), (doubling, 6, 200)],
)
def test_limits(program, within, beyond):
    assert checked(program(within)).statements
    with pytest.raises(LimitError):
        checked(program(beyond))


@pytest.mark.parametrize(
    "text",
    [
        " + ".join(f"X(i + {n})" for n in range(2000)),
        "".join(f"i == {n} ? X({n}) : " for n in range(2000)) + "0 where i in 0:N",
        "-" * 2000 + "X(i)",
        "a2000 where a0 = X(i), "
        + ", ".join(f"a{n + 1} = i > {n} ? a{n} * a{n} : a{n}" for n in range(2000))
        + ", i in 0:N",
    ],
    ids=["sum", "choices", "negations", "lets"],
)
def test_long_expressions_stay_linear_in_size(text):
    (statement,) = checked(f"def f(float(N) X) -> (Y) {{ Y(i) = {text} }}").statements
    assert 2000 <= sum(1 for _ in walk(statement.value)) < 10_000


def test_the_verifier_finds_broken_defs():
    definition = checked("def f(float(N) X) -> (Y) { T(i) = X(i)  Y +=! T(k) where i in 0:N, k in 0:i }")
    first, second = definition.statements
    for statements, fault in [
        ((second, first), "T is read before"),
        ((first,), "Y is never written"),
        ((replace(first, indices=()), second), "i has no range"),
        ((first, replace(second, indices=second.indices[::-1])), "a bound of k uses the unknown i"),
        ((first, replace(second, reduction=None)), "`=` reduces"),
    ]:
        with pytest.raises(CompilerBug, match=fault):
            verify(replace(definition, body=statements))
