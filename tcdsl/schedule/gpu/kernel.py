"""A flat NestProgram to the loop IR of a GPU kernel: one section of launches for each nest, or group of nests."""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.ir.loops.nodes import LoopKernel, Section, Space
from tcdsl.ir.nests.nest import Nest, NestProgram
from tcdsl.ir.tensor.concrete import Abort, Array, Role, row_major
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.common.steps import argument_buffers, in_role, parts_in_turn, title_of, write_abort
from tcdsl.schedule.gpu.builder import Context, GpuBuilder
from tcdsl.schedule.gpu.contraction import write_contraction
from tcdsl.schedule.gpu.nests import write_group, write_plain
from tcdsl.schedule.machines import Gpu


def schedule_for_gpu(program: NestProgram, gpu: Gpu, aligned: bool) -> LoopKernel:
    arguments = argument_buffers(program)
    code, memory = GpuBuilder(), Memory(arguments, program.arrays)
    dense = frozenset(name for name, array in program.arrays.items() if _is_dense(array))
    context = Context(code, memory, gpu, aligned, dense)
    sections = []
    for part in parts_in_turn(program, memory):
        with code.scope(isolated=True) as body:
            _write_part(context, program, part)
        context.release()
        sections.append(Section(title_of(part), tuple(body), tuple(context.plans)))
        context.plans.clear()
    return LoopKernel(program.name, arguments, memory.peak[Space.WORKSPACE], 0, tuple(sections))


def _is_dense(array: Array) -> bool:
    axes = sorted(
        ((stride, size) for stride, size in zip(array.strides or (), array.shape, strict=False)), reverse=True
    )
    long = [axis for axis in axes if axis[1] > 1]
    return tuple(stride for stride, _ in long) == row_major([size for _, size in long])


def _write_part(context: Context, program: NestProgram, part: Sequence[Nest | Abort]) -> None:
    first, memory = part[0], context.memory
    if isinstance(first, Abort):
        with context.code.launch(1, 1):
            write_abort(context.code, memory.buffers, first)
    elif first.group:
        private = {array.name: array for array in in_role(program, Role.PRIVATE, *part)}
        for array in private.values():
            memory.allocate(array.name, array.type, array.size, Space.SHARED)
        write_group(context, [nest for nest in part if isinstance(nest, Nest)])
        memory.release(*private)
    elif not (first.reduction and not first.ordered and write_contraction(context, first)):
        write_plain(context, first)
