"""Formulas with complex numbers, each beside the same in PyTorch, and numbers to try them on."""

import itertools

import numpy as np

from tests.support.defs import define

# Of the complex a and b, and the real x. The second of each pair takes `numpy` or `torch` as m.
ELEMENTWISE = {
    "a + b - x": lambda m, a, b, x: a + b - x,
    "-a * b * x": lambda m, a, b, x: -a * b * x,
    "a / b + x / a + b / x": lambda m, a, b, x: a / b + x / a + b / x,
    "a * conj(b) + real(a) * 2j - imag(b)": lambda m, a, b, x: a * b.conj() + a.real * 2j - b.imag,
    "abs(a) * angle(b) + real(x) + imag(x)": lambda m, a, b, x: m.abs(a) * m.angle(b) + x,
    "complex(x, abs(b)) * a": lambda m, a, b, x: (x + 1j * m.abs(b)) * a,
    "exp(a) + exp(-2j * x) * b": lambda m, a, b, x: m.exp(a) + m.exp(-2j * x) * b,
    "log(a) * sqrt(b) * x": lambda m, a, b, x: m.log(a) * m.sqrt(b) * x,
    "sin(a) + cos(b) * x": lambda m, a, b, x: m.sin(a) + m.cos(b) * x,
    "tanh(a * x) + b": lambda m, a, b, x: m.tanh(a * x) + b,
    "pow(a, b) + pow(b, x)": lambda m, a, b, x: a**b + b**x,
    "pow(a, 3) + pow(b, -2) + pow(x, a)": lambda m, a, b, x: a**3 + b**-2 + (x + 0j) ** a,
    "x > 0 && a != b ? a * b : x": lambda m, a, b, x: m.where(x > 0, a * b, x + 0j),
}


def elementwise(formula, type="complex128"):
    part = {"complex64": "float", "complex128": "double"}[type]
    lets = "a = A(i), b = B(i), x = X(i)"
    return define(f"def f({type}(N) A, {type}(N) B, {part}(N) X) -> (Y) {{ Y(i) = {formula} where {lets} }}")


def numbers(rng, *shape, dtype=np.complex128):
    """Neither near 0 nor large. They are real if `dtype` is."""
    real, imag = (rng.uniform(0.3, 1.2, shape) * rng.choice([-1, 1], shape) for _ in range(2))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def operands(rng, count, type="complex128"):
    return [numbers(rng, count, dtype=dtype) for dtype in (type, type, np.finfo(type).dtype)]


def grid(values, dtype):
    """Every pair of the values and their opposites, as real and imaginary part."""
    parts = [*values, *(-value for value in values)]
    return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)


def assert_near(actual, expected, roundings=50):
    """Each number is compared as a whole, beside the typical one."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(actual, expected)
    elif expected.size:
        tolerance = roundings * float(np.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * np.abs(expected).mean(), equal_nan=False)
