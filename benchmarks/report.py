"""Saved results to the tables of docs/performance.md and the chart beside it.

write(results.load(results.FILE), Path("docs/performance.md"))
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import chart
from benchmarks.harness import describe_peak, precision_of, summarise
from benchmarks.results import AS_AVX2, Results, Streamed, Timing, mean_and_worst

START, END = "<!-- `python -m benchmarks report` writes from here -->", "<!-- to here -->"
BEST_PEER, BEST_LOOP = "best of three", "best loop"


@dataclass(frozen=True)
class View:
    """How a suite's timings are shown."""

    title: str
    peer: str
    about: str
    column_words: int  # the last words of a case's name choose its column, and the others its row


VIEWS = {
    "conv": View("Convolutions", "PyTorch", "[layers.py](../benchmarks/layers.py) has the shapes.", 2),
    "onnx_conv": View(
        "Forward convolutions",
        "ONNX Runtime",
        "The same layers, on contiguous images. ONNX Runtime always uses the host's widest vectors.",
        1,
    ),
    "everyday": View(
        "Everyday layers",
        "PyTorch",
        "[everyday.py](../benchmarks/everyday.py) has the shapes. Training is the forward and the backward pass.",
        1,
    ),
    "operators": View(
        "Norms, losses and signals",
        "PyTorch or SciPy",
        "[operators.py](../benchmarks/operators.py) lists the cases. Training is the forward and the backward pass.",
        1,
    ),
    "contractions": View(
        "Contractions",
        "torch.einsum",
        "Those of the TCCG benchmark, by its names; [contractions.py](../benchmarks/contractions.py) has the sizes.",
        1,
    ),
    "matmul": View(
        "Matrix products",
        "OpenBLAS",
        "A row gives the rows, the terms of each sum and the columns. OpenBLAS is called through NumPy.",
        1,
    ),
    "complex_numbers": View(
        "Complex numbers",
        "NumPy or PyTorch",
        "Matrix products run against NumPy's OpenBLAS, and the rest against the faster of the two. "
        "[complex_numbers.py](../benchmarks/complex_numbers.py) has the formulas.",
        1,
    ),
    "cliffs": View(
        "Gathers and maps of bytes",
        "NumPy, or ourselves",
        "The defs of [cliffs.tc](../benchmarks/cliffs.tc). The peer of `deformable` is the same in two statements.",
        1,
    ),
    "winograd": View(
        "Layers of three taps",
        "PyTorch",
        "A row gives the batch, the input channels and the image's size. PyTorch runs in its better memory format.",
        2,
    ),
    "integers": View(
        "Products of 8-bit integers",
        "PyTorch",
        "The peer is the faster of `torch._int_mm` and float32, and the peak is that of float32. A column gives the "
        "data's type; the weights are int8. [integers.py](../benchmarks/integers.py) has the shapes.",
        1,
    ),
    "attention": View(
        "Attention",
        "PyTorch",
        "A row gives the heads, the length and a head's size. A training step is the forward and the backward pass.",
        1,
    ),
    "attention_variants": View(
        "Variants of attention",
        "PyTorch",
        "The defs of [attention_variants.tc](../benchmarks/attention_variants.tc), on 4 heads of 2,048 by 64.",
        1,
    ),
    "memory": View(
        "Losses with a table of pairs",
        "PyTorch",
        "The defs of [memory.tc](../benchmarks/memory.tc); [memory.py](../benchmarks/memory.py) has the sizes.",
        1,
    ),
    "guards": View("Gradients with border guards", "PyTorch", "One call gives both gradients of a convolution.", 1),
    "pooling": View("Adaptive average pooling", "PyTorch", "The input is 8×256×56×56.", 2),  # noqa: RUF001
    "formulas": View("Custom formulas", BEST_PEER, "The defs of [workloads.tc](../benchmarks/workloads.tc).", 1),
    "extras": View("More formulas, ragged sizes", BEST_PEER, "The defs of [extras.tc](../benchmarks/extras.tc).", 1),
    "gallery": View(
        "The gallery",
        "PyTorch eager or `torch.compile`",
        "The formulas of the [gallery](gallery.md), on tensors. Operations are counted as written, so work that the "
        "compiler spares can put a share above 100%.",
        1,
    ),
    "bits": View("Bit operators and digamma", "PyTorch", "PyTorch unpacks 4-bit weights, then multiplies.", 1),
    "recurrences": View("Recurrences", BEST_LOOP, "The defs of [recurrences.tc](../benchmarks/recurrences.tc).", 1),
    "more_recurrences": View(
        "More recurrences", BEST_LOOP, "The defs of [more_recurrences.tc](../benchmarks/more_recurrences.tc).", 1
    ),
    "under_jit": View(
        "Inside jax.jit",
        "ourselves",
        "The peer is the same call on NumPy's arrays, or for training on PyTorch's tensors. "
        "[under_jit.py](../benchmarks/under_jit.py) has the shapes.",
        1,
    ),
    "resnet": View("ResNet-18 training step", "PyTorch", "Eight images; convolutions and pools are `tcdsl.ops`.", 1),
}


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [heads, ["---"] * len(heads), *rows])


