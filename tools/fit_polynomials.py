"""Fits the polynomials of the inline math functions, by Remez's exchange on a grid.

python tools/fit_polynomials.py > tcdsl/codegen/llvm/coefficients.py
"""

import ctypes
import textwrap

from mpmath import mp, mpf

mp.dps = 60
GRID = 400


def remez(function, weight, low, high, terms):
    """The coefficients, constant first, that minimise the largest `weight * |polynomial - function|`."""
    xs = [low + (high - low) * (1 - mp.cospi(mpf(2 * k + 1) / (2 * GRID))) / 2 for k in range(GRID)]
    ys, weights = [function(x) for x in xs], [weight(x) for x in xs]
    nodes = [(2 * k + 1) * GRID // (2 * terms + 2) for k in range(terms + 1)]
    for _ in range(30):
        rows = [[xs[i] ** p for p in range(terms)] + [(-1) ** k / weights[i]] for k, i in enumerate(nodes)]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([ys[i] for i in nodes]))
        values = (mp.fdot(coefficients, (x**p for p in range(terms))) for x in xs)
        errors = [w * (value - y) for value, y, w in zip(values, ys, weights, strict=True)]
        worst = max(map(abs, errors))
        if worst < 1.01 * abs(level):
            return coefficients, worst
        nodes = alternating_peaks(errors, terms + 1)
    raise ArithmeticError("the exchange did not settle")


def alternating_peaks(errors, count):
    peaks = [0]
    for i, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(i)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = i
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def odd(function):
    """P in function(x) = x + x^3 P(x^2), and the weight that makes its error relative."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z**1.5 / function(mp.sqrt(z))


def in_ulps(r):
    """Floats below 1 are twice as dense. Rounding errors grow with |r|, and leave the fit less room."""
    return abs(r) * (2 if r < 0 else 1) * (1 + abs(r))


def tail(function, growth, slope, centre, end):
    """P in function(x) exp(growth x^2) (1 + slope x) = 1 + P((x - centre) / (x + centre)), for x up to `end`."""

    def excess(t):
        x = centre * (1 + t) / (1 - t)
        return function(x) * mp.exp(growth * x * x) * (1 + slope * x) - 1

    return excess, lambda t: 1, -1, mpf(end - centre) / (end + centre)


def atanh_rest(z):
    return ((mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z - mpf(1) / 3) / z


def fits(bits):
    """Name: (formula, terms, function, weight, low, high). A fit with no terms is not used at this width."""

    def pick(single, double):
        return single if bits == 32 else double

    half_ln2, root = mpf("0.3467"), mp.sqrt(2)
    ratio, eighth = ((root - 1) / (root + 1)) ** 2, mpf("0.8") ** 2
    return {
        "exp": ("e^r = 1 + r P(r)", pick(5, 11), lambda r: mp.expm1(r) / r, in_ulps, -half_ln2, half_ln2),
        "exp2": ("2^r = 1 + r P(r)", pick(5, 11), lambda r: (2**r - 1) / r, in_ulps, -0.5, 0.5),
        "exp2_short": ("the same, for float32 results", pick(0, 7), lambda r: (2**r - 1) / r, in_ulps, -0.5, 0.5),
        "expm1": (
            "e^r = 1 + r + r^2 P(r)",
            *(pick(5, 11), lambda r: (mp.expm1(r) - r) / r**2, abs, -half_ln2, half_ln2),
        ),
        "log": (
            "log(1 + f) = f + f^2 P(f)",
            *(pick(9, 0), lambda f: (mp.log1p(f) - f) / f**2, abs, 1 / root - 1, root - 1),
        ),
        "log1p": (
            "log(1 + e) = e + e^2 P(e - 1/2)",
            *(pick(8, 20), lambda u: (mp.log1p(u + 0.5) / (u + 0.5) - 1) / (u + 0.5), lambda u: u + 0.5, -0.5, 0.5),
        ),
        "atanh": ("atanh(s) = s + s^3 P(s^2)", pick(0, 7), *odd(mp.atanh), 0, ratio),
        "atanh_short": ("the same, for float32 results", pick(0, 4), *odd(mp.atanh), 0, ratio),
        "atanh_long": ("atanh(s) = s + s^3 / 3 + s^5 P(s^2)", pick(0, 8), atanh_rest, lambda z: z * z, 0, ratio),
        "tanh": ("tanh(x) = x + x^3 P(x^2)", pick(7, 13), *odd(mp.tanh), 0, pick(1, 0.75**2)),
        "sinh": ("sinh(x) = x + x^3 P(x^2)", pick(4, 7), *odd(mp.sinh), 0, 1),
        "sin": ("sin(x) = x + x^3 P(x^2)", pick(3, 6), *odd(mp.sin), 0, eighth),
        "cos": ("cos(x) = 1 + x^2 P(x^2)", pick(4, 7), lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, abs, 0, eighth),
        "atan": ("atan(x) = x + x^3 P(x^2)", pick(8, 20), *odd(mp.atan), 0, 1),
        "erf": (
            "erf(x) = x + x P(x^2)",
            *(pick(7, 12), lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1, 0, 1),
        ),
        "erf_far": (
            "erf(1 + t) = 1 - 2^P(t)",
            *(pick(7, 19), lambda t: mp.log(mp.erfc(1 + t), 2), lambda t: mp.erfc(1 + t) + 2.0 ** -pick(18, 40)),
            *(0, pick(3, 5)),
        ),
        "erfc": (
            "erfc(x) exp(x^2) (1 + 2 x) = 1 + P((x - c) / (x + c)); c is 2 or 4",
            *(pick(11, 24), *tail(mp.erfc, 1, 2, pick(2, 4), pick(11, 28))),
        ),
        "normcdf": (
            "2 normcdf(-x) exp(x^2 / 2) (1 + x) = 1 + P((x - c) / (x + c)); c is 3 or 6",
            *(pick(11, 24), *tail(lambda x: 2 * mp.ncdf(-x), 0.5, 1, pick(3, 6), pick(15, 40))),
        ),
    }


def main():
    print('"""Polynomials by name and float width, constant first. Written by tools/fit_polynomials.py."""\n')
    print("# fmt: off\nCOEFFICIENTS: dict[tuple[str, int], tuple[float, ...]] = {")
    for bits in (32, 64):
        for name, (formula, terms, function, weight, low, high) in fits(bits).items():
            if terms:
                coefficients, error = remez(function, weight, mpf(low), mpf(high), terms)
                texts = [f"{ctypes.c_float(c).value:.9g}" if bits == 32 else repr(float(c)) for c in coefficients]
                print(f'    ("{name}", {bits}): (  # {formula}; error 2^{float(mp.log(error, 2)):.1f}')
                print(textwrap.indent(textwrap.fill(", ".join(texts) + ",", 110), " " * 8) + "\n    ),")
    print("}\n# fmt: on")


if __name__ == "__main__":
    main()
