"""What the scheduler knows about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from tcdsl.ir.dot_instructions import DotInstruction
from tcdsl.ir.types import Type
from tcdsl.schedule.cost_tables import ANY_GPU, ZEN_3, CpuCosts, GpuCosts
from tcdsl.support.precision import Precision


@dataclass(frozen=True)
class Cpu:
    name: str  # LLVM's
    triple: str
    features: str  # LLVM's, beyond those that the name implies
    vector_bytes: int
    registers: int
    has_fma: bool
    has_masks: bool  # masked vector loads and stores are single instructions
    l1_bytes: int
    l2_bytes: int
    dots: tuple[DotInstruction, ...] = ()
    costs: CpuCosts = ZEN_3


WARP = 32
GPU_LINE_BYTES, SECTOR_BYTES = 128, 32  # a cache line, and the parts in which it is fetched
BANK_ROW_BYTES = 128  # shared memory serves one word from each of its 32 banks in a cycle
STATIC_SHARED_BYTES = 48 * 1024  # a block that wants more has to ask for it at the launch


@dataclass(frozen=True)
class Gpu:
    """Everything follows from the architecture, so all cards of one get the same code and the same bits."""

    arch: int  # 80 for sm_80
    costs: GpuCosts = ANY_GPU

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block of threads can have."""
        return 1024 * {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.arch, 99)

    @property
    def portable_shared_bytes(self) -> int:
        """What all cards have that take its machine code: that for sm_80 also runs on sm_86 and sm_89."""
        return Gpu(86).shared_bytes if self.arch == 80 else self.shared_bytes

    @property
    def multiprocessors(self) -> int:
        """How many a large card of this architecture has."""
        return {75: 40, 80: 108, 86: 84}.get(self.arch, 132)

    @property
    def threads(self) -> int:
        """How many threads keep such a card's memory busy."""
        return 1024 * self.multiprocessors

    def tensor_types(self, precision: Precision) -> tuple[Type, ...]:
        """What its tensor cores may multiply. They round float32 to TF32, which has 11 bits."""
        if self.arch < 80:
            return (Type.FLOAT16,)
        return Type.FLOAT16, Type.BFLOAT16, *([Type.FLOAT32] if precision is Precision.FAST else [])
