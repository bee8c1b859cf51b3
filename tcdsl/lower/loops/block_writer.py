"""Write some steps as a parallel loop over blocks of their channels.

for t { E(t) += U(t, c) }      ->      for block in any order { P(block, t) = 0   for t { P(block, t) += U(t, ...) } }
                                       E(t) += P(block, t)
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from tcdsl.arith.affine import expr_of, form_of, variable
from tcdsl.arith.extents import Extent, as_expr, is_at_most, maximum, minimum, new_turn, pieces, size_of
from tcdsl.ir.concrete.program import Array, Order, Repeat, Steps, expand
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.nests.shares import merging
from tcdsl.ir.nests.values import Total, combined
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, Var
from tcdsl.lower.common.dataflow import renamed
from tcdsl.lower.loops.channels import Channel
from tcdsl.lower.loops.uses import (
    Loop,
    Step,
    carrying,
    loops_in,
    map_accesses,
    nests_of,
    written_in,
)


@dataclass(frozen=True)
class Cut:
    channel: Channel
    size: int

    @property
    def count(self) -> Extent:
        return pieces(self.channel.extent, self.size)


@dataclass(frozen=True)
class _Shares:
    """The partial results of a nest that reduces over channels, one for each block. In a loop it adds to them."""

    nest: Nest
    cuts: Sequence[Cut]
    array: Array
    target: Array
    is_in_a_loop: bool

    @property
    def whole(self) -> Nest:
        """A nest over all that the shares stand for."""
        assert self.nest.reduction is not None
        cell, extents = whole_array(self.target)
        return assignment(cell, extents, self.nest.reduction.identity(cell.type))

    def _at(self, blocks: Iterable[Expr], subscripts: Iterable[Expr]) -> Read:
        return Read(self.array.name, (*blocks, *subscripts), self.array.type)

    def _own(self, numbers: Mapping[int, Extent]) -> list[Expr]:
        return [as_expr(numbers[id(cut.channel)]) for cut in self.cuts]

    def clearing(self, numbers: Mapping[int, Extent]) -> Nest:
        return replace(self.whole, target=self._at(self._own(numbers), self.whole.target.subscripts))

    def leaving(self, numbers: Mapping[int, Extent]) -> Nest:
        nest = self.nest.as_written()
        if not self.is_in_a_loop:
            return replace(
                nest, target=self._at(self._own(numbers), map(Var, nest.left)), result=Total(self.array.type)
            )
        assert nest.reduction is not None and nest.addend is not None
        share = self._at(self._own(numbers), nest.target.subscripts)
        return replace(nest, target=share, result=combined(nest.reduction, share, nest.addend))

    def merging(self) -> Nest:
        nest, counts = self.nest.as_written(), {f"@block{axis}": cut.count for axis, cut in enumerate(self.cuts)}
        if not self.is_in_a_loop:
            return merging(nest, self._at(map(Var, counts), map(Var, nest.left)), counts, nest.left_extents)
        assert nest.reduction is not None
        cell, extents = whole_array(self.target)
        adding = replace(nest, target=cell, result=combined(nest.reduction, cell, Total(cell.type)))
        return merging(adding, self._at(map(Var, counts), cell.subscripts), counts, extents)


def summing(steps: Sequence[Step], cuts: Sequence[Cut]) -> Iterator[tuple[Nest, list[Cut], bool]]:
    """Each nest that reduces over some of the channels, with those, and whether it is in a loop."""
    for step in steps:
        for nest in nests_of([step]):
            if over := [cut for cut in cuts if cut.channel.index_in(nest) in nest.reduced]:
                yield nest, over, nest is not step


def shares_shape(nest: Nest, cuts: Sequence[Cut], is_in_a_loop: bool, target: Array) -> tuple[Extent, ...]:
    return (*(cut.count for cut in cuts), *(target.shape if is_in_a_loop else nest.left_extents.values()))


class BlockWriter:
    """`shared` has the arrays that other steps use too, and `taken` the names of all loops."""

    def __init__(
        self, steps: Sequence[Step], cuts: Sequence[Cut], arrays: dict[str, Array], shared: Set[str], taken: set[str]
    ) -> None:
        self.steps, self.cuts, self.arrays, self.taken = steps, cuts, arrays, taken
        self.shares = [self._shares(*found) for found in summing(steps, cuts)]
        self.private = written_in(steps) - shared - {shares.target.name for shares in self.shares}

    def _shares(self, nest: Nest, cuts: Sequence[Cut], is_in_a_loop: bool) -> _Shares:
        target = self.arrays[nest.written]
        type = target.type if is_in_a_loop else nest.value.type.stored
        array = new_temporary(self.arrays, target.name, type, shares_shape(nest, cuts, is_in_a_loop, target))
        return _Shares(nest, cuts, array, target, is_in_a_loop)

    def written(self) -> list[Step]:
        return [self.loop(), *(shares.merging() for shares in self.shares)]

    def loop(self, numbers: Sequence[Extent] = ()) -> Loop:
        """That over the next cut, inside the blocks with these numbers."""
        cut = self.cuts[len(numbers)]
        extent, whole = cut.channel.extent, cut.channel.extent // cut.size

        def inside(number: Extent) -> Steps[Nest]:
            if len(numbers) + 1 < len(self.cuts):
                return (self.loop([*numbers, number]),)
            if whole == cut.count:
                return self._block([*numbers, number], cut.size)
            # Each of the two runs once or not at all. Whole blocks keep a fixed size that way.
            full = self._any_order(number, minimum(number + 1, whole), lambda n: self._block([*numbers, n], cut.size))
            rest = self._any_order(maximum(number, whole), number + 1, lambda _: self._rest([*numbers, whole], extent))
            return (full, rest)

        # Single channels keep the name that the loop's own statements have for them.
        indices = filter(None, map(cut.channel.index_in, nests_of(loops_in(self.steps))))
        return self._any_order(0, cut.count, inside, next(indices, "block") if cut.size == 1 else "block")

    def _any_order(
        self, start: Extent, stop: Extent, body: Callable[[Extent], Steps[Nest]], like: str = "block"
    ) -> Loop:
        names = (f"block{n or ''}" if like == "block" else like + "'" * (n + 1) for n in itertools.count())
        self.taken.add(name := next(name for name in names if name not in self.taken))
        turn = new_turn(name, start, stop)
        steps = () if is_at_most(stop, start) else body(size_of(turn))
        shared = written_in(self.steps) - self.private | {shares.array.name for shares in self.shares}
        return Repeat(turn, Order.ANY, steps, frozenset(shared & written_in(steps)))

    def _rest(self, numbers: Sequence[Extent], extent: Extent) -> Steps[Nest]:
        return self._block(numbers, extent % self.cuts[-1].size)

    def _block(self, numbers: Sequence[Extent], last_size: Extent) -> Steps[Nest]:
        sizes = [*(cut.size for cut in self.cuts[:-1]), last_size]
        blocks = [
            _Block(cut.channel, n, n * cut.size, size) for cut, n, size in zip(self.cuts, numbers, sizes, strict=True)
        ]
        names = {}
        for name in sorted(self.private):
            sides = {block.channel.axes[name]: block.size for block in blocks if name in block.channel.axes}
            shape = tuple(sides.get(axis, side) for axis, side in enumerate(self.arrays[name].shape))
            names[name] = fresh_name(name, self.arrays)
            self.arrays[names[name]] = replace(self.arrays[name], name=names[name], shape=shape)
        numbered = {id(block.channel): block.number for block in blocks}

        def cut(nest: Nest) -> list[Nest]:
            own = [shares.leaving(numbered) for shares in self.shares if shares.nest is nest]
            return [_in_blocks(own[0] if own else nest, nest, blocks, self.private)]

        clearing = [(shares.clearing(numbered), shares.whole) for shares in self.shares if shares.is_in_a_loop]
        steps = (*(_in_blocks(nest, like, blocks, self.private) for nest, like in clearing), *expand(self.steps, cut))
        for shares in self.shares:
            steps = carrying(steps, shares.array.name)
        return tuple(renamed(step, names) for step in steps)


@dataclass(frozen=True)
class _Block:
    channel: Channel
    number: Extent
    start: Extent
    size: Extent


def _in_blocks(nest: Nest, like: Nest, blocks: Sequence[_Block], private: Set[str]) -> Nest:
    extents, values = dict(nest.extents), {}
    for block in blocks:
        if (index := block.channel.index_in(like)) and block.size == 1:
            del extents[index]
            values[index] = as_expr(block.start)
        elif index:
            extents[index], values[index] = block.size, expr_of(variable(index) + block.start)

    def within(access: Read | Padded) -> Read | Padded:
        starts = {b.channel.axes[access.tensor]: b.start for b in blocks if access.tensor in b.channel.axes}
        moved = access.with_operands(
            [
                expr_of(form_of(old) - starts[axis]) if axis in starts else old
                for axis, old in enumerate(access.operands)
            ]
        )
        assert isinstance(moved, Read | Padded)
        return moved

    nest = nest.reindex(extents, values)
    for name in private:
        nest = map_accesses(nest, name, within)
    return nest
