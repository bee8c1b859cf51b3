"""The loop IR: what a schedule decides and a back end prints.

parallel y in 0:56:
  for k in 0:9:
    acc = fma(X[y + k], W[16 * k : 16], acc)

A GPU kernel has a Launch where a CPU kernel has a Parallel. There a vector is only moved: loaded or stored at an
address aligned to its size, chosen by a scalar, made by `pack` and taken apart by a Shuffle. A mask is a scalar,
or the broadcast of one.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from tcdsl.arith.extents import Extent, Size, Turn
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.ir.types import Type


class Space(Enum):
    ARGUMENT = "argument"  # `position` is its place among the kernel's pointers
    WORKSPACE = "workspace"  # `position` is a byte offset into scratch memory that all workers share
    PRIVATE = "private"  # `position` is a byte offset into the running worker's own scratch memory
    STACK = "stack"  # a few elements of one function's own, which stay in registers if all offsets are constants
    SHARED = "shared"  # `position` is a byte offset into the shared memory of a GPU's thread block


@dataclass(frozen=True)
class Buffer:
    """Memory. Scratch buffers are aligned to 64 bytes. Arguments are aligned to their element only on a GPU."""

    name: str
    type: Type
    space: Space
    position: Extent
    size: Extent  # in elements
    reach: Extent = field(default=0, compare=False)  # the offsets from 0 to below this are known to be safe to read
    holds_pairs: bool = field(default=False, compare=False)  # an element at offset 2n is one at 2n + 1 too, and back


@dataclass(frozen=True)
class Literal:
    """One number for all lanes, or a number for each."""

    value: bool | int | float | tuple[bool | int | float, ...]
    type: Type
    lanes: int = 1


@dataclass(frozen=True)
class RunTime:
    """The value of a formula in run-time sizes. It may be used anywhere that its Turns are bound."""

    size: Size
    type = Type.INT64
    lanes = 1


@dataclass(frozen=True)
class Name:
    """A value bound by Let, Declare or a loop. Names are unique in a kernel and may hold any text."""

    name: str
    type: Type
    lanes: int = 1

    def __hash__(self) -> int:
        return hash(self.name)  # hashing the enum too would take three times as long


@dataclass(frozen=True)
class Operation:
    """A total, lane-wise operation. Operands have the result's lanes (a power of two) unless noted.

    + - * neg                wrap on integers
    / %                      on integers round down and never trap; `%` on floats is Python's too
    & | ^ << >>              on integers; a count that is negative or past the width shifts everything out
    < <= > >= == !=          give BOOL
    and or not select        evaluate all operands; a select's condition may be scalar
    cast                     as the language's cast, between any two types
    low_exp                  a quick exp: on a CPU it may overflow from 44 on; on a GPU it gives no subnormals
    bit, common_bits, bit_count   on a CPU: 1 << x, x & y, and the number of bits that are set
    threefry                 of a key's and a counter's UINT32 halves, low first: see `ir.threefry`
    plain_min, plain_max     on a CPU, of floats that are not NaN
    quick_max                on a GPU: max of FLOAT32s in one instruction, which may give either zero and any NaN
    muladd                   a * b + c on floats, fused exactly where the target has FMA
    tf32                     on a GPU: a FLOAT32, or its bits, rounded for the tensor cores, as a UINT32
    two_float16, two_bfloat16   on a GPU: two FLOAT32s, rounded to that type, as one UINT32 with the first low
    broadcast                a scalar to all lanes
    pack                     a vector of its scalar operands
    any                      a scalar: is any lane true?
    words                    on a CPU: each two or four narrow lanes as the bits of one INT32
    vpmaddwd, sdot, ...      on a CPU: `(a, b, total)` for words a and b, as in `ir.dot_instructions`
    min, exp, ...            the builtins of `ir.tensor.builtins`, but for `relu` and `random`
    """

    op: str
    operands: tuple[Value, ...]
    type: Type
    lanes: int = 1


@dataclass(frozen=True)
class Shuffle:
    """Lanes picked from `first` followed by `second`; -1 picks any value. One pick gives a scalar."""

    first: Value
    second: Value
    picks: tuple[int, ...]

    @property
    def type(self) -> Type:
        return self.first.type

    @property
    def lanes(self) -> int:
        return len(self.picks)


@dataclass(frozen=True)
class Address:
    """Element `offset + displacement` of a buffer, and for a vector those after it.

    If `offset` is itself a vector (INT32 or INT64), each lane has its own element.
    """

    buffer: Buffer
    offset: Value
    displacement: Extent = 0


@dataclass(frozen=True)
class Load:
    """Lanes where `mask` is false touch no memory and give 0. On a CPU, a scalar load has no mask."""

    address: Address
    lanes: int = 1
    mask: Value | None = None

    @property
    def type(self) -> Type:
        return self.address.buffer.type


Value: TypeAlias = Literal | RunTime | Name | Operation | Shuffle | Load


@dataclass(frozen=True)
class Let:
    name: Name
    value: Value


@dataclass(frozen=True)
class Declare:
    """Like Let, but Assign may change it. Those made outside a Parallel are not visible inside."""

    name: Name
    value: Value


@dataclass(frozen=True)
class Assign:
    name: Name
    value: Value


@dataclass(frozen=True)
class Store:
    """Lanes where `mask` is false touch no memory. A scalar store has no mask."""

    address: Address
    value: Value
    mask: Value | None = None


LEAST_CLEARED_BYTES = 128  # which hold a whole cache line wherever they start


@dataclass(frozen=True)
class Clear:
    """On x86, zero `count` (INT64) elements in a row, of LEAST_CLEARED_BYTES or more, without fetching them."""

    address: Address
    count: Value


@dataclass(frozen=True)
class Prefetch:
    """A hint, harmless at any address."""

    address: Address
    write: bool = False


@dataclass(frozen=True)
class For:
    """`variable` (INT64) runs over `range(start, stop, step)`; `step` is positive."""

    variable: Name
    start: Value
    stop: Value
    step: int
    body: Block
    unroll: int | None = None  # a hint for a GPU: this many steps at a time
    max_trips: int = field(default=2**63, compare=False, repr=False)
    is_short: bool = False  # a hint for a CPU: it takes a step or two, so other loops should have the registers


@dataclass(frozen=True)
class Bind:
    """In the rest of the block, formulas in sizes take this value for `turn`. A Parallel's workers need their own."""

    turn: Turn
    value: Value


