"""Running reductions in the ways that people write them. `OP` stands for the operator, and `NONE` for its identity."""

import numpy as np

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.driver import pipeline
from tcdsl.driver.recipe import DEFAULT, Recipe
from tcdsl.ir.concrete.program import Repeat
from tcdsl.ir.nests.program import nests_in
from tcdsl.runtime.targets import cpu_target
from tcdsl.support.thresholds import Thresholds
from tests.support.defs import define
from tests.support.sweeps import sweep

SMALL_BLOCKS = {"running_block_terms": 3, "running_block_multiple": 2, "running_min_blocked_terms": 5}
LINEAR = 1_000_000
IDENTITIES = {"+": "0", "*": "1", "min": "inf", "max": "-inf", "logsumexp": "-inf"}

# The output's shape, and the statements. X is (B, N), T is (N, B), W is (M), and Length is (B).
FORMS = {
    "range": ("B, N", "Y(b, i) OP=! X(b, k) where k in 0:i + 1"),
    "exclusive": ("N, B", "Y(i, b) OP=! T(k, b) where k in 0:i"),
    "from the end": ("B, N", "Y(b, i) OP=! X(b, k) * T(k, b) where k in i:N"),
    "from the other end": ("B, N", "Y(b, i) OP=! X(b, k) where k in 0:N - i - 2"),
    "to the other end": ("B, N", "Y(b, i) OP=! X(b, k) where k in N - i + 1:N"),
    "guard": ("B, M", "Y(b, i) OP=! X(b, k) where if k <= i"),
    "choice": ("N, B", "Y(i, b) OP=! k <= i ? X(b, k) : NONE"),
    "opposite choice": ("B, N", "Y(b, i) OP=! k <= i ? NONE : 2 * X(b, k)"),
    "offsets": ("B, M", "Y(b, i) OP=! X(b, k - 1) where k in 2:N, if k < i + N - M - 1"),
    "offsets from the end": ("B, N", "Y(b, i) OP=! X(b, k) where k in i + 2:N - 1"),
    "inner index": ("N", "Y(i) OP=! X(b, k) where k in 0:i + 1"),
    "onto": ("B, N", "Y(b, i) = T(i, b)  Y(b, i) OP= X(b, k) where k in 0:i"),
    "in place": ("B, N", "Y(b, i) = X(b, i)  Y(b, i) OP=! Y(b, k) where k in i:N"),
    "masked terms": ("B, N", "Y(b, i) OP=! X(b, k) where if k <= i && k % 3 != 0 && T(k, b) > 0"),
    "masked results": ("B, N", "Y(b, i) OP=! sqrt(X(b, k) + 9) where k in 0:i + 1, if i < Length(b)"),
    "lengths": ("B, N", "Y(b, i) OP=! X(b, k) where i in 0:Length(b), k in 0:i + 1"),
    "strides": ("B, M", "Y(b, i) OP=! X(b, k) where if 3 * k <= 2 * i - b"),
    "mirrored": ("B, N", "Y(b, N - 1 - i) OP=! X(b, k) where i in 1:N, k in 0:N - i"),
    "clamped": ("B, M", "Y(b, i) OP=! X(b, k) where k in 0:min(i + 1, N)"),
    "two axes": ("B, N", "Y(a, i) OP=! X(b, k) where b in 0:a + 1, k in 0:i + 1"),
    "scatter": ("B, N", "Y(b, i / 2) OP=! X(b, k) where i in 0:N, k in 0:i + 1"),
    "from a turn's end": ("B, N", "for b in 0:B { Y(b, i) OP=! X(b, k) - 3 where i in 0:N, k in i:N - b }"),
    "in a loop": ("B, N", "for b in 0:B { Y(b, i) OP=! X(b, k) + (Y(b - 1, 3) ?? 0) where i in b:N, k in b + 1:i }"),
}
SUMS = {
    "mean": ("B, N", "Y(b, i) +=! X(b, k) / (i + 1) where k in 0:i + 1"),
    "exclusive mean": ("B, N", "Y(b, i) +=! X(b, k) / i where k in 0:i"),
    "masked mean": (
        "B, N",
        "C(b, i) +=! 1 where b in 0:B, i in 0:N, k in 0:i + 1, if T(k, b) > 1 "
        "Y(b, i) +=! X(b, k) / C(b, i) where k in 0:i + 1, if T(k, b) > 1",
    ),
    "gains": ("B, M", "Y(b, i) +=! -W(i) * X(b, k) * sin(T(k, b)) where if k >= i"),
    "linear attention": ("B, N", "Y(b, i) +=! T(i, d) * X(d, k) * X(b, k) where if k <= i"),
    "no term of its own": ("B, N", "Y(b, i) +=! X(b, i) where k in 0:N, if k <= i"),
}
CASES = {
    **{f"{op} {name}": (op, *form) for name, form in FORMS.items() for op in IDENTITIES},
    **{name: ("+", *form) for name, form in SUMS.items()},
}


def function(case, type="double"):
    op, shape, statements = CASES[case]
    parameters = f"{type}(B, N) X, {type}(N, B) T, {type}(M) W, int(B) Length"
    body = statements.replace("OP", op).replace("NONE", IDENTITIES[op])
    return define(f"def f({parameters}) -> ({type}({shape}) Y) {{ {body} }}")


def arguments(rng, b=3, n=11, m=14, dtype=np.float64):
    """Many ties and some zeros."""
    x, t, w = (rng.integers(-2, 4, shape).astype(dtype) / 2 for shape in ((b, n), (n, b), m))
    return x, t, w, rng.integers(0, n + 1, b, np.int32)


def quick(stride):
    """For `parametrize`: every case, of which each `stride`th and the sums with a scale are quick."""
    return sweep(CASES, quick=dict.fromkeys([*list(CASES)[::stride], *SUMS]))


def dynamic_arguments():
    b, n, m = map(tcdsl.Dynamic, (3, 11, 14))
    return *(tcdsl.Spec(shape, "float64") for shape in ((b, n), (n, b), (m,))), tcdsl.Spec((b,), "int32")


def most_points(f, sizes=None):
    """Of any nest of `f` over all turns. If it takes linear time, that is below `LINEAR`."""
    return max(_points(_steps(f, sizes or {"B": 3, "N": 10_000, "M": 10_007})))


def loops_of(f, sizes):
    """Those of scans, and not those over blocks of pairs."""
    return sum(isinstance(step, Repeat) for step in _steps(f, sizes, Recipe(Thresholds(pairs_min_points=1 << 62))))


def _steps(f, sizes, recipe=DEFAULT):
    concrete = pipeline.fix(routine_of(f).definition, sizes, {})
    return pipeline.nests_for_cpu(concrete, cpu_target("haswell"), recipe).steps


def _points(steps):
    for step in steps:
        if isinstance(step, Repeat):
            yield from (step.typical_count * points for points in _points(step.body))
        else:  # a search for a subscript out of bounds has a huge box, of which it visits what the data says
            yield from (nest.volume for nest in nests_in(step) if not nest.written.startswith("failure"))
