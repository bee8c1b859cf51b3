"""Blocks of pairs: attention in one pass, with a running maximum and without the blocks that a guard rules out."""

import random

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.driver.recipe import Recipe
from tests.support.attentions import (
    arguments,
    assert_like_reference,
    gradient_of,
    small_blocks,
    spoiled,
    variant,
    with_seed,
)
from tests.support.exporting import Status, export, loaded
from tests.support.paths import ROOT
from tests.support.recipes import compiled, following
from tests.support.sweeps import crossed, sweep

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.SourceWarning")  # `h / 2` may reach more heads than Q has

VARIANTS = ROOT / "benchmarks" / "attention_variants.tc"
RUNNING, SKIPPING = "with a running maximum", "skipping those that a guard rules out"


def random_case(seed):
    rng = random.Random(seed)
    source = variant(rng)
    function = tcdsl.define(source).f
    return rng, source, function, following(function, Recipe(small_blocks(rng)))


@pytest.mark.parametrize("seed", sweep(range(150), quick=range(8)))
def test_a_random_variant_on_ordinary_and_spoiled_data(seed):
    rng, source, _, function = random_case(seed)
    args = arguments(source, rng)
    # A sum for each column may turn out to have a narrower range, and is then left alone.
    assert "O(b, h, j" in source or "pairs go in blocks" in tcdsl.compile(function, *args).explain()
    assert_like_reference(function, function, args)
    assert_like_reference(function, function, spoiled(args, rng))


@pytest.mark.parametrize("seed", sweep(range(150, 270), quick=range(150, 155)))
def test_the_gradient_of_a_random_variant(seed):
    rng, source, plain, function = random_case(seed)
    gradient, args = gradient_of(function, source, rng), with_seed(plain, arguments(source, rng), rng)
    assert_like_reference(gradient, gradient, args)


@pytest.mark.parametrize("seed", sweep(range(270, 310), quick=range(270, 272)))
def test_one_kernel_for_all_lengths(seed):
    rng, source, plain, function = random_case(seed)
    function = gradient_of(function, source, rng) if seed % 2 else function

    def at(rows, columns):
        args = arguments(source, random.Random(seed), rows, columns)
        return with_seed(plain, args, rng) if seed % 2 else args

    sizes = {29: Dynamic(16), 31: Dynamic(16), 59: Dynamic(31)}
    kernel = tcdsl.compile(function, *(Spec(tuple(sizes.get(n, n) for n in x.shape), x.dtype.name) for x in at(29, 31)))
    for lengths in (1, 1), (0, 3), (3, 0), (7, 19), (21, 4), (17, 17):
        assert_like_reference(kernel, function, at(*lengths))


def heads(length, size=16, count=2, seed=0):
    return np.random.default_rng(seed).standard_normal((4, count, length, size)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "further", "skips"),
    [("biased", [(4, 2048, 2048)], False), ("alibi", [(4,)], True), ("capped", [], True), ("windowed", [], True)],
)
@pytest.mark.parametrize("target", sweep(["cpu:haswell", "cpu:skylake-avx512", "cpu:neoverse-v1"], ["cpu:haswell"]))
def test_variants_take_one_pass_and_skip_blocks_in_both_directions(name, further, skips, target):
    function, specs = tcdsl.load(VARIANTS)[name], [Spec(s, "float32") for s in [(4, 2048, 64)] * 3 + further]
    forward = tcdsl.compile(function, *specs, target=target)
    backward = tcdsl.compile(tcdsl.grad(function, wrt=["Q", "K", "V"]), *specs, specs[0], target=target)
    assert RUNNING in forward.explain()
    assert "pairs go in blocks" in backward.explain()
    assert (SKIPPING in forward.explain()) == (SKIPPING in backward.explain()) == skips
    assert forward.workspace_bytes < 1 << 20


