"""A program's loops to the loop IR. Their nests are written by `nest_writer.py`, in one of two ways.

    for t { each nest on all threads }          the threads wait for one another in each turn
    parallel block { for t { each nest } }      inside a loop in any order: one worker takes a block through all turns

A worker packs what no turn changes only once, and keeps its smallest arrays on its stack, or in registers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Set
from dataclasses import replace

from tcdsl.arith.affine import expr_of
from tcdsl.arith.extents import Extent, Size, Turn, as_expr, maximum, most, pieces, size_of, typical, volume, widest
from tcdsl.arith.integers import round_up
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Role, Steps, leaves
from tcdsl.ir.loops.builder import Offset, fixed, integer, known
from tcdsl.ir.loops.nodes import Address, Bind, Block, Instruction, Load, Parallel, Space
from tcdsl.ir.loops.traverse import instructions_in, map_blocks
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import FlatProgram, Group, nests_in
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, walk
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.steps import FlatLoop, FlatStep, in_role, nest_runs, shared_out, write_abort
from tcdsl.schedule.cpu.block_prefetch import block_prefetcher
from tcdsl.schedule.cpu.nest_writer import CpuContext, NestWriter, parallel
from tcdsl.schedule.cpu.plan import CpuPlan

_TURN = "@turn"  # tells the cost model how often a nest runs, and so what packing once is worth
_MANY_TURNS = 1 << 20
_STACK_ARRAY_BYTES = 1024  # a larger array would not stay in registers anyway
_STACK_BYTES = 1 << 16
_STATE_VECTORS = 8  # half of AVX2's registers


def write_in_order(context: CpuContext, loop: FlatLoop, write_step: Callable[[FlatStep], None]) -> None:
    code, memory = context.code, context.memory
    cell = memory.allocate(memory.new_name(loop.turn.name), Type.INT64, 1, Space.WORKSPACE)
    address = Address(cell, integer(0))
    with code.turns(loop.turn, loop.order is Order.DOWN):
        with code.scope() as body:
            for step in loop.body:
                with code.inline(isolated=True):
                    write_step(step)
        if any(isinstance(instruction, Parallel) for instruction in instructions_in(tuple(body))):
            code.store(address, known(size_of(loop.turn)))
        for instruction in _telling_workers(tuple(body), Bind(loop.turn, Load(address))):
            code.emit(instruction)
    memory.release(cell.name)


def _telling_workers(block: Block, bind: Bind) -> Block:
    def told(instruction: Instruction) -> Instruction:
        if isinstance(instruction, Parallel):
            return replace(instruction, setup=(bind, *instruction.setup))
        return map_blocks(instruction, lambda inner: _telling_workers(inner, bind))

    return tuple(map(told, block))


def write_in_workers(
    context: CpuContext, program: FlatProgram, loop: FlatLoop, plan: Callable[[FlatNest], CpuPlan]
) -> None:
    code, memory = context.code, context.memory
    shared = list(shared_out(loop))
    written = frozenset(nest.written for nest in nests_in(loop))
    nests = [_in_a_worker(nest.switched_on(), times, written) for nest, times in nest_runs(loop)]
    private = in_role(program, Role.PRIVATE, loop)
    for array in private:
        memory.allocate(array.name, array.type, array.size, _space_for(array, context))
    writers = [NestWriter(context, nest, _unrolled(nest, plan(nest), context)) for nest in nests]
    counts = [volume([each.count]) for each in shared]
    blocks = volume(counts)
    run = 1 if blocks == 1 else pieces(context.thresholds.loop_chunk_work, maximum(_work(shared[-1].body), 1))

    def setup() -> None:
        for writer in writers:
            writer.declare_keys()

    def write_chunk(chunk: Offset) -> None:
        first = code.times(chunk, run)
        with code.loop("block", first, code.minimum(first + run, fixed(blocks))) as block, code.inline(isolated=True):
            for each, number in zip(shared, code.digits(block, counts), strict=True):
                code.emit(Bind(each.turn, code.scalar(number + each.turn.range.start)))
            _write_alone(context, shared[-1], iter(writers))

    parallel(code, pieces(blocks, run), setup, write_chunk)
    memory.release(*(array.name for array in private))
    for writer in writers:
        writer.release()


def _work(steps: Steps[FlatNest | Group[FlatNest]]) -> Extent:
    """That of a block, for which only the turns of its longest loop count as they are at run time."""
    loops = [step for step in steps if isinstance(step, Repeat)]
    own = sum(step.volume * (1 + cost(step.value)) for step in steps if isinstance(step, FlatNest))
    works = ((1 if loop.order is Order.ANY else volume([widest(loop.count)])) * _work(loop.body) for loop in loops)
    return max(works, key=typical, default=0) + own


def _in_a_worker(nest: FlatNest, times: int, written: Set[str]) -> FlatNest:
    """As a member of a group, whose operands are new each time if the loop writes them or moves along them."""
    elements = [node for node in walk(*nest.inputs) if isinstance(node, Element)]
    changes_shape = _turns_in(*map(as_expr, nest.extents.values()), *map(expr_of, nest.guards))
    fresh = {element.array for element in elements if changes_shape or _turns_in(element)}
    extents = {_TURN: min(times, _MANY_TURNS), **nest.extents}
    return replace(nest, extents=extents, group_indices=(_TURN,), group_writes=frozenset(written | fresh))


def _unrolled(nest: FlatNest, plan: CpuPlan, context: CpuContext) -> CpuPlan:
    """A short map is one tile if it uses the stack: one loop over a state, however cold, keeps it out of registers."""
    tile, buffers = plan.tile, context.memory.buffers
    used = (buffers[node.array] for node in walk(nest.target, *nest.inputs) if isinstance(node, Element))
    if tile.lane is None or tile.packed or nest.reduction or set(nest.extents) != {_TURN, tile.lane}:
        return plan
    extent = nest.extents[tile.lane]
    if not isinstance(extent, int) or extent > _STATE_VECTORS * tile.width:
        return plan
    if all(buffer.space is not Space.STACK for buffer in used):
        return plan
    whole = replace(tile, sizes={**tile.sizes, tile.lane: round_up(extent, tile.width)})
    return replace(plan, tile=whole, blocks={**plan.blocks, tile.lane: extent})


def _turns_in(*roots: Expr) -> set[Turn]:
    return {turn for node in walk(*roots) if isinstance(node, Size) for turn in node.turns}


def _space_for(array: Array, context: CpuContext) -> Space:
    is_small = isinstance(array.size, int) and 0 < array.size * array.type.bytes <= _STACK_ARRAY_BYTES
    return Space.STACK if is_small and most(context.memory.peak[Space.STACK]) < _STACK_BYTES else Space.PRIVATE


def _switch_of(loop: FlatLoop) -> Expr:
    """A flag that reads nothing that the loop writes, and without which it changes nothing."""
    switches = {nest.switch for nest in nests_in(loop) if nest.written in loop.carried}
    written, has_checks = (
        {nest.written for nest in nests_in(loop)},
        any(isinstance(s, Abort) for s in leaves(loop.body)),
    )
    match [*switches]:
        case [Element() as flag] if not (has_checks or _turns_in(flag)):
            return TRUE if any(isinstance(node, Element) and node.array in written for node in walk(flag)) else flag
    return TRUE


def _write_loop(context: CpuContext, loop: FlatLoop, writers: Iterator[NestWriter]) -> None:
    with context.code.turns(loop.turn, loop.order is Order.DOWN):
        _write_alone(context, loop, writers, TRUE if loop.rerun_if else _switch_of(loop))


def _write_alone(context: CpuContext, loop: FlatLoop, writers: Iterator[NestWriter], tested: Expr = TRUE) -> None:
    """One turn. `tested` is a switch that is known to be on."""
    code, buffers = context.code, context.memory.buffers
    for step in loop.body:
        with code.inline(isolated=True):
            if isinstance(step, Repeat):
                is_on = Evaluator(code, buffers, {}).value(step.rerun_if or _switch_of(step), Point())
                code.branch(is_on, functools.partial(_write_loop, context, step, writers))
            elif isinstance(step, Abort):
                write_abort(code, buffers, step)
            else:
                assert isinstance(step, FlatNest)
                writer = next(writers)
                if writer.nest.tile and writer.nest.reduction:
                    writer.each_tile = block_prefetcher(
                        code, buffers, loop, writer.nest, writer.plan.tile, context.cpu.l2_bytes
                    )
                is_on = Evaluator(code, buffers, {}).value(TRUE if step.switch is tested else step.switch, Point())
                code.branch(is_on, functools.partial(writer.write_turn, {_TURN: fixed(0)}))
