"""Finding the tuning record of a kernel for a CPU.

find_record(origin, signature)   ->  its bytes, or None
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from tcdsl.driver.origin import Origin
from tcdsl.driver.signature import CallSignature
from tcdsl.runtime.store import TUNING, digest
from tcdsl.runtime.targets import cpu_target
from tcdsl.schedule.machines import Cpu


def cpu_of(signature: CallSignature) -> Cpu:
    return cpu_target(signature.target.partition(":")[2] or None)


def tuning_keys(origin: Origin, signature: CallSignature) -> Iterator[str]:
    """Those that a record may be kept under, the present one first."""
    # Records outlive the compiler, so their key holds only what the user chose, and must never change.
    types = [parameter.type.value for parameter in origin.bound(signature.num).parameters]
    chosen = types, sorted(signature.sizes), sorted(signature.strides), cpu_of(signature).name
    return (digest(text, *chosen) for text in origin.sources())


def find_record(origin: Origin, signature: CallSignature) -> bytes | None:
    records = map(TUNING.read, tuning_keys(origin, signature)) if os.path.isdir(TUNING.folder) else ()
    return next(filter(None, records), None)
