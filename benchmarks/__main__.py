"""Run benchmarks. The exit status is 1 if any result differs from the peer's.

python -m benchmarks conv dense ragged contiguous
python -m benchmarks conv --quick early strided d_W
python -m benchmarks conv dense --precision fast
python -m benchmarks matmul --avx2               # peers too
python -m benchmarks formulas dilation --save    # and update docs/performance.*
"""

from __future__ import annotations

import argparse
import importlib
import subprocess
import sys

from benchmarks import results
from benchmarks.environment import describe_setup, has_avx2, has_more_than_avx2, restart_with_fair_environment

# To add a suite, list a module that has FILTERS, the words that choose its cases by kind, and
# run(settings) -> bool, which as a rule hands Cases to harness.compete. pooling.py is a short one.
# report.py says how its figures are shown.
CPU_SUITES = {
    "conv": "convolutions and their two gradients, against PyTorch",
    "onnx_conv": "forward convolutions, against ONNX Runtime",
    "everyday": "linear layers, norms, softmax, pools, attention and embeddings of tcdsl.ops, against PyTorch",
    "operators": "RMS and batch norms, losses, dropout and the signal operators of tcdsl.ops, against PyTorch or SciPy",
    "contractions": "the contractions of the TCCG benchmark, against torch.einsum",
    "matmul": "square, skinny and transposed matrix products, against NumPy's OpenBLAS",
    "complex_numbers": "complex matrix products, maps and sums, against NumPy and PyTorch",
    "cliffs": "a deformable convolution in one statement against two, and maps of bytes against NumPy",
    "winograd": "dense layers of three taps at fast precision, against PyTorch and against strict precision",
    "integers": "int8 and uint8 products, against torch._int_mm, PyTorch's float32 and our own",
    "attention": "scaled_dot_product_attention against PyTorch's fused kernel",
    "attention_variants": "attention with a bias, a cap or a window, as users write it, against PyTorch",
    "memory": "losses with a large table of pairs, against PyTorch, and their workspace at full size",
    "guards": "handwritten and derived gradients with border guards, against PyTorch",
    "pooling": "adaptive average pooling and its gradient, against PyTorch",
    "formulas": "formulas that no library has, against the fastest of PyTorch eager, torch.compile and jax.jit",
    "extras": "more such formulas, on ragged sizes",
    "gallery": "the formulas of the manual's gallery, against the faster of PyTorch eager and torch.compile",
    "bits": "4-bit weights, butterflies and digamma, against PyTorch",
    "recurrences": "loops and sparse rows, against the fastest of jax.jit, Numba and a handwritten kernel",
    "more_recurrences": "more of them: one channel and thousands, with time first and last",
    "resnet": "a training step of a ResNet-18 on tcdsl.ops, against PyTorch; `layers` breaks it down",
    "under_jit": "calls inside jax.jit, against the same on NumPy's arrays and PyTorch's tensors; a small call's cost",
    "streams": "sizes that keep changing, against PyTorch; kernels for run-time sizes against exact ones",
    "scaling": "all threads against one, chunk counts, and a triangular product against a full one",
    "growth": "time and memory at ten times the batch, against the work",
    "regret": "the default plan against the best that a search finds, on generated nests",
    "overheads": "compile time, workspace and the cost of a call",
}
COMMANDS = {
    **CPU_SUITES,
    "gpu": "cases of most suites on a CUDA GPU, against cuDNN, torch.compile, PyTorch's other kernels and jax.jit",
    "all": "each suite but gpu, with --save; with --avx2, those of the summary table",
    "report": "only redraw the tables and the chart from docs/performance.json",
}


def run_all(rounds: int, as_avx2: bool) -> bool:
    """Each suite has a process of its own, so that it meets no other's threads or memory."""
    from benchmarks.report import VIEWS

    failed, flags = [], ["--save", "--rounds", str(rounds), *["--avx2"] * as_avx2]
    for suite in VIEWS if as_avx2 else CPU_SUITES:
        print(f"\n== {suite}: {CPU_SUITES[suite]}", flush=True)
        if subprocess.call([sys.executable, "-m", "benchmarks", suite, *flags]):
            failed.append(suite)
    if failed:
        print(f"\nfailed, and keep their earlier figures: {', '.join(failed)}")
    return not failed


def run_suite(parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
    import tcdsl
    from benchmarks.harness import Settings

    suite = importlib.import_module(f"benchmarks.{options.suite}")
    listing = "\n".join(f"  {kind}: {' '.join(words)}" for kind, words in suite.FILTERS.items())
    if options.list:
        print(listing)
        return True
    for word in options.filters:
        if not any(word in words for words in suite.FILTERS.values()):
            parser.error(f"{word!r} is no filter of {options.suite}; the words are\n{listing}")
    chosen = {kind: set(words) & set(options.filters) for kind, words in suite.FILTERS.items()}
    measured = results.Results(describe_setup() if options.save else "", options.rounds)
    print(f"precision: {options.precision}, unless a row says otherwise", flush=True)
    # The cases of one def differ in their sizes, and each is to have the kernel for exactly those.
    with tcdsl.options(dynamic="auto" if options.suite == "streams" else False):
        if not suite.run(Settings(chosen, options.rounds, measured)):
            return False
    if options.save:
        name, is_avx2_host = options.suite + results.AS_AVX2 * options.avx2, has_avx2() and not has_more_than_avx2()
        try:
            results.save(results.FILE, name, measured, bool(options.filters), is_avx2_host)
        except results.MismatchError as error:
            sys.exit(str(error))
        return redraw()
    return True


def redraw() -> bool:
    from benchmarks import report

    if not (suites := results.load(results.FILE)):
        sys.exit(f"{results.FILE} has no figures yet; run a suite with --save")
    report.write(suites, results.FILE.with_suffix(".md"))
    return True


def main() -> bool:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:20}{about}" for name, about in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=COMMANDS)
    parser.add_argument("filters", nargs="*", default=[], help="only these cases; --list shows the words")
    parser.add_argument("--list", action="store_true", help="show the suite's filter words")
    parser.add_argument("--rounds", type=int, default=6, help="turns that each contender takes (default 6)")
    parser.add_argument("--quick", action="store_const", const=4, dest="rounds", help="the same as --rounds 4")
    parser.add_argument("--threads", type=int, help="for every contender (default: all cores)")
    parser.add_argument(
        "--precision", choices=("strict", "fast"), default="strict", help="for the cases that have none of their own"
    )
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2, on a host that has more")
    parser.add_argument("--save", action="store_true", help="merge the figures into docs/performance.json, and report")
    options = parser.parse_intermixed_args()
    if options.rounds < 1 or (options.threads is not None and options.threads < 1):
        parser.error("--rounds and --threads must be at least 1")
    if options.suite in ("all", "report") and (options.filters or options.list):
        parser.error(f"{options.suite} has no filter words")
    if options.suite == "gpu" and options.save:
        parser.error("--save is for the CPU suites")
    if options.precision != "strict" and (options.save or options.suite == "all"):
        parser.error("--precision fast is not saved, as it would replace strict figures; saved cases choose their own")
    if options.suite == "report":
        return redraw()
    if options.avx2 and (options.suite == "gpu" or not has_avx2()):
        parser.error("--avx2 is for the CPU suites, on a host that has AVX2")
    is_asked, options.avx2 = options.avx2, options.avx2 and has_more_than_avx2()
    restart_with_fair_environment(options.threads, options.precision, options.avx2)
    if is_asked and not options.avx2:
        print("this host has no more than AVX2, so these are its own figures")
    return run_all(options.rounds, options.avx2) if options.suite == "all" else run_suite(parser, options)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