@pytest.mark.parametrize(("causal", "mask", "scale"), crossed([True, False], [None, "bool", "float"], [None, 3e4]))
def test_the_operator_with_long_keys_and_empty_rows(causal, mask, scale):
    """Under the large scale one score of each row takes all, and a maximum that was off by one ulp would show."""
    q, k, v, seed = (torch.tensor(x[None], requires_grad=True) for x in heads(301))
    keep = torch.rand(301, 301, generator=torch.Generator().manual_seed(1)) < 0.7
    keep[5], keep[:, :130] = False, False
    given = {None: None, "bool": keep, "float": torch.where(keep, 0.5, -torch.inf)}[mask]
    whole = (keep if mask else torch.ones_like(keep)) & (torch.ones_like(keep).tril() if causal else True)
    ours = tcdsl.ops.scaled_dot_product_attention(q, k, v, given, is_causal=causal, scale=scale)
    right = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), whole, scale=scale)
    torch.testing.assert_close(ours.double(), right, rtol=0, atol=0.05 if scale else 1e-5)
    for got, wanted in zip(
        *(torch.autograd.grad(y, [v] if scale else [q, k, v], seed) for y in (ours, right)), strict=True
    ):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0.1 if scale else 2e-5)


def test_a_skipped_infinity_still_spoils_what_it_would_as_written():
    q, k, v, _ = heads(200)
    v[0, 190, 3] = np.inf
    variants = tcdsl.load(VARIANTS)
    assert np.isnan(variants.capped(q, k, v)[0, :190, 3]).all()  # 0 * inf
    assert np.isfinite(variants.windowed(q, k, v)[0, :190]).all()  # a guard leaves the term out
    assert_like_reference(variants.capped, variants.capped, [q, k, v])


def test_rows_with_no_keys_need_no_rerun():
    source = """def f(float(L, E) Q, float(L, E) K, float(L, E) V) -> (O) {
      S(i, j) +=! Q(i, e) * K(j, e)
      Norm(i) logsumexp=! S(i, j) where if j < i - 3
      O(i, e) +=! exp(S(i, j) - Norm(i)) * V(j, e) where if j < i - 3
    }"""
    passes, args = [], list(heads(300)[:3, 0])
    function = following(tcdsl.define(source).f, Recipe(observer=lambda name, _: passes.append(name)))
    assert_like_reference(function, function, args)
    assert passes.count("block_pairs") == 1


@pytest.mark.parametrize("guard", ["where if 0 <= i - j < 40 && Keep(j)", ""])
def test_only_the_blocks_in_doubt_run_again(guard):
    source = f"""def f(float(L, E) Q, float(L, E) K, float(L, E) V, bool(L) Keep) -> (O) {{
      D(i, j) +=! Q(i, e) * K(j, e)
      S(i, j) = {"D(i, j)" if guard else "j <= i && Keep(j) ? D(i, j) : -1e9"}
      Norm(i) logsumexp=! S(i, j) {guard}
      O(i, e) +=! exp(S(i, j) - Norm(i)) * V(j, e) {guard}
    }}"""
    function, args = tcdsl.define(source).f, [*heads(300)[:3, 0], np.arange(300) >= 70]
    assert tcdsl.compile(function, *args).emit("nests").count("again if") == 2
    assert_like_reference(function, function, args)


def test_a_test_of_a_total_sees_its_final_value():
    source = """def f(float(L, E) Q, float(L, E) K, float(L, E) V) -> (O) {
      S(i, j) +=! Q(i, e) * K(j, e)
      Top(i) max=! S(i, j)
      Total(i) +=! exp(S(i, j) - Top(i))
      O(i, e) +=! (Total(i) > 2 ? nan : exp(S(i, j) - Top(i))) * V(j, e)
    }"""
    function = tcdsl.define(source).f
    assert_like_reference(function, function, list(heads(300)[:3, 0]))


@pytest.mark.parametrize("band", ["128 <= i - j < 64", "0 <= i - j < -128"])
def test_the_gradient_of_an_empty_band(band):
    source = f"""def f(float(L, E) Q, float(L, E) K, float(L, E) V) -> (O) {{
      S(i, j) +=! Q(i, e) * K(j, e)
      O(i, e) +=! exp(S(i, j)) * V(j, e) where if {band}
    }}"""
    assert not np.any(tcdsl.grad(tcdsl.define(source).f)(*heads(512)[:, 0]))


