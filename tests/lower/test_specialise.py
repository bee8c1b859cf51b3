"""Specialising keeps every value, folds what is constant, and writes out every conversion."""

import itertools
import math

import numpy as np
import pytest

from tcdsl.arith.evaluate import COMPARE
from tcdsl.ir.concrete.printer import print_concrete
from tcdsl.ir.concrete.program import Role
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.tensor.nodes import Cast, Const, Read, Var, reads, walk
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.proof import prove_bounds
from tcdsl.lower.specialise.specialise import specialise
from tests.support.specialised import checked, concrete, run_reference, run_specialised

TYPES = [type for type in Type if not (type.is_weak or type.is_generic or type.is_complex)]
INTEGERS = [type for type in TYPES if not type.is_float]


def samples(type):
    if type.is_float:
        return np.array([-2.5, -0.0, 0.1, 1, 300.7, np.inf, np.nan]).astype(dtype_of(type))
    least, greatest = type.limits
    return np.array([least, max(least, -1), 0, 1, greatest // 2 + 1, greatest], dtype_of(type))


def assert_same_as_reference(f, **arguments):
    pairs = zip(f.outputs, run_specialised(f, **arguments), run_reference(f, **arguments), strict=True)
    for name, actual, expected in pairs:
        assert actual.dtype == expected.dtype
        wide = np.float64 if f.tensors[name].type.is_float else object
        np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide), err_msg=name)


def define(parameters, left, values):
    outputs = ", ".join(f"Y{n}" for n in range(len(values)))
    body = "\n".join(f"Y{n}{left} = {value}" for n, value in enumerate(values))
    return checked(f"def f({parameters}) -> ({outputs}) {{ {body} }}")


def value_of(expression, type="float"):
    return concrete(define(f"{type}(N) X", "(i)", [f"{expression} where i in 0:N"]), N=4).steps[-1].value


@pytest.mark.parametrize("a", TYPES, ids=lambda type: type.value)
def test_every_pair_of_types(a):
    values = [
        "A(i) * B(j) - A(i)",
        "B(j) != 0 ? A(i) / B(j) : 1",
        "A(i) < B(j)",
        "A(i) > 0 ? A(i) : B(j)",
        "max(A(i), B(j))",
        "A(i + 1) ?? (B(j)) where i in 0:N",
    ]
    for b in TYPES:
        f = define(f"{a.value}(N) A, {b.value}(M) B", "(i, j)", [*values, f"{b.value}(A(i)) + B(j)"])
        assert_same_as_reference(f, A=samples(a), B=samples(b))


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.value)
def test_literals_indices_and_builtins(type):
    values = ["-A(i)", "abs(A(i))", "sign(A(i))", "A(i) * i + N", "A(i) + 5000000000", "A(i) * 0.1 + 1 / 3.0"]
    values += ["isnan(A(i))", "detach(A(i))", "floor(A(i))", "min(A(i), 300)", "A(i) > 0 ? A(i) : -1"]
    values += [f"A(i) + {type.value}({literal})" for literal in ("0.1", "-3", "1e30", "nan", "70000")]
    assert_same_as_reference(define(f"{type.value}(N) A", "(i)", values), A=samples(type))


@pytest.mark.parametrize("a", INTEGERS, ids=lambda type: type.value)
def test_integer_comparisons_are_exact(a):
    A = samples(a)
    for b in INTEGERS:
        f = define(f"{a.value}(N) A, {b.value}(M) B", "(i, j)", [f"A(i) {op} B(j)" for op in COMPARE])
        for compare, result in zip(COMPARE.values(), run_specialised(f, A=A, B=samples(b)), strict=True):
            assert result.tolist() == [[compare(x, y) for y in samples(b).tolist()] for x in A.tolist()]
    for other in ("-1", "256", "4294967296", "18446744073709551615", "i - 2"):
        f = define(f"{a.value}(N) A", "(i)", [f"{other} {op} A(i)" for op in COMPARE])
        for compare, result in zip(COMPARE.values(), run_specialised(f, A=A), strict=True):
            assert result.tolist() == [compare(eval(other, {"i": i}), x) for i, x in enumerate(A.tolist())]


@pytest.mark.parametrize("operator", ["=", "+=!", "*=!", "min=!", "max=!"])
def test_declared_targets(operator):
    for source, target in itertools.product([Type.BOOL, Type.INT8, Type.UINT32, Type.INT64], TYPES):
        read = "A(i, 0)" if operator == "=" else "A(i, k)"
        f = checked(f"def f({source.value}(N, K) A) -> ({target.value}(N) Y) {{ Y(i) {operator} {read} }}")
        A = np.array([[0, 0], [1, 0], [3, 256], [-3, 200]]).astype(dtype_of(source))
        assert_same_as_reference(f, A=A if target.is_integer else A[:3])


