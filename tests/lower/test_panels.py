"""Temporaries that dwarf the arguments are computed in panels: memory stays bounded, and values the reference's."""

import itertools
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl.arith.extents import Size
from tcdsl.driver import pipeline
from tcdsl.driver.recipe import Recipe
from tcdsl.runtime import launch
from tcdsl.support.thresholds import Thresholds
from tests.support.pairwise import FORMS, FORMULAS, form, random_arguments
from tests.support.panels import LARGE_CASES, ROWS, TILES, assert_close, bound, random_case
from tests.support.random_plans import small_random_plan
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep
from tests.support.thresholds import with_panels


@pytest.mark.parametrize(
    "name, kind, seed",
    sweep(
        itertools.product(FORMULAS, FORMS[:3], range(2)),
        [("biased_cross_entropy", "grad", 0), ("batched_chamfer", "grad", 1), ("smoothness", "forward", 1)],
    ),
)
def test_panels_keep_the_values(name, kind, seed):
    rng, stages = random.Random(f"{name}{seed}"), {}
    planner = (lambda nest, _: small_random_plan(rng, nest)) if seed else None
    recipe = Recipe([ROWS, TILES][seed], planner, stages.__setitem__)
    function, inputs = form(name, kind, lambda f: following(f, recipe), N=61, M=47, D=3, B=2)
    arguments = random_arguments(inputs, 47, np.random.default_rng(seed))
    assert_close(function(*arguments), tcdsl.compile(function, *arguments, target="reference")(*arguments))
    assert stages["cut_into_panels"] is not stages["whole"], "no panel was cut"


OVER = {("sinkhorn", 2_000_003, "grad"), ("sinkhorn_loop", 2_000_003, "second"), ("scalar_pairs", 3_000_000, "second")}
OVER_REASON = "with millions of columns, single rows of many tables take up to 1.4 times the bound"


@pytest.mark.parametrize("name, N, M, D, kind", LARGE_CASES)
def test_scratch_memory_is_at_most_eight_times_the_arguments(name, N, M, D, kind, request):
    request.applymarker(pytest.mark.xfail((name, M, kind) in OVER, reason=OVER_REASON, strict=True))
    function, inputs = form(name, kind, N=N, M=M, D=D, B=4)
    kernel = prepared(function, *(tcdsl.Spec(*each) for each in inputs)).lower()
    assert kernel.workspace_bytes + 2 * kernel.private_bytes <= bound(function, inputs)


@pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")
@pytest.mark.parametrize("seed", sweep(range(int(os.environ.get("TCDSL_TEST_PROGRAMS", "30"))), [0, 1]))
def test_random_tables(seed):
    def planned(rng, thresholds):
        return Recipe(thresholds, rng.choice([None, lambda nest, _: small_random_plan(rng, nest)]))

    source, function, specs, arguments = random_case(seed, planned)
    expected = tcdsl.compile(function, *arguments, target="reference")(*arguments)
    assert_close(tcdsl.compile(function, *specs)(*arguments), expected, 1e-9, source)


@pytest.mark.parametrize("name, depth", sweep(itertools.product(["chamfer", "recall"], [19, 800]), [("recall", 19)]))
def test_ties_are_found_in_a_table_that_is_computed_again(name, depth):
    """Each pass has another plan, and one point is infinitely far, so that its panel's sums have to run again."""
    rng = random.Random(depth)
    recipe = Recipe(replace(with_panels(Thresholds()), panel_rows=16), lambda nest, _: small_random_plan(rng, nest))
    function, inputs = form(
        name, "grad" if name == "chamfer" else "forward", lambda f: following(f, recipe), N=45, M=37, D=depth
    )
    arguments = random_arguments(inputs, 0, np.random.default_rng(0))
    if name == "recall":
        arguments[0][20], arguments[1], arguments[2] = -np.inf, np.abs(arguments[1]), np.float32(0.3)
    assert_close(function(*arguments), tcdsl.compile(function, *arguments, target="reference")(*arguments))


def test_two_way_chamfer_through_autograd_matches_pytorch_and_has_the_same_bits_on_any_threads():
    torch.manual_seed(0)
    X, Z = ((torch.randn(rows, 3) * 64).round().div(64).requires_grad_() for rows in (1500, 1301))  # with some ties
    S = ((X[:, None] - Z) ** 2).sum(2)
    expected = torch.autograd.grad(S.amin(1).mean() + S.amin(0).mean(), (X, Z), torch.tensor(0.7))
    found, threads = [], tcdsl.get_num_threads()
    try:
        for count in (1, 3):
            tcdsl.set_num_threads(count)
            found.append(torch.autograd.grad(FORMULAS.chamfer(X, Z), (X, Z), torch.tensor(0.7)))
    finally:
        tcdsl.set_num_threads(threads)
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-8)
    assert all(map(torch.equal, *found))


