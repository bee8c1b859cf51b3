"""Printed IR is tidy, and parses back to the same IR."""

import warnings

import pytest

from tcdsl.check import check
from tcdsl.ir.tensor.printer import WIDTH, print_def, print_expr
from tcdsl.parser import parse
from tcdsl.support.errors import Source
from tests.support.cases import CASES
from tests.support.paths import ROOT

SOURCES = {
    **{name: case["source"] for name, case in CASES.items() if "error" not in case},
    **{path.name: path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("*/*.tc"))},
}


def checked(text):
    with warnings.catch_warnings(action="ignore"):
        file = parse(Source("<test>", text))
        return [check(file, name) for name in file.defs]


def meaning(definition):
    """All but the order of independent indices, which nothing depends on."""
    statements = [
        (s.target, s.subscripts, s.reduction, s.reset, set(s.indices), s.guards, s.value) for s in definition.statements
    ]
    return definition.parameters, definition.outputs, definition.tensors, statements


def with_body(body):
    return checked(f"def f(float(N) X, float a, float b, float c, bool p, bool q) -> (Y) {{ {body} }}")[0]


@pytest.mark.parametrize("name", SOURCES)
def test_print_then_parse_gives_the_same_ir(name):
    for definition in checked(SOURCES[name]):
        text = print_def(definition)
        assert meaning(checked(text)[0]) == meaning(definition), text


@pytest.mark.parametrize(
    "text",
    [
        "a - b - c",
        "a - (b - c)",
        "a + (b + c)",
        "a / (b * c) + -a * b",
        "-(a * b) - -(-c)",
        "p ? a : q ? b : c",
        "p ? (q ? a : b) : c",
        "(p ? p : q) ? a : b",
        "p && 0 <= i < N || !q",
        "(p || q) && !(a < b)",
        "(a < b) == (b < c)",
        "a < b && c < b",
        "(X(2*i - 1) ?? -inf) * (X(i) ?? (a + b))",
        "X(i) ?? (X(0))",
        "X((i + 1) / 2 * 2 % N)",
        "double(a) + pow(b, 1e-05) + nan",
    ],
)
def test_brackets_are_only_where_needed(text):
    definition = with_body(f"Y(i) = {text} where i in 0:N")
    assert print_expr(definition.statements[0].value) == text


@pytest.mark.parametrize("rule", ["{0} * {0}", "sin({0})", "a - ({0} + b)", "p ? {0} : a", "{0} + a"])
def test_deep_and_shared_expressions_stay_small_and_parse(rule):
    lets = ", ".join(f"x{n + 1} = {rule.format(f'x{n}')}" for n in range(300))
    definition = with_body(f"Y(t1) = x300 where x0 = X(t1), {lets}")
    text = print_def(definition)
    assert len(text) < 40 * 300
    assert max(map(len, text.splitlines())) <= WIDTH
    assert meaning(checked(text)[0]) == meaning(definition)


def test_ranges_that_a_declaration_implies_are_left_out():
    source = "def f(float(N, K) X) -> (float(N) Y) {\n  Y(i) +=! X(i, k) where k in 0:K\n}\n"
    assert print_def(checked(source)[0]) == source
