"""GpuBuilder writes a GPU's loop IR. GpuContext hands it to the schedules, with the target and scratch memory.

with code.launch(blocks=4, threads=256) as (block, thread):
    code.store(code.address(y, block * 256 + thread), Literal(0.0, Type.FLOAT32))
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tcdsl.arith.affine import Affine
from tcdsl.arith.extents import Extent, Size, common_factor, is_at_most, maximum, minimum, most, pieces
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Builder, Offset, fixed, integer, known, offset_of, zero
from tcdsl.ir.loops.nodes import Address, Buffer, Literal, Load, Name, Space, Value
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.ir.types import Type
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.machines import Gpu
from tcdsl.support.precision import Precision
from tcdsl.support.thresholds import Thresholds

IndexValues: TypeAlias = dict[str, Offset]  # by the name of a nest's index

VECTOR_BYTES = 16
_MAX_PARTS_BYTES = 2**30
_ENDLESS_BLOCKS = 2**48  # no GPU gets through more; below this, a printer can see that threads' numbers do not wrap


class GpuBuilder(Builder):
    def __init__(self, max_blocks: int) -> None:
        super().__init__()
        self._max_blocks = max_blocks
        self._switch: Extent = 1

    @contextmanager
    def only_if(self, switch: Extent) -> Iterator[None]:
        """The launches inside have no blocks at the sizes where `switch` is 0 rather than 1."""
        outer, self._switch = self._switch, self._switch * switch
        yield
        self._switch = outer

    @contextmanager
    def launch(self, blocks: Extent, threads: int) -> Iterator[tuple[Offset, Offset]]:
        """The numbers of the block and of the thread in it. Blocks beyond the grid's limit take turns."""
        grid = minimum(blocks, self._max_blocks)
        with self.worker() as body:
            block = self.name("block", Type.INT64, span=(0, most(grid) - 1))
            thread = self.name("thread", Type.INT64, span=(0, threads - 1))
            own = self.within(thread, 0, threads - 1)
            if grid == blocks:
                yield self.within(block, 0, most(grid) - 1), own
            else:
                stop = fixed(minimum(blocks, _ENDLESS_BLOCKS))
                with self.loop("block", offset_of(block), stop, self._max_blocks) as turn:
                    yield turn, own
                    self.barrier()
        self.emit(loops.Launch(block, grid * self._switch, thread, threads, tuple(body)))

    def barrier(self, is_for_a_warp: bool = False) -> None:
        self._scopes[-1].loads.clear()
        self.emit(loops.Barrier(is_for_a_warp))

    def exchange(self, value: Value, distance: int) -> Value:
        name = self.name("other", value.type)
        self.emit(loops.Exchange(name, value, distance))
        return name

    def vote(self, value: Value) -> Value:
        """Whether `value` holds in any thread of the block."""
        name = self.name("any", Type.BOOL)
        self._scopes[-1].loads.clear()
        self.emit(loops.Vote(name, value))
        return name

    def load_matrices(self, address: Address, is_transposed: bool) -> Value:
        name = self.name(address.buffer.name.removesuffix("_tile"), Type.UINT32, 4)
        self.emit(loops.LoadMatrices(name, address, is_transposed))
        return name

    def named(self, hint: str, offset: Offset) -> Offset:
        """`offset`, by way of a name for people to read."""
        value = self.scalar(offset)
        if not isinstance(value, Name) or value.name.rpartition(".")[0] == hint:
            return offset
        depth = max(self._depths[value.name], self._scopes[-1].floor)
        earlier = self._scopes[depth].values.get((hint, value))
        return offset_of(earlier or self._hoist(depth, (hint, value), hint, value, self.interval(offset)))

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
        if low >= 0 or high < 0 or not offset.terms or any(coefficient > 0 for coefficient in offset.terms.values()):
            return super().non_negative(offset)
        return self.op("<", self.scalar(-Affine(offset.terms)), known(offset.constant + 1))

    def times(self, offset: Offset, factor: Extent) -> Offset:
        """With the factor's own multiple as a coefficient, where it shows how an address is aligned."""
        if isinstance(factor, int):
            return offset * factor
        multiple = common_factor(factor)
        return super().times(offset * multiple, factor // multiple)

    def divide(self, offset: Offset, divisor: Extent) -> Offset:
        """A run-time divisor may be 0 or less at sizes where the quotient is not used."""
        return super().divide(offset, maximum(divisor, 1))

    def digits(self, number: Offset, radices: Sequence[Extent]) -> list[Offset]:
        """By `%`, whose range a printer can see.

        Every digit is below its radix, whatever the number. Only a leading one whose radix is a run-time size is not
        held to that, which saves a division.
        """
        digits: list[Offset] = []
        for place, radix in reversed(list(enumerate(radices))):
            if isinstance(radix, int):
                rest = Affine({name: c for name, c in number.terms.items() if c % radix}, number.constant)
                digits.append(self._remainder(rest, radix))
                if place:
                    number = self.divide(number - rest, radix) + self.divide(rest, radix)
            elif all(higher == 1 for higher in radices[:place]):
                return [*[fixed(0)] * place, number, *digits[::-1]]
            else:
                number, digit = self.divide_with_rest(number, radix)
                digits.append(digit)
        return digits[::-1]

    def _remainder(self, number: Offset, divisor: int) -> Offset:
        low, high = self.interval(number)
        if low // divisor == high // divisor:
            return number - low // divisor * divisor
        return self.within(self.op("%", self.scalar(number), integer(divisor)), 0, divisor - 1)

    def divide_with_rest(self, number: Offset, divisor: Size) -> tuple[Offset, Offset]:
        """By one division, since CUDA's compiler makes two of `/` and `%` in 64 bits."""
        quotient = self.divide(number, divisor)
        rest = number - self.times(quotient, maximum(divisor, 1))
        return quotient, self.within(self.scalar(rest), 0, most(divisor) - 1)


@dataclass(frozen=True)
class GpuContext:
    code: GpuBuilder
    memory: Memory
    gpu: Gpu
    thresholds: Thresholds
    aligned: bool  # whether the address of every argument is a multiple of VECTOR_BYTES
    dense: frozenset[str] = frozenset()  # the arrays whose elements fill their memory, from offset 0
    planner: Callable[[Any], Any] | None = None  # a GpuPlanner; see `choice.py`
    precision: Precision = Precision.STRICT
    plans: list[tuple[TypicalNest, object]] = field(default_factory=list)  # of all nests so far
    _scratch: list[str] = field(default_factory=list)

    @property
    def busy_threads(self) -> int:
        return self.thresholds.gpu_threads or self.gpu.threads

    def scratch(self, like: str, type: Type, size: Extent, space: Space) -> Buffer:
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

    def widest(self, buffer: Buffer, used: Extent | None = None) -> int:
        """The most lanes of aligned vectors that cover the first `used` elements, or all, and lie in the buffer."""
        if buffer.space is Space.STACK or (buffer.space is Space.ARGUMENT and not self.aligned):
            return 1
        width, size = VECTOR_BYTES // buffer.type.bytes, buffer.size
        while size % width and not (used and is_at_most(pieces(used, width) * width, size)):
            width //= 2
        return width


def most_parts(totals: Extent, type: Type) -> Extent:
    """How many parts a long sum may be cut into for its precision alone. Each holds a copy of all totals."""
    return maximum(1, _MAX_PARTS_BYTES // type.arithmetic.bytes // maximum(totals, 1))
