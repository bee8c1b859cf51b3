"""Descriptions of processors: this one, or one that LLVM knows by name.

cpu_target(None).vector_bytes      ->  64 on a machine with AVX-512
cpu_target("haswell").registers    ->  16
"""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import sys
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path

from tcdsl.ir.dot_instructions import DOT_INSTRUCTIONS, DotInstruction
from tcdsl.schedule.cost_tables import cpu_costs
from tcdsl.schedule.machines import Cpu, Gpu
from tcdsl.support.errors import ArgumentError, DeviceError

_KIB = 1024


@dataclass(frozen=True)
class _Family:
    """Named processors that get the same code. `needs` are the features that such code may use."""

    names: str
    needs: str
    l1_kib: int
    l2_kib: int
    is_arm: bool = False


_V1 = "sse2"
_V2 = f"{_V1} sse3 ssse3 sse4.1 sse4.2 popcnt"
_V3 = f"{_V2} avx avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_ICE_LAKE = f"{_V4} avx512vbmi avx512vbmi2 avx512vnni avx512ifma avx512bitalg avx512vpopcntdq gfni"
_ARM_8_6 = "lse dotprod i8mm bf16"

# LLVM aborts the process on some names that it does not know, so only these reach it.
_FAMILIES = (
    _Family("x86-64", _V1, 32, 256),
    _Family("x86-64-v2 nehalem westmere", _V2, 32, 256),
    _Family("sandybridge", f"{_V2} avx", 32, 256),
    _Family("ivybridge", f"{_V2} avx f16c", 32, 256),
    _Family("x86-64-v3 haswell broadwell skylake core-avx2", _V3, 32, 256),
    _Family("alderlake raptorlake meteorlake", f"{_V3} avxvnni gfni", 48, 1280),
    _Family("arrowlake lunarlake sierraforest", f"{_V3} avxvnni avxvnniint8 avxifma gfni", 32, 1024),
    _Family("znver1 znver2 znver3", f"{_V3} sse4a", 32, 512),
    _Family("x86-64-v4 skylake-avx512", _V4, 32, 1024),
    _Family("cascadelake", f"{_V4} avx512vnni", 32, 1024),
    _Family("cooperlake", f"{_V4} avx512vnni avx512bf16", 32, 1024),
    _Family("icelake-client rocketlake", _ICE_LAKE, 48, 512),
    _Family("icelake-server tigerlake", _ICE_LAKE, 48, 1280),
    _Family("sapphirerapids emeraldrapids graniterapids", f"{_ICE_LAKE} avx512bf16 avx512fp16 avxvnni", 48, 2048),
    _Family("znver4", f"{_ICE_LAKE} avx512bf16 sse4a", 32, 1024),
    _Family("znver5", f"{_ICE_LAKE} avx512bf16 sse4a avxvnni", 48, 1024),
    _Family("cortex-a53 cortex-a57 cortex-a72", "", 32, 512, is_arm=True),
    _Family("cortex-a55 cortex-a76 cortex-a78", "lse dotprod", 32, 256, is_arm=True),
    _Family("neoverse-n1", "lse dotprod", 64, 1024, is_arm=True),
    _Family("ampere1", _ARM_8_6, 64, 1024, is_arm=True),
    _Family("neoverse-v1", f"{_ARM_8_6} sve", 64, 1024, is_arm=True),
    _Family("neoverse-n2 neoverse-n3 neoverse-v2 neoverse-v3 grace", f"{_ARM_8_6} sve sve2", 64, 1024, is_arm=True),
    _Family("apple-m1", "lse dotprod", 128, 3072, is_arm=True),
    _Family("apple-m2 apple-m3 apple-m4", _ARM_8_6, 128, 3072, is_arm=True),
)
_NAMED = {name: family for family in _FAMILIES for name in family.names.split()}