def times(ratio: float) -> str:
    """A loss is bold."""
    text = f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
    return f"**{text}**" if round(ratio, 2) < 1 else text


def setup(suites: Mapping[str, Results]) -> str:
    lines = []
    for described in dict.fromkeys(results.setup for results in suites.values()):
        runs = {name: results for name, results in suites.items() if results.setup == described}
        kinds = dict.fromkeys(kind for results in runs.values() for kind in results.peaks)
        peaks = [describe_peak(k, statistics.median(r.peaks[k] for r in runs.values() if k in r.peaks)) for k in kinds]
        which = "" if len(runs) == len(suites) else f" ({', '.join(runs)})"
        rounds = min(results.rounds for results in runs.values())
        lines.append(f"**Hardware{which}:** {described}.\nMeasured: {', '.join(peaks)}. Best of {rounds} rounds.")
    return "\n\n".join(lines)


def mean_row(timings: Mapping[str, Timing]) -> list[object]:
    ratio, share, worst = summarise(timings)
    return [len(timings), times(ratio), f"{times(timings[worst].ratio)} ({worst})", f"{share:.0%}"]


def summary(host: Mapping[View, Results], held: Mapping[View, Results]) -> str:
    """`held` has the figures as AVX2, which get columns only if there are any."""
    heads = ["Suite", "Precision", "Peer", "Cases", "Geometric mean", "Worst", "Share of peak", "Losses"]
    rows = []
    for view, results in ({**host, **held} | dict(host)).items():
        row: list[object] = [view.title, precision_of(results.timings), view.peer]
        losses = sum(round(timing.ratio, 2) < 1 for timing in results.timings.values())
        row += [*mean_row(results.timings), losses] if view in host else [len(results.timings), "", "", "", ""]
        if held:
            row += mean_row(held[view].timings)[1:3] if view in held else ["", ""]
        rows.append(row)
    return table([*heads, *(["Geometric mean as AVX2", "Worst as AVX2"] if held else [])], rows)


def details(view: View, results: Results) -> str:
    cells: dict[str, dict[str, str]] = {}
    for name, timing in results.timings.items():
        row, *column = name.rsplit(" ", view.column_words)
        cell = f"{times(timing.ratio)} ({timing.share:.0%}{' copy' if timing.limit == 'copy' else ''})"
        if view.peer in (BEST_PEER, BEST_LOOP):
            cell += f", {timing.ours * 1e3:.3g} ms, against {timing.peer}"
        cells.setdefault(row, {})[" ".join(column)] = cell
    columns = list(dict.fromkeys(itertools.chain(*cells.values())))
    rows = [[name, *(row.get(column, "") for column in columns)] for name, row in cells.items()]
    means = [f"{group} {times(summarise(timings)[0])}" for group, timings in results.groups().items()]
    about = f"{view.about} Precision: {precision_of(results.timings)}."
    about += f"\nGeometric means: {', '.join(means)}." if len(means) > 1 else ""
    return f"## {view.title}\n\n{about}\n\n{table(['', *columns], rows)}"


def figures(results: Results) -> str:
    rows = [[name, f"{float(f'{value:.3g}'):g} {unit}".strip()] for name, (value, unit) in results.figures.items()]
    return table(["What (strict precision, unless it says otherwise)", "Figure"], rows) if rows else ""


