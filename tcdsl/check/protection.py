"""Which subscripts of a statement count in range inference.

One that holds data does not. Nor does a *protected* one, which stands under a condition on its indices.

i + k < N ? X(i + k) * W(k) : 0   ->   W's k counts; X's i + k is protected by the condition
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.ir.tensor.nodes import COMPARISONS, Binary, Expr, Padded, Read, Select, Unary, Var, walk

Names = frozenset[str]


@dataclass(frozen=True)
class Use:
    """One subscript of a read, and the indices in it."""

    read: Read | Padded
    axis: int
    indices: Names

    @property
    def subscript(self) -> Expr:
        return self.read.subscripts[self.axis]


def counted_uses(
    guards: Sequence[Expr], guarded: Sequence[Expr], unguarded: Sequence[Expr], indices: Collection[str]
) -> list[Use]:
    """The subscripts that count. Those of a Padded are bare, and count only as a last resort."""
    return list(_Statement(guards, guarded, unguarded, indices).uses())


class _Statement:
    def __init__(
        self,
        guards: Sequence[Expr],
        guarded: Sequence[Expr],
        unguarded: Sequence[Expr],
        indices: Collection[str],
    ) -> None:
        self.guards, self.guarded, self.unguarded = guards, guarded, unguarded
        self.nodes = list(walk(*guarded, *guards, *unguarded))
        self.indices: dict[Expr, Names] = {}  # those outside of reads
        self.reading: set[Expr] = set()
        self.limited: dict[tuple[Expr, bool], Names] = {}
        conditions = list(guards)
        for node in self.nodes:
            names: Names = frozenset()
            if isinstance(node, Read | Padded):
                self.reading.add(node)
            elif isinstance(node, Var):
                names = frozenset([node.name]) if node.name in indices else names
            else:
                names = names.union(*[self.indices[operand] for operand in node.operands])
                if not self.reading.isdisjoint(node.operands):
                    self.reading.add(node)
                if isinstance(node, Select) or (isinstance(node, Binary) and node.op in ("&&", "||")):
                    conditions.append(node.operands[0])
            self.indices[node] = names
        self.compared: Names = frozenset().union(*[self.indices[condition] for condition in conditions])

    def uses(self) -> Iterator[Use]:
        exposed: dict[tuple[Names, bool], set[Expr]] = {}
        for read in self.nodes:
            if not isinstance(read, Read | Padded):
                continue
            for axis, subscript in enumerate(read.subscripts):
                names, bare = self.indices[subscript], isinstance(subscript, Var)
                if not names or subscript in self.reading or (isinstance(read, Padded) and not bare):
                    continue
                if compared := names & self.compared:
                    if (compared, bare) not in exposed:
                        exposed[compared, bare] = self._exposed(compared, bare)
                    if read not in exposed[compared, bare]:
                        continue
                yield Use(read, axis, names)

    def _exposed(self, names: Names, bare: bool) -> set[Expr]:
        """The nodes that stand somewhere under no condition which protects a subscript of `names`."""

        def protects(condition: Expr, holds: bool) -> bool:
            return not names.isdisjoint(self._limited(condition, holds) if bare else self.indices[condition])

        def exposed_operands(node: Expr) -> Sequence[Expr]:
            match node:
                case Select(condition, then, otherwise):
                    arms = [(then, True), (otherwise, False)]
                case Binary("&&" | "||" as op, condition, right):
                    arms = [(right, op == "&&")]
                case _:
                    return node.operands
            return [condition, *(arm for arm, holds in arms if not protects(condition, holds))]

        roots = list(self.unguarded)
        for guard in self.guards:
            roots.append(guard)
            if protects(guard, True):
                break
        else:
            roots += self.guarded
        return set(walk(*roots, into=exposed_operands))

    def _limited(self, condition: Expr, holds: bool) -> Names:
        """The indices that have a static upper bound wherever `condition` is `holds`."""
        if (condition, holds) not in self.limited:
            names: Names = frozenset()
            match condition:
                case Unary("!", operand):
                    names = self._limited(operand, not holds)
                case Binary("&&" | "||" as op, left, right):
                    a, b = self._limited(left, holds), self._limited(right, holds)
                    names = a | b if holds == (op == "&&") else a & b
                case Binary(op, left, right) if op in COMPARISONS and condition not in self.reading:
                    if len(self.indices[condition]) == 1:
                        direction = slope(polynomial(left) - polynomial(right), self.indices[condition])
                        rising = (direction > 0) == holds
                        bounding = ("==" if holds else "!=", *(("<", "<=") if rising else (">", ">=")))
                        names = self.indices[condition] if direction and op in bounding else names
            self.limited[condition, holds] = names
        return self.limited[condition, holds]


@functools.lru_cache(maxsize=1024)  # lets share their quotients
def slope(value: Polynomial, index: Names) -> int:
    """1 if `value` rises with the index, -1 if it falls, else 0. Strides and divisors count as positive."""
    signs = set()
    for monomial, factor in value.terms.items():
        for atom in monomial:
            if Polynomial.atom(atom).mentions(index):
                inner = int(isinstance(atom, Var))
                if isinstance(atom, Binary) and atom.op == "/" and not polynomial(atom.right).mentions(index):
                    inner = slope(polynomial(atom.left), index)
                signs.add(inner if factor > 0 else -inner)
    return signs.pop() if len(signs) == 1 else 0
