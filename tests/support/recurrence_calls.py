"""The benchmarks' recurrences, with random arguments at any sizes, and what the interpreter makes of them.

arguments = arguments_at(RECURRENCES["smooth"], {"C": 2, "T": 5})
assert_like_interpreter(RECURRENCES["smooth"], arguments, results)
"""

import numpy as np

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.arith.sizes import shape_of
from tests.support.defs import as_tuple, run
from tests.support.paths import ROOT

FILES = [ROOT / "benchmarks" / name for name in ("recurrences.tc", "more_recurrences.tc")]
RECURRENCES = {name: program[name] for program in map(tcdsl.load, FILES) for name in program}
SMALL = {"B": 3, "C": 5, "T": 6, "D": 4, "N": 5, "M": 4, "S": 6, "H": 3, "W": 4, "E": 17, "V": 5, "L": 2, "steps": 5}


def floats(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(np.float32)


def arguments_at(function, sizes):
    """Integers are offsets into E if their name is Start, and otherwise below N and V."""
    rng, arguments = np.random.default_rng(0), []
    for parameter in routine_of(function).definition.parameters:
        shape = shape_of(parameter, sizes)
        if parameter.static:
            arguments.append(sizes[parameter.name])
        elif not parameter.type.is_integer:
            arguments.append(rng.uniform(-0.5, 0.5, shape).astype(np.float32))
        elif parameter.name == "Start":
            arguments.append(np.sort(rng.integers(0, sizes["E"] + 1, shape, np.int32)))
        else:
            arguments.append(rng.integers(0, max(1, min(sizes["N"], sizes["V"])), shape, np.int32))
    return arguments


def with_seeds(function, arguments):
    """The arguments of the gradient."""
    return [*arguments, *(floats(*y.shape) for y in run(function, *arguments) if y.dtype.kind == "f")]


def assert_like_interpreter(function, arguments, results):
    for result, expected in zip(as_tuple(results), run(function, *arguments), strict=True):
        assert result.shape == expected.shape
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * scale)
