"""A loop over blocks of pairs as one launch, with a thread block for each block of rows.

copy the rows' sources
for each block of columns {  copy the columns' sources;  barrier;  the nests, in registers;  barrier  }
the rows' results go to memory
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tcdsl.arith.extents import volume
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Repeat, Role, Steps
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
    code, plan, shared = context.code, plan_pairs(program, loop), list(shared_out(loop))
    counts = [volume([each.count]) for each in shared]
    flags = [array for array in in_role(program, Role.PRIVATE, loop) if array.name not in plan.held]
    for array in flags:
        context.memory.allocate(array.name, array.type, array.size, Space.SHARED)
    with code.launch(volume(counts), plan.layout.threads) as (block, thread), code.inline(isolated=True):
        for each, digit in zip(shared, code.digits(block, counts), strict=True):
            code.emit(Bind(each.turn, code.scalar(digit)))
        written = frozenset(nest.written for nest in nests_in(loop))
        _Block(Stages(Registers(context, plan, thread)), written).write(shared[-1].body)
    context.memory.release(*(array.name for array in flags))


@dataclass(frozen=True)
class _Block:
    stages: Stages
    written: frozenset[str]
    is_rare: bool = False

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
        code.branch(is_needed, lambda: replace(self, is_rare=True).write(loop.body))

    def _write_trip(self, loop: FlatLoop) -> None:
        code = self.stages.code
        self._copy(loop, ROW)
        with code.turns(loop.turn, unroll=1):
            self._copy(loop, COLUMN)
            code.barrier()
            self.write(loop.body)
            code.barrier()
        code.barrier()  # a trip may have no turn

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
                write_product(self.stages, replace(product, nest=nest), self.is_rare)
            elif nest.reduced:
                registers.write_row_reduction(nest)
            else:
                registers.write_map(nest)
        if nest.written not in plan.held:
            context.code.barrier()
