"""Run one benchmark suite. The exit status is 1 if any result differs from the peer's.

python -m benchmarks conv dense ragged contiguous
python -m benchmarks conv --quick early strided d_W
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys

# To add a suite, list a module that has FILTERS, the words that choose its cases by kind, and
# run(settings) -> bool, which as a rule hands Cases to harness.compete. pooling.py is a short one.
SUITES = {
    "conv": "convolutions and their two gradients, against PyTorch",
    "gpu": "convolutions, pooling and custom formulas on a CUDA GPU, against cuDNN and torch.compile",
    "guards": "handwritten and derived gradients with border guards, against PyTorch",
    "overheads": "compile time, workspace, the cost of a call, and matmul against NumPy",
    "pooling": "adaptive average pooling and its gradient, against PyTorch",
    "resnet": "a training step of a ResNet-18 on tcdsl.ops, against PyTorch; `layers` breaks it down",
}


def restart_with_fair_environment(threads: int | None) -> None:
    """Peers are at their best without page faults and with their own choice of BLAS kernel.

    glibc and OpenBLAS read these settings only at start-up.
    """
    wanted = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    wanted |= dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**32))
    if threads is None:
        import tcdsl

        threads = tcdsl.get_num_threads()
    for library in ["TCDSL", "OMP", "MKL", "OPENBLAS"]:
        wanted[f"{library}_NUM_THREADS"] = str(threads)
    if wanted != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], wanted)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:12}{about}" for name, about in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("filters", nargs="*", default=[], help="only these cases; --list shows the words")
    parser.add_argument("--list", action="store_true", help="show the suite's filter words")
    parser.add_argument("--quick", action="store_true", help="the same as --rounds 4")
    parser.add_argument("--rounds", type=int, default=20, help="turns that each contender takes (default 20)")
    parser.add_argument("--threads", type=int, help="for every contender (default: all cores)")
    options = parser.parse_intermixed_args()
    if options.rounds < 1 or (options.threads is not None and options.threads < 1):
        parser.error("--rounds and --threads must be at least 1")
    restart_with_fair_environment(options.threads)

    from benchmarks.harness import Settings

    suite = importlib.import_module(f"benchmarks.{options.suite}")
    listing = "\n".join(f"  {kind}: {' '.join(words)}" for kind, words in suite.FILTERS.items())
    if options.list:
        print(listing)
        return 0
    for word in options.filters:
        if not any(word in words for words in suite.FILTERS.values()):
            parser.error(f"{word!r} is no filter of {options.suite}; the words are\n{listing}")
    chosen = {kind: set(words) & set(options.filters) for kind, words in suite.FILTERS.items()}
    return 0 if suite.run(Settings(chosen, 4 if options.quick else options.rounds)) else 1


if __name__ == "__main__":
    sys.exit(main())
