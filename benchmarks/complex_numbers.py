"""Complex matrix products against NumPy's OpenBLAS, and maps and sums against the faster of NumPy and PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import tcdsl
from benchmarks.harness import OPENBLAS_PAUSE, PAUSE, Case, Settings, compete

LENGTH = 1 << 19  # of a map


@dataclass(frozen=True)
class Formula:
    statement: str  # of Y, from A and B
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    in_library: Callable[[Any, Any, Any], Any]  # takes numpy or torch, A and B
    flops: int

    def arrays(self, dtype: str) -> list[Any]:
        numbers = np.random.default_rng(0)
        return [numbers.normal(size=(*shape, 2)).view(complex)[..., 0].astype(dtype) for shape in self.shapes]

    def function(self) -> tcdsl.Function:
        dims = (", ".join(map(str, shape)) for shape in self.shapes)
        return tcdsl.define("def f(num({}) A, num({}) B) -> (Y) ".format(*dims) + f"{{ {self.statement} }}").f

    def traffic(self, A: Any, B: Any, Y: Any) -> int:
        return int(A.nbytes + B.nbytes * ("B(" in self.statement) + Y.nbytes)

    def case(self, name: str, kind: str, dtype: str) -> Case:
        A, B = self.arrays(dtype)
        ours = functools.partial(self.function(), A, B)
        peers = {"NumPy": functools.partial(self.in_library, np, A, B)}
        if kind != "matmul":
            peers["PyTorch"] = functools.partial(self.in_library, torch, torch.from_numpy(A), torch.from_numpy(B))
        traffic = self.traffic(A, B, ours())
        pause = PAUSE if kind == "map" else OPENBLAS_PAUSE
        return Case(f"{kind} {name} {dtype}", kind, ours, peers, self.flops, np.finfo(dtype).dtype.name, pause, traffic)


def product(rows: int, terms: int, columns: int, left: str = "A(m, k)", right: str = "B(k, n)") -> Formula:
    """An operand whose subscripts are the other way round is transposed, and one in `conj` is conjugated."""

    def seen(array: Any, text: str) -> Any:
        array = array.conj() if "conj" in text else array
        return array.T if "(k, m)" in text or "(n, k)" in text else array

    shapes = (rows, terms)[:: -1 if "(k, m)" in left else 1], (terms, columns)[:: -1 if "(n, k)" in right else 1]
    flops = 8 * rows * terms * columns
    return Formula(f"Y(m, n) +=! {left} * {right}", shapes, lambda _, A, B: seen(A, left) @ seen(B, right), flops)


def batched(batch: int, side: int) -> Formula:
    shapes = ((batch, side, side),) * 2
    return Formula("Y(b, m, n) +=! A(b, m, k) * B(b, k, n)", shapes, lambda _, A, B: A @ B, 8 * batch * side**3)


def mapped(value: str, in_library: Callable[[Any, Any, Any], Any]) -> Formula:
    return Formula(f"Y(i) = {value}", ((LENGTH,), (LENGTH,)), in_library, 2 * LENGTH)


def function(name: str) -> Formula:
    return mapped(f"{name}(A(i))", lambda library, A, _: getattr(library, name)(A))


FORMULAS = {
    "matmul": {
        "128x128x128": product(128, 128, 128),
        "768x768x768": product(768, 768, 768),
        "500x511x259": product(500, 511, 259),
        "8x1024x1024": product(8, 1024, 1024),
        "1024x16x1024": product(1024, 16, 1024),
        "1000x1500x13": product(1000, 1500, 13),
        "500x511x259 A.T": product(500, 511, 259, left="A(k, m)"),
        "500x511x259 B.H": product(500, 511, 259, right="conj(B(n, k))"),
        "32x8000x32 A.H": product(32, 8000, 32, left="conj(A(k, m))"),
        "1500x1500x1": product(1500, 1500, 1),
        "1x1500x1500": product(1, 1500, 1500),
        "64 of 48x48x48": batched(64, 48),
        "4096 of 4x4x4": batched(4096, 4),
    },
    "map": {
        "product": mapped("A(i) * B(i)", lambda _, A, B: A * B),
        "quotient": mapped("A(i) / B(i)", lambda _, A, B: A / B),
        "phase shift": mapped("A(i) * exp(1j * real(B(i)))", lambda library, A, B: A * library.exp(1j * B.real)),
        **{name: function(name) for name in ("abs", "exp", "log", "sqrt")},
    },
    "sum": {
        "inner product": Formula(
            "Y +=! conj(A(i)) * B(i)", ((LENGTH,), (LENGTH,)), lambda library, A, B: library.vdot(A, B), 8 * LENGTH
        ),
        "channels": Formula(
            "Y(b, o, f) +=! A(b, c, f) * B(c, o, f)",
            ((16, 32, 256), (32, 32, 256)),
            lambda library, A, B: library.einsum("bcf,cof->bof", A, B),
            8 * 16 * 32 * 32 * 256,
        ),
    },
}
FILTERS = {"kind": tuple(FORMULAS), "type": ("complex64", "complex128")}


def cases(settings: Settings) -> Iterator[Case]:
    for kind, dtype in settings.combinations(FILTERS):
        yield from (formula.case(name, kind, dtype) for name, formula in FORMULAS[kind].items())


def run(settings: Settings) -> bool:
    return compete(cases(settings), settings)
