"""A formula and its gradient on the blocks of a Dask array, in worker processes on this machine.

python examples/dask_blocks.py

A Function pickles as its source, and each worker compiles it once for each shape of block.
"""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import tcdsl

SOURCE = """
def softmax(double(N, D) X) -> (Y) {
  top(n) max=! X(n, d)
  total(n) +=! exp(X(n, d) - top(n))
  Y(n, d) = exp(X(n, d) - top(n)) / total(n)
}
"""


def main() -> None:
    softmax = tcdsl.define(SOURCE).softmax
    X, d_Y = np.random.default_rng(0).normal(size=(2, 10_000, 64))
    blocks, seeds = (da.from_array(array, chunks=(1000, -1)) for array in (X, d_Y))  # whole rows

    # With `meta`, Dask need not call the function on empty arrays to learn the type of its result.
    meta = np.empty((0, 0))
    forward = da.map_blocks(softmax, blocks, meta=meta)
    backward = da.map_blocks(tcdsl.grad(softmax), blocks, seeds, meta=meta)

    # Dask sets OMP_NUM_THREADS=1 in its workers, so kernels do not compete for the cores.
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # with no dashboard, its status pages still want a port
    )
    with cluster, Client(cluster):
        Y, d_X = da.compute(forward, backward)

    expected = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    expected_d_X = expected * (d_Y - (expected * d_Y).sum(1, keepdims=True))
    print(f"softmax differs from NumPy's by {np.abs(Y - expected).max():.1e}")
    print(f"its gradient differs by {np.abs(d_X - expected_d_X).max():.1e}")


if __name__ == "__main__":
    main()
