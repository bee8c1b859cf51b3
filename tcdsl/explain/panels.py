"""What became of the temporaries that dwarf the arguments, found by comparing the arrays before and after the pass.

Chamfer's gradient   ->   "panels: S (61.0 MiB) is never stored whole, and is computed in each of 2 passes"
"""

from __future__ import annotations

from collections.abc import Iterator

from tcdsl.explain.words import stem
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops.uses import loops_in, nests_of, written_in
from tcdsl.lower.panels.writer import PANEL


def describe_panels(before: LoopedProgram, after: LoopedProgram) -> Iterator[str]:
    sweeps = [loop for loop in loops_in(after.steps) if loop.turn.name.endswith(PANEL)]
    innermost = [loop for loop in sweeps if not any(loops_in(loop.body))]
    for name in dict.fromkeys(nest.written for nest in nests_of(before.steps)):
        if name not in after.arrays:
            array = before.arrays[name]
            passes = sum(
                any(_may_be_a_part(after.arrays[new], array) for new in written_in([loop])) for loop in innermost
            )
            again = f", and is computed in each of {passes} passes" * (passes > 1)
            size = array.typical_size * array.type.bytes / 2**20
            yield f"panels: {name} ({size:,.1f} MiB) is never stored whole{again}"


def _may_be_a_part(new: Array, table: Array) -> bool:
    return stem(new.name) == stem(table.name) and len(new.shape) == len(table.shape)
