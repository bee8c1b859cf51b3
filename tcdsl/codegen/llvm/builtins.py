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

from tcdsl.codegen.llvm import special
from tcdsl.codegen.llvm.builder import Builder, Term, constant
from tcdsl.codegen.llvm.casts import cast
from tcdsl.codegen.llvm.libm import libm
from tcdsl.codegen.llvm.operators import Lowering, is_signed
from tcdsl.ir.types import Type


def _intrinsic(name: str) -> Lowering:
    return lambda b, *operands: b.intrinsic(name, *operands)


def _library(name: str) -> Lowering:
    return lambda b, *operands: libm(b, name, *operands)


def _special(write: Lowering) -> Lowering:
    return _in_float64(lambda b, x: b.outlined(write.__name__, write, x))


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
    "sinpi": _special(special.sinpi),
    "cospi": _special(special.cospi),
    "erfcx": _special(special.erfcx),
    "erfinv": _special(special.erfinv),
    "erfcinv": _special(special.erfcinv),
    "normcdf": _special(special.normcdf),
    "normcdfinv": _special(special.normcdfinv),
    "cyl_bessel_i0": _special(special.bessel_i0),
    "cyl_bessel_i1": _special(special.bessel_i1),
}
