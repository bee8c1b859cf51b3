"""CUDA C to a GPU's machine code. NVRTC needs neither a GPU nor a driver.

binary = compile_cuda(source, 80)
binary.cubin, binary.ptx, binary.usage["conv_0"].registers
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tcdsl.runtime import disk_cache
from tcdsl.runtime.cuda.toolkit import include_folder, load_nvrtc, nvrtc_version
from tcdsl.support.errors import CompilerBug, DeviceError


@dataclass(frozen=True)
class Usage:
    """What one entry takes of the GPU."""

    registers: int  # of each thread
    spill_bytes: int  # stored and loaded because the registers ran out
    shared_bytes: int  # static shared memory of each block


@dataclass(frozen=True)
class GpuCode:
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    usage: Mapping[str, Usage]  # by the entry's symbol


def compile_cuda(source: str, arch: int) -> GpuCode:
    """`arch` is 80 for sm_80. Raises DeviceError if NVRTC is missing or does not know the architecture."""
    key = "cubin", nvrtc_version(), arch, source
    (ptx, log), cubin = disk_cache.detach(disk_cache.remembered(key, lambda: _compile(source, arch)))
    return GpuCode(cubin, ptx, _usage(log))


def _compile(source: str, arch: int) -> bytes:
    """The machine code, with its PTX and the compiler's log attached."""
    nvrtc = load_nvrtc()
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    if arch not in known:
        version = ".".join(map(str, nvrtc_version()))
        note = f"it knows {', '.join(f'sm_{number}' for number in known)}"
        raise DeviceError(f"NVRTC {version} cannot compile for sm_{arch}", note=note)
    options = [f"--gpu-architecture=sm_{arch}", "--std=c++17", "--ptxas-options=-v"]
    if nvrtc_version() >= (12, 9):  # its own cache would drop the log, and start the driver, which no fork survives
        options.append("--no-cache")
    if re.search(r"^#include", source, re.MULTILINE):
        options.append(f"--include-path={include_folder()}")
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompilerBug(f"NVRTC refused the generated code ({status.name}):\n{log}")
        return disk_cache.attach([_fetch(program, "PTX").rstrip(b"\0").decode(), log], _fetch(program, "CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(results: tuple[Any, ...]) -> Any:
    if results[0]:
        raise DeviceError(f"NVRTC failed with {results[0].name}")
    return results[-1]


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytearray(_checked(getattr(load_nvrtc(), f"nvrtcGet{what}Size")(program)))
    _checked(getattr(load_nvrtc(), f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _usage(log: str) -> dict[str, Usage]:
    """ptxas reports on each entry, and then on the functions that it calls."""
    usage = {}
    for report in log.split("Compiling entry function '")[1:]:
        symbol, _, text = report.partition("'")
        registers, shared = ((_counts(text, what) or [0])[0] for what in ("registers", "bytes smem"))
        usage[symbol] = Usage(registers, sum(_counts(text, "bytes spill")), shared)
    return usage


def _counts(text: str, what: str) -> list[int]:
    return [int(number) for number in re.findall(rf"(\d+) {what}", text)]
