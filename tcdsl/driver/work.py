"""Rough times, in nanoseconds, for deciding whether a kernel is worth compiling. They are the same on every machine.

run_time(matmul, {"M": m, "K": 768, "N": 768}, "cpu")   ->  a formula in m: about 18,000 * m + 240,000
compile_time(matmul, "cpu")                             ->  75,000,000
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tcdsl.arith.extents import Extent, product, volume
from tcdsl.arith.size_formulas import Sizes, extent_of, extents_of, is_size_formula
from tcdsl.arith.sizes import all_tensors
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.tensor.bodies import in_their_loops, over_all_turns
from tcdsl.ir.tensor.nodes import Def, Index

# Of one core with AVX2.
_OPERATIONS_PER_NANOSECOND = 100  # in the units of `cost`, where a term of a matmul is 3
_BYTES_PER_NANOSECOND = 10
_TURN_OPERATIONS = 200  # a turn waits for the one before it, for at least the 8 cycles of a multiply and an add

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
    operations: Extent = 0
    for statement, loops in in_their_loops(definition.body):
        each_turn = _points(statement.indices, sizes) * max(cost(statement.value, *statement.guards), 1)
        operations += _points([loop.index for loop in loops], sizes) * (each_turn + _TURN_OPERATIONS * bool(loops))
    size: Extent = sum(product(extents_of(t, sizes)) * t.type.bytes for t in all_tensors(definition))
    time = operations // _OPERATIONS_PER_NANOSECOND + size // _BYTES_PER_NANOSECOND
    return time // _GPU_SPEED if target.startswith("cuda") else time


def may_be_long(definition: Def, sizes: Sizes) -> Extent:
    """Above 0 at the sizes where a CPU may take long enough for Ctrl-C to matter."""
    statements = itertools.starmap(over_all_turns, in_their_loops(definition.body))
    if all(is_size_formula(bound, sizes) for statement in statements for bound in statement.bounds):
        return run_time(definition, sizes, "cpu") // _LONG_TIME
    return 1


def _points(indices: Sequence[Index], sizes: Sizes) -> Extent:
    extents: list[Extent] = []
    for index in indices:
        is_known = is_size_formula(index.start, sizes) and is_size_formula(index.stop, sizes)
        extents.append(extent_of(index.stop, sizes) - extent_of(index.start, sizes) if is_known else _UNKNOWN_EXTENT)
    return volume(extents)
