"""Prove each subscript in bounds and each integer divisor nonzero, at known sizes.

    Y(i) +=! X(i + k) * W(k)                   ->  nothing left to check
    Y(i) +=! X(i + k) * W(k) where i in 0:N    ->  BoundsError: at i=6, k=2 the subscript is 8
    Y(i) = X(P(i))                             ->  one Check, for the kernel to run

The cheapest argument is tried first: intervals, then intervals under the guards, then isl.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.arith.intervals import Interval
from tcdsl.arith.knowledge import Knowledge
from tcdsl.arith.logic import FALSE
from tcdsl.arith.sizes import evaluate
from tcdsl.ir.tensor.nodes import Binary, Const, Def, Expr, Index, Read, Statement, Var, reads, variables, walk
from tcdsl.lower.bounds.faults import Fault, bad_division, bad_read, bad_write
from tcdsl.lower.bounds.paths import Path, find_paths, outside
from tcdsl.lower.common.conversions import Converter

# Questions put to isl for one def. Later ones are left to the kernel, which raises the same errors.
_MAX_QUERIES = 200
_COST_OF_A_HARD_QUERY = 50


@dataclass(frozen=True)
class IndexBox:
    """The indices that a check ranges over, with constant limits around each one's range."""

    indices: tuple[Index, ...]
    box: tuple[Interval, ...]


@dataclass(frozen=True)
class Check:
    """It is an error if `path` and `failure` hold at a point of `scope`. Expressions are lowered."""

    scope: IndexBox
    path: Expr
    failure: Expr
    value: Expr  # the subscript or divisor
    fault: Fault


Checks = tuple[tuple[Check, ...], ...]  # for each statement, inner reads first


@dataclass(frozen=True)
class _Obligation:
    node: Expr | None  # the read or division; None is the store
    value: Expr
    size: int | None  # None for a divisor
    fault: Callable[[], Fault]

    def follows_from(self, known: Knowledge) -> bool:
        if self.size is None:
            return known.is_nonzero(self.value)
        least, greatest = known.interval(self.value)
        return least >= 0 and greatest < self.size

    @property
    def failure(self) -> Expr:
        if self.size is None:
            return fold.binary("==", self.value, fold.zero(self.value.type))
        return outside(self.value, self.size)


def prove_bounds(definition: Def, sizes: Mapping[str, int]) -> Checks:
    """Raise a BoundsError or DivisionError that is certain; return the checks that only data can decide."""
    prover = _Prover(Converter(definition, sizes))
    return tuple(
        tuple(check for part in _parts(statement) for check in prover.prove(part))
        for statement in definition.statements
    )


def _parts(statement: Statement) -> Iterator[Statement]:
    """The statement, after its bounds that divide: each is evaluated under the earlier indices only."""
    for position, index in enumerate(statement.indices):
        for bound in (index.start, index.stop):
            if any(_is_division(node) for node in walk(bound)):
                earlier = statement.indices[:position]
                yield replace(statement, subscripts=(), indices=earlier, guards=(), value=bound)
    yield statement


def _is_division(node: Expr) -> bool:
    return isinstance(node, Binary) and node.op in ("/", "%") and node.type.is_integer


class _Prover:
    def __init__(self, converter: Converter) -> None:
        self._converter = converter
        self._queries = 0

    def prove(self, statement: Statement) -> Iterator[Check]:
        indices = tuple(map(self._converter.range, statement.indices))
        known = Knowledge.of_ranges(indices)
        box = {index.name: known.interval(Var(index.name)) for index in indices}
        if any(least > greatest for least, greatest in box.values()):
            return
        obligations = [each for each in self._obligations(statement) if not each.follows_from(known)]
        if not obligations:
            return
        wanted = {obligation.node for obligation in obligations}
        paths, store = find_paths(statement, self._converter, known, wanted.__contains__)
        maybe_empty = {
            index.name
            for position, index in enumerate(indices)
            if not Knowledge.of_ranges(indices[:position]).is_less(index.start, index.stop)
        }
        for obligation in obligations:
            path = store if obligation.node is None else paths[obligation.node]
            if path.condition is FALSE or obligation.follows_from(path.known):
                continue
            names = maybe_empty | indices_of(path.condition) | indices_of(obligation.value)
            scope = _scope(indices, box, names)
            if not self._settle(obligation, path, scope):
                yield Check(scope, path.condition, obligation.failure, obligation.value, obligation.fault())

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

    def _settle(self, obligation: _Obligation, path: Path, scope: IndexBox) -> bool:
        """Whether isl proves the obligation. If it finds a failing point instead, raise the error."""
        if self._queries >= _MAX_QUERIES or reads(obligation.value):
            return False
        self._queries += 1
        from tcdsl.arith.integer_sets import Answer, first_point

        condition = fold.both(path.condition, obligation.failure)
        for index in scope.indices:
            for op, bound in ((">=", index.start), ("<", index.stop)):
                if not isinstance(bound, Const):
                    condition = fold.both(fold.binary(op, Var(index.name), bound), condition)
        box = {index.name: limits for index, limits in zip(scope.indices, scope.box, strict=True)}
        point = first_point(box, condition, path.root.may_wrap)
        if point is Answer.TOO_HARD:
            self._queries += _COST_OF_A_HARD_QUERY
        if isinstance(point, Answer):
            return point is Answer.NOWHERE
        raise obligation.fault().error(point, int(evaluate(obligation.value, point)))


def _scope(indices: tuple[Index, ...], box: Mapping[str, Interval], names: set[str]) -> IndexBox:
    """The indices in `names`, and those that their bounds use."""
    needed = set(names)
    for index in reversed(indices):
        if index.name in needed:
            needed.update(variables(index.start, index.stop))
    kept = tuple(index for index in indices if index.name in needed)
    return IndexBox(kept, tuple(box[index.name] for index in kept))
