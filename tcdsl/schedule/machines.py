"""What the scheduler knows about a processor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar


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
    store_cost: ClassVar[int] = 6  # about the operations that take as long as writing a float and fetching it again


WARP = 32
STATIC_SHARED_BYTES = 48 * 1024  # a block that wants more has to ask for it at the launch


@dataclass(frozen=True)
class Gpu:
    """Everything follows from the architecture, so all cards of one get the same code and the same bits."""

    arch: int  # 80 for sm_80
    store_cost: ClassVar[int] = 40  # as for a Cpu

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def shared_bytes(self) -> int:
        """The most that one block can have."""
        return 1024 * {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.arch, 99)

    @property
    def multiprocessors(self) -> int:
        """Of a large card."""
        return {75: 40, 80: 108, 86: 84}.get(self.arch, 132)

    @property
    def threads(self) -> int:
        """How many keep such a card's memory busy."""
        return 1024 * self.multiprocessors
