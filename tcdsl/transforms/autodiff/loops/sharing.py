"""Find the costly calls that the slopes along several reads of a formula repeat.

the slopes of sigmoid(X(t, i) + G(i)) along X and G   ->   {sigmoid(X(t, i) + G(i))}

Such slopes belong in the same turn, where `lower/loops/repeats.py` has each call made once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tcdsl.ir.tensor.nodes import Call, Expr, walk

_CHEAP_NAMES = "abs ceil copysign detach fabs floor fma fmax fmin max min relu rint sign trunc"
_CHEAP = frozenset(_CHEAP_NAMES.split())


def costly_calls(value: Expr) -> list[Expr]:
    return [x for x in walk(value) if isinstance(x, Call) and x.type.is_float and x.function not in _CHEAP]


def repeated_calls(slopes: Iterable[Expr]) -> set[Expr]:
    uses = Counter(call for slope in slopes for call in costly_calls(slope))
    return {call for call, count in uses.items() if count > 1}