def group_means(title: str, results: Results) -> str:
    rows = [[group, precision_of(timings), *mean_row(timings)[:3]] for group, timings in results.groups().items()]
    return table([title, "Precision", "Kernels", "Geometric mean", "Worst"], rows) if rows else ""


def streams(streamed: Mapping[str, Streamed]) -> str:
    if not streamed:
        return ""
    rows = [
        [name, x.kernels, times(x.ratio), f"{x.ours * 1e3:.0f} ms", f"{x.ours_in_all:.2f} s", f"{x.peer_in_all:.3f} s"]
        for name, x in streamed.items()
    ]
    heads = ["Stream", "Kernels a pass", "Sizes 21 to 100", "Our total", "All, with compiles", "All, in PyTorch"]
    about = (
        "A stream has a hundred sizes, each timed when it is first seen, with no option set and no disk cache.\n"
        "[size_streams.py](../benchmarks/size_streams.py) has the shapes. Precision: strict. "
        f"The geometric mean against PyTorch is {times(mean_and_worst(streamed)[0])}."
    )
    return f"{about}\n\n{table(heads, rows)}"


def by_precision(view: View, results: Results) -> dict[View, Results]:
    """No mean or table mixes the two."""
    parts = {}
    for precision in dict.fromkeys(timing.precision for timing in results.timings.values()):
        timings = {name: timing for name, timing in results.timings.items() if timing.precision == precision}
        title = view.title if precision == "strict" else f"{view.title}, {precision} precision"
        parts[replace(view, title=title)] = replace(results, timings=timings)
    return parts


def write(suites: Mapping[str, Results], page: Path) -> None:
    """Replace what stands between the page's markers, and draw the chart that it shows."""
    before, start, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{page} needs the lines {START} and {END}")
    host: dict[View, Results] = {}
    held: dict[View, Results] = {}
    shown: dict[View, Results] = {}
    for name, view in VIEWS.items():
        own, as_avx2 = (by_precision(view, suites.get(key, Results())) for key in (name, name + AS_AVX2))
        host, held = host | own, held | as_avx2
        shown |= own | {replace(part, title=f"{part.title},{AS_AVX2}"): each for part, each in as_avx2.items()}
    parts = [setup(suites)]
    if shown:
        picture = page.with_suffix(".svg")
        rows = {f"{view.title}\nagainst {view.peer}": results.timings for view, results in shown.items()}
        chart.draw({label: [timing.ratio for timing in row.values()] for label, row in rows.items()}, picture)
        parts += [f"![The ratio of every case, by suite]({picture.name})", summary(host, held)]
        parts += itertools.starmap(details, shown.items())
    if "resnet" in suites:  # which is the last of the views
        parts.append(figures(suites["resnet"]))
    if "winograd" in suites and suites["winograd"].figures:
        parts += ["## What Winograd's algorithm gains and loses", figures(suites["winograd"])]
    if "integers" in suites and suites["integers"].figures:
        parts += ["## Integers against our own floats", figures(suites["integers"])]
    if "memory" in suites and suites["memory"].figures:
        parts += ["## Memory for tables of pairs", figures(suites["memory"])]
    if changing := suites.get("streams"):
        kernels = group_means("Run-time sizes against exact ones", changing)
        parts += ["## Sizes that keep changing", streams(changing.streams), kernels, figures(changing)]
    if "regret" in suites and suites["regret"].figures:
        about = "A nest's *regret* is its time with the default plan over that with the best plan that a search finds."
        parts += ["## How well plans are chosen", about, figures(suites["regret"])]
    if "scaling" in suites:
        parts += ["## Scaling", group_means("All threads against one", suites["scaling"]), figures(suites["scaling"])]
    if "growth" in suites and suites["growth"].figures:
        about = "At 1, time or peak memory grows just as the arithmetic does."
        parts += ["## Ten times the batch", about, figures(suites["growth"])]
    if "recurrences" in suites and suites["recurrences"].figures:
        parts += ["## What loops cost", figures(suites["recurrences"])]
    if "under_jit" in suites and suites["under_jit"].figures:
        parts += ["## A small call inside jax.jit", figures(suites["under_jit"])]
    if "overheads" in suites and suites["overheads"].figures:
        parts += ["## Overheads", figures(suites["overheads"])]
    page.write_text(before + "\n\n".join([start, *filter(None, parts), end]) + after, encoding="utf-8")
