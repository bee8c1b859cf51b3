"""From a checked Def to the Concrete program of one call.

    sizes = bind_sizes(f, {"X": (8,), "P": (3,)}, {})
    specialise(f, sizes, {"X": (1,), "P": (1,), "Y": (1,)}, prove_bounds(f, sizes))

Each statement is lowered by `conversions`, and follows the scans and Aborts of its run-time checks. A check of data
that a loop leaves alone comes before that loop, for all its turns at once. Complex numbers become pairs of reals last,
so that the checks speak of the subscripts that the user wrote.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.extents import Extent, Size, as_expr, is_at_most, new_turn, over_turns, size_of
from tcdsl.arith.size_formulas import Sizes, extent_of, size_conditions
from tcdsl.arith.sizes import all_tensors, updated_outputs
from tcdsl.ir.concrete.program import Abort, Array, Concrete, Order, Repeat, Role, row_major
from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.nodes import Body, Def, Index, Loop, Statement, reads, statements_in, substitute
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.checks import Check, IndexBox
from tcdsl.lower.bounds.data_ranges import confined
from tcdsl.lower.bounds.faults import Site
from tcdsl.lower.bounds.proof import Unproved
from tcdsl.lower.bounds.runtime_checks import group_checks, scan
from tcdsl.lower.common.conversions import Converter
from tcdsl.lower.common.exactness import exactness
from tcdsl.lower.common.whole_box import whole_box
from tcdsl.lower.complex.split import split_complex
from tcdsl.lower.specialise.cancelling import with_sizes_cancelled
from tcdsl.lower.specialise.wrapping import with_exact_indices

_Step = Statement | Abort | Repeat[Statement]


def specialise(
    definition: Def, sizes: Sizes, strides: Mapping[str, tuple[Extent, ...]], unproved: Unproved
) -> Concrete:
    """An argument that `strides` leaves out is row-major."""
    shapes = Converter(definition, sizes).shapes
    roles = {parameter.name: Role.INPUT for parameter in definition.parameters if not parameter.static}
    roles |= dict.fromkeys(definition.outputs, Role.OUTPUT)
    roles |= dict.fromkeys(updated_outputs(definition), Role.UPDATED)
    arrays = {}
    for tensor in all_tensors(definition):
        name, shape = tensor.name, shapes[tensor.name]
        if name in roles:
            layout = tuple(strides[name]) if name in strides else row_major(shape)
            arrays[name] = Array(name, tensor.type, shape, roles[name], layout)
        elif name in definition.tensors:
            arrays[name] = Array(name, tensor.type, shape, Role.TEMPORARY)
    writer = _Writer(definition, sizes, arrays, unproved)
    steps = writer.all_steps()
    conditions = tuple(dict.fromkeys(writer.conditions))
    return split_complex(Concrete(definition.name, arrays, tuple(roles), steps, tuple(writer.sites), conditions))


class _Writer:
    """`turns` has the values of the enclosing loops' variables. Statements are known by their numbers in the text."""

    def __init__(self, definition: Def, sizes: Sizes, arrays: dict[str, Array], unproved: Unproved) -> None:
        self.definition, self.sizes, self.arrays = definition, sizes, arrays
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.is_fixed = all(isinstance(size, int) for size in sizes.values())
        self.conditions = [*([] if self.is_fixed else size_conditions(definition, sizes)), *unproved.conditions]
        self.pending = [list(checks) for checks in unproved.checks]
        self.sites: list[Site] = []
        self.free_names = _free_names(definition)
        self.written = {name for name, array in arrays.items() if array.role in (Role.INPUT, Role.UPDATED)}

    def all_steps(self) -> tuple[_Step, ...]:
        # Wrong run-time sizes are refused before anything is written, as most fixed ones are.
        early = [*self._scans(range(len(self.pending)), {}, lambda check: not (self.is_fixed or check.reads_data))]
        return (*early, *self._steps(self.definition.body, 0, {}))

    def _steps(self, body: Body, first: int, turns: Sizes) -> Iterator[_Step]:
        converter = Converter(self.definition, {**self.sizes, **turns})
        for item in body:
            numbers = range(first, first := first + sum(1 for _ in statements_in([item])))
            if isinstance(item, Loop):
                yield from self._loop(item, numbers, turns)
            else:
                yield from self._scans(numbers, turns, lambda check: True)
                yield self._exact(confined(converter.statement(item), self.shapes)[0], turns)
                self.written.add(item.target)

    def _loop(self, loop: Loop, numbers: range, turns: Sizes) -> Iterator[_Step]:
        statements = list(statements_in(loop.body))
        targets = {statement.target for statement in statements}
        own = {name for inner in loops_in((loop,)) for name in inner.locals}
        used = targets.union(*(statement.tensors_read for statement in statements))
        yield from (self._zeros(self.arrays[name]) for name in sorted(used - own - self.written))
        yield from self._scans(numbers, turns, lambda check: targets.isdisjoint(_tensors_of(check)))
        start, stop = (extent_of(end, {**self.sizes, **turns}) for end in (loop.index.start, loop.index.stop))
        if is_at_most(stop, start):
            return
        turn = new_turn(loop.index.name, start, stop)
        value = start if stop - start == 1 else size_of(turn)
        body = tuple(self._steps(loop.body, numbers.start, {**turns, turn.name: value}))
        yield Repeat(turn, Order.DOWN if loop.is_reversed else Order.UP, body, frozenset(targets - own))

    def _zeros(self, array: Array) -> Statement:
        self.written.add(array.name)
        indices, cell = whole_box(array.shape)
        zero = fold.zero(array.type if array.type is Type.BOOL else array.type.arithmetic)
        return Statement(array.name, cell, None, False, indices, (), zero)

    def _exact(self, statement: Statement, turns: Sizes) -> Statement:
        statement = statement if self.is_fixed and not turns else with_sizes_cancelled(statement)
        found = exactness(statement)
        worst = [over_turns(condition)[0] for condition in found.conditions]
        if any(isinstance(margin, int) and margin < 0 for margin in worst):  # some turn breaks what a call never does
            found = exactness(statement, may_assume=False)
        else:
            self.conditions += [margin for margin in worst if isinstance(margin, Size)]
        return with_exact_indices(statement, found)

    def _scans(self, numbers: range, turns: Sizes, is_due: Callable[[Check], bool]) -> Iterator[_Step]:
        """Those for the pending checks of some statements that are due now."""
        for number in numbers:
            due = [_in_one_turn(check, turns) for check in self.pending[number] if is_due(check)]
            self.pending[number] = [check for check in self.pending[number] if not is_due(check)]
            for group in group_checks(due):
                span = self.definition.statements[number].span
                searches, abort, site = scan(group, self.free_names, self.shapes, len(self.sites), span)
                self.sites.append(site)
                for search in searches:
                    self.arrays[search.target] = Array(search.target, search.value.type, (), Role.TEMPORARY)
                    yield self._exact(search, turns)
                yield abort


def _tensors_of(check: Check) -> set[str]:
    bounds = [bound for index in check.scope.indices for bound in (index.start, index.stop)]
    return {read.tensor for read in reads(check.path, check.failure, check.value, *bounds)}


def _in_one_turn(check: Check, turns: Sizes) -> Check:
    """The loops' variables stay indices, with one value each, so that an error names them."""
    if not turns:
        return check
    values = {name: as_expr(value) for name, value in turns.items()}
    indices = [Index(name, as_expr(value), as_expr(value + 1)) for name, value in turns.items()]
    box = [(value, value) for value in turns.values()]
    for index, ends in zip(check.scope.indices, check.scope.box, strict=True):
        if index.name not in turns:
            indices.append(Index(index.name, substitute(index.start, values), substitute(index.stop, values)))
            box.append(ends)
    return replace(check, scope=IndexBox(tuple(indices), tuple(box)))


def _free_names(definition: Def) -> Iterator[str]:
    taken = {tensor.name for tensor in all_tensors(definition)}
    taken.update(index.name for statement in definition.statements for index in statement.indices)
    return (name for number in itertools.count() if (name := f"failure{number}") not in taken)
