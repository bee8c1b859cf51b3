"""The language's builtins as instructions: a row each. A lane's result never depends on the lane count.

FUNCTIONS["sqrt"](builder, x)       # one intrinsic
FUNCTIONS["exp"](builder, x)        # a dozen or so vector instructions
FUNCTIONS["asin"](builder, x)       # asinf or asin from the C library, lane by lane
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from tcdsl.codegen.llvm import exponentials, logarithms, special, trigonometry
from tcdsl.codegen.llvm.builder import LlvmBuilder, Term, constant, suffix
from tcdsl.codegen.llvm.casts import cast
from tcdsl.codegen.llvm.lanes import inline
from tcdsl.codegen.llvm.libm import libm
from tcdsl.codegen.llvm.operators import Lowering, is_signed
from tcdsl.ir.types import Type


def _intrinsic(name: str) -> Lowering:
    return lambda b, *operands: b.intrinsic(name, *operands)


def _library(name: str) -> Lowering:
    return lambda b, *operands: libm(b, name, *operands)


def _in_float64(lower: Lowering) -> Lowering:
    """For formulas that would lose float32's last bits, and functions that macOS has only for doubles."""
    return lambda b, *xs: cast(b, lower(b, *(cast(b, x, Type.FLOAT64) for x in xs)), xs[0].type)


def _reciprocal(lower: Lowering) -> Lowering:
    return lambda b, *operands: b.binary("fdiv", 1, lower(b, *operands))


def _extreme(which: str, keeps_nan: bool) -> Lowering:
    def lower(b: LlvmBuilder, x: Term, y: Term) -> Term:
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


def _abs(b: LlvmBuilder, x: Term) -> Term:
    if x.type.is_float:
        return b.intrinsic("fabs", x)
    name = f"llvm.abs.{suffix(x.type, x.lanes)}"  # its flag says that the least integer stays as it is
    return b.call(name, x.type, x.lanes, x, constant(False, Type.BOOL, 1)) if is_signed(x.type) else x


def _sign(b: LlvmBuilder, x: Term) -> Term:
    if x.type.is_float:
        return b.select(b.compare("one", x, 0), b.intrinsic("copysign", 1, x), b.binary("fadd", x, 0))
    if is_signed(x.type):
        return b.intrinsic("smax", b.intrinsic("smin", x, 1), -1)
    return b.intrinsic("umin", x, 1)


def _isnan(b: LlvmBuilder, x: Term) -> Term:
    return b.compare("uno", x, x) if x.type.is_float else constant(False, Type.BOOL, x.lanes)


def _isinf(b: LlvmBuilder, x: Term) -> Term:
    if not x.type.is_float:
        return constant(False, Type.BOOL, x.lanes)
    return b.compare("oeq", b.intrinsic("fabs", x), math.inf)


def _norm(b: LlvmBuilder, *operands: Term) -> Term:
    return functools.reduce(lambda x, y: FUNCTIONS["hypot"](b, x, y), operands)


_INTRINSICS = "ceil copysign fabs floor fma rint round sqrt trunc"
_LIBRARY = "acos acosh asin asinh atanh cbrt fdim fmod hypot lgamma logb nextafter remainder tgamma"
_SPECIAL = "cospi erfcinv erfcx erfinv normcdfinv sinpi"
_FORMULAS = {
    exponentials: "cosh erf erfc exp exp10 exp2 expm1 logaddexp normcdf sigmoid sinh tanh",
    logarithms: "log log10 log1p log2",
    trigonometry: "atan atan2 cos sin tan",
}

FUNCTIONS: Mapping[str, Lowering] = {
    **{name: _intrinsic(name) for name in _INTRINSICS.split()},
    **{name: _library(name) for name in _LIBRARY.split()},
    **{name: _in_float64(_library(name)) for name in ("j0", "j1", "y0", "y1")},
    **{name: inline(getattr(module, name)) for module, names in _FORMULAS.items() for name in names.split()},
    **{name: _in_float64(inline(getattr(special, name))) for name in _SPECIAL.split()},
    "pow": inline(logarithms.power),
    "min": _extreme("min", keeps_nan=True),
    "max": _extreme("max", keeps_nan=True),
    "fmin": _extreme("min", keeps_nan=False),
    "fmax": _extreme("max", keeps_nan=False),
    "abs": _abs,
    "sign": _sign,
    "isnan": _isnan,
    "isinf": _isinf,
    "detach": lambda b, x: x,
    "fdivide": lambda b, x, y: b.binary("fdiv", x, y),
    "rsqrt": _reciprocal(_intrinsic("sqrt")),
    "rcbrt": _in_float64(_reciprocal(_library("cbrt"))),
    "rhypot": _in_float64(_reciprocal(_norm)),
    "norm3d": _in_float64(_norm),
    "norm4d": _in_float64(_norm),
    "rnorm3d": _in_float64(_reciprocal(_norm)),
    "rnorm4d": _in_float64(_reciprocal(_norm)),
    "cyl_bessel_i0": _in_float64(inline(special.bessel_i0)),
    "cyl_bessel_i1": _in_float64(inline(special.bessel_i1)),
}
