"""Derivatives of a def that writes a tensor slice by slice are right, and cost as much as the slices."""

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tests.support.defs import define, run
from tests.support.differences import arguments, check_gradient
from tests.support.sweeps import sweep

# The first statement, and the one that is repeated for t = 1, 2, ... with s = t - 1.
RECURRENCES = {
    "rows": ("Y(0, d) = X(0, d)", "Y({t}, d) = tanh(Y({s}, d) + X({t}, d))"),
    "columns": ("Y(i, 0) = X(i, 0)", "Y(i, {t}) = 0.9*Y(i, {s}) * X(i, {t})"),
    "added": ("Y(i, d) = X(i, d)", "Y({t}, d) += tanh(Y({s}, d))"),
    "from the end": ("Y(i, d) = X(i, d)", "Y(N - 1 - {t}, d) *= sin(Y(N - {t}, d))"),
    "stencil": ("Y(0, d) = X(0, d)", "Y({t}, d) = (Y({s}, d - 1) ?? (X(0, d))) * (Y({t} - 2, d + 1) ?? 1)"),
    "window": ("Y(i, d) = X(i, d)", "Y({t}, d) += sin(Y(k, d)) where k in max(0, {t} - 3):{t}"),
    "elements": ("Y(i, d) = X(i, d)", "Y({t}, {t} % 2) = Y({s}, 0) * sin(Y({s}, 1))"),
}
IRREGULAR = {
    "rewritten": ("Y(i, d) = X(i, d)", "Y({t} % 3, d) = sin(Y({t} % 3, D - 1 - d)) + Y({s} % 3, d) where d in 0:D"),
    "in part": ("Y(i, d) = X(i, d)", "Y({t}, d) = Y({s}, d - 1) * Y({t}, d) where d in 1:D, if X({t}, d) > 0"),
    "maximum": ("Y(i, d) = X(i, d)", "Y({t}, d) max= Y({s}, k) * X(k, d) where k in 0:2"),
    "past the end": ("Y(i, d) = X(i, d)", "Y(2*{t}, d) = sin(Y(2*{s}, d)) + (Y(2*{t} + 2, d) ?? 1) where if 2*{t} < N"),
    "all read": ("Y(0, d) = X(0, d)", "Y({t}, d) += sin(Y(k, d)) * X({t}, d) / N"),
    "both ends": ("Y(i, d) = X(i, d)", "Y({t}, d) += sin(Y(N - {t}, d))  Y(N - {t}, d) *= cos(Y({s}, d))"),
    "both axes": ("Y(i, d) = X(i, d)", "Y({t}, d) += sin(Y({s}, d))  Y(i, {t}) *= cos(Y(i, {s}))"),
    "looked up": ("Y(i, d) = X(i, d)", "Y({t}, d) += sin(Y(X({t}, d) > 0 ? {s} : 0, d))"),
    "with integers": (
        "Y(i, d) = X(i, d)  P(i, d) = X(i, d) > 0 ? 1 : 0",
        "P({t}, d) = 1 - P({s}, d)  Y({t}, d) += sin(Y({s}, P({t}, d)))",
    ),
}
ALL = RECURRENCES | IRREGULAR


def unrolled(kind, count):
    first, step = ALL[kind]
    body = "\n".join([first, *(step.format(t=t, s=t - 1) for t in range(1, count))])
    return define(f"def f(num(N, D) X) -> (num(N, D) Y) {{ {body} }}")


@pytest.mark.parametrize(
    "kind", sweep(ALL, quick=["added", "stencil", "in part", "maximum", "both ends", "looked up", "with integers"])
)
def test_derivatives_match_differences(kind):
    rng, f = np.random.default_rng(0), unrolled(kind, 10)
    X, direction, seed = arguments([(11, 10)] * 3, rng)
    check_gradient(f, [X], rng, order=2 if kind in ("rows", "added", "window") else 1)
    (slope,), (gradient,) = run(tcdsl.jvp(f), X, direction), run(tcdsl.grad(f), X, seed)
    np.testing.assert_allclose(np.sum(slope * seed), np.sum(gradient * direction), rtol=1e-10)


@pytest.mark.parametrize("kind", sweep(RECURRENCES, quick=["rows", "window", "elements"]))
def test_derivatives_have_no_whole_tensor_for_each_statement(kind):
    f = unrolled(kind, 12)
    for derived in (tcdsl.grad(f), tcdsl.jvp(f), tcdsl.grad(tcdsl.grad(f))):
        assert sum(len(tensor.shape) == 2 for tensor in routine_of(derived).definition.tensors.values()) <= 8, (
            derived.source
        )


def test_workspace_is_a_few_copies_of_the_tensor():
    X = np.zeros((24, 4096), "float32")
    assert tcdsl.compile(tcdsl.grad(unrolled("added", 24)), X, X).workspace_bytes <= 6 * X.nbytes


def test_a_slice_out_of_bounds_is_an_error():
    f = define(
        f"def f(num(N, D) X) -> (Y) {{ Y(i, d) = X(i, d) {' '.join(f'Y({t}, d) = X(0, d)' for t in range(10))} }}"
    )
    with pytest.raises(tcdsl.BoundsError):
        run(tcdsl.grad(f), np.ones((9, 2)), np.ones((9, 2)))


def test_autograd_matches_pytorch():
    torch = pytest.importorskip("torch")
    X, seed = (torch.tensor(x, requires_grad=True) for x in arguments([(10, 3)] * 2, np.random.default_rng(0)))
    rows = [X[0]]
    for row in X[1:]:
        rows.append(torch.tanh(rows[-1] + row))
    got, expected = (torch.autograd.grad(Y, X, seed) for Y in (unrolled("rows", 10)(X), torch.stack(rows)))
    torch.testing.assert_close(got, expected)
