"""`...` in calls from Python and other defs, in derivatives, in PyTorch, on the command line and in random defs."""

import pickle
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.cli import main
from tcdsl.ir.tensor.printer import print_def
from tcdsl.transforms.batching import with_batch
from tests.support import loop_properties
from tests.support.checking import checked
from tests.support.defs import as_tuple, define, last_def
from tests.support.exporting import export, loaded
from tests.support.properties import assert_same, interpret, run_on, seeds_to_try, showing
from tests.support.random_programs import random_case
from tests.support.sweeps import sweep

RMS = """def rms(num(..., D) X, num(D) G) -> (Y) {
  S(...) +=! X(..., d) * X(..., d)
  Y(..., d) = G(d) * X(..., d) * rsqrt(S(...) / D)
}
"""
rms = tcdsl.define(RMS).rms
add = define("def f(double(...) A, double(...) B) -> (Y, Total) { Y(...) = A(...) + B(...)  Total +=! Y(...) }")
LEADING = [(), (3,), (2, 3), (2, 1, 3), (2, 0), (0,)]
numbers = np.random.default_rng(0)


def plain_rms(x, gain):
    return gain * x / (x * x).mean(-1, keepdims=True) ** 0.5


def arguments(leading):
    return numbers.normal(size=(*leading, 5)), numbers.normal(size=5)


def torch_gradients(x, gain, seed):
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, gain)]
    return [each.numpy() for each in torch.autograd.grad(plain_rms(*leaves), leaves, torch.tensor(seed))]


@pytest.mark.parametrize("leading", LEADING, ids=str)
def test_values_and_derivatives(leading):
    x, gain = arguments(leading)
    seed = numbers.normal(size=x.shape)
    y, pullback = tcdsl.vjp(rms, x, gain)
    for result in (rms(x, gain), y):
        np.testing.assert_allclose(result, plain_rms(x, gain), strict=True)
    expected = torch_gradients(x, gain, seed)
    for gradients in (tcdsl.grad(rms)(x, gain, seed), pullback(seed)):
        for found, wanted in zip(gradients, expected, strict=True):
            np.testing.assert_allclose(found, wanted, strict=True)
    np.testing.assert_allclose(tcdsl.jvp(rms, "G")(x, gain, gain), y, strict=True)


def test_one_kernel_serves_every_rank():
    f = tcdsl.define(RMS).rms
    for leading in (6,), (2, 3), (3, 1, 2):
        f(*arguments(leading))
    assert f.kernel_count == 1


def test_strides_that_do_not_merge():
    x, gain = arguments((4, 3))
    for view in x.swapaxes(0, 1), x[::-1], x[:, :2], np.broadcast_to(x[0], x.shape):
        np.testing.assert_allclose(rms(view, gain), plain_rms(view, gain))


def test_numbers_and_lists():
    assert add(1, np.float64(2)) == (3, 3)
    assert add([[1], [2]], np.ones((2, 1)))[0].tolist() == [[2], [3]]
    assert add([[], []], [[], []])[0].shape == (2, 0)
    assert define("def f(num(...) A) -> (Y) { Y(...) = A(...) }")(np.int8(3)).dtype == np.int8


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_out_is_written_and_returned(convert, is_swapped):
    f = define("def f(double(..., D) X) -> (Y, Total) { Y(...) += X(..., d)  Total +=! X(..., d) }")
    x, start = numbers.normal(size=(2, 3, 4)), numbers.normal(size=(2, 3))
    out = convert(np.array(start, order="F" if is_swapped else "C"))
    y, total = f(convert(x), out=(out, None))
    assert y is out
    np.testing.assert_allclose(np.asarray(out), start + x.sum(-1))
    np.testing.assert_allclose(float(total), x.sum())


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_out_that_is_copied_is_checked_as_it_was_given(convert):
    f = define("def f(double(..., D) X) -> (Y, Z) { Y(..., d) = X(..., d)  Z(d) +=! X(..., d) }")
    x, out = convert(np.ones((2, 3, 4))), np.zeros((3, 2, 4)).swapaxes(0, 1)
    with pytest.raises(tcdsl.ArgumentError, match="for Y and Z share elements"):
        f(x, out=(convert(out), convert(out[1, 2])))
    with pytest.raises(tcdsl.ArgumentError, match="has elements that share memory"):
        f(x, out=(convert(np.lib.stride_tricks.as_strided(out, strides=(0, 32, 8))), None))
    with pytest.raises(tcdsl.ArgumentError, match=re.escape("pass a float64 array of the shape (..., 4)")):
        f(x, out=(convert(out.astype(np.float32)), None))
    assert not out.any()


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_faults_name_it_as_it_was_written(target):
    f, values = define("def f(int(...) A) -> (Y) { Y(...) = 6 / A(...) }"), np.int32([[1, 2], [0, 3]])
    with pytest.raises(tcdsl.DivisionError, match=r"(?s)at \.\.\.=2 .*dimensions \(2, 2\) count here as one") as caught:
        tcdsl.compile(f, values, target=target)(values)
    assert not re.search(r"\blead\b", str(caught.value))


