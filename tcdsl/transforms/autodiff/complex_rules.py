"""The derivatives that differ for complex numbers, in the notation of `ir/tensor/builtins.py`.

The gradient of a real loss L by z = x + iy is dL/dx + i dL/dy, as in PyTorch. So an operation that has a complex
derivative keeps its formula, and reverse mode conjugates the values in it:

the gradient of a * b along a   ->   g * conj(b)

The others need a formula for each mode.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tcdsl.ir.tensor.nodes import Call, Expr


class Rule(NamedTuple):
    forward: tuple[str, ...]
    reverse: tuple[str, ...]


_RULES: Mapping[str, Rule] = {
    "complex": Rule(("g", "complex(0, g)"), ("real(g)", "imag(g)")),
    "real": Rule(("real(g)",), ("g",)),
    "imag": Rule(("imag(g)",), ("complex(0, g)",)),
    "conj": Rule(("conj(g)",), ("conj(g)",)),
    "abs": Rule(("real(g * conj(x / r)) if x != 0 else 0",), ("g * (x / r) if x != 0 else 0",)),
    "angle": Rule(("imag(g / x) if x != 0 else 0",), ("complex(0, g) / conj(x) if x != 0 else 0",)),
    "pow": Rule(
        ("g * y * pow(x, y - 1) if y != 0 or x != 0 else 0", "g * r * log(x) if x != 0 or real(y) < 0 else 0"),
        (
            "g * conj(y * pow(x, y - 1)) if y != 0 or x != 0 else 0",
            "g * conj(r * log(x)) if x != 0 or real(y) < 0 else 0",
        ),
    ),
}


def complex_rule(node: Expr) -> Rule | None:
    if isinstance(node, Call) and any(part.type.is_complex for part in (node, *node.arguments)):
        return _RULES.get(node.function)
    return None
