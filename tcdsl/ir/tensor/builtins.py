"""The builtin functions: one row each, with its arity, typing rule and derivatives.

A derivative is a formula in Python's syntax for `g` times the slope along one argument. The arguments are
`x`, `y`, `z` and `w`, and `r` is the result. Formulas use only builtins, so they differentiate again.

BUILTINS["log"].derivatives   ->  ("g / x",)
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

ARGUMENT_NAMES = "xyzw"
MAX_POLYGAMMA_ORDER = 100  # its coefficients overflow float64 not much later


class Typing(Enum):
    FLOAT = "float"  # the arguments' common type; integers give REAL
    KEEP = "keep"  # the arguments' common type, integer or not
    TEST = "test"  # bool
    PART = "part"  # as KEEP, but a complex argument gives the type of its parts
    PHASE = "phase"  # as FLOAT, with the same exception
    PAIR = "pair"  # complex
    RANDOM = "random"  # float32, from integers


@dataclass(frozen=True)
class Builtin:
    arity: int
    typing: Typing
    derivatives: tuple[str, ...]  # one for each argument


def _row(*derivatives: str, typing: Typing = Typing.FLOAT) -> Builtin:
    return Builtin(len(derivatives), typing, derivatives)


def _symmetric(arity: int, formula: str, typing: Typing = Typing.FLOAT) -> Builtin:
    """In `formula`, {0} is the argument to differentiate by and {1} the next one."""
    names = ARGUMENT_NAMES[:arity]
    return _row(*(formula.format(name, names[(n + 1) % arity]) for n, name in enumerate(names)), typing=typing)


def _bessel_one(zeroth: str, sign: str) -> Builtin:
    """Near 0, `r / x` is 0/0 and its own derivatives cancel badly, so a series takes over."""
    series = f"0.5 {sign} x*x * (0.1875 {sign} x*x * ({5 / 384} {sign} x*x * {7 / 18432}))"
    return _row(f"g * ({series}) if abs(x) < 0.03 else g * ({zeroth}(x) - r / x)")


_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ROOT_TWO_PI = math.sqrt(2 * math.pi)

BUILTINS: Mapping[str, Builtin] = {
    "min": _symmetric(2, "0 if {0} > {1} else 0.5 * g if x == y else g", Typing.KEEP),
    "max": _symmetric(2, "0 if {0} < {1} else 0.5 * g if x == y else g", Typing.KEEP),
    "abs": _row("g * sign(x)", typing=Typing.PART),
    "sign": _row("0", typing=Typing.KEEP),
    "detach": _row("0", typing=Typing.KEEP),
    "isnan": _row("0", typing=Typing.TEST),
    "isinf": _row("0", typing=Typing.TEST),
    "relu": _row("0 if r <= 0 else g", typing=Typing.KEEP),
    "random": _row("0", "0", typing=Typing.RANDOM),
    # With real arguments. `transforms/autodiff/complex_rules.py` has what differs for complex ones.
    "complex": _row("g", "complex(0, g)", typing=Typing.PAIR),
    "real": _row("g", typing=Typing.PART),
    "imag": _row("0", typing=Typing.PART),
    "conj": _row("g", typing=Typing.KEEP),
    "angle": _row("0", typing=Typing.PHASE),
    "sigmoid": _row("g * r * (1 - r)"),
    "acos": _row("-g * rsqrt(1 - x*x)"),
    "acosh": _row("g * rsqrt(x - 1) * rsqrt(x + 1)"),
    "asin": _row("g * rsqrt(1 - x*x)"),
    "asinh": _row("g * rhypot(x, 1)"),
    "atan": _row("g / (1 + x*x)"),
    "atan2": _row(
        "g * (y / hypot(x, y)) / hypot(x, y) if x != 0 or y != 0 else 0",
        "-g * (x / hypot(x, y)) / hypot(x, y) if x != 0 or y != 0 else 0",
    ),
    "atanh": _row("g / (1 - x*x)"),
    "cbrt": _row("g / (3 * r * r)"),
    "ceil": _row("0"),
    "copysign": _row("g * sign(x) * copysign(1, y)", "0"),
    "cos": _row("-g * sin(x)"),
    "cosh": _row("g * sinh(x)"),
    "cospi": _row(f"-g * {math.pi} * sinpi(x)"),
    "cyl_bessel_i0": _row("g * cyl_bessel_i1(x)"),
    "cyl_bessel_i1": _bessel_one("cyl_bessel_i0", "+"),
    "digamma": _row("g * polygamma(1, x)"),
    "erf": _row(f"g * {_ERF_SLOPE} * exp(-x*x)"),
    "erfc": _row(f"-g * {_ERF_SLOPE} * exp(-x*x)"),
    "erfcinv": _row(f"-g * {1 / _ERF_SLOPE} * exp(r*r)"),
    "erfcx": _row(f"g * (2 * x * r - {_ERF_SLOPE})"),
    "erfinv": _row(f"g * {1 / _ERF_SLOPE} * exp(r*r)"),
    "exp": _row("g * r"),
    "exp10": _row(f"g * {math.log(10)} * r"),
    "exp2": _row(f"g * {math.log(2)} * r"),
    "expm1": _row("g * exp(x)"),
    "fabs": _row("g * sign(x)"),
    "fdim": _row("0 if x < y else 0.5 * g if x == y else g", "0 if x < y else -0.5 * g if x == y else -g"),
    "fdivide": _row("g / y", "-g * r / y"),
    "floor": _row("0"),
    "fma": _row("g * y", "g * x", "g"),
    "fmax": _symmetric(2, "(0.5 * g if x == y else g) if {0} == r else 0"),
    "fmin": _symmetric(2, "(0.5 * g if x == y else g) if {0} == r else 0"),
    # The quotient comes from the result, as x / y can round to the wrong side of an integer.
    "fmod": _row("g", "-g * round((x - r) / y)"),
    "remainder": _row("g", "-g * round((x - r) / y)"),
    "hypot": _symmetric(2, "g * ({0} / r) if r != 0 else 0"),
    "j0": _row("-g * j1(x)"),
    "j1": _bessel_one("j0", "-"),
    "lgamma": _row("g * digamma(x)"),
    "log": _row("g / x"),
    "log10": _row(f"g / ({math.log(10)} * x)"),
    "log1p": _row("g / (1 + x)"),
    "log2": _row(f"g / ({math.log(2)} * x)"),
    # Both slopes come from one exponential. exp(x - r) would lose the digits that r's rounding lost.
    "logaddexp": _row("g * sigmoid(x - y) if x != -1e999 else 0", "g * sigmoid(-(x - y)) if y != -1e999 else 0"),
    "logb": _row("0"),
    "nextafter": _row("g", "0"),
    "norm3d": _symmetric(3, "g * ({0} / r) if r != 0 else 0"),
    "norm4d": _symmetric(4, "g * ({0} / r) if r != 0 else 0"),
    "normcdf": _row(f"g * {1 / _ROOT_TWO_PI} * exp(-0.5 * x*x)"),
    "normcdfinv": _row(f"g * {_ROOT_TWO_PI} * exp(0.5 * r*r)"),
    "polygamma": _row("0", "g * polygamma(x + 1, y)"),
    "pow": _row(
        "g * y * pow(x, y - 1) if y != 0 or x != 0 else 0",
        "g * r * log(x) if x != 0 or y < 0 else 0",
    ),
    "rcbrt": _row("-g * r / (3 * x)"),
    "rhypot": _symmetric(2, "-g * ({0} * r) * r * r"),
    "rint": _row("0"),
    "rnorm3d": _symmetric(3, "-g * ({0} * r) * r * r"),
    "rnorm4d": _symmetric(4, "-g * ({0} * r) * r * r"),
    "round": _row("0"),
    "rsqrt": _row("-0.5 * g * r * r * r"),
    "sin": _row("g * cos(x)"),
    "sinh": _row("g * cosh(x)"),
    "sinpi": _row(f"g * {math.pi} * cospi(x)"),
    "sqrt": _row("g / (2 * r)"),
    "tan": _row("g * (1 + r*r)"),
    "tanh": _row("g * (1 - r*r)"),
    "tgamma": _row("g * r * digamma(x)"),
    "trunc": _row("0"),
    "y0": _row("-g * y1(x)"),
    "y1": _row("g * (y0(x) - r / x)"),
}

# Those that take complex arguments.
ON_COMPLEX = (
    "real",
    "imag",
    "conj",
    "abs",
    "angle",
    "exp",
    "log",
    "sqrt",
    "pow",
    "sin",
    "cos",
    "tanh",
    "isnan",
    "isinf",
    "detach",
)
