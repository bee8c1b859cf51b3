"""Fixtures for the CUDA tests, which run on the simulator, or on a real GPU under `make test-gpu`."""

import os
import re

import pytest

from tcdsl.runtime.cuda.driver import open_device
from tcdsl.schedule.gpu import contraction
from tcdsl.support.errors import DeviceError
from tests.support.cuda.order import breadth_first
from tests.support.cuda.plans import Plans
from tests.support.cuda.toolchain import ON_GPU, require_compiler, require_nvrtc

# On a GPU, time may run out, so tests go in rounds. In each, the files that are not listed here come last.
BY_IMPORTANCE = [
    "launch",
    "launch_torch",
    "launch_arrays",
    "launch_jax",
    "tf32_settings",
    "replays",
    "values_schedules",
    "contractions",
    "pairs",
    "tensor_cores",
    "run_time_sizes",
    "loops",
    "ragged",
    "deterministic_scatters",
    "rewrites",
    "panels",
    "gpu_tuning",
    "random_plans",
    "values_language",
]


@pytest.fixture(scope="session")
def run():
    """`run(function, *args, arch="sm_80", **kwargs)` is like calling the Function."""
    if ON_GPU:
        from tests.support.cuda.real_gpu import run_on_gpu

        return run_on_gpu
    require_compiler()
    from tests.support.cuda.simulator import run_simulated

    return run_simulated


@pytest.fixture
def stand_in():
    """The stand-in Driver, which answers only during this test."""
    from tests.support.cuda.stand_in import install

    driver = install()
    driver.active = True
    yield driver
    driver.finish()


@pytest.fixture
def gpu(request):
    """A GPU for pycuda to find: the real one, or the stand-in."""
    if not ON_GPU:
        request.getfixturevalue("stand_in")


@pytest.fixture
def randn(gpu, request, monkeypatch):
    """Random CUDA tensors of a shape, with TF32 off. On the stand-in, they are CPU tensors that pass for such."""
    torch = pytest.importorskip("torch")
    from tests.support.cuda.device_arrays import disown
    from tests.support.cuda.torch_tensors import pass_for_cuda

    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if ON_GPU and not torch.cuda.is_available():
        pytest.skip("this PyTorch is not built for CUDA")
    if ON_GPU:
        yield lambda *shape: torch.randn(shape, generator=generator).cuda()
        return
    driver = request.getfixturevalue("stand_in")
    with monkeypatch.context() as patch:
        pass_for_cuda(driver, patch)
        yield lambda *shape: torch.randn(shape, generator=generator)
    disown(driver)
    assert any(entry[0] == "launch" for entry in driver.log)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """On a GPU machine, a file that needs an optional package which is not there is skipped."""
    report = yield
    absent = ON_GPU and report.failed and re.search(r"No module named '(\w+)'", str(report.longrepr))
    if absent:
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: {absent[1]} is not installed")
    return report


def _uses(item, *fixtures):
    return not set(fixtures).isdisjoint(getattr(item, "fixturenames", ()))


def pytest_collection_modifyitems(config, items):
    if not ON_GPU:
        # A library cannot be unloaded, so the stand-in is loaded only after all other tests.
        items.sort(key=lambda item: _uses(item, "gpu", "stand_in"))
        return
    wanted = {item: _uses(item, "gpu", "run") and not _uses(item, "stand_in") for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = breadth_first(filter(wanted.get, items), [f"test_{name}.py" for name in BY_IMPORTANCE])


def pytest_runtest_logreport(report):
    """On a GPU, a failure is shown at once, as the run may not live to give its summary."""
    if ON_GPU and report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        crash = getattr(report.longrepr, "reprcrash", None)
        print(f"\nFAILED {report.nodeid}: {str(crash.message if crash else report.longrepr)[:300]}", flush=True)


@pytest.fixture(autouse=True)
def _end_a_worker_with_a_broken_context():
    """After a fault in a kernel, every call of that process fails. pytest-xdist starts another in its place."""
    yield
    if ON_GPU and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            open_device(0).synchronise()
        except DeviceError:
            os._exit(1)


@pytest.fixture(scope="session")
def nvrtc():
    """For tests that compile to a cubin."""
    require_nvrtc()


@pytest.fixture
def plans(monkeypatch):
    """The plans of the contractions that this test compiles."""
    used = Plans()
    monkeypatch.setattr(contraction, "candidate_plans", used.choose)
    return used
