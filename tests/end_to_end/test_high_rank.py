"""Tensors of rank up to 64 and statements of up to 128 indices, as tensor networks and quantum circuits have."""

import time

import numpy as np
import pytest

import tcdsl
from tests.support.exporting import export, loaded
from tests.support.high_rank import all_pairs, listed, marginal, some_twos, transpose
from tests.support.sweeps import long, sweep


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("case", "rank", "twos"),
    [
        long(transpose, 64, 5),
        (all_pairs, 64, 3),
        long(marginal, 64, 9),
        long(transpose, 22, 20),
        long(marginal, 22, 20),
    ],
)
def test_values_and_gradients(case, rank, twos, target):
    (f, value, gradient), x = case(rank), some_twos(rank, twos)
    seed = np.random.default_rng(1).uniform(0.5, 1.5, np.shape(value(x)))
    np.testing.assert_allclose(tcdsl.compile(f, x, target=target)(x), value(x), rtol=1e-12)
    backward = tcdsl.compile(tcdsl.grad(f), x, seed, target=target)
    np.testing.assert_allclose(backward(x, seed), gradient(x, seed), rtol=1e-12)


def test_lists_of_rank_64():
    x = some_twos(64, 2)
    f, value, _ = marginal(64)
    np.testing.assert_allclose(f(x.tolist()), value(x), rtol=1e-12)
    with pytest.raises(tcdsl.ShapeError, match="nested more than 64 deep"):
        f([x.tolist()])


@pytest.mark.parametrize(
    ("case", "rank"), sweep([(c, r) for c in (transpose, marginal) for r in (9, 14, 24, 64)], [(marginal, 14)])
)
def test_every_axis_may_be_a_run_time_size(case, rank):
    f, value, _ = case(rank)
    start = time.process_time()
    kernel = tcdsl.compile(f, tcdsl.Spec([tcdsl.Dynamic()] * rank, "float64"))
    assert time.process_time() - start < 30
    longer = some_twos(rank, 3).repeat(37, 0).repeat(19, rank - 1)
    for x in (some_twos(rank, 9), some_twos(rank, 0), longer, longer[:0]):
        np.testing.assert_allclose(kernel(x), value(x), rtol=1e-12)


@pytest.mark.parametrize("rank", [long(12), long(20), long(64)])
def test_shapes_may_change_along_any_axes(rank):
    f, value, _ = transpose(rank)
    for seed in range(6):
        x = some_twos(rank, min(rank // 2, 10), seed)
        np.testing.assert_allclose(f(x), value(x), rtol=1e-12)


def test_einsum_of_a_gate_on_20_qubits():
    state, gate = some_twos(20, 20), some_twos(4, 4)
    after = [{3: 20, 17: 21}.get(axis, axis) for axis in range(20)]
    call = gate, [20, 21, 3, 17], state, range(20), after
    np.testing.assert_allclose(tcdsl.einsum(*call), np.einsum(*call, optimize=True), rtol=1e-12)


def test_pytorch_differentiates_and_batches():
    torch = pytest.importorskip("torch")
    (f, value, gradient), x = transpose(63), some_twos(63, 4)
    tensor = torch.tensor(x, requires_grad=True)
    f(tensor).backward(torch.tensor(value(x)))
    np.testing.assert_allclose(tensor.grad.numpy(), gradient(x, value(x)), rtol=1e-12)
    batched = torch.vmap(f)(torch.tensor(np.stack([x, -x])))
    np.testing.assert_allclose(batched.numpy(), [value(x), value(-x)], rtol=1e-12)


def test_leading_dimensions_count_towards_the_rank():
    f = tcdsl.define("def f(double(...) X) -> (Y) { Y(..., k) = X(...) * k where k in 0:2 }").f
    assert f(np.ones((1,) * 63)).shape == (1,) * 63 + (2,)
    with pytest.raises(tcdsl.LimitError, match="rank 65"):
        f(np.ones((1,) * 64))


def test_complex_numbers_of_rank_64():
    z, indices = some_twos(64, 4) * (1 + 2j), listed("i", range(64))
    f = tcdsl.define(
        f"def f(num({listed('N', range(64))}) Z) -> (Y) {{ Y({indices}) = Z({indices}) * Z({indices}) }}"
    ).f
    np.testing.assert_allclose(f(z.T), (z * z).T, rtol=1e-12)


@pytest.mark.parametrize("dynamic", [long(()), ("--dynamic", "N0,N40")], ids=["fixed", "dynamic"])
def test_export(tmp_path, dynamic):
    (f, value, _), x = transpose(64), some_twos(64, 6)
    sizes = ",".join(f"N{axis}={size}" for axis, size in enumerate(x.shape))
    assert export(tmp_path, f.source, "--size", sizes, *dynamic) == 0
    x = x.repeat(3, 0).repeat(5, 40) if dynamic else x
    y = np.empty(value(x).shape)
    assert loaded(tmp_path, "f")(*((x.shape[0], x.shape[40]) if dynamic else ()), x, y) == 0
    np.testing.assert_allclose(y, value(x), rtol=1e-12)


@pytest.mark.parametrize("tensors", [1, long(2)])
def test_a_failed_check_reports_every_index(tensors):
    reads = [f"X(int(A({listed(name, range(64))})))" for name in "ij"[:tensors]]
    f = tcdsl.define(f"def f(double({listed('N', range(64))}) A, double(M) X) -> (Y) {{ Y +=! {' * '.join(reads)} }}").f
    a = np.arange(2.0).reshape((1,) * 63 + (2,))
    assert f(a, [2, 3]) == 5**tensors
    with pytest.raises(tcdsl.BoundsError, match="63=1"):
        f(a, [2])


def test_tuning():
    (f, value, _), x = transpose(40), np.ones((1,) * 38 + (2, 3))
    np.testing.assert_allclose(tcdsl.autotune(f, x, seconds=0.05)(x), value(x), rtol=1e-12)
