"""A loop kernel as one self-contained file of CUDA C, with a `__global__` function for each launch.

// grid 4, block 256
extern "C" __global__ void __launch_bounds__(256, 1) scale_0_Y(const float *__restrict__ X, float *__restrict__ Y)

Run-time sizes are further parameters, as `long long N`, and the comments give grids and workspace as formulas in them.
So is the variable of a loop that the host runs, and the first comment then lists the launches inside their loops.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tcdsl.arith.extents import Turn, most, typical
from tcdsl.codegen.cuda.expressions import C_TYPES
from tcdsl.codegen.cuda.function import FunctionWriter
from tcdsl.codegen.cuda.helpers import definitions
from tcdsl.codegen.cuda.module import CudaModule, Entry, EntryLoop, Pointer
from tcdsl.codegen.cuda.names import plain
from tcdsl.ir.loops.inline_lets import drop_unused, fold_lets
from tcdsl.ir.loops.nodes import Block, Buffer, Fail, HostLoop, Launch, LoopKernel, Section, Space
from tcdsl.ir.loops.traverse import instructions_in
from tcdsl.schedule.machines import STATIC_SHARED_BYTES, Gpu
from tcdsl.support.errors import CompilerBug
from tcdsl.support.stack import with_deep_stack

_HEADERS = {"cuda_fp16.h": r"__\w*half", "cuda_bf16.h": r"__\w*bfloat16"}  # and what needs them
_MAX_TITLE = 40


@with_deep_stack
def print_cuda(loops: LoopKernel, gpu: Gpu, prefix: str = "", stops_on_failure: bool = False) -> CudaModule:
    """All symbols start with `prefix` and the kernel's name, so several modules can share a file.

    With `stops_on_failure`, the entries after a failed check write nothing. Those in a loop with a check never do,
    nor any from the first range from data on, as that may then be of any length.
    """
    stem = plain(prefix + loops.name)
    printer = _Printer(loops.arguments, stem, stops_on_failure)
    steps, functions = tuple(printer.steps(fold_lets(drop_unused(loops.body)), "", ())), printer.functions
    code = "\n\n".join(functions)
    parts = [f"// {stem} for {gpu.name}: launch the kernels in order, with {loops.workspace_bytes} bytes of workspace."]
    if any(isinstance(step, EntryLoop) for step in steps):
        parts[0] = "\n".join([parts[0], *_order_of_launches(steps, "//   ")])
    if includes := [f"#include <{header}>" for header, use in _HEADERS.items() if re.search(use, code)]:
        parts.append("\n".join(includes))
    if helpers := definitions(code):
        parts.append("\n".join([f"namespace {stem}_helpers {{", *helpers, "}"]))
    return CudaModule("\n\n".join([*parts, *functions]) + "\n", steps, loops.workspace_bytes)


@dataclass
class _Printer:
    arguments: tuple[Buffer, ...]
    stem: str
    stops_on_failure: bool
    functions: list[str] = field(default_factory=list)
    may_have_failed: bool = False
    checking_loops: int = 0  # how many of the open loops hold a check

    def steps(self, block: Block, title: str, turns: tuple[Turn, ...]) -> Iterator[Entry | EntryLoop]:
        for instruction in block:
            match instruction:
                case Section():
                    self.stops_on_failure |= any(nest.ragged for nest, _ in instruction.plans)
                    yield from self.steps(instruction.body, instruction.title, turns)
                case HostLoop(turn, is_reversed, body):
                    has_check = any(isinstance(inner, Fail) for inner in instructions_in(body))
                    self.checking_loops += has_check
                    yield EntryLoop(turn, is_reversed, tuple(self.steps(body, title, (*turns, turn))))
                    self.checking_loops -= has_check
                case Launch():
                    symbol = f"{self.stem}_{len(self.functions)}_{plain(title)[:_MAX_TITLE]}"
                    may_stop = self.checking_loops > 0 or (self.stops_on_failure and self.may_have_failed)
                    entry, text = _function(symbol, instruction, self.arguments, turns, self.stem, may_stop)
                    self.functions.append(text)
                    self.may_have_failed |= entry.can_fail
                    yield entry
                case _:
                    raise CompilerBug(f"a {instruction.__class__.__name__} stands outside any launch")


def _order_of_launches(steps: Sequence[Entry | EntryLoop], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, EntryLoop):
            yield f"{indent}for {plain(step.turn.name)} in {step.turn.range.text(step.is_reversed)}:"
            yield from _order_of_launches(step.steps, indent + "  ")
        else:
            yield indent + step.symbol


def _function(
    symbol: str, launch: Launch, arguments: tuple[Buffer, ...], turns: tuple[Turn, ...], stem: str, may_stop: bool
) -> tuple[Entry, str]:
    function = FunctionWriter(arguments, turns, launch)
    places = ((launch.block, most(launch.blocks), "blockIdx"), (launch.thread, launch.threads, "threadIdx"))
    bound = [(function.bind(name, (0, count - 1)), source) for name, count, source in places]
    body = "\n".join(function.lines(launch.body, "  "))
    words = set(re.findall(r"\w+", body))
    shared, dynamic_bytes = _shared({b: name for b, name in function.buffers.items() if b.space is Space.SHARED})
    start = [f"using namespace {stem}_helpers;"] * bool(definitions("\n".join([*function.formulas, body]))) + shared
    start += [f"{C_TYPES[b.type]} {name}[{b.size}];" for b, name in function.buffers.items() if b.space is Space.STACK]
    start += [f"const {declared} = {source}.x;" for declared, source in bound if declared.split()[-1] in words]
    start += function.formulas + ["if (error[0] != 0) return;"] * may_stop
    can_fail = function.can_fail or may_stop

    buffers = [buffer for buffer in function.buffers if buffer.space in (Space.ARGUMENT, Space.WORKSPACE)]
    buffers.sort(key=lambda buffer: (buffer.space.value, typical(buffer.position)))
    sizes = sorted((each for each in function.symbols if each not in turns), key=lambda each: each.number)
    symbols = (*sizes, *(turn for turn in turns if turn in function.symbols))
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
