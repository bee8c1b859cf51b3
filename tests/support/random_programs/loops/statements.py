"""One random statement of a program with loops, as lines of text: its left side, its ranges and its operator."""

import math

from tests.support.random_programs.loops.text import Line
from tests.support.random_programs.loops.values import Values
from tests.support.random_programs.program import mentions

MAX_POINTS = 200_000  # over all turns, for the interpreter
EXTREMES = ("min=", "max=", "logsumexp=")


class Statement(Values):
    def __init__(self, program, target):
        super().__init__(program)
        self.target, self.ranges = target, {}
        self.left_guards, self.guards = [], []  # without and with a reduced index
        self.is_partial = False  # whether an element may have no terms
        self.left = [self.left_subscript(dim) for dim in target.dims]

    def left_subscript(self, dim):
        """A slice of a carried tensor, or all of a new one."""
        turns = [loop.turn for loop in self.program.loops if loop.dim == dim]
        if turns and self.target.is_carried and self.chance(0.5 if self.target.dims.count(dim) > 1 else 0.93):
            turn = self.rng.choice(turns)
            return self.rng.choice([f"{dim} - 1 - {turn}", f"{turn} / 2"]) if self.chance(self.program.oddity) else turn
        index = self.new_index(self.free, "i", dim)
        if (
            self.target.is_carried
            and dim not in self.program.independent
            and self.chance(0.04 if self.program.is_plain else 0.3 if turns else 0.12)
        ):
            parts = [
                f"1:{dim} - 1",
                f"0:{dim} / 2",
                *(part for t in turns for part in (f"0:{t}", f"{t} + 1:{dim}") * 2),
            ]
            self.ranges[index] = self.rng.choice(parts)
        return index

    def new_index(self, kind, letter, dim):
        name = f"{letter}{len(kind)}"
        kind[name], self.ranges[name] = dim, f"0:{dim}"
        return name

    def has_room(self, dim):
        dims = [dim, *self.free.values(), *self.reduced.values(), *(loop.dim for loop in self.program.loops)]
        return math.prod(max(size, 1) for size in self.program.shape(dims)) <= MAX_POINTS

    def limit(self, index, low, high):
        """As a range, or as a guard that says the same."""
        self.is_partial = True
        if self.chance(0.65):
            self.ranges[index] = f"{low}:{high}"
        else:
            parts = [f"{low} <= {index}"] * (low != "0") + [f"{index} < {high}"] * (high != self.reduced[index])
            self.guards.append(" && ".join(parts))

    def reduce_over(self, dim):
        program, others = self.program, self.subscripts_for(dim)
        rows = [(name, size) for size in self.dims() for name in self.subscripts_for(size)]
        index = self.new_index(self.reduced, "k", dim)
        if rows and self.chance(program.raggedness):
            self.limit(index, *program.offsets(*self.rng.choice(rows), dim))
        elif others and self.chance(0.75 if dim in program.times else 0.3):
            at = self.rng.choice(others)
            bounds = [("0", f"{at} + 1"), ("0", at), (at, dim), (f"{at} + 1", dim)] * 2 + [(f"max({at} - 2, 0)", at)]
            self.limit(index, *self.rng.choice(bounds))
            if at in self.free and self.chance(0.8):  # a running reduction
                self.hidden.add(at)
        elif self.chance(0.1):
            self.is_partial = True
            self.guards.append(self.condition([index]))
        self.is_partial |= dim in program.times

    def reduce(self, most=2):
        program = self.program
        unread = [dim for t in program.states() if not t.is_read for dim in t.dims if not self.subscripts_for(dim)]
        for _ in range(min(most, self.rng.choice([1, 1, 1, 1, 2]))):
            dims = program.mixed + unread * 2 + program.times * (1 if program.loops else 2)
            dims = [dim for dim in dims if not (program.loops and dim in program.independent) and self.has_room(dim)]
            if dims:
                self.reduce_over(self.rng.choice(dims))

    def term(self):
        """The right side, which mentions every reduced index."""
        value = self.expression(self.rng.choice([0, 1, 1] if self.reduced else [0, 1, 1, 2]))
        # Only a read that is sure to happen cuts a huge range short.
        unused = [index for index in self.reduced if self.program.fault == "offsets" or not mentions(value, index)]
        if unused or (self.reduced and self.chance(0.4)):
            others = [i for i in self.free | self.reduced if i not in (*unused, *self.hidden) and self.chance(0.5)]
            indices = self.rng.sample(unused + others, len(unused + others))
            value += f" * {self.program.input('X', [(self.free | self.reduced)[i] for i in indices]).at(indices)}"
        return value

    def recurrence(self):
        """A right side that reads the target."""
        target, program = self.target, self.program
        past = self.element(target)
        if program.is_plain and not (target.grows or program.is_exact) and self.chance(0.5):
            return f"{self.input('W')} * {past} / 2 + {self.rng.choice([self.read, self.input])()} / 2"
        if target.grows and self.chance(0.6):
            return f"{self.rng.choice(['', self.input('W') + ' * '])}{past} + {self.term()}"
        value = self.combined(self.small(target, past), self.expression(self.rng.randint(0, 1)))
        return f"{value} + {self.input()}" if program.family == "integer" else value

    def clauses(self, indices, guards, may_infer=False):
        is_inferred = may_infer and not guards and self.chance(0.5)
        ranges = [(i, self.ranges[i]) for i in indices]
        parts = [f"{i} in {r}" for i, r in ranges if not (is_inferred and r == f"0:{self.free.get(i)}")]
        parts += [f"if {' && '.join(guards)}"] if guards else []
        return f" where {', '.join(parts)}" if parts else ""

    def line(self, operator, value):
        left, guards = self.target.at(self.left), self.left_guards + self.guards
        text = f"{left} {operator} {value}{self.clauses(self.ranges, guards, self.target.is_carried)}"
        if not (operator.endswith("!") and self.program.carries(self.target)):
            return Line(text)
        total = self.program.new_tensor(list(self.free.values()), self.target.type)
        reduction = f"{total.at(self.free)} {operator} {value}{self.clauses(self.ranges, guards)}"
        store = f"{left} = {total.at(self.free)}{self.clauses(self.free, self.left_guards)}"
        return Line(text, (str(total), reduction, store))

    def then(self, change):
        """A statement that changes the elements that this one wrote."""
        element = self.target.at(self.left)
        return Line(f"{element} = {change.format(element)}{self.clauses(self.free, self.left_guards)}")

    def operator(self):
        program, may_update = self.program, self.target.is_written
        if self.chance(0.75 if program.is_plain else 0.55 if program.loops else 0.55 - program.raggedness):
            return "="
        operators = ["+="] * 5 + ["*="] + ["min=", "max="] * (program.family != "single")
        operator = self.rng.choice(operators + ["logsumexp="] * 2 * (not program.is_exact))
        is_slice = len(self.free) < len(self.left)
        resets = not may_update or (program.carries(self.target) and self.chance(0.7 if is_slice else 0.4))
        return operator + "!" * resets

    def lines(self):
        program, target, operator = self.program, self.target, self.operator()
        kind, taming = operator.rstrip("!"), "{} % 7 - 3" if program.is_exact else "tanh({})"
        if target.is_carried and self.chance(0.03 if program.is_plain else 0.15):
            self.left_guards.append(self.condition())
        if operator == "=":
            recurs = program.carries(target) and self.chance(0.55 if program.is_plain else 0.8)
            value = self.recurrence() if recurs else self.term()
            if target.is_carried and not target.is_written and "X" not in value:  # or it might stay at zero
                value = f"{value} + {self.input()}" if program.is_exact else f"({value}) / 2 + {self.input()} / 2"
            if program.family == "whole" and not target.grows:
                value = taming.format(f"({value})")
            return [self.line("=", value)]
        if operator.endswith("!") or self.chance(0.5):
            self.reduce()
        value = self.term()
        count = " * ".join(self.reduced.values()) or "1"
        if kind == "*=" and program.family != "integer":
            value = f"{program.type}({value} > 0 ? 1 : -1)" if program.is_exact else f"cos({value} / 2)"
        elif kind == "+=" and not program.is_exact:
            value += f" / ({count})"
        lines = [self.line(operator, value)]
        if kind in EXTREMES and self.is_partial and program.family != "integer":
            lines.append(self.then("min(max({}, -9), 9)"))
        is_small = not program.is_exact and operator == "+=!"
        if not (target.grows or is_small or program.family == "integer"):
            lines.append(self.then(taming))
        return lines

    def copy(self, source):
        value = self.small(source, self.bare_read(source))
        return self.line("=", value if self.target.is_written else f"{value} * {self.input('W')}")

    def place(self):
        """The line of an `argmax` or `argmin`. Where values round, two that tie could be told apart either way."""
        self.reduce(most=1)
        if not self.reduced:
            return None
        indices = [i for i in self.free | self.reduced if i not in self.hidden]
        plain = self.program.input("W", [(self.free | self.reduced)[i] for i in indices]).at(indices)
        return self.line(self.rng.choice(["argmax=!", "argmin=!"]), self.term() if self.program.is_exact else plain)

    def scatter(self):
        """The line of an update, one of whose left subscripts is looked up or runs over a range from data."""
        program = self.program
        axes = [n for n, i in enumerate(self.left) if i in self.free and self.free[i] not in program.independent]
        dims = [dim for dim in program.mixed + program.times if self.has_room(dim)]
        if not axes or not dims:
            return None
        axis, rows = self.rng.choice(axes), self.rng.choice(dims)
        index, dim = self.left[axis], self.target.dims[axis]
        row = self.new_index(self.reduced, "k", rows)
        if self.chance(0.5):
            self.ranges[index] = ":".join(program.offsets(row, rows, dim))
        else:
            self.left[axis] = program.positions([dim, rows], dim).at([index, row])
        value = self.term()
        return self.line("+=", value if program.is_exact else f"{value} / {rows}")
