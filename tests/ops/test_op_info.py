"""Operators on PyTorch's own OpInfo samples and error inputs. All are in this file, as `op_db` is slow to import."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest

import tcdsl
from tcdsl import ops
from tests.support.sweeps import long

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from tests.support.against_torch import assert_near, draw, is_float  # noqa: E402

F = torch.nn.functional


@dataclass(frozen=True)
class Row:
    """An operator that has the same name in `torch.nn.functional`."""

    quick: tuple[int, ...]  # the samples that `make test` runs; each of them compiles two kernels
    fixed: tuple[int, ...] = ()  # the positions of floating arguments that get no gradient
    takes: Callable[..., bool] = lambda *args, **kwargs: True  # whether a sample is within what we offer
    order: int = 2  # of the gradients in float64; in other types it is 1
    prepare: Callable = lambda x: x  # of the first argument, as a step that the gradients go through too


def is_plain_linear_loss(x, weight, target, /, **options):
    return weight.ndim == 2 and not target.is_floating_point() and set(options) <= {"reduction", "ignore_index"}


ROWS = {
    "rms_norm": Row(quick=(0,)),
    "batch_norm": Row(quick=(0, 3), fixed=(1, 2)),
    "cross_entropy": Row(quick=(4, 17), fixed=(1,)),
    "linear_cross_entropy": Row(quick=(0,), takes=is_plain_linear_loss),
    "grid_sample": Row(quick=(), takes=lambda x, *_, **options: x.ndim == 4, order=1),
    "ctc_loss": Row(quick=(), order=1, prepare=lambda x: x.log_softmax(2)),
    "scaled_dot_product_attention": Row(quick=(), takes=lambda *_, dropout_p=0, **options: dropout_p == 0, order=1),
}


def op_info(name):
    with torch.backends.__allow_nonbracketed_mutation():  # or the import would stop later tests from setting flags
        from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == f"nn.functional.{name}" and not op.variant_test_name)


def samples_of(name, dtype):
    torch.manual_seed(0)
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in op_info(name).sample_inputs("cpu", dtype)]
    return [(args, kwargs) for args, kwargs in calls if ROWS[name].takes(*args, **kwargs)]


def results(function, args, kwargs, row, order, dtype):
    """On copies of the arguments in `dtype`: the result, its gradients, and the arguments as the call left them."""
    rng, given = random.Random(0), next(x.dtype for x in args if is_float(x))
    args = [x.detach().to(dtype, copy=True) if is_float(x) else x for x in args]
    kwargs = {name: x.to(dtype) if is_float(x) else x for name, x in kwargs.items()}
    inputs = [x.requires_grad_() for n, x in enumerate(args) if is_float(x) and n not in row.fixed]
    found = latest = [function(row.prepare(args[0]), *args[1:], **kwargs)]
    for _ in range(order):
        if varying := [(y * draw(rng, y.shape, given).to(dtype)).sum() for y in latest if y.requires_grad]:
            latest = torch.autograd.grad(sum(varying), inputs, create_graph=True, materialize_grads=True)
        else:
            latest = [torch.zeros_like(x) for x in inputs]
        found = [*found, *latest]
    return [x.detach() for x in [*found, *filter(is_float, args)]]


def check(name, args, kwargs, dtype):
    row = ROWS[name]
    order = row.order if dtype == torch.float64 else 1
    found = results(getattr(ops, name), args, kwargs, row, order, dtype)
    expected = results(getattr(F, name), args, kwargs, row, order, torch.float64)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        assert_near(ours, theirs, dtype)


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.quick])
def test_some_samples(name):
    samples = samples_of(name, torch.float32)
    for number in ROWS[name].quick:
        check(name, *samples[number], torch.float32)


@pytest.mark.parametrize(
    "name, dtype", [long(name, dtype) for name in ROWS for dtype in ("float32", "float64", "bfloat16", "float16")]
)
def test_every_sample(name, dtype):
    dtype = getattr(torch, dtype)
    if dtype not in op_info(name).supported_dtypes("cpu"):
        pytest.skip(f"PyTorch has no {name} of {dtype}")
    samples = samples_of(name, dtype)
    assert samples
    for args, kwargs in samples:
        check(name, args, kwargs, dtype)


def test_error_inputs():
    count = 0
    for name, row in ROWS.items():
        for error in op_info(name).error_inputs("cpu") if op_info(name).error_inputs_func else ():
            sample = error.sample_input
            if not sample.kwargs or row.takes(sample.input, *sample.args, **sample.kwargs):
                count += 1
                with pytest.raises((tcdsl.ShapeError, tcdsl.ArgumentError)):
                    getattr(ops, name)(sample.input, *sample.args, **sample.kwargs)
    assert count >= 7
