"""Whether a gather is worth having. Its *waste* is the number of points that it tries for each that passes its guards.

d_X((s*i) % N)   gives   i = (N*q + j)/s, which tries s values of q for each one that divides

Linear guards and plain strides waste nothing, as lowering turns them into loop bounds and steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.ir.tensor.nodes import Expr, Index, Var, divisions, variables

# With a factor of 4 under `%` a gather takes up to 3 times as long as the scatter, and with 3 on two axes 25 times.
MOST_WASTE = 4
_MAX_DIVISIONS = 4  # in one subscript: the bounds of each quotient take proofs about all those inside it
_MAX_DIVISOR = 2**20  # its remainder becomes an index, and its multiples must not wrap


def tangled_axes(subscripts: Sequence[Expr], indices: Collection[str]) -> set[int]:
    """The axes with many or huge divisors, or whose divisions share indices with different ones of another axis."""
    divided: list[dict[tuple[Expr, ...], set[str]]] = []
    for subscript in subscripts:
        found = {node.operands: set(variables(node)).intersection(indices) for node in divisions(subscript)}
        divided.append({operands: names for operands, names in found.items() if names})
    tangled = {axis for axis, pairs in enumerate(divided) if not _are_few_and_small(pairs)}
    for a, b in itertools.combinations(set(range(len(divided))) - tangled, 2):
        only_a = [names for operands, names in divided[a].items() if operands not in divided[b]]
        only_b = [names for operands, names in divided[b].items() if operands not in divided[a]]
        if any(x & y and len(x | y) > 1 for x in only_a for y in only_b):
            tangled |= {a, b}
    return tangled


def _are_few_and_small(pairs: Collection[tuple[Expr, ...]]) -> bool:
    factors = (factor for _, divisor in pairs for factor in polynomial(divisor).terms.values())
    return len(pairs) <= _MAX_DIVISIONS and all(abs(factor) <= _MAX_DIVISOR for factor in factors)


@dataclass(frozen=True)
class Elimination:
    """`index` becomes `numerator / divisor`, for an axis of this `size`."""

    index: Index
    numerator: Polynomial
    divisor: Polynomial
    size: Expr
    left: Collection[str]
    summed: Collection[str]  # the indices that are not solved for
    dividends: Mapping[str, Polynomial]  # of each quotient in this axis's subscript, by its index

    @property
    def waste(self) -> float:
        """The points that are tried for each one that counts. Infinite if the sizes decide."""
        steps = {name: self.numerator.split(Var(name))[0] for name in variables(*self.numerator.atoms)}
        steps = {name: step for name, step in steps.items() if name in self.summed}
        is_bent = any(not self._is_linear(monomial) for monomial in self.numerator.terms)
        quotients = steps.keys() & self.dividends.keys()
        if len(quotients) > 1:  # one guard cannot bound both
            return math.inf
        if self.divisor.constant != 1 and self.dividends and not self._range_shrinks():
            if is_bent:
                return math.inf
            divided = variables(*[*self.dividends.values()][-1].atoms)
            if quotients or sum(name in self.summed for name in divided) > 1:
                return self.divisor.constant or math.inf
        # Every element then tries every value of the other indices, and few are in so short a range.
        jumps = any(not _is_small(step) for name, step in steps.items() if name not in quotients)
        return math.inf if (is_bent or (quotients and jumps)) and not self._spans_axis() else 1

    def _is_linear(self, monomial: tuple[Expr, ...]) -> bool:
        moving = [atom for atom in monomial if Polynomial.atom(atom).mentions([*self.summed, *self.left])]
        is_plain = len(moving) == 1 and isinstance(moving[0], Var)
        return is_plain or not any(name in self.summed for name in variables(*moving))

    def _range_shrinks(self) -> bool:
        """Whether the divisor is a stride that also shortens the range, as in a convolution."""
        divisors = [node.right for node in divisions(self.index.stop) if node.op == "/"]
        return not self.index.name.startswith("#") and self.divisor.expr in divisors

    def _spans_axis(self) -> bool:
        extent, size = polynomial(self.index.stop) - polynomial(self.index.start), polynomial(self.size)
        if extent.constant is not None and size.constant is not None:
            return extent.constant * MOST_WASTE >= size.constant
        return extent.mentions(variables(self.size))


def _is_small(step: Polynomial) -> bool:
    return step.constant is not None and abs(step.constant) <= MOST_WASTE
