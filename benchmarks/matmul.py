"""Matrix products against NumPy's OpenBLAS: square, ragged, skinny along each axis, with a vector, and transposed."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import tcdsl
from benchmarks.harness import OPENBLAS_PAUSE, Case, Settings, compete
from benchmarks.layers import random_arrays

SOURCE = "def matmul(num(M, K) A, num(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }"


@dataclass(frozen=True)
class Product:
    rows: int
    terms: int
    columns: int
    transposed: str = ""  # the operands that are stored by columns: "A", "B" or "AB"
    dtype: str = "float32"

    def __str__(self) -> str:
        marks = "".join(f" {operand}.T" for operand in self.transposed)
        return f"{self.rows}x{self.terms}x{self.columns}{marks} {self.dtype}"

    def arrays(self) -> list[Any]:
        arrays = zip("AB", random_arrays((self.rows, self.terms), (self.terms, self.columns)), strict=True)
        return [x.astype(self.dtype, order="F" if name in self.transposed else "C") for name, x in arrays]

    def case(self, kind: str) -> Case:
        A, B = self.arrays()
        ours, theirs = (functools.partial(matmul, A, B) for matmul in (tcdsl.define(SOURCE).matmul, np.matmul))
        flops, traffic = 2 * A.size * self.columns, A.nbytes + B.nbytes + self.rows * self.columns * A.itemsize
        return Case(f"{kind} {self}", kind, ours, {"NumPy": theirs}, flops, self.dtype, OPENBLAS_PAUSE, traffic)


PRODUCTS = {
    "square": [Product(256, 256, 256), Product(1024, 1024, 1024), Product(1024, 1024, 1024, dtype="float64")],
    "ragged": [
        Product(1000, 1023, 517),
        Product(1000, 1023, 517, dtype="float64"),
        Product(197, 3072, 768),
        Product(3001, 96, 333),
    ],
    "skinny": [
        Product(4, 2048, 2048),
        Product(29, 1500, 2001),
        Product(2048, 8, 2048),
        Product(2001, 29, 1500),
        Product(2048, 2048, 4),
        Product(2001, 1500, 29),
        Product(2001, 1500, 29, dtype="float64"),
        Product(48, 50000, 40),
        Product(50000, 40, 48),
    ],
    "vector": [Product(2048, 2048, 1), Product(1, 2048, 2048), Product(3001, 1000, 1, dtype="float64")],
    "transposed": [
        Product(1000, 1023, 517, "A"),
        Product(1000, 1023, 517, "B"),
        Product(1000, 1023, 517, "AB"),
        Product(16, 3072, 768, "B"),
        Product(96, 20000, 96, "A"),
    ],
}
FILTERS = {"kind": tuple(PRODUCTS), "type": ("float32", "float64")}


def cases(settings: Settings) -> Iterator[Case]:
    for kind, dtype in settings.combinations(FILTERS):
        yield from (product.case(kind) for product in PRODUCTS[kind] if product.dtype == dtype)


def run(settings: Settings) -> bool:
    return compete(cases(settings), settings)
