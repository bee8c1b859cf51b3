"""The prepared call of the "reference" target, which interprets the def.

InterpretedCall(origin, signature).run([x], [y])   fills y
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tcdsl.arith.sizes import shape_of
from tcdsl.driver.prepared import PreparedCall
from tcdsl.ir.dtypes import NDArray
from tcdsl.reference import interpret
from tcdsl.runtime.forks import compiler_entry


class InterpretedCall(PreparedCall):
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
        arrays |= {name: named[name] for name in self.updated}
        for output, result in zip(outputs, interpret(definition, self.sizes, arrays), strict=True):
            output[...] = result

    @property
    def workspace_bytes(self) -> int:
        """Its own copy of each written tensor; the batches in flight are not counted."""
        tensors = self.definition.tensors.values()
        return sum(math.prod(shape_of(tensor, self.sizes)) * tensor.type.bytes for tensor in tensors)
