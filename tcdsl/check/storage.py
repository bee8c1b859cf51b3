"""The type of an undeclared tensor: the least that fits all the statements that write it.

Y(i) = 0   Y(i) max= A(i), with uint8 A   ->   uint8
Y(i) = 0   Y(i) += A(i)                   ->   int32
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce

from tcdsl.ir.tensor.nodes import Const, Expr, Reduction, Select, walk
from tcdsl.ir.types import Type, promote

_INTEGERS = sorted((t for t in Type if t.is_integer and not t.is_weak), key=lambda type: type.bits)


@dataclass
class _Stored:
    types: set[Type] = field(default_factory=set)
    literals: set[int] = field(default_factory=set)
    wide: bool = False  # a sum, a product or an index needs 32 bits


class Storage:
    """It only ever learns more, so checking a def again and again reaches a fixed point."""

    def __init__(self, default_float: Type) -> None:
        self.default_float = default_float
        self._stored: defaultdict[str, _Stored] = defaultdict(_Stored)

    def record(self, name: str, value: Expr, reduction: Reduction | None) -> None:
        stored = self._stored[name]
        if reduction and reduction.gives_index:
            stored.types.add(Type.INT64)
            return
        stored.types.add(Type.REAL if reduction is Reduction.LOGSUMEXP and not value.type.is_float else value.type)
        stored.wide |= reduction in (Reduction.SUM, Reduction.PRODUCT)
        for node in walk(value, into=lambda node: node.operands if node.type is Type.INDEX else ()):
            if node.type is Type.INDEX:
                if isinstance(node, Const):
                    stored.literals.add(int(node.value))
                stored.wide |= not isinstance(node, Const | Select)

    def type_of(self, name: str) -> Type:
        stored = self._stored[name]
        if floats := [type for type in stored.types if type.is_float]:
            widest = reduce(promote, sorted(floats, key=lambda type: type.value))
            if widest.is_complex:
                widest = reduce(promote, stored.types, widest)
                return self.default_float.complex if widest.is_weak else widest
            return self.default_float if widest is Type.REAL else widest
        if stored.types == {Type.BOOL} and not stored.wide:
            return Type.BOOL
        typed = stored.types - {Type.BOOL, Type.INDEX} or {Type.INT32}
        values = [*stored.literals, *(limit for type in typed for limit in type.limits)]
        fitting = (t for t in _INTEGERS if t.limits[0] <= min(values) and max(values) <= t.limits[1])
        least = next(fitting, Type.INT64)
        return least.arithmetic if stored.wide else least
