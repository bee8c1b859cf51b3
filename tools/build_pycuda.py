"""Build a wheel of pycuda, which PyPI has only as source, on a machine with no CUDA toolkit and no driver.

python tools/build_pycuda.py build/wheels            the wheel, for a machine with a real driver
python tools/build_pycuda.py --quick build/pycuda    the same without optimisation, for tests

It needs Linux, g++ and PyPI, and changes no environment. The wheel names libcuda.so.1, and no path to it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from pathlib import Path

PYCUDA = "pycuda==2026.1"
HEADERS = ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*", "nvidia-cuda-profiler-api==13.0.*"]


def new_pip(folder):
    """pip in a new environment, as a function."""
    venv.create(folder, with_pip=True, symlinks=True)
    command = [folder / "bin" / "python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
    return lambda *arguments: subprocess.run([*command, *arguments], check=True)


def build(destination, scratch, quick=False):
    if sys.platform != "linux" or not shutil.which("g++"):
        sys.exit("building pycuda needs Linux and g++")
    pip = new_pip(scratch / "environment")
    pip("install", "--no-compile", "setuptools", "wheel", "numpy>=2", *HEADERS)
    (root,) = scratch.glob("environment/lib/*/site-packages/nvidia/cu13")
    # An empty library is enough to link against: the driver's symbols are resolved when pycuda is imported.
    empty = ["g++", "-shared", "-xc++", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", scratch / "libcuda.so"]
    subprocess.run(empty, check=True)
    pip("download", "--no-deps", "--no-build-isolation", "--no-binary=pycuda", "--dest", scratch, PYCUDA)
    (archive,) = scratch.glob("pycuda-*.tar.gz")
    with tarfile.open(archive) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(scratch)
    source = scratch / archive.name.removesuffix(".tar.gz")
    settings = {
        "CUDA_ROOT": str(root),
        "CUDA_ENABLE_CURAND": False,
        "CUDADRV_LIB_DIR": [str(scratch)],
        "CXXFLAGS": ["-O0" if quick else "-O2", "-g0", "-w"],
        "LDFLAGS": ["-s", f"-L{scratch}", "-Wl,--no-as-needed", "-lcuda"],
    }
    (source / "siteconf.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
    _merge_boost_sources(source / "bpl-subset" / "bpl_subset" / "libs" / "python" / "src")
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", destination, source)


def _merge_boost_sources(folder):
    """Most of the build's time would go into reading the same headers for each of these small files."""
    parts = [path.rename(path.with_suffix(".part")) for path in sorted(folder.rglob("*.cpp"))]
    (folder / "merged.cpp").write_text("".join(f'#include "{part}"\n' for part in parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--quick", action="store_true", help="do not optimise")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            build(options.destination.resolve(), Path(scratch), options.quick)
        except subprocess.CalledProcessError:
            sys.exit("pycuda could not be built")


if __name__ == "__main__":
    main()
