"""Blocks of pairs on a GPU: attention and its kin in one pass, with no table in the workspace."""

import itertools
import random
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.driver.cuda import CudaCall
from tcdsl.driver.recipe import Recipe
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tcdsl.support.thresholds import Thresholds
from tests.support.attentions import (
    arguments,
    assert_like_reference,
    gradient_of,
    small_blocks,
    spoiled,
    variant,
    with_seed,
)
from tests.support.cuda.disassembly import count, disassembled, main_loop
from tests.support.pairwise import FORMULAS, form, random_arguments
from tests.support.paths import ROOT
from tests.support.random_sizes import declared
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.SourceWarning")  # `h / 2` may reach more heads than Q has

VARIANTS = tcdsl.load(ROOT / "benchmarks" / "attention_variants.tc")
BLOCKS = "pairs go in blocks"
DEPTHS = 9, 12  # a shorter sum is written out, and leaves no table


def in_small_blocks(function, rng):
    blocks = ((rng.choice([2, 3, 8, 32]), rng.choice([2, 5, 8, 32])),)
    return following(function, Recipe(replace(small_blocks(rng), gpu_pairs_blocks=blocks)))


def random_case(seed):
    rng = random.Random(seed)
    source = variant(rng)
    function = tcdsl.define(source).f
    return rng, source, function, in_small_blocks(function, rng)


def explained(function, *args, arch="sm_80"):
    return tcdsl.compile(function, *args, target=f"cuda:{arch}").explain()


@pytest.mark.parametrize("seed", sweep(range(60), quick=[]))
def test_a_random_variant_on_ordinary_and_spoiled_data(run, seed):
    rng, source, _, function = random_case(seed)
    args = arguments(source, rng, depths=DEPTHS)
    assert "O(b, h, j" in source or BLOCKS in explained(function, *args)
    for given in args, spoiled(args, rng), spoiled(args, rng):
        assert_like_reference(lambda *values: run(function, *values), function, given)


@pytest.mark.parametrize("seed", sweep(range(150, 200), quick=[]))
def test_the_gradient_of_a_random_variant(run, seed):
    rng, source, plain, function = random_case(seed)
    gradient, args = gradient_of(function, source, rng), with_seed(plain, arguments(source, rng, depths=DEPTHS), rng)
    assert_like_reference(lambda *values: run(gradient, *values), gradient, args)


@pytest.mark.parametrize("seed", sweep(range(270, 290), quick=[]))
def test_one_kernel_for_all_lengths(run, seed):
    rng, source, plain, function = random_case(seed)
    function = gradient_of(function, source, rng) if seed % 2 else function

    def at(rows, columns):
        args = arguments(source, random.Random(seed), rows, columns, DEPTHS)
        return with_seed(plain, args, rng) if seed % 2 else args

    sizes = {29: Dynamic(16), 31: Dynamic(16), 59: Dynamic(31)}
    specs = [Spec(tuple(sizes.get(n, n) for n in x.shape), x.dtype.name) for x in at(29, 31)]
    signature = declared(function, *specs)
    for lengths in (1, 1), (0, 3), (3, 0), (7, 19), (21, 4), (17, 17):
        assert_like_reference(lambda *values: run(function, *values, declared=signature), function, at(*lengths))


def specs_of(dtype, depth=64, length=4096, heads=8):
    return [Spec((heads, length, depth), dtype)] * 3


@pytest.mark.parametrize("name", sweep(["alibi", "capped", "windowed"], quick=["capped"]))
def test_attention_and_its_gradient_store_no_table(name):
    function, specs = VARIANTS[name], specs_of("float32") + [Spec((8,), "float32")] * (name == "alibi")
    forward = tcdsl.compile(function, *specs, target="cuda:sm_90")
    assert (text := forward.explain()).count(BLOCKS) == 1
    assert "skipping those that a guard rules out" in text
    assert forward.workspace_bytes < 1 << 20
    assert forward.emit("cuda").count("__global__") <= 3  # one more may check a scalar for each head
    backward = tcdsl.compile(tcdsl.grad(function, wrt=["Q", "K", "V"]), *specs, specs[0], target="cuda:sm_90")
    assert backward.emit("cuda").count("__global__") <= 9
    assert backward.workspace_bytes < 3 * 8 * 4096 * 64 * 4


