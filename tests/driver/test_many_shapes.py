"""Loaded kernels are bounded, and repeated calls with out= keep their checks.

TCDSL_TEST_SHAPES=2000 runs the first test at that length, and with the real bound.
"""

import gc
import json
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.cpu import MachineCode
from tcdsl.driver.routine import PREPARED
from tests.support.paths import ROOT

SCRIPT = """
import gc, json, os, pathlib, sys, warnings, numpy as np, tcdsl
from tcdsl.driver.routine import PREPARED

def resident():
    gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

count = int(sys.argv[1])
PREPARED.capacity = min(PREPARED.capacity, count // 2)
f = tcdsl.define("def f(float(N) X) -> (S) { S = X(N - 1) }").f
with warnings.catch_warnings(record=True, action="always") as caught, tcdsl.options(dynamic=False):
    for n in range(1, count + 1):
        assert f(np.arange(n, dtype="f")) == n - 1
        if n == count // 2:
            before = resident()
    growth = (resident() - before) / (count - count // 2)
    assert f(np.ones(1, "f")) == 1  # long since unloaded
print(json.dumps([growth, [[w.category.__name__, w.filename, str(w.message)] for w in caught]]))
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_shapes_leave_memory_flat_and_warn_once():
    command = [sys.executable, "-c", SCRIPT, os.environ.get("TCDSL_TEST_SHAPES", "400")]
    growth, caught = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert growth < 6000  # bytes a shape; a linker that never goes would by itself keep 8,000
    [(category, file, message)] = caught
    assert (category, file) == ("RecompileWarning", "<string>")
    assert "f has been compiled 200 times" in message


def test_an_evicted_kernel_is_unloaded(monkeypatch):
    monkeypatch.setattr(PREPARED, "capacity", 2)
    monkeypatch.setattr(PREPARED, "_entries", {})
    loaded, load = [], MachineCode.load
    monkeypatch.setattr(MachineCode, "load", lambda code: loaded.append(weakref.ref(kernel := load(code))) or kernel)
    f = tcdsl.define("def f(float(N) X) -> (S) { S = X(N - 1) }").f
    assert [f(np.arange(n, dtype="f"), options={"dynamic": False}) for n in (1, 2, 1)] == [0, 1, 0]
    gc.collect()
    assert [kernel() is None for kernel in loaded] == [True, True, False]


def test_many_shapes_warn_once():
    f = tcdsl.define("def f(float(N) X) -> (S) { S = X(N - 1) }").f
    with pytest.warns(tcdsl.RecompileWarning, match="f has been compiled 200 times") as caught:
        for n in range(1, 402):
            tcdsl.compile(f, tcdsl.Spec(n, "float32"), target="reference")
    assert [warning.filename for warning in caught] == [__file__]


def test_a_repeated_call_with_out_still_checks_it():
    flip = tcdsl.define("def flip(float(N) X) -> (Y) { Y(i) = X(N - 1 - i) where i in 0:N }").flip
    wanted = np.arange(99, -1, -1)
    for _ in range(3):
        x, y = np.arange(100, dtype="f"), np.zeros(100, "f")
        assert flip(x, out=y) is y
        np.testing.assert_array_equal(y, wanted)
    for overlap in (lambda x: (x, x), lambda x: (x[:], x), lambda x: (x, x[:])):
        x, y = overlap(np.arange(100, dtype="f"))
        np.testing.assert_array_equal(flip(x, out=y), wanted)
    y = np.zeros(100, "f")
    y.flags.writeable = False
    with pytest.raises(tcdsl.ArgumentError, match="read-only"):
        flip(x, out=y)