def test_a_kernel_is_fixed_to_the_product():
    x, gain = arguments((2, 3))
    kernel = pickle.loads(pickle.dumps(tcdsl.compile(rms, x, gain)))
    np.testing.assert_allclose(kernel(x.reshape(3, 2, 5), gain), plain_rms(x, gain).reshape(3, 2, 5))
    with pytest.raises(tcdsl.ShapeError, match=r"leading dimensions \(1, 3\) count here as one, of size 3"):
        kernel(x[:1], gain)


def test_a_dynamic_factor_makes_the_product_dynamic():
    kernel = tcdsl.compile(rms, tcdsl.Spec((2, tcdsl.Dynamic(8), 5), "float64"), tcdsl.Spec(5, "float64"))
    assert "...=Dynamic(16)" in repr(kernel)
    for leading in LEADING:
        x, gain = arguments(leading)
        np.testing.assert_allclose(kernel(x, gain), plain_rms(x, gain), strict=True)


def test_pytorch():
    x, gain = (torch.tensor(a, requires_grad=True) for a in arguments((2, 3)))
    assert torch.autograd.gradcheck(rms, (x, gain), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(rms, (x, gain), fast_mode=True)
    gains = torch.randn(3, 5, dtype=torch.float64)
    torch.testing.assert_close(torch.vmap(rms, (1, 0), 1)(x, gains), plain_rms(x, gains))
    torch.testing.assert_close(torch.vmap(rms, (None, 0))(x, gains), plain_rms(x, gains[:, None, None]))
    compiled = torch.compile(lambda x, gain: rms(x, gain).relu_(), backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x, gain), plain_rms(x, gain).relu())


@pytest.mark.parametrize("weight", [2.0, np.array(2.0)], ids=["number", "array"])
def test_torch_compile_reads_values_that_are_no_tensors(weight):
    f = define("def f(num(..., D) X, num(...) W) -> (Y) { Y(...) +=! X(..., d) * W(...) }")
    compiled = torch.compile(lambda x: f(x, weight), backend="eager", fullgraph=True)
    assert compiled(torch.ones(4, dtype=torch.float64)) == 8


@pytest.mark.parametrize("dimensions", ["D", "A, D", "A, B, C, D", "..., D", "..., C, D"])
def test_a_def_passes_any_rank(dimensions):
    f = last_def(RMS + f"def f(double({dimensions}) X, double(D) G) -> (Y) {{ Y = rms(X, G) }}")
    x, gain = arguments((2, 3, 4)[: 3 if "." in dimensions else dimensions.count(",")])
    np.testing.assert_allclose(f(x, gain), plain_rms(x, gain), strict=True)
    np.testing.assert_allclose(tcdsl.grad(f, "X")(x, gain, x * x), torch_gradients(x, gain, x * x)[0], strict=True)


