"""Rough times, in nanoseconds, for deciding whether a kernel is worth compiling. They are the same on every machine.

run_time(matmul, {"M": m, "K": 768, "N": 768}, "cpu")   ->  a formula in m: about 18,000 * m + 240,000
compile_time(matmul, "cpu")                             ->  75,000,000
"""

from __future__ import annotations

from tcdsl.arith.extents import Extent, product, volume
from tcdsl.arith.size_formulas import Sizes, extent_of, extents_of, is_size_formula
from tcdsl.arith.sizes import all_tensors
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.tensor.nodes import Def, Statement

# Of one core with AVX2.
_OPERATIONS_PER_NANOSECOND = 100  # in the units of `cost`, where a term of a matmul is 3
_BYTES_PER_NANOSECOND = 10

_COMPILE_TIME, _COMPILE_TIME_PER_STATEMENT = 50_000_000, 25_000_000

_GPU_SPEED, _GPU_COMPILE_TIME = 50, 4  # times a CPU's; estimates, as no GPU has run this code

# A tenth of a second if all loads miss, or nothing runs in vectors. Signal handlers first run after two tenths.
_LONG_TIME = 400_000

_UNKNOWN_EXTENT = 4  # of a range that depends on data or on another index, as a window's does


def compile_time(definition: Def, target: str) -> int:
    time = _COMPILE_TIME + _COMPILE_TIME_PER_STATEMENT * len(definition.statements)
    return time * _GPU_COMPILE_TIME if target.startswith("cuda") else time


def run_time(definition: Def, sizes: Sizes, target: str) -> Extent:
    """Every point is counted, whatever guards and fusion spare, and every tensor's bytes once."""
    operations: Extent = sum(_points(s, sizes) * max(cost(s.value, *s.guards), 1) for s in definition.statements)
    size: Extent = sum(product(extents_of(t, sizes)) * t.type.bytes for t in all_tensors(definition))
    time = operations // _OPERATIONS_PER_NANOSECOND + size // _BYTES_PER_NANOSECOND
    return time // _GPU_SPEED if target.startswith("cuda") else time


def may_be_long(definition: Def, sizes: Sizes) -> Extent:
    """Above 0 at the sizes where a CPU may take long enough for Ctrl-C to matter."""
    if all(is_size_formula(bound, sizes) for statement in definition.statements for bound in statement.bounds):
        return run_time(definition, sizes, "cpu") // _LONG_TIME
    return 1


def _points(statement: Statement, sizes: Sizes) -> Extent:
    extents: list[Extent] = []
    for index in statement.indices:
        is_known = is_size_formula(index.start, sizes) and is_size_formula(index.stop, sizes)
        extents.append(extent_of(index.stop, sizes) - extent_of(index.start, sizes) if is_known else _UNKNOWN_EXTENT)
    return volume(extents)
