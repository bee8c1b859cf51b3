"""Objects exported from defs with loops, ranges from data and the reductions that are made of others."""

import numpy as np
import pytest
from scipy.special import logsumexp

import tcdsl
from tests.support.defs import run
from tests.support.exporting import Status, export, loaded
from tests.support.recurrence_calls import FILES, RECURRENCES, SMALL, arguments_at, assert_like_interpreter, with_seeds
from tests.support.sweeps import sweep

# The run-time sizes, the fixed ones, and the values at which the first run besides the usual ones.
SIZES = {
    "smooth": ("C,T", "", [(0, 3), (2, 0), (1, 1), (37, 70)]),
    "selective_scan": ("B,T,D", "N=5", [(1, 0, 2), (2, 1, 1), (2, 9, 19)]),
    "gru": ("T,B", "D=4", [(0, 2), (1, 1), (4, 19)]),
    "soft_dtw": ("B,N,M", "", [(0, 2, 2), (1, 1, 1), (18, 3, 5)]),
    "chain_likelihood": ("B,T,S", "", [(0, 2, 2), (1, 1, 1), (9, 4, 17)]),
    "diffuse": ("steps", "H=3,W=4", [(-3,), (0,), (1,), (2,), (31,)]),
    "csr_matmul": ("N,E", "D=4", [(0, 0), (3, 0), (1, 1), (40, 300)]),
    "edge_attention": ("N,E,D", "", [(0, 0, 1), (3, 0, 2), (1, 1, 1), (40, 300, 19)]),
}
CASES = [(name, is_gradient) for name in SIZES for is_gradient in (False, True)]


@pytest.mark.parametrize("name, is_gradient", sweep(CASES, [("diffuse", True), ("csr_matmul", False)]))
def test_one_object_at_many_sizes(tmp_path, name, is_gradient):
    dynamic, fixed, rows = SIZES[name]
    flags = ["--dynamic", dynamic, "--name", "exported", *["--size", fixed] * bool(fixed), *["--grad"] * is_gradient]
    assert export(tmp_path, FILES[0].read_text(), name, *flags) == 0
    kernel, names = loaded(tmp_path, "exported"), dynamic.split(",")
    function = tcdsl.grad(RECURRENCES[name]) if is_gradient else RECURRENCES[name]
    for row in [[SMALL[size] for size in names], *rows]:
        arguments = arguments_at(RECURRENCES[name], SMALL | dict(zip(names, row, strict=True)))
        arguments = with_seeds(RECURRENCES[name], arguments) if is_gradient else arguments
        outputs = tuple(np.full_like(y, np.nan) for y in run(function, *arguments))
        assert kernel(*row, *(x for x in arguments if isinstance(x, np.ndarray)), *outputs) == Status.OK
        assert_like_interpreter(function, arguments, outputs)


def test_rows_with_a_solved_size_and_bad_offsets(tmp_path):
    source = """def rows(int64(N + 1) Start, float(E) V) -> (float(N) Y, At) {
      Y(i) logsumexp=! V(e) where e in Start(i):Start(i + 1)
      At(i) argmax=! V(e) where i in 0:N, e in Start(i):Start(i + 1)
    }"""
    assert export(tmp_path, source, "--dynamic", "N,E") == 0
    assert "in_Start int64 [N + 1]" in " ".join((tmp_path / "rows.h").read_text().split())
    rows, V, Y, At = loaded(tmp_path, "rows"), np.float32([1, 3, 2, 100, 101]), np.ones(2, np.float32), np.ones(2, int)
    assert rows(2, 5, np.int64([0, 3, 5]), V, Y, At) == Status.OK
    np.testing.assert_allclose(Y, [logsumexp(V[:3]), logsumexp(V[3:])], rtol=1e-6)
    assert At.tolist() == [1, 4]
    assert (rows(2, 5, np.int64([4, -9, -(2**63)]), V, Y, At), Y.tolist()) == (Status.OK, [-np.inf] * 2)
    for offsets in [0, 3, 6], [-1, 3, 5], [0, 2**63 - 1, 0], [-(2**63), 2**63 - 1, 0]:
        assert rows(2, 5, np.int64(offsets), V, Y, At) == Status.ERROR_BOUNDS
    assert rows(-1, 5, np.int64([0]), V, Y, At) == Status.ERROR_SIZE


def test_failures_in_a_later_turn(tmp_path):
    source = """def chase(int(N) Next, int steps) -> (Copy, At) {
      Copy(n) = Next(n)
      At = 0
      for t in 0:steps { At = Next(At) + 1 / Next(t * t) }
    }"""
    assert export(tmp_path, source, "--dynamic", "N,steps") == 0
    chase, Copy, At = loaded(tmp_path, "chase"), np.full(5, -1, np.int32), np.full(1, -1, np.int32)
    assert chase(5, 4, np.int32([4, 3, 1, 0, 3]), Copy, At) == Status.ERROR_SIZE
    assert [*Copy, *At] == [-1] * 6
    assert (chase(5, 3, np.int32([2, 7, 3, 4, 1]), Copy, At), At[0]) == (Status.OK, 5)
    assert chase(5, 3, np.int32([2, 7, 5, 4, 1]), Copy, At) == Status.ERROR_BOUNDS
    assert chase(5, 3, np.int32([2, 7, 3, 4, 0]), Copy, At) == Status.ERROR_DIVISION