def test_positions_count_in_row_major_order():
    source = """def g(double(..., D) X) -> (Y, Mean) {
      Y(r, d) = X(r, d) * r where r in 0:X.0
      Mean(d) +=! X(..., d) / X.0
    }
    def f(double(A, B, D) X) -> (Y, Mean) { Y, Mean = g(X) }
    def top(double(...) X) -> (P) { P argmax=! X(...) }"""
    program, x = tcdsl.define(source), numbers.normal(size=(2, 3, 4))
    for y, mean in program.g(x), program.f(x):
        np.testing.assert_allclose(y, x * np.arange(6).reshape(2, 3, 1))
        np.testing.assert_allclose(mean, x.mean((0, 1)))
    assert program.top(x) == x.argmax()


def test_gradients_that_number_the_rows():
    f = define("def f(double(..., D) X) -> (P) { P(d) *=! X(..., d) }")
    x, seed = numbers.normal(size=(2, 3, 4)), numbers.normal(size=4)
    np.testing.assert_allclose(tcdsl.grad(f)(x, seed), seed * x.prod((0, 1)) / x)


def test_the_gradient_is_written_with_it():
    assert "d_G(d) +=! d_Y(..., d)" in tcdsl.grad(rms).source
    text = print_def(routine_of(rms).definition)
    assert "S(...) +=! X(..., d) * X(..., d) where d in 0:D" in text
    assert print_def(checked(text)) == text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Y(..., d) = X(d, ...)", "only first in a list"),
        ("Y(...) = exp(...)", "only first in a list"),
        ("Y(...) = ... + 1", "only first in a list"),
        ("float(D, ...) T  T(d, e) = 0  Y = T(0, 0)", "only first in a list"),
        ("Y(d) = X(..., d)", "the index ... is not on the left"),
        ("Y(i, d) = X(i, d)", "X starts with `...`, but has the index i in that place"),
        ("Y(d) = X(d)", "where its `...` counts as one"),
        ("Y(...) = G(...)", "G has no `...` among its dimensions"),
    ],
)
def test_misplaced(body, message):
    with pytest.raises(tcdsl.SourceError, match=re.escape(message)):
        define(f"def f(float(..., D) X, float(D) G) -> (Y) {{ {body} }}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(float(N) X) -> (Y) { Y(...) = X(...) }", "no input has it"),
        ("def f(float(N) X) -> (float(...) Y) { Y(i) = X(i) }", "no input has it"),
        (RMS + "def f(float a, float(D) G) -> (Y) { Y = rms(a, G) }", "has rank 1, but a has rank 0"),
        (
            "def g(float(...) X) -> (P) { P argmax=! X(...) } def f(float(N, M) X) -> (P) { P = g(X) }",
            "g numbers the rows of its `...`",
        ),
    ],
)
def test_refused_defs(source, message):
    with pytest.raises(tcdsl.SourceError, match=re.escape(message)):
        tcdsl.define(source)


def test_refused_calls():
    x, gain = arguments((2, 3))
    for call, message in [
        (lambda: add(np.ones((2, 3)), np.ones(6)), "`...` is (2, 3) in A, but (6,) in B"),
        (lambda: tcdsl.compile(rms, x, gain[1:]), "(2, 3) count here as one"),
        (lambda: tcdsl.vjp(rms, x, gain[1:]), "(2, 3) count here as one"),
        (lambda: rms(1.0, gain), "X must have rank 1 or more"),
        (lambda: rms(x, gain, out=np.empty((3, 2, 5))), "needs (2, 3) for its `...`"),
        (lambda: tcdsl.vjp(rms, x, gain)[1](x.reshape(3, 2, 5)), "`...` is (2, 3) in X, but (3, 2) in d_Y"),
    ]:
        with pytest.raises(tcdsl.ShapeError, match=re.escape(message)):
            call()
    for call, message in [
        (lambda: rms(None, gain), "must be a NumPy array"),
        (lambda: rms(np.ma.masked_less(x, 0), gain), "masked array"),
        (lambda: rms(torch.ones(2, 3, 5).to_sparse(), torch.ones(5)), "must be a dense one"),
        (lambda: rms(x, gain, out=np.broadcast_to(x[0], x.shape)), "share memory"),
    ]:
        with pytest.raises(tcdsl.ArgumentError, match=message):
            call()


