"""The sizes that never stand alone among a def's inputs, each solved from a dimension that is linear in it.

int(N + 1) Start, float(2*D + N) X   ->   N = Start.0 - 1, and then D = (X.0 - N) / 2
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tcdsl.arith.polynomials import linear, polynomial
from tcdsl.ir.tensor.nodes import Expr, Parameter, Var, variables
from tcdsl.ir.types import Type


class SolvedSize(NamedTuple):
    """Dimension `axis` of `parameter` is `factor*name + rest`. Those two use only sizes that are known before."""

    name: str
    parameter: Parameter
    axis: int
    factor: Expr
    rest: Expr

    @property
    def formula(self) -> Expr:
        """The size, rounded down, where its own name stands for the length of the dimension."""
        return ((polynomial(Var(self.name)) - polynomial(self.rest)) // polynomial(self.factor)).expr


def solved_sizes(parameters: Sequence[Parameter]) -> list[SolvedSize]:
    """In an order in which they can be computed. A size that cannot be solved is left out."""
    dims = [(parameter, axis, dim) for parameter in parameters for axis, dim in enumerate(parameter.shape)]
    known = {dim.name for *_, dim in dims if isinstance(dim, Var)} | {p.name for p in parameters if p.static}
    solved: list[SolvedSize] = []
    while True:
        found = []
        for parameter, axis, dim in dims:
            unknown = [name for name in variables(dim) if name not in known] if dim.operands else []
            if len(unknown) == 1 and dim.type is Type.INDEX and (form := linear(dim, unknown[0])) and form[0].terms:
                found.append(SolvedSize(unknown[0], parameter, axis, form[0].expr, form[1].expr))
        if not found:
            return solved
        # A factor that is a size may be 0, and then says nothing, so constant ones go first.
        for size in [size for size in found if not variables(size.factor)] or found[:1]:
            if size.name not in known:
                known.add(size.name)
                solved.append(size)
