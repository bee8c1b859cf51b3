"""A FlatProgram to the loop IR of a CPU kernel: one section for each nest, or group of nests."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith.logic import conjunction, conjuncts
from tcdsl.ir.loops.builder import Builder, Offset, fixed
from tcdsl.ir.loops.nodes import LoopKernel, Section, Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import FlatProgram, Group
from tcdsl.ir.tensor.concrete import Abort, Role
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.common.steps import FlatStep, argument_buffers, in_role, steps_with_memory, title_of, write_abort
from tcdsl.schedule.cpu.blocking import best_plan
from tcdsl.schedule.cpu.padding import without_padding
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.cpu.prefetch import Lookahead
from tcdsl.schedule.cpu.stage import Context, Stage, parallel, write_nest
from tcdsl.schedule.machines import Cpu
from tcdsl.support.thresholds import Thresholds

Planner: TypeAlias = Callable[[FlatNest, Cpu], CpuPlan | None]  # None leaves a nest to the cost model


def schedule(program: FlatProgram, cpu: Cpu, thresholds: Thresholds, planner: Planner | None) -> LoopKernel:
    plans: list[tuple[FlatNest, CpuPlan]] = []

    def plan(nest: FlatNest) -> CpuPlan:
        plans.append((nest, (planner(nest, cpu) if planner else None) or best_plan(nest, cpu)))
        return plans[-1][1]

    arguments = argument_buffers(program)
    code, memory = Builder(), Memory(arguments, program.arrays)
    context = Context(code, memory, cpu, thresholds)
    sections = []
    for step in steps_with_memory(program, memory):
        write = functools.partial(_write_step, context, program, step, plan)
        sections.append(Section(title_of(step), code.block(write, isolated=True), tuple(plans)))
        plans.clear()
    return LoopKernel(
        program.name, arguments, memory.peak[Space.WORKSPACE], memory.peak[Space.PRIVATE], tuple(sections)
    )


def _write_step(context: Context, program: FlatProgram, step: FlatStep, plan: Callable[[FlatNest], CpuPlan]) -> None:
    if isinstance(step, Abort):
        write_abort(context.code, context.memory.buffers, step)
    elif isinstance(step, Group):
        _write_group(context, program, step, plan)
    else:
        is_on = Evaluator(context.code, context.memory.buffers, {}).value(step.switch, Point())
        context.code.branch(is_on, lambda: _write_alone(context, step, plan))


def _write_alone(context: Context, nest: FlatNest, plan: Callable[[FlatNest], CpuPlan]) -> None:
    known = conjuncts(nest.switch)
    nest = replace(nest, condition=conjunction(test for test in conjuncts(nest.condition) if test not in known))
    lean = without_padding(nest, context.thresholds)
    write_nest(context, lean or nest, plan(lean or nest), exact=nest if lean else None)


def _write_group(
    context: Context, program: FlatProgram, group: Group[FlatNest], plan: Callable[[FlatNest], CpuPlan]
) -> None:
    code, nests = context.code, group.body
    # Packed copies last from turn to turn, so they take their memory before the temporaries, which share theirs.
    stages = [Stage(context, nest, plan(nest)) for nest in nests]
    lookahead = Lookahead(nests, [stage.plan for stage in stages], context.cpu.l2_bytes)
    counts, last = group.chunk_counts, [1, *group.extents.values()][-1]

    def write_chunk(chunk: Offset) -> None:
        *numbers, run = code.digits(chunk, counts)
        with code.loop("turn", run * group.run, code.minimum((run + 1) * group.run, fixed(last))) as turn:
            outer = dict(zip(group.extents, [*numbers, turn], strict=False))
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
