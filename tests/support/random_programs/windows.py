"""Random sums of products with and without sliding windows: what fast precision rewrites, and what it nearly does.

S0(m0, x0, n0) +=! (X0(c0, x0 - k0 + 1, n0) ?? 0) * X1(k0, m0, c0) where x0 in 0:N0
Y0(m0, x0, n0) = tanh(S0(m0, x0, n0) + X2(m0))

The filter is scaled so that sums are about 1, and no value has a kink for rounding to cross.
"""

import math

from tests.support.random_programs.program import Program

_TYPES = ["float32"] * 7 + ["float64", "float16", "bfloat16", "bfloat16"]
_LENGTHS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 18, 23, 37]
_CHANNELS = [1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 33]
_MAX_POINTS = 60_000  # for the interpreter


def windows_case(rng):
    while True:
        program = _WindowsProgram(rng)
        if program.points <= _MAX_POINTS:
            return program.case()


class _WindowsProgram(Program):
    """`image`, `filter` and `result` have a size and a subscript for each dimension."""

    def __init__(self, rng):
        super().__init__(rng, "windows")
        self.image, self.filter, self.result, self.clauses = [], [], [], []
        self.points = self.terms = 1
        self.is_padded = False
        for letter, counts, lengths, users in [
            ("n", [0, 1, 1, 1, 2], [1, 2, 3, 5], [self.image, self.result]),
            ("c", [0, 1, 1, 1, 1, 1, 2], _CHANNELS, [self.image, self.filter]),
            ("m", [0, 1, 1, 1, 1, 1, 2], _CHANNELS, [self.filter, self.result]),
            ("g", [0, 0, 0, 1], [1, 2, 3], [self.image, self.filter, self.result]),
        ]:
            for number in range(rng.choice(counts)):
                size = self.size(length := rng.choice(lengths))
                self.points *= length
                self.terms *= length if letter == "c" else 1
                for axes in users:
                    axes.append((size, f"{letter}{number}"))
        for number in range(rng.choice([0, 1, 1, 2, 2, 2, 2, 3])):
            self.add_window(f"x{number}", f"k{number}")

    def add_window(self, position, tap):
        rng = self.rng
        taps, length = rng.choice([3] * 10 + [1, 2, 5]), rng.choice(_LENGTHS)
        stride, dilation = rng.choice([(1, 1)] * 10 + [(2, 1), (1, 2)])
        border = rng.choice(["none"] * 2 + ["padded"] * 5 + ["guarded", "clamped", "wrapped"])
        reach = dilation * (taps - 1)
        before, after = (0, 0) if border == "none" else rng.choices([0, 1, 1, 1, 2, 3], k=2)
        size = self.size(max(1, stride * (length - 1) + reach + 1 - before - after))
        sign, start = ("-", reach - before) if self.chance(0.3) else ("+", -before)
        subscript = f"{stride}*{position} {sign} {dilation}*{tap} + {start}"
        if border == "guarded":
            self.clauses.append(f"if 0 <= {subscript} < {size}")
        elif border == "clamped":
            subscript = f"min(max({subscript}, 0), {size} - 1)"
        elif border == "wrapped":
            subscript = f"({subscript}) % {size}"
        self.is_padded |= border == "padded"
        self.image.append((size, subscript))
        self.filter.append((self.size(taps), tap))
        self.result.append((self.size(length), position))
        self.points *= length * taps
        self.terms *= taps

    def read(self, type, axes, scale=1):
        dims = [size for size, _ in axes]
        tensor = self.parameter("X", type, dims, scale * self.numbers.standard_normal(self.shape(dims)))
        return tensor.at([subscript for _, subscript in axes])

    def case(self):
        rng, type = self.rng, self.rng.choice(_TYPES)
        for axes in self.image, self.filter, self.result:
            if self.chance(0.5):
                rng.shuffle(axes)
        image, weight = self.read(type, self.image), self.read(type, self.filter, 1 / math.sqrt(self.terms))
        if self.is_padded:
            image = f"({image} ?? {rng.choice([0, 0, 0, 0, 1])})"
        factors = [rng.choice([image] * 6 + [f"sin({image})", f"({image} - 1)"]), weight]
        if self.chance(0.15):
            factors.append(rng.choice(["0.5", self.read(type, self.some(rng.choice([self.filter, self.result])))]))
        rng.shuffle(factors)
        indices = [index for _, index in self.result]
        if self.chance(0.15) and (guarded := [index for _, index in self.filter + self.result]):
            self.clauses.append(f"if {rng.choice(guarded)} {rng.choice(['!= 1', '>= 1', '<= ' + rng.choice(guarded)])}")
        ranges = [f"{index} in 0:{size}" for size, index in dict.fromkeys(self.result + self.filter)]
        where = f" where {', '.join(ranges + self.clauses)}" if ranges else ""
        total, left = f"{' * '.join(factors)}{where}", f"({', '.join(indices)})"
        match rng.choice(["sum", "sum", "sum", "epilogue", "epilogue", "onto a bias", "onto out", "kept"]):
            case "sum":
                return self.case_of(["Y0"], [f"Y0{left} +=! {total}"])
            case "onto out":
                return self.case_of(["Y0"], [f"Y0{left} += {total}"], accumulates=True)
            case "onto a bias":
                return self.case_of(["Y0"], [f"Y0{left} = {self.read(type, self.result)}", f"Y0{left} += {total}"])
            case "kept":
                return self.case_of(["Y0", "Y1"], [f"Y0{left} +=! {total}", f"Y1{left} = 2 * Y0{left}"])
        epilogue = f"{rng.choice(['', 'tanh'])}(S0{left} + {self.read(type, self.some(self.result))})"
        return self.case_of(["Y0"], [f"S0{left} +=! {total}", f"Y0{left} = {epilogue}"])

    def some(self, axes):
        return [axis for axis in axes if self.chance(0.5)]
