"""Fixtures of the driver's tests."""

import pytest

from tcdsl.driver import pipeline


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that reach LLVM. Each `tcdsl.define` has nothing in memory, as in a new process."""
    seen, assemble = [], pipeline.assemble
    monkeypatch.setattr(pipeline, "assemble", lambda loops, cpu: seen.append(loops) or assemble(loops, cpu))
    return seen