ATTENTION = tcdsl.define("""
def causal(num(H, L, E) Q, num(H, S, E) K, num(H, S, F) V) -> (float(H, L, F) O) {
  Dot(h, i, j) +=! float(1) * Q(h, i, e) * K(h, j, e)
  Score(h, i, j) = j <= i ? Dot(h, i, j) * 0.125 : -inf
  Top(h, i) max=! detach(Score(h, i, j))
  P(h, i, j) = exp(Score(h, i, j) - Top(h, i))
  Total(h, i) +=! P(h, i, j)
  Mixed(h, i, f) +=! P(h, i, j) * V(h, j, f)
  O(h, i, f) = Mixed(h, i, f) / Total(h, i)
}
""").causal
ALWAYS = Recipe(
    Thresholds(pairs_always=True, pairs_min_points=1, pairs_min_side=4, gpu_pairs_blocks=((64, 64), (32, 32)))
)
# What each type and precision multiplies the weights in, and the error that this allows beside the largest result.
ARITHMETICS = {
    ("float32", "strict"): (None, 2e-6),
    ("float32", "fast"): ("TF32\n", 2e-3),
    ("float16", "strict"): ("TF32, as 2 products of parts", 2e-6),
    ("float16", "fast"): ("float16", 1e-3),
    ("bfloat16", "strict"): ("TF32, as 2 products of parts", 2e-6),
    ("bfloat16", "fast"): ("bfloat16", 8e-3),
}


def heads(dtype, rows=70, columns=75, depth=40, width=24):
    values = np.random.default_rng(0)
    shapes = (1, rows, depth), (1, columns, depth), (1, columns, width)
    return [
        values.standard_normal(shape).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype) for shape in shapes
    ]


def by_pytorch(args):
    q, k, v = (torch.tensor(x.astype(np.float64), requires_grad=True) for x in args)
    return (q, k, v), torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.125)


def assert_close(got, wanted, error):
    wanted = wanted.detach().numpy()
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=error * np.abs(wanted).max())


@pytest.mark.parametrize("dtype, precision", sweep(ARITHMETICS, quick=[("float16", "strict")]))
def test_each_arithmetic(run, dtype, precision):
    function, args = following(ATTENTION, ALWAYS), heads(dtype)
    cores, error = ARITHMETICS[dtype, precision]
    with tcdsl.options(precision=precision):
        text = explained(function, *args, arch="sm_90")
        assert f"with V staged; on tensor cores in {cores}" in text if cores else "tensor cores" not in text
        assert_close(run(function, *args, arch="sm_90"), by_pytorch(args)[1], error)
        args[2][0, 60, 3], args[1][0, 68, 0] = np.inf, np.nan
        got, wanted = run(function, *args, arch="sm_90"), tcdsl.compile(function, *args, target="reference")(*args)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=4 * error)


@pytest.mark.parametrize("dtype, precision", sweep(ARITHMETICS, quick=[("float32", "strict")]))
def test_the_gradient_in_each_arithmetic(run, dtype, precision):
    gradient, args = tcdsl.grad(following(ATTENTION, ALWAYS)), heads(dtype, 40, 36, 16, 8)
    (inputs, output), seed = by_pytorch(args), np.random.default_rng(1).standard_normal((1, 40, 8), np.float32)
    error = max(ARITHMETICS[dtype, precision][1], float(ml_dtypes.finfo(args[0].dtype).eps))
    with tcdsl.options(precision=precision):
        assert explained(gradient, *args, seed).count(BLOCKS) == 3
        results = run(gradient, *args, seed)
    for got, wanted in zip(results, torch.autograd.grad(output, inputs, torch.tensor(seed).double()), strict=True):
        assert_close(got, wanted, error)


@pytest.mark.parametrize(
    "arch, dtype, depth, width",
    sweep(
        [
            ("sm_75", "float16", 16, 16),
            ("sm_75", "bfloat16", 16, 16),
            ("sm_80", "float16", 9, 1),
            ("sm_86", "float32", 136, 72),
            ("sm_80", "float64", 16, 8),
        ],
        quick=[],
    ),
)
def test_other_cards_depths_and_layouts(run, arch, dtype, depth, width):
    function, args = following(ATTENTION, ALWAYS), heads(dtype, 33, 70, depth, width)
    assert BLOCKS in explained(function, *args, arch=arch)
    turned = [np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2) for x in args]
    shifted = [np.concatenate([x.ravel()[:1], x[:, ::-1].ravel()])[1:].reshape(x.shape)[:, ::-1] for x in args]
    for given in args, turned, shifted:
        assert_close(run(function, *given, arch=arch), by_pytorch(args)[1], 2e-6)


