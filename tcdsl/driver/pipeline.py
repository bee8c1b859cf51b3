"""From text to machine code. What depends on the sizes of a call is here, with its passes in order.

.tc text      parser.parse, check.check       ->  Def           sizes are symbols
Def           gradients.gradient_source       ->  .tc text      a derivative starts again from the top
Def           fix                             ->  Concrete      sizes, strides and types are fixed
Concrete      lower, or lower_for_gpu         ->  LoopKernel    by way of a NestProgram of nests
LoopKernel    polls.with_polls                ->  LoopKernel    that Ctrl-C can stop; not for an export
LoopKernel    assemble                        ->  object code   for a CPU, through LLVM
LoopKernel    print_cuda, nvrtc.compile_cuda  ->  cubin         for a GPU, through CUDA C
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tcdsl.codegen.llvm import print_llvm
from tcdsl.ir.loops.nodes import LoopKernel
from tcdsl.ir.nests.nest import NestProgram
from tcdsl.ir.tensor.concrete import Concrete
from tcdsl.ir.tensor.nodes import Def
from tcdsl.lower.algorithms.estimates import estimates_for_cpu, estimates_for_gpu
from tcdsl.lower.algorithms.factorise import factorise
from tcdsl.lower.algorithms.long_scatters import widen_scatters
from tcdsl.lower.algorithms.scatters import spread_scatters
from tcdsl.lower.algorithms.short_reductions import write_out_short_reductions
from tcdsl.lower.bounds.proof import prove_bounds
from tcdsl.lower.common.dataflow import remove_dead, remove_repeats
from tcdsl.lower.fuse.fuse import fuse_epilogues, inline_maps
from tcdsl.lower.fuse.precompute import precompute
from tcdsl.lower.group.block_groups import form_block_groups
from tcdsl.lower.group.groups import form_groups
from tcdsl.lower.layout.flatten import flatten
from tcdsl.lower.normalise.cases import split_cases
from tcdsl.lower.normalise.versions import to_nests
from tcdsl.lower.normalise.windows import straighten_windows
from tcdsl.lower.specialise.specialise import specialise
from tcdsl.runtime.jit import compile_object
from tcdsl.schedule.common.skipping import skip_unneeded
from tcdsl.schedule.cpu.kernel import Planner, schedule
from tcdsl.schedule.gpu.kernel import schedule_for_gpu
from tcdsl.schedule.machines import Cpu, Gpu
from tcdsl.support.stack import with_deep_stack
from tcdsl.transforms.halves import widen_half_temporaries


@dataclass(frozen=True)
class Recipe:
    """How to lower, for the tuner, `explain` and tests. Code from any but the default is never kept in a cache."""

    planner: Planner | None = None  # is asked for each nest's plan before the CPU's cost model is
    observer: Callable[[str, object], None] | None = None  # is shown each pass's name and result


DEFAULT = Recipe()


@with_deep_stack
def fix(definition: Def, sizes: Mapping[str, int], strides: Mapping[str, tuple[int, ...]]) -> Concrete:
    definition = widen_half_temporaries(definition)  # an undeclared float16 temporary is stored as float32
    unproved = prove_bounds(definition, sizes)  # refute a subscript, prove it, or leave it to run time
    return specialise(definition, sizes, strides, unproved)  # numbers for sizes; explicit conversions and checks


@with_deep_stack
def lower(program: Concrete, cpu: Cpu, recipe: Recipe = DEFAULT) -> LoopKernel:
    note = recipe.observer or (lambda name, result: None)
    nests = _normalise(program)
    note("normal", nests)
    nests = _fuse(nests, cpu.store_cost)
    note("fused", nests)
    nests = remove_dead(estimates_for_cpu(nests))  # a sum whose factors were moved must be able to run again
    nests = widen_scatters(nests, may_count=True)  # one element's long sum is carried in float64
    nests = spread_scatters(nests)  # lanes and threads for points that collide
    nests = form_groups(nests, cpu.l2_bytes)  # nests that share rows take turns in the cache
    note("grouped", nests)
    nests = flatten(nests)  # layouts for temporaries; subscripts become offsets
    loops = schedule(nests, cpu, recipe.planner)  # register tiles, blocks, packed copies and chunks for the threads
    return skip_unneeded(loops)  # branches around costly values that no lane needs


@with_deep_stack
def lower_for_gpu(program: Concrete, gpu: Gpu, aligned: bool = True, recipe: Recipe = DEFAULT) -> LoopKernel:
    """`aligned` says that the address of every argument is a multiple of 16."""
    note = recipe.observer or (lambda name, result: None)
    nests = write_out_short_reductions(_normalise(program))  # as maps, they can be inlined
    note("normal", nests)
    nests = _fuse(nests, gpu.store_cost)
    note("fused", nests)
    nests = remove_dead(estimates_for_gpu(nests))
    nests = widen_scatters(nests, may_count=False)
    nests = form_block_groups(nests, gpu.multiprocessors)  # a row stays in shared memory
    note("grouped", nests)
    nests = flatten(nests)
    return skip_unneeded(schedule_for_gpu(nests, gpu, aligned))  # launches, thread blocks and tiles


def _normalise(program: Concrete) -> NestProgram:
    program = straighten_windows(program)  # a clamped, mirrored or wrapped window slides over a plain copy
    program = split_cases(program)  # narrow alternatives of a guard are reduced one by one
    return to_nests(program)  # dense boxes of indices, with one writer for each element


def _fuse(nests: NestProgram, store_cost: int) -> NestProgram:
    """Decide which values are stored."""
    nests = remove_repeats(remove_dead(nests))  # what is computed twice, or never read
    nests = remove_dead(inline_maps(nests, store_cost))  # a cheap map moves into its readers
    nests = factorise(nests)  # a sum of products goes index by index
    nests = remove_dead(fuse_epilogues(nests))  # a map of a reduction's result moves into its store
    return remove_repeats(precompute(nests))  # a costly part that many points share gets an array


@with_deep_stack
def assemble(loops: LoopKernel, cpu: Cpu) -> bytes:
    return compile_object(print_llvm(loops, cpu), cpu)
