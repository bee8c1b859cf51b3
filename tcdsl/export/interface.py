"""What a C caller sees of a kernel on any target: its name, its pointers and its status codes.

interface.parameters()   ->   ["const float *in_X", "float *out_Y"]
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from tcdsl.driver.prepared import PreparedCall
from tcdsl.ir.concrete.program import Array, Role
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.faults import Fault, OutOfBounds, Site

_C_TYPES = {
    Type.BOOL: "bool",
    Type.FLOAT16: "uint16_t",
    Type.BFLOAT16: "uint16_t",
    Type.FLOAT32: "float",
    Type.FLOAT64: "double",
}
# A prefix also keeps a user's name from being a keyword or a macro, as I is after <complex.h>.
_PREFIXES = {Role.INPUT: "in_", Role.OUTPUT: "out_", Role.UPDATED: "inout_"}


class Status(IntEnum):
    """Headers of all versions meet in one program, so a code never changes its meaning."""

    OK = 0
    ERROR_BOUNDS = 1
    ERROR_DIVISION = 2
    ERROR_MEMORY = 3
    ERROR_POINTER = 4
    ERROR_THREADS = 5
    ERROR_DEVICE = 6


@dataclass(frozen=True)
class Interface:
    name: str
    call: PreparedCall

    @property
    def arrays(self) -> list[Array]:
        """One for each pointer: the inputs, then the outputs."""
        return [self.call.program.arrays[name] for name in self.call.program.arguments]

    @property
    def input_count(self) -> int:
        return sum(array.role is Role.INPUT for array in self.arrays)

    @property
    def byte_counts(self) -> list[int]:
        return [array.size * array.type.bytes for array in self.arrays]

    def parameters(self) -> list[str]:
        return [
            f"{'const ' * (a.role is Role.INPUT)}{_C_TYPES.get(a.type, f'{a.type.value}_t')} *{parameter_name(a)}"
            for a in self.arrays
        ]

    @property
    def sites(self) -> list[Site]:
        sites = [site for site in self.call.program.sites if isinstance(site, Site)]
        assert len(sites) == len(self.call.program.sites)
        return sites

    def status_table(self) -> list[int]:
        """With `t` this table and `r` an error record from `site`, the status is `t[t[2*site] + r[t[2*site + 1]]]`."""
        places: list[int] = []
        codes: list[int] = []
        for site in self.sites:
            places += [2 * len(self.sites) + len(codes), 2 + len(site.indices)]
            codes += [status_of(fault).value for fault in site.faults]
        return places + codes


def parameter_name(array: Array) -> str:
    return _PREFIXES[array.role] + array.name


def status_of(fault: Fault) -> Status:
    return Status.ERROR_BOUNDS if isinstance(fault, OutOfBounds) else Status.ERROR_DIVISION