@pytest.mark.parametrize(
    "name, kind", sweep(itertools.product(FORMULAS, ["forward", "grad", "jvp"]), quick=[("gaussian_sum", "forward")])
)
def test_formulas_of_pairs(run, name, kind):
    function, inputs = form(name, kind, lambda plain: following(plain, ALWAYS), B=2, N=35, M=38, D=9)
    args = random_arguments(inputs, 35, np.random.default_rng(0))
    assert name != "gaussian_sum" or BLOCKS in explained(function, *args)
    assert_like_reference(lambda *values: run(function, *values), function, args)


SCORES = "S(i, j) +=! Q(i, e) * K(j, e)"
ODD_FORMS = {
    "an operand for each block of columns": f"""{SCORES}
      U(i, j) +=! (W(i, 0, e) + float(j / 32)) * K(j, e)
      O(i) +=! exp(S(i, j) / 8) * U(i, j)""",
    "a tropical product": "S(i, j) max=! Q(i, e) + K(j, e)  O(i, e) min=! S(i, j) - K(j, e)",
    "integers": "S(i, j) +=! int(3 * Q(i, e)) * int(3 * K(j, e))  O(i, e) +=! S(i, j) % 5 * int(2 * K(j, e))",
    "the nearest": "S(i, j) +=! abs(Q(i, e) - K(j, e))  O(i) argmin=! S(i, j)",
    "guarded depths": "S(i, j) +=! Q(i, e) * K(j, e) where if e <= i  O(j, e) +=! S(i, j) * Q(i, e) where if e < j",
    "half weights": """S(i, j) +=! float(half(Q(i, e))) * float(half(K(j, e)))
      O(i, e) +=! float(half(int(S(i, j) > 100) + (i + j) % 3)) * float(half(K(j, e)))""",
    "both ways at once": f"{SCORES}  A(i) +=! exp(S(i, j))  B(j) max=! S(i, j)  O +=! A(i) * B(j)",
    "a table of a row's results": f"""{SCORES}  A(i, e) +=! tanh(S(i, j)) * K(j, e)
      O(i) +=! A(i, e) * K(j, e) * tanh(S(i, j))""",
    "a guard on a row's result": f"{SCORES}  A(i) argmax=! S(i, j)  O(i) +=! S(i, j) where if j < A(i)",
    "a loop afterwards": f"""{SCORES}  A(i) logsumexp=! S(i, j)
      float(L) O
      for t in 0:L {{ O(t) = A(t) + (O(t - 1) ?? 0) / 2 }}""",
}


@pytest.mark.parametrize("name", sweep(ODD_FORMS, quick=["a table of a row's results"]))
def test_other_terms_and_reductions(run, name):
    body = ODD_FORMS[name].replace("  O", "\n O").replace("  A", "\n A").replace("  B", "\n B")
    source = f"def f(float(L, E) Q, float(M, E) K, float(L, 3, E) W) -> (O) {{\n {body} \n}}"
    recipe = replace(ALWAYS, thresholds=replace(ALWAYS.thresholds, gpu_pairs_blocks=((32, 32),)))
    function, values = following(tcdsl.define(source).f, recipe), np.random.default_rng(0)
    args = [values.standard_normal(shape, np.float32) for shape in [(37, 12), (96, 12), (37, 3, 12)]]
    assert BLOCKS in explained(function, *args)
    assert_like_reference(lambda *values: run(function, *values), function, args)


@pytest.mark.long
def test_small_weights_are_not_rounded_to_float16(run):
    source = """def f(half(L, E) Q, half(L, E) K, half(L, E) V) -> (float(L, E) O) {
      S(i, j) +=! float(1) * Q(i, e) * K(j, e)
      Top(i) max=! S(i, j)
      O(i, e) +=! exp(S(i, j) - Top(i) - 30) * V(j, e)
    }"""
    function, args = following(tcdsl.define(source).f, ALWAYS), [x[0] for x in heads("float16", 32, 32, 16, 16)]
    with tcdsl.options(precision="fast"):
        assert "tensor cores in TF32" in explained(function, *args)
        assert_close(
            run(function, *args), torch.tensor(tcdsl.compile(function, *args, target="reference")(*args)), 2e-3
        )