@pytest.mark.parametrize(
    ("source", "target", "accumulator"),
    [
        ("half", "half", Type.FLOAT32),
        ("float", "double", Type.FLOAT64),
        ("double", "float", Type.FLOAT64),
        ("int8", "int8", Type.INT32),
        ("int", "int64", Type.INT64),
        ("int", "bfloat16", Type.FLOAT32),
    ],
)
def test_accumulation_type(source, target, accumulator):
    f = checked(f"def f({source}(N) X) -> ({target}() S) {{ S +=! X(i) }}")
    assert concrete(f, N=4).steps[0].value.type is accumulator


def test_half_arithmetic_rounds_only_where_a_cast_says_so():
    f = define("half(N) X", "(i)", ["X(i) + 1 - X(i)", "half(X(i) + 1) - X(i)"])
    assert [y.item() for y in run_specialised(f, X=np.array([2048], np.float16))] == [1, 0]


def test_literals_keep_double_precision_until_they_meet_a_float():
    assert value_of("X(i) * (16777217.0 - 16777216.0)").right is Const(1.0, Type.FLOAT32)
    assert value_of("X(i) * (float(16777217.0) - 16777216.0)").right is Const(0.0, Type.FLOAT32)
    assert value_of("X(i) / sqrt(N + 1)", "double").right is Const(math.sqrt(5), Type.FLOAT64)
    scale = value_of("X(i) * (i * 0.1)").right
    assert (scale.type, scale.operand.type) == (Type.FLOAT32, Type.FLOAT64)


def test_float_arithmetic_is_not_simplified():
    f = define("float(N) X", "(i)", ["X(i) * 0", "1 / (X(i) + 0)", "X(i) + 1.0 / 0", "X(i) + sqrt(-1.0)"])
    assert_same_as_reference(f, X=samples(Type.FLOAT32))


def test_constant_conditions_are_folded():
    assert value_of("N > 2 || X(0) > 0 ? X(i * (N - 3) + (N - 4)) : 7") is Read("X", (Var("i"),), Type.FLOAT32)
    f = checked("def f(float(N) X) -> (Y) { Y(i) = X(i) where if N > 2 }")
    assert [concrete(f, N=n).steps[0].guards for n in (3, 2)] == [(), (Const(False, Type.BOOL),)]


def test_index_arithmetic_has_no_casts():
    value = value_of("(i - 1) % 2 == 0 && i < N - 1 ? X(min(2*i / 3, N - 1)) : 0")
    assert not any(isinstance(node, Cast) for node in walk(value))


def test_an_empty_tensor_is_never_read():
    f = checked("def f(float(N) X, float(M) E) -> (float(N) Y) { Y(i) = (E(i) ?? 5) + (i < M ? E(i) : 1) }")
    assert reads(concrete(f, N=2, M=0).steps[-1].value) == []
    assert run_specialised(f, X=np.zeros(2, np.float32), E=np.zeros(0, np.float32))[0].tolist() == [6, 6]


def test_arrays_and_arguments():
    f = checked("def f(float(N, M) X, int s, float a) -> (Z, Y) { T(i) +=! X(s*i, j)  Y(i) += T(i)  Z(i) = a * T(i) }")
    sizes = {"N": 6, "M": 2, "s": 2}
    program = specialise(f, sizes, {"X": (1, 6), "a": (), "Y": (-1,), "Z": (1,)}, prove_bounds(f, sizes))
    assert program.arguments == ("X", "a", "Z", "Y")
    assert {name: (array.role, array.shape, array.strides) for name, array in program.arrays.items()} == {
        "X": (Role.INPUT, (6, 2), (1, 6)),
        "a": (Role.INPUT, (), ()),
        "T": (Role.TEMPORARY, (3,), None),
        "Y": (Role.UPDATED, (3,), (-1,)),
        "Z": (Role.OUTPUT, (3,), (1,)),
    }


def test_a_checks_temporary_does_not_take_a_users_name():
    f = checked("def f(float(N) failure0, int(M) P) -> (Y) { Y(i) = failure0(P(i)) }")
    assert_same_as_reference(f, failure0=np.arange(3, dtype=np.float32), P=np.array([2, 0], np.int32))


def test_printing(golden):
    f = checked("def bag(half(V, D) E, int(B, L) P) -> (Y) { Y(b, d) +=! E(P(b, l), d) / L }")
    golden("concrete_bag.txt", print_concrete(concrete(f, V=10, D=4, B=2, L=3)))
