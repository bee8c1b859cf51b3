"""Each bit operator on the edge values of two integer types, with answers from Python's integers."""

import itertools

import numpy as np

INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FORMULAS = ["a & b", "a | b", "a ^ b", "~a", "a << b", "a >> b", "a << 5", "a >> 7", "a >> 70", "a << -1", "a >> i - 3"]


def source_of(left, right):
    body = "\n".join(f"Y{n}(i) = {text} where a = A(i), b = B(i)" for n, text in enumerate(FORMULAS))
    outputs = ", ".join(f"Y{n}" for n in range(len(FORMULAS)))
    return f"def f({left}(N) A, {right}(N) B) -> ({outputs}) {{\n{body}\n}}"


def operands(left, right):
    values = [0, 1, -1, 5, -8, 7, 31, 32, 63, 64, 127, 128, 2**15, 2**31, 2**32 + 1, 2**63, 0x5A5A5A5A5A5A5A5A]
    pairs = zip(*itertools.product(values, repeat=2), strict=True)
    return [_wrapped(column, dtype) for column, dtype in zip(pairs, (left, right), strict=True)]


def _wrapped(values, dtype):
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)


def _in_arithmetic(*arrays):
    bits = max(8 * array.itemsize for array in arrays)
    is_unsigned = bits >= 32 and all(array.dtype.kind == "u" for array in arrays)
    return np.dtype(f"{'u' * is_unsigned}int{max(bits, 32)}")


def expected_of(a, b):
    for formula in FORMULAS:
        is_shift = "<<" in formula or ">>" in formula
        dtype = _in_arithmetic(a) if is_shift or "b" not in formula else _in_arithmetic(a, b)
        values = []
        for i, (x, y) in enumerate(zip(a.tolist(), b.tolist(), strict=True)):
            names, text = {"a": x, "b": y, "i": i}, formula
            if is_shift and not 0 <= eval(formula[5:], names) < 8 * dtype.itemsize:
                text = f"{formula[:5]} 200"
            values.append(eval(text, names))
        yield _wrapped(values, dtype)
