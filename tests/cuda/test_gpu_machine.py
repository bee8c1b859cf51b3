"""What `make gpu` relies on: packages in several folders, its checks and time limit, and the `run` fixture there."""

import collections
import importlib
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.cuda import CudaCall
from tcdsl.runtime.cuda import toolkit
from tests.support.cuda.order import breadth_first
from tests.support.cuda.real_gpu import run_on_gpu
from tests.support.paths import ROOT

twice = tcdsl.define("def twice(float(N, M) X) -> (Y) { Y(i, j) = 2 * X(i, j) }").twice


@pytest.fixture
def gpu_machine(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "tools")
    module = importlib.import_module("gpu_machine")
    monkeypatch.setattr(module, "WHEELS", tmp_path)
    monkeypatch.setattr(module, "UNPACKED", tmp_path / "unpacked")
    return module


def test_the_runtime_headers_are_enough_in_any_folder_of_the_path(nvrtc, tmp_path):
    """With -S, a virtual environment's packages are no longer the interpreter's own."""
    runtime = tmp_path / "nvidia/cu13/include"
    runtime.mkdir(parents=True)
    for path in Path(toolkit.include_folder()).iterdir():
        if path.name != "crt":
            (runtime / path.name).symlink_to(path)
    script = """
from tcdsl.runtime.cuda import nvrtc, toolkit
nvrtc._compile("#include <cuda_bf16.h>", 80)
print(toolkit.include_folder())
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT, *sys.path]))}
    done = subprocess.run([sys.executable, "-S", "-c", script], env=environment, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (str(runtime), "")


@pytest.mark.parametrize(("bindings", "has_headers_12", "chosen"), [(12, True, 12), (12, False, 13), (13, True, 13)])
def test_of_two_releases_a_complete_one_that_suits_the_bindings_is_taken(
    bindings, has_headers_12, chosen, tmp_path, monkeypatch
):
    files = ["cu13/lib/libnvrtc.so.13", "cu13/include/cuda_fp16.h", "cuda_nvrtc/lib/libnvrtc.so.12"]
    for name in files + ["cuda_runtime/include/cuda_fp16.h"] * has_headers_12:
        (tmp_path / "nvidia" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "nvidia" / name).touch()
    loaded = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        patch.setattr("ctypes.CDLL", loaded.append)
        toolkit._load_packaged_library(bindings)
    assert [Path(path).name for path in loaded] == [f"libnvrtc.so.{chosen}"]


def test_a_kit_for_another_python_is_refused(gpu_machine, tmp_path):
    with zipfile.ZipFile(tmp_path / "pure-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pure.py", "")
    gpu_machine.unpack_kit()
    assert (tmp_path / "unpacked/pure.py").exists()
    (tmp_path / "pycuda-1-cp39-cp39-linux_x86_64.whl").touch()
    with pytest.raises(SystemExit, match=r"cp39.* is not for Python 3.*GPU_PYTHON="):
        gpu_machine.unpack_kit()


def test_all_missing_packages_are_named_and_another_version_only_warns(gpu_machine, monkeypatch, capsys):
    monkeypatch.setattr(gpu_machine, "requirements", lambda: ["absent-a", "numpy<1", "absent-b>=2", "rich"])
    with pytest.raises(SystemExit, match='make wheels ALSO="absent-a absent-b"'):
        gpu_machine.check_packages()
    assert capsys.readouterr().out == f"warning: numpy<1 is needed, and this Python has {np.__version__}\n"


def test_a_stage_that_ignores_the_interrupt_is_killed_and_has_printed(gpu_machine, monkeypatch, capfd):
    monkeypatch.setattr(gpu_machine, "GRACE", 0.1)
    script = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print('so far'); time.sleep(600)"
    assert gpu_machine.run_until(time.monotonic() + 2, ["-S", "-c", script]) is None
    assert capfd.readouterr().out == "so far\n"
    assert gpu_machine.run_until(time.monotonic() + 60, ["-S", "-c", "raise SystemExit(3)"]) == 3


def test_every_file_and_then_every_test_comes_before_further_cases():
    Item = collections.namedtuple("Item", ["path", "originalname", "case"])
    names = ["af1", "af2", "ag1", "bf1", "bf2", "bf3", "cf1", "cg1"]
    ordered = breadth_first([Item(Path(file), test, case) for file, test, case in names], ["c", "b"])
    assert [f"{path}{test}{case}" for path, test, case in ordered] == [
        "cf1",
        "bf1",
        "af1",
        "cg1",
        "ag1",
        "bf2",
        "af2",
        "bf3",
    ]


def test_the_gpu_gets_arrays_with_their_gaps_and_misalignment(gpu, monkeypatch):
    launches, launch = [], CudaCall.launch

    def watched(backend, addresses, *rest, **options):
        launches.append((addresses[0] % 16, backend.emit("cuda")))
        launch(backend, addresses, *rest, **options)

    monkeypatch.setattr(CudaCall, "launch", watched)
    x = np.random.default_rng(0).standard_normal((3, 7776), np.float32)[::-1, 1:9]
    assert np.array_equal(run_on_gpu(twice, x), 2 * x)
    ((skew, text),) = launches
    assert skew == x.ctypes.data % 16 != 0
    assert "7776" in text


def test_a_write_beside_an_output_shows(gpu, monkeypatch):
    launch = CudaCall.launch
    monkeypatch.setattr(CudaCall, "launch", lambda self, at, *rest, **_: launch(self, [at[0], at[1] + 4], *rest))
    with pytest.raises(AssertionError, match="wrote outside its outputs"):
        run_on_gpu(twice, np.ones((3, 8), np.float32))
