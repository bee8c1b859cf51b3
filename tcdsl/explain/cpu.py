"""One part of a CPU kernel in words: lanes, tile, copies and threads, then what makes it slow.

Y: sum over k
  16 lanes along j; tile i:6 x j:64; B packed; 64 chunks for the threads, cut along i, j
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import typical
from tcdsl.codegen.llvm import print_llvm, trigonometry
from tcdsl.explain.idle import idle_points
from tcdsl.explain.pairwise import describe_blocks
from tcdsl.explain.winograd import describe_winograd
from tcdsl.explain.words import KernelPart, Names, address_source, arrays_in, ordered_scatter
from tcdsl.ir.concrete.program import Order, Repeat
from tcdsl.ir.dot_instructions import DOT_INSTRUCTIONS
from tcdsl.ir.loops.nodes import Address, Buffer, Clear, Literal, Load, LoopKernel, Operation, Space, Store
from tcdsl.ir.nests.cost import MAX_SHUFFLED_STRIDE
from tcdsl.ir.nests.nest import Nest, TypicalNest
from tcdsl.ir.nests.program import Group
from tcdsl.ir.nests.values import Dot, Total
from tcdsl.ir.tensor.nodes import Binary, Call, Expr, walk
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.winograd.plan import WinogradPlan
from tcdsl.schedule.common.operands import Operand, operand, operands
from tcdsl.schedule.common.steps import shared_out
from tcdsl.schedule.cpu.blocking import is_worth_threads
from tcdsl.schedule.cpu.kernel import Planner
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.machines import Cpu
from tcdsl.support.spelling import counted, listed

_FEW_POINTS = 64  # no schedule makes a difference to a nest with fewer


def describe(part: KernelPart, cpu: Cpu, planner: Planner | None) -> Iterator[str]:
    if not any(map(part.is_spoken_of, part.nests)):
        return
    if isinstance(part.step, Repeat):
        yield describe_blocks(part.step) or _loop_summary(part.step)
        yield from part.outline(_entries(part, cpu, planner))
        return
    if isinstance(part.step, Group):
        chunks = counted(math.prod(map(typical, part.step.chunk_counts)), "chunk")
        yield part.group_heading(part.step, f"in {chunks} for the threads", "cache")
    yield from itertools.chain.from_iterable(_entries(part, cpu, planner))


def _loop_summary(loop: Repeat[Nest | Group[Nest]]) -> str:
    if loop.order is not Order.ANY:
        return "the threads share the work of each turn, and wait for one another"
    if (blocks := math.prod(each.typical_count for each in shared_out(loop))) > 1:
        return f"{blocks} blocks of channels for the threads, each of which takes one through all turns"
    return "one thread runs all turns"


def _entries(part: KernelPart, cpu: Cpu, planner: Planner | None) -> Iterator[list[str]]:
    """The lines of each nest."""
    addresses = [load.address for load in part.find(Load)] + [store.address for store in part.find(Store)]
    apart = {address.buffer.name for address in addresses if address.offset.lanes > 1}
    for nest, (flat, plan) in zip(part.nests, part.section.plans, strict=True):
        assert isinstance(plan, CpuPlan)
        names = Names(nest, flat)
        is_tuned = planner is not None and planner(flat, cpu) is not None
        choices = [*_choices(flat, plan, names, cpu), *["tuned"] * is_tuned]
        if not isinstance(part.step, Repeat) and any(part.find(Clear)):
            choices = ["zeros that bypass the caches"]
        reasons = [*_serial(flat, plan, names, cpu, is_tuned), *_lane_by_lane(flat, plan, names, cpu, apart)]
        reasons += idle_points(nest)
        points = nest.volume if isinstance(part.step, Repeat) else flat.volume
        lines = list(names.entry(choices, reasons if points >= _FEW_POINTS else ())) if part.is_spoken_of(nest) else []
        if nest.rerun and isinstance(nest.rerun.method, WinogradPlan):
            lines = [
                f"  {line}" if flat.is_grouped else line for line in describe_winograd(nest.rerun.method, nest.is_rare)
            ]
        elif nest.is_rare:
            lines = ["  and again, more slowly, if an operand is NaN or could make one"]
        yield [f"  {line}" for line in lines] if isinstance(part.step, Repeat) and not flat.is_grouped else lines


def _choices(nest: TypicalNest, plan: CpuPlan, names: Names, cpu: Cpu) -> Iterator[str]:
    tile = plan.tile
    yield f"{tile.width} lanes along {names(tile.lane)}" if tile.lane else "no lanes"
    if isinstance(nest.value, Dot):
        instruction = DOT_INSTRUCTIONS[nest.value.instruction]
        types = " x ".join(type.value for type in (instruction.left, instruction.right))
        yield f"{instruction.name} sums {instruction.parts} products of {types} in each"
    if math.prod(tile.sizes.values()) > tile.width:
        yield f"tile {names.sizes({index: tile.sizes[index] for index in nest.extents if index in tile.sizes})}"
    if private := arrays_in(*(expr for expr in tile.packed if expr not in plan.shared)):
        yield f"{listed(private)} packed block by block"
    if plan.shared:
        yield f"{listed(arrays_in(*plan.shared))} packed once"
    if nest.is_grouped:
        return
    if (chunks := plan.chunks(nest)) > 1:
        cuts = [names(index) for index in nest.left if plan.count(nest, index) > 1]
        shares = [f"the reduction ({plan.splits} shares)"] * (plan.splits > 1)
        yield f"{chunks} chunks for the threads, cut along {listed([*cuts, *shares])}"
    else:
        yield "one thread" if is_worth_threads(nest, tile, cpu) else "one thread, as there is little work"


def _serial(nest: TypicalNest, plan: CpuPlan, names: Names, cpu: Cpu, is_tuned: bool) -> Iterator[str]:
    if nest.ordered:
        yield ordered_scatter(nest, names)
    judge = "the tuning record" if is_tuned else "the cost model"
    if plan.tile.lane is None:
        why = f"{judge} chose none along {names(*nest.free)}" if nest.free else "no other index is left"
        yield f"slow: no lanes, as {why}"
    if not nest.is_grouped and plan.chunks(nest) == 1 and is_worth_threads(nest, plan.tile, cpu):
        why = f"{judge} chose no cut along {names(*nest.free)}" if nest.free else "no other index is left"
        yield f"slow: one thread, as {why}"


def _lane_by_lane(nest: TypicalNest, plan: CpuPlan, names: Names, cpu: Cpu, apart: set[str]) -> Iterator[str]:
    """`apart` has the arrays that the code reaches with an address for each lane. Others may be turned in registers."""
    if (lane := plan.tile.lane) is None:
        return
    for source in operands(nest, *nest.inputs):
        is_gathered = source.element.array in apart and source.expr not in plan.tile.packed
        if is_gathered and (why := _why_apart(source, lane, names)):
            yield f"slow: {source.element.array} is gathered lane by lane, as {why}"
    target = operand(nest.target, nest.extents)
    if target.element.array in apart and (why := _why_apart(target, lane, names)):
        yield f"slow: {target.element.array} is stored lane by lane, as {why}"
    calls = {
        node.function if isinstance(node, Call) else node.op: len(node.operands)
        for node in walk(nest.value, nest.condition, nest.result)
        if isinstance(node, Call | Binary) and node.type.is_float and _is_vector(node, nest, lane)
        if node.operands[0].type.is_float  # which leaves out `random`
    }
    if slow := [name for name, arity in calls.items() if _calls_the_library(name, arity, cpu)]:
        yield f"slow: the C library is called lane by lane for {listed(slow)}"


def _is_vector(node: Expr, nest: TypicalNest, lane: str) -> bool:
    return lane in indices_of(node) or (lane in nest.left and any(isinstance(part, Total) for part in walk(node)))


def _why_apart(source: Operand, lane: str, names: Names) -> str | None:
    if lane in source.hidden:
        return f"its addresses {address_source(source.element)}"
    stride = abs(source.strides.get(lane, 0))
    return f"a step of {names(lane)} is {stride} elements" if stride > MAX_SHUFFLED_STRIDE else None


@functools.cache
def _calls_the_library(op: str, arity: int, cpu: Cpu) -> bool:
    """Asks the printer. LLVM makes `frem` a call, and the trigonometry calls the library for huge arguments only."""
    address = Address(Buffer("x", Type.FLOAT32, Space.ARGUMENT, 0, 4), Literal(0, Type.INT64))
    store = Store(address, Operation(op, (Load(address, 4),) * arity, Type.FLOAT32, 4))
    text = print_llvm(LoopKernel("probe", (address.buffer,), 0, 0, (store,)), cpu)
    return (".libm." in text or " frem " in text) and not hasattr(trigonometry, op)
