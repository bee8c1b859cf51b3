"""Prove each subscript in bounds and each integer divisor nonzero.

    Y(i) +=! X(i + k) * W(k)                   ->  nothing left to check
    Y(i) +=! X(i + k) * W(k) where i in 0:N    ->  BoundsError: at i=6, k=2 the subscript is 8
    Y(i) = X(P(i))                             ->  one Check, for the kernel to run
    Y(i) = X(i) where i in 0:M                 ->  with run-time sizes, the condition M <= N

The cheapest argument is tried first: intervals, then intervals under the guards, then isl.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tcdsl.arith import fold
from tcdsl.arith.affine import Ranges, form_of, indices_of, interval
from tcdsl.arith.extents import Extent, Size, has_sizes, is_at_most, is_nonnegative, limits
from tcdsl.arith.knowledge import Knowledge
from tcdsl.arith.logic import FALSE, conjunction
from tcdsl.arith.size_formulas import Sizes
from tcdsl.arith.sizes import evaluate
from tcdsl.ir.tensor.bodies import assigned_part, in_their_loops, over_all_turns
from tcdsl.ir.tensor.nodes import Binary, Const, Def, Expr, Index, Read, Statement, Var, reads, variables, walk
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.checks import Check, IndexBox
from tcdsl.lower.bounds.faults import Fault, bad_division, bad_read, bad_write
from tcdsl.lower.bounds.long_ranges import without_long_walks
from tcdsl.lower.bounds.paths import find_paths, outside
from tcdsl.lower.common.conversions import Converter
from tcdsl.lower.common.exactness import box_around, exactness

# Questions put to isl for one def. Later ones are left to the kernel, which raises the same errors.
_MAX_QUERIES = 200
_COST_OF_A_HARD_QUERY = 50


@dataclass(frozen=True)
class Unproved:
    checks: tuple[tuple[Check, ...], ...]  # for each statement, inner reads first; its loops' variables are indices
    conditions: tuple[Size, ...]  # on run-time sizes: a call is an error unless each is 0 or more


@dataclass(frozen=True)
class _Obligation:
    node: Expr | None  # the read or division; None is the store
    value: Expr
    size: Extent | None  # None for a divisor
    fault: Callable[[], Fault]

    def follows_from(self, known: Knowledge) -> bool:
        if self.size is None:
            return known.is_nonzero(self.value)
        least, greatest = known.interval(self.value)
        if isinstance(self.size, int):
            return least >= 0 and greatest < self.size
        match self.value:
            case Binary("%", _, divisor, Type.INDEX) if divisor is self.size:  # which has its own obligation
                return True
        return least >= 0 and known.is_less(self.value, self.size)

    def holds_in(self, box: Ranges) -> bool:
        """For a value whose arithmetic is exact."""
        if self.size is None:
            return False
        low, high = interval(form_of(self.value), box)
        return is_nonnegative(low) and is_at_most(high + 1, self.size)

    @property
    def failure(self) -> Expr:
        if self.size is None:
            return fold.binary("==", self.value, fold.zero(self.value.type))
        return outside(self.value, self.size)


def prove_bounds(definition: Def, sizes: Sizes) -> Unproved:
    """Raise a BoundsError or DivisionError that is certain; return what only data or run-time sizes can decide."""
    prover = _Prover(Converter(definition, sizes), any(isinstance(size, Size) for size in sizes.values()))
    checks = tuple(
        tuple(
            check
            for each in _accesses(statement)
            for part in _parts(over_all_turns(each, around))
            for check in prover.prove(part)
        )
        for statement, around in in_their_loops(definition.body)
    )
    return Unproved(checks, tuple(prover.conditions))


def _accesses(statement: Statement) -> Iterator[Statement]:
    """A reduction that assigns a slice writes there even where it has no terms."""
    if statement.keeps_rest:
        indices, guards = assigned_part(statement)
        yield replace(statement, indices=indices, guards=guards, value=fold.number(0))
    yield statement


def _parts(statement: Statement) -> Iterator[Statement]:
    """The statement, after its bounds that divide or read: each is evaluated under the earlier indices only."""
    for position, index in enumerate(statement.indices):
        for bound in (index.start, index.stop):
            if any(_is_division(node) or isinstance(node, Read) for node in walk(bound)):
                earlier = statement.indices[:position]
                yield replace(statement, subscripts=(), indices=earlier, guards=(), value=bound)
    yield statement


def _is_division(node: Expr) -> bool:
    return isinstance(node, Binary) and node.op in ("/", "%") and node.type.is_integer


class _Prover:
    def __init__(self, converter: Converter, is_general: bool) -> None:
        self._converter, self._is_general = converter, is_general  # whether some sizes are run-time ones
        self.conditions: list[Size] = []
        self._queries = 0

    def prove(self, statement: Statement) -> Iterator[Check]:
        indices = tuple(map(self._converter.range, statement.indices))
        known = Knowledge.of_ranges(indices)
        box: Ranges = {index.name: known.interval(Var(index.name)) for index in indices}
        if any(is_at_most(last + 1, first) for first, last in box.values()):
            return
        obligations = [each for each in self._obligations(statement) if not each.follows_from(known)]
        if obligations and self._is_general:
            large = exactness(self._converter.statement(statement)).large
            if large.isdisjoint(walk(*(bound for index in indices for bound in (index.start, index.stop)))):
                box = box_around(indices)
                obligations = [o for o in obligations if not (large.isdisjoint(walk(o.value)) and o.holds_in(box))]
        if not obligations:
            return
        wanted = {obligation.node for obligation in obligations}
        paths, store = find_paths(statement, self._converter, known, wanted.__contains__)
        maybe_empty = {
            index.name
            for position, index in enumerate(indices)
            if not Knowledge.of_ranges(indices[:position]).is_less(index.start, index.stop)
        }
        # An error names the indices of its scope. So one that only sizes can empty stays out, as at fixed sizes.
        by_sizes = [
            i
            for i in indices
            if i.name in maybe_empty and not variables(i.start, i.stop) and has_sizes(i.start, i.stop)
        ]
        maybe_empty -= {index.name for index in by_sizes}
        for obligation in obligations:
            path = store if obligation.node is None else paths[obligation.node]
            if path.condition is FALSE or obligation.follows_from(path.known):
                continue
            names = maybe_empty | indices_of(path.condition) | indices_of(obligation.value)
            scope = _scope(indices, box, names)
            others = [fold.binary("<", index.start, index.stop) for index in by_sizes if index not in scope.indices]
            reached = conjunction([*others, path.condition])
            if not self._settle(obligation, reached, known, scope):
                check = Check(scope, reached, obligation.failure, obligation.value, obligation.fault())
                yield from without_long_walks(check)

    def _obligations(self, statement: Statement) -> Iterator[_Obligation]:
        converter = self._converter
        for node in walk(*statement.guards, *statement.subscripts, statement.value):
            if isinstance(node, Read):
                for axis, size in enumerate(converter.shapes[node.tensor]):
                    fault = partial(bad_read, statement, node, axis, size)
                    yield _Obligation(node, converter.subscript(node.subscripts[axis]), size, fault)
            elif isinstance(node, Binary) and _is_division(node):
                divisor = converter.operand(node.right, node.type)
                yield _Obligation(node, divisor, None, partial(bad_division, statement, node))
        for axis, subscript in enumerate(statement.subscripts):
            size = converter.shapes[statement.target][axis]
            fault = partial(bad_write, statement, axis, size)
            yield _Obligation(None, converter.subscript(subscript), size, fault)

    def _settle(self, obligation: _Obligation, reached: Expr, known: Knowledge, scope: IndexBox) -> bool:
        """Whether isl proves the obligation, or turns it into a condition. If it is sure to fail, raise the error."""
        if self._queries >= _MAX_QUERIES or reads(obligation.value):
            return False
        self._queries += 1
        from tcdsl.arith.integer_sets import Answer, first_point, holding_sizes

        condition = fold.both(reached, obligation.failure)
        for index in scope.indices:
            for op, bound in ((">=", index.start), ("<", index.stop)):
                if not isinstance(bound, Const):
                    condition = fold.both(fold.binary(op, Var(index.name), bound), condition)
        box = {index.name: limits(ends) for index, ends in zip(scope.indices, scope.box, strict=True)}
        found = (holding_sizes if has_sizes(condition) else first_point)(box, condition, known.may_wrap)
        if found is Answer.TOO_HARD:
            self._queries += _COST_OF_A_HARD_QUERY
        if isinstance(found, Answer):
            return found is Answer.NOWHERE
        if isinstance(found, dict):
            raise obligation.fault().error(found, int(evaluate(obligation.value, found)))
        if isinstance(allowed := -found, Size):
            self.conditions.append(allowed)
        return isinstance(allowed, Size)  # what fails at every size is left to the kernel, which knows the sizes


def _scope(indices: tuple[Index, ...], box: Ranges, names: set[str]) -> IndexBox:
    """The indices in `names`, and those that their bounds use."""
    needed = set(names)
    for index in reversed(indices):
        if index.name in needed:
            needed.update(variables(index.start, index.stop))
    kept = tuple(index for index in indices if index.name in needed)
    return IndexBox(kept, tuple(box[index.name] for index in kept))
