"""Which indices run over ranges that data choose. A transform must not spread these over their whole box.

Y(i) +=! V(e) where e in Start(i):Start(i + 1)      has as many points as V has elements, not N times as many
"""

from __future__ import annotations

from tcdsl.arith.logic import split_guards
from tcdsl.ir.tensor.nodes import Binary, Read, Statement, Var, reads, variables


def is_ragged(statement: Statement) -> bool:
    """Whether a range is read from data, or a guard says as much and no tensor is as large as the box."""
    if reads(*statement.bounds):
        return True
    names = {index.name for index in statement.indices}
    accesses = [statement.subscripts, *(read.subscripts for read in reads(statement.value) if isinstance(read, Read))]
    for test in split_guards(*statement.guards):
        is_order = isinstance(test, Binary) and test.op in ("<", "<=", ">", ">=")
        for index, data in (test.operands, test.operands[::-1]) if is_order else ():
            is_bound = isinstance(index, Var) and index.name in names.difference(variables(data))
            if is_bound and reads(data) and data.type.is_integer:
                used = names.intersection(variables(test))
                if not any(used <= set(variables(*subscripts)) for subscripts in accesses):
                    return True
    return False


def ragged_axes(statement: Statement) -> set[int]:
    """The axes with an index whose range is read from data, or that such a range depends on."""
    names: set[str] = set()
    for index in reversed(statement.indices):
        if index.name in names or reads(index.start, index.stop):
            names.update([index.name, *variables(index.start, index.stop)])
    names.intersection_update(index.name for index in statement.indices)
    return {axis for axis, subscript in enumerate(statement.subscripts) if not names.isdisjoint(variables(subscript))}