# The dot instructions that each set of features brings. They have to work on the processor's widest vectors.
_DOTS = {
    "sse2": "pmaddwd",
    "avx2": "vpmaddwd",
    "avxvnni": "vpdpwssd vpdpbusd",
    "avxvnniint8": "vpdpbssd vpdpbuud",
    "dotprod": "sdot udot",
    "i8mm": "usdot",
    "bf16": "bfdot",
}
_AVX512_DOTS = {
    "avx512bw": "vpmaddwd",
    "avx512bw avx512vl avx512vnni": "vpdpwssd vpdpbusd",
    "avx512bw avx512vl avx512bf16": "vdpbf16ps",
}
# LLVM does not report these features of an Arm host. Each has a name in Linux's /proc/cpuinfo, and one in macOS.
_ARM_DOT_FEATURES = {"dotprod": ("asimddp", "DotProd"), "i8mm": ("i8mm", "I8MM"), "bf16": ("bf16", "BF16")}


@functools.cache
def cpu_target(name: str | None = None) -> Cpu:
    """For None, the host or what TCDSL_CPU puts in its place. A named one has the same cache sizes everywhere."""
    if name is None:
        return _stand_in() or host_cpu()
    if name not in _NAMED:
        import difflib

        close = difflib.get_close_matches(name.lower(), _NAMED, n=1)
        raise ArgumentError(
            f"unknown CPU {name!r}",
            note=f"known CPUs: {', '.join(sorted(_NAMED))}",
            hint=f"did you mean cpu:{close[0]}?" if close else 'the target "cpu" is this machine',
        )
    family = _NAMED[name]
    triple = _triple(family.is_arm, is_apple=sys.platform == "darwin")
    return _describe(name, triple, "", set(family.needs.split()), family.l1_kib * _KIB, family.l2_kib * _KIB)


def _stand_in() -> Cpu | None:
    if not (name := os.environ.get("TCDSL_CPU", "").strip()):
        return None
    hint = "unset it, or name an older processor of this kind"
    if name not in _NAMED:
        message = f"TCDSL_CPU is {name!r}, which is no known CPU"
        raise DeviceError(message, note=f"known CPUs: {', '.join(sorted(_NAMED))}", hint=hint)
    if not runs_here(cpu := cpu_target(name)):
        raise DeviceError(f"TCDSL_CPU is {name}, and this machine's {host_cpu().name} cannot run its code", hint=hint)
    return cpu


def runs_here(cpu: Cpu) -> bool:
    host = host_cpu()
    if (cpu.name, cpu.triple, cpu.features) == (host.name, host.triple, host.features):
        return True
    if cpu.triple != host.triple or cpu.name not in _NAMED:
        return False
    present = _enabled(host.features)
    if host.name in _NAMED and _NAMED[host.name].is_arm and present <= _ARM_DOT_FEATURES.keys():  # as on macOS
        present |= set(_NAMED[host.name].needs.split()) - _ARM_DOT_FEATURES.keys()
    return present >= {*_NAMED[cpu.name].needs.split(), *_enabled(cpu.features)}


def _enabled(features: str) -> set[str]:
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


def _triple(is_arm: bool, is_apple: bool) -> str:
    if is_apple:
        return "arm64-apple-macosx11.0.0" if is_arm else "x86_64-apple-macosx11.0.0"
    return "aarch64-unknown-linux-gnu" if is_arm else "x86_64-unknown-linux-gnu"


def _describe(name: str, triple: str, features: str, has: Set[str], l1_bytes: int, l2_bytes: int) -> Cpu:
    if is_arm := not triple.startswith("x86_64"):
        cpu = Cpu(name, triple, features, 16, 32, True, False, l1_bytes, l2_bytes, _dots(_DOTS, has))
    elif "avx512f" in has:
        cpu = Cpu(name, triple, features, 64, 32, True, True, l1_bytes, l2_bytes, _dots(_AVX512_DOTS, has))
    else:
        vector_bytes, dots = 32 if "avx" in has else 16, _dots(_DOTS, has - {"sse2"} if "avx2" in has else has)
        cpu = Cpu(name, triple, features, vector_bytes, 16, "fma" in has, "avx" in has, l1_bytes, l2_bytes, dots)
    return replace(cpu, costs=cpu_costs(name, cpu.vector_bytes, is_arm))


