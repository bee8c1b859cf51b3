"""Where NVRTC and CUDA's headers are.

load_nvrtc().nvrtcVersion()[1:]   ->  (13, 0)
include_folder()                  ->  ".../site-packages/nvidia/cu13/include"

NVIDIA's Python packages are looked for along `sys.path`, since cuda-pathfinder misses those in the folders of
`PYTHONPATH` or of a `.pth` file. It is left to find a toolkit or a conda environment.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

from tcdsl.support.errors import DeviceError

_INSTALL = 'pip install "tcdsl[nvrtc]" to compile, or "tcdsl[cuda]" to run as well'

# The folders in which the packages of each major release of CUDA put their files.
_PACKAGES = {
    13: ("nvidia/cu13",),
    12: ("nvidia/cuda_nvrtc", "nvidia/cuda_runtime"),
}
_HEADER = "cuda_fp16.h"  # under NVRTC, it and cuda_bf16.h include nothing from another package


@functools.cache
def load_nvrtc() -> Any:
    """The module `cuda.bindings.nvrtc`, with its library loaded."""
    try:
        from cuda import bindings
        from cuda.bindings import nvrtc

        _load_packaged_library(int(bindings.__version__.partition(".")[0]))
        nvrtc.nvrtcVersion()  # takes the library that is loaded already, or else looks for one
    except (ImportError, OSError, RuntimeError) as error:
        message = "compiling CUDA C needs NVRTC, which is not installed"
        raise DeviceError(message, note=str(error).partition("\n")[0], hint=_INSTALL) from None
    return nvrtc


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = load_nvrtc().nvrtcVersion()
    return major, minor


@functools.cache
def include_folder() -> str:
    release, _ = nvrtc_version()
    from cuda.pathfinder import find_nvidia_header_directory

    folder = _folder_with(release, "include", _HEADER) or find_nvidia_header_directory("cudart")
    if not folder or not Path(folder, _HEADER).is_file():
        hint = 'pip install "tcdsl[cuda12]"' if release == 12 else _INSTALL
        raise DeviceError(f"CUDA {release}'s header {_HEADER} is not installed", hint=hint)
    return str(folder)


def _load_packaged_library(preferred: int) -> None:
    """Another package may have brought an NVRTC without its headers. So a release that has them goes first."""
    found = {}
    for release in _PACKAGES:
        if folder := _folder_with(release, "lib", f"libnvrtc.so.{release}"):
            has_headers = _folder_with(release, "include", _HEADER) is not None
            found[has_headers, release == preferred] = folder / f"libnvrtc.so.{release}"
    if found:
        library = found[max(found)]
        for path in (*library.parent.glob("libnvrtc-builtins.so.*"), library):  # it does not look beside itself
            ctypes.CDLL(str(path))


def _folder_with(release: int, kind: str, name: str) -> Path | None:
    # Not the current folder, where anyone's file may have such a name.
    folders = (Path(root, package, kind) for root in sys.path if root for package in _PACKAGES.get(release, ()))
    return next((folder for folder in folders if (folder / name).is_file()), None)
