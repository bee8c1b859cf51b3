"""A Concrete to a LoopedProgram. Each new value of a tensor gets an array of its own, as in static single assignment.

A statement that rewrites a whole tensor makes a new array; one that changes a part works in place,
after copying what it both reads and could overwrite. A loop's turn ends by copying the new arrays of the tensors that
it carries back to those that it began with.

    Y(i) = X(i)   Y(i) = Y(N - 1 - i)      ->      Y'2(i) = X(i)   Y(i) = Y'2(N - 1 - i)
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import form_of, interval
from tcdsl.arith.extents import is_at_most
from tcdsl.ir.concrete.program import Abort, Array, Concrete, Repeat, Role, Steps
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import LoopedProgram, new_temporary
from tcdsl.ir.nests.values import Total, combined, converted
from tcdsl.ir.tensor.nodes import Const, Expr, Padded, Read, Reduction, Statement, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.common.dataflow import rename_reads, renamed
from tcdsl.lower.common.parts import Part, replace_outermost
from tcdsl.lower.normalise.hoist import hoist_factors
from tcdsl.lower.normalise.normalise import covers, normalise
from tcdsl.support.thresholds import Thresholds


def to_nests(program: Concrete, thresholds: Thresholds) -> LoopedProgram:
    versions = _Versions(program, thresholds)
    versions.write_all(program.steps)
    return versions.finish()


def _element(array: Array, nest: Nest) -> Read:
    """The element of `array` at the nest's left subscripts."""
    return Read(array.name, nest.target.operands, array.type)


