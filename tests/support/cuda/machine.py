"""CUDA C compiled for the host, with calls for its inline PTX, and launched with every access checked by host/.

twin = Twin(source)
twin.launch("fill", (2, 1, 1), (32, 1, 1), 0, [memory.address], [memory])   raises a Finding if it goes wrong
"""

import ctypes
import functools
import itertools
import math
import os
import re
import threading
from ctypes import POINTER, c_char, c_char_p, c_uint, c_uint64, c_void_p

import numpy as np

from tests.support.cuda.inline_ptx import with_calls
from tests.support.cuda.toolchain import HOST, compiled, tool

OUTSIDE, UNSET, SET, READ_ONLY = range(4)  # what a byte of memory is
MAX_BLOCK, MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
MAX_THREADS = 1024
STATIC_SHARED_BYTES = 48 << 10
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 87: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
SECONDS = 60  # of processor time, after which a launch counts as hung

_MARGIN = 1 << 16  # so that a stray access lands in no other memory
_UNDEFINED = "signed-integer-overflow,integer-divide-by-zero,shift-exponent,float-cast-overflow,bounds,alignment,bool"
# Unoptimised code compiles fastest, and keeps every access that the text has.
_FLAGS = [
    *["-O0", "-g1", "-w", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-exceptions", "-fno-rtti"],
    *["-fno-extern-tls-init", "-ftls-model=global-dynamic", "-mtls-dialect=gnu", "-fno-stack-protector"],
    *[f"-fsanitize=thread,return,unreachable,{_UNDEFINED}", "--param=tsan-distinguish-volatile=1"],
    *["--param=tsan-instrument-func-entry-exit=0", "-nostdinc", f"-I{HOST / 'include'}"],
]
_SCALAR_BYTES = {"bool": 1, "char": 1, "short": 2, "half": 2, "__half": 2, "__nv_bfloat16": 2, "long": 8, "double": 8}
_SCALAR_BYTES |= {"int": 4, "unsigned": 4, "float": 4}
_KERNEL = re.compile(
    r"__global__\s+(?:void\s+)?(?:__launch_bounds__\(\s*(\d+)[^)]*\)\s*)?(?:void\s+)?(\w+)\s*\((.*?)\)", re.S
)
_SHARED = re.compile(r"([^;{}]*\b__shared__\b[^;\[]*?)(\w+\s*(?:\[[^;]*)?);")
_launching = threading.Lock()
_seeds = itertools.count(int(os.environ.get("TCDSL_TEST_SEED", "0")))


class Finding(AssertionError):
    """A fault in a kernel: a race, a stray access, undefined behaviour and so on."""


class _Region(ctypes.Structure):
    _fields_ = (
        *[("name", c_char_p), ("begin", c_void_p), ("size", c_uint64), ("states", c_void_p)],
        *[("granule", c_uint64), ("slot", c_uint64)],
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *[("enter", c_void_p), ("arguments", POINTER(c_void_p)), ("grid", c_uint * 3), ("block", c_uint * 3)],
        *[("regions", POINTER(_Region)), ("region_count", c_uint64), ("image", c_void_p), ("image_end", c_void_p)],
        *[("seed", c_uint64), ("seconds", c_uint64), ("allow_unset", c_uint64)],
        *[("message", c_char * 1024), ("places", c_uint64 * 2)],
    )


class Memory:
    """Bytes that start `skew` after a multiple of 256, with a state for each. Unset bytes hold NaNs."""

    def __init__(self, name, size, state, skew=0, granule=4):
        store = np.zeros(size + 2 * _MARGIN, np.uint8)
        start = _MARGIN - store.ctypes.data % 256 + skew
        self.name, self.granule = name, granule
        self.address = store.ctypes.data + start
        self.bytes = store[start : start + size]
        self.states = np.zeros(size, np.uint8)
        if state != OUTSIDE:
            self.states[:] = state
            self.bytes[:] = 0xFF if state == UNSET else 0

    def region(self, slot=None):
        states = self.states.ctypes.data if slot is None else None
        return _Region(self.name.encode(), self.address, self.bytes.size, states, self.granule, slot or 0)


@functools.cache
def _runtime():
    text = "".join(f'#include "{path.name}"\n' for path in sorted(HOST.glob("*.cpp")))
    flags = ["-O2", "-shared", "-fPIC", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
    return compiled("runtime.cpp", text, [*flags, "-fno-strict-aliasing", f"-I{HOST}", "-lm", "-lrt"])


@functools.cache
def _header():
    return compiled("prelude.h", '#include "cuda_host.h"\n', _FLAGS, "prelude.h.gch").with_suffix("")


def _declared_alignment(declaration):
    """All that a kernel may count on."""
    if match := re.search(r"(?:__align__|alignas)\((\d+)\)", declaration):
        return int(match[1])
    return _SCALAR_BYTES.get(declaration.split()[-1], 16)


class Twin:
    """The host's counterpart of a cubin. Its kernels take only pointers and `long long`s, which travel alike."""

    def __init__(self, source):
        self._lines = source.split("\n")
        code = re.sub(r"//[^\n]*|/\*.*?\*/", "", source, flags=re.S)
        self.parameter_counts, self.thread_limits, self._alignments = {}, {}, {}
        for bound, symbol, parameters in _KERNEL.findall(code):
            self.parameter_counts[symbol] = len(parameters.split(",")) if parameters.strip() else 0
            self.thread_limits[symbol] = int(bound or MAX_THREADS)
        self._dynamic = set()
        for declaration, names in _SHARED.findall(code):
            for name in re.findall(r"(?:^|,)\s*(\w+)", names):
                self._alignments[name] = min(_declared_alignment(declaration), self._alignments.get(name, 128))
                if "extern" in declaration.split():
                    self._dynamic.add(name)
        flags = [*_FLAGS, "-include", _header(), "-shared", "-nostdlib", "-Wl,--wrap=__tls_get_addr", _runtime()]
        arch = re.search(r"^//.* for sm_(\d+)\b", source, re.M)
        flags.append(f"-D__CUDA_ARCH__={arch[1] if arch else 80}0")
        self._path = compiled("kernel.cu", f"{with_calls(source)}\n{self._entrances()}", flags)
        self._library = ctypes.CDLL(str(self._path))
        self._shared = list(self._shared_variables()) if self._alignments else []

    def _entrances(self):
        lines = ['extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];']
        lines += ["#pragma GCC visibility push(default)", "char* sim_image[] = {__ehdr_start, _end};"]
        for name in sorted(self._dynamic):
            lines.append(rf'asm(".pushsection .tbss,\"awT\",@nobits; {name}: .zero 1; .size {name}, 1; .popsection");')
        for symbol, count in self.parameter_counts.items():
            types, values = ",".join(["void*"] * count), ",".join(f"sim_p[{k}]" for k in range(count))
            lines.append(f'extern "C" __attribute__((no_sanitize_thread)) void sim_enter_{symbol}(void** sim_p)')
            lines.append(f"{{ ((void (*)({types})){symbol})({values}); }}")
        return "\n".join(lines)

    def _shared_variables(self):
        """(function, name, slot, size) for each."""
        for line in tool("nm", "--format=sysv", "--demangle", "--defined-only", self._path).splitlines():
            fields = [field.strip() for field in line.rsplit("|", 6)]
            if len(fields) == 7 and fields[3] == "TLS" and not fields[0].startswith("guard variable"):
                owner, _, name = fields[0].rpartition("::")
                yield owner, name, int(fields[1], 16), int(fields[4], 16)

    def _shared_of(self, symbol):
        return [entry for entry in self._shared if entry[0] == symbol or entry[0] not in self.parameter_counts]

    def static_shared_bytes(self, symbol):
        return sum(size for owner, _, _, size in self._shared if owner == symbol)

    def refusal(self, symbol, grid, block, shared_bytes, shared_limit):
        """Why a GPU would not start this launch, if it would not."""
        for name, shape, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(shape, limits, strict=True)):
                return f"the {name} {tuple(shape)} is not between 1 and {limits}"
        if math.prod(block) > (limit := min(self.thread_limits[symbol], MAX_THREADS)):
            return f"the block {tuple(block)} has more than {limit} threads"
        static = self.static_shared_bytes(symbol)
        if static > STATIC_SHARED_BYTES or static + shared_bytes > shared_limit:
            return f"{static} static and {shared_bytes} dynamic bytes are too much shared memory"
        return None

    def launch(self, symbol, grid, block, shared_bytes, addresses, memories, arch=80, allow_unset=False):
        if reason := self.refusal(symbol, grid, block, shared_bytes, SHARED_BYTES.get(arch, 99 << 10)):
            raise Finding(f"{symbol}: launch limit: {reason}")
        if len(addresses) != self.parameter_counts[symbol]:
            raise Finding(f"{symbol} takes {self.parameter_counts[symbol]} parameters, not {len(addresses)}")
        shared, dynamic = {}, None
        for owner, name, slot, size in self._shared_of(symbol):
            skew = self._alignments.get(name, 16)
            if owner or name not in self._dynamic:
                shared[slot] = Memory(f"shared {name}", size, UNSET, skew)
            else:
                shared[slot] = dynamic = dynamic or Memory("dynamic shared memory", shared_bytes, UNSET, skew)
        regions = [memory.region(slot) for slot, memory in shared.items()] + [memory.region() for memory in memories]
        launch = _Launch(
            ctypes.cast(self._library[f"sim_enter_{symbol}"], c_void_p),
            (c_void_p * len(addresses))(*addresses),
            tuple(grid),
            tuple(block),
            (_Region * len(regions))(*regions),
            len(regions),
            *(c_void_p * 2).in_dll(self._library, "sim_image"),
            next(_seeds),
            SECONDS,
            allow_unset,
        )
        with _launching:
            self._library.sim_launch(ctypes.byref(launch))
        if launch.message:
            raise Finding(self._explain(symbol, launch.message.decode(), launch.places))

    def _explain(self, symbol, message, places):
        excerpts = [f"  in {self._path.with_name('kernel.cu')}"]
        for k, place in enumerate(places):
            if f"@{k}" in message:
                found = tool("addr2line", "--inlines", "-e", self._path, hex(max(place - 1, 0)))
                numbers = [int(n) for n in re.findall(r"kernel\.cu:(\d+)", found) if int(n) <= len(self._lines)]
                message = message.replace(f"@{k}", f"line {numbers[0]}" if numbers else "an unknown line")
                excerpts += [f"{number:6}  {self._lines[number - 1].strip()}" for number in numbers]
        return "\n".join([f"{symbol}, {message}", *excerpts])


twin_of = functools.lru_cache(256)(Twin)
