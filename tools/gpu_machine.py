"""Run the CUDA tests and the benchmark on a GPU machine that has no network, within a time limit.

python tools/gpu_machine.py both           the tests for at most half of the time, then the benchmark
python tools/gpu_machine.py test -k conv   or `bench`; the words after it go to pytest, or to the benchmark

It unpacks the kit that gpu_kit.py built into build/gpu. All else, such as PyTorch and NVRTC, is this Python's own, and
is not changed.
"""

import argparse
import contextlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from importlib import metadata

from gpu_kit import PYTHON_TAG, ROOT, WHEELS, requirements

UNPACKED = ROOT / "build" / "gpu"
GRACE = 20  # seconds between an interrupt and a kill; pytest-xdist waits up to 10 for its workers before it sums up
SPARE = 10  # seconds of the limit that are left to whatever started this command
OVERHEAD = 15  # seconds for the benchmark to import PyTorch, and to sum up
SHOW_GPU = """
import sys, tcdsl
from tcdsl.runtime.cuda import driver, toolkit
try:
    print(driver.open_device(0))
    print("NVRTC {}.{}, with the headers of".format(*toolkit.nvrtc_version()), toolkit.include_folder())
except tcdsl.DeviceError as error:
    sys.exit(str(error))
"""


def unpack_kit():
    """With no kit, this Python may still have all that is needed."""
    shutil.rmtree(UNPACKED, ignore_errors=True)
    for wheel in sorted(WHEELS.glob("*.whl")):
        abi, system = wheel.stem.split("-")[-2:]
        if abi not in ("none", "abi3", PYTHON_TAG) or not system.endswith(("any", platform.machine())):
            here = f"Python {platform.python_version()} on {platform.machine()}"
            sys.exit(f"{wheel.name} is not for {here}: build the kit with `make wheels GPU_PYTHON=<such a Python>`")
        with zipfile.ZipFile(wheel) as files:
            files.extractall(UNPACKED)


def check_packages():
    """Names every missing package at once. Another version than tcdsl asks for is worth a try."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        sys.exit('pytest and packaging are missing: add them to the kit with `make wheels ALSO="pytest packaging"`')
    waiting, seen, missing = [Requirement(text) for text in requirements()], set(), []
    for wanted in waiting:
        if wanted.name in seen or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
            continue
        seen.add(wanted.name)
        try:
            found = metadata.distribution(wanted.name)
        except metadata.PackageNotFoundError:
            missing.append(wanted.name)
            continue
        if not wanted.specifier.contains(found.version, prereleases=True):
            print(f"warning: {wanted} is needed, and this Python has {found.version}", flush=True)
        waiting += map(Requirement, found.requires or ())
    if missing:
        names = " ".join(missing)
        sys.exit(f'missing: {names}\nrun `make wheels ALSO="{names}"` with a network, and copy {WHEELS} here')


def run_until(deadline, arguments, **variables):
    """Run Python, and give its exit status, or None if it had to be stopped. Nothing that it started is left."""
    paths = os.pathsep.join(filter(None, [str(ROOT), str(UNPACKED), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, *arguments]
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, process_group=0)
    try:
        return process.wait(deadline - GRACE - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        try:
            process.send_signal(signal.SIGINT)  # so that pytest sums up what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_tests(deadline, arguments):
    """tests/cuda/conftest.py chooses those that use the GPU, long ones too, and puts the most important first."""
    workers = min(12, len(os.sched_getaffinity(0)))  # each holds a context on the GPU
    options = ["-m", "", "-rfEs", "--tb=short", f"-n{workers}", "--maxschedchunk=1", "--continue-on-collection-errors"]
    hangs = ["-o", "faulthandler_timeout=120", "-o", "faulthandler_exit_on_timeout=true"]  # it ends only that worker
    command = ["-m", "pytest", "tests/cuda", *options, *hangs, *arguments]
    threads = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # or each worker takes all cores
    return run_until(deadline, command, TCDSL_TEST_GPU="1", TCDSL_TEST_NO_SKIPS="1", **threads)


def run_benchmark(deadline, arguments):
    budget = deadline - GRACE - OVERHEAD - time.monotonic()
    return run_until(deadline, ["-m", "benchmarks", "gpu", *arguments], TCDSL_BENCH_SECONDS=str(budget))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="for the whole command (default 10)")
    parser.add_argument("command", choices=["both", "test", "bench"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    stages = {"test": run_tests, "bench": run_benchmark}
    names = [name for name in stages if options.command in (name, "both")]
    if not len(names) <= options.minutes < float("inf"):
        parser.error(f"--minutes must be at least {len(names)}")
    if options.command == "both" and options.arguments:
        parser.error("only `test` and `bench` take more words")
    deadline = time.monotonic() + 60 * options.minutes - SPARE
    # The stages have a process group of their own, which these miss. Nor may they inherit an ignored SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    unpack_kit()
    sys.path.insert(0, str(UNPACKED))
    check_packages()
    if run_until(deadline, ["-c", SHOW_GPU]) != 0:
        sys.exit("the GPU cannot be used; `make test` checks the CUDA code without one")
    statuses, summary = [], []
    for name in names:
        start = time.monotonic()
        share = (deadline - start) / (len(names) - len(statuses))
        print(f"\n== {name}: at most {share:.0f} s", flush=True)
        statuses.append(stages[name](start + share, options.arguments))
        outcome = {0: "passed", None: "OUT OF TIME"}.get(statuses[-1], "FAILED")
        summary.append(f"{name}: {outcome} after {time.monotonic() - start:.0f} s")
    print(f"\n== {'; '.join(summary)}")
    return any(status != 0 for status in statuses)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("interrupted")