def test_the_command_line(tmp_path):
    x, gain = arguments((2, 3))
    assert export(tmp_path, RMS, "--size", "D=5", "--dynamic", "...", "--dtype", "double") == 0
    y = np.empty_like(x)
    assert loaded(tmp_path, "rms")(6, x, gain, y) == 0
    np.testing.assert_allclose(y, plain_rms(x, gain))
    np.savez(tmp_path / "in.npz", X=x, G=gain)
    files = [str(tmp_path / name) for name in ("source.tc", "in.npz", "y.npy")]
    assert main(["run", *files[:2], "--size", "...=6", "-o", files[2]]) == 0
    np.testing.assert_allclose(np.load(files[2]), plain_rms(x, gain), strict=True)


def with_ellipsis(definition, inputs):
    """The text of a def that does the same for each item of some inputs."""
    batched = with_batch(definition, inputs)
    first = next(p for p in batched.parameters if p.name in inputs)
    size, text = first.shape[0].name, print_def(batched)
    item = next(s for s in batched.statements if s.target in batched.outputs).subscripts[0].name
    text = re.sub(
        rf"\s+where {item} in 0:{size}(?=\s*\n\s*[^\s,])(?!,)|\b{item} in 0:{size},\s+|,\s+{item} in 0:{size}", "", text
    )
    return re.sub(rf"\b({item}|{size})\b", "...", text)


SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=2)


@pytest.mark.filterwarnings("ignore::tcdsl.SourceWarning")
@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[3:9]))
def test_a_random_def_equals_its_calls_item_by_item(seed):
    rng = random.Random(seed)
    case = loop_properties.case_of(seed) if seed % 4 == 3 else random_case(seed, rng.choice(["whole", "integer"]))
    original = define(case.source)
    definition = routine_of(original).definition
    arrays = [p.name for p in definition.parameters if p.shape]
    if not arrays or routine_of(original).accumulates:
        pytest.skip("it takes no array, or needs out=")
    inputs, leading = rng.sample(arrays, rng.randint(1, len(arrays))), rng.choice([(), (2,), (2, 1, 2)])
    items = [
        case.arguments | {name: np.roll(case.arguments[name], n) for name in inputs if name in case.varied}
        for n in range(int(np.prod(leading)))
    ]
    each = [interpret(original, list(item.values())) for item in items]
    if any(isinstance(results, type) for results in each):
        pytest.skip("an item has a fault")

    def stacked(values):
        return np.stack(values).reshape((*leading, *np.shape(values[0])))

    given = case.arguments | {name: stacked([item[name] for item in items]) for name in inputs}
    text = with_ellipsis(definition, inputs)
    # The caller names each leading dimension.
    head = text[: text.index("->")].replace("def f(", "def caller(")
    names = "".join(f"L{axis}_, " for axis in range(len(leading)))
    outputs = ", ".join(definition.outputs)
    text += f"{head.replace('..., ', names)} -> ({outputs}) {{ {outputs} = f({', '.join(case.arguments)}) }}"
    with showing(seed, replace(case, source=text, arguments=given)):
        program, expected = tcdsl.define(text), [stacked(results) for results in zip(*each, strict=True)]
        assert_same(as_tuple(run_on("cpu", program.f, list(given.values()))), expected, case.family)
        assert_same(interpret(program.caller, list(given.values())), expected, case.family)
        varied = [name for name in inputs if name in case.varied and given[name].dtype.kind == "f"]
        floating = [n for n, y in enumerate(expected) if y.dtype.kind not in "biu"]
        if varied and floating:
            backward = tcdsl.grad(original, varied)
            pairs = zip(items, each, strict=True)
            gradients = [interpret(backward, [*item.values(), *(ys[n] for n in floating)]) for item, ys in pairs]
            found = interpret(tcdsl.grad(program.f, varied), [*given.values(), *(expected[n] for n in floating)])
            assert_same(found, [stacked(results) for results in zip(*gradients, strict=True)], "single")
