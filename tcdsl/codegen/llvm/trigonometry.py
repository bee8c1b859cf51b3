"""Circular functions and arctangents. Only a huge angle takes a branch, to the C library.

sin(x)      # x = n pi/2 + r with a whole n, whose last two bits choose among sin(r), cos(r) and their negatives
"""

from __future__ import annotations

import math
from fractions import Fraction

from tcdsl.codegen.llvm.builder import spell
from tcdsl.codegen.llvm.lanes import Lanes, flip_sign, fma, odd_polynomial, pieces, polynomial, where
from tcdsl.codegen.llvm.operators import OPERATORS
from tcdsl.ir.types import Type

_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539")


def _quadrant(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Bits that end with those of n, then sin(r) and cos(r), for |x|."""
    size, shift = abs(x), 3 << (x.fraction_bits - 1)
    shifted = fma(size, float(1 / _HALF_PI), shift)
    n, r = shifted - shift, size
    if x.b.module.cpu.has_fma:
        parts = pieces(_HALF_PI, *[x.fraction_bits + 1] * 3)
    else:  # each product must be exact by itself
        n, r, parts = n.to(Type.FLOAT64), r.to(Type.FLOAT64), pieces(_HALF_PI, *[33] * x.pick(1, 3), 53)
    for part in parts:
        r = fma(n, -part, r)
    r = r.to(x.term.type)
    square = r * r
    return shifted.as_bits(), odd_polynomial("sin", r), fma(polynomial("cos", square), square, 1)


def _unless_huge(name: str, x: Lanes, result: Lanes) -> Lanes:
    b = x.b
    huge = abs(x) > x.pick(2**17, 2**20)
    before, slow, done = b.block, b.fresh("huge"), b.fresh("reduced")
    rarely = '!prof !{!"branch_weights", i32 1, i32 10000}'
    b.do(f"br {OPERATORS['any'](b, huge.term).typed}, label %{slow}, label %{done}, {rarely}")
    b.start(slow)
    mended = where(huge, x.libm(name), result)
    b.do(f"br label %{done}")
    b.start(done)
    type, lanes = x.term.type, x.term.lanes
    sources = f"[ {result.term.text}, %{before} ], [ {mended.term.text}, %{slow} ]"
    return Lanes(b, b.emit(f"phi {spell(type, lanes)} {sources}", type, lanes))


def sin(x: Lanes) -> Lanes:
    n, sine, cosine = _quadrant(x)
    result = flip_sign(where((n & 1).equals(0), sine, cosine), (n << x.pick(30, 62)) ^ x.as_bits())
    return _unless_huge("sin", x, result)


def cos(x: Lanes) -> Lanes:
    n, sine, cosine = _quadrant(x)
    return _unless_huge("cos", x, flip_sign(where((n & 1).equals(0), cosine, sine), (n + 1) << x.pick(30, 62)))


def tan(x: Lanes) -> Lanes:
    n, sine, cosine = _quadrant(x)
    even = (n & 1).equals(0)
    result = flip_sign(where(even, sine, cosine) / where(even, cosine, sine), (n << x.pick(31, 63)) ^ x.as_bits())
    return _unless_huge("tan", x, result)


def _from_quarter_turns(turns: Lanes, angle: Lanes) -> Lanes:
    high, low = pieces(_HALF_PI, angle.fraction_bits + 1, 53)
    return fma(turns, high, fma(turns, low, angle))


def atan(x: Lanes) -> Lanes:
    size = abs(x)
    steep = size > 1
    angle = odd_polynomial("atan", where(steep, 1 / size, size))
    return where(steep, _from_quarter_turns(x.like(1), -angle), angle).intrinsic("copysign", x)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    steep, leftward = rise > run, x.like(1).intrinsic("copysign", x) < 0
    ratio = where(steep, run, rise) / where(steep, rise, run)
    ratio = where(rise.equals(math.inf) & run.equals(math.inf), 1, where((rise + run).equals(0), 0, ratio))
    angle = odd_polynomial("atan", ratio)
    turns = where(steep, 1, where(leftward, x.like(2), 0))
    return _from_quarter_turns(turns, where(steep ^ leftward, -angle, angle)).intrinsic("copysign", y)
