"""The "reference" target: the interpreter behind a back end's interface.

Interpreted(definition, {"N": 3}).run([x], [y])   fills y
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tcdsl.arith.sizes import shape_of, updated_outputs
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.tensor.nodes import Def
from tcdsl.reference import interpret
from tcdsl.runtime.forks import compiler_entry


@dataclass(frozen=True)
class Interpreted:
    definition: Def
    sizes: Mapping[str, int]

    kinds = ()
    may_stop_midway = False

    def build(self) -> None:
        pass

    def emit(self, kind: str) -> str:
        raise ValueError(kind)

    def explain(self) -> str:
        return (
            "target: reference\n"
            "slow: each statement is interpreted as written, with nothing fused, tiled, vectorised or threaded\n"
        )

    @compiler_entry
    def run(self, values: Sequence[Any], outputs: Sequence[NDArray]) -> None:
        definition = self.definition
        arrays = {p.name: value for p, value in zip(definition.parameters, values, strict=True) if not p.static}
        named = dict(zip(definition.outputs, outputs, strict=True))
        arrays |= {name: named[name] for name in updated_outputs(definition)}
        for output, result in zip(outputs, interpret(definition, self.sizes, arrays), strict=True):
            output[...] = result

    @property
    def workspace_bytes(self) -> int:
        """Its own copy of each written tensor; the batches in flight are not counted."""
        tensors = self.definition.tensors.values()
        return sum(math.prod(shape_of(tensor, self.sizes)) * tensor.type.bytes for tensor in tensors)
