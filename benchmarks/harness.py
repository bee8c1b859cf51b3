"""The method that all suites share: cases go in, a table of checked timings comes out.

case = Case("square", "matmul", lambda: matmul(A, B), {"NumPy": lambda: A @ B}, flops=2 * 1024**3)
all_right = compete([case], settings)
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tcdsl
from benchmarks.results import Results, Timing, mean_and_worst
from tcdsl.driver.options import chosen
from tcdsl.tuning import measure

PAUSE = 0.02  # seconds, for the previous contender's threads to stop spinning
OPENBLAS_PAUSE = 0.15  # seconds: its threads spin for far longer than PyTorch's
TURN = 0.03  # seconds of calls in one round
HOPELESS = 3  # after two rounds, a peer this many times slower than the best one takes no more turns
TOLERANCES = {"float32": 1e-4, "float64": 1e-12}  # of the largest element; both sides round long sums


@dataclass(frozen=True)
class Settings:
    chosen: Mapping[str, set[str]]  # filter words by kind; a kind with none allows all
    rounds: int
    results: Results = field(default_factory=Results)  # filled as the suite runs

    def note(self, name: str, value: float, unit: str = "") -> None:
        """Keep a figure that is not a ratio to a peer. `name` is its row in docs/performance.md."""
        self.results.figures[name] = (value, unit)

    def wants(self, **words: str) -> bool:
        return all(word in self.chosen[kind] or not self.chosen[kind] for kind, word in words.items())

    def combinations(self, filters: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, ...]]:
        """Each wanted choice of one word of every kind."""
        return itertools.product(*([w for w in words if self.wants(**{kind: w})] for kind, words in filters.items()))


@dataclass(frozen=True)
class Case:
    """Each call returns an array or a sequence of them. The first peer judges values; the fastest sets the ratio."""

    name: str
    group: str  # the cases that share a geometric mean
    ours: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any]]
    flops: int
    dtype: str = "float32"
    pause: float = PAUSE
    traffic: int = 0  # bytes that must be read or written; give it where memory may be the limit
    precision: str = field(default_factory=lambda: chosen()["precision"])  # `ours` runs under it


def best_reading(peak: Callable[[], float]) -> float:
    """One reading can fall in a slow spell, and would then flatter every share of that peak."""
    return max(peak() for _ in range(3))


class Machine:
    """How calls are timed, and what limits them: here, on the CPU."""

    def __str__(self) -> str:
        return f"{tcdsl.get_num_threads()} threads"

    def time(self, call: Callable[[], object]) -> float:
        """The seconds of one call, from one turn."""
        return measure.best_time(call, TURN, calls=2)

    def peak_flops(self, dtype: str) -> float:
        return best_reading(lambda: measure.peak_flops(dtype))

    def peak_bandwidth(self) -> float:
        return best_reading(measure.peak_bandwidth)


CPU = Machine()


def as_numpy(x: Any) -> Any:
    if not hasattr(x, "detach"):
        return np.asarray(x)
    return np.asarray((x.float() if x.is_floating_point() and x.itemsize == 2 else x).detach().cpu())


def difference(ours: Any, theirs: Any) -> float:
    """The largest error as a share of the largest element; infinite if there is a NaN."""
    if isinstance(theirs, tuple | list):
        return max(difference(*pair) for pair in zip(ours, theirs, strict=True))
    actual, expected = map(as_numpy, (ours, theirs))
    actual = actual.astype(np.result_type(actual, np.float32), copy=False)  # a difference of bytes would wrap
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


def disagreements(case: Case) -> dict[str, float]:
    """The peers whose result is not ours, and by how much."""
    result = case.ours()
    errors = {name: difference(result, peer()) for name, peer in case.peers.items()}
    return {name: error for name, error in errors.items() if error > TOLERANCES[case.dtype]}


def right_peers(case: Case) -> dict[str, Callable[[], Any]]:
    """The peers that agree with us, or none if the judge does not. Says what is wrong."""
    wrong = disagreements(case)
    if (judge := next(iter(case.peers))) in wrong:
        print(f"{case.name:44}WRONG: differs from {judge} by {wrong[judge]:.1e} of the largest element", flush=True)
        return {}
    for name, error in wrong.items():
        print(f"{case.name:44}{name} is left out: it differs from {judge} and from us by {error:.1e}", flush=True)
    return {name: peer for name, peer in case.peers.items() if name not in wrong}


def race_peers(
    case: Case, peers: Mapping[str, Callable[[], Any]], rounds: int, machine: Machine
) -> tuple[float, dict[str, float]]:
    """Our best time, and each peer's."""
    ours, *firsts = race([case.ours, *peers.values()], min(rounds, 2), case.pause, machine)
    times = dict(zip(peers, firsts, strict=True))
    close = [name for name in peers if times[name] < HOPELESS * min(firsts)]
    again, *lasts = race([case.ours, *(peers[name] for name in close)], rounds - 2, case.pause, machine)
    return min(ours, again), times | {name: min(times[name], last) for name, last in zip(close, lasts, strict=True)}


