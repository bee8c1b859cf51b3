"""The prepared call of the "reference" target, which interprets the def.

InterpretedCall(origin, signature).run([x], [y])   fills y
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tcdsl.arith.extents import Extent, typical, volume
from tcdsl.arith.size_formulas import extents_of, size_conditions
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

    @property
    def conditions(self) -> Sequence[Extent]:
        """It checks every subscript as it goes."""
        return size_conditions(self.definition, dict(self.signature.sizes))

    def build(self) -> None:
        self.count_kernel()

    @compiler_entry
    def run(self, values: Sequence[Any], outputs: Sequence[NDArray], symbols: Sequence[int] = ()) -> None:
        self.build()
        definition = self.definition
        sizes: Any = dict(self.signature.at(symbols).sizes)
        arrays = {p.name: value for p, value in zip(definition.parameters, values, strict=True) if not p.static}
        named = dict(zip(definition.outputs, outputs, strict=True))
        arrays |= {name: named[name] for name in self.updated}
        for output, result in zip(outputs, interpret(definition, sizes, arrays), strict=True):
            output[...] = result

    @property
    def workspace_bytes(self) -> int:
        """Its own copy of each written tensor; the batches in flight are not counted."""
        tensors, sizes = self.definition.tensors.values(), dict(self.signature.sizes)
        return sum(typical(volume(extents_of(tensor, sizes))) * tensor.type.bytes for tensor in tensors)
