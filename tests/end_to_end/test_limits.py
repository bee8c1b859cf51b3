"""Each limit is refused under a memory cap, and programs just within the limits run and differentiate."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import tcdsl
from tcdsl.check import definition
from tcdsl.parser.skim import skim
from tcdsl.support.errors import Source
from tests.support.cases import CASES
from tests.support.paths import ROOT
from tests.support.sweeps import long, sweep

CAP = 4 << 30

CAPPED = f"""
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP}))
import tcdsl
outcomes = {{}}
for name, source in json.load(sys.stdin).items():
    try:
        tcdsl.define(source).f([1.0, 2.0])
    except (tcdsl.Error, MemoryError) as error:
        outcomes[name] = type(error).__name__, str(error)
print(json.dumps([resource.getrlimit(resource.RLIMIT_AS), outcomes]))
"""


def program(body):
    return f"def f(double(N) X) -> (Y) {{\n{body}\n}}"


def listed(pattern, count, separator=", "):
    return separator.join(pattern.format(n) for n in range(count))


def doubling(levels, call="T = g{0}(X)  Y = g{0}(T)", outputs="Y", base="Y(i) = X(i)"):
    defs = [f"def g{n + 1}(double(N) X) -> ({outputs}) {{ {call.format(n)} }}\n" for n in range(levels)]
    return f"def g0(double(N) X) -> ({outputs}) {{ {base} }}\n" + "".join(defs)


# Over 1,000,000 characters, within every limit.
FILLER = (
    f"def filler(float(N) X) -> (Y) {{\n{listed('T{}(i) = ' + ' + '.join(['X(i)'] * 35), 3980, chr(10))} Y = 0 }}\n"
)

BEYOND = {
    "size": (program("Y = 0") + " " * 2**20, "1 MiB"),
    "brackets": (program(f"Y = {'(' * 101}0{')' * 101}"), "100 deep"),
    "input rank": (f"def f(double({listed('N', 65)}) X) -> (Y) {{ Y = 0 }}", "X has rank 65"),
    "declared rank": (program(f"Y = 0 float({listed('N + 1', 65)},) T"), "T has rank 65"),
    "written rank": (program(f"Y({listed('i', 65)}) +=! X(i)"), "Y has rank 65"),
    "indices": (program(f"Y +=! {listed('X(i{})', 129, '*')}"), "129 indices"),
    "indices in clauses": (
        program(f"Y +=! b where a = {listed('X(i{})', 128, '*')}, b = a, if X(k) > 0"),
        "129 indices",
    ),
    "statements": (program("Y = 0 " * 5001), "5,000 statements"),
    "calls": (doubling(60), "5,000 statements"),
    "calls with two results": (
        doubling(60, "T, U = g{0}(X)  Y, Z = g{0}(T)", "Y, Z", "Y(i) = X(i) Z = 0"),
        "5,000 statements",
    ),
}
LATE = {f"{name}, late": (FILLER + source, cause) for name, (source, cause) in BEYOND.items()}
AT_THE_CALL = {
    "bytes": (program("Y(i, j) = 0.0 where i in 0:N * 1000000000, j in 0:1000000000"), "2^62 bytes"),
    "memory": (program("Y(i) = 0.0 where i in 0:N * 1000000000"), "no memory"),
}
REFUSED = BEYOND | LATE | AT_THE_CALL
QUICK = (*BEYOND, "calls, late", *AT_THE_CALL)  # one process refuses these, and another the rest


@functools.cache
def capped_outcomes(names):
    sources = json.dumps({name: REFUSED[name][0] for name in names})
    done = subprocess.run([sys.executable, "-c", CAPPED], input=sources, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    cap, outcomes = json.loads(done.stdout)
    assert cap == [CAP, CAP]
    return outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize("name", sweep(REFUSED, QUICK))
def test_refused_under_a_memory_cap(name):
    kind, message = capped_outcomes(QUICK if name in QUICK else tuple(LATE))[name]
    assert kind == ("MemoryError" if name == "memory" else "LimitError")
    assert REFUSED[name][1] in message
    assert name == "memory" or "help: " in message


@pytest.mark.parametrize("name", LATE)
def test_a_long_source_is_refused_before_it_is_parsed(name, monkeypatch):
    monkeypatch.delattr("tcdsl.parser._run_parser")
    with pytest.raises(tcdsl.LimitError, match=LATE[name][1]):
        tcdsl.define(LATE[name][0])


@pytest.mark.parametrize(
    "source",
    [
        program(f"Y({listed('i', 64)},) = X(i)"),
        program(f"Y +=! {listed('X(i{})', 128, '*')} * N * 3.e2 * 1.f * 0x1F * X.0 * float(inf)"),
        program(f"Y +=! {listed('X(i{})', 128, '*')}Y max= {listed('X(j{})', 128, '*')};Y min=! X(k)"),
        program(f"Y +=! {listed('X(i{})', 128, '*')} <=> hint(p, q) where unused = r + s"),
        program(f"{listed('s{} = 1', 140, ' ')} Y = {listed('s{}', 140, '+')}"),
        program(f"Y = {listed('a{}', 140, '+')} where {listed('a{} = 1', 140)}"),
        program(f"Y +=! {listed('X(i{})', 128, '*')} double(M) T  T(i) = X(i)  Y += M * {listed('X(i{})', 128, '*')}"),
        f"def g({listed('int a{}', 140)}) -> ({listed('B{}', 140)}) {{ {listed('B{} = a0', 140, ' ')} }}"
        + program(f"{listed('C{}', 140)} = g({listed('N', 140)})  Y = {listed('C{}', 140, '+')}"),
        doubling(6) + f"def f(double(N) g6) -> (Y) {{ {'Y = g6(0) ' * 100} }}",
    ],
    ids=range(9),
)
def test_skimming_refuses_no_program_at_a_limit(source):
    assert "f" in list(tcdsl.define(source))
    skim(Source("f.tc", source))


def test_skimming_accepts_the_worked_examples():
    for case in CASES.values():
        skim(Source("f.tc", case["source"]))


X = np.random.default_rng(0).uniform(0.5, 1.5, 2010)


def sines():
    value, slope = X, 1
    for _ in range(99):
        value, slope = np.sin(value), slope * np.cos(value)
    return program(f"Y(i) = {'sin(' * 99}X(i){')' * 99}"), X, value, lambda seed: seed * slope


def flat_sum(count):
    source = program(f"Y(i) = {listed('{} * X(i)', count, ' + ')}")
    return source, X, sum(range(count)) * X, lambda seed: sum(range(count)) * seed


def shifted_sum(count):
    source, ones = program(f"Y(i) = {listed('X(i + {})', count, ' + ')}"), np.ones(count)
    return source, X, np.convolve(X, ones, "valid"), lambda seed: np.convolve(seed, ones)


def choices(count):
    scale = count * 4 // 5
    factor = np.where(X * scale < count - 1, np.floor(X * scale) + 1, 0)
    arms = listed(f"X(i) * {scale} < {{0}} ? {{0}} * X(i) : ", count, "")
    return program(f"Y(i) = {arms}0"), X, factor * X, lambda seed: factor * seed


def conjunction(count):
    scale = count * 4 // 5
    kept = np.floor(X * scale) >= count
    test = listed(f"floor(X(i) * {scale}) != {{}}", count, " && ")
    return program(f"Y(i) = {test} ? X(i) : 0"), X, kept * X, lambda seed: kept * seed


def assert_runs_and_differentiates(source, x, expected, pullback):
    f = tcdsl.define(source).f
    np.testing.assert_allclose(f(x), expected, rtol=1e-11)
    seed = np.random.default_rng(1).uniform(0.5, 1.5, np.shape(expected))
    np.testing.assert_allclose(tcdsl.grad(f)(x, seed), pullback(seed), rtol=1e-11)


def test_a_program_near_the_limit_on_brackets_runs_and_differentiates():
    assert_runs_and_differentiates(*sines())


@pytest.mark.parametrize(
    ("case", "count"),
    [
        *[(flat_sum, 100), (shifted_sum, 60), (choices, 60), (conjunction, 400)],
        *[long(flat_sum, 2000), long(shifted_sum, 300), long(choices, 500), long(conjunction, 500)],
    ],
)
def test_long_chains_of_operators_run_and_differentiate(case, count):
    """Those of 400 and more are too deep for Python's own limit on recursion."""
    assert_runs_and_differentiates(*case(count))


