"""From a checked Def to the Concrete program of one call.

    sizes = bind_sizes(f, {"X": (8,), "P": (3,)}, {})
    specialise(f, sizes, {"X": (1,), "P": (1,), "Y": (1,)}, prove_bounds(f, sizes))

Each statement is lowered by `conversions`, and follows the scans and Aborts of its run-time checks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from tcdsl.arith.extents import Extent
from tcdsl.arith.size_formulas import Sizes, size_conditions
from tcdsl.arith.sizes import all_tensors, updated_outputs
from tcdsl.ir.concrete.program import Abort, Array, Concrete, Role, row_major
from tcdsl.ir.tensor.nodes import Def, Statement
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.faults import Site
from tcdsl.lower.bounds.proof import Check, Unproved
from tcdsl.lower.bounds.runtime_checks import group_checks, scan
from tcdsl.lower.common.conversions import Converter
from tcdsl.lower.common.exactness import exactness
from tcdsl.lower.specialise.cancelling import with_sizes_cancelled
from tcdsl.lower.specialise.wrapping import with_exact_indices


def specialise(
    definition: Def, sizes: Sizes, strides: Mapping[str, tuple[Extent, ...]], unproved: Unproved
) -> Concrete:
    """An argument that `strides` leaves out is row-major."""
    converter = Converter(definition, sizes)
    roles = {parameter.name: Role.INPUT for parameter in definition.parameters if not parameter.static}
    roles |= dict.fromkeys(definition.outputs, Role.OUTPUT)
    roles |= dict.fromkeys(updated_outputs(definition), Role.UPDATED)

    arrays = {}
    for tensor in all_tensors(definition):
        name, shape = tensor.name, converter.shapes[tensor.name]
        if name in roles:
            layout = tuple(strides[name]) if name in strides else row_major(shape)
            arrays[name] = Array(name, tensor.type, shape, roles[name], layout)
        elif name in definition.tensors:
            arrays[name] = Array(name, tensor.type, shape, Role.TEMPORARY)

    steps: list[Statement | Abort] = []
    sites: list[Site] = []
    free_names = _free_names(definition)
    is_fixed = all(isinstance(size, int) for size in sizes.values())
    conditions = [*([] if is_fixed else size_conditions(definition, sizes)), *unproved.conditions]

    def exact(statement: Statement) -> Statement:
        statement = statement if is_fixed else with_sizes_cancelled(statement)
        found = exactness(statement)
        conditions.extend(found.conditions)
        return with_exact_indices(statement, found)

    def add_scans(statement: Statement, checks: Sequence[Check]) -> None:
        for group in group_checks(checks):
            name = next(free_names)
            arrays[name] = Array(name, Type.INT64, (), Role.TEMPORARY)
            search, abort, site = scan(group, name, len(sites), statement.span)
            steps.extend([exact(search), abort])
            sites.append(site)

    checked = list(zip(definition.statements, unproved.checks, strict=True))
    if not is_fixed:  # wrong run-time sizes are refused before anything is written, as most fixed ones are
        for statement, checks in checked:
            add_scans(statement, [check for check in checks if not check.reads_data])
    for statement, checks in checked:
        add_scans(statement, [check for check in checks if is_fixed or check.reads_data])
        steps.append(exact(converter.statement(statement)))
    return Concrete(definition.name, arrays, tuple(roles), tuple(steps), tuple(sites), tuple(dict.fromkeys(conditions)))


def _free_names(definition: Def) -> Iterator[str]:
    taken = {tensor.name for tensor in all_tensors(definition)}
    taken.update(index.name for statement in definition.statements for index in statement.indices)
    return (name for number in itertools.count() if (name := f"failure{number}") not in taken)
