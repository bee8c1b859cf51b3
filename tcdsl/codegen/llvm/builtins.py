"""The language's builtins as instructions: a row each. A lane's result never depends on the lane count.

BUILTINS["sqrt"](builder, x)       # one intrinsic
BUILTINS["tan"](builder, x)        # tanf or tan from the C library, lane by lane

A row is any function from a builder and terms to a term, so inline vector code can take the place of a
`_library` row; `Builder.outlined` keeps a long one from being printed at every use.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from tcdsl.codegen.llvm.builder import Builder, Term, constant
from tcdsl.codegen.llvm.casts import cast
from tcdsl.codegen.llvm.operators import Lowering, is_signed
from tcdsl.ir.types import Type


def _intrinsic(name: str) -> Lowering:
    return lambda b, *operands: b.intrinsic(name, *operands)


def _library(name: str) -> Lowering:
    def by_lane(b: Builder, *operands: Term) -> Term:
        type, lanes = operands[0].type, operands[0].lanes
        symbol = f"{name}f" if type is Type.FLOAT32 else name
        results = [b.call(symbol, type, 1, *(b.extract(x, lane) for x in operands)) for lane in range(lanes)]
        return results[0] if lanes == 1 else b.vector(results, lanes)

    return lambda b, *xs: by_lane(b, *xs) if xs[0].lanes == 1 else b.outlined(name, by_lane, *xs)


def _in_float64(lower: Lowering) -> Lowering:
    """For formulas that would lose float32's last bits, and functions that macOS has only for doubles."""
    return lambda b, *xs: cast(b, lower(b, *(cast(b, x, Type.FLOAT64) for x in xs)), xs[0].type)


def _reciprocal(lower: Lowering) -> Lowering:
    return lambda b, *operands: b.binary("fdiv", 1, lower(b, *operands))


def _extreme(which: str, keeps_nan: bool) -> Lowering:
    def lower(b: Builder, x: Term, y: Term) -> Term:
        if not x.type.is_float:
            return b.intrinsic(("s" if is_signed(x.type) else "u") + which, x, y)
        if b.module.is_arm:
            return b.intrinsic(which + ("imum" if keeps_nan else "imumnum"), x, y)
        # x86's instruction gives its second operand if either is NaN, which is right for one of the two.
        if _is_number(x):
            x, y = y, x
        first, second = (y, x) if keeps_nan else (x, y)
        result = b.select(b.compare("olt" if which == "min" else "ogt", first, second), first, second)
        return result if _is_number(y) else b.select(b.compare("uno", y, y), first, result)

    return lower


def _is_number(x: Term) -> bool:
    return x.number is not None and not math.isnan(x.number)


def _abs(b: Builder, x: Term) -> Term:
    if x.type.is_float:
        return b.intrinsic("fabs", x)
    return b.intrinsic("smax", x, b.binary("sub", 0, x)) if is_signed(x.type) else x


def _sign(b: Builder, x: Term) -> Term:
    if x.type.is_float:
        return b.select(b.compare("one", x, 0), b.intrinsic("copysign", 1, x), b.binary("fadd", x, 0))
    if is_signed(x.type):
        return b.intrinsic("smax", b.intrinsic("smin", x, 1), -1)
    return b.intrinsic("umin", x, 1)


def _isnan(b: Builder, x: Term) -> Term:
    return b.compare("uno", x, x) if x.type.is_float else constant(False, Type.BOOL, x.lanes)


def _isinf(b: Builder, x: Term) -> Term:
    if not x.type.is_float:
        return constant(False, Type.BOOL, x.lanes)
    return b.compare("oeq", b.intrinsic("fabs", x), math.inf)


def _sigmoid(b: Builder, x: Term) -> Term:
    small = BUILTINS["exp"](b, b.unary("fneg", b.intrinsic("fabs", x)))  # never overflows
    return b.binary("fdiv", b.select(b.compare("olt", x, 0), small, 1), b.binary("fadd", small, 1))


def _norm(b: Builder, *operands: Term) -> Term:
    return functools.reduce(lambda x, y: BUILTINS["hypot"](b, x, y), operands)


def _normcdf(b: Builder, x: Term) -> Term:
    return b.binary("fmul", BUILTINS["erfc"](b, b.binary("fmul", x, -math.sqrt(0.5))), 0.5)


def _half_turns(b: Builder, x: Term) -> Term:
    """`x` less the nearest even integer: exact, and from -1 to 1."""
    turns = b.intrinsic("rint", b.binary("fmul", x, 0.5))
    return b.binary("fsub", x, b.binary("fadd", turns, turns))


def _sinpi(b: Builder, x: Term) -> Term:
    rest = _half_turns(b, x)
    mirrored = b.binary("fsub", b.intrinsic("copysign", 1, rest), rest)
    rest = b.select(b.compare("ogt", b.intrinsic("fabs", rest), 0.5), mirrored, rest)
    sine = BUILTINS["sin"](b, b.binary("fmul", rest, math.pi))
    return b.select(b.compare("oeq", rest, 0), b.intrinsic("copysign", 0, x), sine)


def _cospi(b: Builder, x: Term) -> Term:
    rest = b.binary("fsub", 0.5, b.intrinsic("fabs", _half_turns(b, x)))
    return BUILTINS["sin"](b, b.binary("fmul", rest, math.pi))


_INTRINSICS = "ceil copysign fabs floor fma round sqrt trunc"
_LIBRARY = """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 fdim fmod hypot
    lgamma log log10 log1p log2 logb nextafter pow remainder sin sinh tan tanh tgamma"""

BUILTINS: Mapping[str, Lowering] = {
    **{name: _intrinsic(name) for name in _INTRINSICS.split()},
    **{name: _library(name) for name in _LIBRARY.split()},
    **{name: _in_float64(_library(name)) for name in ("j0", "j1", "y0", "y1")},
    "min": _extreme("min", keeps_nan=True),
    "max": _extreme("max", keeps_nan=True),
    "fmin": _extreme("min", keeps_nan=False),
    "fmax": _extreme("max", keeps_nan=False),
    "abs": _abs,
    "sign": _sign,
    "isnan": _isnan,
    "isinf": _isinf,
    "detach": lambda b, x: x,
    "sigmoid": _sigmoid,
    "fdivide": lambda b, x, y: b.binary("fdiv", x, y),
    "exp10": lambda b, x: BUILTINS["pow"](b, constant(10, x.type, x.lanes), x),
    "rsqrt": _reciprocal(_intrinsic("sqrt")),
    "rcbrt": _in_float64(_reciprocal(_library("cbrt"))),
    "rhypot": _in_float64(_reciprocal(_norm)),
    "norm3d": _in_float64(_norm),
    "norm4d": _in_float64(_norm),
    "rnorm3d": _in_float64(_reciprocal(_norm)),
    "rnorm4d": _in_float64(_reciprocal(_norm)),
    "normcdf": _in_float64(_normcdf),
    "sinpi": _in_float64(_sinpi),
    "cospi": _in_float64(_cospi),
}
