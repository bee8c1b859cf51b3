"""A def as a header and one file of CUDA C: its kernels, then a host launcher made from `launcher.cu`.

cuda_files(interface, call)   ->   {"conv2d.h": b"...", "conv2d.cu": b"..."}

The caller's workspace holds a record of the check that failed, if one can, and then the kernels' own workspace.
With run-time sizes there is always room for the record, since its unused end stands in for empty arrays.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import Template

from tcdsl.arith.extents import Extent, maximum, over_turns, widest
from tcdsl.arith.integers import round_up
from tcdsl.arith.sizes import MAX_BYTES
from tcdsl.codegen import abi
from tcdsl.codegen.cuda import CudaModule, Entry, EntryLoop, print_cuda
from tcdsl.driver.cuda import CudaCall
from tcdsl.export.cuda_sizes import HostSizes, step_function
from tcdsl.export.header import header, prototype
from tcdsl.export.interface import Interface, Status, parameter_name
from tcdsl.export.size_table import SizeTable
from tcdsl.ir.loops.nodes import Space

_RECORD_BYTES = round_up(8 * abi.ERROR_WORDS, 256)  # what follows it stays aligned
_READABLE = _RECORD_BYTES - 16  # where kernels with run-time sizes may read one element of an empty array
_STREAM = "struct CUstream_st *stream"  # a cudaStream_t, in a header that needs none of CUDA's
_FAILURES = {
    Status.ERROR_MEMORY: "the GPU has no memory for the workspace",
    Status.ERROR_DEVICE: "CUDA reported another error, which cudaGetLastError() gives",
}

_DECLARATIONS = Template("""\
/* Allocates a workspace, runs on the default stream, and waits for the result. */
$blocking;

/* Only enqueues the work on `stream`, a cudaStream_t. Until that is done it needs `workspace` to itself:
 * this many bytes on the GPU, with any content, aligned to 256 as cudaMalloc's are. For 0 bytes it may be NULL. */
$workspace
struct CUstream_st;
$enqueuing;