def test_a_shift_that_is_no_maximum_of_its_terms_waits_for_all_columns():
    source = """def f(float(L, E) Q, float(L, E) K, float(L, E) V) -> (O) {
      S(i, j) +=! Q(i, e) * K(j, e)
      Top(i) max=! sin(S(i, j))
      O(i, e) +=! exp(S(i, j) - 50 * Top(i)) * V(j, e)
    }"""
    function, args = tcdsl.define(source).f, list(heads(300)[:3, 0])
    assert "in 2 trips along j" in tcdsl.compile(function, *args).explain()
    assert_like_reference(function, function, args)


def test_shifted_exponentials_have_the_usual_bits_down_to_the_subnormals():
    source = """def f(float(L, E) Q, float(S, E) K, float(S) V) -> (O) {
      Sc(i, j) +=! Q(i, e) * K(j, e)
      Top(i) max=! Sc(i, j)
      O(i) +=! exp(Sc(i, j) - Top(i)) * V(j)
    }"""
    powers = np.append(np.linspace(-120, 0, 20_001, dtype=np.float32), np.float32([-1e30, -0.0, -1e-30]))
    args = (
        np.stack([powers, np.ones_like(powers)], 1),
        np.float32([[0, 0], [1, 0], [0, 0], [0, 0]]),
        np.float32([0, 1, 0, 0]),
    )
    kernel = compiled(tcdsl.define(source).f, *args, recipe=Recipe(small_blocks(random.Random(0))))
    assert "low_exp" in kernel.emit("nests")
    np.testing.assert_array_equal(
        kernel(*args), tcdsl.define("def e(float(N) X) -> (Y) { Y(i) = exp(X(i)) }").e(powers)
    )


def test_very_many_keys_are_added_up_in_float64():
    q, k, v = np.zeros((1, 1, 32, 8), np.float32), *np.full((2, 1, 1, 3_000_000, 8), 0.1, np.float32)
    np.testing.assert_allclose(tcdsl.ops.scaled_dot_product_attention(q, k, v), np.float32(0.1), rtol=2e-6)


def test_the_bits_do_not_depend_on_the_threads():
    gradient, results, before = tcdsl.grad(tcdsl.load(VARIANTS).capped), [], tcdsl.get_num_threads()
    try:
        for threads in 1, 3:
            tcdsl.set_num_threads(threads)
            results.append(gradient(*heads(500)))
    finally:
        tcdsl.set_num_threads(before)
    np.testing.assert_array_equal(*results)


def test_an_exported_variant_holds_its_rerun(tmp_path):
    flags = ["--dynamic", "L", "--size", "H=2,L=300,E=16", "--name", "exported"]
    assert export(tmp_path, VARIANTS.read_text(), "capped", *flags) == 0
    kernel = loaded(tmp_path, "exported")

    def run(q, k, v):
        out = np.empty_like(q)
        assert kernel(q.shape[1], q, k, v, out) == Status.OK
        return out

    for length, last in (1, 0), (70, 0), (333, np.inf):
        args = list(heads(length)[:3])
        args[2][1, -1, 0] = last
        assert_like_reference(run, tcdsl.load(VARIANTS).capped, args)


def test_a_guard_waits_for_the_result_of_its_row():
    source = """def f(float(L, E) Q, float(M, E) K) -> (O) {
      S(i, j) +=! Q(i, e) * K(j, e)
      Best(i) argmax=! S(i, j)
      O(i) +=! S(i, j) where if j < Best(i)
    }"""
    function = following(tcdsl.define(source).f, Recipe(small_blocks(random.Random(0))))
    q, k = np.random.default_rng(0).standard_normal((2, 37, 12), np.float32)
    assert "pairs go in blocks" in tcdsl.compile(function, q, k).explain()
    np.testing.assert_allclose(function(q, k), [row[: row.argmax()].sum() for row in q @ k.T], rtol=0, atol=1e-4)
