"""Seeded random programs with arguments, for comparing any back end with the reference interpreter.

case = random_case(7)
tcdsl.define(case.source).f(*case.arguments.values())

A case is of one of three families, each made so that the order of a reduction cannot matter: "whole" (floats that hold
small whole numbers, so results are exact), "integer" (wrapping is exact) and "smooth" (float64, for derivatives).
"""

import math
import random
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np

FLOATS = ["float32"] * 4 + ["float64", "float64", "float16", "bfloat16"]
SMALL = ["bool", "int8", "uint8", "int16", "uint16", "int32"]
INTEGERS = [*SMALL, "int32", "int64", "uint32", "uint64"]
EXTENTS = [1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 65]
MAX_POINTS = 2500
MAX_MAGNITUDE = 60_000  # float16 stays finite, and float32 exact


@dataclass(frozen=True)
class Case:
    source: str
    family: str
    arguments: dict  # by name: an array, or an int for a static scalar
    accumulates: bool  # whether the outputs must be passed as out=


@dataclass
class Tensor:
    name: str
    type: str
    dims: list
    magnitude: float = 3

    def __str__(self):
        return f"{self.type}({', '.join(self.dims)}) {self.name}"


def random_case(seed, family=None):
    rng = random.Random(seed)
    family = family or rng.choice(["whole", "whole", "whole", "integer", "smooth"])
    while True:
        writer = ProgramWriter(rng, family)
        case = writer.case()
        if family == "integer" or all(tensor.magnitude <= MAX_MAGNITUDE for tensor in writer.written):
            return case


