"""A flat Program to the loop IR of a CPU kernel: one section for each nest."""

from __future__ import annotations

import functools

from tcdsl.ir.concrete import Abort, Role
from tcdsl.ir.nest import Element, Nest, Program
from tcdsl.ir.nodes import walk
from tcdsl.schedule.blocking import best_plan
from tcdsl.schedule.builder import Builder
from tcdsl.schedule.evaluate import Evaluator, Point
from tcdsl.schedule.loops import Buffer, Fail, LoopKernel, Section, Space
from tcdsl.schedule.memory import Memory
from tcdsl.schedule.stage import Context, write_nest
from tcdsl.schedule.target import Cpu


def schedule(program: Program, cpu: Cpu) -> LoopKernel:
    given = [program.arrays[name] for name in program.arguments]
    arguments = tuple(Buffer(a.name, a.type, Space.ARGUMENT, position, a.size) for position, a in enumerate(given))
    code, memory = Builder(), Memory(arguments, program.arrays)
    context = Context(code, memory, cpu)
    used = [[name for name in _arrays(step) if program.arrays[name].role is Role.TEMPORARY] for step in program.steps]
    last_use = {name: number for number, names in enumerate(used) for name in names}
    sections = []
    for number, step in enumerate(program.steps):
        for array in (program.arrays[name] for name in used[number] if name not in memory.buffers):
            memory.allocate(array.name, array.type, array.size, Space.WORKSPACE)
        if isinstance(step, Abort):
            title, write = "check", functools.partial(_write_abort, context, step)
        else:
            title, write = (
                _arrays(step)[0],
                functools.partial(write_nest, context, step, best_plan(step, cpu)),
            )
        sections.append(Section(title, code.block(write, isolated=True)))
        memory.release(*(name for name in used[number] if last_use[name] == number))
    return LoopKernel(
        program.name, arguments, memory.peak[Space.WORKSPACE], memory.peak[Space.PRIVATE], tuple(sections)
    )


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
