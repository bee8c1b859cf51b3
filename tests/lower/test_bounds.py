"""The bounds proof, and the checks that it leaves to the kernel."""

import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from tcdsl.arith import integer_sets
from tcdsl.ir.concrete.program import Abort
from tcdsl.ir.tensor.nodes import walk
from tcdsl.support.errors import BoundsError, DivisionError, LimitError
from tests.support.paths import ROOT
from tests.support.specialised import checked, concrete, run_reference, run_specialised

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.arange(8, dtype=np.float32) + 10


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def over(body, output="float(N) Y", P="int"):
    return checked(f"def f(float(N) X, {P}(M) P) -> ({output}) {{\n  {body}\n}}")


@pytest.mark.parametrize(
    "body",
    [
        "Y(i) = X(N - 1 - i)",
        "Y(i) = i > 0 ? X(i - 1) : 0",
        "Y(i) = i == 0 ? 0 : X(i - 1)",
        "Y(i) = i == N - 1 || X(i + 1) > 0 ? 1 : 0",
        "Y(i) = X(i - 1) where if i > 0, if X(i - 1) > 0",
        "Y(i) = X(i + 1) ?? (X(i - 7))",
        "Y(i) = X(i < 4 ? i + 4 : i - 4)",
        "Y(i) = X(abs(i - 3) + 3)",
        "Y(i) = X((i * i) % N)",
        "Y(i) = (i > 2 ? X(i - 1) : 0) + (i == 1 ? X(i - 1) : 0)",
        "Y(i) +=! X(k + 99) where k in 3:3",
        "Y(i) +=! X(i - k) where k in 0:i + 1",
        "Y(i) +=! X(k + 1) where k in 0:i",
        "Y(i) +=! X(2*k) where k in 0:N, if 2*k <= i",
        "Y(i) = N > 99 ? X(99) : 0",
        "Y(i) +=! 0 <= P(m) < N ? X(P(m)) : 0",
        "Y(i) +=! X(min(max(P(m), 0), N - 1))",
        "Y(i) +=! X(P(m) % N)",
        "Y(i) +=! X(P(m)) ?? 0",
        "Y(P(m)) +=! 1 where if P(m) >= 0 && P(m) < N",
        "Y(i) +=! P(m) != 0 ? 7 / P(m) : 0",
        "Y(i) = 7 / (2*i - 7)",
        "Y(i) +=! P(m) > 0 && i > 0 ? X(i - 1) : 0",
    ],
)
def test_proved(body):
    assert concrete(over(body), N=8, M=3).sites == ()


@pytest.mark.parametrize(
    ("body", "good", "bad", "note"),
    [
        ("Y(i) +=! X(P(m))", [0, 7], [1, 8, -1], "at m=1 the subscript is 8;"),
        ("Y(i) +=! X(P(m))", [], [-1], "at m=0 the subscript is -1;"),
        ("Y(i) +=! P(m) >= 0 ? X(P(m)) : 0", [-5, 7], [-5, 9], "at m=1 the subscript is 9;"),
        ("Y(i) +=! P(m) > 0 ? X(i + 1) : 0", [0, 0], [0, 1], "at i=7, m=1 the subscript is 8;"),
        ("Y(i) +=! X(P(P(m)))", [1, 0], [1, 2], "at m=1 the subscript is 2; the size is 2"),
        ("Y(i) +=! X(P(m) + 1) where if P(m) >= 0", [6], [2**31 - 1], "subscript is -2147483648;"),
        ("Y(i) +=! X(P(m)) ?? (X(P(m) - 8))", [3, 15], [3, 16], "at m=1 the subscript is 8;"),
        ("Y(i) +=! X(P(0) + k) where k in -2:i - 7", [2], [1], "at i=6, k=-2 the subscript is -1;"),
        ("Y(i) +=! X(P(0)) * k where k in 0:M - 1", [9], [9, 9], "  the subscript is 9;"),
        ("Y(i) +=! X(P(0)) * k where k in i:M - 1", [9], [9, 9], "at i=0, k=0 the subscript is 9;"),
        ("Y(i) +=! X(m * m) where m in 0:M", [0] * 3, [0] * 4, "at m=3 the subscript is 9;"),
        ("Y(P(m)) +=! 1", [7, 7], [7, 8], "at m=1 the subscript is 8;"),
        ("Y(i) +=! i / P(m)", [1, -2], [1, 0], "at m=1 the divisor P(m) is 0"),
        ("Y(i) +=! X(7 % P(m))", [1, 8], [0], "at m=0 the divisor P(m) is 0"),
    ],
)
def test_checked_as_the_kernel_runs(body, good, bad, note):
    f = over(body)
    np.testing.assert_array_equal(run_specialised(f, X=X, P=ints(*good)), run_reference(f, X=X, P=ints(*good)))
    assert concrete(f, N=8, M=len(bad)).sites
    with pytest.raises(DivisionError if "divisor" in note else BoundsError, match=re.escape(note)):
        run_specialised(f, X=X, P=ints(*bad))


