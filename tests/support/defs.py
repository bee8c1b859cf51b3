"""Making Functions from source, and running them on a chosen target."""

import tcdsl
from tcdsl.api.function import routine_of


def define(source):
    """The def named f."""
    return tcdsl.define(source).f


def last_def(source):
    program = tcdsl.define(source)
    return program[list(program)[-1]]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def run(function, *args, target="reference", out=None):
    """The outputs, always as a tuple."""
    parameters = routine_of(function).definition.parameters
    varying = [arg for arg, parameter in zip(args, parameters, strict=True) if not parameter.static]
    return as_tuple(tcdsl.compile(function, *args, target=target)(*varying, out=out))