def _dots(table: Mapping[str, str], has: Set[str]) -> tuple[DotInstruction, ...]:
    names = " ".join(names for needs, names in table.items() if has >= set(needs.split()))
    return tuple(DOT_INSTRUCTIONS[name] for name in names.split())


@functools.cache
def host_cpu() -> Cpu:
    import llvmlite.binding as llvm

    machine = platform.machine().lower()
    if machine not in ("x86_64", "aarch64", "arm64") or platform.system() not in ("Linux", "Darwin"):
        raise DeviceError(
            f"there is no CPU back end for {platform.system()} on {machine}",
            hint="use Linux (on Windows, WSL) or macOS, on x86-64 or AArch64",
        )
    triple = _triple(machine != "x86_64", is_apple=sys.platform == "darwin")
    features = llvm.get_host_cpu_features().flatten()
    if machine != "x86_64":
        features = ",".join(filter(None, [features, *_arm_dot_features()]))
    sizes = _darwin_caches() if sys.platform == "darwin" else _linux_caches()
    # Virtual machines report no caches, or absurd ones.
    l1_bytes = sizes[1] if 16 * _KIB <= sizes.get(1, 0) <= 256 * _KIB else 32 * _KIB
    l2_bytes = min(sizes[2], 4096 * _KIB) if sizes.get(2, 0) >= 128 * _KIB else 512 * _KIB
    return _describe(llvm.get_host_cpu_name(), triple, features, _enabled(features), l1_bytes, l2_bytes)


def _arm_dot_features() -> list[str]:
    """In LLVM's spelling. Those that the host lacks are switched off, whatever its name implies."""
    if sys.platform == "darwin":
        has = {name: _sysctl(f"hw.optional.arm.FEAT_{own}") for name, (_, own) in _ARM_DOT_FEATURES.items()}
    else:
        try:
            lines = re.findall(r"^Features\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        except OSError:
            lines = []
        cores = [line.split() for line in lines] or [[]]
        has = {name: all(own in core for core in cores) for name, (own, _) in _ARM_DOT_FEATURES.items()}
    return [f"{'+' if is_present else '-'}{name}" for name, is_present in has.items()]


def _linux_caches() -> dict[int, int]:
    """Bytes of data cache, by level."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, level, size = ((cache / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) * _KIB
        except (OSError, ValueError):
            continue
    return sizes


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    query = ctypes.CDLL(None).sysctlbyname
    failed = query(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return 0 if failed else value.value


def _darwin_caches() -> dict[int, int]:
    # On Apple's processors, level 0 is the fast cores, and a cluster of them shares its L2.
    shared_l2 = _sysctl("hw.perflevel0.l2cachesize") // max(1, _sysctl("hw.perflevel0.cpusperl2"))
    return {
        1: _sysctl("hw.perflevel0.l1dcachesize") or _sysctl("hw.l1dcachesize"),
        2: shared_l2 or _sysctl("hw.l2cachesize"),
    }


def gpu_target(name: str | None) -> Gpu:
    """`name` is an architecture such as "sm_90". Code for the default, sm_80, suits all later ones."""
    if name is None:
        return Gpu(80)
    if not re.fullmatch(r"sm_[1-9][0-9]{1,2}", name) or int(name[3:]) < 75:
        hint = "give sm_75 or a later one, such as sm_80 or sm_90"
        if re.fullmatch("[0-9]", name):
            hint = 'a target names no device: "cuda" runs on the GPU that holds the arguments'
        raise ArgumentError(f"unknown GPU architecture {name!r}", hint=hint)
    return Gpu(int(name[3:]))
