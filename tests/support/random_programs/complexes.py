"""Random defs with complex numbers: maps, contractions, windows, scatters, products, updates and recurrences.

Y0(i, j) +=! conj(X0(k, i)) * X1(k, j) * (W0(j) + 0.5j) where k in 0:N2

All are smooth, and their values stay moderate, so that they can be compared with finite differences.
"""

import random

import numpy as np

from tests.support.random_programs.program import Program, Tensor

KINDS = ["map", "map", "contraction", "contraction", "contraction", "window", "scatter", "product", "running", "loop"]


def complex_case(seed, type="complex128", extents=(1, 2, 3, 4, 5, 8, 9, 17, 33)):
    program = ComplexProgram(random.Random(seed), type, extents)
    lines = [line for _ in range(program.rng.randint(1, 3)) for line in program.statement()]
    *others, last = program.written
    results = [tensor for tensor in others if program.chance(0.4)]
    declarations = [str(tensor) for tensor in others if tensor not in results]
    return program.case_of([*map(str, results), str(last)], [*declarations, *lines])


class ComplexProgram(Program):
    def __init__(self, rng, type, extents):
        super().__init__(rng, "smooth", extents)
        self.type, self.part = type, np.finfo(type).dtype.name
        self.dims = {index: self.size(0 if self.chance(0.02) else rng.choice(extents)) for index in "ijkl"}
        self.written = []

    def statement(self):
        left = self.rng.sample("ijk", self.rng.choice([0, 1, 1, 2, 2, 2, 3]))
        rest = [index for index in "ijkl" if index not in left]
        kind = self.rng.choice(KINDS if left else ["map", "contraction", "product"])
        is_real = kind in ("map", "contraction") and self.chance(0.2)
        target = Tensor(f"Y{len(self.written)}", self.part if is_real else self.type, [self.dims[i] for i in left])
        lines = getattr(self, kind)(target, left, rest)
        self.written.append(target)
        if not is_real and self.chance(0.2):  # both parts must read the old values
            op, old = self.rng.choice(["=", "+=", "*="]), target.at([f"{self.dims[i]} - 1 - {i}" for i in left])
            lines.append(self.line(target.at(left), op, f"{old} * {self.read(left)}", left))
        return lines

    def line(self, element, op, value, indices, *guards):
        clauses = [*(f"{index} in 0:{self.dims[index]}" for index in indices), *guards]
        return f"{element} {op} {value}" + f" where {', '.join(clauses)}" * bool(clauses)

    def stored(self, target, value):
        return value if target.type == self.type else f"{self.rng.choice(['real', 'imag'])}({value})"

    def guards(self, indices):
        if not indices or self.chance(0.7):
            return []
        a, b = self.rng.choice(indices), self.rng.choice(indices)
        return [self.rng.choice([f"if {a} <= {b} + 1", f"if {a} % 3 != 1", f"if real({self.new('W', [a])}) > 0"])]

    def map(self, target, left, _):
        value = self.stored(target, self.expression(left, self.rng.randint(1, 3)))
        return [self.line(target.at(left), "=", value, left, *self.guards(left))]

    def contraction(self, target, left, rest):
        reduced = self.rng.sample(rest, min(len(rest), self.rng.choice([1, 1, 2])))
        factors = [self.factor([*reduced, *self.some(left)]) for _ in range(self.rng.choice([1, 2, 2, 2]))]
        factors += [self.expression(self.some([*left, *reduced]), 1) for _ in range(self.chance(0.3))]
        value = " * ".join(self.rng.sample(factors, len(factors)))
        if self.chance(0.2):
            value += f" {self.rng.choice('+-')} {self.factor(reduced)} * {self.factor([*reduced, *left[:1]])}"
        indices = [*left, *reduced]
        return [self.line(target.at(left), "+=!", self.stored(target, value), indices, *self.guards(indices))]

    def window(self, target, left, rest):
        signal = self.new("X", left, [f"{left[0]} + {rest[0]} - 2", *left[1:]], self.chance(0.2))
        value = f"({signal} ?? {self.rng.choice(['0', '0', '1j'])}) * {self.factor(rest[:1])}"
        return [self.line(target.at(left), "+=!", value, [*left, rest[0]])]

    def scatter(self, target, left, rest):
        count, size = self.shape([self.dims[rest[0]], target.dims[0]])
        places = self.parameter("P", "int32", [self.dims[rest[0]]], self.numbers.integers(max(size, 1), size=count))
        indices, op = [rest[0], *left[1:]], self.rng.choice(["+=!", "+=!", "*=!"])
        at = places.at(rest[:1])
        return [self.line(target.at([at, *left[1:]]), op, self.read(indices), indices, f"if {at} < {target.dims[0]}")]

    def product(self, target, left, rest):
        indices = [*left, rest[0]]
        return [self.line(target.at(left), "*=!", self.new("X", indices), indices, *self.guards(indices))]

    def running(self, target, left, _):
        term, op = self.new("X", left, [*left[:-1], "m"]), self.rng.choice(["+=!", "*=!"])
        return [self.line(target.at(left), op, term, left, f"m in 0:{left[-1]} + 1")]

    def loop(self, target, left, rest):
        turn = self.rng.choice(left)
        others, step = [index for index in left if index != turn], self.rng.choice("+-")
        before = f"({target.at([f'{i} {step} 1' if i == turn else i for i in left])} ?? 0.5j)"
        value = f"0.5 * {self.rng.choice(['', 'conj'])}({before}) * {self.new('X', left)}"
        if self.chance(0.4):
            value = f"({value} + {self.factor([turn, rest[0]])}) / {self.dims[rest[0]]}"
            body = self.line(target.at(left), "+=!", value, [*others, rest[0]])
        else:
            body = self.line(target.at(left), "=", f"{value} + {self.expression(left, 1)}", others)
        turns = f"0:{self.dims[turn]}"
        return [f"for {turn} in {turns if step == '-' else f'reversed({turns})'} {{ {body} }}"]

    def some(self, indices):
        return [index for index in indices if self.chance(0.6)]

    def new(self, letter, indices, subscripts=None, is_real=False):
        """A read of a new input, whose numbers are near the unit circle."""
        dims = [self.dims[index] for index in indices]
        size, phase = self.numbers.uniform(0.8, 1.2, self.shape(dims)), self.numbers.uniform(-3, 3, self.shape(dims))
        values = size * (np.sign(phase) if is_real else np.exp(1j * phase))
        return self.parameter(letter, self.part if is_real else self.type, dims, values).at(subscripts or indices)

    def read(self, indices):
        named = {self.dims[index]: index for index in indices}
        earlier = [tensor for tensor in self.written if set(tensor.dims) == named.keys()]
        if earlier and self.chance(0.7):
            tensor = self.rng.choice(earlier)
            return tensor.at([named[dim] for dim in tensor.dims])
        return self.new("X", self.rng.sample(indices, len(indices)), is_real=self.chance(0.15))

    def factor(self, indices):
        return self.rng.choice(["{}", "{}", "{}", "conj({})", "(-{})"]).format(self.read(indices))

    def expression(self, indices, depth):
        if depth == 0:
            return self.factor(indices)
        a, b = self.expression(indices, depth - 1), lambda: self.expression(self.some(indices), depth - 1)
        match self.rng.choice(["operator"] * 4 + ["part", "function", "curve", "choice"]):
            case "operator":
                return f"({a} {self.rng.choice('+-**')} {b()})"
            case "part":
                return self.rng.choice([f"complex(real({a}), imag({b()}))", f"({a} * 0.5j)", f"({a} * imag({b()}))"])
            case "function":
                argument = self.new("X", self.some(indices))
                function = self.rng.choice(["exp", "log", "sqrt", "sin", "cos", "tanh", "abs", "angle"])
                return f"({a} * {function}({argument}))"
            case "curve":
                base = self.new("X", self.some(indices))
                return self.rng.choice([f"({a} / {base})", f"({a} + pow({base}, 3))", f"({a} * pow({base}, 0.3j))"])
        return f"(real({self.new('W', indices)}) > 0 ? {a} : {b()})"