def test_explain_names_the_tables():
    function, inputs = form("chamfer", "grad", N=4096, M=4096, D=3)
    text = prepared(function, *(tcdsl.Spec(*each) for each in inputs)).explain()
    assert "panels: S (64.0 MiB) is never stored whole, and is computed in each of 2 passes" in text


def test_a_failed_check_reports_an_element_of_a_table():
    source = """def f(float(N) X, float(M) Z, float(8) W) -> (Y) {
      S(i, j) +=! X(i) * Z(j + k) where k in 0:2
      Y +=! W(int(S(i, j)))
    }"""
    X, Z, W = np.ones(50, "f4"), np.ones(60, "f4"), np.ones(8, "f4")
    function = following(tcdsl.define(source).f, Recipe(ROWS))
    assert function(X, Z, W) == 50 * 59
    X[31] = 6
    with pytest.raises(tcdsl.BoundsError, match="at i=31, j=0 the subscript is 12"):
        function(X, Z, W)


@pytest.mark.parametrize("name", sweep(FORMULAS, ["chamfer"]))
@pytest.mark.parametrize("kind", sweep(FORMS[:2], ["grad"]))
def test_the_bound_holds_at_all_run_time_sizes(name, kind, request):
    request.applymarker(pytest.mark.xfail((name, kind) == ("pairwise_mlp", "grad"), reason=OVER_REASON, strict=True))
    function, inputs = form(name, kind, N=301, M=302, D=8, B=4)
    specs = [tcdsl.Spec(tuple(tcdsl.Dynamic(n) if n > 300 else n for n in shape), type) for shape, type in inputs]
    kernel = prepared(function, *specs).lower()
    needed = kernel.workspace_bytes + 2 * kernel.private_bytes
    for N, M in [(300, 300), (3000, 3000), (10**6, 10**6), (50, 3 * 10**6), (3 * 10**6, 50)]:
        inputs = form(name, kind, N=N, M=M, D=8, B=4)[1]
        found = (
            needed.at(lambda symbol, N=N, M=M: {301: N, 302: M}[symbol.typical]) if isinstance(needed, Size) else needed
        )
        assert found <= bound(function, inputs), (N, M)


@pytest.mark.parametrize("total", ["Y(j) logsumexp=! S(i, j)", "m(j) max=! S(i, j)  Y(j) +=! exp(S(i, j) - m(j))"])
def test_a_sum_of_exponentials_shares_a_pass_with_its_maximum(total):
    function = tcdsl.define(f"""def f(float(N, D) X, float(M, D) Z, float(N, M) B) -> (Y, top) {{
      S(i, j) +=! X(i, d) * Z(j, d) + B(i, j) / D
      top(i) logsumexp=! S(i, j)
      {total}
    }}""").f
    X, Z, B = random_arguments(
        [((23, 12), "float32"), ((9, 12), "float32"), ((23, 9), "float32")], 0, np.random.default_rng(0)
    )
    B[:, 0], B[:15, 1], B[11, 2], B[7, 3], B[:, 4] = -np.inf, -np.inf, np.inf, np.nan, -1e30
    B[:, 5], B[:, 6] = np.arange(23) * 40 - 1000, np.arange(23) * -40
    kernel = tcdsl.compile(following(function, Recipe(with_panels(Thresholds()))), X, Z, B)
    assert "is never stored whole\n" in kernel.explain()
    np.testing.assert_allclose(
        kernel(X, Z, B)[0], tcdsl.compile(function, X, Z, B, target="reference")(X, Z, B)[0], rtol=1e-3
    )


def test_a_kernel_for_run_time_sizes_leaves_large_calls_to_its_bounded_form(monkeypatch):
    function = tcdsl.define("""def f(float(N) X, float(M) Z) -> (Y) {
      P(i, j) = sigmoid(X(i) - Z(j))
      b(j) max=! P(i, j)
      Y(i) +=! P(i, j) * b(j)
    }""").f
    kernel = tcdsl.compile(function, *[tcdsl.Spec((tcdsl.Dynamic(size),), "float32") for size in (40, 50)])
    assert "panels" not in kernel.explain()
    taken = []
    monkeypatch.setattr(launch, "reserve", lambda size, reserve=launch.reserve: taken.append(size) or reserve(size))
    monkeypatch.setattr(pipeline, "assemble", None)  # both forms are there already
    for N, M in (40, 50), (4000, 3001), (7, 9):
        X, Z = torch.randn(N), torch.randn(M)
        P = (X[:, None] - Z).sigmoid()
        torch.testing.assert_close(kernel(X, Z), P @ P.amax(0), rtol=1e-4, atol=0)
    assert len(taken) == 3 and max(taken) < 2**25
