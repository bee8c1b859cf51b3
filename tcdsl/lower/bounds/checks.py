"""What the proof leaves for a kernel to check as it runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tcdsl.arith.extents import Range
from tcdsl.ir.tensor.nodes import Expr, Index, reads
from tcdsl.lower.bounds.faults import Fault


@dataclass(frozen=True)
class IndexBox:
    """The indices that a check ranges over, with limits around each one's range that depend on no index."""

    indices: tuple[Index, ...]
    box: tuple[Range, ...]


@dataclass(frozen=True)
class Check:
    """It is an error if `path` and `failure` hold at a point of `scope`. Expressions are lowered."""

    scope: IndexBox
    path: Expr
    failure: Expr
    value: Expr  # the subscript or divisor
    fault: Fault
    solved: Mapping[str, Expr] = field(default_factory=dict)  # the values of further indices, for the error

    @property
    def reads_data(self) -> bool:
        bounds = [bound for index in self.scope.indices for bound in (index.start, index.stop)]
        return bool(reads(self.path, self.failure, self.value, *bounds))
