"""Made-up values for the integer inputs that bound an index, so that a timing does the work of real data.

def f(int(N + 1) Start, float(E) V) -> (float(N) Y) { Y(i) +=! V(e) where e in Start(i):Start(i + 1) }
made_up_offsets(f, {"N": 3, "E": 10})   ->  {"Start": [0, 6, 8, 10]}
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from tcdsl.arith.logic import conjuncts
from tcdsl.arith.sizes import all_tensors, shape_of
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.tensor.nodes import Binary, Def, Expr, Read, Statement, Var, reads


def made_up_offsets(definition: Def, sizes: Mapping[str, int]) -> dict[str, NDArray]:
    """Each rises along its last axis, to the length of the shortest dimension that its index runs over."""
    shapes = {tensor.name: shape_of(tensor, sizes) for tensor in all_tensors(definition)}
    limits: dict[str, int] = {}
    for statement in definition.statements:
        accesses = [(read.tensor, read.subscripts) for read in reads(*statement.expressions)]
        for index, bound in _bounded(statement):
            for tensor, subscripts in [(statement.target, statement.subscripts), *accesses]:
                for subscript, length in zip(subscripts, shapes[tensor], strict=True):
                    if subscript is index and isinstance(bound, Read):
                        limits[bound.tensor] = min(length, limits.get(bound.tensor, length))

    random, offsets = np.random.default_rng(0), {}
    for parameter in definition.parameters:
        if parameter.name in limits and parameter.type.is_integer and parameter.shape:
            limit = min(limits[parameter.name], parameter.type.limits[1])
            values = np.sort(random.integers(0, limit, shapes[parameter.name], endpoint=True))
            values[..., :1], values[..., -1:] = 0, limit
            offsets[parameter.name] = values.astype(dtype_of(parameter.type))
    return offsets


def _bounded(statement: Statement) -> Iterator[tuple[Expr, Expr]]:
    """Each index with a bound that its range or a guard gives it."""
    for index in statement.indices:
        yield from ((Var(index.name), bound) for bound in (index.start, index.stop))
    for guard in conjuncts(*statement.guards):
        if isinstance(guard, Binary) and guard.op in ("<", "<=", ">", ">="):
            yield from ((a, b) for a, b in (guard.operands, guard.operands[::-1]) if isinstance(a, Var))
