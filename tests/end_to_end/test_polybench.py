"""The defs of cases/polybench.tc against NumPy and SciPy, and their gradients against PyTorch."""

import functools
import itertools
from random import Random

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.sparse.csgraph
import torch

import tcdsl
from tests.support.defs import as_tuple, run
from tests.support.paths import ROOT
from tests.support.random_sizes import dynamic_kernel, sizes_of
from tests.support.sweeps import long, sweep

PROGRAM = tcdsl.load(ROOT / "tests" / "cases" / "polybench.tc")
STEPS = 3


def positive_definite(random, n):
    A = random.normal(size=(n, n))
    return A @ A.T / n + 2 * np.eye(n)


def second_difference(n):
    return np.eye(n, k=-1) - 2 * np.eye(n) + np.eye(n, k=1)


# Each of these gives the arguments of the def of its name, and the results.


def cholesky(random, n):
    A = positive_definite(random, n)
    return [A], np.linalg.cholesky(A)


def lu(random, n):
    L, U = np.tril(random.normal(size=(n, n)) / n, -1), np.triu(positive_definite(random, n))
    return [(np.eye(n) + L) @ U], L + U


def trisolv(random, n):
    L, B = positive_definite(random, n), random.normal(size=n)
    return [L, B], scipy.linalg.solve_triangular(L, B, lower=True)


def ludcmp(random, n):
    A, B = positive_definite(random, n) + random.normal(size=(n, n)) / n, random.normal(size=n)
    return [A, B], np.linalg.solve(A, B)


def durbin(random, n):
    R = random.uniform(-1, 1, n) / n
    return [R], scipy.linalg.solve_toeplitz(np.r_[1, R[:-1]], -R)


def gram_schmidt(random, n):
    A = random.normal(size=(n + 4, n))
    Q, R = np.linalg.qr(A)
    signs = np.sign(np.diag(R))
    return [A], (Q * signs, R * signs[:, None])


def adi(random, n):
    U = start = random.normal(size=(n, n + 2))
    down, across = (0.4 * second_difference(size) for size in U.shape)
    for _ in range(STEPS):
        half = np.linalg.solve(np.eye(n) - down, U + U @ across)
        U = np.linalg.solve(np.eye(n + 2) - across, (half + down @ half).T).T
    return [start, 0.4, STEPS], U


def jacobi(start, weights):
    A, inside = start.copy(), (slice(1, -1),) * start.ndim
    for _ in range(STEPS):
        A[inside] = scipy.ndimage.correlate(A, weights / weights.sum())[inside]
    return [start, STEPS], A


def jacobi_1d(random, n):
    return jacobi(random.normal(size=n), np.ones(3))


def jacobi_2d(random, n):
    return jacobi(random.normal(size=(n, n + 2)), np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]]))


def seidel(random, n):
    start = random.normal(size=(n, n + 2))
    A = start.copy()
    for _, i, j in itertools.product(range(STEPS), range(1, n - 1), range(1, n + 1)):
        A[i, j] = A[i - 1 : i + 2, j - 1 : j + 2].mean()
    return [start, STEPS], A


def fdtd(random, n):
    fields, source = random.normal(size=(3, n, n + 2)), random.normal(size=STEPS)
    Ex, Ey, Hz = fields.copy()
    for value in source:
        Ey[0] = value
        Ey[1:] -= 0.5 * np.diff(Hz, axis=0)
        Ex[:, 1:] -= 0.5 * np.diff(Hz, axis=1)
        Hz[:-1, :-1] -= 0.7 * (np.diff(Ex, axis=1)[:-1] + np.diff(Ey, axis=0)[:, :-1])
    return [*fields, source], (Ex, Ey, Hz)


def deriche(random, n):
    def response(distances):
        return (alpha * np.abs(distances) + 1) * np.exp(-alpha * np.abs(distances))

    image, alpha = random.normal(size=(n, n + 2)), 0.7
    total = response(np.arange(-200, 201)).sum()
    down, across = (scipy.linalg.toeplitz(response(np.arange(size))) / total for size in image.shape)
    return [image, alpha], down @ image @ across


def floyd_warshall(random, n):
    lengths = np.where(random.random((n, n)) < 0.3, random.uniform(1, 9, (n, n)), np.inf)
    np.fill_diagonal(lengths, 0)
    return [lengths], scipy.sparse.csgraph.dijkstra(lengths)


