"""What one point of a nest reads and computes, which is the same for all of its register tiles.

Y(i, j) +=! abs(A(i, k) - B(j, k))      ->      two operands, three simple operations, a constant in a register
"""

from __future__ import annotations

from typing import NamedTuple

from tcdsl.arith.affine import Ranges, coefficients, expr_of, indices_of, is_linear
from tcdsl.ir.dot_instructions import DOT_INSTRUCTIONS
from tcdsl.ir.nests.cost import computed_nodes, cost, own_cost
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.ir.nests.values import Dot
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr, Reduction, Unary, walk
from tcdsl.ir.types import Type
from tcdsl.schedule.common.operands import absorbed_guards, operand, operands
from tcdsl.schedule.cost_tables import CpuCosts
from tcdsl.schedule.cpu.bands import live_share, parallel_guards
from tcdsl.schedule.cpu.ragged import untiled
from tcdsl.schedule.machines import Cpu

MAX_INSTRUCTIONS = 700  # in one step of a tile: bounds the compile time
_COSTLY = 8  # a builtin of this cost is mostly multiplications, and its constants are loaded as they are needed
_EXTREME_OPERATIONS = 3  # a float's maximum that keeps NaN
_NARROWING_OPERATIONS = 6  # of rounding to bfloat16


class Operations(NamedTuple):
    """On vectors. Fewer of a core's units can multiply than can add, compare or blend."""

    total: float = 0
    multiplications: float = 0


def _operations_of(node: Expr, costs: CpuCosts) -> Operations:
    if (count := own_cost(node)) >= _COSTLY:
        return Operations(count * costs.builtin_factor, count * costs.builtin_factor)
    return Operations(count, isinstance(node, Dot) or (isinstance(node, Binary) and node.op == "*"))


def _is_random(node: Expr) -> bool:
    return isinstance(node, Call) and node.function == "random"


def _needs_a_constant(node: Expr) -> bool:
    if isinstance(node, Call | Unary):
        return node.type.is_float and (isinstance(node, Unary) or node.function in ("abs", "fabs", "copysign"))
    return isinstance(node, Const) and node.type.is_float


class TileWork:
    def __init__(self, nest: TypicalNest, cpu: Cpu, ranges: Ranges, max_accumulators: int) -> None:
        self.nest, self.cpu, self.ranges = nest, cpu, ranges
        self.operands = operands(nest, nest.value, nest.condition)
        self.target = operand(nest.target, nest.extents)
        self.late_operands = [source for source in operands(nest, nest.result) if source.indices]
        self.footprints = {source.expr: source.distinct(nest.extents) for source in self.operands}
        self.inner_guards = [guard for guard in nest.guards if not nest.is_outer(expr_of(guard))]
        self.absorbed = {source.expr: absorbed_guards(nest, source) for source in self.operands if self.inner_guards}
        inner = [guard for guard in self.inner_guards if is_linear(guard) and nest.reduction]
        shares = [(list(coefficients(band[0])), live_share(nest, band)) for band in parallel_guards(inner)]
        self.borders = [(indices, live) for indices, live in shares if cpu.costs.min_border_share <= live < 1]
        # In a scatter such as Y(I(i), j), the index i is better spent on threads than on scattered lanes.
        self.free = [index for index in nest.free if not (nest.ordered and index in self.target.hidden)]
        self.free = [index for index in self.free if index not in untiled(nest)]
        nodes = list(computed_nodes(nest.value, nest.condition))
        subscripts = set(walk(*(source.element.offset for source in self.operands)))
        apart = subscripts.union(*(node.operands for node in nodes if _is_random(node)))  # these go in 32-bit halves
        types = [node.type for node in nodes if node not in apart and indices_of(node)]  # others stay scalars
        widest = max(4, *(type.bytes for type in types if type is not Type.INDEX), nest.value.type.bytes)
        self.element_bytes, self.full_width = widest, cpu.vector_bytes // widest
        self.subscripts = subscripts
        self.operations = self._operations(nodes)
        self.result_cost = cost(nest.result) + _NARROWING_OPERATIONS * (nest.target.type is Type.BFLOAT16)
        self.point_cost = max(1, sum(map(own_cost, nodes)) + len(self.operands) // 3)
        conversions = sum(own_cost(source.expr) for source in self.operands)
        is_one_instruction = sum(map(own_cost, nodes)) - conversions <= (1 if nest.is_float_sum else 0)
        self.temporaries = 1 if is_one_instruction else 2 if self.point_cost < 16 else 6  # in registers
        if isinstance(nest.value, Dot):
            self.temporaries = DOT_INSTRUCTIONS[nest.value.instruction].operations
        self.constants = sum(_needs_a_constant(node) for node in nodes if node not in subscripts)
        room = cpu.registers - 2 if nest.reduction else max(cpu.registers // 2, self.full_width)
        if cpu.vector_bytes == 16:  # there, a broadcast operand takes a register of its own while it waits
            room = min(room, cpu.registers * 3 // 4)
        self.max_accumulators = max(1, min(room, max_accumulators, MAX_INSTRUCTIONS // self.point_cost))

    def _operations(self, nodes: list[Expr]) -> dict[frozenset[str], Operations]:
        """By the indices that they depend on."""
        nest, everything = self.nest, frozenset(self.nest.extents)
        is_dot = isinstance(nest.value, Dot)
        is_fused = is_dot or (isinstance(nest.value, Binary) and nest.value.op == "*" and nest.is_float_sum)
        counts = [
            (
                everything if is_fused and node is nest.value else indices_of(node),
                *_operations_of(node, self.cpu.costs),
            )
            for node in nodes
        ]
        if isinstance(nest.value, Dot):  # some such instructions leave the addition to another
            counts.append((everything, DOT_INSTRUCTIONS[nest.value.instruction].operations - 1, 0))
        elif nest.reduction and not is_fused:
            is_extreme = nest.reduction not in (Reduction.SUM, Reduction.PRODUCT) and nest.value.type.is_float
            counts.append((everything, _EXTREME_OPERATIONS if is_extreme else 1, 0))
        operations: dict[frozenset[str], Operations] = {}
        for indices, total, multiplications in counts:
            old = operations.get(indices, Operations())
            operations[indices] = Operations(old.total + total, old.multiplications + multiplications)
        return operations
