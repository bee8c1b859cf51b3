"""How much accuracy a kernel may give up for speed.

Precision("fast") is Precision.FAST
"""

from __future__ import annotations

from enum import Enum


class Precision(Enum):
    STRICT = "strict"  # an output's error is bounded against its own terms
    FAST = "fast"  # it is bounded against the largest output, and subnormal numbers may count as 0
