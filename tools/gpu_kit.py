"""Build the kit for a GPU machine that has no network: the wheels that tcdsl and its tests need there, in build/wheels.

python tools/gpu_kit.py --python python3.12           for a machine with PyTorch, NVRTC, llvmlite, SciPy and pytest
python tools/gpu_kit.py --python python3.12 llvmlite  with a package more; gpu_machine.py names what is missing

It needs Linux on the GPU machine's kind of processor, g++, PyPI, and the GPU machine's version of Python.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import build_pycuda

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build" / "wheels"
PYTHON_TAG = f"cp{sys.version_info.major}{sys.version_info.minor}"
LIMIT = 10 << 20

# What a machine that is set up for deep learning lacks as a rule. The second line is what pycuda needs.
PACKAGES = [
    *["islpy", "lark", "platformdirs"],
    *["pycuda", "mako", "pytools", "siphash24"],
]


def requirements():
    """All that the GPU tests import, besides PyTorch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for_tests = ["pytest>=9", "pytest-xdist>=3.5", "scipy"]  # an older pytest cannot end a test that hangs
    return [*project["dependencies"], *project["optional-dependencies"]["nvrtc"], build_pycuda.PYCUDA, *for_tests]


def build(also):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if not any(WHEELS.glob(f"{build_pycuda.PYCUDA.replace('==', '-')}-{PYTHON_TAG}-*.whl")):
            print("building pycuda, which takes a minute or two", flush=True)
            build_pycuda.build(WHEELS, scratch)
        (scratch / "versions.txt").write_text("\n".join(requirements()))
        options = ["--no-deps", "--only-binary=:all:", "--find-links", WHEELS, "--constraint", scratch / "versions.txt"]
        build_pycuda.new_pip(scratch / "collector")("download", *options, "--dest", scratch / "kit", *PACKAGES, *also)
        wheels = {wheel.name: wheel for wheel in (scratch / "kit").iterdir()}
        size = sum(wheel.stat().st_size for wheel in wheels.values())
        if size > LIMIT and not also:
            sys.exit(f"the kit has grown to {size / 2**20:.1f} MiB, and may have {LIMIT >> 20}")
        for wheel in wheels.values():
            shutil.copy(wheel, WHEELS)
    for wheel in WHEELS.glob("*.whl"):
        if wheel.name not in wheels:  # of an earlier kit
            wheel.unlink()
    print(f"{WHEELS} has {len(wheels)} wheels, {size / 2**20:.1f} MiB, for Python {sys.version.split()[0]}")


def find_python(name):
    """pyenv's `python3.12` works only while that version is selected."""
    version = re.fullmatch(r"python(3\.\d+)", name)
    for selection in ({}, {"PYENV_VERSION": version[1]}) if version else ({},):
        if shutil.which(name):
            command = [name, "-c", "import sys; print(sys.executable)"]
            found = subprocess.run(command, env=os.environ | selection, capture_output=True, text=True)
            if not found.returncode:
                return found.stdout.strip()
    sys.exit(f"{name} was not found: name the GPU machine's version of Python with `make wheels GPU_PYTHON=<path>`")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("also", nargs="*", help="more packages, without what they depend on")
    parser.add_argument("--python", help="an interpreter of the GPU machine's version (default: this one)")
    options = parser.parse_args()
    if options.python:
        python = find_python(options.python)
        os.execv(python, [python, __file__, *options.also])
    try:
        build(options.also)
    except subprocess.CalledProcessError:
        sys.exit("the kit could not be built")


if __name__ == "__main__":
    main()
