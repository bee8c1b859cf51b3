"""What the statements of a random def share: its sizes, its inputs with their values, and its signature."""

import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np

FLOATS = ["float32"] * 4 + ["float64", "float64", "float16", "bfloat16"]
SMALL = ["bool", "int8", "uint8", "int16", "uint16", "int32"]
INTEGERS = [*SMALL, "int32", "int64", "uint32", "uint64"]
EXTENTS = [1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 65]
LONG_EXTENTS = range(17, 301)
SCALAR_DEFS = {  # which expressions call
    "bearing": "def bearing(num a, num b, num gap = 2) -> (y) { y = sin(b)  y += gap  y = atan2(a, y) }\n",
    "third": "def third(int64 n) -> (q) { q = n / 3 }\n",
    "halved": "def halved(float x) -> (y) { h = x / 2  y = floor(h) }\n",
}


@dataclass(frozen=True)
class Case:
    source: str  # its def f is the one to call
    family: str
    arguments: dict  # by name: an array, or an int for a static scalar
    accumulates: bool = False  # whether the outputs must be passed as out=
    varied: tuple = ()  # the inputs to differentiate by
    magnitude: float = 0  # a bound on every value
    shift: str | None = None  # an input that is added to each term of the last output's max= or min=
    recipe: object = None  # to lower it by, if not the default
    written_out: str | None = None  # the source without its loops


@dataclass(eq=False)
class Tensor:
    name: str
    type: str
    dims: list
    magnitude: float = 3

    def __str__(self):
        return f"{self.type}({', '.join(self.dims)}) {self.name}"

    def at(self, subscripts):
        return f"{self.name}({', '.join(subscripts)})"


def dtype_named(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def mentions(text, name):
    return re.search(rf"\b{name}\b", text) is not None


def random_values(numbers, shape, dtype, family):
    dtype = dtype_named(dtype)
    if family in ("smooth", "single", "peaks", "windows") and dtype.kind not in "biu":
        return np.asarray(numbers.uniform(0.3, 1.5, shape) * numbers.choice([-1, 1], shape)).astype(dtype)
    if family in ("scatter", "gather"):
        # Any 8,192 add up exactly in float32. A larger total drops the 1 of each, so errors do not cancel.
        return np.asarray(8 * numbers.integers(128, 256, shape) + 1).astype(dtype)
    if family == "integer" and dtype.kind in "iu" and numbers.random() < 0.3:
        return np.asarray(numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    low, high = {"b": (0, 2), "u": (0, 4)}.get(dtype.kind, (-3, 4))
    return np.asarray(numbers.integers(low, high, shape)).astype(dtype)


class Program:
    """Invents sizes and inputs as statements need them."""

    def __init__(self, rng, family, extents=EXTENTS):
        self.rng, self.family, self.extents = rng, family, extents
        self.numbers = np.random.default_rng(rng.getrandbits(32))
        self.statics = {"s": rng.randint(1, 3), "d": rng.randint(1, 3), "p": rng.randint(0, 3)}
        self.sizes, self.arrays, self.parameters = {}, {}, []
        # A program with every feature has few live points for any, so each has its own mix.
        self.is_large, self.wraps, self.is_plain = self.chance(0.3), self.chance(0.25), False
        self.max_points = 20_000 if self.is_large else 2500

    def chance(self, probability):
        return self.rng.random() < probability

    def value_of(self, text, indices=None):
        """Of index arithmetic, which wraps in NumPy's int64 as it does in the language."""
        text = re.sub(r"\(([^()?]*) \? ([^():]*) : ([^()]*)\)", r"where(\1, \2, \3)", text.replace("/", "//"))
        functions = {"where": np.where, "min": np.minimum, "max": np.maximum}
        return eval(text, functions, {**self.statics, **self.sizes, **(indices or {})})

    def shape(self, dims):
        return [self.value_of(dim) for dim in dims]

    def size(self, value):
        name = f"N{len(self.sizes)}"
        self.sizes[name] = int(value)
        return name

    def extent(self, room):
        known = [name for name, value in self.sizes.items() if value <= room]
        if known and self.chance(0.3 if self.is_large else 0.5):
            return self.rng.choice(known)
        if self.is_large and room >= LONG_EXTENTS[0] and self.chance(0.7):
            return self.size(self.rng.choice([n for n in LONG_EXTENTS if n <= room]))
        if self.is_plain and room >= 8:
            return self.size(self.rng.choice([n for n in self.extents if 4 <= n <= room]))
        return self.size(0 if self.chance(0.025) else self.rng.choice([n for n in self.extents if n <= max(room, 1)]))

    def named(self, letter):
        return [tensor for tensor in self.parameters if tensor.name.startswith(letter)]

    def parameter(self, letter, type, dims, values=None):
        """A new input. Its letter gives its role: X is varied, W is a weight, P an integer or bool, G a position."""
        tensor = Tensor(f"{letter}{len(self.named(letter))}", type, dims)
        self.parameters.append(tensor)
        if values is None:
            values = random_values(self.numbers, self.shape(dims), type, self.family)
        self.arrays[tensor.name] = np.asarray(values).astype(dtype_named(type))
        return tensor

    def definition(self, name, tensors, results, lines):
        """The text of a def, and the names of its parameters: `tensors`, then the scalars that it needs."""
        text = f"({', '.join(results)}) {{\n  " + "\n  ".join(lines) + "\n}\n"
        bound = {dim for tensor in tensors for dim in tensor.dims}
        scalars = [scalar for scalar in self.sizes | self.statics if scalar not in bound and mentions(text, scalar)]
        parameters = ", ".join([*map(str, tensors), *(f"int {scalar}" for scalar in scalars)])
        return f"def {name}({parameters}) -> {text}", [tensor.name for tensor in tensors] + scalars

    def case_of(self, results, lines, helpers="", **facts):
        text, names = self.definition("f", self.parameters, results, lines)
        helpers = "".join(SCALAR_DEFS[name] for name in SCALAR_DEFS if mentions(helpers + text, name)) + helpers
        values = self.arrays | self.sizes | self.statics
        varied = tuple(tensor.name for tensor in self.named("X") if "float" in tensor.type)
        return Case(helpers + text, self.family, {name: values[name] for name in names}, varied=varied, **facts)
