"""GpuBuilder writes a GPU's loop IR. GpuContext hands it to the schedules, with the target and scratch memory.

with code.launch(blocks=4, threads=256) as (block, thread):
    code.store(code.address(y, block * 256 + thread), Literal(0.0, Type.FLOAT32))
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from tcdsl.arith.affine import Affine
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Builder, Offset, fixed, integer, offset_of, zero
from tcdsl.ir.loops.nodes import Address, Buffer, Fragment, Literal, Load, Name, Operation, Space, Value
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.types import Type
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.machines import Gpu
from tcdsl.support.thresholds import Thresholds

IndexValues: TypeAlias = dict[str, Offset]  # by the name of a nest's index

VECTOR_BYTES = 16
_MAX_PARTS_BYTES = 2**30


class GpuBuilder(Builder):
    def __init__(self, max_blocks: int) -> None:
        super().__init__()
        self._max_blocks = max_blocks

    @contextmanager
    def launch(self, blocks: int, threads: int) -> Iterator[tuple[Offset, Offset]]:
        """The numbers of the block and of the thread in it. Blocks beyond the grid's limit take turns."""
        grid = min(blocks, self._max_blocks)
        with self.worker() as body:
            block = self.name("block", Type.INT64, span=(0, grid - 1))
            thread = self.name("thread", Type.INT64, span=(0, threads - 1))
            own = self.within(thread, 0, threads - 1)
            if grid == blocks:
                yield self.within(block, 0, grid - 1), own
            else:
                with self.loop("block", offset_of(block), fixed(blocks), grid) as turn:
                    yield turn, own
                    self.barrier()
        self.emit(loops.Launch(block, grid, thread, threads, tuple(body)))

    def barrier(self) -> None:
        self._scopes[-1].loads.clear()
        self.emit(loops.Barrier())

    def exchange(self, value: Value, distance: int) -> Value:
        name = self.name("other", value.type)
        self.emit(loops.Exchange(name, value, distance))
        return name

    def fragment(self, role: str, type: Type, is_row_major: bool = True) -> Fragment:
        fragment = Fragment(self.name(role, type).name, role, type, is_row_major)
        self.emit(loops.DeclareFragment(fragment))
        return fragment

    def named(self, hint: str, offset: Offset) -> Offset:
        """`offset`, by way of a name for people to read."""
        value = self.scalar(offset)
        if not isinstance(value, Name) or value.name.rpartition(".")[0] == hint:
            return offset
        depth = max(self._depths[value.name], self._scopes[-1].floor)
        known = self._scopes[depth].values.get((hint, value))
        return offset_of(known or self._hoist(depth, (hint, value), hint, value, self.interval(offset)))

    def pack(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        return self._pure(Operation("pack", tuple(values), values[0].type, len(values)), values)

    def lane(self, vector: Value, number: int) -> Value:
        if isinstance(vector, Literal):
            return Literal(vector.value, vector.type)
        return self.shuffle(vector, vector, (number,))

    def load(self, address: Address, lanes: int = 1, mask: Value = ALWAYS, is_safe: bool = False) -> Value:
        """All lanes are 0, and no memory is touched, unless the scalar `mask` is true."""
        if mask == ALWAYS:
            return super().load(address, lanes, mask, is_safe)
        return zero(address.buffer.type, lanes) if mask == NEVER else self._load_once(Load(address, lanes, mask))

    def store(self, address: Address, value: Value, mask: Value = ALWAYS) -> None:
        self.branch(mask, lambda: Builder.store(self, address, value))

    def non_negative(self, offset: Offset) -> Value:
        """In lowest terms, so that the lanes of an aligned vector get one and the same mask."""
        offset = offset.primitive()
        low, high = self.interval(offset)
        if low >= 0 or high < 0 or any(coefficient > 0 for coefficient in offset.terms.values()):
            return super().non_negative(offset)
        return self.op("<", self.scalar(-Affine(offset.terms)), integer(offset.constant + 1))

    def digits(self, number: Offset, radices: Sequence[int]) -> list[Offset]:
        """By `%`, whose range a printer can see. Every digit is below its radix, whatever the number."""
        digits: list[Offset] = []
        for radix in reversed(radices):
            rest = Affine({name: c for name, c in number.terms.items() if c % radix}, number.constant)
            low, high = self.interval(rest)
            if low // radix == high // radix:
                digits.append(rest - low // radix * radix)
            else:
                digits.append(self.within(self.op("%", self.scalar(rest), integer(radix)), 0, radix - 1))
            if len(digits) < len(radices):
                number = self.divide(number - rest, radix) + self.divide(rest, radix)
        return digits[::-1]


@dataclass(frozen=True)
class GpuContext:
    code: GpuBuilder
    memory: Memory
    gpu: Gpu
    thresholds: Thresholds
    aligned: bool  # whether the address of every argument is a multiple of VECTOR_BYTES
    dense: frozenset[str] = frozenset()  # the arrays whose elements fill their memory, from offset 0
    plans: list[tuple[FlatNest, object]] = field(default_factory=list)  # those of the present section
    _scratch: list[str] = field(default_factory=list)

    @property
    def busy_threads(self) -> int:
        return self.thresholds.gpu_threads or self.gpu.threads

    def scratch(self, like: str, type: Type, size: int, space: Space) -> Buffer:
        """A new buffer, in the workspace or in shared memory, that lasts until the innermost `briefly` ends."""
        self._scratch.append(self.memory.new_name(like))
        return self.memory.allocate(self._scratch[-1], type, size, space)

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """The scratch buffers made inside give their memory back at the end."""
        earlier = len(self._scratch)
        yield
        self.memory.release(*self._scratch[earlier:])
        del self._scratch[earlier:]

    def widest(self, buffer: Buffer, used: int | None = None) -> int:
        """The most lanes of aligned vectors that cover the first `used` elements, or all, and lie in the buffer."""
        if buffer.space is Space.ARGUMENT and not self.aligned:
            return 1
        width = VECTOR_BYTES // buffer.type.bytes
        while min(used or buffer.size, buffer.size) > buffer.size // width * width:
            width //= 2
        return width


def most_parts(totals: int, type: Type) -> int:
    """How many parts a long sum may be cut into for its precision alone. Each holds a copy of all totals."""
    return max(1, _MAX_PARTS_BYTES // (totals * type.arithmetic.bytes))
