"""Random defs that sum products of narrow numbers, with their arguments.

random_product(rng).source  ->  "def f(uint8(A0, A1) A, ...) -> (int32(I, J) Y) { Y(i, j) +=! ..."
"""

import re
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

TYPES = ["int8"] * 4 + ["uint8"] * 4 + ["int16", "int16", "uint16", "bool"]
MAX_POINTS = 4000  # the reference interpreter takes a few microseconds for each


@dataclass(frozen=True)
class Product:
    source: str
    arguments: list
    extents: dict  # its static scalars


def random_array(rng, shape, type):
    """Often nothing but the type's extremes."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    if type == "bfloat16":  # whose products and sums are exact
        return numbers.integers(-16, 17, shape).astype(bfloat16)
    if type == "bool":
        return numbers.random(shape) < 0.5
    least, most = np.iinfo(type).min, np.iinfo(type).max
    ends = numbers.choice(np.array([least, most], type), shape, p=rng.choice([(0.5, 0.5), (0.9, 0.1), (0.1, 0.9)]))
    return np.array(ends if rng.random() < 0.4 else numbers.integers(least, most + 1, shape).astype(type))


class _Writer:
    def __init__(self, rng, is_float):
        self.rng, self.is_float = rng, is_float
        self.parameters, self.arguments, self.guards = [], [], []
        self.extents = {"i": rng.choice([1, 2, 7, 9, 16, 21]), "k": rng.choice([2, 3, 4, 5, 7, 8, 16, 18, 37, 64, 131])}
        self.extents |= {index: rng.choice([2, 3, 4, 9, 17]) for index in "jbr" if rng.random() < 0.6}
        while np.prod(list(self.extents.values())) > MAX_POINTS:
            longest = max(self.extents, key=lambda index: self.extents[index] * rng.random())
            self.extents[longest] = self.extents[longest] // 2 + 1
        self.left = [index for index in self.extents if index in "ijb"]
        rng.shuffle(self.left)

    def tensor(self, type, shape):
        name = "ACDEFGHL"[len(self.parameters)]
        sizes = ", ".join(f"{name}{axis}" for axis in range(len(shape)))
        self.parameters.append(f"{type}({sizes}) {name}" if shape else f"{type}() {name}")
        self.arguments.append(random_array(self.rng, shape, type))
        return name

    def read(self, type, indices, has_window):
        rng, extents = self.rng, self.extents
        axes = [(i, extents[i] + rng.choice([0, 0, 0, 1])) for i in indices if i in extents]
        axes = [(f"{extents[i] - 1} - {i}" if rng.random() < 0.08 else i, size) for i, size in axes]
        default, guarded = "", None
        if has_window:
            tap = rng.choice([index for index in "kr" if index in extents])
            stride, dilation, pad = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 1, 2, -1]), rng.choice([0, 1, 2])
            reach = abs(dilation) * (extents[tap] - 1)
            subscript = f"{stride}*i + {dilation}*{tap} + {reach * (dilation < 0) - pad}"
            size = max(1, stride * (extents["i"] - 1) + reach + 1 - 2 * pad)
            axes = [*(axis for axis in axes if axis[0][-1] not in ("i", tap)), (subscript, size)]
            if pad and rng.random() < 0.3:
                guarded = subscript
            elif pad:
                plain = type in ("bool", "bfloat16")
                default = " ?? " + rng.choice(["0"] if plain else ["0", "0", "0", "5", f"({self.tensor(type, ())}())"])
        rng.shuffle(axes)
        subscripts, shape = zip(*axes, strict=True)
        name = self.tensor(type, shape)
        if guarded:
            self.guards.append(f"0 <= {guarded} < {name}{subscripts.index(guarded)}")
        return f"({name}({', '.join(subscripts)}){default})"

    def factor(self, own, has_window):
        rng, type = self.rng, "bfloat16" if self.is_float else self.rng.choice(TYPES)
        indices = [own, "k", *(index for index in "br" if rng.random() < 0.8)]
        read = self.read(type, indices, has_window)
        if self.is_float:
            return read
        match rng.randrange(12):
            case 0 | 1:
                return f"(int{read} - {rng.choice([3, 128, 255, -128, 1000, 70000])})"
            case 2 | 3:
                return f"(int{read} - {self.tensor(rng.choice([type, 'int32']), ())}())"
            case 4 if own in self.extents:
                return f"(int{read} + {self.tensor(type, (self.extents[own],))}({own}))"
            case 5:
                return rng.choice(["max(int{}, 0)", "(int{} / 16 - 8)", "(3 - int{})", "-int{} * 5", "int64{}"]).format(
                    read
                )
        return f"int{read}"


def random_product(rng, is_float=False):
    writer = _Writer(rng, is_float)
    factors = [writer.factor("i", has_window=rng.random() < 0.5), writer.factor("j", has_window=False)]
    rng.shuffle(factors)
    extents, left = writer.extents, writer.left
    if rng.random() < 0.1:
        writer.guards.append(rng.choice(["k <= i", "2*i + 3 <= k", "i >= 1", "i % 3 != 1", "k % 3 != 1"]))
    type = "float32" if is_float else rng.choice(["int32"] * 6 + ["int64", "uint32", "int8"])
    shape = tuple(extents[index] for index in left)
    point = f"({', '.join(left)})"
    start = f"Y{point} = {writer.tensor(type, shape)}{point}\n  " if rng.random() < 0.2 and not is_float else ""
    product = rng.choice(["", "", "", "0.5 * " if is_float else "3 * "]) + " * ".join(factors)
    used = [index for index in extents if index in left or re.search(rf"\b{index}\b", product)]
    clauses = [f"{index} in 0:{index.upper()}" for index in used] + [f"if {guard}" for guard in writer.guards]
    body = f"{start}Y{point} +={'' if start else '!'} {product} where {', '.join(clauses)}"
    parameters = ", ".join([*writer.parameters, *(f"int {index.upper()}" for index in used)])
    source = f"def f({parameters}) -> ({type}{point.upper()} Y) {{\n  {body}\n}}"
    return Product(source, writer.arguments, {index.upper(): extents[index] for index in used})
