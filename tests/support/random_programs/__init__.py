"""Seeded random programs with arguments. `tests/support/properties.py` says what must hold of them.

case = random_case(7)
tcdsl.define(case.source).f(*case.arguments.values())

Each family is made so that the rounding which the language allows cannot hide a wrong result:

whole      floats hold small whole numbers, so results are exact in any order
integer    wrapping is exact
smooth     float64, for derivatives
rounded    as whole, with many subscripts and guards that are computed from floats
linear     as rounded, and linear in the inputs X0, X1, ...
peaks      maxima and minima of terms that are linear in those inputs, with values that round
extreme    sums of products whose factors are near overflow and underflow
scatter    tens of thousands of terms go to one element
gather     tens of thousands of points read one element, so the gradient is such a scatter
windows    convolutions and matrix products whose sums are about 1, for fast precision
"""

import random

from tests.support.random_programs.extreme import extreme_case
from tests.support.random_programs.general import GeneralProgram
from tests.support.random_programs.linear import LinearProgram
from tests.support.random_programs.long_sums import long_case
from tests.support.random_programs.program import EXTENTS
from tests.support.random_programs.windows import windows_case

MAX_MAGNITUDE = 60_000  # float16 stays finite, and float32 exact


def random_case(seed, family=None, extents=EXTENTS):
    """Without a family, it is one whose results the reference interpreter gives."""
    rng = random.Random(seed)
    family = family or rng.choice(["whole", "whole", "whole", "integer", "smooth"])
    if family == "extreme":
        return extreme_case(rng)
    if family == "windows":
        return windows_case(rng)
    if family in ("scatter", "gather"):
        return long_case(rng, family)
    while True:
        program = (LinearProgram if family in ("linear", "peaks") else GeneralProgram)(rng, family, extents)
        case = program.case()
        if (family == "integer" or case.magnitude <= MAX_MAGNITUDE) and program.is_typical():
            return case
