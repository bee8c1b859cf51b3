"""The benchmarks' peers compute what our side does."""

import dataclasses

import pytest

from benchmarks import formulas, gpu
from benchmarks.harness import Settings, disagreements

SMALL = {
    "conv_bias_relu": {"N": 2, "C": 3, "H": 5, "W": 6, "M": 4},
    "cost_volume": {"N": 2, "C": 3, "H": 5, "W": 6, "R": 2},
    "locally_connected": {"N": 2, "C": 3, "H": 6, "W": 7, "OH": 4, "OW": 5, "M": 7, "K": 3},
    "window_attention": {"B": 2, "T": 12, "D": 5, "R": 4},
    "lower_matmul": {"N": 5, "M": 7},
    "l1_distances": {"N": 5, "M": 7, "D": 3},
    "dilation": {"N": 2, "C": 3, "H": 6, "W": 7, "K": 3},
    "small_matmuls": {"B": 2, "N": 3, "M": 4, "K": 5},
    "layer_norm": {"N": 5, "D": 7},
    "gaussian_sum": {"N": 5, "M": 7, "D": 3},
}


@pytest.mark.parametrize("result", formulas.RESULTS)
@pytest.mark.parametrize("name", list(formulas.program()))
def test_each_formulation_agrees_with_its_def(name, result):
    workload = dataclasses.replace(formulas.WORKLOADS[name], sizes=SMALL[name])
    assert disagreements(workload.case(result, compiles=False)) == []


def test_the_gpu_suite_has_every_workload_and_builds_its_cases():
    chosen = {kind: set() for kind in gpu.FILTERS}
    assert len(list(gpu.makers(Settings(chosen, 1)))) == 13 * 3 * 2 + 3 * 2 * 2 + 10 * 2
    chosen |= {"name": {"single", "1x1"}, "result": {"d_W", "gradient"}, "format": {"channels-last"}}
    cases = list(gpu.cases(Settings(chosen, 1), "cpu"))
    assert [(case.name.split()[0], disagreements(case)) for case in cases] == [("single", []), ("1x1", [])]
