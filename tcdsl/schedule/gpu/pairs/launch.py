"""A loop over blocks of pairs as one launch, with a thread block for each block of rows.

copy the rows' sources
for each block of columns {  await its sources;  barrier;  start to copy the next one's;  the nests, in registers  }
the rows' results go to memory
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from tcdsl.arith.extents import Size, volume
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Repeat, Role, Steps
from tcdsl.ir.loops.builder import ALWAYS, Offset, fixed
from tcdsl.ir.loops.nodes import Bind, Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import FlatProgram, Group, nests_in
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.steps import FlatLoop, in_role, shared_out
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.gpu.builder import GpuContext
from tcdsl.schedule.gpu.nests import write_in_worker
from tcdsl.schedule.gpu.pairs.forms import COLUMN, ROW
from tcdsl.schedule.gpu.pairs.plan import plan_pairs
from tcdsl.schedule.gpu.pairs.products import write_product
from tcdsl.schedule.gpu.pairs.registers import Registers
from tcdsl.schedule.gpu.pairs.stages import Stages


def write_pairs(context: GpuContext, program: FlatProgram, loop: FlatLoop) -> None:
    code, plan, shared = context.code, plan_pairs(program, loop, context.gpu, context.precision), list(shared_out(loop))
    counts = [volume([each.count]) for each in shared]
    flags = [array for array in in_role(program, Role.PRIVATE, loop) if array.name not in plan.held]
    for array in flags:
        context.memory.allocate(array.name, array.type, array.size, Space.SHARED)
    with code.launch(volume(counts), plan.layout.threads) as (block, thread), code.inline(isolated=True):
        for each, digit in zip(shared, code.digits(block, counts), strict=True):
            code.emit(Bind(each.turn, code.scalar(-digit + each.count - 1 if _grows(each) else digit)))
        written = frozenset(nest.written for nest in nests_in(loop))
        _Block(Stages(Registers(context, plan, thread)), written).write(shared[-1].body)
    context.memory.release(*(array.name for array in flags))


def _grows(loop: FlatLoop) -> bool:
    """Whether later turns make longer trips, as under a causal mask. They then start first, to end with the others."""
    counts = [n for step in loop.body if isinstance(step, Repeat) and isinstance(n := step.count, Size)]

    def steps(turn: int) -> int:
        return sum(count.at(lambda symbol: turn if symbol is loop.turn else symbol.typical) for count in counts)

    return steps(loop.typical_count - 1) > steps(0)


@dataclass(frozen=True)
class _Block:
    stages: Stages
    written: frozenset[str]

    def write(self, steps: Steps[FlatNest | Group[FlatNest]]) -> None:
        context = self.stages.registers.context
        for step in steps:
            with context.code.inline(isolated=True):
                if isinstance(step, FlatNest):
                    self._write_nest(step)
                    continue
                assert isinstance(step, Repeat)
                if step.rerun_if:
                    self._write_rerun(step)
                else:
                    self._write_trip(step)

    def _write_rerun(self, loop: FlatLoop) -> None:
        code, buffers = self.stages.code, self.stages.registers.context.memory.buffers
        is_needed = Evaluator(code, buffers, {}).value(loop.rerun_if or TRUE, Point())
        code.branch(is_needed, lambda: self.write(loop.body))

    def _write_trip(self, loop: FlatLoop) -> None:
        code, stages, count = self.stages.code, self.stages, loop.count
        ahead = stages.plan.slots - 1

        def in_turn(number: Offset, write: Callable[[], None]) -> None:
            with code.inline(isolated=True):
                code.emit(Bind(loop.turn, code.scalar(number)))
                stages.slot = code.digits(number, [2])[0] if ahead else fixed(0)
                write()

        def copy(number: Offset) -> None:
            write = functools.partial(in_turn, number, lambda: self._copy(loop, COLUMN))
            code.branch(code.non_negative(-number + count - 1) if ahead else ALWAYS, write)

        self._copy(loop, ROW)
        if ahead:
            copy(fixed(0))
        with code.loop("step", fixed(0), fixed(count), unroll=1) as step:
            if ahead:
                stages.await_copies()
            copy(step + ahead)
            if not ahead:
                stages.await_copies()
            in_turn(step, lambda: self.write(loop.body))
            if not ahead:
                code.barrier()
        stages.await_copies()  # a trip may have no turn

    def _copy(self, loop: FlatLoop, line: str) -> None:
        products = filter(None, (self.stages.plan.products.get(id(nest)) for nest in nests_in(loop)))
        sources = {source: product.nest for product in products for source in product.sources.values()}
        for source, nest in sources.items():
            if source.line == line and not source.is_a_table:
                with self.stages.code.inline(isolated=True):
                    self.stages.copy(source, nest)

    def _write_nest(self, given: FlatNest) -> None:
        registers, plan = self.stages.registers, self.stages.plan
        context, nest = registers.context, replace(plan.nests.get(id(given), given), group_writes=self.written)
        if id(given) not in plan.nests:
            write_in_worker(context, nest, {}, registers.thread, plan.layout.threads)
        else:
            context.plans.append((typical_nest(given), (plan, plan.products.get(id(given)))))
            if product := plan.products.get(id(given)):
                write_product(self.stages, replace(product, nest=nest))
            elif nest.reduced:
                registers.write_row_reduction(nest)
            else:
                registers.write_map(nest)
        if nest.written not in plan.held:
            context.code.barrier()
