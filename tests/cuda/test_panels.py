"""Temporaries that dwarf the arguments are computed in panels on a GPU too."""

import itertools
import os
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.arith.extents import Size
from tcdsl.driver.recipe import Recipe
from tcdsl.support.thresholds import Thresholds
from tests.support.pairwise import FORMS, FORMULAS, form, random_arguments
from tests.support.panels import LARGE_CASES, ROWS, TILES, assert_close, bound, random_case
from tests.support.random_sizes import declared
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep
from tests.support.thresholds import with_panels


def reference(function, arguments):
    return tcdsl.compile(function, *arguments, target="reference")(*arguments)


@pytest.mark.parametrize(
    "name, kind, seed",
    sweep(itertools.product(FORMULAS, FORMS[:3], range(2)), [("biased_cross_entropy", "grad", 0)]),
)
def test_panels_keep_the_values(run, name, kind, seed):
    function, inputs = form(name, kind, lambda f: following(f, Recipe([ROWS, TILES][seed])), N=61, M=47, D=9, B=2)
    arguments = random_arguments(inputs, 47, np.random.default_rng(seed))
    assert_close(run(function, *arguments), reference(function, arguments))


@pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")
@pytest.mark.parametrize("seed", sweep(range(int(os.environ.get("TCDSL_TEST_PROGRAMS", "30"))), [1]))
def test_random_tables(run, seed):
    source, function, specs, arguments = random_case(seed, lambda rng, thresholds: Recipe(thresholds))
    found = run(function, *arguments, declared=declared(function, *specs))
    assert_close(found, reference(function, arguments), 1e-9, source)


@pytest.mark.parametrize(
    "name, rows, depth", sweep(itertools.product(["chamfer", "recall"], [2, 16], [3, 19, 800]), [("chamfer", 16, 19)])
)
def test_ties_are_found_in_a_table_that_is_computed_again(run, name, rows, depth):
    """Panels of two rows are too narrow for a matrix product, and the diagonal never is one."""
    recipe = Recipe(replace(with_panels(Thresholds()), panel_rows=rows, pairs_min_points=1 << 60))
    kind = "grad" if name == "chamfer" else "forward"
    function, inputs = form(name, kind, lambda f: following(f, recipe), N=45, M=37, D=depth)
    arguments = random_arguments(inputs, 0, np.random.default_rng(0))
    assert_close(run(function, *arguments), reference(function, arguments))


@pytest.mark.parametrize("type, precision", [("float16", "strict"), ("float32", "fast")])
def test_an_element_equals_itself_where_tensor_cores_could_compute_its_table(run, type, precision):
    source = """def rank(num(N, D) X, num(N, D) Z) -> (R) {
      S(i, j) +=! X(i, d) * Z(j, d)
      R(i) +=! S(i, j) == S(i, i) ? 1 : 0
    }"""
    recipe = Recipe(replace(with_panels(Thresholds()), panel_rows=32, pairs_min_points=1 << 60))
    function = following(tcdsl.define(source).rank, recipe)
    X, Z = np.random.default_rng(0).standard_normal((2, 64, 48)).astype(type)
    with tcdsl.options(precision=precision):
        assert run(function, X, Z).tolist() == [1] * 64


@pytest.mark.parametrize("name, N, M, D, kind", LARGE_CASES)
def test_scratch_memory_is_at_most_eight_times_the_arguments(name, N, M, D, kind, request):
    is_over = (name, M, kind) == ("sinkhorn_loop", 2_000_003, "second")
    request.applymarker(pytest.mark.xfail(is_over, reason="single rows of its many tables take 1.1 times the bound"))
    function, inputs = form(name, kind, N=N, M=M, D=D, B=4)
    call = prepared(function, *(tcdsl.Spec(*each) for each in inputs), target="cuda:sm_90")
    assert call.workspace_bytes <= bound(function, inputs)


def test_a_cheap_table_is_computed_by_each_of_its_readers():
    function, inputs = form("chamfer", "grad", N=20_000, M=20_000, D=3)
    call = prepared(function, *(tcdsl.Spec(*each) for each in inputs), target="cuda")
    assert "panels" not in call.explain() and call.workspace_bytes < 2**21


@pytest.mark.parametrize("name", sweep(FORMULAS, ["chamfer"]))
@pytest.mark.parametrize("kind", sweep(FORMS[:2], ["grad"]))
def test_the_bound_holds_at_all_run_time_sizes(name, kind):
    function, inputs = form(name, kind, N=301, M=302, D=8, B=4)
    specs = [tcdsl.Spec(tuple(tcdsl.Dynamic(n) if n > 300 else n for n in shape), type) for shape, type in inputs]
    call = prepared(function, *specs, target="cuda")
    for N, M in [(300, 300), (3000, 3000), (10**6, 10**6), (50, 3 * 10**6), (3 * 10**6, 50)]:
        sizes = {301: N, 302: M}
        needed = call.at_sizes([sizes[typical] for typical in call.typical]).module().workspace_bytes
        found = needed.at(lambda symbol, sizes=sizes: sizes[symbol.typical]) if isinstance(needed, Size) else needed
        assert found <= bound(function, form(name, kind, N=N, M=M, D=8, B=4)[1]), (N, M)


def test_a_kernel_for_run_time_sizes_leaves_large_calls_to_its_bounded_form(gpu):
    recipe = Recipe(Thresholds(panel_min_bytes=20_000, panel_bytes=8000, pairs_min_points=1 << 60))
    function, inputs = form("chamfer", "forward", lambda f: following(f, recipe), N=20, M=21, D=8)
    kernel = tcdsl.compile(function, *(tcdsl.Spec((tcdsl.Dynamic(n), d), t) for (n, d), t in inputs), target="cuda")
    call = kernel._prepared
    assert "panels" not in kernel.explain() and call.at_sizes([20, 21]) is call
    assert call.at_sizes([250, 230]) is call.bounded
    for N, M in (20, 21), (250, 230):
        X, Z = random_arguments([((N, 8), "float32"), ((M, 8), "float32")], 0, np.random.default_rng(N))
        S = ((X[:, None] - Z) ** 2).sum(2)
        np.testing.assert_allclose(kernel(X, Z), S.min(0).mean() + S.min(1).mean(), rtol=1e-5)
