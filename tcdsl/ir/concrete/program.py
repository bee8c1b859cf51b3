"""A def fixed to one call's sizes, strides and types: what `specialise` makes and the scheduler takes.

Its statements differ from a Def's in these ways:

- The only variables are the statement's own indices; a size or a loop's variable is a Const or a Size.
  NUM and REAL are gone; INDEX is int64.
- Conversions are explicit. The operands of an operator or builtin, both arms of a Select, and a Padded's
  default have one type. Arithmetic never runs in a type under 32 bits. Subscripts and bounds are INDEX.
- `value` has the type that the statement accumulates in; the store converts it to the target's.
- Every expression is total: a read outside its tensor or a division by zero gives an arbitrary value.
  That is safe because `bounds` has proved the value unused, or put an Abort before the statement.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Generic, TypeAlias, TypeVar, overload

from tcdsl.arith.extents import Extent, Size, Turn, common_factor, product, typical, typical_volume, volume
from tcdsl.ir.tensor.nodes import Expr, Statement
from tcdsl.ir.types import Type
from tcdsl.support.errors import Error
from tcdsl.support.precision import Precision

Step = TypeVar("Step")
Held = TypeVar("Held", covariant=True)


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
    keeps_order: bool = False  # whether a temporary is to be row-major, whatever its writer reads

    @property
    def holds_pairs(self) -> bool:
        """Whether its elements lie two by two from an even offset, as the parts of complex numbers do."""
        *outer, last = self.strides or (0,)
        return last == 1 and self.shape[-1] == 2 and all(common_factor(stride) % 2 == 0 for stride in outer)

    @functools.cached_property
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


class Order(Enum):
    UP = "up"
    DOWN = "down"
    ANY = "any"  # no turn depends on another, so workers may share them out


@dataclass(frozen=True)
class Repeat(Generic[Held]):
    """A loop: `body` once for each value of `turn`. What it writes and does not carry is new in each turn.

    With `rerun_if`, it is a *rerun*: it runs only if that holds, to put right what a faster form has written.
    """

    turn: Turn
    order: Order
    body: tuple[Held | Abort | Repeat[Held], ...]
    carried: frozenset[str] = frozenset()
    rerun_if: Expr | None = None  # has no indices

    @property
    def count(self) -> Extent:
        """Below 0 it counts as 0."""
        return self.turn.range.stop - self.turn.range.start

    @property
    def typical_count(self) -> int:
        return max(1, typical(self.count))


Steps: TypeAlias = tuple[Step | Abort | Repeat[Step], ...]


@dataclass(frozen=True)
class Concrete:
    name: str
    arrays: Mapping[str, Array]
    arguments: tuple[str, ...]  # the kernel's pointers: inputs that are not static, then outputs
    steps: Steps[Statement]
    sites: tuple[Callable[[Sequence[int]], Error], ...] = ()  # the error for each Abort's details
    conditions: tuple[Size, ...] = ()  # the kernel may run only at sizes where all are 0 or more
    precision: Precision = Precision.STRICT
    saved: tuple[str, ...] = ()  # the arguments that are temporaries of the user's def, saved for a backward pass
    is_deterministic: bool = False  # whether a GPU's scatters must give the same bits on every run


@overload
def expand(
    steps: Iterable[Step | Abort], replacements: Callable[[Step], Iterable[Step]]
) -> tuple[Step | Abort, ...]: ...
@overload
def expand(
    steps: Iterable[Step | Abort | Repeat[Step]], replacements: Callable[[Step], Iterable[Step | Repeat[Step]]]
) -> Steps[Step]: ...
def expand(
    steps: Iterable[Step | Abort | Repeat[Step]], replacements: Callable[[Step], Iterable[Step | Repeat[Step]]]
) -> Steps[Step]:
    """The steps with each one's replacements in its place, inside loops too. Aborts stay."""
    new: list[Step | Abort | Repeat[Step]] = []
    for step in steps:
        if isinstance(step, Repeat):
            new.append(replace(step, body=expand(step.body, replacements)))
        else:
            new += [step] if isinstance(step, Abort) else replacements(step)
    return tuple(new)


def leaves(steps: Iterable[Step | Abort | Repeat[Step]]) -> Iterator[Step | Abort]:
    """The steps with each loop's in its place."""
    for step in steps:
        if isinstance(step, Repeat):
            body: Steps[Step] = step.body
            yield from leaves(body)
        else:
            yield step


def typical_runs(loop: Repeat[Step], times: int = 1) -> Iterator[tuple[Step, int]]:
    """Its leaves but for Aborts, each with how often it typically runs."""
    for step in loop.body:
        if isinstance(step, Repeat):
            yield from typical_runs(step, times * loop.typical_count)
        elif not isinstance(step, Abort):
            yield step, times * loop.typical_count


@overload
def row_major(shape: Sequence[int]) -> tuple[int, ...]: ...
@overload
def row_major(shape: Sequence[Extent]) -> tuple[Extent, ...]: ...
def row_major(shape: Sequence[Extent]) -> tuple[Extent, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))
