"""rms_norm, batch_norm and the cross-entropies against PyTorch, in what its OpInfo samples leave out."""

import math
import random
from functools import partial

import numpy as np
import pytest

import tcdsl
from tcdsl import ops
from tcdsl.tuning.recording import recording
from tests.support.sweeps import long, sweep

torch = pytest.importorskip("torch")

from tests.support.against_torch import DTYPES, assert_both_refuse, compare, draw, order_for, seeds  # noqa: E402

F = torch.nn.functional
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5, equal_nan=True)


def start(seed):
    rng = random.Random(seed)
    dtype = DTYPES[seed % len(DTYPES)]
    return rng, dtype, order_for(rng, dtype)


def classes(rng, count, shape, ignored=-100):
    """The first is never ignored."""
    chosen = [rng.randrange(count) if not n or rng.random() < 0.8 else ignored for n in range(math.prod(shape))]
    return torch.tensor(chosen).reshape(shape)


def step(function, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, draw(random.Random(0), y.shape, y.dtype))


@pytest.mark.parametrize("seed", sweep(seeds(5), quick=[3]))
def test_rms_norm(seed):
    rng, dtype, order = start(seed)
    shape = (rng.randint(1, 3), rng.randint(5, 70))
    x = draw(rng, (rng.randint(1, 9), *shape), dtype) * 300  # whose squares overflow float16
    compare(rng, "rms_norm", x, shape, draw(rng, shape, dtype) if seed % 3 else None, order=order)


@pytest.mark.parametrize("dtype", sweep(DTYPES[::2], quick=[torch.float32]))
def test_the_default_eps_of_rms_norm(dtype):
    x = torch.full((2, 3), 1e-8 if dtype == torch.float64 else 3e-4, dtype=dtype)
    torch.testing.assert_close(ops.rms_norm(x, (3,)), F.rms_norm(x, (3,)))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_takes_a_weight_of_any_float():
    x = torch.arange(6.0).reshape(2, 3)
    for weight in x[1].bfloat16(), x[1].double():
        torch.testing.assert_close(ops.rms_norm(x, (3,), weight), F.rms_norm(x, (3,), weight))


@pytest.mark.parametrize("seed", sweep(seeds(10), quick=[2]))
def test_batch_norm(seed):
    rng, dtype, order = start(seed)
    channels, spatial = rng.randint(1, 19), [rng.randint(1, 6) for _ in range(seed % 4)]
    x = draw(rng, (rng.randint(5, 9), channels, *spatial), dtype, channels_last=seed % 3 == 2) + 3
    mean, variance, weight, bias = (draw(rng, (channels,), dtype) for _ in range(4))
    y = compare(rng, "batch_norm", x, None, None, weight, bias, True, order=order, eps=0.01)
    assert y.stride() == x.stride() or 1 in x.shape
    compare(rng, "batch_norm", x, mean, variance.abs(), weight, None, order=0)


def test_a_layer_of_batch_norm_over_several_steps():
    """Later steps take a shortcut, which has to give the new statistics too."""
    rng, runs = random.Random(0), {}
    batches, weight = [draw(rng, (6, 3, 5)) * 2 + 1 for _ in range(5)], draw(rng, (3,))
    for f in ops, F:
        mean, variance = torch.zeros(3), torch.ones(3)

        def layer(x, w, training, f=f, statistics=(mean, variance)):
            return f.batch_norm(x, *statistics, w, None, training, 0.3)

        runs[f] = [
            (*step(partial(layer, training=training), x, weight), layer(x, weight, training), mean * 1, variance * 1)
            for training in (True, False)
            for x in batches
        ]
    close(runs[ops], runs[F])


def test_statistics_that_require_grad_are_updated_only_without_autograd():
    x, runs = draw(random.Random(0), (6, 3, 5)), []
    for f in ops, F:
        statistics = [torch.ones(3, requires_grad=True) for _ in range(2)]
        with pytest.raises((tcdsl.ArgumentError, RuntimeError), match=r"require grad|not differentiable"):
            f.batch_norm(x, *statistics, training=True)
        with torch.no_grad():
            runs.append([f.batch_norm(x, *statistics, training=True), *statistics])
    close(*runs)


