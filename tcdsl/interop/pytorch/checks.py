"""Whether the kernel for a traced call may have run-time checks.

def pick(float(N) X, int64(M) P) -> (Y) { Y(i) = X(P(i)) }:   may_check(pick, [x, p])   ->  True
"""

from __future__ import annotations

import torch

from tcdsl.api.function import Function
from tcdsl.driver.spec import Spec
from tcdsl.interop.pytorch.shapes import examples
from tcdsl.interop.pytorch.tensors import Values, num_of
from tcdsl.ir.tensor.nodes import Binary, Def, Read, reads, walk
from tcdsl.ir.tensor.printer import statement_expressions
from tcdsl.runtime.disk_cache import remembered_data
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import BoundsError, DivisionError
from tcdsl.support.lru import Lru

_ANSWERS: Lru[bool] = Lru(1024)


def may_check(function: Function, values: Values) -> bool:
    """Sizes that are symbols may change, and what data decides could be proved at some of them only."""
    sizes = [size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    is_fixed = not any(isinstance(size, torch.SymInt) for size in sizes)
    num, shapes = num_of(function, values), examples(values)
    key = function, num, tuple(shapes), is_fixed
    if (answer := _ANSWERS.get(key)) is None:
        plan = function._dispatcher.plan([x if isinstance(x, int) else Spec(x, num.value) for x in shapes], num)
        definition, stored = function._origin.bound(num), ("checks", function._origin.key, num, plan.sizes, is_fixed)
        answer = _ANSWERS.put(key, remembered_data(stored, lambda: _has_checks(definition, dict(plan.sizes), is_fixed)))
    return answer


@compiler_entry
def _has_checks(definition: Def, sizes: dict[str, int], is_fixed: bool) -> bool:
    from tcdsl.lower.bounds.proof import prove_bounds

    if not is_fixed and _depends_on_data(definition):
        return True
    try:
        return any(prove_bounds(definition, sizes))
    except (BoundsError, DivisionError):  # which the call will raise when it runs
        return True


def _depends_on_data(definition: Def) -> bool:
    """Is any subscript that must be in bounds, or any integer divisor, worked out from an argument's elements?"""
    for statement in definition.statements:
        bounds = [bound for index in statement.indices for bound in (index.start, index.stop)]
        checked = [*statement.subscripts, *bounds]
        for node in walk(*statement_expressions(statement)):
            if isinstance(node, Read):
                checked += node.subscripts
            elif isinstance(node, Binary) and node.op in ("/", "%") and node.type.is_integer:
                checked.append(node.right)
        if reads(*checked):
            return True
    return False
