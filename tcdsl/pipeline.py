"""The passes from a checked def to machine code, in order.

program = fix(definition, sizes, strides)     symbolic Def   ->  Concrete
loops = lower(program, cpu)                   Concrete       ->  LoopKernel
code = assemble(loops, cpu)                   LoopKernel     ->  object code
"""

from __future__ import annotations

from collections.abc import Mapping

from tcdsl.codegen.llvm import print_llvm
from tcdsl.ir.concrete import Concrete
from tcdsl.ir.nest import Program
from tcdsl.ir.nodes import Def
from tcdsl.passes.block_groups import form_block_groups
from tcdsl.passes.bounds import prove_bounds
from tcdsl.passes.flatten import flatten
from tcdsl.passes.fuse import fuse
from tcdsl.passes.groups import form_groups
from tcdsl.passes.scatters import spread_scatters
from tcdsl.passes.short_reductions import write_out_short_reductions
from tcdsl.passes.specialise import specialise
from tcdsl.passes.versions import to_nests
from tcdsl.passes.windows import straighten_windows
from tcdsl.runtime.jit import compile_object
from tcdsl.schedule.cpu.kernel import Planner, schedule
from tcdsl.schedule.gpu.kernel import schedule_for_gpu
from tcdsl.schedule.loops import LoopKernel
from tcdsl.schedule.target import Cpu, Gpu
from tcdsl.stack import with_deep_stack

Stages = dict[str, Program]  # filled in for a caller that wants to see what the passes did


@with_deep_stack
def fix(definition: Def, sizes: Mapping[str, int], strides: Mapping[str, tuple[int, ...]]) -> Concrete:
    """The part that is the same for every target."""
    unproved = prove_bounds(definition, sizes)
    return specialise(definition, sizes, strides, unproved)


@with_deep_stack
def lower(program: Concrete, cpu: Cpu, planner: Planner | None = None, stages: Stages | None = None) -> LoopKernel:
    stages = {} if stages is None else stages
    stages["normal"] = nests = to_nests(straighten_windows(program))
    stages["fused"] = nests = fuse(nests)
    stages["grouped"] = nests = form_groups(spread_scatters(nests), cpu.l2_bytes)
    return schedule(flatten(nests), cpu, planner)


@with_deep_stack
def lower_for_gpu(program: Concrete, gpu: Gpu, aligned: bool = True, stages: Stages | None = None) -> LoopKernel:
    """`aligned` says that the address of every argument is a multiple of 16."""
    stages = {} if stages is None else stages
    stages["normal"] = nests = write_out_short_reductions(to_nests(straighten_windows(program)))
    stages["fused"] = nests = fuse(nests, gpu.store_cost)
    stages["grouped"] = nests = form_block_groups(nests, gpu.multiprocessors)
    return schedule_for_gpu(flatten(nests), gpu, aligned)


@with_deep_stack
def assemble(loops: LoopKernel, cpu: Cpu) -> bytes:
    return compile_object(print_llvm(loops, cpu), cpu)
