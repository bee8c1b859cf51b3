"""The arithmetic that a def asks for, whatever a kernel makes of it.

count_flops(matmul, {"M": 2, "K": 3, "N": 4})   ->  48
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.tensor.bodies import in_their_loops, over_all_turns
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Def, Expr, Padded, Read, Reduction, Select, Statement, walk
from tcdsl.ir.types import Type
from tcdsl.reference.expressions import sample

_SAMPLES = 2**16
_COMPLEX_PRODUCT = 6  # four products and two sums of reals


def count_flops(definition: Def, sizes: Mapping[str, int], inputs: Mapping[str, NDArray] | None = None) -> int:
    """The operations on data that `definition` asks for; `sizes` holds its sizes and static scalars.

    An operator, a builtin and a step of a reduction count one each, or two if they are complex; a product of two
    complex numbers counts six. Points that a guard or an untaken arm
    leaves out do not count, unless the condition depends on data; a `??` is a read like any other. The count
    is exact for plain ranges, and within about 1% (a seeded sample) under guards and dependent ranges.
    A range from data is read from `inputs`, and counts as one point if they lack its tensors.
    """
    statements = itertools.starmap(over_all_turns, in_their_loops(definition.body))
    return round(sum(_statement_flops(statement, sizes, inputs or {}) for statement in statements))


def _statement_flops(statement: Statement, sizes: Mapping[str, int], inputs: Mapping[str, NDArray]) -> float:
    random = np.random.default_rng(0)
    points: dict[str, NDArray] = {}

    def at_samples(expr: Expr) -> Any:
        return sample(expr, points, sizes)

    weight: Any = 1.0  # how many points each sample stands for
    for index in statement.indices:
        start, stop = (sample(bound, points, sizes, inputs) for bound in (index.start, index.stop))
        if start is None or stop is None:
            start, stop = np.zeros(1), np.ones(1)
        start, stop = start.astype(np.int64), stop.astype(np.int64)
        extent = np.maximum(stop - start, 0)
        points[index.name] = start + random.integers(np.maximum(extent, 1), size=_SAMPLES)
        weight = weight * extent
    for guard in statement.guards:
        holds = at_samples(guard)
        weight = weight if holds is None else weight * holds

    order = list(walk(statement.value))
    on_data: set[Expr] = set()
    for node in order:
        if isinstance(node, Read | Padded) or not on_data.isdisjoint(node.operands):
            on_data.add(node)

    # From the root down: at which samples is each node evaluated?
    reached: dict[Expr, Any] = {statement.value: True}
    operations: Any = _contributes(statement.value, at_samples) * _step(statement) if statement.reduction else 0
    for node in reversed(order):
        here = reached.pop(node, False)
        masks = [here] * len(node.operands)
        match node:
            case Select(condition) if (taken := at_samples(condition)) is not None:
                masks[1:] = here & taken, here & np.logical_not(taken)
            case Binary() | Call() if node in on_data and node.type is not Type.BOOL:
                operations = operations + here * _operations(node)
        for operand, mask in zip(node.operands, masks, strict=True):
            reached[operand] = reached.get(operand, False) | mask
    return float(np.mean(weight * operations))


def _step(statement: Statement) -> int:
    if not statement.value.type.is_complex:
        return 1
    return _COMPLEX_PRODUCT if statement.reduction is Reduction.PRODUCT else 2


def _operations(node: Expr) -> int:
    match node:
        case Call("real" | "imag" | "conj" | "complex"):
            return 0
        case Binary("*", left, right) if left.type.is_complex and right.type.is_complex:
            return _COMPLEX_PRODUCT
    return 1 + node.type.is_complex


def _contributes(value: Expr, at_samples: Callable[[Expr], Any]) -> Any:
    """Where a reduction has a term: `condition ? term : 0` is a guard in all but name."""

    @functools.cache  # lets share their arms
    def where(node: Expr) -> Any:
        if isinstance(node, Select) and (taken := at_samples(node.condition)) is not None:
            return np.where(taken, *(not isinstance(arm, Const) and where(arm) for arm in node.operands[1:]))
        return True

    return where(value)
