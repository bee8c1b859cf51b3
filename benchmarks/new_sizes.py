"""What a size that was never seen costs a def of one statement: time beyond a repeated call's, and memory.

first_and_repeated(vector, rounds=6)   ->  9e-6, 4e-6
growth(vector)                         ->  0 bytes, 3 kernels
"""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

import tcdsl

SOURCE = "def add(float(N) A, float(N) B) -> (C) { C(i) = A(i) + B(i) }"
SIZES = 100_000
ROUND = 200  # sizes; few enough for every cache of calls to hold them until they are repeated
SMALLEST = 1000


def seconds_a_call(add: tcdsl.Function, vectors: Sequence[Any]) -> float:
    start = time.perf_counter()
    for x in vectors:
        add(x, x)
    return (time.perf_counter() - start) / len(vectors)


def first_and_repeated(vector: Any, rounds: int) -> tuple[float, float]:
    """The best seconds of a call on a new slice of `vector`, and of a later call on the same one."""
    add, firsts, repeats = tcdsl.define(SOURCE).add, [], []
    sizes = random.Random(0).sample(range(SMALLEST, SMALLEST + ROUND * (rounds + 1)), ROUND * (rounds + 1))
    for start in range(0, len(sizes), ROUND):  # the first round compiles
        vectors = [vector[:size] for size in sizes[start : start + ROUND]]
        firsts.append(seconds_a_call(add, vectors))
        repeats.append(min(seconds_a_call(add, vectors) for _ in range(3)))
    return min(firsts), min(repeats)


def growth(vector: Any) -> tuple[int, int]:
    """Over `SIZES` slices: the bytes that the process has gained in the second half of them, and the kernels."""
    add, held = tcdsl.define(SOURCE).add, []
    sizes = random.Random(0).sample(range(1, SIZES + 1), SIZES)
    for half in sizes[: SIZES // 2], sizes[SIZES // 2 :]:
        for size in half:
            add(x := vector[:size], x)
        held.append(psutil.Process().memory_info().rss)
    return held[1] - held[0], add.kernel_count


def is_right(vector: Any) -> bool:
    add = tcdsl.define(SOURCE).add
    return all(np.array_equal(add(x, x), x + x) for x in (vector[:size] for size in range(SMALLEST, SMALLEST + ROUND)))