def test_the_statistics_of_numpy_and_jax():
    x = draw(random.Random(0), (6, 3, 5))
    expected = [None, torch.zeros(3), torch.ones(3)]
    expected[0] = F.batch_norm(x, *expected[1:], training=True)
    given = np.array([[0, 1]] * 3, np.float32).T
    returned = ops.batch_norm(x.numpy(), *given, training=True, return_statistics=True)
    assert given.tolist() == [[0] * 3, [1] * 3]
    for found in returned, (ops.batch_norm(x.numpy(), *given, training=True), *given):
        close(list(map(torch.tensor, found)), expected)

    with pytest.raises(tcdsl.ArgumentError, match="must be writable"):
        ops.batch_norm(x.numpy(), given[0], np.broadcast_to(np.float32(1), 3), training=True)
    close(torch.tensor(given[0]), expected[1])

    jax = pytest.importorskip("jax")
    arrays = x.numpy(), jax.numpy.zeros(3), jax.numpy.ones(3)
    train = partial(ops.batch_norm, training=True)
    close([torch.tensor(np.asarray(y)) for y in jax.jit(partial(train, return_statistics=True))(*arrays)], expected)
    for function in train, jax.jit(train):
        with pytest.raises(tcdsl.ArgumentError, match="return_statistics"):
            function(*arrays)


@pytest.mark.parametrize("shape", [(64, 2, 33), long((4096, 2)), long((1, 2, 5000))])
def test_batch_norm_of_a_large_mean_with_a_small_spread(shape):
    x = draw(random.Random(0), shape) + 1e5
    x[0, 0] += 30  # the part that gives the first mean is unlike the rest
    x[:, 1] = 1234.567
    y = ops.batch_norm(x, None, None, training=True)
    close(y[:, 0].double(), F.batch_norm(x.double(), None, None, training=True)[:, 0])
    assert not y[:, 1].any()


@pytest.mark.parametrize("seed", sweep(seeds(15), quick=[8]))
def test_cross_entropy(seed):
    rng, dtype, order = start(seed)
    count, places = rng.choice([2, 5, 21, 130]), [rng.randint(1, 9) for _ in range(rng.randint(0, 2))]
    x = draw(rng, (rng.randint(1, 20), count, *places), dtype, channels_last=rng.random() < 0.5) * 3
    options = {"reduction": ["mean", "sum", "none"][seed % 3], "label_smoothing": rng.choice([0, 0.2, 1])}
    if seed % 4 == 0:
        target = draw(rng, x.shape, dtype).softmax(1)
    else:
        options["ignore_index"] = rng.choice([-100, count, -1])
        target = classes(rng, count, (len(x), *places), options["ignore_index"])
    weight = draw(rng, (count,), dtype).abs() + 0.5 if rng.random() < 0.7 else None

    def reference(x, target, weight, **options):
        """PyTorch has no gradient for the weights of class indices, so those are made probabilities."""
        if target.is_floating_point():
            return F.cross_entropy(x, target, weight, **options)
        counts = target != options["ignore_index"]
        hot = F.one_hot(target * counts, count).movedim(-1, 1).to(x.dtype)
        losses = F.cross_entropy(x, hot, weight, reduction="none", label_smoothing=options["label_smoothing"]) * counts
        total = counts.sum() if weight is None else (weight[target * counts] * counts).sum()
        y = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}[options["reduction"]]
        close(y, F.cross_entropy(x, target, weight if weight is None else weight.detach(), **options))
        return y

    compare(rng, "cross_entropy", x, target, weight, order=order, reference=reference, **options)


@pytest.mark.parametrize("reduction, smoothing", [("mean", 0), long("none", 0), long("sum", 0.1), long("mean", 0.1)])
def test_cross_entropy_at_its_edges(reduction, smoothing):
    inf = math.inf
    x = torch.tensor([[0, -inf, 1], [1e30, 0, -1e30], [2, 1, 0]])
    cases = [
        (x, [0, 2, 1]),
        (x, [1, -100, 1]),
        (x, [-100] * 3),
        (x * math.nan, [0] * 3),
        (x[:0], []),
        (x[:, 2:], [0] * 3),
    ]
    for logits, target in [*cases, (x[2], 1)]:
        options = {"target": torch.tensor(target).long(), "reduction": reduction, "label_smoothing": smoothing}
        close(*[step(partial(f.cross_entropy, **options), logits) for f in (ops, F)])


