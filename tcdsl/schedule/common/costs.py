"""Rough costs of the loop IR's values, in the vector multiply-adds of `ir.nests.cost`.

cost_of(Operation("exp", (x,), Type.FLOAT32, 8))   ->   12
"""

from __future__ import annotations

from tcdsl.ir.loops.nodes import Literal, Load, Name, Operation, RunTime, Value
from tcdsl.ir.nests.cost import LIBRARY_CALL, builtin_cost, division_cost
from tcdsl.ir.tensor.builtins import BUILTINS

_DIVISION_BY_CONSTANT = 8  # on integers: a few multiplications and shifts


def cost_of(value: Value) -> int:
    """Of a value in three-address form."""
    if isinstance(value, Operation):
        return _operation_cost(value)
    if isinstance(value, Load):
        return value.address.offset.lanes
    return 0 if isinstance(value, Name | Literal | RunTime) else 1


def _operation_cost(value: Operation) -> int:
    if value.op in BUILTINS or value.op == "threefry":
        cost = builtin_cost(value.op)
        return cost * value.lanes if cost == LIBRARY_CALL else cost
    if value.op == "%" and value.type.is_float:
        return LIBRARY_CALL * value.lanes
    if value.op in ("/", "%"):
        is_quick = value.type.is_integer and isinstance(value.operands[1], Literal)
        return _DIVISION_BY_CONSTANT if is_quick else division_cost(value.type)
    return 1
