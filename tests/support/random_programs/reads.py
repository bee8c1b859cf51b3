"""The reads of one random statement: their subscripts, what keeps those in bounds, and conditions on data."""

from contextlib import contextmanager

import numpy as np

from tests.support.random_programs.indices import COMPARISONS, Indices
from tests.support.random_programs.positions import Positions

MAX_FITTED_SIZE = 1000


class Reads(Indices):
    """A subclass writes `expression`. Like it, each read gives its text and a bound on its magnitude."""

    def __init__(self, program):
        super().__init__(program)
        self.lets, self.guards = [], []
        self.is_steady = False

    @contextmanager
    def steady(self):
        """For a part that must not jump when the varied inputs move a little."""
        before, self.is_steady = self.is_steady, True
        yield
        self.is_steady = before

    def readable(self):
        program = self.program
        return program.named("X") + program.written * (0 if self.is_steady and program.family == "smooth" else 3)

    def new_input(self, dims):
        return self.program.parameter("X", self.program.input_type(), dims)

    def lookup(self, dim):
        """A subscript for `dim` that is read from a tensor, and whether it is meant to need no guard."""
        program, indices = self.program, self.some_indices(self.rng.randint(1, 2))
        size, strays = program.value_of(dim), self.chance(0.4)
        low, high = (self.rng.choice([-1, 0]), size + 1) if strays else (0, size)
        type = self.rng.choice(
            ["int8", "int16", "int32", "int64"] + ["uint8", "uint16", "uint32", "uint64"] * (low >= 0)
        )
        dims = self.dims(indices)
        values = program.numbers.integers(low, min(max(high, low + 1), np.iinfo(type).max + 1), program.shape(dims))
        tensor = program.parameter("P", type, dims, values)
        return tensor.at(indices), (size > 0 and not strays) or program.fault == "lookup"

    def subscript(self, dim):
        """A subscript for `dim`, and the condition that keeps it in bounds, if it needs one."""
        size = self.program.value_of(dim)
        matching = [index for index, extent in self.extents.items() if extent == dim]
        if matching and self.chance(0.9 if self.program.is_plain else 0.7):
            return self.rng.choice(matching), None
        if self.chance(self.program.decision_rate):
            text, is_safe = Positions(self).integer(size), self.program.fault == "lookup"
        elif self.chance(0.5 if self.program.fault == "lookup" else 0.1):
            text, is_safe = self.lookup(dim)
        else:
            text = self.index_expression()
            low, high = self.span(text)
            is_safe = (low >= 0 and high < size) or (self.program.fault == "subscript" and self.chance(0.5))
        if is_safe:
            return text, None
        if size and self.chance(0.25):
            return self.rng.choice([f"({text}) % ({dim})", f"min(max({text}, 0), {dim} - 1)"]), None
        if self.chance(0.2):
            name = f"u{len(self.lets)}"
            self.lets.append(f"{name} = {text}")
            text = name
        return text, self.rng.choice([f"0 <= {text} < {dim}", f"{text} < {dim} && {text} >= 0"])

    def fitted(self, index):
        """A dimension for a new input that fits its subscript or nearly so, that subscript, and its condition."""
        if self.chance(self.program.decision_rate):
            dim = self.program.extent(300)
            return dim, *self.subscript(dim)
        if self.program.is_plain or self.chance(0.65):
            return self.extents[index], index, None
        text = self.index_expression()
        low, high = self.span(text)
        size = max(0, high + self.rng.choice([1, 1, 1, 2, 0, -1])) if high < MAX_FITTED_SIZE else 9
        dim = self.program.size(size)
        return dim, text, f"0 <= {text} < {dim}" if low < 0 or high >= size else None

    def read(self):
        program, known = self.program, self.readable()
        if program.is_plain:
            known = [t for t in known if t in program.unread or set(t.dims) <= set(self.extents.values())]
        if known and self.chance(0.6 if program.written else 0.3):
            tensor = self.rng.choice(known)
            if tensor in program.unread:
                program.unread.remove(tensor)
            return self.guarded(tensor, [self.subscript(dim) for dim in tensor.dims])
        indices = self.some_indices(self.rng.choice([0, 1, 2, 2, 2, 3, 3]))
        while True:
            axes = [self.fitted(index) for index in indices + indices[:1] * (len(indices) < 3 and self.chance(0.08))]
            dims = [dim for dim, _, _ in axes]
            if np.prod(program.shape(dims)) <= 50 * program.max_points:
                return self.guarded(self.new_input(dims), [axis[1:] for axis in axes])
            indices = indices[1:]

    def guarded(self, tensor, subscripts):
        text = tensor.at([subscript for subscript, _ in subscripts])
        conditions = [condition for _, condition in subscripts if condition]
        if not conditions:
            return text, tensor.magnitude
        if self.chance(0.25):
            self.guards += conditions
            return text, tensor.magnitude
        other, magnitude = self.expression(0 if self.is_steady else 1) if self.chance(0.25) else self.padding()
        text = f"({text} ?? ({other}))" if self.chance(0.67) else f"({' && '.join(conditions)} ? {text} : {other})"
        return text, max(tensor.magnitude, magnitude)

    def padding(self):
        return self.rng.choice(["0", "0", "1", "-2"]), 2

    def condition(self, depth=1):
        if depth and self.chance(0.3):
            a, b = self.condition(depth - 1), self.condition(depth - 1)
            bitwise = f"(({a}) {self.rng.choice('&|^')} ({b}))"
            return self.rng.choice([f"{a} && {b}", f"({a} || {b})", f"!({a} && {b})", f"({a}) != ({b})", bitwise])
        if self.chance(0.03):
            return f"random({self.rng.choice(['7', '-1', 's'])}, {self.index_expression()}) < 0.6"
        if self.chance(self.program.decision_rate):
            return Positions(self).truth()
        if self.chance(0.08):
            indices = self.some_indices(self.rng.randint(0, 2))
            return self.program.parameter("P", "bool", self.dims(indices)).at(indices)
        if self.chance(0.3):
            with self.steady():
                return f"{self.read()[0]} {self.rng.choice(COMPARISONS)} 0"
        return self.index_condition()