def test_a_uint64_subscript_does_not_wrap():
    with pytest.raises(BoundsError, match=f"past the end(?s:.*)is {2**64 - 1};"):
        run_specialised(over("Y(i) +=! X(P(m))", P="uint64"), X=X, P=ints(2**64 - 1, dtype=np.uint64))


def test_a_byte_fits_a_table_of_256():
    f = over("Y(i) +=! X(P(m))", P="uint8")
    assert [len(concrete(f, N=n, M=3).sites) for n in (256, 255)] == [0, 1]


def test_index_arithmetic_that_overflows_is_not_taken_as_exact():
    f = over("Y(i) = X(i * 0x4000000000000000 / 0x4000000000000000)")
    with pytest.raises(BoundsError, match="at i=2 the subscript is -2;"):
        run_specialised(f, X=X, P=ints())


def test_a_scan_covers_only_the_indices_that_it_needs():
    f = checked("def f(float(V, D) E, int(B) P) -> (Y) { Y(b, d) = E(P(b), d) }")
    scan, abort, _ = concrete(f, V=10, D=64, B=3).steps
    assert [index.name for index in scan.indices] == ["b"]
    assert isinstance(abort, Abort)


def test_a_scan_too_long_to_number():
    f = over("Y(i) +=! X(P(0) + j + k) where j in 0:0x100000000, k in 0:0x100000000")
    with pytest.raises(LimitError):
        concrete(f, N=8, M=1)


def test_sites_pickle():
    [site] = pickle.loads(pickle.dumps(concrete(over("Y(i) +=! X(P(m))"), N=8, M=3).sites))
    assert "at m=2 the subscript is 11;" in str(site([2, 0, 11]))


def test_many_lookups_share_one_scan():
    f = over("Y(i) = " + " + ".join(f"X(P(i + {k}))" for k in range(2000)))
    assert len(concrete(f, N=8, M=2007).steps) == 3
    P = np.zeros(2007, np.int32)
    P[1500] = 8
    with pytest.raises(BoundsError, match=r"X\(P\(i \+ 1500\)\) reads"):
        run_specialised(f, X=X, P=P)


def test_paths_through_shared_lets_stay_small():
    lets = ", ".join(f"t{n + 1} = X(i) > {n} ? t{n} : (X(i) < -{n} ? t{n} * 2 : 0)" for n in range(60))
    scan = concrete(over(f"Y(i) = t60 where t0 = X(P(i)), {lets}"), N=8, M=8).steps[0]
    assert sum(1 for _ in walk(*scan.guards)) < 2000


def test_a_question_too_hard_for_isl_is_left_to_the_kernel(monkeypatch):
    f = over("Y(i) = X(i + 1)")
    with pytest.raises(BoundsError) as proved:
        concrete(f, N=8, M=0)
    monkeypatch.setattr(integer_sets, "_MAX_OPERATIONS", 5)
    assert concrete(f, N=8, M=0).sites
    with pytest.raises(BoundsError) as ran:
        run_specialised(f, X=X, P=ints())
    assert str(ran.value) == str(proved.value)


