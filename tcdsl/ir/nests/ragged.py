"""Guards that compare an index with data, and what they mean for the order of a nest's loops.

    i in 0:N, e in 0:E, if Start(i) <= e < Start(i + 1)      ->      e has the *row* index i, whose loop goes outside

Such an index is *ragged* if no array has an axis for it beside those for its rows. Its extent then says nothing of
the work, as N x E does not, and no schedule may cut it into blocks or make room for it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tcdsl.arith.affine import Form, coefficients, expr_of, hidden_indices
from tcdsl.arith.extents import Size, Turn
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Binary, Expr, Padded, Read, Select, Var, reads, walk

LANE = "@lane"  # the threads of a GPU that share a ragged left index. No tile spans them
LONG_ROW = 256  # points. With shorter rows, one pass along a whole array is quicker than a loop for each row


def reads_data(*roots: Expr) -> bool:
    return any(isinstance(node, Read | Padded | Element) for node in walk(*roots))


def is_from_data(form: Form) -> bool:
    return reads_data(*(atom for atom in form.terms if not isinstance(atom, Var)))


def bounded_by_data(guard: Form) -> list[str]:
    """The indices whose loops a guard from data could bound."""
    hidden = hidden_indices(guard)
    return [index for index in coefficients(guard) if index not in hidden] if is_from_data(guard) else []


def rows_of(guards: Iterable[Form], indices: Iterable[str]) -> frozenset[str]:
    """The indices that choose the data that bound these."""
    own = set(indices)
    return frozenset().union(*(hidden_indices(g) for g in guards if not own.isdisjoint(bounded_by_data(g))))


def turns_of(guards: Iterable[Form]) -> set[Turn]:
    """The loops' variables that choose the data."""
    sizes = [node for guard in guards for read in reads(expr_of(guard)) for node in walk(read)]
    return {turn for size in sizes if isinstance(size, Size) for turn in size.turns}


def rows_first(order: Sequence[str], guards: Sequence[Form]) -> tuple[str, ...]:
    """The same order, except that each index has its rows before it. Of two that bound each other, one cannot."""
    rows = {index: rows_of(guards, [index]) for index in order}

    def before(node: Expr) -> list[Expr]:
        return [Var(index) for index in order if isinstance(node, Var) and index in rows[node.name]]

    return tuple(node.name for node in walk(*map(Var, order), into=before) if isinstance(node, Var))


def always_evaluated(*roots: Expr) -> list[Expr]:
    """The nodes that no condition inside the roots can leave unused."""

    def eager(node: Expr) -> Sequence[Expr]:
        match node:
            case Select(first) | Binary("&&" | "||", first):
                return [first]
            case Padded(_, subscripts):
                return subscripts
        return node.operands

    return list(walk(*roots, into=eager))
