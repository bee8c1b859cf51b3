"""Arrays at any byte address are used in place."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch

import tcdsl
from tcdsl.runtime.launch import LoadedKernel

PROGRAM = tcdsl.define("""
def product(num(N, K) A, num(K, M) B) -> (Y) { Y(n, m) +=! A(n, k) * B(k, m) }
def mixed(num(N) X, int64(N) P) -> (Y) { Y(i) = X(P(i)) + (X(2 * i - 1) ?? (X(0))) where i in 0:N }
def tally(int(N) P, float(N) X, int B) -> (float(B) H) { H(P(i)) += X(i) }
""")
RANDOM = np.random.default_rng(0)


def moved(array, offset):
    result = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + offset, np.uint8), offset)
    result[...] = array
    return result


def small_integers(*shape, dtype="float32"):
    return RANDOM.integers(0, 9, shape).astype(dtype)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def addresses(monkeypatch):
    """What the latest kernel was given."""
    latest, run = [], LoadedKernel.run

    def noted(kernel, *given):
        latest[:] = given
        return run(kernel, *given)

    monkeypatch.setattr(LoadedKernel, "run", noted)
    return latest


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64", "int16", "uint32", "int64"])
def test_masked_strided_and_gathered_accesses(dtype, addresses):
    x, p = small_integers(37, dtype=dtype), RANDOM.permutation(37)
    expected = x[p] + np.array([x[2 * i - 1] if 0 < i < 19 else x[0] for i in range(37)])
    for offset in 0, 1, 2, 7:
        X, P = moved(x, offset), moved(p, offset)
        np.testing.assert_array_equal(PROGRAM.mixed(X, P), expected)
        assert addresses[:2] == [X.ctypes.data, P.ctypes.data]


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, Foreign])
def test_each_kind_of_array_is_read_in_place(kind, addresses):
    a, b = small_integers(9, 70), small_integers(33, 70)
    for offset in 1, 0, 3:
        A, B = moved(a, offset)[:, ::2], moved(b, offset)[:, ::2].T
        np.testing.assert_array_equal(PROGRAM.product(kind(A), kind(B)), a[:, ::2] @ b[:, ::2].T)
        assert addresses[:2] == [A.ctypes.data, B.ctypes.data]


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_out_is_written_in_place(kind, addresses):
    a, b = small_integers(9, 35), small_integers(35, 33)
    for offset in 1, 0, 3:
        Y = moved(np.zeros((9, 33), np.float32), offset)
        PROGRAM.product(kind(a), kind(b), out=kind(Y))
        np.testing.assert_array_equal(Y, a @ b)
        assert addresses[2] == Y.ctypes.data


def test_out_may_overlap_an_input_by_part_of_an_element():
    memory = np.zeros(3 * 4 * 81, np.uint8)
    A, Y = (np.ndarray((9, 9), np.float32, memory, offset) for offset in (1, 4 * 81 - 2))
    A[...] = a = small_integers(9, 9)
    np.testing.assert_array_equal(PROGRAM.product(A, A, out=Y), a @ a)


def test_a_scatter_accumulates():
    p, x, h = small_integers(100, dtype="int32"), small_integers(100), small_integers(9)
    H = PROGRAM.tally(moved(p, 1), moved(x, 2), 9, out=moved(h, 3))
    np.testing.assert_array_equal(H, h + np.bincount(p, x, 9))


def test_autograd_reads_a_weight_in_place(addresses):
    a, b, seed = small_integers(9, 35), small_integers(35, 33), small_integers(9, 33)
    A, B = torch.from_numpy(a).requires_grad_(), torch.from_numpy(moved(b, 1))
    PROGRAM.product(A, B).backward(torch.from_numpy(seed))
    np.testing.assert_array_equal(A.grad, seed @ b.T)
    assert B.data_ptr() in addresses


def test_strides_of_part_of_an_element_are_copied():
    a, b = small_integers(9, 35), small_integers(35, 33)
    A, Y = (np.rec.fromarrays([x > 0, x])["f1"] for x in (a, np.zeros((9, 33), np.float32)))
    for _ in range(2):
        np.testing.assert_array_equal(PROGRAM.product(A, b, out=Y), a @ b)


@pytest.mark.parametrize("cpu", ["x86-64", "skylake-avx512", "neoverse-n1"])
def test_llvm_is_promised_no_alignment(cpu):
    X, P = tcdsl.Spec((37,), "float64"), tcdsl.Spec((37,), "int64")
    text = tcdsl.compile(PROGRAM.mixed, X, P, target=f"cpu:{cpu}").emit("llvm")
    assert set(re.findall(r"(?m)^.*(?:load|store|masked).*double.*align (\d+)", text)) == {"1"}