class _Versions:
    def __init__(self, program: Concrete, thresholds: Thresholds) -> None:
        self.program, self.thresholds = program, thresholds
        self.arrays = {name: program.arrays[name] for name in program.arguments}
        self.current = {name: name for name, array in self.arrays.items() if array.role is Role.UPDATED}
        self.steps: list[Nest | Abort | Repeat[Nest]] = []
        self.depth = 0  # of the loops around the present statement

    def write_all(self, steps: Steps[Statement]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                self.repeat(step)
            elif isinstance(step, Abort):
                self.steps.append(renamed(step, self.current))
            elif self.program.arrays[step.target].size:
                self.write(step)

    def repeat(self, loop: Repeat[Statement]) -> None:
        before, self.steps = self.steps, []
        for tensor in (self.program.arrays[name] for name in sorted(loop.carried) if name not in self.current):
            if tensor.size:  # a scan's results, which need no values to start from
                self.current[tensor.name] = self.new_array(tensor, tensor.type).name
        homes = {name: self.current[name] for name in sorted(loop.carried) if name in self.current}
        self.depth += 1
        self.write_all(loop.body)
        self.depth -= 1
        for name, home in homes.items():
            if self.current[name] != home:
                self.fill(self.arrays[home], self.arrays[self.current[name]])
        self.current |= homes
        self.steps = [*before, Repeat(loop.turn, loop.order, tuple(self.steps), frozenset(homes.values()))]

    def new_array(self, like: Array, type: Type) -> Array:
        array = new_temporary(self.arrays, like.name, type, like.shape)
        self.arrays[array.name] = array = replace(array, keeps_order=like.keeps_order)
        return array

    def fill(self, array: Array, source: Array | Const) -> None:
        target, extents = whole_array(array)
        value = source if isinstance(source, Const) else whole_array(source)[0]
        self.steps.append(assignment(target, extents, value))

    def write(self, statement: Statement) -> None:
        """Append the nests of one statement."""
        tensor = self.program.arrays[statement.target]
        before: Array | Const = (statement.reduction or Reduction.SUM).identity(statement.value.type)
        if not statement.reset and tensor.name in self.current:
            before = self.arrays[self.current[tensor.name]]
        elif statement.reduction in (Reduction.MIN, Reduction.MAX) and not tensor.type.is_float:
            before = _narrowed(statement.reduction.identity(tensor.type), statement.value.type)
        nest = normalise(statement, tensor)
        if nest is not None:
            nest = hoist_factors(nest.map(lambda expr: rename_reads(expr, self.current)), self.thresholds)
        if nest is not None and covers(nest, tensor.shape):
            after = self.new_array(tensor, tensor.type)
            self.append(nest, before, after, is_whole=True)
        else:
            after = self.write_part(nest, tensor, before)
        self.current[tensor.name] = after.name

    def write_part(self, nest: Nest | None, tensor: Array, before: Array | Const) -> Array:
        # A scatter accumulates in memory, which must not round after each term.
        type = nest.value.type if nest and nest.ordered else tensor.type
        hazards = self.hazards(nest, before) if nest and isinstance(before, Array) else []
        if nest and isinstance(before, Array) and self._should_reduce_first(nest, hazards):
            nest = self.reduced_first(nest)
            hazards = self.hazards(nest, before)
        if (
            isinstance(before, Array)
            and type is tensor.type
            and sum(part.size for part in hazards) < before.typical_size
        ):
            after = before
            nest = nest and self.reading_copies(nest, hazards)
        else:
            after = self.new_array(tensor, type)
            self.fill(after, before)
        if nest is not None:
            is_accumulating = isinstance(before, Array) or nest.ordered
            self.append(nest, after if is_accumulating else before, after, is_whole=False)
        if type is tensor.type:
            return after
        rounded = self.new_array(tensor, tensor.type)
        self.fill(rounded, after)
        return rounded

    def _should_reduce_first(self, nest: Nest, hazards: list[Part]) -> bool:
        """Whether its totals are fewer than what it would have to copy, which a loop would do in each turn."""
        is_dense = bool(nest.reduced) and not nest.ordered and not nest.ragged_left
        return self.depth > 0 and is_dense and nest.count(nest.left) < sum(part.size for part in hazards)

    def reduced_first(self, nest: Nest) -> Nest:
        """Append a nest for the totals, and give the one that merges them into the target."""
        array = new_temporary(self.arrays, nest.written, nest.value.type.stored, tuple(nest.left_extents.values()))
        totals = Read(array.name, tuple(map(Var, nest.left)), array.type)
        self.steps.append(replace(nest, target=totals, result=converted(nest.result, array.type)))
        value = converted(totals, nest.value.type)
        return Nest(nest.target, nest.left_extents, value, Total(value.type), nest.reduction)

    def hazards(self, nest: Nest, array: Array) -> list[Part]:
        """The reads whose values could change if the nest worked in place."""
        own = None if nest.ordered else _element(array, nest)
        found = [read for read in reads(*nest.inputs) if read.tensor == array.name and read is not own]
        return [Part.of(read, nest, self.arrays) for read in found if _may_meet(read, nest)]

    def reading_copies(self, nest: Nest, parts: list[Part]) -> Nest:
        copies: dict[Expr, Expr] = {}
        for part in parts:
            writer, copies[part.value] = part.store(self.arrays)
            self.steps.append(writer)
        if not copies:
            return nest
        target = Read(
            nest.written, tuple(replace_outermost(s, copies) for s in nest.target.subscripts), nest.target.type
        )
        return replace(nest.map(lambda expr: replace_outermost(expr, copies)), target=target)

    def append(self, nest: Nest, before: Array | Const, after: Array, is_whole: bool) -> None:
        old = before if isinstance(before, Const) else _element(before, nest)
        result = nest.result
        if nest.reduction and old is not nest.reduction.identity(result.type):
            result = combined(nest.reduction, converted(old, result.type), result)
        nest = replace(nest, target=_element(after, nest), result=converted(result, after.type))
        if nest.reduced or nest.ordered or (nest.reduction and nest.ragged):
            self.steps.append(nest)
            return
        if nest.reduction:
            term = fold.select(nest.taken, nest.value, nest.reduction.identity(nest.value.type))
            self.steps.append(nest.finished(term))
        elif is_whole:
            value = fold.select(nest.taken, converted(nest.value, after.type), converted(old, after.type))
            self.steps.append(assignment(nest.target, nest.extents, value))
        else:
            plain = assignment(nest.target, nest.extents, nest.value)
            self.steps.append(replace(plain, guards=nest.guards, condition=nest.condition, ragged=nest.ragged))

    def finish(self) -> LoopedProgram:
        """Make each output's last version the caller's array."""
        names = {}
        for name in self.program.arguments:
            last = self.current.get(name, name)
            if last != name and self.arrays[name].role is Role.UPDATED:
                self.fill(self.arrays[name], self.arrays[last])
            elif last != name:
                names[last] = name
        arrays = {name: array for name, array in self.arrays.items() if name not in names}
        steps = tuple(renamed(step, names) for step in self.steps)
        return LoopedProgram(self.program.name, arrays, self.program.arguments, steps)


def _narrowed(identity: Const, type: Type) -> Const:
    """The identity of a narrow integer target, as a value of the type that is accumulated."""
    if type.is_float:
        return Const(float(identity.value), type)
    least, greatest = type.limits
    value = min(max(int(identity.value), least), greatest)
    return Const(bool(value) if type is Type.BOOL else value, type)


def _may_meet(read: Read | Padded, nest: Nest) -> bool:
    """Whether the box around what is read overlaps the one around what is written."""
    for pair in zip(read.subscripts, nest.target.operands, strict=True):
        lows, highs = zip(*(interval(form_of(subscript), nest.ranges) for subscript in pair), strict=True)
        if any(is_at_most(high + 1, low) for low in lows for high in highs):
            return False
    return True
