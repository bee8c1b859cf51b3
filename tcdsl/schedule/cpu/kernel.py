"""A flat NestProgram to the loop IR of a CPU kernel: one section for each nest, or group of nests."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith.affine import conjunction, conjuncts
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.loops.builder import Builder, Offset, fixed
from tcdsl.ir.loops.nodes import LoopKernel, Section, Space
from tcdsl.ir.nests.nest import Group, Nest, NestProgram
from tcdsl.ir.tensor.concrete import Abort, Role
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.common.steps import argument_buffers, in_role, parts_in_turn, title_of, write_abort
from tcdsl.schedule.cpu.blocking import best_plan
from tcdsl.schedule.cpu.padding import without_padding
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.cpu.prefetch import Lookahead
from tcdsl.schedule.cpu.stage import Context, Stage, parallel, write_nest
from tcdsl.schedule.machines import Cpu

Planner: TypeAlias = Callable[[Nest, Cpu], CpuPlan | None]  # None leaves a nest to the cost model


def schedule(program: NestProgram, cpu: Cpu, planner: Planner | None = None) -> LoopKernel:
    plans: list[tuple[Nest, CpuPlan]] = []

    def plan(nest: Nest) -> CpuPlan:
        plans.append((nest, (planner(nest, cpu) if planner else None) or best_plan(nest, cpu)))
        return plans[-1][1]

    arguments = argument_buffers(program)
    code, memory = Builder(), Memory(arguments, program.arrays)
    context = Context(code, memory, cpu)
    sections = []
    for part in parts_in_turn(program, memory):
        write = functools.partial(_write_part, context, program, part, plan)
        sections.append(Section(title_of(part), code.block(write, isolated=True), tuple(plans)))
        plans.clear()
    return LoopKernel(
        program.name, arguments, memory.peak[Space.WORKSPACE], memory.peak[Space.PRIVATE], tuple(sections)
    )


def _write_part(
    context: Context, program: NestProgram, part: Sequence[Nest | Abort], plan: Callable[[Nest], CpuPlan]
) -> None:
    first = part[0]
    if isinstance(first, Abort):
        write_abort(context.code, context.memory.buffers, first)
    elif first.group is None:
        is_on = Evaluator(context.code, context.memory.buffers, {}).value(first.switch, Point())
        context.code.branch(is_on, lambda: _write_alone(context, first, plan))
    else:
        _write_group(context, program, first.group, [nest for nest in part if isinstance(nest, Nest)], plan)


def _write_alone(context: Context, nest: Nest, plan: Callable[[Nest], CpuPlan]) -> None:
    known = conjuncts(nest.switch)
    nest = replace(nest, condition=conjunction(test for test in conjuncts(nest.condition) if test not in known))
    lean = without_padding(nest)
    write_nest(context, lean or nest, plan(lean or nest), exact=nest if lean else None)


def _write_group(
    context: Context, program: NestProgram, group: Group, nests: Sequence[Nest], plan: Callable[[Nest], CpuPlan]
) -> None:
    code = context.code
    # Packed copies last from turn to turn, so they take their memory before the temporaries, which share theirs.
    stages = [Stage(context, nest, plan(nest)) for nest in nests]
    lookahead = Lookahead(nests, [stage.plan for stage in stages], context.cpu.l2_bytes)
    *extents, last = [nests[0].extents[index] for index in group.indices] or [1]
    counts = [*extents, ceil_div(last, group.run)]

    def write_chunk(chunk: Offset) -> None:
        *numbers, run = code.digits(chunk, counts)
        with code.loop("turn", run * group.run, code.minimum((run + 1) * group.run, fixed(last))) as turn:
            outer = dict(zip(group.indices, [*numbers, turn], strict=False))
            used = [in_role(program, Role.PRIVATE, nest) for nest in nests]
            for number, stage in enumerate(context.memory.holding(stages, used, Space.PRIVATE)):
                with code.inline(isolated=True):
                    stage.writer.each_step = lookahead.step_writer(number, code, context.memory.buffers, outer)
                    stage.write_turn(outer)

    def setup() -> None:
        for stage in stages:
            stage.declare_keys()

    parallel(code, math.prod(counts), setup, write_chunk)
    for stage in stages:
        stage.release()