/* Waits for `stream`, and gives the status of the last call that used `workspace`. */
$waiting;""")

_WAIT_FOR_CHECKS = Template("""\
if (!workspace) return TCDSL_ERROR_POINTER;
long long record[$words];  // the site of the failed check plus one, then its details
cudaError_t error = cudaMemcpyAsync(record, workspace, sizeof record, cudaMemcpyDeviceToHost, stream);
if (!error) error = cudaStreamSynchronize(stream);
if (error || record[0] == 0) return tcdsl_status(error);
static const int statuses[] = {$statuses};
const int *const site = statuses + 2 * (record[0] - 1);
return statuses[site[0] + record[site[1]]];""")


def cuda_files(interface: Interface, call: CudaCall) -> dict[str, bytes]:
    name, parameters, modules = interface.name, interface.parameters(), _modules(interface, call)
    entries = [entry for module in modules for entry in module.entries]
    can_fail = any(entry.can_fail for entry in entries)
    record_bytes = _RECORD_BYTES if can_fail or interface.symbols else 0
    workspace_bytes = record_bytes + maximum(*(module.workspace_bytes for module in modules))
    offsets = [record_bytes + p.position for entry in entries for p in entry.pointers if p.space is Space.WORKSPACE]
    needs = [workspace_bytes, MAX_BYTES - workspace_bytes, *offsets, *(widest(entry.grid[0]) for entry in entries)]
    needs += [maximum(end, 0) for module in modules for end in _loop_ends(module.steps)]
    sizes = HostSizes(interface, SizeTable(interface, needs))
    by_sizes = (
        _for_run_time_sizes(sizes, workspace_bytes) if interface.symbols else _for_fixed(interface, workspace_bytes)
    )
    fields = by_sizes | {
        "name": name,
        "blocking": prototype(name, parameters),
        "enqueuing": prototype(f"{name}_async", [*parameters, "void *workspace", _STREAM]),
        "waiting": prototype(f"{name}_wait", ["const void *workspace", _STREAM]),
    }
    wait = "(void)workspace;\nreturn tcdsl_status(cudaStreamSynchronize(stream));"
    if can_fail:
        wait = _WAIT_FOR_CHECKS.substitute(words=abi.ERROR_WORDS, statuses=_listed(interface.status_table()))
    lines = [f"error = cudaMemsetAsync(workspace, 0, {record_bytes}, stream);"] * can_fail
    lines += _enqueue(interface, modules, sizes, record_bytes)
    if not interface.symbols and any("tcdsl_step(" in line for line in lines):
        fields["size_functions"] = f"{step_function()}\n\n"
    launcher = Template(Path(__file__).with_name("launcher.cu").read_text(encoding="utf-8")).substitute(
        fields,
        count=len(interface.arrays),
        inputs=interface.input_count,
        alignments=_listed([array.type.bytes for array in interface.arrays]),
        pointers=_listed([parameter_name(array) for array in interface.arrays]),
        launches=textwrap.indent("\n".join(lines), "  "),
        wait=textwrap.indent(wait, "  "),
    )
    usage = f"""
        Compile {name}.cu with nvcc -arch={call.gpu.name} or a later one. All pointers are to memory of the current GPU.
        {"Unless all are multiples of 16, slower kernels run." * (len(modules) > 1)}
        {"Only `shape` and `bytes` point to the host's." * bool(interface.symbols)}"""
    return {
        f"{name}.h": header(interface, f"CUDA ({call.gpu.name})", usage, _FAILURES, _DECLARATIONS.substitute(fields)),
        f"{name}.cu": "\n".join([*(module.source for module in modules), launcher]).encode(),
    }


def _for_fixed(interface: Interface, workspace_bytes: Extent) -> dict[str, str]:
    """The fields of the templates that depend on the kind of sizes."""
    macro = f"{interface.name}_WORKSPACE_BYTES"
    return {
        "workspace": f"#define {macro} {workspace_bytes}ull",
        "workspace_bytes": macro,
        "bytes": _listed(interface.byte_counts),
        "storage": "static ",
        **dict.fromkeys(["size_functions", "sizes_parameter", "sizes", "measuring"], ""),
    }


def _for_run_time_sizes(sizes: HostSizes, workspace_bytes: Extent) -> dict[str, str]:
    return {
        "workspace": f"{sizes.workspace_prototype};",
        "workspace_bytes": sizes.text(workspace_bytes),
        "bytes": _listed([f"(uintptr_t){size}" for size in sizes.byte_counts]),
        "storage": "",
        "size_functions": "".join(f"{definition}\n\n" for definition in sizes.definitions(workspace_bytes)),
        "sizes_parameter": ", const int64_t *sizes",
        "sizes": ", sizes",
        "measuring": "".join(f"\n  {line}" for line in sizes.measuring),
    }


def _modules(interface: Interface, call: CudaCall) -> list[CudaModule]:
    """The kernels for pointers that are multiples of 16, then those for any, unless they are the same."""
    wide, narrow = (replace(call.bounded.lower(aligned=aligned), name=interface.name) for aligned in (True, False))
    printed = partial(print_cuda, gpu=call.gpu, stops_on_failure=interface.kernel_checks_sizes)
    general = printed(narrow, prefix="tcdsl_any_")
    if printed(wide, prefix="tcdsl_any_") == general:
        return [general]
    return [printed(wide, prefix="tcdsl_aligned_"), general]


def _enqueue(interface: Interface, modules: Sequence[CudaModule], sizes: HostSizes, record_bytes: int) -> Iterator[str]:
    if interface.symbols:
        yield "const void *const readable[] = {"
        for k, size in enumerate(sizes.byte_counts):
            yield f"  {size} != 0 ? pointers[{k}] : workspace + {_READABLE},"
        yield "};\npointers = readable;"
    launches = ["\n".join(_launches(module.steps, sizes, record_bytes)) for module in modules]
    if len(modules) == 1:
        yield launches[0] or "(void)stream;"
        return
    aligned, general = (textwrap.indent(text, "  ") for text in launches)
    yield "uintptr_t bits = 0;"
    yield f"for (int k = 0; k < {len(interface.arrays)}; k++) bits |= (uintptr_t)pointers[k];"
    yield f"if (bits % 16 == 0) {{\n{aligned}\n}} else {{\n{general}\n}}"


def _loop_ends(steps: Sequence[Entry | EntryLoop]) -> Iterator[Extent]:
    """The least and the greatest value of each end of each loop. Sizes at which one overflows are refused."""
    for step in steps:
        if isinstance(step, EntryLoop):
            yield from (*over_turns(step.turn.range.start), *over_turns(step.turn.range.stop))
            yield from _loop_ends(step.steps)


def _launches(steps: Sequence[Entry | EntryLoop], sizes: HostSizes, record_bytes: int) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Entry):
            yield from _launch(step, sizes, record_bytes)
            continue
        turn, (start, stop) = sizes.text(step.turn), (step.turn.range.start, step.turn.range.stop)
        if step.is_reversed:
            yield f"for (int64_t {turn} = {sizes.text(stop - 1)}; !error && {turn} >= {sizes.text(start)}; {turn}--) {{"
        else:
            yield f"for (int64_t {turn} = {sizes.text(start)}; !error && {turn} < {sizes.text(stop)}; {turn}++) {{"
        yield from (textwrap.indent(text, "  ") for text in _launches(step.steps, sizes, record_bytes))
        yield "}"


def _launch(entry: Entry, sizes: HostSizes, record_bytes: int) -> Iterator[str]:
    values = [
        f"pointers[{p.position}]"
        if p.space is Space.ARGUMENT
        else f"workspace + {sizes.text(record_bytes + p.position)}"
        for p in entry.pointers
    ] + ["workspace"] * entry.can_fail
    addresses = [f"&values[{k}]" for k in range(len(values))]
    addresses += [f"&symbols[{k}]" for k in range(len(entry.symbols))]
    blocks = entry.grid[0]
    yield "if (!error) {" if isinstance(blocks, int) else f"if (!error && {sizes.text(blocks)} != 0) {{"
    yield f"  const void *const kernel = (const void *){entry.symbol};"
    yield f"  const void *values[] = {{{_listed(values or ['nullptr'])}}};"
    if entry.symbols:
        yield f"  long long symbols[] = {{{_listed([sizes.text(symbol) for symbol in entry.symbols])}}};"
    yield f"  void *arguments[] = {{{_listed(addresses or ['values'])}}};"
    grid = _listed([sizes.text(count) for count in entry.grid])
    launch = (
        f"error = cudaLaunchKernel(kernel, dim3({grid}), dim3{entry.block}, arguments, {entry.shared_bytes}, stream);"
    )
    if entry.shared_bytes:
        attribute = "cudaFuncAttributeMaxDynamicSharedMemorySize"
        yield f"  error = cudaFuncSetAttribute(kernel, {attribute}, {entry.shared_bytes});"
        launch = f"if (!error) {launch}"
    yield f"  {launch}\n}}"


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
