"""The indices of one random statement: their ranges, and arithmetic and conditions on them."""

import math

import numpy as np

COMPARISONS = ["<", "<=", ">", ">=", "!=", "!=", "=="]


def wide_constant(rng):
    """A literal whose multiples leave 32 or 64 bits."""
    power = 2 ** rng.choice([31, 32, 60, 61, 62, 62])
    return rng.choice([power, power + rng.choice([-1, 1, 3]), 2**63 - rng.randint(1, 9), *[rng.getrandbits(63)] * 2])


class Indices:
    def __init__(self, program):
        self.program, self.rng, self.chance = program, program.rng, program.chance
        self.extents = {}  # each index stays within 0:extent
        self.ranges = {}

    def points(self, indices=None):
        dims = [self.extents[index] for index in (self.extents if indices is None else indices)]
        return math.prod(max(1, size) for size in self.program.shape(dims))

    def new_index(self, extent=None, room=math.inf):
        name = "ijklmnoq"[len(self.extents)]
        self.extents[name] = extent or self.program.extent(min(room, self.program.max_points // self.points()))
        self.ranges[name] = f"0:{self.extents[name]}"
        return name

    def new_reduced_index(self):
        others = list(self.extents)
        name = self.new_index(room=self.rng.choice([3, 300, 300] if self.program.is_large else [3, 5, 65]))
        stop = self.extents[name]
        if others and self.chance(0.2):
            other = self.rng.choice(others)
            part = f"{stop} / ({self.extents[other]} + 1)"
            self.ranges[name] = self.rng.choice(
                [
                    f"{other}:{stop}",
                    f"0:min({other} + 1, {stop})",
                    f"max({other} - p, 0):min({other} + d, {stop})",
                    f"{other}*{part}:({other} + 1)*{part}",
                    f"{other} % 2:{stop} - {other} / 2",
                    f"{other} & 5:min({other} | 3, {stop})",
                ]
            )
        elif self.chance(0.1):
            self.ranges[name] = self.rng.choice([f"1:{stop}", f"p:{stop} - 1"])

    def some_indices(self, count):
        return self.rng.sample(list(self.extents), min(len(self.extents), count))

    def dims(self, indices):
        return [self.extents[index] for index in indices]

    def values(self, text):
        """Of an expression of the indices, over their box."""
        axes = [np.arange(self.points([index])) for index in self.extents]
        return np.asarray(self.program.value_of(text, dict(zip(self.extents, np.ix_(*axes), strict=True))))

    def span(self, text):
        values = self.values(text)
        return int(values.min()), int(values.max())

    def index_expression(self):
        if not self.extents:
            return self.rng.choice(["0", "1", "p"])
        a, b, c = (self.rng.choice(list(self.extents)) for _ in range(3))
        if self.program.wraps and self.chance(0.3):
            return self.wrapping(a, b)
        if self.chance(0.1):
            return self.with_bits(a, b)
        last = f"{self.extents[a]} - 1"
        return self.rng.choice(
            f"{a} + {b}; s*{a} + {b}; s*{a} + d*{b} - p; {a} - {b}; {a} + p - d*{b}; {last} - {a}; {a} + 1; {a} - 1;"
            f"2*{a}; s*{a} + 1; {a} / 2; {a} / s; ({a} + {b}) / s; ({a} - p) / d; {a} % 3; ({a} - {b}) % (s + 1);"
            f"{a} + {b} + {c}; 3*{a} - 2*{b} + {c}; {last} - {a} + {b}; -2*{a} + 9; {a} / 2 + {b} % 2; {a}*{b} % 5;"
            f"{a} / 4*4 + {b}; ({a} + 1) / 2 % 4; -{a} / 3 + 4; {a} / ({b} + 1); 0; p; abs({a} - {b});"
            f"min({a}, {b} + p); max({a} - {b}, 1); ({a} < 3 ? {b} : {a} - 2); ({a} - {b}) % ({last} + 2)".split(";")
        ).strip()

    def with_bits(self, a, b):
        forms = (
            f"{a} ^ 1; {a} ^ s; {a} ^ {b}; {a} & {b}; {a} | {b}; {a} & 6; {a} & ~1; {a} & 5; {a} | 2; {a} >> 1;"
            f"{a} >> p; {a} << d; {a} << 1 | {b} & 1; {a} ^ {a} >> 1; {a} ^ 1 << {b} % 3; {a} - 3 >> {b} - 1; ~{a} + 9;"
            f"{a} - {b} & 11; {a} & -{a}; ({a} - 2 | {b}) + 1; ({a} << 60 + {b} % 8) % 7"
        )
        return f"({self.rng.choice(forms.split(';')).strip()})"

    def wrapping(self, a, b):
        """Arithmetic that overflows on the way, mostly to a small result."""
        big, other = wide_constant(self.rng), wide_constant(self.rng)
        wide = self.rng.choice(
            [f"{a}*{big}", f"{a}*{big} + {other}", f"{a}*{big} + {b}", f"({a} - {b})*{big}", f"{a} + {big} + {other}"]
        )
        small = self.rng.choice([2, 3, 5, 7, 8, 12])
        return self.rng.choice(
            [
                *[f"({wide}) % {small}"] * 3,
                f"({wide}) / {other} % {small}",
                f"({wide}) / {2**61} + 4",
                f"({wide}) / {small} % 9",
                f"({wide})*{other} % {small}",
                f"min(max({wide}, 0), {small})",
                f"({wide})*4",
            ]
        )

    def index_condition(self):
        """Often one that cuts a range in two, which lets the compiler treat each part by itself."""
        if self.extents and self.chance(0.8 if self.program.is_plain else 0.3):
            index = self.rng.choice(list(self.extents))
            return f"{index} {self.rng.choice(COMPARISONS[:4])} {self.rng.randint(1, self.points([index]))}"
        other = self.rng.choice([self.index_expression(), "1", "2", *self.extents])
        return f"{self.index_expression()} {self.rng.choice(COMPARISONS)} {other}"
