"""The CUDA tests and benchmarks on a GPU machine that has no network.

python tools/gpu_machine.py wheels         with a network: fill build/wheels, for this version of Python
python tools/gpu_machine.py test -k conv   on the GPU machine; `bench` runs the benchmarks

They run in build/gpu, an environment that sees this Python's own packages, such as PyTorch, and changes none of them.
So the wheels of packages that the machine has can be left behind.
"""

import ctypes
import os
import site
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

import build_pycuda

ROOT = Path(__file__).resolve().parents[1]
WHEELS, ENVIRONMENT = ROOT / "build" / "wheels", ROOT / "build" / "gpu"
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
HOST_ONLY = [f"--ignore=tests/cuda/test_{name}.py" for name in ("planted", "simulator", "stand_in")]
SHOW_GPU = """
import sys, tcdsl
from tcdsl.runtime.cuda.driver import open_device
try:
    print(open_device(0))
except tcdsl.DeviceError as error:
    sys.exit(str(error))
"""


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for_tests = ["hypothesis", "pytest>=8", "pytest-xdist", "scipy"]
    return [*project["dependencies"], *project["optional-dependencies"]["nvrtc"], "pycuda", *for_tests]


def collect_wheels():
    with tempfile.TemporaryDirectory() as scratch:
        if not any(WHEELS.glob(f"pycuda-*-cp{VERSION.replace('.', '')}-*.whl")):
            build_pycuda.build(WHEELS, Path(scratch))
        pip = build_pycuda.new_pip(Path(scratch, "collector"))
        pip("download", "--only-binary=:all:", "--find-links", WHEELS, "--dest", WHEELS, "pip", *requirements())
    size = sum(path.stat().st_size for path in WHEELS.iterdir())
    print(f"{WHEELS} has {size >> 20} MiB of wheels for Python {VERSION}")


def require_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"no GPU: NVIDIA's driver is not installed ({error})\n`make test` checks the CUDA code without one")
    if status := driver.cuInit(0):
        sys.exit(f"no GPU: NVIDIA's driver failed to start with the error {status}; check nvidia-smi")


def prepare_environment():
    """Gives its Python."""
    venv.create(ENVIRONMENT, symlinks=True, clear=not (ENVIRONMENT / "lib" / f"python{VERSION}").exists())
    # This Python may be in an environment itself, which --system-site-packages would look past.
    inherited = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    lines = [str(ROOT), *(f"import site; site.addsitedir({folder!r})" for folder in inherited)]
    (ENVIRONMENT / "lib" / f"python{VERSION}" / "site-packages" / "inherited.pth").write_text("\n".join(lines) + "\n")
    python = ENVIRONMENT / "bin" / "python"
    pip = next(([wheel / "pip"] for wheel in WHEELS.glob("pip-*.whl")), ["-m", "pip"])
    options = ["--isolated", "--quiet", "--disable-pip-version-check", "--no-index", "--find-links", WHEELS]
    if subprocess.run([python, *pip, "install", *options, *requirements()]).returncode:
        sys.exit(f"packages are missing: run `make wheels` with Python {VERSION} and a network, and copy {WHEELS} here")
    return python


def main(command=None, *arguments):
    if command == "wheels":
        return collect_wheels()
    workers = min(8, len(os.sched_getaffinity(0)))  # each holds a context on the GPU
    modules = {
        "test": ["pytest", "tests/cuda", *HOST_ONLY, "-rfEs", f"-n{workers}"],
        "bench": ["benchmarks", "gpu"],
    }
    if command not in modules:
        sys.exit(__doc__)
    require_gpu()
    python = prepare_environment()
    if subprocess.run([python, "-c", SHOW_GPU], cwd=ROOT).returncode:
        return 1
    environment = os.environ | {"TCDSL_TEST_GPU": "1"}
    return subprocess.run([python, "-m", *modules[command], *arguments], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except subprocess.CalledProcessError:
        sys.exit("the wheels could not be prepared")
