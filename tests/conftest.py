"""Fixtures for the whole suite: a cache of its own, golden files, and the targets that programs run on."""

import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parent / "golden"


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files under tests/golden")


def pytest_configure(config):
    """Every pass is to run and be verified, so no code is cached, unless TCDSL_TEST_CACHE names a folder for it."""
    gc.set_threshold(50_000, 20, 100)  # with PyTorch's and JAX's objects to go through, collections add up
    folder = tempfile.TemporaryDirectory(prefix="tcdsl-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["TCDSL_VERIFY"] = "1"
    os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")  # idle threads would spin on busy cores
    os.environ["JAX_NUM_CPU_DEVICES"] = "4"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes three quarters of a GPU's memory
    os.environ.pop("TCDSL_PRECISION", None)
    os.environ.pop("TCDSL_CPU", None)
    kept = os.environ.get("TCDSL_TEST_CACHE")
    os.environ.update(TCDSL_CACHE_DIR=kept or folder.name, TCDSL_CACHE_MB="" if kept else "0")


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Whatever outlives a file's tests is not searched for garbage again, which takes seconds with PyTorch loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_cached_code_under_patches(request):
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setenv("TCDSL_CACHE_MB", "0")


@pytest.fixture(autouse=True)
def _first_calls_are_exact():
    """Tests share the library's Functions. Which kernel a call gets must not depend on the tests that ran before."""
    yield
    if choice := sys.modules.get("tcdsl.driver.choice"):
        for chooser in list(choice._CHOOSERS.values()):
            chooser._end_leases()
            chooser._origin.choosers.clear()
        choice._CHOOSERS.clear()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache that is switched on, for this process and those that it starts."""
    monkeypatch.setenv("TCDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TCDSL_CACHE_MB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def golden(request):
    """`golden(name, text)` compares `text` with tests/golden/<name>."""

    def compare(name, text):
        path = GOLDEN / name
        if request.config.getoption("--update-golden"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        assert path.exists(), f"{path} is missing: run pytest --update-golden"
        assert text == path.read_text(encoding="utf-8"), "if the change is meant, run pytest --update-golden"

    return compare


@pytest.fixture(params=["reference", "cpu", "cpu:haswell"])
def target(request):
    """Each target in turn, skipping a CPU whose code this one cannot run."""
    if request.param.startswith("cpu:"):
        from tcdsl.runtime.targets import cpu_target, runs_here

        if not runs_here(cpu_target(request.param.removeprefix("cpu:"))):
            pytest.skip(f"this CPU cannot run code for {request.param}")
    return request.param


@pytest.fixture
def run():
    """Calls a Function. Under tests/cuda the fixture of this name runs it as CUDA, so a test can serve both."""
    return lambda function, *args: function(*args)