@pytest.mark.long
def test_a_maximum_is_found_again_with_the_sides_swapped(run):
    source = """def f(float(L, E) Q, float(M, E) K, half(L, F) A, half(M, F) B) -> (O) {
      S(i, j) +=! Q(i, e) * K(j, e)
      T(i, j) +=! float(1) * A(i, f) * B(j, f)
      O(i) max=! S(i, j) + T(i, j) / 64
    }"""
    gradient = tcdsl.grad(following(tcdsl.define(source).f, ALWAYS), wrt=["Q", "K"])
    args = [x[0] for x in (*heads("float32", 32, 32, 64)[:2], *heads("float16", 32, 32, 16)[:2])]
    args.append(np.random.default_rng(1).standard_normal(32, np.float32))
    assert "32 j by 32 i" in explained(gradient, *args)
    assert_like_reference(lambda *values: run(gradient, *values), gradient, args)


@pytest.mark.long
@pytest.mark.parametrize(
    "count",
    [
        "O(i) +=! exp(S(i, j)) >= exp(Top(i)) ? 1.0 : 0.0",
        "O(i) +=! exp(S(i, j)) - exp(Top(i)) >= 0 ? 1.0 : 0.0",
        "O(i) +=! exp(S(i, j)) / exp(Top(i)) >= 1 ? 1.0 : 0.0",
        "Most(i) max=! exp(S(i, j))\n O(i) = Most(L - 1 - i) == exp(Top(L - 1 - i)) ? 1.0 : 0.0 where i in 0:L",
    ],
    ids=["directly", "by a difference", "by a ratio", "after the blocks"],
)
def test_exponentials_that_are_compared_have_the_same_bits(run, count):
    source = f"""def f(float(L, E) Q, float(M, E) K) -> (O) {{
      S(i, j) +=! Q(i, e) * K(j, e)
      Top(i) max=! S(i, j)
      {count}
    }}"""
    function, args = following(tcdsl.define(source).f, ALWAYS), [x[0] for x in heads("float32", 32, 32, 16)[:2]]
    with tcdsl.options(precision="fast"):
        assert BLOCKS in explained(function, *args)
        np.testing.assert_array_equal(run(function, *args), 1)


@pytest.mark.long
def test_a_score_whose_scale_keeps_it_in_range(run):
    """The scale is applied to the sum, which here overflows without it."""
    source = """def f(float(L, E) Q, float(L, E) K, float(L) V, float t) -> (O) {
      S(i, j) +=! Q(i, e) * t * K(j, e)
      O(i) +=! tanh(S(i, j)) * V(j)
    }"""
    function, (q, k, v) = following(tcdsl.define(source).f, ALWAYS), heads("float32", 32, 32, 16, 1)
    args = [q[0] * np.float32(1e19), k[0] * np.float32(1e19), v[0, :, 0], np.float32(3e-38)]
    assert BLOCKS in explained(function, *args)
    assert_like_reference(lambda *values: run(function, *values), function, args)


@pytest.mark.parametrize(
    "shapes",
    [((32, 1, 64), (32, 8192, 64)), ((1, 64, 64), (1, 65536, 64)), ((2, 128, 64), (2, 128, 64))],
    ids=["decoding", "too few blocks", "a small table"],
)
def test_separate_products_where_one_pass_would_leave_the_card_idle(shapes):
    q, k = (Spec(shape, "float32") for shape in shapes)
    assert BLOCKS not in explained(ATTENTION, q, k, k)


@pytest.mark.parametrize(
    "dtype, depth", sweep([("float16", 256), ("float32", 256), ("float64", 128)], quick=[("float16", 256)])
)
def test_code_for_sm_80_fits_the_shared_memory_of_sm_86(dtype, depth):
    module = prepared(ATTENTION, *specs_of(dtype, depth), target="cuda:sm_80").module()
    assert max(entry.shared_bytes for entry in module.entries) <= 97 * 1024
    assert dtype != "float16" or "const int mate" in module.source


