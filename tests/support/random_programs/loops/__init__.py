"""Seeded random programs with loops, ranges from data and running reductions.

program = random_program(7, "whole")
program.case()                 the def and its arguments; program.case({"N0": 9}) has another size
program.written_out()          the same def without `for`

A recurrence can amplify rounding without limit, so each family keeps its values in check:

integer    wrapping is exact
whole      floats hold whole numbers, which `%` keeps small
smooth     float64, and hardly any statement widens a difference between two states
single     the same in float32, without kinks or jumps
"""

import random

from tests.support.random_programs.loops.program import LoopProgram


def random_program(seed, family, is_short=False):
    """A short one has few enough turns to be written out."""
    return LoopProgram(random.Random(f"loops {seed}"), family, is_short)
