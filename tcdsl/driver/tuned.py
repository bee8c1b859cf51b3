"""Finding the tuning record of a kernel for a CPU, or for a GPU's architecture.

find_record(origin, signature)   ->  its bytes, or None
tuned_sizes().may_have((64, 3))  ->  False, with no look at the disk, unless some record is for these sizes
"""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tcdsl.driver.origin import Origin
from tcdsl.driver.signature import CallSignature
from tcdsl.runtime.cuda.driver import opened_archs
from tcdsl.runtime.store import TUNING, digest
from tcdsl.runtime.targets import cpu_target, gpu_target
from tcdsl.schedule.machines import Cpu, Gpu
from tcdsl.support.precision import Precision

_ARCHS = range(75, 200)  # a record's key is a hash, so each has to be looked for
_SIZES: dict[str, tuple[int, ...]] = {}  # by key, which is a hash of them, so each record is read once


def cpu_of(signature: CallSignature) -> Cpu:
    return cpu_target(signature.target.partition(":")[2] or None)


def tuning_keys(
    origin: Origin, signature: CallSignature, gpu: Gpu | None = None, is_deterministic: bool = False
) -> Iterator[str]:
    """Those that a record may be kept under, the present one first."""
    # Records outlive the compiler, so their key holds only what the user chose, and must never change.
    types = [parameter.type.value for parameter in origin.bound(signature.num).parameters]
    chosen = types, sorted(signature.sizes), sorted(signature.strides), (gpu or cpu_of(signature)).name
    if is_deterministic:  # a GPU's kernel without floating atomics, which has other nests
        return iter([digest(origin.source, *chosen, origin.precision.value, "deterministic")])
    if origin.precision is not Precision.STRICT:  # its nests may be others, and no release had it under a former text
        return iter([digest(origin.source, *chosen, origin.precision.value)])
    return (digest(text, *chosen) for text in origin.sources())


def find_record(
    origin: Origin, signature: CallSignature, gpu: Gpu | None = None, is_deterministic: bool = False
) -> bytes | None:
    keys = tuning_keys(origin, signature, gpu, is_deterministic) if os.path.isdir(TUNING.folder) else iter(())
    return next(filter(None, map(TUNING.read, keys)), None)


def has_record(origin: Origin, signature: CallSignature) -> bool:
    """If the target is just "cuda": for any GPU that this process has used."""
    family, _, name = signature.target.partition(":")
    if family != "cuda":
        return family == "cpu" and bool(find_record(origin, signature))
    gpus = [gpu_target(name)] if name else map(Gpu, opened_archs())
    return any(
        find_record(origin, signature, gpu, is_deterministic) for gpu in gpus for is_deterministic in (False, True)
    )


def tuned_gpus(origin: Origin, signature: CallSignature) -> list[Gpu]:
    """The architectures that have a record."""
    return [gpu for gpu in map(Gpu, _ARCHS) if find_record(origin, signature, gpu)]


@dataclass(frozen=True)
class TunedSizes:
    """The sizes that records say they are for, each set in order. None stands for a record that does not say."""

    known: frozenset[tuple[int, ...] | None] = frozenset()

    def may_have(self, sizes: Sequence[int]) -> bool:
        return bool(self.known) and (tuple(sorted(sizes)) in self.known or None in self.known)


def tuned_sizes() -> TunedSizes:
    """Those of the records that are on the disk now."""
    try:
        files = [file for file in TUNING.entries() if file.name.endswith(".tcdsl")]
    except OSError:
        return TunedSizes()
    return TunedSizes(frozenset(_sizes_in(file.name.removesuffix(".tcdsl")) for file in files))


def _sizes_in(key: str) -> tuple[int, ...] | None:
    if key in _SIZES:
        return _SIZES[key]
    if (record := TUNING.read(key)) is None:
        return ()
    try:
        sizes = json.loads(record)["about"]["sizes"].values()
        return _SIZES.setdefault(key, tuple(sorted(map(operator.index, sizes))))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
