"""Damaged source is accepted or refused with a tcdsl.Error, and never ends in any other exception.

TCDSL_TEST_MUTANTS sets how many are tried, and TCDSL_TEST_SEED the first seed.
"""

import os
import random
import re

import pytest

import tcdsl
from tests.support.cases import CASES
from tests.support.random_programs import random_case

FIRST = int(os.environ.get("TCDSL_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("TCDSL_TEST_MUTANTS", "3000")))
BATCH = 500

SOURCES = [case["source"] for case in CASES.values()]
TOKEN = re.compile(r"\s+|\d+\.\d*|\w+|[-+*]=!?|[<>=!]=|->|&&|\|\||\?\?|.", re.DOTALL)

# Swapping within a group keeps the syntax valid, so that the checker gets its share of the damage.
GROUPS = [
    ["+", "-", "*", "/", "%", "<", "<=", "==", "!=", ">", ">=", "&&", "||", "??"],
    ["=", "+=", "+=!", "*=", "*=!", "min=", "max=!"],
    ["float", "double", "half", "bfloat16", "int", "int8", "uint64", "bool", "num", "float32", "float64"],
    ["min", "max", "abs", "exp", "pow", "isnan", "detach", "fma", "sign", "bool", "int"],
]
VALUES = ["0", "1", "-1", "2.5", "1e999", "0x7fffffffffffffff", "9" * 30, "inf", "nan", "true", "(1 / 0)", "(1 % 0)"]
DEBRIS = [
    *'(){},:;?.!#\\"\0\n\t\ufeff\u2212\xa0é²\ud800',
    "def",
    "where",
    "in",
    "if",
    "exists",
    "<=>",
    "->",
    ".0",
    "()",
]


def similar(token, tokens, rng):
    for group in GROUPS:
        if token in group:
            return rng.choice(group)
    names = [other for other in tokens if other.isidentifier() and other not in ("def", "where", "in", "if")]
    if not token[:1].isalnum() or not names:
        return token
    name, other = rng.choice(names), rng.choice([*names, *VALUES])
    sign = rng.choice(GROUPS[0])
    return rng.choice(
        [name, name, name, other, f"{token} {sign} {other}", f"{name}({token})", f"{name}.0", f"-{token}"]
    )


def mutant(seed):
    rng = random.Random(seed)
    tokens = TOKEN.findall(rng.choice(SOURCES) if rng.random() < 0.7 else random_case(seed).source)
    for _ in range(rng.choice([1, 1, 1, 2, 2, 4])):
        at = rng.choice([n for n, token in enumerate(tokens) if not token.isspace()] or [0])
        end = at + rng.choice([1, 1, 2, 5, 20])
        match rng.randrange(12):
            case 0:
                tokens[at:end] = [" "]
            case 1:
                tokens[at:end] *= 2
            case 2:
                tokens.insert(at, rng.choice(DEBRIS))
            case 3:
                tokens[at:end] = TOKEN.findall(rng.choice(SOURCES))[at:end] or [" "]
            case _:
                at = rng.choice([n for n, token in enumerate(tokens) if token not in " (),\n"] or [0])
                tokens[at] = similar(tokens[at], tokens, rng)
    return "".join(tokens)


def is_accepted(source):
    try:
        tcdsl.define(source)
    except tcdsl.Error as error:
        assert str(error), source
        return False
    except Exception as error:
        error.add_note(ascii(source))
        raise
    return True


@pytest.mark.filterwarnings("ignore::tcdsl.check.ExtentWarning")
@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_only_our_errors_come_out(first):
    verdicts = {is_accepted(mutant(seed)) for seed in range(first, first + BATCH)}
    assert verdicts == {True, False}