@dataclass(frozen=True)
class If:
    condition: Value
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Parallel:
    """Run `body` once for each `variable` in `0:chunks`, on any worker, and wait for all. There is at least one.

    A worker runs `setup` once, whose names stay visible to its chunks, and mostly takes consecutive
    chunks. No name from outside is visible. Parallels do not nest; code outside them runs as worker 0.
    """

    variable: Name
    chunks: Extent
    setup: Block
    body: Block
    has_long_chunks: bool = False  # so a worker that runs out of chunks goes on polling until the others have too


@dataclass(frozen=True)
class Poll:
    """Ask the caller whether to stop. If so, a worker leaves its Parallel, and other code leaves the kernel."""


@dataclass(frozen=True)
class Fail:
    """Record `site` and `details` (INT64) as the kernel's error and return. Never inside a Parallel."""

    site: int
    details: tuple[Value, ...]


@dataclass(frozen=True)
class Section:
    """A titled block that uses no name from outside, so it can be a function of its own."""

    title: str
    body: Block
    plans: tuple[tuple[TypicalNest, object], ...] = field(default=(), compare=False, repr=False)  # kept for `explain`


@dataclass(frozen=True)
class Launch:
    """Run `body` on a GPU for each `thread` in `0:threads` of each `block` in `0:blocks`, and wait for all.

    No name from outside is visible. Launches do not nest, and outside them a GPU kernel has only HostLoops.
    """

    block: Name
    blocks: Extent
    thread: Name
    threads: int
    body: Block


