"""Fixtures for the CUDA tests, which run on the simulator, or on a real GPU under `make test-gpu`."""

import pytest
from toolchain import ON_GPU, require_compiler, require_nvrtc

from tcdsl.api.function import Function


def _run_on_gpu(function, /, *args, arch=None, **kwargs):
    """The GPU at hand decides the architecture."""
    return Function(function._origin, "cuda")(*args, **kwargs)


@pytest.fixture(scope="session")
def run():
    """`run(function, *args, arch="sm_80", **kwargs)` is like calling the Function."""
    if ON_GPU:
        return _run_on_gpu
    require_compiler()
    from simulator import run_simulated

    return run_simulated


@pytest.fixture
def stand_in():
    """The stand-in Driver, which answers only during this test."""
    if ON_GPU:
        pytest.skip("this test looks inside the stand-in driver")
    from stand_in import install

    driver = install()
    driver.active = True
    yield driver
    driver.finish()


@pytest.fixture
def gpu(request):
    """A GPU for pycuda to find: the real one, or the stand-in."""
    if not ON_GPU:
        request.getfixturevalue("stand_in")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """PyTorch is too large to bring to a GPU machine that lacks it, so there the files that need it are skipped."""
    report = yield
    if ON_GPU and report.failed and "No module named 'torch'" in str(report.longrepr):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, "Skipped: PyTorch is not installed")
    return report


def pytest_collection_modifyitems(items):
    # A library cannot be unloaded, so the stand-in is loaded only after all other tests.
    items.sort(key=lambda item: not {"gpu", "stand_in"}.isdisjoint(getattr(item, "fixturenames", ())))


@pytest.fixture(scope="session")
def nvrtc():
    """For tests that compile to a cubin."""
    require_nvrtc()