def floor(case: Case, peaks: dict[str, float], machine: Machine = CPU) -> tuple[float, str]:
    """The seconds that the case takes at the peak that limits it, and which that is. Notes the peaks in `peaks`."""
    if case.dtype not in peaks:
        time.sleep(case.pause)
        peaks[case.dtype] = machine.peak_flops(case.dtype)
    floors = [(case.flops / peaks[case.dtype], "FMA")]
    if case.traffic:
        peaks["copy"] = peaks.get("copy") or machine.peak_bandwidth()
        floors.append((case.traffic / peaks["copy"], "copy"))
    return max(floors)


def describe_peak(kind: str, rate: float) -> str:
    return f"copy bandwidth {rate / 1e9:.0f} GB/s" if kind == "copy" else f"{kind} FMA peak {rate / 1e9:.0f} GFLOP/s"


def summarise(timings: Mapping[str, Timing]) -> tuple[float, float, str]:
    """The geometric means of the ratios and of the shares of peak, and the name of the worst case."""
    ratio, worst = mean_and_worst(timings)
    return ratio, statistics.geometric_mean(timing.share for timing in timings.values()), worst


def precision_of(timings: Mapping[str, Timing]) -> str:
    return ", ".join(dict.fromkeys(timing.precision for timing in timings.values()))


def show_means(title: str, timings: Mapping[str, Timing]) -> None:
    ratio, share, worst = summarise(timings)
    means = f"{len(timings):9}{ratio:9.2f}{share:9.0%}  {precision_of(timings):9}"
    print(f"{title:44}{means}  {timings[worst].ratio:.2f} ({worst})")


def compete(cases: Iterable[Case], settings: Settings, machine: Machine = CPU) -> bool:
    """Check, time, print and keep each case as it comes, then sum up each group. False if a value was wrong."""
    print(f"{machine}, best of {settings.rounds} rounds; ratio = peer's time / ours")
    print(f"{'case':44}{'ours ms':>9}{'peer ms':>9}{'ratio':>7}{'GFLOP/s':>9}{'of peak':>12}  precision  peer")
    results, all_right = settings.results, True
    for case in cases:
        with tcdsl.options(precision=case.precision):
            if not (peers := right_peers(case)):
                all_right = False
                continue
            ours, others = race_peers(case, peers, settings.rounds, machine)
        least, limit = floor(case, results.peaks, machine)  # before any race, a peak can read half its value
        timing = results.timings[case.name] = Timing(case.group, ours, others, least / ours, limit, case.precision)
        times = f"{ours * 1e3:9.3f}{others[timing.peer] * 1e3:9.3f}{timing.ratio:7.2f}{case.flops / ours / 1e9:9.1f}"
        print(f"{case.name:44}{times}{timing.share:7.0%} {limit:4}  {case.precision:9}  {timing.peer}", flush=True)

    if not results.timings:
        print("no case has all of these filter words" if all_right else "no case was right")
        return False
    print(f"\n{'geometric means':44}{'cases':>9}{'ratio':>9}{'of peak':>9}  precision  worst")
    for group, timings in results.groups().items():
        show_means(group, timings)
    if len(results.groups()) > 1 and precision_of(results.timings) in ("strict", "fast"):
        show_means("all", results.timings)
    print("measured:", ", ".join(itertools.starmap(describe_peak, results.peaks.items())))
    return all_right
