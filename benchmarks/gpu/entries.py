"""The list of the GPU's cases, the most important first. An entry says how to make one, and holds no tensors.

entry = ENTRIES[0]
entry.name, entry.make("cuda", "float32")   ->  "conv early forward contiguous tf32", a Case
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from benchmarks import attention, attention_variants, complex_numbers, dynamic_kernels, memory, pooling
from benchmarks.formulas import WORKLOADS
from benchmarks.gpu import cases
from benchmarks.harness import Case
from benchmarks.layers import FORMATS, LAYERS, PASSES
from benchmarks.matmul import Product
from benchmarks.workload import RESULTS


@dataclass(frozen=True)
class Entry:
    part: str
    problem: str
    result: str
    type: str  # one of timer.TYPES
    make: Callable[[str, str], Case]  # from the device and the type in memory
    format: str = ""  # the layout, or the mask
    kind: str = ""  # what else its group shares

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.part, self.problem, self.result, self.format, self.type]))

    @property
    def precision(self) -> str:
        """Ours, as `tcdsl.ops` would choose it: PyTorch's attention on half tensors rounds its weights too."""
        rounds = self.type == "tf32" or (self.part == "attention" and self.type != "float32")
        return "fast" if rounds else "strict"

    @property
    def group(self) -> str:
        """Those that share a geometric mean."""
        words = [self.part] if self.part == "tuned" else [self.part, self.kind, self.format, self.type]
        return " ".join(filter(None, words))

    @property
    def words(self) -> dict[str, str]:
        return {
            "part": self.part,
            "name": self.problem,
            "result": self.result,
            "format": self.format,
            "type": self.type,
        }


def convolutions(*types: str) -> Iterator[Entry]:
    for set_, type in product(("dense", "other"), types):
        for (name, layer), format, pass_ in product(LAYERS[set_].items(), FORMATS, PASSES):
            yield Entry("conv", name, pass_, type, partial(cases.convolution, layer, pass_, format), format, set_)


def formulas(type: str, names: Sequence[str]) -> Iterator[Entry]:
    for result, name in product(RESULTS, names):
        yield Entry("formulas", name, result, type, partial(cases.formula, WORKLOADS[name], result), kind=result)


def attentions() -> Iterator[Entry]:
    shapes = {"8x4096x64": (1, 8, 4096, 64)}
    shapes |= {name: attention.SHAPES[name] for name in ("96x128x64", "4x2048x128", "2x4099x80")}
    for name, type, mask, result in product(shapes, ("float32", "bfloat16"), ("full", "causal"), attention.RESULTS):
        yield Entry("attention", name, result, type, partial(attention.case, shapes[name], mask, result), mask)


def variants() -> Iterator[Entry]:
    for type, name, result in product(("float32", "tf32"), attention_variants.FILTERS["variant"], attention.RESULTS):
        yield Entry("variants", name, result, type, partial(cases.attention_variant, name, 2048, result))


def losses() -> Iterator[Entry]:
    """PyTorch can hold the tables of the first four at full size, or can do without."""
    sizes = {name: memory.LOSSES[name].full for name in ("attention", "cross_entropy", "chamfer", "gaussian_sum")}
    sizes |= {name: memory.LOSSES[name].timed for name in ("contrastive", "sinkhorn")}
    for result, name in product(RESULTS[::-1], sizes):
        yield Entry(
            "memory", f"{name}_{sizes[name][0]}", result, "float32", partial(cases.loss, name, sizes[name], result)
        )


def matrix_products() -> Iterator[Entry]:
    sizes = (4096, 4096, 4096), (1024, 1024, 1024), (1000, 1023, 517), (16, 3072, 768), (48, 50000, 40), (2048, 2048, 1)
    for size, type in product(sizes, ("tf32", "float32", "bfloat16")):
        make = partial(cases.matrix_product, Product(*size, transposed="B" if size[0] == 16 else ""))
        yield Entry("matmul", "x".join(map(str, size)), "forward", type, make)


def recurrences(part: str, *names: str) -> Iterator[Entry]:
    for name, result in product(names, RESULTS):
        yield Entry(part, name, result, "float32", partial(cases.recurrence, name, {}, result))


