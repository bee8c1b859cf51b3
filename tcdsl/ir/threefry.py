"""The generator behind `random`: Threefry-2x32 with 13 rounds, from Salmon et al., "Parallel random numbers: as easy as
1, 2, 3" (2011). It works on any 32-bit words that have `+` and `^`, so the back ends share it.

first_word(key=(0, 0), counter=(0, 0), ...)   ->   0x9D1C5EC6
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Word = TypeVar("Word", bound=Any)

ROUNDS = 13  # the fewest for which its authors publish test vectors, and know of no statistical flaw
RANDOM_BITS = 24  # all that a float32 holds evenly spaced in [0, 1)
ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA


def first_word(key: tuple[Word, Word], counter: tuple[Word, Word], rotate: Callable[[Word, int], Word]) -> Word:
    """Of the two that it gives. `rotate` turns a word to the left."""
    keys = (*key, key[0] ^ key[1] ^ KEY_PARITY)
    x, y = counter[0] + key[0], counter[1] + key[1]
    for done in range(1, ROUNDS):
        x = x + y
        y = rotate(y, ROTATIONS[(done - 1) % len(ROTATIONS)]) ^ x
        if done % 4 == 0:
            step = done // 4
            x, y = x + keys[step % 3], y + (keys[(step + 1) % 3] + step)
    total: Word = x + y  # the rest of the last round changes only the second word
    return total