def test_a_confident_gradient_in_half_precision():
    """The 1 that is taken off the probability must not have been rounded on its own."""
    x, target = torch.tensor([[7.0, 0, 0]] * 3), torch.zeros(3).long()
    found = step(partial(ops.cross_entropy, target=target), x.bfloat16())
    expected = step(partial(F.cross_entropy, target=target), x)
    torch.testing.assert_close([y.float() for y in found], expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_class_that_does_not_exist(label):
    x, target = torch.zeros(3, 3), torch.tensor([0, label, -100])
    for call in partial(ops.cross_entropy, x, target), partial(ops.linear_cross_entropy, x, x, target):
        with pytest.raises(tcdsl.BoundsError, match=f"(?s)Logits.*subscript is {label}"):
            call()


def unfused(x, weight, target, **options):
    return F.cross_entropy(F.linear(x, weight).flatten(0, -2), target.flatten(), **options).reshape(
        target.shape if options.get("reduction") == "none" else ()
    )


@pytest.mark.parametrize("seed", sweep(seeds(10), quick=[0]))
def test_linear_cross_entropy(seed):
    """With few features the logits outgrow the arguments, and a mean's gradient is found in the forward pass."""
    rng, dtype, _ = start(seed)
    count, features, shape = rng.randint(20, 60), [3, 70][seed % 2], (rng.randint(2, 4), rng.randint(5, 11))
    x, weight = draw(rng, (*shape, features), dtype), draw(rng, (count, features), dtype) * features**-0.5
    options = {"reduction": ["mean", "sum", "none"][seed % 3], "order": 2 if dtype.itemsize > 2 else 1}
    compare(rng, "linear_cross_entropy", x, weight, classes(rng, count, shape), reference=unfused, **options)


def test_a_large_seed_rescues_a_gradient_of_float16():
    rng = random.Random(0)
    x, weight, target = draw(rng, (500, 2)).half() * 1e-4, draw(rng, (400, 2)).half(), classes(rng, 400, (500,))
    found = step(lambda w: ops.linear_cross_entropy(x, w, target).float() * 2**14, weight)[1]
    expected = step(lambda w: unfused(x.float(), w, target) * 2**14, weight.float())[1]
    torch.testing.assert_close(found.float(), expected, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize("type, dtype", [("num", torch.complex64), long("float", torch.float32)])
def test_a_complex_loss_has_no_early_gradient(type, dtype):
    loss = tcdsl.define(f"""
    def loss({type}(N, D) X, {type}(C, D) W, complex64(N) Share) -> (Y) {{
      Dot(n, c) +=! X(n, d) * W(c, d)
      Logits(n, c) = real(Dot(n, c))
      Total(n) logsumexp=! Logits(n, c)
      Y +=! Total(n) * Share(n)
    }}""").loss
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(rows, 2, dtype=dtype, generator=generator, requires_grad=True) for rows in (50, 40))
    share, seed = torch.randn(50, dtype=torch.complex64, generator=generator), torch.tensor(0.3 + 2j)
    results = loss(x, w, share), ((x @ w.T).real.logsumexp(1) * share).sum()
    close(*[torch.autograd.grad(y, (x, w), seed) for y in results])


@pytest.mark.parametrize(
    "rows, features, count, reduction",
    [
        (1200, 128, 8009, "mean"),
        long(1200, 128, 8009, "none"),
        long(1500, 300, 16000, "sum"),
        long(9000, 16, 3001, "mean"),
    ],
)
def test_the_logits_are_never_held_whole(rows, features, count, reduction):
    rng, saved = random.Random(0), []
    x, weight, target = draw(rng, (rows, features)), draw(rng, (count, features)) / 9, classes(rng, count, (rows,))
    loss = partial(ops.linear_cross_entropy, target=target, reduction=reduction)
    with tcdsl.options(dynamic=False), recording() as calls:
        loss(x, weight)
        with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y.nbytes) or y, lambda y: y):
            found = step(loss, x, weight)
    assert sum(saved) < 2.1 * (x.nbytes + weight.nbytes)
    assert len(calls) == 3 and all(run.call.workspace_bytes < 0.8 * rows * count * 4 for run in calls.values())
    for ours, theirs in zip(found, step(partial(unfused, target=target, reduction=reduction), x, weight), strict=True):
        close(ours, theirs, atol=1e-5 * float(theirs.detach().abs().max()))


X, W, T = draw(random.Random(1), (12, 9, 2)), draw(random.Random(2), (9, 2)), classes(random.Random(3), 9, (12,))
CALLS = {
    "rms_norm": lambda f, x, w: f.rms_norm(x, (9, 2), w),
    "batch_norm": lambda f, x, w: f.batch_norm(x, None, None, w[:, 0], w[:, 1], training=True),
    "cross_entropy": lambda f, x, w: f.cross_entropy(x[:, :, 0], T, label_smoothing=0.1),
    "linear_cross_entropy": lambda f, x, w: f.linear_cross_entropy(x[:, 0], w, T),
}


