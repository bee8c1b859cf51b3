"""A sum of complex products as one real contraction, which the schedulers tile as they do any other.

The four real products of a term need one array that is twice as large as its complex one. Either an operand is
*expanded* to a 2 x 2 matrix for each element, while the other is *streamed* as it is; or the four totals are kept
*apart* until the end. For C(i, j) +=! A(i, k) * B(k, j):

expanded    E(k, q, j, p) = part p of B(k, j) * 1j^q        C(i, j, p) +=! A(i, k, q) * E(k, q, j, p)
apart       T(i, p, j, q) +=! A(i, k, p) * B(k, j, q)       C(i, j) = complex(T00 - T11, T01 + T10)

In both, each part stands beside an index with which `flatten` joins it, so that vectors hold whole numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.arith.logic import split_guards
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.nodes import Binary, Call, Expr, Index, Read, Statement, Var, reads
from tcdsl.lower.complex.expressions import IMAGINARY, REAL
from tcdsl.lower.complex.factors import addends, as_read, product_of
from tcdsl.lower.complex.functions import Pair
from tcdsl.lower.complex.geometry import Geometry
from tcdsl.lower.complex.terms import Term, where
from tcdsl.lower.complex.writer import Writer, part_indices, part_of
from tcdsl.transforms.running.match import taken_arm

# Costs of an element of the further array. On Zen 3, square products of 64 were 8% faster expanded, and those of 256
# and more 4 to 14% faster apart: an expanded operand that leaves the cache is packed once more.
_APART_COST = 1.25
_PACKED_COST = 2
_PACKED_ELEMENTS = 1 << 14


def summed(statement: Statement, writer: Writer) -> list[Statement]:
    """For any sum. Each addend that is a contraction gets a statement of its own, if the target can hold the total."""
    statement = _guarded(statement)
    is_rounded = statement.value.type is not writer.declared[statement.target].type
    terms = [statement.value] if is_rounded or statement.target in statement.tensors_read else addends(statement.value)
    later = replace(statement, reset=False, keeps_rest=False)
    parts = [_guarded(replace(later if number else statement, value=term)) for number, term in enumerate(terms)]
    contracted = [_contracted(part, writer) for part in parts]
    if not any(contracted):
        return [writer.plain(statement)]
    return [step for part, steps in zip(parts, contracted, strict=True) for step in steps or [writer.plain(part)]]


def _contracted(statement: Statement, writer: Writer) -> list[Statement]:
    """None at all, if the term is best computed as it stands."""
    match statement.value:
        case _ if reads(*statement.bounds):
            return []
        case Call("real" | "imag" as name, (number,)):
            return _Contraction(statement, number, REAL if name == "real" else IMAGINARY, writer).statements()
        case number if number.type.is_complex:
            return _Contraction(statement, number, None, writer).statements()
    return []


def _guarded(statement: Statement) -> Statement:
    """A choice between a complex term and 0 becomes a guard. No later pass would find it in the choice of a part."""
    if statement.keeps_rest or not statement.value.type.is_complex:
        return statement
    term, chosen = taken_arm(statement)
    return replace(statement, guards=(*statement.guards, *split_guards(*chosen)), value=term)


class _Contraction:
    def __init__(self, statement: Statement, term: Expr, part: Expr | None, writer: Writer) -> None:
        """`part` is the only one of `term` that is wanted."""
        self.statement, self.part, self.writer = statement, part, writer
        self.domain = writer.domain(statement)
        self.geometry = Geometry(self.domain, writer.declared)
        product = product_of(term)
        self.numbers = self._grouped(product.numbers)
        self.scales = [(op, writer.parts.real(scale)) for op, scale in product.scales]
        self.earlier: list[Statement] = []

    def statements(self) -> list[Statement]:
        numbers, geometry = self.numbers, self.geometry
        if len(numbers) < 2 or not all(as_read(x) or geometry.is_worth_storing(indices_of(x)) for x in numbers):
            return []
        costs = {place: self._expansion_cost(place) for place in range(len(numbers))}
        streamed = max(costs, key=lambda place: (costs[place], not geometry.runs_along_the_target(numbers[place])))
        expanding = sum(cost for place, cost in costs.items() if place != streamed)
        if self._apart_cost() < expanding:
            last = self._apart(*sorted(numbers, key=geometry.runs_along_the_target))
        elif expanding < math.inf:
            last = self._expanded(numbers[streamed], [*numbers[:streamed], *numbers[streamed + 1 :]])
        else:
            return []
        return [*self.earlier, last]

    def _grouped(self, numbers: Sequence[Expr]) -> list[Expr]:
        """Each factor joins the smallest that has all its indices, unless that is one to stream."""
        geometry, groups = self.geometry, list[Expr]()
        for number in sorted(numbers, key=lambda number: -geometry.count(indices_of(number))):
            own = indices_of(number)
            hosts = [
                place
                for place, indices in enumerate(map(indices_of, groups))
                if own <= indices and (geometry.is_worth_storing(indices) or (own == indices and len(numbers) > 2))
            ]
            if hosts:
                groups[hosts[-1]] = Binary("*", groups[hosts[-1]], number, number.type)
            else:
                groups.append(number)
        return groups

    def _expansion_cost(self, place: int) -> float:
        """Vectors hold whole numbers if lanes run along the target in this operand, or along the sum in another."""
        geometry, others = self.geometry, [*self.numbers]
        number = others.pop(place)
        if not geometry.is_worth_storing(indices_of(number)):
            return math.inf
        count = geometry.count(indices_of(number))
        is_dense = geometry.runs_along_the_target(number) or any(map(geometry.runs_along_the_sum, others))
        shuffled = 0 if is_dense else max(geometry.count(indices_of(other)) for other in others)
        return count * (_PACKED_COST if count > _PACKED_ELEMENTS else 1) + shuffled

    def _apart_cost(self) -> float:
        geometry = self.geometry
        if len(self.numbers) != 2 or not geometry.has_box_of_totals() or not geometry.is_worth_storing(geometry.left):
            return math.inf
        largest = indices_of(self.numbers[0])
        is_dense = geometry.is_reused(largest) or not geometry.runs_along_the_sum(self.numbers[0])
        return _APART_COST * geometry.count(geometry.left) + (0 if is_dense else geometry.count(largest))

    def _array(self, axes: Sequence[str | Index], like: Expr) -> tuple[Read, tuple[Index, ...]]:
        """An element of a new array, and its indices. An axis is one of the statement's indices, or a part."""
        box = dict((axis, self.geometry.box[axis]) if isinstance(axis, str) else (axis.name, (0, 1)) for axis in axes)
        cell, indices = self.writer.new_array(self.statement.target, like.type, box)
        self.writer.keep_order(cell.tensor)
        return cell, indices

    def _stored(self, axes: Sequence[str | Index], value: Expr) -> Read:
        cell, indices = self._array(axes, value)
        self.earlier.append(Statement(cell.tensor, cell.subscripts, None, False, indices, (), value))
        return cell

    def _element(self, number: Expr, part: Index) -> tuple[Expr, bool]:
        """One part of a factor as a read, and whether the factor is the conjugate of what is read."""
        read, is_conjugate = as_read(number) or (number, False)
        value = part_of(self.writer.parts.pair(read), Var(part.name))
        return value if as_read(number) else self._stored([*self.geometry.order(number), part], value), is_conjugate

    def _sum(self, product: Expr, left: Sequence[Index], reduced: Sequence[Index]) -> Statement:
        for op, scale in self.scales:
            product = Binary(op, product, scale, product.type)
        return replace(self.domain, indices=(*left, *self.domain.indices, *reduced), value=product)

    def _expanded(self, streamed: Expr, others: Sequence[Expr]) -> Statement:
        """Each matrix takes one part of the product so far, and gives one of the next."""
        *inner, last = parts = part_indices(self.statement, len(others) + 1)
        product, is_conjugate = self._element(streamed, parts[0])
        for number, taken, given in zip(others, inner, parts[1:], strict=True):
            wanted = self.part if self.part and given is last else Var(given.name)
            pair = self.writer.parts.pair(number)
            turned = Pair(pair.im, -pair.re) if is_conjugate else Pair(-pair.im, pair.re)
            is_real = Term(fold.binary("==", Var(taken.name), REAL))
            entry = where(is_real, Term(part_of(pair, wanted)), Term(part_of(turned, wanted))).expr
            axes = self._matrix_axes(number, streamed, taken, [given] if isinstance(wanted, Var) else [])
            product, is_conjugate = Binary("*", product, self._stored(axes, entry), product.type), False
        if self.part:
            return self._sum(product, [], inner)
        self.writer.keep_order(self.statement.target)
        return replace(self._sum(product, [last], inner), subscripts=(*self.domain.subscripts, Var(last.name)))

    def _matrix_axes(self, number: Expr, streamed: Expr, taken: Index, given: Sequence[Index]) -> list[str | Index]:
        geometry, own = self.geometry, indices_of(number)
        left = [index for index in geometry.target_order if index in own]
        reduced = [index for index in geometry.order(streamed, number) if index in own - geometry.left]
        is_read_once = not geometry.is_reused(indices_of(streamed))
        if geometry.runs_along_the_target(number) and not (is_read_once and geometry.runs_along_the_sum(streamed)):
            return [*left[:-1], *reduced, taken, *left[-1:], *given]
        return [*left, *given, *reduced, taken]

    def _apart(self, first: Expr, second: Expr) -> Statement:
        geometry = self.geometry
        rows, columns = parts = part_indices(self.statement, 2)
        (a, is_a_conjugate), (b, is_b_conjugate) = self._element(first, rows), self._element(second, columns)
        outer = [index for index in geometry.target_order if index in indices_of(first)]
        inner = [index for index in geometry.order(second) if index in geometry.left and index not in outer]
        rest = [index for index in geometry.target_order if index not in (*outer, *inner)]
        cell, _ = self._array([*rest, *outer, rows, *inner, columns], a)
        totals = replace(self._sum(Binary("*", a, b, a.type), parts, []), reset=True, keeps_rest=False)
        self.earlier.append(replace(totals, target=cell.tensor, subscripts=cell.subscripts))

        def total(row: bool, column: bool) -> Term:
            at: dict[Expr, Expr] = {Var(rows.name): fold.number(int(row)), Var(columns.name): fold.number(int(column))}
            value = Term(cell.with_operands([at.get(subscript, subscript) for subscript in cell.subscripts]))
            return -value if (row and is_a_conjugate) != (column and is_b_conjugate) else value

        result = Pair(total(False, False) - total(True, True), total(False, True) + total(True, False))
        indices, guards = assigned_part(self.statement)
        each = replace(self.statement, indices=indices, guards=guards)
        if self.part:
            return replace(self.writer.domain(each), value=part_of(result, self.part))
        return self.writer.both_parts(each, result)
