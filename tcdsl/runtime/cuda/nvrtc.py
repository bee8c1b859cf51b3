"""CUDA C to a GPU's machine code. NVRTC needs neither a GPU nor a driver.

binary = compile_cuda(source, 80)
binary.cubin, binary.ptx, binary.usage["conv_0"].registers
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from tcdsl.errors import CompilerBug, DeviceError
from tcdsl.runtime import disk_cache

_INSTALL = 'pip install "tcdsl[nvrtc]" to compile, or "tcdsl[cuda]" to run as well'

# Each header, and the package that has it. mma.h includes crt/mma.h.
_HEADERS = {"cuda_fp16.h": "nvidia-cuda-runtime", "crt/mma.h": "nvidia-cuda-crt"}


@dataclass(frozen=True)
class Usage:
    """What one entry takes of the GPU."""

    registers: int  # of each thread
    spill_bytes: int  # stored and loaded because the registers ran out
    stack_bytes: int  # local memory of each thread: spills, and arrays that are not kept in registers
    shared_bytes: int  # static shared memory of each block


@dataclass(frozen=True)
class Binary:
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    usage: Mapping[str, Usage]  # by the entry's symbol


def compile_cuda(source: str, arch: int) -> Binary:
    """`arch` is 80 for sm_80. Raises DeviceError if NVRTC is missing or does not know the architecture."""

    def make() -> bytes:
        binary = _compile(source, arch)
        usage = {symbol: astuple(counts) for symbol, counts in binary.usage.items()}
        return disk_cache.attach([binary.ptx, usage], binary.cubin)

    key = "cubin", _nvrtc().nvrtcVersion()[1:], arch, source
    (ptx, usage), cubin = disk_cache.detach(disk_cache.remembered(key, make))
    return Binary(cubin, ptx, {symbol: Usage(*counts) for symbol, counts in usage.items()})


def _compile(source: str, arch: int) -> Binary:
    nvrtc = _nvrtc()
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    if arch not in known:
        version = ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
        note = f"it knows {', '.join(f'sm_{number}' for number in known)}"
        raise DeviceError(f"NVRTC {version} cannot compile for sm_{arch}", note=note)
    # NVRTC's own cache would start the driver, which a later fork cannot survive, and would drop the log.
    options = [f"--gpu-architecture=sm_{arch}", "--std=c++17", "--ptxas-options=-v", "--no-cache"]
    if re.search(r"^#include", source, re.MULTILINE):
        options.append(f"--include-path={_include_folder()}")
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompilerBug(f"NVRTC refused the generated code ({status.name}):\n{log}")
        return Binary(_fetch(program, "CUBIN"), _fetch(program, "PTX").rstrip(b"\0").decode(), _usage(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _include_folder() -> Path:
    """Where CUDA's headers are: in NVIDIA's Python packages, or else in an installed toolkit."""
    _nvrtc()
    from cuda.pathfinder import find_nvidia_header_directory

    folder = find_nvidia_header_directory("cudart")
    for header, package in _HEADERS.items():
        if not folder or not Path(folder, header).is_file():
            raise DeviceError(f"CUDA's header {header}, from {package}, is not installed", hint=_INSTALL)
    return Path(folder)


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, OSError, RuntimeError) as error:
        message = "compiling CUDA C needs NVRTC, which is not installed"
        raise DeviceError(message, note=str(error).partition("\n")[0], hint=_INSTALL) from None
    return nvrtc


def _checked(results: tuple[Any, ...]) -> Any:
    if results[0]:
        raise DeviceError(f"NVRTC failed with {results[0].name}")
    return results[-1]


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytearray(_checked(getattr(_nvrtc(), f"nvrtcGet{what}Size")(program)))
    _checked(getattr(_nvrtc(), f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _usage(log: str) -> dict[str, Usage]:
    """ptxas reports on each entry, and then on the functions that it calls."""
    usage = {}
    for report in log.split("Compiling entry function '")[1:]:
        symbol, _, text = report.partition("'")
        registers, stack, shared = (
            (_counts(text, what) or [0])[0] for what in ("registers", "bytes stack frame", "bytes smem")
        )
        usage[symbol] = Usage(registers, sum(_counts(text, "bytes spill")), stack, shared)
    return usage


def _counts(text: str, what: str) -> list[int]:
    return [int(number) for number in re.findall(rf"(\d+) {what}", text)]
