"""Random defs with f(c*x) = c*f(x) for c > 0, where x is the inputs X0, X1, ...

Y0(i) +=! W0(i, k) * X0(int(floor(G0(k) * 10 + 7)))                      linear
Y0(i) max=! (k < 20 ? X0(i, k) * W0(i) : X1(i, k)) + X2(i)               peaks

All else, such as a weight or a condition, is any expression of the other inputs.
"""

from dataclasses import replace

from tests.support.random_programs.general import GeneralProgram
from tests.support.random_programs.program import FLOATS
from tests.support.random_programs.statements import Statement


class LinearProgram(GeneralProgram):
    def __init__(self, rng, family, extents):
        super().__init__(rng, family, extents)
        # A half type would round the whole numbers of a linear def's gradient.
        self.types = FLOATS if family == "peaks" and self.chance(0.3) else ["float32"] * 3 + ["float64"]
        if self.chance(0.7):  # a conversion between a product and a sum keeps them from fusing
            self.types = [rng.choice(self.types)]
        self.shift = None

    def stored_type(self):
        return self.rng.choice(self.types)

    def statement(self, is_last):
        return (PeakStatement if is_last and self.family == "peaks" else LinearStatement)(self)

    def case(self):
        return replace(super().case(), shift=self.shift)


class LinearStatement(Statement):
    depths = (0, 0, 1, 1, 2)

    def operators(self):
        return ["+=", "+=", "="] + ["=", "min=", "max="] * (self.program.family == "peaks")

    def readable(self):
        return self.program.named("W") if self.is_steady else super().readable()

    def new_input(self, dims):
        program = self.program
        if self.is_steady:
            return program.parameter("W", program.input_type() if self.chance(0.15) else program.stored_type(), dims)
        return program.parameter("X", program.stored_type(), dims)

    def padding(self):
        return super().padding() if self.is_steady else ("0", 0)

    def expression(self, depth):
        if self.is_steady:
            return super().expression(depth)
        if depth == 0:
            return self.weighted(*self.read()) if self.chance(0.7) else self.read()
        a, x = self.expression(depth - 1)
        if self.chance(0.1):
            return self.weighted(a, x)
        if self.chance(0.1):
            return self.rng.choice([f"-({a})", f"{self.program.stored_type()}({a})"]), x * 1.01
        b, y = self.expression(self.rng.randrange(depth))
        if self.chance(0.65):
            return f"({self.index_condition() if self.chance(0.6) else self.condition()} ? {a} : {b})", max(x, y)
        forms = [f"({a} + {b})", f"({b} + {a})", f"({a} - {b})"]
        if self.program.family == "peaks":
            forms.append(self.rng.choice([f"max({a}, {b})", f"min({a}, {b})", f"(abs({a}) + {b})"]))
        return self.rng.choice(forms), x + y

    def weighted(self, text, magnitude):
        with self.steady():
            weight, bound = self.expression(self.rng.choice([0, 0, 0, 0, 1]))
        return self.rng.choice([f"{text} * {weight}", f"{weight} * {text}"]), magnitude * max(bound, 1)

    def joined(self, value, magnitude, indices):
        if self.chance(0.5):
            return f"({value} + {self.new_input(self.dims(indices)).at(indices)})", magnitude + 3
        with self.steady():
            return super().joined(value, magnitude, indices)

    def made_finite(self):
        element = self.target.at("ijk"[: len(self.target.dims)])
        return f"{element} = isinf({element}) ? 0 : {element}"


class PeakStatement(LinearStatement):
    """Writes the last output. An input that is added to all terms of an element must get that element's seed."""

    may_update, depths = False, (0, 1, 1, 1, 1, 1, 2)

    def operators(self):
        return ["max=", "min="]

    def reduced_count(self):
        return self.rng.choice([0, 1, 1, 1, 1, 2])

    def term(self, left):
        value, magnitude = super().term(left)
        if self.chance(0.25):
            return value, magnitude
        shift = self.new_input(self.target.dims)
        self.program.shift = shift.name
        return self.rng.choice([f"{value} + {shift.at(left)}", f"{shift.at(left)} - {value}"]), magnitude + 3
