"""Fixtures for the whole suite: golden files, and the targets that programs run on."""

from pathlib import Path

import pytest

GOLDEN = Path(__file__).parent / "golden"


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files under tests/golden")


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
