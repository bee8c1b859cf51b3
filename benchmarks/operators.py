"""Norms, losses and signal operators of `tcdsl.ops` against their peers: the forward pass, and a training step."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import losses, signals
from benchmarks.attention import RESULTS
from benchmarks.harness import Case, Settings, compete

# Each module has KINDS, the names of its operators, and cases(kind, result), which yields a Case for each shape.
_MODULES = (losses, signals)
_MODULE_OF = {kind: module for module in _MODULES for kind in module.KINDS}
FILTERS = {"kind": tuple(_MODULE_OF), "result": RESULTS}


def cases(settings: Settings) -> Iterator[Case]:
    for kind, result in settings.combinations(FILTERS):
        yield from _MODULE_OF[kind].cases(kind, result)


def run(settings: Settings) -> bool:
    return compete(cases(settings), settings)
