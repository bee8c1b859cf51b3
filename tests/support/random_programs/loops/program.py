"""A random def with loops: its axes, the tensors that its loops carry, and the statements in and around those."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tests.support.random_programs.loops.statements import Statement
from tests.support.random_programs.loops.text import For, Line, looped, written_out
from tests.support.random_programs.program import Case, Program, Tensor

TYPES = {
    "integer": ["int32", "int32", "int64"],
    "whole": ["float32"] * 3 + ["float64"],
    "smooth": ["float64"],
    "single": ["float32"],
}
TURNS, FEW_TURNS = [0, 1, 2, 3, 4, 5, 7, 9, 16, 17, 18, 33, 35, 50, 64, 70, 131], [0, 1, 2, 3, 3, 4, 4, 5]
CHANNELS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 19, 32, 33, 47, 64, 70]
MAX_TURNS, MAX_CHANNELS, MAX_ELEMENTS = 150, 700, 60_000  # of a nest of loops, of all axes but time, of a tensor


@dataclass(eq=False)
class State(Tensor):
    """A tensor that the def writes."""

    depth: int = 0  # the loops around the place where it is made
    grows: bool = False  # its values are not small, so a read has to make them so
    is_carried: bool = False
    is_place: bool = False
    is_written: bool = False
    is_read: bool = False


class LoopProgram(Program):
    def __init__(self, rng, family, is_short):
        super().__init__(rng, family)
        self.statics, self.makers, self.helpers, self.count = {}, {}, "", 0
        self.type, self.is_exact = rng.choice(TYPES[family]), family in ("integer", "whole")
        self.oddity = rng.choice([0, 0, 0.1, 0.3])  # of subscripts that are not a fixed distance back
        self.raggedness = rng.choice([0, 0, 0.15, 0.5])
        # Short statements on tensors of one shape are what the compiler forwards, merges and keeps in registers.
        self.is_plain = self.numbers.random() < 0.3
        if self.is_plain:
            self.oddity = self.raggedness = 0
        self.fault = rng.choice([None] * 14 + ["subscript", "offsets"]) if self.is_exact else None
        self.times = [self.size(0) for _ in range(rng.choice([1, 1, 2]))]
        channels = [self.size(0) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3]))]
        self.independent = [dim for dim in channels if self.chance(0.85 if self.is_plain else 0.55)]
        self.mixed = [dim for dim in channels if dim not in self.independent]
        self.order = rng.sample(list(self.sizes), len(self.sizes))
        self.max_turns, self.turns = (25, FEW_TURNS) if is_short else (MAX_TURNS, TURNS)
        self.nests = []  # the sizes that each nest of loops runs over
        self.sizes = self.other_sizes(rng, list(self.sizes))
        self.loops, self.visible = [], []
        self.body = self.whole_body(has_loops=is_short or self.chance(0.8))
        self.outputs = [t for t in self.visible if not t.is_read or t is self.visible[-1] or self.chance(0.2)]

    def other_sizes(self, rng, names):
        while True:
            sizes = self.sizes | {name: rng.choice(self.turns if name in self.times else CHANNELS) for name in names}
            turns, channels = (
                math.prod(max(sizes[dim], 1) for dim in dims) for dims in (self.times, self.independent + self.mixed)
            )
            deepest = max([turns, *(math.prod(sizes[dim] for dim in dims) for dims in self.nests)])
            if deepest <= self.max_turns and channels <= MAX_CHANNELS and turns * channels <= MAX_ELEMENTS:
                return sizes

    def arranged(self, dims):
        """Most tensors have their axes in one order."""
        return sorted(dims, key=self.order.index) if self.chance(0.85) else self.rng.sample(dims, len(dims))

    def made_by(self, letter, type, dims, make):
        """An input whose values `make(numbers, shape, sizes)` gives, at any sizes."""
        tensor = State(f"{letter}{len(self.named(letter))}", type, dims)
        self.parameters.append(tensor)
        self.makers[tensor.name] = make
        return tensor

    def input(self, letter, dims):
        """An X is small. A W is at most 1, so that it can scale a state again and again."""

        def make(numbers, shape, _):
            if not self.is_exact:
                return numbers.uniform(0.2, 1, shape) * numbers.choice([-1, 1], shape)
            return numbers.integers(-3, 4, shape) if letter == "X" else numbers.choice([-1, 1], shape)

        known = [tensor for tensor in self.named(letter) if tensor.dims == dims]
        return self.rng.choice(known) if known and self.chance(0.7) else self.made_by(letter, self.type, dims, make)

    def positions(self, dims, dim):
        def make(numbers, shape, sizes):
            return numbers.integers(max(eval(dim, dict(sizes)), 1), size=shape)

        return self.made_by("P", self.rng.choice(["int32", "int32", "int64", "uint8"]), dims, make)

    def offsets(self, row, rows, dim):
        """The bounds of a range within `dim` that is read from data, for the index `row` of `rows`."""
        kind = self.rng.choice(["rows", "rows", "rows", "length", "both"])
        is_bad, is_sorted = self.fault == "offsets", kind == "rows" and self.chance(0.8)
        type = self.rng.choice(["int32", "int32", "int64", "int16"] + ["uint8", "uint64"] * (not is_bad))

        def make(numbers, shape, sizes):
            values = numbers.integers(sizes[dim] + 1, size=shape)
            values = np.sort(values) if is_sorted else values
            if is_bad and values.size:
                values[numbers.integers(values.size)] = numbers.choice([-1, sizes[dim] + 1, np.iinfo(type).max])
            return values

        if kind == "rows":
            start = self.made_by("P", type, [f"{rows} + 1"], make)
            return start.at([row]), start.at([f"{row} + 1"])
        high = self.made_by("P", type, [rows], make).at([row])
        return "0" if kind == "length" else self.made_by("P", type, [rows], make).at([row]), high

    def states(self):
        """The tensors of values that may be read here."""
        return [t for t in self.visible if not t.is_place and (t.is_written or self.carries(t))]

    def carries(self, tensor):
        return tensor.depth < len(self.loops)

    def new_tensor(self, dims, type=None):
        self.count += 1
        grows = self.chance(0.1 if self.is_plain else 0.4)
        tensor = State(f"S{self.count}", type or self.type, dims, depth=len(self.loops), grows=grows)
        for loop in self.loops:
            loop.locals.append(tensor.name)
        return tensor

    def some_dims(self, times):
        if self.is_plain:
            return self.arranged(self.independent + self.mixed + times)
        dims = [dim for dim in self.independent if self.chance(0.93)]
        dims += [dim for dim in self.mixed if self.chance(0.75)]
        twice = [dim for dim in self.mixed + times if dim in dims + times and self.chance(0.07)][:1]
        dims = self.arranged(dims + times)
        return dims + twice * (math.prod(self.shape(dims + twice)) <= MAX_ELEMENTS / 8)

    def write(self, tensor):
        statement = Statement(self, tensor)
        may_scatter = tensor.is_written and tensor.grows and self.chance(0.1 + self.raggedness / 2)
        lines = [line] if may_scatter and (line := statement.scatter()) else statement.lines()
        tensor.is_written = True
        return lines

    def fresh(self, dims):
        """The lines that make a new tensor. Inside a loop, it is a local one."""
        if self.states() and self.chance(0.1):
            return self.call(self.rng.choice(self.states()))
        if self.chance(0.08) and (line := Statement(self, places := self.new_tensor(dims, "int64")).place()):
            places.is_place = True
            self.visible.append(places)
            return [line]
        tensor = self.new_tensor(dims)
        lines = [Line(str(tensor))] * self.chance(0.3) + self.write(tensor)
        self.visible.append(tensor)
        return lines

    def call(self, source):
        """Of a def that copies its argument or, with a loop of its own, takes differences along an axis."""
        tensor = replace(self.new_tensor(source.dims), grows=True, is_written=True)
        indices, dims = [f"i{n}" for n in range(len(source.dims))], [f"D{n}" for n in range(len(source.dims))]
        X, Y = Tensor("X", self.type, dims), Tensor("Y", self.type, dims)
        value = Statement(self, tensor).small(source, X.at(indices))
        body = f"{Y.at(indices)} = {value}"
        turns = math.prod(self.shape([loop.dim for loop in self.loops]))
        if axes := [n for n, size in enumerate(self.shape(source.dims)) if size * turns <= self.max_turns]:
            n = self.rng.choice(axes)
            self.nests.append([*(loop.dim for loop in self.loops), source.dims[n]])
            before = Y.at([f"{i} - 1" if i == indices[n] else i for i in indices])
            body = f"for {indices[n]} in 0:{dims[n]} {{ {body} - ({before} ?? 0) }}"
        self.helpers += f"def make_{tensor.name}({X}) -> ({Y}) {{ {body} }}\n"
        source.is_read = True
        self.visible.append(tensor)
        return [Line(f"{tensor.name} = make_{tensor.name}({source.name})")]

    def carried(self, dim):
        """The lines that make a tensor for a loop over `dim` to carry: a history, or a state that it overwrites."""
        outer = [loop.dim for loop in self.loops]
        others = [time for time in self.times if time != dim and time not in outer and self.chance(0.7)]
        dims = self.some_dims(others + [dim] * (dim in self.times and self.chance(0.45 if self.is_plain else 0.65)))
        tensor = self.new_tensor(dims)
        if self.chance(0.6 if dim in dims else 0.2):
            zeros = Statement(self, tensor).line("=", "0").text
            lines = [Line(str(tensor), (str(tensor), zeros))]
        else:
            lines = [Line(str(tensor))] * self.chance(0.5) + self.write(tensor)
        tensor.is_carried = True
        self.visible.append(tensor)
        return tensor, lines

    def new_loop(self, dim):
        start, stop, is_reversed, margin = "0", dim, self.chance(0.3), 0
        if outer := [loop.turn for loop in self.loops if loop.dim == dim]:
            start, stop = self.rng.choice([("0", outer[0]), ("0", f"{outer[0]} + 1"), (f"{outer[0]} + 1", dim)])
        elif self.chance(0.3):
            margin = self.rng.choice([1, 1, 2, 3])
            start, stop = ("0", f"{dim} - {margin}") if is_reversed else (str(margin), dim)
        elif self.chance(0.1):
            start, stop = self.rng.choice([("0", f"{dim} / 2"), (f"{dim} / 3", f"{dim} - 1"), (dim, "0")])
        return For(f"t{len(self.loops)}", start, stop, is_reversed, dim, margin)

    def loop(self, dim, inherited=()):
        """A loop, after the lines that make what it carries. It also writes the `inherited` tensors."""
        count = self.rng.choice([0, 0, 1] if inherited else [1, 2, 2, 3] if self.is_plain else [1, 1, 1, 2, 2, 3])
        made = [self.carried(dim) for _ in range(count)]
        targets = written = [*inherited, *(tensor for tensor, _ in made)]
        loop, known = self.new_loop(dim), len(self.visible)
        self.loops.append(loop)
        self.nests.append([each.dim for each in self.loops])
        turns = math.prod(max(size, 1) for size in self.shape([each.dim for each in self.loops]))
        inner = [time for time in self.times if all(time != each.dim for each in self.loops)] * 4
        inner = [dim for dim in inner + self.times + self.mixed if self.sizes[dim] * turns <= self.max_turns]
        for _ in range(self.rng.choice([0, 0, 1, 1, 2])):
            loop.body += self.fresh(self.some_dims([]))
        if inner and len(self.loops) < 3 and self.chance(0.7 if len(self.loops) < len(self.times) else 0.15):
            count = self.rng.choice([len(targets), self.rng.randint(0, len(targets))])
            loop.body += self.loop(self.rng.choice(inner), targets[:count])
            targets = targets[count:] + targets[:count] * self.chance(0.2)
        delayed = {
            tensor: self.new_tensor(self.some_dims([])) for tensor in targets if self.is_plain and self.chance(0.3)
        }
        for local in delayed.values():
            loop.body += self.write(local)
            self.visible.append(local)
        targets = [tensor for tensor in targets if tensor not in delayed]
        for tensor in targets + [tensor for tensor in targets if self.chance(0.25)]:
            loop.body += self.write(tensor)
            if self.is_plain and self.chance(0.3):
                loop.body += self.fresh(self.some_dims([]))
        for tensor, local in delayed.items():  # as in a swap, whose new values wait in locals
            loop.body.append(Statement(self, tensor).copy(local))
            tensor.is_written = True
        del self.visible[known:]
        for tensor in written:
            tensor.is_read = False  # so that something needs the last turn
        self.loops.pop()
        return [*(line for _, lines in made for line in lines), loop]

    def neighbours(self, count):
        """Statements outside the loops."""
        dims = [self.some_dims([time for time in self.times if self.chance(0.7)]) for _ in range(count)]
        return [line for each in dims for line in self.fresh(each)]

    def whole_body(self, has_loops):
        if not has_loops:
            self.raggedness = self.rng.choice([0, 0.5])
            body = self.neighbours(self.rng.randint(1, 3))
            return body + (self.write(self.rng.choice(self.states())) if self.states() and self.chance(0.4) else [])
        body = self.neighbours(self.rng.choice([0, 0, 1]))
        for _ in range(self.rng.choice([1, 1, 1, 2])):
            again = [tensor for tensor in self.states() if tensor.is_carried and self.chance(0.3)]
            body += self.loop(self.rng.choice(self.times), again) + self.neighbours(self.rng.choice([0, 1, 1, 2]))
        return body

    def text(self, lines):
        """The source with these lines for a body, and its parameters' names. Outputs are declared in the signature."""
        declarations = list(map(str, self.outputs))
        results = [str(t) if str(t) in looped(self.body) else t.name for t in self.outputs]
        text, names = self.definition("f", self.parameters, results, looped(self.body))
        body = "".join(f"  {line}\n" for line in lines if line not in declarations)
        return f"{self.helpers}{text[: text.index('{')]}{{\n{body}}}\n", names

    def written_out(self):
        return self.text(written_out(self.body, self.sizes))[0]

    def case(self, sizes=None):
        sizes, numbers = self.sizes | (sizes or {}), np.random.default_rng(self.count)
        source, names = self.text(looped(self.body))
        values = dict(sizes)
        for tensor in self.parameters:
            shape = [eval(dim, dict(sizes)) for dim in tensor.dims]
            values[tensor.name] = np.asarray(self.makers[tensor.name](numbers, shape, sizes)).astype(tensor.type)
        varied = tuple(tensor.name for tensor in self.parameters if "float" in tensor.type)
        return Case(source, self.family, {name: values[name] for name in names}, varied=varied)