WITHOUT_ISL = """
import sys
from tests.support.specialised import checked, concrete
from tcdsl.transforms.derivatives import gradient_source

conv = checked('''def f(float(N, C, L) X, float(M, C, K) W, int s, int p, int d)
    -> (float(N, M, (L + 2*p - d*(K - 1) - 1) / s + 1) Y) {
  Y(n, m, i) +=! (X(n, c, s*i + d*k - p) ?? 0) * W(m, c, k) }''')
pool = checked('''def f(float(N) X, int M) -> (float(M) Y) {
  Y(o) +=! X(k) / (hi - lo) where lo = o*N / M, hi = ((o + 1)*N + M - 1) / M, k in lo:hi }''')
for f in conv, checked(gradient_source(conv, ("X", "W"), ("Y",))):
    for s in 1, 2, 3:
        assert not concrete(f, N=2, C=3, L=20, M=4, K=3, s=s, p=1, d=2).sites
for f in pool, checked(gradient_source(pool, ("X",), ("Y",))):
    assert not concrete(f, N=23, M=7).sites
by_hand = checked(open("tests/cases/border_guards.tc").read())
assert not concrete(by_hand, N=2, C=3, H=9, W=8, M=4, KH=3, KW=2, OH=7, OW=7).sites
assert "islpy" not in sys.modules
"""


def test_convolutions_and_their_gradients_do_not_need_isl():
    subprocess.run([sys.executable, "-c", WITHOUT_ISL], cwd=ROOT, check=True)


def random_term(rng, names, depth):
    """Text that means the same in .tc and, with // for /, in Python."""
    if depth == 0:
        return rng.choice([*names, *names, str(rng.randint(0, 4))])
    a, b = (random_term(rng, names, rng.randrange(depth)) for _ in range(2))
    c = rng.choice([2, 3, -2])
    forms = [f"{a} + {b}", f"{a} - {b}", f"{c} * {a}", f"{a} / {c}", f"{a} % {c}", f"abs({a})"]
    return f"({rng.choice([*forms, *forms[:2], f'min({a}, {b})', f'max({a}, {b})'])})"


def random_condition(rng, subscript, size):
    def comparison():
        op = rng.choice(["<", "<=", ">", ">=", "==", "!="])
        return f"{random_term(rng, 'ij', 1)} {op} {random_term(rng, 'ij', 1)}"

    nearly_right = [
        f"{subscript} >= {rng.choice([0, 0, -1])}",
        f"{subscript} < {size + rng.choice([0, 0, 1])}",
    ]
    others = [comparison(), f"({comparison()} || {comparison()})", f"!({comparison()} && {comparison()})"]
    return " && ".join(rng.sample([*nearly_right, rng.choice(others)], rng.randint(1, 3)))


def in_python(text):
    for old, new in [("/", "//"), ("&&", "and"), ("||", "or"), ("!(", "not (")]:
        text = text.replace(old, new)
    code = compile(text, "<term>", "eval")
    return lambda **point: eval(code, point)


@pytest.mark.parametrize("seed", range(4))
def test_proof_agrees_with_enumeration(seed):
    rng = random.Random(seed)
    outcomes = set()
    for _ in range(60):
        size, subscript = rng.randint(0, 6), random_term(rng, "ij", 3)
        guard = random_condition(rng, subscript, size)
        start, stop = random_term(rng, "i", rng.randint(0, 1)), random_term(rng, "i", 2) + " + 2"
        source = f"S +=! X({subscript}) + i + j where i in -2:5, j in {start}:{stop}, if {guard}"
        start_at, stop_at, holds, value = map(in_python, (start, stop, guard, subscript))
        points = [{"i": i, "j": j} for i in range(-2, 5) for j in range(start_at(i=i), stop_at(i=i))]
        failing = [point for point in points if holds(**point) and not 0 <= value(**point) < size]
        outcomes.add(bool(failing))
        if not failing:
            assert not concrete(over(source, "S"), N=size, M=0).sites, source
            continue
        with pytest.raises(BoundsError) as raised:
            concrete(over(source, "S"), N=size, M=0)
        named, found = re.search(r"\n  (.*)the subscript is (-?\d+)", str(raised.value)).groups()
        shown = {name: int(number) for name, number in re.findall(r"(\w)=(-?\d+)", named)}
        assert any(shown.items() <= p.items() and value(**p) == int(found) for p in failing), source
    assert outcomes == {True, False}


