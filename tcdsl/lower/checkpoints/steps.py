"""What the steps of a Concrete read and write, and the changing of those inside loops.

written_in([for t { Y(t) = X(t) }])   ->   {"Y"}
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith import fold
from tcdsl.arith.extents import Extent, Size, Turn, as_expr, new_turn, size_of, with_turn
from tcdsl.ir.concrete.program import Abort, Array, Repeat, leaves
from tcdsl.ir.tensor.nodes import Expr, Index, Padded, Read, Statement, Var, reads, rewrite
from tcdsl.ir.types import Type

Loop: TypeAlias = Repeat[Statement]
Step: TypeAlias = Statement | Abort | Loop


def statements_of(steps: Iterable[Step]) -> list[Statement]:
    return [step for step in leaves(steps) if isinstance(step, Statement)]


def reads_in(steps: Iterable[Step]) -> list[Read | Padded]:
    return [x for step in leaves(steps) for x in reads(*(step.inputs if isinstance(step, Abort) else step.expressions))]


def read_in(steps: Iterable[Step]) -> set[str]:
    return {read.tensor for read in reads_in(steps)}


def written_in(steps: Iterable[Step]) -> set[str]:
    return {statement.target for statement in statements_of(steps)}


def turns_of(steps: Iterable[Step]) -> Iterator[Turn]:
    for step in steps:
        if isinstance(step, Repeat):
            yield from (step.turn, *turns_of(step.body))


def needed_part(steps: Sequence[Step], needed: set[str], given: Set[str] = frozenset()) -> tuple[Step, ...]:
    """The checks, and the statements that the arrays `needed` but not `given` take. Their reads join `needed`."""
    count = -1
    while count < (count := len(needed)):
        needed |= read_in(x for x in leaves(steps) if isinstance(x, Abort) or x.target in needed - given)

    def part(body: Sequence[Step]) -> Iterator[Step]:
        for step in body:
            if not isinstance(step, Repeat):
                yield from [step] if isinstance(step, Abort) or step.target in needed - given else []
            elif inner := tuple(part(step.body)):
                yield replace(step, body=inner, carried=step.carried & written_in(inner))

    return tuple(part(steps))


def in_turn(steps: Iterable[Step], turn: Turn, value: Extent) -> tuple[Step, ...]:
    """With a value in the place of an enclosing loop's variable."""

    def rule(node: Expr) -> Expr:
        return as_expr(with_turn(node, turn, value)) if isinstance(node, Size) else node

    def changed(step: Step) -> Step:
        if not isinstance(step, Repeat):
            return step.map(lambda root: rewrite(root, rule))
        own = step.turn
        new = new_turn(own.name, *(with_turn(end, turn, value) for end in (own.range.start, own.range.stop)))
        body = step.body if new is own else in_turn(step.body, own, size_of(new))
        return replace(step, turn=new, body=in_turn(body, turn, value))

    return tuple(map(changed, steps))


def redirected(
    steps: Iterable[Step], names: Mapping[str, str], move: Callable[[Read | Padded], Expr] | None = None
) -> tuple[Step, ...]:
    """With other arrays for those in `names`. `move` gives the new access, unless only its name changes."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Read | Padded) or node.tensor not in names:
            return node
        return move(node) if move else type(node)(names[node.tensor], *node.fields[1:])

    def changed(step: Step) -> Step:
        if isinstance(step, Repeat):
            carried = frozenset(names.get(name, name) for name in step.carried)
            return replace(step, body=redirected(step.body, names, move), carried=carried)
        step = step.map(lambda root: rewrite(root, rule))
        if isinstance(step, Abort):
            return step
        target = rule(Read(step.target, step.subscripts, step.value.type))
        assert isinstance(target, Read)
        return replace(step, target=target.tensor, subscripts=target.subscripts)

    return tuple(map(changed, steps))


def box(shape: Sequence[Extent]) -> tuple[Index, ...]:
    return tuple(Index(f"i{axis}", fold.number(0), as_expr(size)) for axis, size in enumerate(shape))


def cell(indices: Iterable[Index]) -> tuple[Expr, ...]:
    return tuple(Var(index.name) for index in indices)


def element(array: Array, subscripts: Iterable[Expr]) -> Read:
    return Read(array.name, tuple(subscripts), array.type)


def copying(target: Read, source: Expr, indices: tuple[Index, ...]) -> Statement:
    value = source if source.type is Type.BOOL else fold.cast(source, source.type.arithmetic)
    return Statement(target.tensor, target.subscripts, None, False, indices, (), value)


def zeros(array: Array) -> Statement:
    indices = box(array.shape)
    return copying(element(array, cell(indices)), fold.zero(array.type), indices)
