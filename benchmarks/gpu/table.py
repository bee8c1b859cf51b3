"""The GPU's results as text: a line for each case as it comes, and a summary that fits on a page or two.

table = Table(peaks)
table.add(entry, row)
all_right = table.sum_up(left_out=[])
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from benchmarks.gpu.entries import Entry
from benchmarks.gpu.measuring import Row, Skipped
from benchmarks.process_pool import Failure

Rows: TypeAlias = Sequence[tuple[Entry, Row]]

CONV_TARGET, FORMULA_TARGET = 0.8, 1.5
SHOWN_FAILURES = 8  # in the summary
MIB = 2**20

HEADING = f"""ratio = best peer's time / ours; queued = that without the host's share; MiB = the peak of a call
{"case":52}{"ours ms":>9}{"peer ms":>9}{"ratio":>7}{"queued":>7}{"of peak":>8}{"MiB":>7}{"peer's":>7}  peer"""


def _ratio(row: Row, prefix: str = "") -> float | None:
    """Against the best of the peers whose names start so."""
    times = [seconds for name, seconds in row.peers.items() if name.startswith(prefix)]
    return min(times) / row.ours if times else None


def _queued(row: Row) -> float | None:
    return row.queued and row.queued[1] / row.queued[0]


def _compiled(row: Row) -> float | None:
    return _ratio(row, "torch.compile")


def _cell(value: float | None, format: str = "7.2f") -> str:
    return f"{value:{format}}" if value is not None else f"{'-':>7}"


def _mean(rows: Rows, figure: Callable[[Row], float | None]) -> float | None:
    values = [value for _, row in rows if (value := figure(row))]
    return statistics.geometric_mean(values) if values else None


def _means(title: str, rows: Rows, figure: Callable[[Row], float | None] = _ratio, target: float | None = None) -> str:
    entry, worst = min(rows, key=lambda pair: figure(pair[1]) or 0)
    mean, queued = _mean(rows, figure) or 0, _mean(rows, _queued) if figure is _ratio else None
    verdict = f"; {'reaches' if mean >= target else 'MISSES'} {target}" if target else ""
    at = entry.name if target else f"{entry.problem} {entry.result}"
    return f"{title:44}{len(rows):6}{mean:7.2f}{_cell(queued)}{_cell(figure(worst))} {at}{verdict}"


class Table:
    def __init__(self, peaks: Mapping[str, float]) -> None:
        self._peaks = peaks
        self._rows: list[tuple[Entry, Row]] = []
        self._failures: list[tuple[Entry, str]] = []
        self._skipped: Counter[str] = Counter()

    def add(self, entry: Entry, outcome: Row | Skipped | Failure) -> None:
        match outcome:
            case Failure(reason):
                self._failures.append((entry, reason))
                print(f"{entry.name:52}FAILED: {reason}", flush=True)
            case Skipped(reason):
                self._skipped[reason] += 1
            case Row():
                self._rows.append((entry, outcome))
                print(self._line(entry, outcome), *outcome.notes, sep="\n  ", flush=True)

    def _line(self, entry: Entry, row: Row) -> str:
        peer = min(row.peers, key=row.peers.__getitem__)
        share = max(row.flops / self._peaks[entry.type], row.traffic / self._peaks["copy"]) / row.ours
        times = (
            f"{row.ours * 1e3:9.3f}{row.peers[peer] * 1e3:9.3f}{_cell(_ratio(row))}{_cell(_queued(row))}{share:8.0%}"
        )
        memory = "".join([_cell(size and size / MIB, "7.0f") for size in row.memory or (None, None)])
        untuned = f"; untuned {row.peers[peer] / row.untuned:.2f}" if row.untuned else ""
        return f"{entry.name:52}{times}{memory}  {peer}{untuned}"

    def sum_up(self, left_out: Sequence[Entry]) -> bool:
        """False if a case failed, or if none was timed."""
        groups: dict[str, list[tuple[Entry, Row]]] = {}
        for entry, row in self._rows:
            groups.setdefault(entry.group, []).append((entry, row))
        print(f"\n{'geometric means':44}{'cases':>6}{'ratio':>7}{'queued':>7}{'worst':>7}")
        for group in sorted(groups):
            print(_means(group, groups[group]))
        print("", *self._targets(), "", sep="\n")
        for entry, row in self._rows:
            if entry.part == "tuned" or (entry.part, entry.result) == ("memory", "gradient"):
                print(self._line(entry, row))
        for reason, count in self._skipped.items():
            print(f"{count} skipped: {reason}")
        if left_out:
            print(f"out of time, so left out: {_by_part(left_out)}; choose them with filter words")
        if self._failures:
            print(f"FAILED: {_by_part([entry for entry, _ in self._failures])}")
        for entry, reason in self._failures[:SHOWN_FAILURES]:
            print(f"  {entry.name}: {reason}")
        return bool(self._rows) and not self._failures

    def _targets(self) -> list[str]:
        lines = []
        for type in self._peaks:
            if rows := [pair for pair in self._rows if (pair[0].part, pair[0].type) == ("conv", type)]:
                lines.append(_means(f"conv {type} against cuDNN", rows, target=CONV_TARGET))
        formulas = [pair for pair in self._rows if (pair[0].part, pair[0].type) == ("formulas", "float32")]
        if compiled := [pair for pair in formulas if _compiled(pair[1])]:
            lines.append(_means("formulas against torch.compile", compiled, _compiled, FORMULA_TARGET))
            lines.append(_means("formulas against eager and torch.compile", formulas, target=FORMULA_TARGET))
        return lines


def _by_part(entries: Sequence[Entry]) -> str:
    return ", ".join(f"{count} of {part}" for part, count in Counter(entry.part for entry in entries).items())