def run_time_sizes() -> Iterator[Entry]:
    for (name, kind), pass_ in product([("early", "batch"), ("middle", "image")], PASSES):
        problem = partial(dynamic_kernels.layer_problem, LAYERS["dense"][name], pass_)
        yield Entry("sizes", name, pass_, "tf32", partial(cases.run_time_sizes, problem, kind))
    for name, result in product(("layer_norm", "window_attention", "l1_distances"), RESULTS):
        problem = partial(dynamic_kernels.workload_problem, WORKLOADS[name], result)
        kind = list(dynamic_kernels.CHANGING[name])[-1]
        yield Entry("sizes", name, result, "float32", partial(cases.run_time_sizes, problem, kind))


def _complex(kind: str, name: str, device: str, dtype: str) -> Case:
    """By name, as a formula cannot be pickled."""
    return cases.complex_formula(complex_numbers.FORMULAS[kind][name], device, dtype)


def complex_formulas() -> Iterator[Entry]:
    chosen = {
        "matmul": ("768x768x768", "500x511x259 B.H"),
        "map": ("product", "exp"),
        "sum": ("inner product", "channels"),
    }
    for kind, names in chosen.items():
        for name in names:
            yield Entry("complex", name.replace(" ", "_"), "forward", "float32", partial(_complex, kind, name))


def scatters(part: str) -> Iterator[Entry]:
    yield Entry(part, "even", "forward", "float32", partial(cases.scatter, 200_000, 64, False))
    yield Entry(part, "embedding", "gradient", "float32", partial(cases.embedding_gradient, 8192, 50257, 768))
    yield Entry(part, "skewed", "forward", "float32", partial(cases.scatter, 200_000, 64, True))
    yield Entry(part, "scalars", "forward", "float32", partial(cases.scatter, 2_000_000, 1, False))


def calls_under_jit() -> Iterator[Entry]:
    shapes: dict[str, list[tuple[int, ...]]] = {
        "distances": [(8192, 64), (2048, 64)],
        "matmul": [(2048, 2048)] * 2,
        "add": [(16,)] * 2,
    }
    for name, result in product(shapes, RESULTS):
        yield Entry(
            "jit",
            f"{name}_{shapes[name][0][0]}",
            result,
            "float32",
            partial(cases.under_jit, name, shapes[name], result),
        )


def pools() -> Iterator[Entry]:
    for name, format, result in product(pooling.SIZES, FORMATS, RESULTS):
        yield Entry("pooling", name, result, "float32", partial(cases.pool, format, name, result), format)


def tuned(entries: Sequence[Entry]) -> Iterator[Entry]:
    by_name = {entry.name: entry for entry in entries}
    for name in (
        "conv early forward channels-last tf32",
        "conv middle d_W contiguous tf32",
        "formulas cost_volume forward float32",
        "conv late d_I contiguous tf32",
        "formulas l1_distances gradient float32",
    ):
        yield dataclasses.replace(by_name[name], part="tuned")


def _interleaved(parts: Sequence[Sequence[Entry]]) -> list[Entry]:
    """At any point, about the same share of each has come."""
    shares = [(done / len(part), entry) for part in parts for done, entry in enumerate(part)]
    return [entry for _, entry in sorted(shares, key=lambda pair: pair[0])]


def _ordered() -> list[Entry]:
    """One case of each part; then those with a target at PyTorch's default settings; then the rest."""
    targets = [list(convolutions("tf32")), list(formulas("float32", list(WORKLOADS)))]
    others = [
        list(entries)
        for entries in (
            convolutions("bfloat16"),
            convolutions("float32"),
            attentions(),
            losses(),
            recurrences("loops", "selective_scan", "filter_time_last", "gru", "running_sum", "ctc_loss", "diffuse"),
            recurrences("ragged", "csr_matmul", "edge_attention", "csr_matvec"),
            scatters("deterministic"),
            run_time_sizes(),
            calls_under_jit(),
            complex_formulas(),
            matrix_products(),
            variants(),
            formulas("tf32", ["conv_bias_relu", "window_attention", "lower_matmul"]),
            scatters("scatter"),
            pools(),
        )
    ]
    rest = [*[part[1:] for part in others], list(tuned([*targets[0], *targets[1]]))]
    halves = list(convolutions("float16"))  # their kernels are those of bfloat16, but for the type
    firsts = [part[0] for part in (*targets, *others, halves)]
    return [*firsts, *_interleaved([part[1:] for part in targets]), *_interleaved(rest), *halves[1:]]


ENTRIES = _ordered()
