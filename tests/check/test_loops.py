"""What the checker makes of loops, ranges from data and solved sizes, and what it warns of."""

import tomllib
import warnings
from dataclasses import replace

import pytest

import tcdsl
from tcdsl.api.program import library_names
from tcdsl.arith.sizes import bind_sizes
from tcdsl.check import ExtentWarning, check
from tcdsl.ir.tensor.bodies import assigned_part, loops_in
from tcdsl.ir.tensor.printer import print_def, print_expr
from tcdsl.ir.tensor.verify import verify
from tcdsl.ir.types import Type
from tcdsl.parser import parse
from tcdsl.parser.skim import skim
from tcdsl.support.errors import CompilerBug, Source
from tcdsl.transforms.halves import widen_half_temporaries
from tests.support.checking import checked, ranges, requirements
from tests.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("error::tcdsl.SourceWarning")

HEAD = "def f(float(T) X, float(T, T) A, int(T + 1) S) -> (float(T) Y)"


def body(text):
    return checked(f"{HEAD} {{ {text} }}")


def test_printing_and_checking_again_gives_the_same_def():
    cases = tomllib.loads((ROOT / "tests/cases/loops.toml").read_text()).values()
    texts = [case["source"] for case in cases if case.get("error") != "SourceError"]
    texts.append((ROOT / "benchmarks/recurrences.tc").read_text())
    texts.append(f"{HEAD} {{ for t in 0:T {{ float(T) Z  for s in 0:t {{ Z(s) +=! A(s, k) }}  Y(t) max=! Z(k) }} }}")
    for text in texts:
        file = parse(Source("f.tc", text))
        skim(file.source)
        for name in file.defs:
            assert checked(print_def(check(file, name))) == check(file, name)


def test_a_loop_knows_its_locals_and_which_resets_keep_the_rest():
    definition = body("for t in 0:T { Z +=! X(k)  for s in 0:t { W +=! A(s, k)  Z max=! W * X(k) }  Y(t) +=! Z }")
    assert [loop.locals for loop in loops_in(definition.body)] == [("Z",), ("W",)]
    assert [statement.keeps_rest for statement in definition.statements] == [False, False, True, True]


def test_the_assigned_part_has_no_reduced_index():
    (statement,) = body("for t in 0:T { Y(i) +=! A(i, k) where if i > t && k < i && X(i) > 0, if k > 0 }").statements
    indices, guards = assigned_part(statement)
    assert [index.name for index in indices] == ["i"]
    assert list(map(print_expr, guards)) == ["i > t", "X(i) > 0"]


def test_two_loops_have_their_own_locals_of_one_name():
    definition = body("for t in 0:T { G(i) = S(i)  Y(t) = G(t) }  for t in 0:T { G = X(t)  Y(t) += G }")
    assert {name: (t.type.value, len(t.shape)) for name, t in definition.tensors.items()} == {
        "G_1": ("int32", 1),
        "Y": ("float32", 1),
        "G": ("float32", 0),
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("for t in 0:T { Y(t) +=! X(t + k) }", "k in -t:T - t"),
        ("for t in 0:T { Y(t) +=! A(t, k) * Y(k) where if k < t }", "k in 0:T"),
        ("Z(i) +=! X(e) where e in S(i):S(i + 1)  Y(i) = Z(i)", "i in 0:T, e in S(i):S(i + 1)"),
        ("Z +=! X(e + k) * A(0, k) where e in S(0):S(1)  Y(i) = Z", "e in S(0):S(1), k in 0:T"),
    ],
)
def test_ranges(text, expected):
    assert ranges(body(text).statements[0]) == expected


def test_a_condition_on_the_variable_is_required_of_every_turn():
    definition = checked("def f(float(N) X, int n) -> (float(N) Y) { for t in n:9 { Y(t*i) = X(i) } }")
    for n in (1, 9):
        assert bind_sizes(definition, {"X": (20,)}, {"n": n}) == {"n": n, "N": 20}
    with pytest.raises(tcdsl.ShapeError, match="two points may write"):
        bind_sizes(definition, {"X": (20,)}, {"n": 0})


