"""A def as a header and one file of CUDA C: its kernels, then a host launcher made from `launcher.cu`.

cuda_files("conv2d", call)   ->   {"conv2d.h": b"...", "conv2d.cu": b"..."}

The caller's workspace holds a record of the check that failed, if one can, and then the kernels' own workspace.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from string import Template

from tcdsl.arith.integers import round_up
from tcdsl.codegen import abi
from tcdsl.codegen.cuda import CudaModule, print_cuda
from tcdsl.driver.cuda import CudaCall
from tcdsl.export.header import header, prototype
from tcdsl.export.interface import Interface, Status, parameter_name
from tcdsl.ir.loops.nodes import Space

_RECORD_BYTES = round_up(8 * abi.ERROR_WORDS, 256)  # what follows it stays aligned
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
#define ${name}_WORKSPACE_BYTES ${size}ull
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


def cuda_files(name: str, call: CudaCall) -> dict[str, bytes]:
    interface = Interface(name, call)
    parameters, modules = interface.parameters(), _modules(name, call)
    record_bytes = _RECORD_BYTES * any(entry.can_fail for module in modules for entry in module.entries)
    fields = {
        "name": name,
        "size": record_bytes + max(module.workspace_bytes for module in modules),
        "blocking": prototype(name, parameters),
        "enqueuing": prototype(f"{name}_async", [*parameters, "void *workspace", _STREAM]),
        "waiting": prototype(f"{name}_wait", ["const void *workspace", _STREAM]),
    }
    wait = "(void)workspace;\nreturn tcdsl_status(cudaStreamSynchronize(stream));"
    if record_bytes:
        wait = _WAIT_FOR_CHECKS.substitute(words=abi.ERROR_WORDS, statuses=_listed(interface.status_table()))
    launcher = Template(Path(__file__).with_name("launcher.cu").read_text(encoding="utf-8")).substitute(
        fields,
        count=len(parameters),
        inputs=interface.input_count,
        bytes=_listed(interface.byte_counts),
        alignments=_listed([array.type.bytes for array in interface.arrays]),
        pointers=_listed([parameter_name(array) for array in interface.arrays]),
        launches=textwrap.indent("\n".join(_enqueue(modules, len(parameters), record_bytes)), "  "),
        wait=textwrap.indent(wait, "  "),
    )
    usage = f"""
        Compile {name}.cu with nvcc -arch={call.gpu.name} or a later one. All pointers are to memory of the current GPU.
        {"Unless all are multiples of 16, slower kernels run." * (len(modules) > 1)}"""
    return {
        f"{name}.h": header(interface, f"CUDA ({call.gpu.name})", usage, _FAILURES, _DECLARATIONS.substitute(fields)),
        f"{name}.cu": "\n".join([*(module.source for module in modules), launcher]).encode(),
    }


def _modules(name: str, call: CudaCall) -> list[CudaModule]:
    """The kernels for pointers that are multiples of 16, then those for any, unless they are the same."""
    wide, narrow = (replace(call.lower(aligned=aligned), name=name) for aligned in (True, False))
    general = print_cuda(narrow, call.gpu, "tcdsl_any_")
    if print_cuda(wide, call.gpu, "tcdsl_any_") == general:
        return [general]
    return [print_cuda(wide, call.gpu, "tcdsl_aligned_"), general]


def _enqueue(modules: Sequence[CudaModule], count: int, record_bytes: int) -> Iterator[str]:
    if record_bytes:
        yield f"error = cudaMemsetAsync(workspace, 0, {record_bytes}, stream);"
    launches = ["\n".join(_launches(module, record_bytes)) for module in modules]
    if len(modules) == 1:
        yield launches[0] or "(void)stream;"
        return
    aligned, general = (textwrap.indent(text, "  ") for text in launches)
    yield "uintptr_t bits = 0;"
    yield f"for (int k = 0; k < {count}; k++) bits |= (uintptr_t)pointers[k];"
    yield f"if (bits % 16 == 0) {{\n{aligned}\n}} else {{\n{general}\n}}"


def _launches(module: CudaModule, record_bytes: int) -> Iterator[str]:
    for entry in module.entries:
        values = [
            f"pointers[{p.position}]" if p.space is Space.ARGUMENT else f"workspace + {record_bytes + p.position}"
            for p in entry.pointers
        ] + ["workspace"] * entry.can_fail
        addresses = [f"&values[{k}]" for k in range(len(values))]
        yield "if (!error) {"
        yield f"  const void *const kernel = (const void *){entry.symbol};"
        yield f"  const void *values[] = {{{_listed(values or ['nullptr'])}}};"
        yield f"  void *arguments[] = {{{_listed(addresses or ['values'])}}};"
        launch = (
            f"error = cudaLaunchKernel(kernel, dim3{entry.grid}, dim3{entry.block}, arguments, "
            f"{entry.shared_bytes}, stream);"
        )
        if entry.shared_bytes:
            attribute = "cudaFuncAttributeMaxDynamicSharedMemorySize"
            yield f"  error = cudaFuncSetAttribute(kernel, {attribute}, {entry.shared_bytes});"
            launch = f"if (!error) {launch}"
        yield f"  {launch}\n}}"


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