@pytest.mark.parametrize("link", ["T{0}(i) = T{1}(i)", "T{0} = same(T{1})"])
def test_a_backward_chain_of_widenings_takes_linear_work(link, monkeypatch):
    checked, check_item = [], definition._check_item
    monkeypatch.setattr(definition, "_check_item", lambda *a, **k: checked.append(a[1]) or check_item(*a, **k))
    links = " ".join(link.format(n, n + 1) for n in range(300))
    body = f"{listed('T{}(i) = int(X(i))', 301, ' ')} {links} Y = {listed('T{}(0)', 2, '+')} T300(i) = X(i)"
    f = tcdsl.define("def same(num(N) A) -> (B) { B(i) = A(i) }" + program(body)).f
    assert len(checked) < 5 * 600
    result = tcdsl.compile(f, [1.5], target="reference")([1.5])
    np.testing.assert_array_equal(result, np.float64(2), strict=True)


def test_deeply_nested_minima_and_quotients_in_a_subscript():
    lets = ", ".join(f"a{n + 1} = min(a{n}/2 + {n}, N - 1)" for n in range(60))
    f = tcdsl.define(program(f"Y(i) +=! X(a60 + i) where a0 = k, {lets}, k in 0:3")).f
    x, offsets = X[:130], np.arange(3)
    for n in range(60):
        offsets = np.minimum(offsets // 2 + n, len(x) - 1)
    expected = [x[offsets + i].sum() for i in range(len(x) - offsets.max())]
    np.testing.assert_allclose(f(x), expected, rtol=1e-12)