@pytest.mark.parametrize(
    "dtype, precision, depth",
    sweep([(*each, n) for each in ARITHMETICS for n in (64, 128)], quick=[("bfloat16", "fast", 64)]),
)
def test_the_main_loop_is_arithmetic_with_few_barriers_and_no_spills(nvrtc, dtype, precision, depth):
    with tcdsl.options(precision=precision):
        module = prepared(ATTENTION, *specs_of(dtype, depth), target="cuda:sm_90").module()
    lines = disassembled(compile_cuda(module.source, 90).cubin)[module.entries[0].symbol]
    arithmetic = "HMMA" if ARITHMETICS[dtype, precision][0] else "FFMA"
    loop = main_loop(lines, arithmetic)
    assert count(loop, arithmetic) >= len(loop) / (10 if arithmetic == "HMMA" else 2)
    assert 0 < count(loop, "BAR") <= 2
    assert not [line for line in lines if line.startswith(("STL", "LDL"))]


@pytest.mark.long
@pytest.mark.parametrize("shapes", [[(0, 40, 16)] * 3, [(1, 40, 16), (1, 40, 16), (1, 40, 0)]], ids=["heads", "values"])
def test_empty_extents(run, shapes):
    function, args = following(ATTENTION, ALWAYS), [np.ones(shape, np.float32) for shape in shapes]
    gradient = tcdsl.grad(function)
    assert_like_reference(lambda *values: run(function, *values), function, args)
    assert_like_reference(lambda *values: run(gradient, *values), gradient, [*args, args[2]])


@pytest.mark.parametrize("seed", sweep(range(400, 420), quick=[]))
def test_the_gradient_on_spoiled_data(run, seed):
    rng, source, plain, function = random_case(seed)
    gradient = tcdsl.grad(function, wrt=["Q", "K", "V"], of=["O"])
    args = with_seed(plain, arguments(source, rng, depths=DEPTHS), rng)
    rng.choice([args[2], args[-1]]).flat[-1] = np.nan
    assert_like_reference(lambda *values: run(gradient, *values), gradient, args)


@pytest.mark.long
@pytest.mark.parametrize("mask", [None, "bool", "float"])
def test_the_operator_through_autograd(randn, monkeypatch, mask):
    """With grouped heads, and rows that may see no key."""
    q, k, v, seed = randn(1, 18, 230, 8), randn(1, 9, 255, 8), randn(1, 9, 255, 8), randn(1, 18, 230, 8)
    keep, sources, module = randn(230, 255) < 0.5, set(), CudaCall.module
    monkeypatch.setattr(CudaCall, "module", lambda *args, **kw: sources.add((m := module(*args, **kw)).source) or m)
    keep[5] = False
    given = {None: None, "bool": keep, "float": torch.where(keep, 0.5, -torch.inf)}[mask]
    inputs = [x.requires_grad_() for x in (q, k, v)]
    ours = tcdsl.ops.scaled_dot_product_attention(*inputs, given, is_causal=mask is None, enable_gqa=True)
    right = torch.nn.functional.scaled_dot_product_attention(*inputs, given, is_causal=mask is None, enable_gqa=True)
    torch.testing.assert_close(ours, right, rtol=0, atol=1e-5)
    for got, wanted in zip(*(torch.autograd.grad(y, inputs, seed) for y in (ours, right)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=2e-5)
    assert sum("const int mate" in source for source in sources) == 2


@pytest.mark.parametrize("seed", sweep(range(500, 530), quick=[]))
def test_a_random_variant_on_tensor_cores_at_all_lengths(run, seed):
    rng = random.Random(seed)
    scores = "float(half(Q(b, h, i, e))) * float(half(K(b, {}, j, e)))"
    source = variant(rng).replace("double", "float")
    head = next(head for head in ("h", "h / 2", "0") if f"K(b, {head}, j" in source)
    source = re.sub(r"(?<=D\(b, h, i, j\) \+=! ).*(?= where)", scores.format(head), source)
    function = in_small_blocks(tcdsl.define(source).f, rng)

    def at(rows, columns):
        return arguments(source, random.Random(seed), rows, columns, (9, 16))

    sizes = {29: Dynamic(32), 31: Dynamic(32), 59: Dynamic(63)}
    specs = [Spec(tuple(sizes.get(n, n) for n in x.shape), x.dtype.name) for x in at(29, 31)]
    assert "O(b, h, j" in source or "tensor cores in float16" in explained(function, *specs)
    signature = declared(function, *specs)
    for args in at(1, 1), at(3, 0), at(7, 35), at(34, 4), spoiled(at(17, 17), rng):
        assert_like_reference(lambda *values: run(function, *values, declared=signature), function, args)
