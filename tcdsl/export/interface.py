"""What a C caller sees of a kernel on any target: its name, its run-time sizes, its pointers and its status codes.

interface.parameters()   ->   ["int64_t size_N", "const float *in_X", "float *out_Y"]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from tcdsl.arith.extents import Extent, Symbol
from tcdsl.driver.prepared import PreparedCall
from tcdsl.ir.concrete.program import Array, Role
from tcdsl.ir.tensor.leading import ELLIPSIS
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
    ERROR_SIZE = 7  # only from a function with run-time sizes


@dataclass(frozen=True)
class Interface:
    name: str
    call: PreparedCall
    dynamic: Sequence[str] = ()  # the names of the call's symbols, in the order in which C passes them

    @property
    def symbols(self) -> list[Symbol]:
        return sorted(self.call.signature.symbols, key=lambda symbol: self.dynamic.index(symbol.name))

    @property
    def conditions(self) -> list[Extent]:
        """The kernel may run where all are 0 or more."""
        sizes = dict(self.call.signature.sizes)
        limits = [margin for s in self.symbols for margin in (sizes[s.name] - s.least, s.most - sizes[s.name])]
        return [*limits, *self.call.conditions]

    @property
    def arrays(self) -> list[Array]:
        """One for each pointer: the inputs, then the outputs."""
        return [self.call.program.arrays[name] for name in self.call.program.arguments]

    @property
    def outputs(self) -> list[Array]:
        return self.arrays[self.input_count :]

    @property
    def input_count(self) -> int:
        return sum(array.role is Role.INPUT for array in self.arrays)

    @property
    def byte_counts(self) -> list[Extent]:
        return [array.size * array.type.bytes for array in self.arrays]

    def size_parameters(self) -> list[str]:
        return [f"int64_t {size_name(symbol)}" for symbol in self.symbols]

    def parameters(self) -> list[str]:
        return self.size_parameters() + [
            f"{'const ' * (a.role is Role.INPUT)}{_C_TYPES.get(a.type, f'{a.type.value}_t')} *{parameter_name(a)}"
            for a in self.arrays
        ]

    def shape_function(self, output: Array) -> str:
        return f"{self.name}_{output.name}_shape"

    @property
    def sites(self) -> list[Site]:
        sites = [site for site in self.call.program.sites if isinstance(site, Site)]
        assert len(sites) == len(self.call.program.sites)
        return sites

    @property
    def kernel_checks_sizes(self) -> bool:
        """Whether some sizes that meet all `conditions` may still be refused, by the kernel's first steps."""
        return bool(self.dynamic) and not all(site.reads_data for site in self.sites)

    def status_table(self) -> list[int]:
        """With `t` this table and `r` an error record from `site`, the status is `t[t[2*site] + r[t[2*site + 1]]]`."""
        places: list[int] = []
        codes: list[int] = []
        for site in self.sites:
            places += [2 * len(self.sites) + len(codes), 2 + len(site.indices)]
            codes += [self.status_of(site, fault).value for fault in site.faults]
        return places + codes

    def status_of(self, site: Site, fault: Fault) -> Status:
        if self.dynamic and not site.reads_data:
            return Status.ERROR_SIZE
        return Status.ERROR_BOUNDS if isinstance(fault, OutOfBounds) else Status.ERROR_DIVISION


def parameter_name(array: Array) -> str:
    return _PREFIXES[array.role] + array.name


def size_name(symbol: Symbol) -> str:
    return "leading_size" if symbol.name == ELLIPSIS else f"size_{symbol.name}"