def nussinov(random, n):
    @functools.cache
    def most(i, j):
        """By another recurrence: the last base pairs with some k, or with none."""
        partners = [k for k in range(i, j - 1) if bases[k] + bases[j] == 3]
        return max([most(i, j - 1), *(most(i, k - 1) + 1 + most(k + 1, j - 1) for k in partners)]) if i < j else 0

    bases = random.integers(4, size=n, dtype=np.int32)
    return [bases], np.array([[most(i, j) for j in range(n)] for i in range(n)])


KERNELS = [cholesky, lu, trisolv, ludcmp, durbin, gram_schmidt, adi, jacobi_1d, jacobi_2d, seidel, fdtd, deriche]
PROBLEMS = {f.__name__: f for f in [*KERNELS, floyd_warshall, nussinov]} | {"cholesky_by_elements": cholesky}


def assert_close(actual, expected):
    for a, e in zip(as_tuple(actual), as_tuple(expected), strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize(
    ("target", "n"),
    [("reference", 6), ("cpu", 19), long("cpu", 1), long("cpu", 150), long("cpu:haswell", 37)],
    indirect=["target"],
)
def test_values(name, target, n):
    arguments, expected = PROBLEMS[name](np.random.default_rng(n), n)
    assert_close(run(PROGRAM[name], *arguments, target=target), expected)


@pytest.mark.parametrize("name", sweep(PROBLEMS, quick=["durbin"]))
def test_one_kernel_serves_every_size(name):
    function, (typical, _) = PROGRAM[name], PROBLEMS[name](np.random.default_rng(0), 17)
    names = list(sizes_of(function, typical))
    kernel = dynamic_kernel(Random(0), function, typical, names)
    for n in 17, 3, 40, 8:
        arguments, expected = PROBLEMS[name](np.random.default_rng(n), n)
        assert_close(kernel(*arguments), expected)


def torch_cholesky(A):
    return torch.linalg.cholesky(A.tril() + A.tril(-1).T)


def torch_lu(A):
    """With no multiplier above 1, there is no pivoting."""
    return torch.linalg.lu_factor(A).LU


def torch_durbin(R):
    places = torch.arange(len(R))
    return torch.linalg.solve(torch.cat([R.new_ones(1), R])[(places - places[:, None]).abs()], -R)


def torch_qr(A):
    Q, R = torch.linalg.qr(A)
    signs = R.diag().sign()
    return Q * signs, R * signs[:, None]


def torch_adi(U, r, steps):
    down, across = (r * torch.from_numpy(second_difference(size)) for size in U.shape)
    for _ in range(steps):
        half = torch.linalg.solve(torch.eye(len(down)) - down, U + U @ across)
        U = torch.linalg.solve(torch.eye(len(across)) - across, half + down @ half, left=False)
    return U


def torch_seidel(start, steps):
    A = start.clone()
    for _, i, j in itertools.product(range(steps), range(1, A.shape[0] - 1), range(1, A.shape[1] - 1)):
        A[i, j] = A[i - 1 : i + 2, j - 1 : j + 2].mean()
    return A


IN_TORCH = {
    "cholesky": torch_cholesky,
    "cholesky_by_elements": torch_cholesky,
    "lu": torch_lu,
    "trisolv": lambda L, B: torch.linalg.solve(L.tril(), B),
    "ludcmp": torch.linalg.solve,
    "durbin": torch_durbin,
    "gram_schmidt": torch_qr,
    "adi": torch_adi,
    "seidel": torch_seidel,
}


@pytest.mark.parametrize("name", sweep(IN_TORCH, quick=["cholesky", "durbin"]))
@pytest.mark.parametrize(("target", "n"), [("cpu", 11), long("reference", 5)], indirect=["target"])
def test_gradients(name, target, n):
    random = np.random.default_rng(n)
    arguments, results = PROBLEMS[name](random, n)
    seeds = [random.normal(size=y.shape) for y in as_tuple(results)]
    given = [x if isinstance(x, int) else torch.tensor(np.asarray(x), requires_grad=True) for x in arguments]
    floats = [x for x in given if not isinstance(x, int)]
    expected = torch.autograd.grad(IN_TORCH[name](*given), floats, list(map(torch.from_numpy, seeds)))
    assert_close(run(tcdsl.grad(PROGRAM[name]), *arguments, *seeds, target=target), expected)
