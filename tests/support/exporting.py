"""Exporting defs into a folder, and building and running the C and C++ programs that call them."""

import ctypes
import enum
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tcdsl.cli import main

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
_THREAD_VARIABLES = "TCDSL_NUM_THREADS", "OMP_NUM_THREADS"

# The codes that C callers rely on.
Status = enum.IntEnum(
    "Status", "OK ERROR_BOUNDS ERROR_DIVISION ERROR_MEMORY ERROR_POINTER ERROR_THREADS ERROR_DEVICE ERROR_SIZE", start=0
)

FORMULAS = """def formulas(int8(A, B, C) X, int shift)
    -> (int8((A + shift) / 4 + 9, shift % 5, (shift - C) / B + 50) Y) {
  Y(i, j, k) = X(i, j, k) ?? 0
}"""
# For A, B, C and shift, the shape of Y, or None if they do not fit.
FORMULA_SHAPES = [
    ((8, 2, 3, 7), (12, 2, 52)),
    ((0, 3, 0, -1), (8, 4, 49)),  # division rounds down
    ((1, 2, 1, -37), (0, 3, 31)),
    ((0, 2, 1, -37), None),  # a dimension of -1
    ((8, 0, 3, 7), None),  # a divisor of 0
    ((2**40, 2**22, 1, 1), (2**38 + 9, 1, 50)),
    ((2**40, 2**22, 2, 1), None),  # X has 2^63 bytes
    ((2**32, 2**32, 1, 1), None),  # which wraps to 0
    ((2**40, 2**40, 2**40, 1), None),
    ((2**40 + 1, 1, 1, 1), None),
    ((1, 1, 1, 2**31), None),  # beyond an int
    *[((*[2] * k, bad, *[2] * (3 - k)), None) for k in range(4) for bad in (-(2**63), -(2**40), 2**63 - 1)],
    ((-1, 2, -1, 2), None),
]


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


def as_words(arguments):
    """Arrays as their addresses. None is NULL, and a number is a size or an address."""
    return [ctypes.c_int64(a.ctypes.data if isinstance(a, np.ndarray) else a or 0) for a in arguments]


def loaded(folder, name, function=None):
    """A function of the object `name`, by default its kernel."""
    if not (library := folder / f"{name}.so").exists():
        (folder / "check.c").write_text(f'#include "{name}.h"\n')
        build(folder, "cc", "-shared", "-Wl,-z,defs", "check.c", f"{name}.o", "-o", library)
    entry = ctypes.CDLL(str(library))[function or name]
    return lambda *arguments: entry(*as_words(arguments))
