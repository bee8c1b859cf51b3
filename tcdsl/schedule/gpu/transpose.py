"""A map that reads along one index and writes along another, transposed in shared memory so that both coalesce.

Y(i, j) = X(j, i)      ->      a block reads 32 x 32 of X along i, and then writes that of Y along j
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tcdsl.arith.affine import expr_of, variable
from tcdsl.arith.extents import pieces, volume
from tcdsl.ir.loops.builder import Offset, fixed
from tcdsl.ir.loops.nodes import Space, Value
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, rewrite
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.operands import Operand, operand, operands
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.gpu.builder import GpuContext
from tcdsl.schedule.machines import WARP

_ROWS = 8  # of threads
_MIN_EXTENT = 12  # a narrower square leaves more threads idle than scattered accesses waste
_MAX_TURNED = 4
_CELL = expr_of(variable("@read") * (WARP + 1) + variable("@write"))  # the odd pitch avoids bank conflicts


def write_transpose(context: GpuContext, nest: FlatNest) -> bool:
    """False if the nest is not of this kind."""
    if (
        nest.reduction
        or nest.ragged
        or (writing := _unit_index(nest, operand(nest.target, nest.typical_extents))) is None
    ):
        return False
    crossing = [x for x in operands(nest, nest.value) if abs(x.strides.get(writing, 0)) > 1 and _unit_index(nest, x)]
    if not crossing or (reading := _unit_index(nest, crossing[0])) is None:
        return False
    turned = [source.element for source in crossing if _unit_index(nest, source) == reading][:_MAX_TURNED]
    _write(context, nest, {"@read": reading, "@write": writing}, turned)
    return True


def _unit_index(nest: FlatNest, source: Operand) -> str | None:
    units = [index for index, stride in source.strides.items() if abs(stride) == 1]
    return next((index for index in units if nest.typical_extents[index] >= _MIN_EXTENT and not source.hidden), None)


def _write(context: GpuContext, nest: FlatNest, sides: Mapping[str, str], turned: list[Element]) -> None:
    code = context.code
    context.plans.append((typical_nest(nest), sides))
    copies: dict[Expr, Expr] = {}
    for element in turned:
        buffer = context.scratch(element.array, element.type, WARP * (WARP + 1), Space.SHARED)
        copies[element] = Element(buffer.name, _CELL, (), None, element.type)
    value = rewrite(nest.value, lambda node: copies.get(node, node))
    sizes = {index: 1 for index in nest.extents if index not in sides.values()} | dict.fromkeys(sides.values(), WARP)
    counts = [pieces(nest.extents[index], size) for index, size in sizes.items()]

    def fetch(evaluator: Evaluator) -> None:
        for element, copy in copies.items():
            evaluator.store(copy, Point(), evaluator.value(element, Point()))

    def store(evaluator: Evaluator) -> None:
        masks = [evaluator.value(nest.condition, Point()), *(evaluator.holds(guard, Point()) for guard in nest.guards)]
        result = evaluator.value(nest.result, Point(), evaluator.value(value, Point()))
        evaluator.store(nest.target, Point(), result, code.both(*masks))

    with code.launch(volume(counts), WARP * _ROWS) as (block, thread):
        corner = {index: digit * sizes[index] for index, digit in zip(sizes, code.digits(block, counts), strict=True)}
        row, column = code.digits(thread, [_ROWS, WARP])

        def sweep(along: str, across: str, body: Callable[[Evaluator], None]) -> None:
            with code.loop("row", fixed(0), fixed(WARP), _ROWS, unroll=WARP // _ROWS) as first:
                origin: dict[str, Offset] = {**corner, along: column, across: first + row}
                inside: list[Value] = []
                for side, index in sides.items():
                    origin[index] += origin[side]
                    inside.append(code.non_negative(-origin[index] + nest.extents[index] - 1))
                code.branch(code.both(*inside), lambda: body(Evaluator(code, context.memory.buffers, origin)))

        sweep("@read", "@write", fetch)
        code.barrier()
        sweep("@write", "@read", store)
