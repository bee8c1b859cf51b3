"""How the threads of a block share its pairs, and how much of a multiprocessor the block takes.

64 rows      ->      4 warps; each thread has 4 rows, and every eighth vector of 4 along them

The threads that have the same rows are *mates*. They are neighbours in one warp, so a row's reduction needs no barrier.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tcdsl.arith.extents import most, widest
from tcdsl.arith.integers import power_of_two_above
from tcdsl.ir.concrete.program import Array, Repeat, Role, row_major
from tcdsl.ir.nests.nest import FlatNest, Nest
from tcdsl.ir.nests.program import FlatProgram, GroupedProgram, nests_in
from tcdsl.ir.types import Type
from tcdsl.lower.layout.flatten import flatten
from tcdsl.schedule.common.steps import FlatLoop, in_role, shared_out
from tcdsl.schedule.gpu.pairs.forms import COLUMN, ROW, SPAN, Product, Source, as_product, in_block, padded
from tcdsl.schedule.gpu.pairs.tensor_forms import on_tensor_cores
from tcdsl.schedule.machines import WARP, Gpu
from tcdsl.support.precision import Precision

# A thread has 255 registers. These limits leave enough for operands and addresses, as the absence of spills shows.
_MAX_HELD_WORDS, _ROOMY_WORDS = 160, 128  # the second is for four rows, which have twice the operands in flight
_SCHEDULERS = 4  # of a multiprocessor, each of which needs a warp
_RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, for each block; also room for its flags and teams


@dataclass(frozen=True)
class Layout:
    rows: int  # of the block
    own_rows: int  # of each thread
    mates: int
    width: int  # consecutive columns of a thread

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * self.mates

    @property
    def teams(self) -> int:
        """Of mates in a warp. They have consecutive rows."""
        return WARP // self.mates

    def steps(self, index: str, extent: int) -> list[int]:
        """From a thread's first value of an index to each of its values."""
        if index == ROW:
            return [self.teams * number for number in range(self.own_rows)]
        period = self.mates * self.width
        return [start + lane for start in range(0, extent, period) for lane in range(self.width)]


@dataclass(frozen=True)
class PairsPlan:
    layout: Layout
    nests: Mapping[int, FlatNest]  # `in_block`, by the id of each nest that uses registers
    products: Mapping[int, Product]  # likewise
    held: Mapping[str, FlatNest]  # the arrays in registers, each with a nest that writes it
    is_rerun: bool
    slots: int = 1  # for each source of the columns; with two, the next block's are copied during this one's arithmetic

    @functools.cached_property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(each for product in self.products.values() for each in product.sources.values()))

    def size_of(self, source: Source) -> int:
        return (self.layout.rows if source.line == ROW else padded(source.lines)) * source.pitch

    def room_of(self, source: Source) -> int:
        return self.size_of(source) * (1 if source.line == ROW else self.slots)

    @functools.cached_property
    def table_sizes(self) -> dict[tuple[Type, int], int]:
        """The size of the nth table of each type. Products take turns with these."""
        return {
            (source.type, number): self.size_of(source)
            for product in self.products.values()
            for number, source in enumerate(tables_of(product))
        }

    @property
    def shared_bytes(self) -> int:
        copies = sum(self.room_of(source) * source.type.bytes for source in self.sources if not source.is_a_table)
        return copies + sum(size * type.bytes for (type, _), size in self.table_sizes.items())

    @property
    def held_words(self) -> int:
        """In one thread. Of its tables, two at most are taken to be needed at once."""
        totals, tables = 0, [0]
        for nest in self.held.values():
            sides = [index for index in nest.left if index != ROW]
            cells = len(self.layout.steps(sides[0], padded(nest.extents[sides[0]]))) if sides else 0
            words = self.layout.own_rows * cells * max(1, nest.target.type.bytes // 4)
            totals, tables = (totals, [*tables, words]) if COLUMN in sides else (totals + words, tables)
        return totals + sum(sorted(tables)[-2:])

    def resident(self, gpu: Gpu) -> int:
        """How many such blocks a multiprocessor holds; 0 if one would often spill, or not fit all cards that run it."""
        needed = self.shared_bytes + 2 * _RESERVED_BYTES
        if needed > gpu.portable_shared_bytes or (self.held_words > _MAX_HELD_WORDS and not self.is_rerun):
            return 0
        return (gpu.shared_bytes + _RESERVED_BYTES) // (needed + _RESERVED_BYTES)


def tables_of(product: Product) -> list[Source]:
    return [source for source in product.sources.values() if source.is_a_table]


def holds_pairs(loop: FlatLoop) -> bool:
    return any(nest.block for nest in nests_in(loop))


def plan_pairs(program: FlatProgram, loop: FlatLoop, gpu: Gpu, precision: Precision) -> PairsPlan:
    marked = [nest for nest in nests_in(loop) if nest.block]
    names = {array.name for array in in_role(program, Role.PRIVATE, loop) if array.shape}
    rows = max(most(nest.extents[nest.block.row]) for nest in marked if nest.block)
    rows = max(SPAN, power_of_two_above(rows))
    nests = {id(nest): in_block(nest, rows, names) for nest in marked}
    inner = list(_loops_in(list(shared_out(loop))[-1]))
    trips, is_rerun = {each.turn for each in inner}, any(each.rerun_if for each in inner)
    products = {key: product for key, nest in nests.items() if (product := as_product(nest, names, trips))}
    held = {nest.written: nest for nest in nests.values() if nest.written in names}
    products = {key: on_tensor_cores(each, gpu, precision, is_rerun) for key, each in products.items()}
    plan = PairsPlan(Layout(rows, own_rows=4, mates=8, width=4), nests, products, held, is_rerun)
    if any(product.tensor_type for product in products.values()):
        plan = replace(plan, layout=Layout(rows, own_rows=2, mates=4, width=2))  # as the tensor cores leave totals
    elif plan.held_words > _ROOMY_WORDS or plan.layout.threads < _SCHEDULERS * WARP:
        plan = replace(plan, layout=replace(plan.layout, own_rows=2))
    ahead = replace(plan, slots=2)
    may_overlap = gpu.arch >= 80 and any(source.line == COLUMN and source.is_a_copy for source in plan.sources)
    return ahead if may_overlap and not is_rerun and ahead.resident(gpu) >= min(2, max(1, plan.resident(gpu))) else plan


def _loops_in(loop: FlatLoop) -> Iterator[FlatLoop]:
    for step in loop.body:
        if isinstance(step, Repeat):
            yield from (step, *_loops_in(step))


def resident_blocks(gpu: Gpu, precision: Precision, loop: Repeat[Nest], arrays: Mapping[str, Array]) -> int:
    """How many blocks of a loop that is not flat yet a multiprocessor would hold. No array's layout changes that."""
    laid_out = {
        name: replace(a, strides=a.strides or row_major(tuple(map(widest, a.shape)))) for name, a in arrays.items()
    }
    flat = flatten(GroupedProgram("trial", laid_out, (), (loop,)))
    assert isinstance(flat.steps[0], Repeat)
    return plan_pairs(flat, flat.steps[0], gpu, precision).resident(gpu)
