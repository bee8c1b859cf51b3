"""What a C caller sees of a kernel on any target: its name, its pointers and its status codes.

interface.parameters()   ->   ["const float *in_X", "float *out_Y"]
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from tcdsl.ir.tensor.concrete import Array, Concrete, Role
from tcdsl.ir.tensor.nodes import Def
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
    source: str
    definition: Def
    sizes: Mapping[str, int]  # and static scalars
    program: Concrete

    @property
    def arrays(self) -> list[Array]:
        """One for each pointer: the inputs, then the outputs."""
        return [self.program.arrays[name] for name in self.program.arguments]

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
        sites = [site for site in self.program.sites if isinstance(site, Site)]
        assert len(sites) == len(self.program.sites)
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
