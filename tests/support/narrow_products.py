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
    def __init__(self, rng, kind):
        self.rng, self.kind, self.before, self.ranks = rng, kind, [], {}
        self.parameters, self.arguments, self.guards = [], [], []
        self.extents = {"i": rng.choice([1, 2, 7, 9, 16, 21]), "k": rng.choice([2, 3, 4, 5, 7, 8, 16, 18, 37, 64, 131])}
        self.extents |= {index: rng.choice([2, 3, 4, 9, 17]) for index in "jbr" if rng.random() < 0.6}
        while np.prod(list(self.extents.values())) > MAX_POINTS:
            longest = max(self.extents, key=lambda index: self.extents[index] * rng.random())
            self.extents[longest] = self.extents[longest] // 2 + 1
        if kind == "float":
            self.extents["k"] = min(self.extents["k"], 256 // self.extents.get("r", 1))
        self.left = [index for index in self.extents if index in "ijb"]
        rng.shuffle(self.left)

    def tensor(self, type, shape):
        name = "ACDEFGHLMNOPQS"[len(self.parameters)]
        self.ranks[name] = len(shape)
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
                plain = type == "bool" or self.kind != "integer"
                default = " ?? " + rng.choice(["0"] if plain else ["0", "0", "0", "5", f"({self.tensor(type, ())}())"])
        rng.shuffle(axes)
        subscripts, shape = zip(*axes, strict=True)
        name = self.tensor(type, shape)
        if guarded:
            self.guards.append(f"0 <= {guarded} < {name}{subscripts.index(guarded)}")
        return name, f"({name}({', '.join(subscripts)}){default})"

    def factor(self, own, has_window):
        rng, type = self.rng, "bfloat16" if self.kind == "bfloat16" else self.rng.choice(TYPES)
        type = rng.choice(["int8", "uint8"]) if self.kind == "float" else type
        indices = [own, "k", *(index for index in "br" if rng.random() < 0.8)]
        name, read = self.read(type, indices, has_window)
        if self.kind != "integer":
            return read if self.kind == "bfloat16" else rng.choice([read, f"float{read}"])
        match rng.randrange(14):
            case 0 | 1:
                return f"(int{read} - {rng.choice([3, 128, 255, -128, 1000, 70000])})"
            case 2 | 3:
                zero = f"({self.tensor(rng.choice([type, 'int32']), ())}())"
                return f"(int{read.replace('?? 0', f'?? {zero}')} - {zero})"
            case 4 if own in self.extents:
                return f"(int{read} + {self.tensor(type, (self.extents[own],))}({own}))"
            case 5:
                forms = ["max(int{}, 0)", "(int{} / 16 - 8)", "(3 - int{})", "-int{} * 5", "int64{}"]
                return rng.choice(forms).format(read)
            case 6:
                point = f"({', '.join('xyzw'[: self.ranks[name]])})"
                self.before.append(f"{name}z{point} = int({name}{point}) - {self.tensor('int32', ())}()")
                return read.replace(f"({name}(", f"({name}z(")
        return f"int{read}"

    def product(self):
        factors = [self.factor("i", has_window=self.rng.random() < 0.5), self.factor("j", has_window=False)]
        self.rng.shuffle(factors)
        return " * ".join(factors)


def random_product(rng, kind="integer"):
    """With the kind "float", narrow integers are summed as floats. No total of any kind rounds."""
    writer, is_integer = _Writer(rng, kind), kind == "integer"
    extents, left, value = writer.extents, writer.left, writer.product()
    if is_integer:
        value = rng.choice(["", "", "", "3 * "]) + value + (f" - {writer.product()}" if rng.random() < 0.1 else "")
    else:
        value = rng.choice(["{}", "0.5 * {}", "{} * float(i + 1 > 2 ? 2 : 4)", "{} / 4.0"]).format(value)
    if rng.random() < 0.2:
        writer.guards.append(rng.choice(["k <= i", "2*i + 3 <= k", "i >= 1", "i % 3 != 1", "k % 3 != 1"]))
    type = rng.choice(["int32"] * 6 + ["int64", "uint32", "int8"]) if is_integer else "float32"
    point, operator = f"({', '.join(left)})", "+=!"
    if rng.random() < 0.2 and is_integer:
        writer.before.append(f"Y{point} = {writer.tensor(type, [extents[index] for index in left])}{point}")
        operator = "+="
    used = [index for index in extents if index in left or re.search(rf"\b{index}\b", value)]
    clauses = [f"{index} in 0:{index.upper()}" for index in used] + [f"if {guard}" for guard in writer.guards]
    body = "\n  ".join([*writer.before, f"Y{point} {operator} {value} where {', '.join(clauses)}"])
    parameters = ", ".join([*writer.parameters, *(f"int {index.upper()}" for index in used)])
    source = f"def f({parameters}) -> ({type}{point.upper()} Y) {{\n  {body}\n}}"
    return Product(source, writer.arguments, {index.upper(): extents[index] for index in used})
