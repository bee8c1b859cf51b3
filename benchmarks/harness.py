"""The method that all suites share: cases go in, a table of checked timings comes out.

case = Case("square", "matmul", lambda: matmul(A, B), {"NumPy": lambda: A @ B}, flops=2 * 1024**3)
all_right = compete([case], settings)
"""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tcdsl
from tcdsl.measure import best_time, peak_flops

PAUSE = 0.02  # seconds, for the previous contender's threads to stop spinning
TURN = 0.04  # seconds of calls in one round
TOLERANCES = {"float32": 1e-4, "float64": 1e-12}  # of the largest element; both sides round long sums


@dataclass(frozen=True)
class Settings:
    chosen: Mapping[str, set[str]]  # filter words by kind; a kind with none allows all
    rounds: int

    def wants(self, **words: str) -> bool:
        return all(word in self.chosen[kind] or not self.chosen[kind] for kind, word in words.items())


@dataclass(frozen=True)
class Case:
    """Each call returns an array or a sequence of them. The ratio is taken against the fastest peer."""

    name: str
    group: str  # the cases that share a geometric mean
    ours: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any]]
    flops: int
    dtype: str = "float32"
    pause: float = PAUSE


def difference(ours: Any, theirs: Any) -> float:
    """The largest error as a share of the largest element; infinite if there is a NaN."""
    if isinstance(theirs, tuple | list):
        return max(difference(*pair) for pair in zip(ours, theirs, strict=True))
    expected = np.asarray(theirs)
    error = float(np.abs(ours.reshape(expected.shape) - expected).max() / np.abs(expected).max())
    return math.inf if math.isnan(error) else error


def race(contenders: Sequence[Callable[[], object]], rounds: int, pause: float = PAUSE) -> list[float]:
    """Each contender's best time. They take turns, so a slow spell of the machine falls on all alike."""
    best = [math.inf] * len(contenders)
    for _ in range(rounds):
        for place, contender in enumerate(contenders):
            time.sleep(pause)
            best[place] = min(best[place], best_time(contender, TURN, calls=2))
    return best


def compete(cases: Iterable[Case], settings: Settings) -> bool:
    """Check, time and print each case as it comes, then sum up each group. False if a value was wrong."""
    print(f"{tcdsl.get_num_threads()} threads, best of {settings.rounds} rounds; ratio = peer's time / ours")
    print(f"{'case':40}{'ours ms':>9}{'peer ms':>9}{'ratio':>7}{'GFLOP/s':>9}{'of peak':>9}  peer")
    groups: defaultdict[str, list[tuple[float, float, str]]] = defaultdict(list)
    peaks: dict[str, float] = {}
    all_right = True
    for case in cases:
        if case.dtype not in peaks:
            time.sleep(case.pause)
            peaks[case.dtype] = peak_flops(case.dtype)
        result = case.ours()
        error = max(difference(result, peer()) for peer in case.peers.values())
        if error > TOLERANCES[case.dtype]:
            print(f"{case.name:40}WRONG: differs by {error:.1e} of the largest element", flush=True)
            all_right = False
            continue
        ours, *others = race([case.ours, *case.peers.values()], settings.rounds, case.pause)
        theirs, peer = min(zip(others, case.peers, strict=True))
        ratio, speed = theirs / ours, case.flops / ours
        share = speed / peaks[case.dtype]
        groups[case.group].append((ratio, share, case.name))
        times = f"{ours * 1e3:9.3f}{theirs * 1e3:9.3f}"
        print(f"{case.name:40}{times}{ratio:7.2f}{speed / 1e9:9.1f}{share:9.0%}  {peer}", flush=True)

    print(f"\n{'geometric means':40}{'cases':>9}{'ratio':>9}{'of peak':>9}  worst")
    for group, rows in groups.items():
        ratios, shares, _ = zip(*rows, strict=True)
        worst, _, name = min(rows)
        means = f"{statistics.geometric_mean(ratios):9.2f}{statistics.geometric_mean(shares):9.0%}"
        print(f"{group:40}{len(rows):9}{means}  {worst:.2f} ({name})")
    for dtype, peak in peaks.items():
        print(f"measured FMA peak, {dtype}: {peak / 1e9:.0f} GFLOP/s")
    return all_right
