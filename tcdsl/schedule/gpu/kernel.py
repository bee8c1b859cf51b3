"""A FlatProgram to the loop IR of a GPU kernel: a section of launches for each nest, group of nests or loop."""

from __future__ import annotations

from tcdsl.arith.affine import inequality
from tcdsl.arith.extents import Extent, Size, maximum, minimum, most, product
from tcdsl.arith.logic import conjuncts
from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Role
from tcdsl.ir.loops.nodes import HostLoop, LoopKernel, Section, Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import FlatProgram, Group
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.common.steps import FlatStep, argument_buffers, in_role, steps_with_memory, title_of, write_abort
from tcdsl.schedule.gpu.builder import GpuBuilder, GpuContext
from tcdsl.schedule.gpu.choice import GpuPlanner
from tcdsl.schedule.gpu.contraction import write_contraction
from tcdsl.schedule.gpu.loops import write_in_workers
from tcdsl.schedule.gpu.nests import write_group, write_plain
from tcdsl.schedule.gpu.pairs.launch import write_pairs
from tcdsl.schedule.gpu.pairs.plan import holds_pairs
from tcdsl.schedule.machines import Gpu
from tcdsl.support.precision import Precision
from tcdsl.support.thresholds import Thresholds


def schedule_for_gpu(
    program: FlatProgram,
    gpu: Gpu,
    thresholds: Thresholds,
    aligned: bool,
    planner: GpuPlanner | None = None,
    precision: Precision = Precision.STRICT,
) -> LoopKernel:
    arguments = argument_buffers(program)
    code, memory = GpuBuilder(thresholds.gpu_max_blocks), Memory(arguments, program.arrays)
    dense = frozenset(name for name, array in program.arrays.items() if _is_dense(array))
    context = GpuContext(code, memory, gpu, thresholds, aligned, dense, planner, precision)
    sections = tuple(_section(context, program, step) for step in steps_with_memory(program, memory))
    if planner and most(memory.peak[Space.SHARED]) > gpu.shared_bytes:  # plans that fit alone may not together
        return schedule_for_gpu(program, gpu, thresholds, aligned, precision=precision)
    return LoopKernel(program.name, arguments, memory.peak[Space.WORKSPACE], 0, sections)


def _section(context: GpuContext, program: FlatProgram, step: FlatStep) -> Section:
    earlier = len(context.plans)
    with context.briefly(), context.code.scope(isolated=True) as body:
        _write_step(context, program, step)
    return Section(title_of(step), tuple(body), tuple(context.plans[earlier:]))


def _is_dense(array: Array) -> bool:
    axes = [(stride, size) for stride, size in zip(array.strides or (), array.shape, strict=False) if most(size) > 1]
    sizes = dict(axes)
    step: Extent = 1
    for _ in axes:
        if step not in sizes:
            return False
        step *= sizes[step]
    return True


def _write_step(context: GpuContext, program: FlatProgram, step: FlatStep) -> None:
    memory = context.memory
    if isinstance(step, Abort):
        with context.code.launch(1, 1):
            write_abort(context.code, memory.buffers, step)
    elif isinstance(step, Repeat) and step.order is Order.ANY and holds_pairs(step):
        write_pairs(context, program, step)
    elif isinstance(step, Repeat) and step.order is Order.ANY:
        write_in_workers(context, program, step)
    elif isinstance(step, Repeat):
        sections = tuple(_section(context, program, inner) for inner in step.body)
        context.code.emit(HostLoop(step.turn, step.order is Order.DOWN, sections))
    elif isinstance(step, Group):
        private = in_role(program, Role.PRIVATE, step)
        for array in private:
            memory.allocate(array.name, array.type, array.size, Space.SHARED)
        write_group(context, step)
        memory.release(*(array.name for array in private))
    else:
        with context.code.only_if(_is_switched_on(step)):
            if not write_contraction(context, step):
                write_plain(context, step)


def _is_switched_on(nest: FlatNest) -> Extent:
    """0 at the sizes that alone tell that the nest changes nothing, and otherwise 1."""
    margins = [form.constant for form in map(inequality, conjuncts(nest.switch)) if form is not None and not form.terms]
    return product(minimum(maximum(margin + 1, 0), 1) for margin in margins if isinstance(margin, Size))
