"""The index algebra against plain evaluation with Python's integers."""

import itertools
import operator
import random

import pytest

from tcdsl.arith.facts import Facts
from tcdsl.arith.polynomials import linear, normal_form, polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Index, Unary, Var
from tcdsl.ir.tensor.printer import print_expr
from tests.support.checking import checked
from tests.support.sweeps import long

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
OPERATIONS |= {"%": operator.mod, "min": min, "max": max}


def evaluate(expr, values):
    match expr:
        case Const(value):
            return value
        case Var(name):
            return values[name]
        case Unary(_, operand):
            return -evaluate(operand, values)
        case Binary(name) | Call(name):
            return OPERATIONS[name](*(evaluate(operand, values) for operand in expr.operands))


def expression(text):
    source = f"def f(float(N, M, s, i, k) X) -> (Y) {{ Y = {text} }}"
    return checked(source).statements[0].value


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return Var(rng.choice("Nspik")) if rng.random() < 0.7 else build.const(rng.randint(-4, 6))
    op = rng.choice(["+", "+", "-", "-", "*", "*", "/", "/", "%", "min", "max", "negate"])
    left, right = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if op == "negate":
        return build.unary("-", left)
    if op in "/%" and rng.random() < 0.8:
        right = rng.choice([Var("s"), *map(build.const, (1, 2, 3, 4, -2))])
    return build.call(op, left, right) if op in ("min", "max") else build.binary(op, left, right)


# N is a size, s is positive, p has any sign.
INDICES = [Index("i", build.const(0), Var("N")), Index("k", build.const(-1), build.binary("+", Var("i"), Var("s")))]
FACTS = Facts({"N"}, {"s"}, INDICES)
POINTS = [
    {"N": N, "s": s, "p": p, "i": i, "k": k}
    for N, s, p in itertools.product((1, 2, 5), (1, 3), (-3, 0, 2))
    for i in range(N)
    for k in range(-1, i + s)
]


def defined_values(expr):
    for point in POINTS:
        try:
            yield point, evaluate(expr, point)
        except ZeroDivisionError:
            continue


@pytest.mark.parametrize("count", [100, long(400)])
def test_simplifying_keeps_every_value(count):
    rng = random.Random(1)
    for _ in range(count):
        expr = random_expression(rng, 4)
        simple = normal_form(expr)
        for point, value in itertools.islice(defined_values(expr), 0, None, 5):
            assert evaluate(simple, point) == value, (print_expr(expr), print_expr(simple), point)


@pytest.mark.parametrize("count", [400, long(1500)])
def test_what_is_proved_nonnegative_is(count):
    rng = random.Random(2)
    proved = 0
    for _ in range(count):
        expr = random_expression(rng, 3)
        if FACTS.nonnegative(expr):
            proved += 1
            assert all(value >= 0 for _, value in defined_values(expr)), print_expr(expr)
    assert proved > count / 5


@pytest.mark.parametrize("count", [75, long(300)])
def test_ends_enclose_every_value(count):
    rng = random.Random(3)
    bounded = 0
    for _ in range(count):
        expr = random_expression(rng, 3)
        if found := ends(polynomial(expr), INDICES, FACTS):
            bounded += 1
            low, high = found[0].expr, found[1].expr
            for point, value in defined_values(expr):
                sizes = {name: point[name] for name in "Nsp"}
                assert evaluate(low, sizes) <= value <= evaluate(high, sizes), (print_expr(expr), point)
    assert bounded > count * 2 / 3


@pytest.mark.parametrize(
    ("text", "simple"),
    [
        ("(2*i + 4) / 2 - i", "2"),
        ("1 - M + N", "N - M + 1"),
        ("(s*i + k) / s", "i + k / s"),
        ("(s*i + k) % s", "k % s"),
        ("(4*i + 2) / 8", "i / 2"),
        ("(i - 1) / 2", "(i - 1) / 2"),
        ("(N + 1)*(N - 1) - N*N", "-1"),
        ("min(N, N - 1)", "N - 1"),
        ("min(min(N, M), N)", "min(M, N)"),
        ("N / 0", "N / 0"),
    ],
)
def test_normal_forms(text, simple):
    assert print_expr(normal_form(expression(text))) == simple


@pytest.mark.parametrize(
    "text", ["N - 1 - i", "N - N/2", "N - (N + 1)/2", "s - 1 - i % s", "i - i/s*s", "N - min(N, M)", "s*N - N"]
)
def test_provable(text):
    assert Facts(["N", "M"], ["s"], INDICES[:1]).nonnegative(expression(text))


def test_coefficients():
    assert linear(expression("s*(i + 1) - k"), "i") == (polynomial(Var("s")), polynomial(expression("s - k")))
    assert linear(expression("N"), "i") == (polynomial(0), polynomial(Var("N")))
    assert linear(expression("i*i"), "i") is None
    assert linear(expression("i + i/2"), "i") is None


def test_repeated_squaring_stays_small():
    for expr in (build.binary("+", Var("N"), Var("M")), build.const(3)):
        for _ in range(60):
            expr = build.binary("*", expr, expr)
        assert len(polynomial(expr).terms) <= 256
