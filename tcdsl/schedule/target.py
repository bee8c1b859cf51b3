"""What the scheduler knows about a processor."""

from __future__ import annotations

from dataclasses import dataclass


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
