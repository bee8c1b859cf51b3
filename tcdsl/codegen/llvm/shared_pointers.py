"""Finds the pointers from which a block reaches many elements, so that LLVM sees one address in place of them all.

X[t], X[t + 8], X[t + 16], X[t + 24], Y[t]      ->      the pointer X + t

LLVM's strength reduction weighs formulas for every address in a loop, over all the loops around it, only to find that
those of a tile differ by constants. That is a quarter of its time on a convolution. A pointer that goes through
`freeze` is still stepped from turn to turn, but the addresses made from it are left as displacements.
"""

from __future__ import annotations

from collections import Counter
from typing import TypeAlias

from tcdsl.ir.loops.nodes import Address, Block, Let, Load, Name, Store, Value

Pointer: TypeAlias = tuple[str, Value]  # a buffer and an offset

_MIN_DEPTH = 3  # of loops; in fewer, strength reduction is quick anyway
_MIN_ACCESSES = 4  # such a pointer cannot share an index register, so it costs an addition in each turn


def pointer_of(address: Address) -> Pointer:
    return address.buffer.name, address.offset


def shared_pointers(block: Block, depth: int) -> set[Pointer]:
    """Those of the block's own instructions. `depth` counts the loops around it."""
    if depth < _MIN_DEPTH:
        return set()
    parts = (instruction.value if isinstance(instruction, Let) else instruction for instruction in block)
    addresses = (part.address for part in parts if isinstance(part, Load | Store))
    counts = Counter(pointer_of(a) for a in addresses if isinstance(a.offset, Name) and a.offset.lanes == 1)
    return {pointer for pointer, count in counts.items() if count >= _MIN_ACCESSES}
