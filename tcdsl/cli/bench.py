"""Time a def on random data, beside this machine's measured peaks, or on a GPU.

tcdsl bench conv conv2d --size N=8,C=64,IY=56,IX=56,M=64,KY=3,KX=3,pad=1
"""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Mapping

import numpy as np

from tcdsl.api.kernel import compile, prepare_call
from tcdsl.arith.sizes import check_sizes, shape_of
from tcdsl.cli import options
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.tensor.nodes import Parameter, Tensor
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import allocator, dense_strides
from tcdsl.runtime.threads import get_num_threads
from tcdsl.support.errors import ArgumentError, BoundsError, DivisionError
from tcdsl.support.spelling import counted, listed

# Why a rate can pass its peak.
_SPARED = "the kernel does fewer operations than the formula has"
_CACHED = "the arrays fit in cache, or are not read whole"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_sized(parser)
    options.add_dynamic(parser)
    options.add_measured_target(parser)


def run(arguments: argparse.Namespace) -> None:
    from tcdsl.tuning import measure
    from tcdsl.tuning.flops import count_flops
    from tcdsl.tuning.offsets import made_up_offsets

    if arguments.target == "reference":
        raise ArgumentError("the reference interpreter is not timed", hint="give --target cpu or cuda")
    sized = options.open_sized(arguments)
    function, definition, sizes = sized.function, sized.definition, sized.sizes
    check_sizes(definition, sizes)  # compiling for run-time sizes does not
    random = np.random.default_rng(0)
    arrays = {p.name: _sample(p, sizes, random) for p in definition.parameters if not p.static}
    passed = [p.name for p in definition.parameters if not p.static or p.name in sized.dynamic]
    outputs = tuple(_zeros(definition.tensors[name], sizes) for name in definition.outputs)

    start = time.perf_counter()
    kernel = compile(function, *sized.specs, target=arguments.target)
    compiling = time.perf_counter() - start
    if offsets := made_up_offsets(definition, sizes):
        with contextlib.suppress(BoundsError, DivisionError):  # the def asks more of them than that they rise
            kernel(*[offsets.get(name, arrays.get(name, sizes.get(name))) for name in passed], out=outputs)
            arrays |= offsets
    inputs = [arrays.get(name, sizes.get(name)) for name in passed]
    machine, is_on_gpu = counted(get_num_threads(), "thread"), kernel.target.startswith("cuda")
    if is_on_gpu:
        from tcdsl.tuning.gpu import time_on_gpu

        call = prepare_call(function, tuple(sized.specs), {}, arguments.target)
        seconds, machine = time_on_gpu(call, [arrays.get(p.name, 0) for p in definition.parameters])
    else:
        seconds = measure.best_time(lambda: kernel(*inputs, out=outputs))

    flops = count_flops(definition, sizes, arrays) / seconds
    traffic = sum(array.nbytes for array in (*arrays.values(), *outputs)) / seconds
    type = max((t.type for t in definition.tensors.values()), key=lambda t: (t.is_float, t.part.bits, t.is_complex))
    run_time = f", with {listed(sized.dynamic)} given at run time" if sized.dynamic else ""
    setting = f"{type.value}, {kernel.precision} precision, {machine}"
    print(f"{function.name}({options.describe(sizes)}), {setting}{run_time}")
    print(f"  compile  {duration(compiling)}")
    print(f"  time     {duration(seconds)}")
    if is_on_gpu:
        print(f"  compute  {flops / 1e9:8.2f} GFLOP/s\n  memory   {traffic / 1e9:8.2f} GB/s")
        return
    print(f"  compute  {_rate(flops, measure.peak_flops(type.part), 'GFLOP/s', _SPARED)}")
    print(f"  memory   {_rate(traffic, measure.peak_bandwidth(), 'GB/s', _CACHED)}")


def _sample(parameter: Parameter, sizes: Mapping[str, int], random: np.random.Generator) -> NDArray:
    shape, dtype = shape_of(parameter, sizes), dtype_of(parameter.type)
    if parameter.default is not None:
        return np.array(parameter.default, dtype)
    if parameter.type is Type.BOOL:
        return np.asarray(random.random(shape) < 0.5)
    if parameter.type.is_integer:
        return np.ones(shape, dtype)  # safe as a divisor, and as a subscript of all but a size-1 dimension
    real, imag = (random.random(shape, np.float32) + 0.5 for _ in range(2))
    return np.asarray(real + 1j * imag if parameter.type.is_complex else real).astype(dtype)


def _zeros(tensor: Tensor, sizes: Mapping[str, int]) -> NDArray:
    shape = shape_of(tensor, sizes)
    array = allocator(shape, dtype_of(tensor.type), dense_strides(shape))()
    array[...] = 0
    return array


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:8.2f} {unit}"


def _rate(value: float, peak: float, unit: str, if_above: str) -> str:
    rate, limit = f"{value / 1e9:8.2f} {unit:8}", f"the peak, {peak / 1e9:.1f} {unit}"
    return f"{rate} above {limit}: {if_above}" if value > peak else f"{rate}{value / peak:4.0%} of {limit}"
