"""A *region*: the nests that make and use a table with an element for each pair of a row and a column.

    S(i, j) +=! Q(i, e) * K(j, e)         PAIR     a reduction for each pair
    P(i, j) = exp(S(i, j))                         a map, which is written out in its readers
    Z(i) +=! P(i, j)                      ACROSS   reduces the columns
    L(i) = log(Z(i))                      ROW      follows from a row's results
    C(j) +=! P(i, j) / Z(i)               DOWN     reduces rows or a batch, or stores the table for others

Other axes of the table are its *batch*. No member reads what a DOWN member writes, so rows are independent.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from tcdsl.arith.affine import Form, indices_of
from tcdsl.arith.extents import Extent, Range, typical_count, typical_volume
from tcdsl.ir.concrete.program import Array, Role
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Expr
from tcdsl.lower.loops.uses import Step


class MisfitError(Exception):
    """Ends a search for a form that the nests do not have."""


class Kind(Enum):
    PAIR = auto()
    ACROSS = auto()
    ROW = auto()
    DOWN = auto()


@dataclass(frozen=True)
class Member:
    kind: Kind
    nest: Nest  # in the region's indices, and its own further ones
    source: Nest  # in the indices that it had
    places: Mapping[str, Expr]  # each of those, in terms of the new ones


@dataclass(frozen=True)
class Region:
    extents: Mapping[str, Extent]
    row: str
    column: str
    members: tuple[Member, ...]
    before: tuple[Step, ...]  # the rest of the program
    after: tuple[Step, ...]

    @functools.cached_property
    def batch(self) -> tuple[str, ...]:
        return tuple(index for index in self.extents if index not in (self.row, self.column))

    @functools.cached_property
    def ranges(self) -> dict[str, Range]:
        return {index: (0, extent - 1) for index, extent in self.extents.items()}

    @property
    def rows(self) -> int:
        """Typically, as with `columns` and `pairs`."""
        return typical_count(self.extents[self.row])

    @property
    def columns(self) -> int:
        return typical_count(self.extents[self.column])

    @property
    def pairs(self) -> int:
        return typical_volume(self.extents.values())

    @functools.cached_property
    def writers(self) -> dict[str, Member]:
        return {member.nest.written: member for member in self.members}

    def of_kind(self, *kinds: Kind) -> Iterator[Member]:
        return (member for member in self.members if member.kind in kinds)

    def own_extents(self, nest: Nest) -> dict[str, Extent]:
        return {index: extent for index, extent in nest.extents.items() if index not in self.extents}

    def is_pairwise(self, expr: Expr) -> bool:
        """Whether it has one value for each pair, and so could be stored as the table is."""
        return {self.row, self.column} <= indices_of(expr) <= self.extents.keys()

    def is_one_sided(self, expr: Expr) -> bool:
        return not {self.row, self.column} <= indices_of(expr)

    def is_a_diagonal(self, guard: Form) -> bool:
        """Whether it is linear in the row and the column, and holds nothing else."""
        return {getattr(atom, "name", None) for atom in guard.terms} == {self.row, self.column}


def argument_bytes(arrays: Mapping[str, Array]) -> int:
    return sum(a.typical_size * a.type.bytes for a in arrays.values() if a.role not in (Role.TEMPORARY, Role.PRIVATE))