def test_a_row_of_a_ragged_array_has_one_writer_for_each_element():
    text = (
        "def f(int(N + 1) S, float(E) V, int W) -> (float(N, W) Y) { Y(i, e - S(i)) = V(e) where e in S(i):S(i + 1) }"
    )
    assert requirements(checked(text)) == []
    with pytest.raises(tcdsl.SourceError, match="two points may write"):
        checked(text.replace("e - S(i)", "(e - S(i)) / 2"))


def test_scalars_in_the_bounds_of_a_loop_are_static():
    definition = checked(
        "def f(float(N) X, int n, int lag, int k) -> (float(N) Y) { for t in 0:n { Y(t) = t < k ? Y(t - lag) : X(t) } }"
    )
    assert [p.name for p in definition.parameters if p.static] == ["n", "lag"]


@pytest.mark.parametrize(
    ("text", "type"),
    [
        ("Y = 0  B = 0  C = 0  for t in 0:N { Y = B  B = C  C = D(t) }", "float64"),
        ("Y = 0  for t in 0:N { L = 0  M = L  L = D(t)  Y += M }", "float64"),
        ("for t in 0:N { L = D(t) }  Y = 0  for t in 0:N { L = I(t)  Y max= L }", "int8"),
        ("Y logsumexp=! I(i)", "float64"),
        ("Y logsumexp=! H(i)", "float16"),
        ("Y argmin=! H(i)", "int64"),
        ("int P  P argmax=! D(i)  Y = P", "int32"),
    ],
)
def test_types(text, type):
    assert checked(f"def f(double(N) D, int8(N) I, half(N) H) -> (Y) {{ {text} }}").tensors["Y"].type.value == type


def test_a_half_temporary_that_picks_from_a_wide_one_in_the_next_turn_is_wide():
    definition = checked(
        "def f(half(N) X) -> (Y) { A = X(0)  B = X(0)  C = X(0)  L logsumexp=! X(i)"
        "  for t in 0:N { A = B  B = B * X(t)  C max= X(t) }  Y = A + C + L }"
    )
    wide = [name for name, t in widen_half_temporaries(definition).tensors.items() if t.type is Type.FLOAT32]
    assert wide == ["A", "B", "L"]


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("for = 1  Y = for", "for Y"),
        ("for = 1  Y = for  for t in 0:N { Y += for }", "for Y Y"),
        ("A = 1\nfor(i) = X(i)\nY = for(0)", "A for Y"),
        ("for = 1  Y = for # t in\n t = 2", "for Y t"),
        ("Y = 0  for # a comment\n t # another\n in 0:N { Y += X(t) }", "Y Y"),
        ("Y = 0  for for in 0:N { Y += X(for) }", "Y Y"),
        ("Y = 0  for reversed in reversed(0:N) { for t in reversed:N { Y += X(t) } }", "Y Y"),
        ("A = 1  logsumexp=A  argmax=!true  Y = X(0) argmin=3", "A logsumexp argmax Y argmin"),
        ("float logsumexp logsumexp=2  Y logsumexp=! X(argmax) * logsumexp", "logsumexp Y"),
        ("Y +=! while where while = X(for), for in 0:N", "Y"),
    ],
)
def test_the_new_words_are_still_names(text, targets):
    assert [s.target for s in checked(f"def f(float(N) X) -> (Y) {{ {text} }}").statements] == targets.split()


def nested(depth, inside):
    return "".join(f"for t{n} in 0:2 {{ " for n in range(depth)) + inside + " }" * depth


def test_the_depth_of_loops_is_limited():
    assert len(list(loops_in(body(nested(16, "Y(0) = X(t15)")).body))) == 16
    callee = f"def g(float(T) X) -> (float(T) Y) {{ {nested(9, 'Y(0) = X(0)')} }}\n"
    for text in (nested(17, "Y(0) = 1"), nested(3000, "Y(0) = 1"), nested(8, "Y = g(X)")):
        with pytest.raises(tcdsl.LimitError, match="loops are nested more than 16 deep"):
            checked(f"{callee}{HEAD} {{ {text} }}")


