"""Whether a call's code may have run-time checks, found without lowering it. A tracer asks before any call is made.

def pick(float(N) X, int64(M) P) -> (Y) { Y(i) = X(P(i)) }:   may_check(pick, signature, is_fixed=True)   ->  True
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tcdsl.driver.routine import Routine
from tcdsl.driver.signature import CallSignature
from tcdsl.ir.tensor.nodes import Binary, Def, Read, reads, walk
from tcdsl.runtime.disk_cache import remembered_data
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import BoundsError, DivisionError

if TYPE_CHECKING:
    from tcdsl.arith.extents import Extent


def may_check(routine: Routine, signature: CallSignature, is_fixed: bool) -> bool:
    """Unless `is_fixed`, the sizes may change, and what data decides could be proved at some of them only."""
    origin, num, sizes = routine.origin, signature.num, signature.sizes
    key = "checks", origin.key, num, sizes, is_fixed
    return bool(remembered_data(key, lambda: _has_checks(origin.bound(num), dict(sizes), is_fixed)))


@compiler_entry
def _has_checks(definition: Def, sizes: dict[str, Extent], is_fixed: bool) -> bool:
    from tcdsl.lower.bounds.proof import prove_bounds
    from tcdsl.lower.bounds.turn_formulas import store_turn_formulas

    if not is_fixed and _depends_on_data(definition):
        return True
    try:
        return any(prove_bounds(store_turn_formulas(definition), sizes).checks)
    except (BoundsError, DivisionError):  # which the call will raise when it runs
        return True


def _depends_on_data(definition: Def) -> bool:
    """Is any subscript that must be in bounds, or any integer divisor, worked out from an argument's elements?"""
    for statement in definition.statements:
        checked = [*statement.subscripts, *statement.bounds]
        for node in walk(*statement.expressions):
            if isinstance(node, Read):
                checked += node.subscripts
            elif isinstance(node, Binary) and node.op in ("/", "%") and node.type.is_integer:
                checked.append(node.right)
        if reads(*checked):
            return True
    return False
