"""Text to syntax: encodings, literals, precedence and the limits on size."""

import math
import random
import re
import sys
import warnings

import pytest

from tcdsl.check import check
from tcdsl.ir.tensor.printer import print_expr
from tcdsl.parser import decode, parse
from tcdsl.parser.mistakes import RESERVED
from tcdsl.support.errors import Error, LimitError, Source, SourceError
from tcdsl.support.stack import with_deep_stack
from tests.support.cases import CASES
from tests.support.checking import checked

CLEAN = "# copies X\ndef f(float(N) X) -> (Y) {\n  Y(i) = X(i) + 1\n}\n"


def value(text):
    inputs = "float(N) X, float a, float b, float c, bool p, bool q, bool r"
    return checked(f"def f({inputs}) -> (Y) {{ Y = {text} }}").statements[0].value


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("copies", "\u03a3 \u2212 ((("),
        "def f(float(N,) X,) -> (Y,) { Y(i,) = X(i,) + 1; }",
        "def f(float(N) X) -> Y { Y(i) = X(i) + 1 <=> add(X, 1) } # no newline",
    ],
)
def test_spellings_of_one_program(text):
    assert check(parse(decode(text.encode(), "f.tc")), "f") == checked(text) == checked(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_wide_encodings_are_named(encoding):
    with pytest.raises(SourceError, match=encoding[:6].upper()):
        decode(CLEAN.encode(encoding), "f.tc")


def test_a_bad_byte_is_located():
    with pytest.raises(SourceError, match="0xE9") as caught:
        decode(b"\n# caf\xe9", "f.tc")
    assert (caught.value.line, caught.value.column) == (2, 6)


def test_a_file_may_be_empty():
    assert parse(Source("f.tc", " # nothing")).defs == {}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3.", 3.0),
        (".5", 0.5),
        ("3E-5", 3e-5),
        ("1.0f", 1.0),
        ("0x1f", 31),
        ("0x1e5", 485),
        ("010", 10),
        ("-inf", -math.inf),
        ("true", True),
        ("-9223372036854775808", -(2**63)),
        ("18446744073709551615", 2**64 - 1),
    ],
)
def test_literals(text, number):
    assert repr(value(text).value) == repr(number)


@pytest.mark.parametrize(
    ("text", "bracketed"),
    [
        ("a - b - c", "(a - b) - c"),
        ("a + b * c / a", "a + ((b * c) / a)"),
        ("p || q && !r", "p || (q && (!r))"),
        ("p ? a : q ? b : c", "p ? a : (q ? b : c)"),
        ("p || q ? a + b : c", "(p || q) ? (a + b) : c"),
        ("a <= b < c != a", "((a <= b) && (b < c)) && (c != a)"),
        ("-X(0) ?? -a * b", "(-(X(0) ?? (-a))) * b"),
        ("p ?.5 : X.0", "p ? 0.5 : N"),
        ("a() - -b", "a - (-b)"),
    ],
)
def test_precedence(text, bracketed):
    assert value(text) is value(bracketed)


def test_only_reserved_words_are_reserved():
    for word in RESERVED:
        with pytest.raises(SourceError, match=word):
            checked(f"def f(float {word}) -> (Y) {{ Y = 1 }}")
        for name in (f"{word}x", f"{word}_1", f"_{word}", word.upper()):
            assert checked(f"def f(float {name}) -> (Y) {{ Y = {name} }}").parameters[0].name == name


def test_min_and_max_are_also_names():
    text = "def f(float(N) X) -> (max, Y) { min min=! X(i) max=X(0) max max=X(i) Y=min==max where a=1 }"
    statements = checked(text).statements
    assert [s.target for s in statements] == ["min", "max", "max", "Y"]
    assert [s.reduction and s.reduction.value for s in statements] == ["min", None, "max", None]
    assert print_expr(statements[-1].value) == "min == max"


def test_source_size_limit():
    padded = CLEAN + "#" * (2**20 - len(CLEAN))
    assert "f" in parse(decode(padded.encode(), "f.tc")).defs
    with pytest.raises(LimitError, match="1 MiB"):
        decode(padded.encode() + b"#", "f.tc")
    with pytest.raises(LimitError, match="1 MiB"):
        parse(Source("f.tc", padded[:-1] + "\xe9"))


def test_nesting_limit():
    assert value("abs(" * 100 + "a" + ")" * 100).function == "abs"
    with pytest.raises(LimitError, match="100 deep"):
        value("(" * 101 + "a" + ")" * 101)


def test_deep_recursion_is_retried_and_the_limit_restored():
    @with_deep_stack
    def depth(n):
        def down(n):
            return sum(down(n - 1) for _ in "x") + 1 if n else 0

        return down(n)

    limit = sys.getrecursionlimit()
    assert depth(10_000) == 10_000
    with pytest.raises(LimitError, match="too deeply"):
        depth(10**9)
    assert sys.getrecursionlimit() == limit


def mutated_sources(seed, count):
    programs = [re.findall(r"[\w.]+|[-+*=!<>?&|]+|\S", case["source"]) for case in CASES.values()]
    vocabulary = sorted({token for program in programs for token in program} | {"exists", "num", "X.0", "bool"})
    rng = random.Random(seed)
    for _ in range(count):
        tokens = list(rng.choice(programs))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(tokens))
            words = [token for token in tokens if token.isalnum() == tokens[at].isalnum()]
            edits = [
                [],
                [rng.choice(vocabulary)],
                [rng.choice(words)],
                [tokens[at], rng.choice("+-*/%"), rng.choice(words)],
            ]
            tokens[at : at + 1] = rng.choice(edits)
        yield " ".join(tokens)


def test_mutated_sources_check_or_give_a_located_error():
    accepted = 0
    for text in mutated_sources(seed=0, count=1500):
        try:
            with warnings.catch_warnings(action="ignore"):
                checked(text)
            accepted += 1
        except Error as error:
            assert error.line is not None, text
    assert accepted > 30
