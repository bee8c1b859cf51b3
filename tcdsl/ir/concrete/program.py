"""A def fixed to one call's sizes, strides and types: what `specialise` makes and the scheduler takes.

Its statements differ from a Def's in these ways:

- The only variables are the statement's own indices; a size is a Const or a Size.
  NUM and REAL are gone; INDEX is int64.
- Conversions are explicit. The operands of an operator or builtin, both arms of a Select, and a Padded's
  default have one type. Arithmetic never runs in a type under 32 bits. Subscripts and bounds are INDEX.
- `value` has the type that the statement accumulates in; the store converts it to the target's.
- Every expression is total: a read outside its tensor or a division by zero gives an arbitrary value.
  That is safe because `bounds` has proved the value unused, or put an Abort before the statement.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar, overload

from tcdsl.arith.extents import Extent, Size, product, typical_volume, volume
from tcdsl.ir.tensor.nodes import Expr, Statement
from tcdsl.ir.types import Type
from tcdsl.support.errors import Error

Step = TypeVar("Step")


class Role(Enum):
    INPUT = "input"
    OUTPUT = "output"
    UPDATED = "updated"  # an output whose first statement accumulates onto the caller's values
    TEMPORARY = "temporary"
    PRIVATE = "private"  # one block of a temporary inside a group of nests; each worker has its own


@dataclass(frozen=True)
class Array:
    """Strides count elements and may be 0 or negative. The scheduler chooses a temporary's."""

    name: str
    type: Type
    shape: tuple[Extent, ...]  # a temporary's run-time extents may come to less than 0, which counts as 0
    role: Role
    strides: tuple[Extent, ...] | None = None

    @property
    def size(self) -> Extent:
        return volume(self.shape)

    @property
    def typical_size(self) -> int:
        return typical_volume(self.shape)


@dataclass(frozen=True)
class Abort:
    """Stop the kernel if `condition` holds, and report `site` and the INDEX values `details`."""

    condition: Expr  # has no indices, like `details`
    site: int
    details: tuple[Expr, ...]

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return (self.condition, *self.details)

    def map(self, change: Callable[[Expr], Expr]) -> Abort:
        return Abort(change(self.condition), self.site, tuple(map(change, self.details)))


@dataclass(frozen=True)
class Concrete:
    name: str
    arrays: Mapping[str, Array]
    arguments: tuple[str, ...]  # the kernel's pointers: inputs that are not static, then outputs
    steps: tuple[Statement | Abort, ...]
    sites: tuple[Callable[[Sequence[int]], Error], ...] = ()  # the error for each Abort's details
    conditions: tuple[Size, ...] = ()  # the kernel may run only at sizes where all are 0 or more


def expand(steps: Iterable[Step | Abort], replacements: Callable[[Step], Iterable[Step]]) -> tuple[Step | Abort, ...]:
    """The steps with each one's replacements in its place. Aborts stay."""
    return tuple(new for step in steps for new in ([step] if isinstance(step, Abort) else replacements(step)))


@overload
def row_major(shape: Sequence[int]) -> tuple[int, ...]: ...
@overload
def row_major(shape: Sequence[Extent]) -> tuple[Extent, ...]: ...
def row_major(shape: Sequence[Extent]) -> tuple[Extent, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))
