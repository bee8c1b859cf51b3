"""Exporting defs into a folder, and building and running the C and C++ programs that call them."""

import os
import shutil
import subprocess
import sys

import pytest

from tcdsl.cli import main

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
_THREAD_VARIABLES = "TCDSL_NUM_THREADS", "OMP_NUM_THREADS"


def require(program):
    if sys.platform != "linux" or not shutil.which(program):
        (pytest.fail if os.environ.get("TCDSL_TEST_NO_SKIPS") == "1" else pytest.skip)(f"needs {program} on Linux")


def export(folder, source, *arguments, file="source.tc"):
    """The exit status."""
    (folder / file).write_text(source, encoding="utf-8")
    return main(["export", str(folder / file), *arguments, "-o", str(folder)])


def build(folder, compiler, *arguments):
    require(compiler)
    command = [compiler, *STRICT, "-I.", *map(str, arguments), "-lm", "-pthread"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


def execute(program, *arguments, data=b"", **variables):
    """What it prints."""
    environment = {name: value for name, value in os.environ.items() if name not in _THREAD_VARIABLES} | variables
    done = subprocess.run(
        [program, *arguments], input=data, capture_output=True, env=environment, timeout=60, check=False
    )
    assert (done.returncode, done.stderr) == (0, b""), (done.returncode, done.stderr)
    return done.stdout
