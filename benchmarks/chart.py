"""Ratios by suite to a chart: a dot for each case, and a bar at each suite's geometric mean.

draw({"Convolutions": [1.3, 0.9, 2.1]}, Path("performance.svg"))
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# The background is the page's own, so each colour has to stand out from both white and black.
INK, WIN, LOSS = "#768390", "#2f81f7", "#e0662b"
TIMES = "\N{MULTIPLICATION SIGN}"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tcdsl",  # the same figures give the same file
    "font.size": 10,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


def draw(rows: Mapping[str, Sequence[float]], path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 0.8 + 0.5 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for place, ratios in enumerate(rows.values()):
            # Steps of the golden ratio spread the dots evenly over the row's height.
            dots = [(ratio, place + ((0.5 + i * 0.618) % 1 - 0.5) * 0.55) for i, ratio in enumerate(ratios)]
            for colour in (WIN, LOSS):
                if chosen := [dot for dot in dots if (round(dot[0], 2) < 1) == (colour == LOSS)]:
                    axes.plot(*zip(*chosen, strict=True), "o", color=colour, markersize=4, markeredgewidth=0, alpha=0.8)
            mean = statistics.geometric_mean(ratios)
            axes.plot([mean, mean], [place - 0.38, place + 0.38], color=INK, linewidth=2.5)
            label = f"{mean:.2f}{TIMES}"
            axes.text(1.02, place, label, transform=axes.get_yaxis_transform(), va="center", weight="bold")
        low, high = min(0.5, *map(min, rows.values())), max(2, *map(max, rows.values()))
        ticks = [2.0**power for power in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)]
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set(xlim=(low / 1.1, high * 1.1), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel("peer's time / ours (a dot is a case, a bar the geometric mean)")
        axes.axvline(1, color=INK, linewidth=1)
        axes.grid(axis="x", color=INK, alpha=0.25)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        figure.savefig(path, transparent=True, metadata={"Date": None})
