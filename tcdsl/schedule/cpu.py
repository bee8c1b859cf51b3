"""A flat Program to the loop IR of a CPU kernel: one section for each nest, or group of nests."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from tcdsl.ir.concrete import Abort, Array, Role
from tcdsl.ir.nest import Element, Group, Nest, Program
from tcdsl.ir.nodes import walk
from tcdsl.schedule.blocking import best_plan
from tcdsl.schedule.builder import Builder, Offset, fixed
from tcdsl.schedule.evaluate import Evaluator, Point
from tcdsl.schedule.loops import Buffer, Fail, LoopKernel, Section, Space
from tcdsl.schedule.memory import Memory
from tcdsl.schedule.padding import without_padding
from tcdsl.schedule.prefetch import Lookahead
from tcdsl.schedule.stage import Context, Stage, parallel, write_nest
from tcdsl.schedule.target import Cpu


def schedule(program: Program, cpu: Cpu) -> LoopKernel:
    given = [program.arrays[name] for name in program.arguments]
    arguments = tuple(Buffer(a.name, a.type, Space.ARGUMENT, position, a.size) for position, a in enumerate(given))
    code, memory = Builder(), Memory(arguments, program.arrays)
    context = Context(code, memory, cpu)
    parts = _parts(program.steps)
    sections = []
    for part in memory.holding(parts, [_in_role(program, Role.TEMPORARY, *part) for part in parts], Space.WORKSPACE):
        write = functools.partial(_write_part, context, program, part)
        title = ", ".join("check" if isinstance(step, Abort) else _arrays(step)[0] for step in part)
        sections.append(Section(title, code.block(write, isolated=True)))
    return LoopKernel(
        program.name, arguments, memory.peak[Space.WORKSPACE], memory.peak[Space.PRIVATE], tuple(sections)
    )


def _parts(steps: Sequence[Nest | Abort]) -> list[list[Nest | Abort]]:
    """Each group's nests together, and every other step alone."""
    runs = itertools.groupby(steps, key=lambda step: (isinstance(step, Nest) and step.group) or object())
    return [list(run) for _, run in runs]


def _write_part(context: Context, program: Program, part: Sequence[Nest | Abort]) -> None:
    first = part[0]
    if isinstance(first, Abort):
        _write_abort(context, first)
    elif first.group is None:
        lean = without_padding(first)
        write_nest(context, lean or first, best_plan(lean or first, context.cpu), exact=first if lean else None)
    else:
        _write_group(context, program, first.group, [nest for nest in part if isinstance(nest, Nest)])


def _write_group(context: Context, program: Program, group: Group, nests: Sequence[Nest]) -> None:
    code = context.code
    # Packed copies last from turn to turn, so they take their memory before the temporaries, which share theirs.
    stages = [Stage(context, nest, best_plan(nest, context.cpu)) for nest in nests]
    lookahead = Lookahead(nests, [stage.plan for stage in stages], context.cpu.l2_bytes)
    *extents, last = [nests[0].extents[index] for index in group.indices] or [1]
    counts = [*extents, -(-last // group.run)]

    def write_chunk(chunk: Offset) -> None:
        *numbers, run = code.digits(chunk, counts)
        with code.loop("turn", run * group.run, code.minimum((run + 1) * group.run, fixed(last))) as turn:
            outer = dict(zip(group.indices, [*numbers, turn], strict=False))
            used = [_in_role(program, Role.PRIVATE, nest) for nest in nests]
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


def _in_role(program: Program, role: Role, *steps: Nest | Abort) -> list[Array]:
    arrays = [program.arrays[name] for step in steps for name in _arrays(step)]
    return [array for array in arrays if array.role is role]


def _arrays(step: Nest | Abort) -> list[str]:
    """The arrays that a step touches, its target first."""
    roots = (step.condition, *step.details) if isinstance(step, Abort) else (step.target, *step.inputs)
    elements = [node for node in (roots[0], *walk(*roots)) if isinstance(node, Element)]
    return list(dict.fromkeys(element.array for element in elements))


def _write_abort(context: Context, abort: Abort) -> None:
    def evaluator() -> Evaluator:
        return Evaluator(context.code, context.memory.buffers, {})

    def fail() -> None:
        inner = evaluator()
        context.code.emit(Fail(abort.site, tuple(inner.value(detail, Point()) for detail in abort.details)))

    context.code.branch(evaluator().value(abort.condition, Point()), fail)
