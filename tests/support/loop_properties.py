"""What holds of every program with loops, as checks of a back end on random ones. `run` is as in properties.py.

check(17, run)

A seed picks a family of programs and a property from `TURNS`, and then the program.
"""

from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tests.support.defs import as_tuple
from tests.support.properties import (
    assert_same,
    defined,
    gradients_match_finite_differences,
    interpret,
    random_outputs,
    showing,
    tangents_match_finite_differences,
    values_match_the_reference,
)
from tests.support.random_programs.loops import random_program


def loops_equal_their_statements_written_out(case, run, numbers):
    function, arguments = defined(case)
    expected = interpret(tcdsl.define(case.written_out).f, arguments)
    assert_same(interpret(function, arguments), expected, case.family)
    assert_same(run(function, arguments), expected, case.family)


def gradients_equal_those_of_the_statements_written_out(case, run, numbers):
    """Element by element, which a slope along one direction does not show."""
    function, arguments = defined(case)
    varied, seeds = some_inputs_and_seeds(case, function, numbers)
    expected = interpret(tcdsl.grad(tcdsl.define(case.written_out).f, varied), [*arguments, *seeds])
    assert_same(run(tcdsl.grad(function, varied), [*arguments, *seeds]), expected, case.family)


def printed_gradients_match_the_compiled_ones(case, run, numbers):
    function, arguments = defined(case)
    varied, seeds = some_inputs_and_seeds(case, function, numbers)
    gradient = tcdsl.grad(function, varied)
    expected = interpret(tcdsl.define(gradient.source).f_grad, [*arguments, *seeds])
    assert_same(run(gradient, [*arguments, *seeds]), expected, case.family)


def second_derivatives_match_finite_differences(case, run, numbers):
    function, _ = defined(case)
    varied, seeds = some_inputs_and_seeds(case, function, numbers)
    source = tcdsl.grad(function, varied[:2]).source.replace("def f_grad(", "def f(")
    given = case.arguments | {f"seed {n}": seed for n, seed in enumerate(seeds)}
    gradients_match_finite_differences(replace(case, source=source, arguments=given), run, numbers)


def some_inputs_and_seeds(case, function, numbers):
    seeds = [y for y in random_outputs(function, case, numbers) if y.dtype.kind == "f"]
    if not seeds or not case.varied:
        pytest.skip("nothing to differentiate")
    return list(map(str, numbers.permutation(case.varied)[:4])), seeds


class BatchOfTwo:
    """Some of a case's arrays, offsets and positions too, each stacked along a random axis with a second item, which
    has its elements in the opposite order."""

    def __init__(self, case, function, numbers):
        arrays = [name for name, value in case.arguments.items() if np.ndim(value)]
        if not arrays:
            pytest.skip("nothing to batch")
        self._first, self._function = case.arguments, function
        self._names = [name for name in arrays if numbers.random() < 0.5] or arrays[:1]
        second = {name: np.flip(case.arguments[name]).copy() for name in self._names}
        self.axes = tuple(int(numbers.integers(x.ndim + 1)) for x in second.values())
        self.stacks = [np.stack([case.arguments[name], second[name]], self.axes[n]) for n, name in enumerate(second)]
        self.second_arguments = list((case.arguments | second).values())

    def call(self, *items):
        """The function to map over `stacks`."""
        return as_tuple(self._function(*(self._first | dict(zip(self._names, items, strict=True))).values()))


WRITTEN_OUT = loops_equal_their_statements_written_out, gradients_equal_those_of_the_statements_written_out
TURNS = [
    *[("whole", values_match_the_reference)] * 4,
    *[("integer", values_match_the_reference)] * 3,
    ("smooth", values_match_the_reference),
    ("single", values_match_the_reference),
    *[(family, loops_equal_their_statements_written_out) for family in ("whole", "integer", "smooth")],
    *[("smooth", gradients_match_finite_differences)] * 2,
    ("smooth", tangents_match_finite_differences),
    ("smooth", gradients_equal_those_of_the_statements_written_out),
    ("smooth", second_derivatives_match_finite_differences),
    *[("single", printed_gradients_match_the_compiled_ones)] * 2,
]


def turn_of(seed):
    return TURNS[seed % len(TURNS)]


def title(seed):
    family, holds = turn_of(seed)
    return f"{seed}-{family}-{holds.__name__}"


def case_of(seed):
    family, holds = turn_of(seed)
    is_short = holds in (*WRITTEN_OUT, second_derivatives_match_finite_differences)
    program = random_program(seed, family, is_short)
    return replace(program.case(), written_out=program.written_out() if holds in WRITTEN_OUT else None)


def check(seed, run, recipe=None):
    case = replace(case_of(seed), recipe=recipe)
    with showing(seed, case):
        turn_of(seed)[1](case, run, np.random.default_rng(seed))
