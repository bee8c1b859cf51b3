"""What --dynamic asks for: the sizes and static scalars of a def, with a symbol for each that it names.

--size N=8,C=64 --dynamic N,H   ->  {"N": a symbol, typically 8, "C": 64, "H": a symbol, typically 256}
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tcdsl.arith.extents import Extent
from tcdsl.arith.size_formulas import extents_of
from tcdsl.driver.declared import declared_draft
from tcdsl.driver.origin import Origin
from tcdsl.driver.roles import constant_names
from tcdsl.driver.spec import Dynamic, Spec
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError


def with_symbols(
    origin: Origin, num: Type, values: Mapping[str, int | None], dynamic: Sequence[str]
) -> dict[str, Extent]:
    """Only a name in `dynamic` may have no value."""
    definition = origin.bound(num)
    constants, statics = constant_names(definition), {p.name for p in definition.parameters if p.static}
    given: dict[str, int | Dynamic] = {name: value or 0 for name, value in values.items()}
    for name in dynamic:
        if name in constants:
            hint = f"take {name} out of --dynamic, and give its value in --size"
            raise ArgumentError(f"{name} cannot be a run-time size, as {constants[name]}", hint=hint)
        value = values[name]
        given[name] = Dynamic(max(value, 0) if value and name in statics else value)  # an offset may be negative
    return declared_draft(origin, "cpu", num, given).sizes


def specs(definition: Def, sizes: Mapping[str, Extent]) -> list[Spec | Dynamic | int]:
    """The arguments of `tcdsl.compile`."""

    def declared(size: Extent) -> int | Dynamic:
        return size if isinstance(size, int) else Dynamic(max(size.typical, 0))

    return [
        declared(sizes[p.name]) if p.static else Spec(map(declared, extents_of(p, sizes)), p.type.value)
        for p in definition.parameters
    ]