@pytest.mark.parametrize("seed", range(4))
def test_run_time_checks_agree_with_the_interpreter(seed):
    rng = random.Random(seed)
    outcomes = set()
    for _ in range(40):
        a, b = (random_term(rng, ["i", "j", "P(j)", "(i * j)", "(4 / P(j))"], 2) for _ in range(2))
        first, second = random_condition(rng, a, 8), random_condition(rng, b, 8)
        value = f"({first} ? X({a}) : 1) * ({second} ? X({b}) + X({a} % 8) : 2)"
        f = over(f"Y(i) +=! {value} where j in 0:M, if j >= 0")
        P = ints(*(rng.choice([-3, 0, 1, 2, 5, 9, 2**31 - 1]) for _ in range(2)))
        results = []
        for run in (run_reference, run_specialised):
            try:
                results.append(run(f, X=X, P=P)[0].tolist())
            except (BoundsError, DivisionError):
                results.append("error")
        assert results[0] == results[1], f.statements[0].span.text
        outcomes.add(results[0] == "error")
    assert outcomes == {True, False}


def test_the_style_guides_example():
    source = "def blur(float(N) X, float(K) W) -> (Y) {\nY(i) +=! X(i + k) * W(k) where i in 0:N\n}"
    with pytest.raises(BoundsError) as raised:
        concrete(checked(source, "blur.tc"), N=8, K=3)
    assert str(raised.value).splitlines() == [
        "blur.tc:2:10: X(i + k) reads past the end of X",
        "    Y(i) +=! X(i + k) * W(k) where i in 0:N",
        "             ^^^^^^^^",
        "  at i=6, k=2 the subscript is 8; the size is 8",
        "  help: drop the range of i to have it inferred, or pad with X(i + k) ?? 0",
    ]


@pytest.mark.parametrize(
    ("statement", "remedy"),
    [
        ("Y(i) = X(i + 2) where i in 0:N, if i < N - 1", "tighten the condition"),
        ("Y(i) = i > 0 ? X(i - 2) : 0 where i in 0:N", "tighten the condition"),
        ("Y(i) = X(i - 1) where i in 0:N", "narrow the range of i"),
        ("Y(i) +=! X(i + 1) where i in 0:N, k in 0:3, if k != 1", "drop the range of i"),
    ],
)
def test_dropping_a_range_is_advised_only_where_inference_would_use_the_subscript(statement, remedy):
    with pytest.raises(BoundsError, match=f"help: {remedy}"):
        concrete(checked(f"def f(float(N) X) -> (Y) {{ {statement} }}"), N=8)


ERRORS = {
    "before_the_start": "Y(i) = X(i - 1)",
    "dimension": "T(a, b) = X(a) * X(b)\n  Y(i) = T(i, N-i)",
    "write": "Y(2*i) = X(i)",
    "lookup": "Y(i) +=! X(P(m))",
    "scatter": "Y(P(m)) +=! X(m) where m in 0:M",
    "division": "Y(i) = N / (i - 3)",
    "division_by_data": "Y(i) +=! i % P(m)",
    "division_in_a_range": "Y(i) +=! X(k) where k in 0:N / i",
}


@pytest.mark.parametrize("name", ERRORS)
def test_messages(name, golden):
    with pytest.raises(DivisionError if "division" in name else BoundsError) as raised:
        run_specialised(over(ERRORS[name]), X=X, P=ints(1, 0, 12))
    golden(f"errors/bounds_{name}.txt", f"{raised.value}\n")
