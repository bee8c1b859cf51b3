"""Compiling for the host with g++, cached by content under build/, and skipping tests whose tools are missing.

library = compiled("kernel.cu", text, ["-shared"])   ->  build/cuda-tests/<hash>/output.so, next to kernel.cu
"""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import pytest

from tcdsl.runtime.cuda.toolkit import include_folder
from tcdsl.support.errors import DeviceError
from tests.support.paths import ROOT

HOST = Path(__file__).parent / "host"
CACHE = ROOT / "build" / "cuda-tests"
ON_GPU = os.environ.get("TCDSL_TEST_GPU") == "1"


def missing(reason):
    if os.environ.get("TCDSL_TEST_NO_SKIPS") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_compiler():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        missing("the CUDA simulator runs only on x86-64 Linux")
    if not shutil.which("g++"):
        missing("the CUDA simulator needs g++")
    if int(_version().partition(".")[0]) < 11:
        missing(f"the CUDA simulator needs g++ 11 or newer, not {_version()}")


def require_packages(*names):
    for name in names:
        try:
            distribution(name)
        except PackageNotFoundError:
            missing(f"{name} is not installed: run `make cuda-tools`")


def require_nvrtc():
    try:
        include_folder()
    except DeviceError as error:
        missing(f"run `make cuda-tools`: {error}")


def tool(*command, directory=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=directory, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[:4000]}")
    return done.stdout


@functools.cache
def _version():
    return tool("g++", "-dumpfullversion", "-dumpversion").strip()


@functools.cache
def _host_digest():
    files = sorted(path for path in HOST.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def compiled(name, text, flags, output="output.so"):
    require_compiler()
    key = repr((name, text, list(map(str, flags)), _version(), _host_digest()))
    folder = CACHE / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            (draft / name).write_text(text, encoding="utf-8")
            language = "c++-header" if name.endswith(".h") else "c++"
            tool(
                "g++", "-pipe", "-std=c++17", "-x", language, name, "-x", "none", *flags, "-o", output, directory=draft
            )
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # or else another process got there first
                    raise
    return folder / output
