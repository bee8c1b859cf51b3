"""Decisions: integers and truths that are computed from floats, as in interpolation and histograms.

int(floor(G0(i) * 10.0 + 37))      with G0 = -3.7, -3.6, ...

A position is a float expression that would be a whole number but for rounding, so its last bit decides.
"""

from tests.support.random_programs.indices import COMPARISONS
from tests.support.random_programs.program import FLOATS, Tensor

CELLS_PER_UNIT = [3, 7, 10, 10, 50, 255]


class Positions:
    def __init__(self, indices):
        self.indices, self.program, self.rng = indices, indices.program, indices.rng
        self.type = self.rng.choice(FLOATS)
        self.program.has_decisions = True

    def integer(self, size):
        """Mostly within 0:size."""
        position = self.position(0, size + 1, 2)
        forms = [*["int(floor({}))"] * 3, "int(ceil({}))", "int({})", "int64(trunc({}))", "int(round({} - 0.5))"]
        return self.rng.choice(forms).format(position)

    def truth(self):
        position, comparison = self.position(0, 3, 2), self.rng.choice(COMPARISONS)
        if self.program.chance(0.2):
            return f"({position} - floor({position}) < 0.5)"
        other = self.position(0, 3, 1) if self.program.chance(0.3) else self.rng.choice("012")
        return f"({position} {comparison} {other})"

    def position(self, low, high, depth):
        """Mostly within low:high. Its parts are larger, since cancellation lays their rounding bare."""
        if depth == 0:
            return self.scaled(low, high)
        offset, index = self.rng.randint(1, 100), self.rng.choice([*self.indices.extents, "p"])

        def part(shift):
            return self.position(low + shift, high + shift, self.rng.randrange(depth))

        def whole():
            return self.scaled(offset, offset + 2) if self.program.chance(0.3) else offset

        forms = [
            lambda: f"({part(-offset)} + {whole()})",
            lambda: f"({whole()} + {part(-offset)})",
            lambda: f"({part(offset)} - {whole()})",
            lambda: f"({whole()} - {self.position(offset - high + 1, offset - low + 1, depth - 1)})",
            lambda: f"({part(-offset)} + ({index} % 2 + {offset}))",
            lambda: f"({self.indices.index_condition()} ? {part(0)} : {part(0)})",
            lambda: f"min(max({part(0)}, {low}), {high - 1})",
            lambda: part(0),
        ]
        return self.rng.choice(forms)()

    def scaled(self, low, high):
        """A product or quotient."""
        program, cells = self.program, self.rng.choice(CELLS_PER_UNIT)
        indices = self.indices.some_indices(self.rng.choice([1, 1, 2]))
        dims = self.indices.dims(indices)
        if indices and program.chance(0.15):
            return f"({indices[0]} % {high - low} + {low}) * {1 / cells} * {cells}"
        values = program.numbers.integers(low, high, program.shape(dims)) / cells
        read = program.parameter("G", self.type, dims, values).at(indices)
        if program.chance(0.2):
            text = f"{read} * {program.parameter('G', self.type, [], cells).name}"
        else:
            text = self.rng.choice([f"{read} * {cells}", f"{cells}.0 * {read}", f"{read} / {1 / cells}"])
        if program.chance(0.85):
            return text
        stored = Tensor(f"T{len(program.positions)}", self.type, dims)
        program.positions.append((stored, f"{stored.at(indices)} = {text}"))
        return stored.at(indices)
