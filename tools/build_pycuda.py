"""Build a wheel of pycuda, which PyPI has only as source, on a machine with no CUDA toolkit and no driver.

python tools/build_pycuda.py build/wheels            the wheel, for a machine with a real driver
python tools/build_pycuda.py --quick build/pycuda    the same without optimisation, for tests

It needs g++ and the header wheels of the `cuda-tests` extra. The wheel names libcuda.so.1 and no path to it.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import distribution
from pathlib import Path

PYCUDA = "pycuda==2026.1"


def pip(*arguments, **options):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet"], check=True, **options)


def build(destination, quick, scratch):
    root = Path(distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13"))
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
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", destination, source)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--quick", action="store_true", help="do not optimise")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build(options.destination.resolve(), options.quick, Path(scratch))


if __name__ == "__main__":
    main()
