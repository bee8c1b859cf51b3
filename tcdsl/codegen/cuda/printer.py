"""A loop kernel as one self-contained file of CUDA C, with a `__global__` function for each launch.

// grid 4, block 256
extern "C" __global__ void __launch_bounds__(256, 1) scale_0_Y(const float *__restrict__ X, float *__restrict__ Y)

Run-time sizes are further parameters, as `long long N`, and the comments give grids and workspace as formulas in them.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping

from tcdsl.arith.extents import most, typical
from tcdsl.codegen.cuda.expressions import C_TYPES
from tcdsl.codegen.cuda.function import FunctionWriter
from tcdsl.codegen.cuda.helpers import definitions
from tcdsl.codegen.cuda.module import CudaModule, Entry, Pointer
from tcdsl.codegen.cuda.names import plain
from tcdsl.ir.loops.inline_lets import drop_unused, fold_lets
from tcdsl.ir.loops.nodes import Block, Buffer, Launch, LoopKernel, Section, Space
from tcdsl.schedule.machines import STATIC_SHARED_BYTES, Gpu
from tcdsl.support.errors import CompilerBug
from tcdsl.support.stack import with_deep_stack

_HEADERS = {"cuda_fp16.h": r"__\w*half", "cuda_bf16.h": r"__\w*bfloat16", "mma.h": "nvcuda::"}  # and what needs them
_MAX_TITLE = 40


@with_deep_stack
def print_cuda(loops: LoopKernel, gpu: Gpu, prefix: str = "", stops_on_failure: bool = False) -> CudaModule:
    """All symbols start with `prefix` and the kernel's name, so several modules can share a file.

    With `stops_on_failure`, the entries after a failed check write nothing.
    """
    stem = plain(prefix + loops.name)
    entries, functions = list[Entry](), []
    for number, (title, launch) in enumerate(_launches(fold_lets(drop_unused(loops.body)), "")):
        symbol = f"{stem}_{number}_{plain(title)[:_MAX_TITLE]}"
        may_stop = stops_on_failure and any(earlier.can_fail for earlier in entries)
        entry, text = _function(symbol, launch, loops.arguments, stem, may_stop)
        entries.append(entry)
        functions.append(text)
    code = "\n\n".join(functions)
    parts = [f"// {stem} for {gpu.name}: launch the kernels in order, with {loops.workspace_bytes} bytes of workspace."]
    if includes := [f"#include <{header}>" for header, use in _HEADERS.items() if re.search(use, code)]:
        parts.append("\n".join(includes))
    if helpers := definitions(code):
        parts.append("\n".join([f"namespace {stem}_helpers {{", *helpers, "}"]))
    return CudaModule("\n\n".join([*parts, *functions]) + "\n", tuple(entries), loops.workspace_bytes)


def _launches(block: Block, title: str) -> Iterator[tuple[str, Launch]]:
    for instruction in block:
        if isinstance(instruction, Section):
            yield from _launches(instruction.body, instruction.title)
        elif isinstance(instruction, Launch):
            yield title, instruction
        else:
            raise CompilerBug(f"a {instruction.__class__.__name__} stands outside any launch")


def _function(
    symbol: str, launch: Launch, arguments: tuple[Buffer, ...], stem: str, may_stop: bool
) -> tuple[Entry, str]:
    function = FunctionWriter(arguments)
    places = ((launch.block, most(launch.blocks), "blockIdx"), (launch.thread, launch.threads, "threadIdx"))
    bound = [(function.bind(name, (0, count - 1)), source) for name, count, source in places]
    body = "\n".join(function.lines(launch.body, "  "))
    words = set(re.findall(r"\w+", body))
    shared, dynamic_bytes = _shared({b: name for b, name in function.buffers.items() if b.space is Space.SHARED})
    start = [f"using namespace {stem}_helpers;"] * bool(definitions("\n".join([*function.formulas, body]))) + shared
    start += [f"const {declared} = {source}.x;" for declared, source in bound if declared.split()[-1] in words]
    start += function.formulas + ["if (error[0] != 0) return;"] * may_stop
    can_fail = function.can_fail or may_stop

    buffers = [buffer for buffer in function.buffers if buffer.space is not Space.SHARED]
    buffers.sort(key=lambda buffer: (buffer.space.value, typical(buffer.position)))
    symbols = tuple(sorted(function.symbols, key=lambda symbol: symbol.number))
    parameters = [_parameter(function, buffer) for buffer in buffers] + ["long long *error"] * can_fail
    parameters += [f"long long {function.symbols[each]}" for each in symbols]
    notes = [f"grid {launch.blocks}", f"block {launch.threads}"]
    notes += [f"{dynamic_bytes} bytes of dynamic shared memory"] * bool(dynamic_bytes)
    notes += [f"{function.buffers[b]} at workspace + {b.position}" for b in buffers if b.space is Space.WORKSPACE]
    lines = [
        f"// {', '.join(notes)}",
        f'extern "C" __global__ void __launch_bounds__({launch.threads}, 1) {symbol}(',
        f"    {', '.join(parameters)}) {{",
        *(f"  {line}" for line in start),
        body,
        "}",
    ]
    pointers = tuple(Pointer(buffer.space, buffer.position) for buffer in buffers)
    grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
    entry = Entry(symbol, grid, block, dynamic_bytes, pointers, can_fail, function.is_reproducible, symbols)
    return entry, "\n".join(lines)


def _parameter(function: FunctionWriter, buffer: Buffer) -> str:
    is_written = buffer in function.written
    # A compiler may move a load through a restricted pointer above the barrier that waits for another thread's store.
    restrict = "" if is_written and buffer in function.read else "__restrict__ "
    return f"{'const ' * (not is_written)}{C_TYPES[buffer.type]} *{restrict}{function.buffers[buffer]}"


def _shared(names: Mapping[Buffer, str]) -> tuple[list[str], int]:
    """The declarations of the shared buffers, and the bytes that the launch has to ask for."""
    spans = sorted(map(_shared_span, names))
    end = max((stop for _, stop in spans), default=0)
    if end <= STATIC_SHARED_BYTES and all(a[1] <= b[0] for a, b in itertools.pairwise(spans)):
        return [f"__shared__ __align__(64) {C_TYPES[b.type]} {name}[{b.size}];" for b, name in names.items()], 0
    lines = ["extern __shared__ __align__(128) unsigned char shared_memory[];"]
    for buffer, name in names.items():
        type = C_TYPES[buffer.type]
        lines.append(f"{type} *const {name} = ({type} *)(shared_memory + {buffer.position});")
    return lines, end


def _shared_span(buffer: Buffer) -> tuple[int, int]:
    if not isinstance(buffer.position, int) or not isinstance(buffer.size, int):
        raise CompilerBug(f"{buffer.name} is in shared memory, but has a run-time size or position")
    return buffer.position, buffer.position + buffer.size * buffer.type.bytes
