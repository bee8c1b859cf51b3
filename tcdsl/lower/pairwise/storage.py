"""Which values of a pair are stored for a block, and in which trips along the columns they are wanted.

    max of S      sum of exp(S - M)      sum of exp(S - M) * V      ->      S and exp(S - M) are stored

A *trip* goes through all the columns of a block of rows. A term that needs a row's result waits for a later trip.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from tcdsl.arith.affine import indices_of
from tcdsl.ir.nests.cost import own_cost
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Cast, Expr, Read, Var, reads, walk
from tcdsl.ir.types import Type
from tcdsl.lower.pairwise.region import Kind, Region

_MIN_SHARED_COST = 4  # a store and two loads
_MAX_EPILOGUE_COST = 10  # more would push a tile's totals out of the registers


def trips_of(region: Region) -> tuple[dict[str, int], dict[str, int]]:
    """The trip in which each member takes its terms, and that after which each result of a row is known."""
    taken: dict[str, int] = {}
    known: dict[str, int] = {}

    def first_with(*roots: Expr) -> int:
        names = [read.tensor for read in reads(*roots)]
        return max([0, *(known[name] + 1 if name in known else taken.get(name, 0) for name in names)])

    for member in region.members:
        nest, name = member.nest, member.nest.written
        if member.kind is not Kind.ROW:
            taken[name] = first_with(*(nest.inputs if member.kind is Kind.PAIR else (*terms_of(nest), nest.taken)))
        if member.kind in (Kind.ACROSS, Kind.ROW):
            results = [known[read.tensor] for read in reads(*nest.inputs) if read.tensor in known]
            known[name] = max([taken.get(name, 0), *results])
    return taken, known


def terms_of(nest: Nest) -> tuple[Expr, Expr]:
    return nest.value if nest.reduction else nest.result_with(nest.value), nest.condition


class Storage:
    """For some nests that reduce or store pairs: `stored` has the values to keep, each after those that it uses.

    A table is one of them, unless it is in `epilogues`: then its reduction stores the one value that uses it.
    """

    def __init__(self, region: Region, sinks: Sequence[Nest]) -> None:
        self.region = region
        self.tables = {member.nest.target: member.nest for member in region.of_kind(Kind.PAIR)}
        self._roots = [(nest.written, root) for nest in sinks for root in terms_of(nest)]
        self._order = list(walk(*(root for _, root in self._roots), into=self._parts))
        operands = {part for nest in [*sinks, *self.tables.values()] for part in self._operands(nest)}
        needed = operands | self.tables.keys() | {*filter(self._is_transposed, self._order)}
        users = self._users(lambda node, count: node in needed or (count > 1 and self._is_storable(node)))
        kept: dict[Expr, None] = {}
        for node in self._order:
            if node in needed or (
                len(users[node]) > 1 and self._is_storable(node) and self._is_worth_keeping(node, kept)
            ):
                kept[node] = None
        self.epilogues: dict[Expr, Expr] = {}  # the table that a value is stored in place of
        users = self._users(lambda node, _: node in kept)
        for table in [node for node in kept if node in self.tables]:
            match [*users[table]]:
                case [Expr() as user] if user not in (*self.tables, *self.epilogues):
                    if self._cost(user, kept) <= _MAX_EPILOGUE_COST:
                        self.epilogues[user] = table
                        del kept[table]
        self.stored = list(kept)
        self._kept = kept

    def _parts(self, node: Expr) -> Sequence[Expr]:
        if nest := self.tables.get(node):  # type: ignore[call-overload]
            return [nest.value, nest.condition, nest.result]
        return () if isinstance(node, Total) else node.operands

    def _is_storable(self, node: Expr) -> bool:
        is_a_number = node.type.stored is node.type and node.type not in (Type.INDEX, Type.BOOL)
        return is_a_number and self.region.is_pairwise(node) and not any(isinstance(n, Total) for n in walk(node))

    def _is_transposed(self, node: Expr) -> bool:
        """Whether it is an argument's value for the pair. That lies along the columns, and a map turns it best."""
        read = node.operand if isinstance(node, Cast) else node
        is_a_pair = isinstance(read, Read) and Var(self.region.row) in read.subscripts and self._is_storable(node)
        return is_a_pair and node.type.bits >= 32

    def _operands(self, nest: Nest) -> Iterator[Expr]:
        """The values of a pair that the nest uses at many points."""
        for node in walk(nest.value):
            if not indices_of(node) <= self.region.extents.keys():
                yield from filter(self._is_storable, node.operands)

    def _users(self, is_kept: Callable[[Expr, int], bool]) -> Mapping[Expr, set[Expr | str]]:
        """The nests and kept values that compute or read each node. `is_kept` is told how many these are."""
        users: dict[Expr, set[Expr | str]] = defaultdict(set)
        for name, root in self._roots:
            users[root].add(name)
        for node in reversed(self._order):
            for part in self._parts(node):
                users[part] |= {node} if is_kept(node, len(users[node])) else users[node]
        return users

    def _own_nodes(self, value: Expr, kept: Collection[Expr]) -> list[Expr]:
        return list(walk(value, into=lambda node: self._parts(node) if node is value or node not in kept else ()))

    def _cost(self, value: Expr, kept: Collection[Expr]) -> int:
        nodes = (node for node in self._own_nodes(value, kept) if node is value or node not in kept)
        return sum(
            own_cost(node) for node in nodes if node.type is not Type.INDEX and not self.region.is_one_sided(node)
        )

    def _is_worth_keeping(self, value: Expr, kept: Collection[Expr]) -> bool:
        """As a table's epilogue it costs no store."""
        return (
            any(node in self.tables for node in self._own_nodes(value, kept))
            or self._cost(value, kept) >= _MIN_SHARED_COST
        )

    def used_by(self, *roots: Expr) -> list[Expr]:
        """The stored values that these read directly."""
        nodes = walk(*roots, into=lambda node: () if node in self._kept else self._parts(node))
        return [node for node in nodes if node in self._kept]

    def sources_of(self, value: Expr) -> list[Expr]:
        return self.used_by(*self._parts(value))
