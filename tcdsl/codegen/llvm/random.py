"""The generator behind `random`, as vector instructions.

threefry(key_low, key_high, n_low, n_high)      # 13 rounds of add, rotate and xor
"""

from __future__ import annotations

from tcdsl.codegen.llvm.lanes import Lanes
from tcdsl.ir.threefry import first_word


def threefry(key_low: Lanes, key_high: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return first_word((key_low, key_high), (low, high), lambda x, by: x.intrinsic("fshl", x, by))
