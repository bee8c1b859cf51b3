"""The right side of a random statement in a program with loops: its reads, its conditions and its arithmetic.

Every expression is *small*: within 1 of zero or, for whole numbers, a product of a few that are within 4.
"""

from tests.support.random_programs.indices import COMPARISONS


class Values:
    def __init__(self, program):
        self.program, self.rng, self.chance = program, program.rng, program.chance
        self.free, self.reduced = {}, {}  # each index's size
        self.target = None
        self.hidden = set()  # indices that the value leaves alone

    def subscripts_for(self, dim):
        """The turns and the indices that stay within `dim`."""
        turns = [loop.turn for loop in self.program.loops if loop.dim == dim]
        return turns + [i for i, size in (self.free | self.reduced).items() if size == dim and i not in self.hidden]

    def dims(self):
        known = [*(loop.dim for loop in self.program.loops), *self.free.values(), *self.reduced.values()]
        return [dim for dim in dict.fromkeys(known) if self.subscripts_for(dim)]

    def subscript(self, dim, is_state):
        """Its text, and whether it may be out of bounds."""
        program, names = self.program, self.subscripts_for(dim)
        if not names:
            return self.rng.choice(["0", f"{dim} - 1", f"{dim} - 1"]), dim in program.times
        name = self.rng.choice(names + [name for name in names if name in self.reduced] * 2)
        if loop := next((loop for loop in program.loops if loop.turn == name), None):
            if self.chance(0.75 if is_state else 0.15):
                lag = self.rng.choice([1, 1, 1, 1, 2, 2, 3])
                return f"{name} {'+' if loop.is_reversed else '-'} {lag}", lag > loop.margin
            if not self.chance(program.oddity):
                return name, False
        elif dim in program.independent or not self.chance(0.1 if program.is_plain else 0.2 + program.oddity):
            return name, False
        if self.chance(0.3):
            return self.lookup(dim)
        safe = [f"{dim} - 1 - {name}", f"{name} / 2", f"({name} + 1) % {dim}", f"({name} - 1) % {dim}", "0"]
        safe += [f"max({name} - 1, 0)", f"min({name} + 2, {dim} - 1)", f"{name} & 5"]
        unsafe = [f"{name} - 1", f"{name} + 1", f"{name} - 2", f"2*{name}", f"{name} - {self.rng.choice(names)}"]
        unsafe += [f"({name} ^ 1 << {self.rng.choice(program.loops).turn if program.loops else 1})"]
        return (self.rng.choice(safe), False) if self.chance(0.45) else (self.rng.choice(unsafe * 2), True)

    def lookup(self, dim):
        program = self.program
        places = [tensor for tensor in program.visible if tensor.is_place]
        if places and self.chance(0.7):
            return self.bare_read(self.rng.choice(places)), True
        if program.states() and program.family != "single" and self.chance(0.5):
            state = self.rng.choice(program.states())
            value = self.small(state, self.bare_read(state))
            place = f"int({value})" if program.is_exact else f"int(2.7 * {value} + 3.1)"
            return (f"{place} % {dim}", False) if self.chance(0.6) else (place, True)
        return self.bare_read(program.positions(self.some_dims(), dim)), False

    def bare_read(self, tensor):
        self.note_read(tensor)
        text = tensor.at([self.rng.choice(self.subscripts_for(dim) or ["0"]) for dim in tensor.dims])
        return text if all(map(self.subscripts_for, tensor.dims)) else f"({text} ?? 0)"

    def some_dims(self):
        dims = [dim for dim in self.dims() if self.chance(0.75)]
        return self.program.arranged(dims)

    def note_read(self, tensor):
        if tensor is not self.target:
            tensor.is_read = True

    def small(self, tensor, text):
        if not tensor.grows or self.program.family == "integer":
            return text
        return f"({text} % 5)" if self.program.is_exact else f"tanh({text} / 8)"

    def element(self, tensor):
        self.note_read(tensor)
        subscripts = [self.subscript(dim, tensor.is_carried) for dim in tensor.dims]
        text = tensor.at([subscript for subscript, _ in subscripts])
        tests = [f"0 <= {s} < {dim}" for (s, strays), dim in zip(subscripts, tensor.dims, strict=True) if strays]
        if not tests or (self.program.fault == "subscript" and self.chance(0.3)):
            return text
        other = self.rng.choice(["0", "0", "0", "1", "-1"]) if self.chance(0.85) else f"({self.input()})"
        return f"({text} ?? {other})" if self.chance(0.8) else f"({' && '.join(tests)} ? {text} : {other})"

    def input(self, letter="X"):
        return self.bare_read(self.program.input(letter, self.some_dims()))

    def read(self):
        program = self.program
        states = program.states()
        unread = [tensor for tensor in states if not tensor.is_read and tensor is not self.target]
        fitting = [tensor for tensor in states if all(map(self.subscripts_for, tensor.dims))]
        if states and self.chance(0.8 if program.is_plain else 0.6):
            tensor = self.rng.choice(unread * 3 + fitting * 2 + states)
            return self.small(tensor, self.element(tensor))
        return self.element(program.input("X", self.some_dims()))

    def condition(self, names=None):
        """On `names`, which are turns or indices; or on any of those, or on data."""
        program = self.program
        if names is None and self.chance(0.3):
            if program.is_exact:
                return f"{self.read()} {self.rng.choice(COMPARISONS)} 0"
            return f"{self.bare_read(program.positions(self.some_dims(), '2'))} > 0"
        every = [name for dim in self.dims() if dim not in program.independent for name in self.subscripts_for(dim)]
        a, b = self.rng.choice(names or every or ["1"]), self.rng.choice(every or ["2"])
        comparison = self.rng.choice(COMPARISONS)
        forms = [f"{a} {comparison} {self.rng.randint(0, 3)}", f"{a} % {self.rng.randint(2, 3)} != 0", f"{a} > 0"]
        return self.rng.choice(forms + [f"{a} {comparison} {b}", f"{a} + {b} > 1"] * (a != b))

    def expression(self, depth):
        program = self.program
        if program.is_plain and self.chance(0.5):
            return self.rng.choice(["{}", "{}", "(-{})", "{} * 2" if program.is_exact else "0.9 * {}"]).format(
                self.read()
            )
        if depth == 0 or self.chance(0.15):
            if program.loops and self.chance(0.06):
                turn = f"{program.type}({self.rng.choice(program.loops).turn} % 4)"
                return turn if program.is_exact else f"({turn} / 4)"
            return self.read()
        return self.combined(self.expression(depth - 1), self.expression(depth - 1))

    def combined(self, a, b):
        if self.chance(0.12):
            return f"({self.condition()} ? {a} : {b})"
        kinks = [] if self.program.family == "single" else [f"max({a}, {b})", f"min({a}, {b})", f"relu({a})"]
        if self.program.is_exact:
            return self.rng.choice([f"({a} + {b})", f"({a} - {b})", f"{a} * {b}", f"(2 * {a} + {b})"] * 2 + kinks)
        forms = [f"(0.7 * {a} + 0.3 * {b})", f"(({a} - {b}) / 2)", f"{a} * sigmoid({b})", f"tanh({a} + {b} / 2)"]
        forms += [f"{a} * {b}", f"sin({a} - {b} / 3)", f"({a} / (2 + {b}))", f"(logaddexp({a}, {b}) / 2)"]
        return self.rng.choice(forms + kinks)
