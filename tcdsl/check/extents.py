"""Which of an index's extents really differ, for the warning that the smaller wins.

distinct_extents([H, G*(H / G)])   ->   [H], since a division of sizes is meant to be exact
distinct_extents([min(H, 2*G), H])   ->   [H], since the statement that took the minimum has settled that
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.ir.tensor.nodes import Binary, Call


def distinct_extents(extents: Iterable[Polynomial]) -> list[Polynomial]:
    found: dict[frozenset[Polynomial], Polynomial] = {}
    for extent in extents:
        found.setdefault(frozenset(map(_if_exact, _choices(extent))), extent)
    return [extent for choices, extent in found.items() if not any(other < choices for other in found)]


def _choices(extent: Polynomial) -> Iterator[Polynomial]:
    """The values of which `extent` is the least."""
    match extent.expr:
        case Call("min", arguments):
            for argument in arguments:
                yield from _choices(polynomial(argument))
        case _:
            yield extent


def _if_exact(extent: Polynomial) -> Polynomial:
    for atom in extent.atoms:
        if isinstance(atom, Binary) and atom.op == "/":
            (factor, rest), divisor = extent.split(atom), polynomial(atom.right)
            if not (factor % divisor).terms:
                extent = rest + factor // divisor * polynomial(atom.left)
            elif polynomial(atom.left).constant == -1:  # from rounding up, as `h*G / H` has it
                extent = rest - factor
    return extent
