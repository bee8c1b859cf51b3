"""Random sums of products whose factors are near overflow and underflow, though no step as written leaves the range.

Y0(i) +=! ((X0(i, k) / X1(i)) * X2(k))      with X0 near 2^100, X1 near 2^120 and X2 near 2^90

An expression is written for a given power of two. All its values are positive or 0, so nothing cancels.
"""

import math

import numpy as np

from tests.support.random_programs.indices import Indices
from tests.support.random_programs.program import Program, Tensor, mentions

MARGIN = 5  # bits, by which a value may stray from its power of two


def extreme_case(rng):
    program = Program(rng, "extreme")
    program.max_points = 4000  # a larger sum may go index by index, which the language allows to overflow
    type, written, lines = rng.choice(["float32", "float32", "float64"]), {}, []
    dims = [program.size(rng.choice([1, 2, 3, 8, 17, 40])), program.size(rng.choice([2, 5, 16, 33, 100]))]
    for _ in range(rng.randint(1, 4)):
        lines.append(ExtremeStatement(program, type, dims, written).line())
    return program.case_of([str(t) for t in written if t is [*written][-1] or program.chance(0.8)], lines)


class ExtremeStatement(Indices):
    def __init__(self, program, type, dims, written):
        super().__init__(program)
        self.type, self.written = type, written  # the power of two of each tensor
        info = np.finfo(type)
        self.least, self.greatest = info.minexp + MARGIN, info.maxexp - 1 - MARGIN
        self.left = [self.new_index(dim) for dim in dims[: self.rng.choice([0, 1, 1, 1])]]
        if self.left and self.chance(0.3):
            self.left.append(self.new_index(room=20))
        self.reduced = self.new_index(dims[1] if self.points() * program.value_of(dims[1]) <= 4000 else None)

    def line(self):
        operator = self.rng.choice(["+=!"] * 5 + ["max=!"])
        growth = math.log2(self.points([self.reduced])) if operator == "+=!" else 0
        power = self.some_power(self.least, self.greatest - growth)
        value = self.expression(power, self.rng.choice([1, 2, 2, 3, 3]), may_vanish=False)
        if not mentions(value, self.reduced):
            value = f"{value} * {self.read(0, [self.reduced])}"
        clauses = [f"{index} in {bounds}" for index, bounds in self.ranges.items()]
        target = Tensor(f"Y{len(self.written)}", self.type, self.dims(self.left))
        is_plain = self.chance(0.6)
        if not is_plain and self.chance(0.5):
            clauses.append(f"if {self.index_condition()}")
        elif not is_plain:
            value = f"{self.expression(power, 2, may_vanish=True)} * {self.read(0, [self.reduced])}"
        self.written[target] = power + growth if is_plain else None
        return f"{target.at(self.left)} {operator} {value} where {', '.join(clauses)}"

    def some_power(self, low, high):
        return self.rng.choice([low, high, low, high, min(max(0, low), high), self.rng.uniform(low, high)])

    def expression(self, power, depth, may_vanish):
        """With `may_vanish`, some of its values can be 0."""
        if depth == 0:
            return self.leaf(power, may_vanish)
        a, b = (self.rng.randrange(depth), depth - 1)[:: self.rng.choice([1, -1])]
        if self.chance(0.1):
            a, b = self.expression(power, a, may_vanish), self.expression(power, b, may_vanish)
            return self.rng.choice([f"({self.index_condition()} ? {a} : {b})", f"max({a}, {b})"])
        if self.chance(0.1) and self.least <= 2 * power <= self.greatest:
            root = self.expression(power / 2, depth - 1, may_vanish)
            return self.rng.choice([f"({root} * {root})", f"({root} * {root})", f"pow({root}, 2)"])
        operator, sign = self.rng.choice([("*", 1), ("/", -1)])
        known = [(text, own) for text, own in self.scales() if self.least <= power - sign * own <= self.greatest]
        if known and self.chance(0.4):
            right, own = self.rng.choice(known)
        else:
            least = self.least - 15 * (b == 0)  # an input may be subnormal
            low, high = sorted([sign * (power - self.greatest), sign * (power - self.least)])
            own = self.some_power(max(low, least), min(high, self.greatest))
            right = self.expression(own, b, may_vanish=False)
        return f"({self.expression(power - sign * own, a, may_vanish)} {operator} {right})"

    def scales(self):
        """Sizes, and the results of earlier statements, each with its power of two."""
        yield self.extents[self.reduced], math.log2(self.points([self.reduced]))
        for tensor, power in self.written.items():
            if power is not None and tensor.dims == self.dims(self.left[: len(tensor.dims)]):
                yield tensor.at(self.left[: len(tensor.dims)]), power

    def leaf(self, power, may_vanish):
        if self.chance(0.1) and power >= self.least:
            return f"{self.type}({2.0**power:.3e})"
        indices = self.rng.sample(self.left, self.rng.randint(0, len(self.left))) + [self.reduced] * self.chance(0.55)
        return self.read(power, indices, may_vanish)

    def read(self, power, indices, may_vanish=False):
        program, dims = self.program, self.dims(indices)
        values = program.numbers.uniform(0.9, 1.1, program.shape(dims)) * 2.0**power
        if may_vanish:
            values = values * (program.numbers.random(values.shape) < self.rng.choice([0, 0.5, 1]))
        return program.parameter("X", self.type, dims, values).at(indices)