@dataclass(frozen=True)
class HostLoop:
    """The host makes the launches in `body` once for each value of `turn`, which it passes to them."""

    turn: Turn
    is_reversed: bool
    body: Block


@dataclass(frozen=True)
class Barrier:
    """Wait for all threads of the block, or only for those of this one's warp, and see what they stored."""

    is_for_a_warp: bool = False


@dataclass(frozen=True)
class Exchange:
    """Bind `name` to the scalar `value` of the thread whose number is this one's xor `distance`.

    The whole warp takes part.
    """

    name: Name
    value: Value
    distance: int


@dataclass(frozen=True)
class Atomic:
    """`address = op(address, value)` in one step, for `+ * min max` and, on bools, `and or`."""

    address: Address
    op: str
    value: Value


@dataclass(frozen=True)
class Vote:
    """A Barrier that also binds `name` to whether `value` is true in any thread of the block."""

    name: Name
    value: Value


@dataclass(frozen=True)
class StartCopy:
    """Begin to copy an aligned vector of 4, 8 or 16 bytes to shared memory, or zeros unless the scalar `mask` holds.

    Nothing may touch the target until the thread has awaited the copy, nor another thread until a Barrier after that.
    """

    target: Address
    source: Address
    lanes: int
    mask: Value
    is_reused: bool = False  # a hint: the block will soon read the same memory again


@dataclass(frozen=True)
class CommitCopies:
    """The copies that this thread has started since the last commit, if any, become one batch."""


@dataclass(frozen=True)
class AwaitCopies:
    """Wait for all but the latest `pending` batches of this thread."""

    pending: int


@dataclass(frozen=True)
class LoadMatrices:
    """A whole warp reads four matrices of 8 rows of 16 bytes from shared memory: lane `8*m + r` names row r of the mth.

    In lane `4*r + w`, `name` (4 x UINT32) gets word w of row r of each. They may be transposed first, as 16-bit values.
    """

    name: Name
    address: Address
    is_transposed: bool


@dataclass(frozen=True)
class MultiplyMatrices:
    """A whole warp adds `a @ b.T` to `total`, on tensor cores. Each factor has 16 rows of 8 words, which hold `type`.

    Lane `4*r + w` has these, as (row, word) of a factor (4 x UINT32) or (row, column) of the total (8 x FLOAT32):

        a       (r, w)  (r + 8, w)  (r, w + 4)  (r + 8, w + 4)
        b       (r, w)  (r, w + 4)  (r + 8, w)  (r + 8, w + 4)
        total   (r, 2w)  (r, 2w + 1)  (r + 8, 2w)  (r + 8, 2w + 1),  then the same of the columns from 8 on

    FLOAT32 stands for the words that the operation `tf32` gives.
    """

    total: Name
    a: Value
    b: Value
    type: Type


GpuInstruction: TypeAlias = (
    Launch
    | HostLoop
    | Barrier
    | Exchange
    | Atomic
    | Vote
    | StartCopy
    | CommitCopies
    | AwaitCopies
    | LoadMatrices
    | MultiplyMatrices
)
Instruction: TypeAlias = (
    Let
    | Declare
    | Assign
    | Store
    | Clear
    | Prefetch
    | For
    | Bind
    | If
    | Parallel
    | Poll
    | Fail
    | Section
    | GpuInstruction
)
Block: TypeAlias = tuple[Instruction, ...]


@dataclass(frozen=True)
class LoopKernel:
    """INDEX does not occur here: it has become INT64. A BOOL takes a byte in memory."""

    name: str
    arguments: tuple[Buffer, ...]
    workspace_bytes: Extent
    private_bytes: Extent  # for each worker
    body: Block