def random_values(numbers, shape, dtype, family):
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    if family == "smooth" and dtype == np.float64:
        return np.asarray(numbers.uniform(0.3, 1.5, shape) * numbers.choice([-1, 1], shape))
    if family == "integer" and dtype.kind in "iu" and numbers.random() < 0.3:
        return np.asarray(numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    low, high = {"b": (0, 2), "u": (0, 4)}.get(dtype.kind, (-3, 4))
    return np.asarray(numbers.integers(low, high, shape)).astype(dtype)


class ProgramWriter:
    """Writes a def, inventing inputs and sizes as its statements need them."""

    def __init__(self, rng, family):
        self.rng, self.family = rng, family
        self.numbers = np.random.default_rng(rng.getrandbits(32))
        self.statics = {"s": rng.randint(1, 3), "d": rng.randint(1, 3), "p": rng.randint(0, 3)}
        self.sizes, self.arrays = {}, {}
        self.inputs, self.lookups, self.written, self.unread = [], [], [], []
        # One kind of fault a program: with two, either may be met first.
        self.fault = rng.choice([None] * 12 + ["subscript", "lookup", "lookup", "division"])

    def chance(self, probability):
        return self.rng.random() < probability

    def value_of(self, text, indices=None):
        return eval(text.replace("/", "//"), {}, {**self.statics, **self.sizes, **(indices or {})})

    def size(self, value):
        name = f"N{len(self.sizes)}"
        self.sizes[name] = int(value)
        return name

    def extent(self, room):
        known = [name for name, value in self.sizes.items() if value <= room]
        if known and self.chance(0.5):
            return self.rng.choice(known)
        return self.size(0 if self.chance(0.025) else self.rng.choice([n for n in EXTENTS if n <= max(room, 1)]))

    def input_type(self):
        return self.rng.choice(
            {"smooth": ["float64"], "whole": FLOATS * 3 + SMALL, "integer": INTEGERS}[self.family],
        )

    def stored_type(self):
        return self.rng.choice({"smooth": ["float64"], "whole": FLOATS, "integer": INTEGERS}[self.family])

    def new_input(self, dims):
        tensor = Tensor(f"X{len(self.inputs)}", self.input_type(), dims)
        self.inputs.append(tensor)
        shape = [self.value_of(dim) for dim in dims]
        self.arrays[tensor.name] = random_values(self.numbers, shape, tensor.type, self.family)
        return tensor

    def new_lookup(self, dims, low, high):
        types = ["int8", "int16", "int32", "int64"] + ["uint8", "uint16", "uint32", "uint64"] * (low >= 0)
        tensor = Tensor(f"P{len(self.lookups)}", self.rng.choice(types), dims)
        self.lookups.append(tensor)
        shape = [self.value_of(dim) for dim in dims]
        self.arrays[tensor.name] = self.numbers.integers(low, min(max(high, low + 1), 128), shape).astype(tensor.type)
        return tensor

    def case(self):
        count = self.rng.choice([1, 1, 1, 2, 2, 3, 4])
        accumulates = self.family != "smooth" and count <= 2 and self.chance(0.12)
        lines, declared = [], []
        for position in range(count):
            statement = StatementWriter(self)
            update = self.written and (accumulates or self.chance(0.35))
            lines += statement.update(self.rng.choice(self.written)) if update else statement.first(accumulates)
            if statement.declares:
                declared.append(statement.target)
            if statement.operator in ("min=", "max=") and position < count - 1:
                lines.append(statement.made_finite())
        outputs = [tensor for tensor in self.written if tensor in self.unread or accumulates or self.chance(0.25)]
        lines = [str(tensor) for tensor in declared if tensor not in outputs] + lines
        results = ", ".join(str(tensor) if tensor in declared else tensor.name for tensor in outputs)
        text = f"({results}) {{\n  " + "\n  ".join(lines) + "\n}\n"
        tensors = self.inputs + self.lookups
        bound = {dim for tensor in tensors for dim in tensor.dims}
        scalars = {name: value for name, value in (self.sizes | self.statics).items() if name not in bound}
        scalars = {name: value for name, value in scalars.items() if re.search(rf"\b{name}\b", text)}
        parameters = ", ".join([*map(str, tensors), *(f"int {name}" for name in scalars)])
        arguments = {tensor.name: self.arrays[tensor.name] for tensor in tensors} | scalars
        return Case(f"def f({parameters}) -> {text}", self.family, arguments, accumulates)


class StatementWriter:
    def __init__(self, program):
        self.program, self.rng, self.chance = program, program.rng, program.chance
        self.extents = {}  # each index stays within 0:extent
        self.ranges, self.lets, self.guards = {}, [], []
        self.declares = False

    def points(self):
        return math.prod(max(1, self.program.value_of(extent)) for extent in self.extents.values())

    def new_index(self, extent=None, room=MAX_POINTS):
        name = "ijklmnoq"[len(self.extents)]
        self.extents[name] = extent or self.program.extent(min(room, MAX_POINTS // self.points()))
        self.ranges[name] = f"0:{self.extents[name]}"
        return name

    def new_reduced_index(self):
        others = list(self.extents)
        name = self.new_index(room=self.rng.choice([3, 5, 65]))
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
                ]
            )
        elif self.chance(0.1):
            self.ranges[name] = self.rng.choice([f"1:{stop}", f"p:{stop} - 1"])

    def span(self, text):
        """The least and greatest values of an expression of the indices."""
        axes = [np.arange(max(1, self.program.value_of(extent))) for extent in self.extents.values()]
        values = self.program.value_of(text, dict(zip(self.extents, np.ix_(*axes), strict=True)))
        return int(np.min(values)), int(np.max(values))

    def index_expression(self):
        if not self.extents:
            return self.rng.choice(["0", "1", "p"])
        a, b, c = (self.rng.choice(list(self.extents)) for _ in range(3))
        last = f"{self.extents[a]} - 1"
        return self.rng.choice(
            f"{a} + {b}; s*{a} + {b}; s*{a} + d*{b} - p; {a} - {b}; {a} + p - d*{b}; {last} - {a}; {a} + 1; {a} - 1;"
            f"2*{a}; s*{a} + 1; {a} / 2; {a} / s; ({a} + {b}) / s; ({a} - p) / d; {a} % 3; ({a} - {b}) % (s + 1);"
            f"{a} + {b} + {c}; 3*{a} - 2*{b} + {c}; {last} - {a} + {b}; -2*{a} + 9; {a} / 2 + {b} % 2; {a}*{b} % 5;"
            f"{a} / 4*4 + {b}; ({a} + 1) / 2 % 4; -{a} / 3 + 4; {a} / ({b} + 1); 0; p".split(";")
        ).strip()

    def lookup(self, dim):
        """A subscript for `dim` that is read from a tensor, and whether it is meant to need no guard."""
        indices = self.rng.sample(list(self.extents), min(len(self.extents), self.rng.randint(1, 2)))
        size, strays = self.program.value_of(dim), self.chance(0.4)
        low, high = (self.rng.choice([-1, 0]), size + 1) if strays else (0, size)
        tensor = self.program.new_lookup([self.extents[index] for index in indices], low, high)
        return f"{tensor.name}({', '.join(indices)})", (size > 0 and not strays) or self.program.fault == "lookup"

    def subscript(self, dim):
        """A subscript for `dim`, and the condition that keeps it in bounds, if it needs one."""
        size = self.program.value_of(dim)
        matching = [index for index, extent in self.extents.items() if extent == dim]
        if matching and self.chance(0.7):
            return self.rng.choice(matching), None
        if self.chance(0.5 if self.program.fault == "lookup" else 0.1):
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

    def fresh_read(self, indices):
        """A read of a new input, sized to fit its subscripts or nearly so."""
        dims, subscripts, conditions = [], [], []
        for index in indices:
            if self.chance(0.65):
                dim, text = self.extents[index], index
            else:
                text = self.index_expression()
                low, high = self.span(text)
                dim = self.program.size(max(0, high + self.rng.choice([1, 1, 1, 2, 0, -1])))
                if low < 0 or high >= self.program.value_of(dim):
                    conditions.append(f"0 <= {text} < {dim}")
            dims.append(dim)
            subscripts.append(text)
        return self.guarded(self.program.new_input(dims), subscripts, conditions)

    def read(self, may_be_written=True):
        program = self.program
        known = program.inputs + program.written * 3 * may_be_written
        if known and self.chance(0.6 if program.written else 0.3):
            tensor = self.rng.choice(known)
            if tensor in program.unread:
                program.unread.remove(tensor)
            pairs = [self.subscript(dim) for dim in tensor.dims]
            return self.guarded(tensor, [text for text, _ in pairs], [guard for _, guard in pairs if guard])
        indices = self.rng.sample(list(self.extents), min(len(self.extents), self.rng.choice([0, 1, 2, 2, 2, 3, 3])))
        return self.fresh_read(indices + indices[:1] * (len(indices) < 3 and self.chance(0.08)))

    def guarded(self, tensor, subscripts, conditions):
        text = f"{tensor.name}({', '.join(subscripts)})"
        other = self.rng.choice(["0", "0", "1", "-2"])
        if not conditions:
            return text, tensor.magnitude
        if self.chance(0.5):
            text = f"({text} ?? {other})"
        elif self.chance(0.5):
            text = f"({' && '.join(conditions)} ? {text} : {other})"
        else:
            self.guards += conditions
        return text, max(tensor.magnitude, 2)

    def condition(self, depth=1):
        if depth and self.chance(0.3):
            a, b = self.condition(depth - 1), self.condition(depth - 1)
            return self.rng.choice([f"{a} && {b}", f"({a} || {b})", f"!({a} && {b})"])
        comparison = self.rng.choice(["<", "<=", ">", ">=", "!=", "!=", "=="])
        if self.chance(0.3):
            return f"{self.read(may_be_written=self.program.family != 'smooth')[0]} {comparison} 0"
        other = self.rng.choice([self.index_expression(), "1", "2", *self.extents])
        return f"{self.index_expression()} {comparison} {other}"

    def expression(self, depth):
        """Its text, and a bound on its magnitude."""
        if depth == 0 or self.chance(0.2):
            if self.chance(0.85):
                return self.read()
            text = self.rng.choice(["2", "-1", "3", *self.extents])
            return text, max(map(abs, self.span(text)))
        a, x = self.expression(depth - 1)
        if self.chance(0.25):
            return self.rng.choice(self.unary(a, x))
        b, y = self.expression(depth - 1)
        if self.chance(0.2):
            return f"({self.condition()} ? {a} : {b})", max(x, y)
        forms = [(f"{a} * {b}", x * y)] * 4 + [(f"({a} {sign} {b})", x + y) for sign in "++-"]
        forms += [(f"{name}({a}, {b})", max(x, y)) for name in ("min", "max")]
        if self.program.family == "integer":
            divisor = f"({b})" if self.program.fault == "division" else f"({b} == 0 ? 5 : {b})"
            forms += [(f"({a} {sign} {divisor})", x) for sign in "/%"]
        elif self.program.family == "smooth":
            forms += [(f"({a} / (2.5 + cos({b})))", x), (f"atan2({a}, 2 + sin({b}))", 2)]
        return self.rng.choice(forms)

    def unary(self, a, x):
        forms = [(f"-({a})", x), (f"abs({a})", x), (f"{self.program.stored_type()}({a})", x * 1.01)]
        match self.program.family:
            case "smooth":
                forms += [(f"{name}({a})", 1) for name in ("tanh", "sin", "sigmoid", "erf")]
                forms += [(f"exp(cos({a}))", 3), (f"log(2 + sin({a}))", 2), (f"sqrt(1 + pow({a}, 2))", x + 1)]
            case "whole":
                forms += [(f"sign({a})", 1), (f"floor(({a}) / 2.0)", x), (f"(int32({a}) % 3)", 2)]
            case "integer":
                forms += [(f"sign({a})", 1), (f"({a} / 3)", x), (f"({a} % -4)", x), (f"({a} > 1)", 1)]
        return forms

    def factor(self, text):
        """A term whose long products neither overflow nor round, unless they are smooth."""
        forms = {"smooth": f"1 + sin({text}) / 64", "whole": f"({text} > 1 ? -1 : 1)", "integer": text}
        return forms[self.program.family]

    def first(self, accumulates):
        program = self.program
        left = [self.new_index() for _ in range(self.rng.choice([0, 1, 1, 2, 2, 2, 3]))]
        self.target = Tensor(f"Y{len(program.written)}", program.stored_type(), [self.extents[i] for i in left])
        self.operator = self.rng.choice(["+="] * 5 + ["min=", "max=", "*="] + ["="] * 4 * (not accumulates))
        self.declares = accumulates or self.chance(0.6)
        if self.declares and self.chance(0.4):
            self.target.dims = [program.extent(40) if self.chance(0.7) else dim for dim in self.target.dims]
            left = self.scattered(left)
        elif self.declares:
            self.ranges.clear()
        lines = self.finish(left, "" if accumulates or self.operator == "=" else "!")
        program.written.append(self.target)
        return lines

    def update(self, target):
        self.target = target
        self.operator = self.rng.choice(["=", "=", "+=", "+=", "+=", "min=", "max=", "*="])
        left = [self.new_index(dim) for dim in target.dims]
        if self.chance(0.3):
            left = self.scattered(left)
        elif left and self.chance(0.3):
            index = self.rng.choice(left)
            self.ranges[index] = self.rng.choice(["1:{}", "0:{} / 2", "p:{} - 1"]).format(self.extents[index])
        return self.finish(left, "!" if self.operator != "=" and self.chance(0.1) else "")

    def scattered(self, left):
        """Left subscripts that are expressions; with `=`, ones that reach no element twice."""
        subscripts = []
        for index, dim in zip(left, self.target.dims, strict=True):
            if self.operator == "=":
                text = self.rng.choice([index, f"{index} + 1", f"2*{index}", f"{dim} - 1 - {index}", f"s*{index} - p"])
                guard = f"0 <= {text} < {dim}"
            else:
                text, guard = self.subscript(dim)
            subscripts.append(text)
            self.guards += [guard] if guard else []
        return subscripts

    def finish(self, left, reset):
        if self.operator != "=":
            for _ in range(self.rng.choice([0, 1, 1, 1, 2, 2, 3])):
                self.new_reduced_index()
        value, magnitude = self.expression(self.rng.choice([0, 1, 1, 2, 2, 3]))
        if self.chance(0.2):
            condition = self.condition()
            self.guards.append(condition)
        used = " ".join([value, *left, *self.guards, *self.lets])
        unused = [index for index in self.extents if not re.search(rf"\b{index}\b", used)]
        for start in range(0, len(unused), 3):
            tensor = self.program.new_input([self.extents[index] for index in unused[start : start + 3]])
            value, magnitude = f"{value} * {tensor.name}({', '.join(unused[start : start + 3])})", magnitude * 3
        if self.operator == "*=":
            value, magnitude = self.factor(value), self.target.magnitude * 2
        elif self.operator == "+=":
            magnitude *= self.points() // self.kept(left)
        self.target.magnitude += magnitude
        if self.target not in self.program.unread:
            self.program.unread.append(self.target)
        clauses = [*(f"{index} in {bounds}" for index, bounds in self.ranges.items()), *self.lets]
        clauses += [f"if {guard}" for guard in self.guards]
        where = f" where {', '.join(clauses)}" if clauses else ""
        return [f"{self.target.name}({', '.join(left)}) {self.operator}{reset} {value}{where}"]

    def kept(self, left):
        """How many elements the points are surely spread over."""
        return math.prod(max(1, self.program.value_of(self.extents[i])) for i in set(left) & set(self.extents))

    def made_finite(self):
        """An empty min or max is infinite, and a later sum that meets infinities may be regrouped."""
        element = f"{self.target.name}({', '.join('ijk'[: len(self.target.dims)])})"
        return f"{element} = min(max({element}, -9), 9)"