@pytest.mark.parametrize("name", sweep(CALLS, quick=["batch_norm"]))
def test_autocast(name):
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = [CALLS[name](f, X.bfloat16(), W) for f in (ops, F)]
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("name", sweep(CALLS, quick=[]))
def test_torch_func(name):
    def results(f):
        def loss(x, w):
            return CALLS[name](f, x, w).sin().sum()

        each = torch.vmap(torch.func.grad(loss, argnums=(0, 1)), in_dims=(0, None))(torch.stack([X, X * X]), W)
        return each, torch.func.jvp(torch.func.grad(loss), (X, W), (X.cos(), W.cos()))

    close(results(ops), results(F), atol=1e-4)


@pytest.mark.long
def test_torch_compile():
    def run(f, wrap):
        statistics = torch.zeros(9), torch.ones(9)

        def loss(x, w):
            x = f.batch_norm(x, *statistics, training=True)
            return sum([call(f, x, w).sin().sum() for name, call in CALLS.items() if name != "batch_norm"])

        function = wrap(loss)
        return step(function, X, W), step(function, X * 2, W), statistics

    close(run(ops, partial(torch.compile, backend="aot_eager", fullgraph=True)), run(F, lambda loss: loss), atol=1e-4)


def z(*shape):
    return torch.zeros(shape)


IDS = torch.tensor([0, 2])


@pytest.mark.parametrize(
    "name, args, options, error, text",
    [
        ("rms_norm", (IDS, (2,)), {}, "ArgumentError", "the input of rms_norm must be"),
        ("batch_norm", (z(3), z(3), z(3)), {}, "ShapeError", r"takes an input \(N, C, \*\)"),
        ("batch_norm", (z(1, 3, 1), z(3), z(3)), {"training": True}, "ShapeError", "more than 1 value"),
        ("batch_norm", (z(2, 3), z(3), z(3)), {"training": True, "eps": 0}, "ShapeError", "eps must be positive"),
        ("batch_norm", (z(2, 3), None, None), {}, "ArgumentError", "evaluation needs running_mean"),
        ("batch_norm", (z(2, 3), z(3), None), {"training": True}, "ArgumentError", "both be None"),
        ("batch_norm", (z(2, 3), z(3), z(4)), {}, "ShapeError", "running_var must have the shape"),
        ("batch_norm", (z(2, 3), z(3), z(3), z(3).double()), {}, "ArgumentError", "weight must be float32"),
        ("cross_entropy", (z(), IDS[0]), {}, "ShapeError", "takes an input"),
        ("cross_entropy", (z(3, 3), IDS), {}, "ShapeError", r"must have the shape \(3,\)"),
        ("cross_entropy", (z(2, 3), z(2)), {}, "ShapeError", "convert it to int64"),
        ("cross_entropy", (z(2, 3), IDS > 0), {}, "ArgumentError", "class indices must be int64"),
        ("cross_entropy", (z(2, 3), IDS, z(2)), {}, "ShapeError", "one for each class"),
        ("cross_entropy", (z(2, 3), IDS, z(3).double()), {}, "ArgumentError", "weight, like the input"),
        ("cross_entropy", (z(2, 3), z(2, 3)), {"ignore_index": 1}, "ArgumentError", "needs a target of class"),
        ("cross_entropy", (z(2, 3), IDS), {"label_smoothing": 1.5}, "ShapeError", "from 0 to 1"),
        ("cross_entropy", (z(2, 3), IDS), {"reduction": "all"}, "ArgumentError", "'mean', 'sum' or 'none'"),
        ("linear_cross_entropy", (z(2, 3), z(4, 2), IDS), {}, "ShapeError", "in_features"),
        ("linear_cross_entropy", (z(2, 3), z(4, 3).double(), IDS), {}, "ArgumentError", "weight, like the input"),
    ],
)
def test_what_pytorch_refuses(name, args, options, error, text):
    assert_both_refuse(name, args, options, error, text)


def test_the_former_names_of_the_reductions():
    for options in {"size_average": False}, {"reduce": False}, {"size_average": True, "reduction": "none"}:
        with pytest.warns(UserWarning, match="size_average"):
            close(*[f.cross_entropy(X[:, :, 0], T, **options) for f in (ops, F)])
