"""A machine's own table of costs steers its plans, and keeps its code apart in the cache."""

from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.api.kernel import prepare_call
from tcdsl.driver import pipeline
from tcdsl.ir.loops.printer import print_loops
from tcdsl.runtime.store import digest
from tcdsl.runtime.targets import cpu_target, gpu_target
from tcdsl.schedule.cost_tables import CpuCosts, GpuCosts

MATMUL = "def matmul(float(M, K) A, float(K, N) B) -> (Y) { Y(i, j) +=! A(i, k) * B(k, j) }"


@pytest.mark.parametrize(
    ("lower", "machine", "costs"),
    [
        (pipeline.lower, cpu_target("haswell"), CpuCosts(point_penalty=10)),
        (pipeline.lower, cpu_target("haswell"), CpuCosts(min_parallel_cycles=1e12)),
        (pipeline.lower_for_gpu, gpu_target("sm_80"), GpuCosts(launch_cycles=1e12)),
    ],
)
def test_other_costs_give_other_loops_and_another_cache_key(lower, machine, costs):
    arguments = np.zeros((64, 2048), np.float32), np.zeros((2048, 64), np.float32)
    call = prepare_call(tcdsl.define(MATMUL).matmul, arguments, {})
    other = replace(machine, costs=costs)
    assert print_loops(lower(call.program, other)) != print_loops(lower(call.program, machine))
    assert digest(other) != digest(machine)
