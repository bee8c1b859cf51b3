"""The method that all suites share: cases go in, a table of checked timings comes out.

case = Case("square", "matmul", lambda: matmul(A, B), {"NumPy": lambda: A @ B}, flops=2 * 1024**3)
all_right = compete([case], settings)
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tcdsl
from tcdsl.measure import best_time, peak_bandwidth, peak_flops

PAUSE = 0.02  # seconds, for the previous contender's threads to stop spinning
TURN = 0.04  # seconds of calls in one round
TOLERANCES = {"float32": 1e-4, "float64": 1e-12}  # of the largest element; both sides round long sums


@dataclass(frozen=True)
class Settings:
    chosen: Mapping[str, set[str]]  # filter words by kind; a kind with none allows all
    rounds: int

    def wants(self, **words: str) -> bool:
        return all(word in self.chosen[kind] or not self.chosen[kind] for kind, word in words.items())

    def combinations(self, filters: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, ...]]:
        """Each wanted choice of one word of every kind."""
        return itertools.product(*([w for w in words if self.wants(**{kind: w})] for kind, words in filters.items()))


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
    traffic: int = 0  # bytes that must be read or written; give it where memory may be the limit


class Machine:
    """How calls are timed, and what limits them: here, on the CPU."""

    def __str__(self) -> str:
        return f"{tcdsl.get_num_threads()} threads"

    def time(self, call: Callable[[], object]) -> float:
        """The seconds of one call, from one turn."""
        return best_time(call, TURN, calls=2)

    def peak_flops(self, dtype: str) -> float:
        return peak_flops(dtype)

    def peak_bandwidth(self) -> float:
        return peak_bandwidth()


CPU = Machine()


def difference(ours: Any, theirs: Any) -> float:
    """The largest error as a share of the largest element; infinite if there is a NaN."""
    if isinstance(theirs, tuple | list):
        return max(difference(*pair) for pair in zip(ours, theirs, strict=True))
    actual, expected = (np.asarray(x.detach().cpu() if hasattr(x, "detach") else x) for x in (ours, theirs))
    error = float(np.abs(actual.reshape(expected.shape) - expected).max() / (np.abs(expected).max() or 1))
    return math.inf if math.isnan(error) else error


def race(
    contenders: Sequence[Callable[[], object]], rounds: int, pause: float = PAUSE, machine: Machine = CPU
) -> list[float]:
    """Each contender's best time. They take turns, so a slow spell of the machine falls on all alike."""
    best = [math.inf] * len(contenders)
    for _ in range(rounds):
        for place, contender in enumerate(contenders):
            time.sleep(pause)
            best[place] = min(best[place], machine.time(contender))
    return best


def disagreements(case: Case) -> list[str]:
    """A phrase for each peer whose result is not ours."""
    result = case.ours()
    errors = {name: difference(result, peer()) for name, peer in case.peers.items()}
    return [f"from {name} by {error:.1e}" for name, error in errors.items() if error > TOLERANCES[case.dtype]]


def floor(case: Case, peaks: dict[str, str], machine: Machine = CPU) -> tuple[float, str]:
    """The seconds that the case takes at the peak that limits it, and which that is. Notes the peaks in `peaks`."""
    time.sleep(case.pause)
    floors = [(case.flops / machine.peak_flops(case.dtype), "FMA")]
    peaks[f"FMA peak, {case.dtype}"] = f"{machine.peak_flops(case.dtype) / 1e9:.0f} GFLOP/s"
    if case.traffic:
        floors.append((case.traffic / machine.peak_bandwidth(), "copy"))
        peaks["copy bandwidth"] = f"{machine.peak_bandwidth() / 1e9:.0f} GB/s (data that fits in a cache can pass it)"
    return max(floors)


def compete(cases: Iterable[Case], settings: Settings, machine: Machine = CPU) -> bool:
    """Check, time and print each case as it comes, then sum up each group. False if a value was wrong."""
    print(f"{machine}, best of {settings.rounds} rounds; ratio = peer's time / ours")
    print(f"{'case':44}{'ours ms':>9}{'peer ms':>9}{'ratio':>7}{'GFLOP/s':>9}{'of peak':>12}  peer")
    groups: defaultdict[str, list[tuple[float, float, str]]] = defaultdict(list)
    peaks: dict[str, str] = {}
    all_right = True
    for case in cases:
        least, limit = floor(case, peaks, machine)
        if wrong := disagreements(case):
            print(f"{case.name:44}WRONG: differs {', '.join(wrong)} of the largest element", flush=True)
            all_right = False
            continue
        ours, *others = race([case.ours, *case.peers.values()], settings.rounds, case.pause, machine)
        theirs, peer = min(zip(others, case.peers, strict=True))
        ratio, share = theirs / ours, least / ours
        groups[case.group].append((ratio, share, case.name))
        times = f"{ours * 1e3:9.3f}{theirs * 1e3:9.3f}{ratio:7.2f}"
        print(f"{case.name:44}{times}{case.flops / ours / 1e9:9.1f}{share:7.0%} {limit:4}  {peer}", flush=True)

    if not peaks:
        print("no case has all of these filter words")
        return False
    print(f"\n{'geometric means':44}{'cases':>9}{'ratio':>9}{'of peak':>9}  worst")
    for group, rows in groups.items():
        ratios, shares, _ = zip(*rows, strict=True)
        worst, _, name = min(rows)
        means = f"{statistics.geometric_mean(ratios):9.2f}{statistics.geometric_mean(shares):9.0%}"
        print(f"{group:44}{len(rows):9}{means}  {worst:.2f} ({name})")
    for name, peak in peaks.items():
        print(f"measured {name}: {peak}")
    return all_right