def test_skimming_counts_the_statements_in_and_after_loops():
    with pytest.raises(tcdsl.LimitError, match="more than 5,000 statements"):
        skim(Source("f.tc", f"{HEAD} {{ {'for t in 0:T { Y(t) = X(t) } ' * 5001} }}"))
    skim(Source("f.tc", f"{HEAD} {{ {'for t in reversed(0:T) { Y(t) logsumexp=! X(k) } ' * 5000} }}"))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"locals": ()}, "carries Z"),
        ({"locals": ("Z", "Y")}, "also an output"),
        ({"index": body("for s in 0:T { Y(s) = 1 }").body[0].index}, "t has no range"),
    ],
)
def test_the_verifier_knows_loops(change, fault):
    definition = body("for t in 0:T { Z +=! X(k)  Y(t) = Z }")
    with pytest.raises(CompilerBug, match=fault):
        verify(replace(definition, body=(replace(definition.body[0], **change),)))


def warnings_of(text):
    with warnings.catch_warnings(record=True, action="always") as caught:
        tcdsl.define(f"{HEAD} {{\n  Y(t) = X(t)  Z(i, j) = A(i, j)\n  {text}\n}}", "f.tc")
    return caught


def test_warnings(golden):
    texts = ["Y(t) += Y(t - 1) * Y(t - 2)", "Y(t) = X(t) + 0.9 * (Y(t + 1) ?? 0)", "Y(t + 1) max= Y(t)"]
    texts += ["Z(i, j) += min(Z(i - 1, j - 1), Z(i - 1, j + 1))", "Z(i, j) += A(j, k) * Z(i - 1, k)"]
    texts += ["for t in T:0 { Y(t) = 1 }", "for t in T - 1:-1 { Y(t) = 1 }"]
    found = list(map(warnings_of, texts))
    assert all([each.category for each in caught] == [tcdsl.SourceWarning] for caught in found)
    golden("errors/warnings.txt", "\n".join(f"{caught[0].message}\n" for caught in found))


@pytest.mark.parametrize(
    "text",
    [
        "Y(t) = Y(t - 1) + Y(t + 1)",
        "Y(t) = Y(t) * Y(T - 1 - t)",
        "Y(t) = Y((t + 1) % T)",
        "Y(t) += Y(t + T / 2) where t in 0:T / 2",
        "Y(t) += Y(t + 4) where t in 0:4",
        "Y(2*t) += Y(2*t + 1)",
        "Y(t) +=! X(k) * Y(t + k - 1) where k in 0:3, t in 1:T - 1",
        "Y(t) += A(k, t) * Y(k) where k in t + 1:T",
        "Z(3, j) += Z(2, j)",
        "Z(3, j) += Z(2, j - 1)",
        "W(t) = Y(t + 1)",
        "for s in 0:T { Y(t) += Y(t - 1) }",
        "for s in -T:0 { Y(s + T) = 1 }",
        "W(i) = (S(i + 1) - S(i)) * X(i)",
    ],
)
def test_usual_code_has_no_warning(text):
    assert warnings_of(text) == []


@pytest.mark.parametrize(
    ("update", "head"),
    [
        ("Y(t) += Y(t - delay) ?? 0", "for t in 0:T"),
        ("Y(t) += X(k) * (Y(t - k) ?? 0) where k in 1:T", "for t in 0:T"),
        ("Y(t) += X(k) * (Y(t + 1 + k*delay) ?? 0)", "for t in reversed(0:T)"),
    ],
)
def test_a_shift_need_not_be_a_number(update, head):
    with pytest.warns(tcdsl.SourceWarning, match="reads the old Y") as caught:
        tcdsl.define(f"def f(float(T) X, int delay) -> (Y) {{ Y(t) = X(t)  {update} }}")
    assert head in str(caught[0].message)


def test_the_library_has_no_warning():
    assert issubclass(ExtentWarning, tcdsl.SourceWarning)
    for name in library_names():
        assert len(tcdsl.load(ROOT / "library" / f"{name}.tc"))
