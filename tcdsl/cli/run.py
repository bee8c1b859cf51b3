"""Run a def on .npy or .npz files, and store its outputs by name.

tcdsl run conv conv2d I=images.npy W=filters.npy --size pad=1 -o out.npz
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tcdsl.api.function import routine_of
from tcdsl.api.kernel import compile
from tcdsl.api.leading import leading_dimensions
from tcdsl.arith.sizes import bind_sizes, updated_outputs
from tcdsl.cli import options
from tcdsl.cli.files import is_stream, read_arrays, replacing, write_array, write_arrays
from tcdsl.driver.arguments import convert
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.tensor.nodes import Def, Parameter
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError, ShapeError
from tcdsl.support.spelling import suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_program(parser)
    parser.add_argument(
        "inputs",
        metavar="X=x.npy",
        nargs="*",
        help="an input and its file, a scalar and its value, or a .npz file of inputs by name",
    )
    options.add_sizes(parser, dtype=None)
    options.add_precision(parser)
    options.add_target(parser)
    parser.add_argument("-o", "--output", metavar="OUT.npz", required=True, help="or OUT.npy, for a single output")


def run(arguments: argparse.Namespace) -> None:
    if arguments.name is not None and not arguments.name.isidentifier():  # NAME was left out
        arguments.inputs, arguments.name = [arguments.name, *arguments.inputs], None
    function = options.open_function(arguments)
    generic = routine_of(function).definition
    is_one_array = arguments.output.lower().endswith(".npy")
    if is_one_array and len(generic.outputs) > 1:
        message = f"{arguments.output} can hold one array, but {generic.name} gives {', '.join(generic.outputs)}"
        raise ArgumentError(message, hint="give -o a .npz file")
    sizes = options.given_sizes(generic, arguments.size)
    given = _read_inputs(generic, arguments.inputs, sizes)

    values = [given.get(p.name, p.default) for p in generic.parameters]
    typed = any(p.type is Type.NUM and isinstance(given.get(p.name), np.ndarray) for p in generic.parameters)
    is_complex = any(
        p.type is Type.NUM and isinstance(x, complex) for p, x in zip(generic.parameters, values, strict=True)
    )
    given_num = arguments.dtype or (None if typed else Type.COMPLEX64 if is_complex else Type.FLOAT32)
    bound = routine_of(function).origin.bound
    converted, num = convert(generic.parameters, values, given_num, bound=bound)
    leading = leading_dimensions(generic)
    _check_sizes(bound(num), leading.merged(converted)[0] if leading else converted, sizes)
    # An input may be the same array, from the same file.
    starts = tuple(copy.copy(given.get(name)) if name in updated_outputs(generic) else None for name in generic.outputs)

    files = [arguments.file, *arguments.inputs, *(item.partition("=")[2] for item in arguments.inputs)]
    with replacing(arguments.output, files) as stream:
        kernel = compile(function, *converted, target=arguments.target)
        results = kernel(*(value for value in converted if not isinstance(value, int)), out=starts)
        outputs = dict(zip(generic.outputs, results if isinstance(results, tuple) else (results,), strict=True))
        if is_one_array:
            write_array(stream, results)
        else:
            write_arrays(stream, outputs)
    if not is_stream(arguments.output):  # else it may be standard output
        for name, array in outputs.items():
            print(f"{name}: {array.dtype} {array.shape}")


def _read_inputs(definition: Def, items: list[str], sizes: Mapping[str, int]) -> dict[str, Any]:
    """The inputs by name, and the starting values of outputs that accumulate."""
    parameters = {p.name: p for p in definition.parameters}
    types = {p.name: p.type for p in definition.parameters}
    types |= {name: definition.tensors[name].type for name in updated_outputs(definition)}
    read = functools.cache(read_arrays)  # a pipe that several inputs name can be read only once
    shared: dict[str, Any] = {}
    named: dict[str, Any] = {name: value for name, value in sizes.items() if name in parameters}
    for item in items:
        name, equals, text = item.partition("=")
        if not (equals and name.isidentifier()):
            arrays = read(item)
            if not isinstance(arrays, dict):
                raise argparse.ArgumentTypeError(f"say which input {item} is, as NAME={item}")
            shared |= {name: array for name, array in arrays.items() if name in types}
        elif name not in types:
            raise ArgumentError(f"{definition.name} has no input {name}", hint=suggest(name, types, "inputs"))
        elif name in named:
            raise argparse.ArgumentTypeError(f"{name} is given twice")
        else:
            named[name] = _read_value(name, text, parameters.get(name), read)
    given = {name: _restore_bfloat16(value, types[name]) for name, value in (shared | named).items()}
    if missing := [p for p in definition.parameters if p.name not in given and p.default is None]:
        raise ArgumentError(
            f"{definition.name} is missing {', '.join(p.name for p in missing)}",
            hint="add " + " ".join(f"{p.name}={'FILE.npy' if p.shape else 'VALUE'}" for p in missing),
        )
    return given


def _read_value(name: str, text: str, parameter: Parameter | None, read: Callable[[str], Any]) -> Any:
    if parameter and not parameter.shape:
        if text in ("true", "false"):
            return text == "true"
        for number in (int, float, complex):
            with contextlib.suppress(ValueError):
                return number(text)
    arrays = read(text)
    if not isinstance(arrays, dict):
        return arrays
    if name not in arrays and len(arrays) != 1:
        raise ArgumentError(f"{text} has no array named {name}", hint=suggest(name, arrays, "arrays"))
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _restore_bfloat16(value: Any, type: Type) -> Any:
    """NumPy saves bfloat16 as two untyped bytes."""
    if type in (Type.BFLOAT16, Type.NUM, Type.NUM_BFLOAT16) and isinstance(value, np.ndarray) and value.dtype == "V2":
        return value.view(dtype_of(Type.BFLOAT16))
    return value


def _check_sizes(definition: Def, converted: list[Any], given: Mapping[str, int]) -> None:
    values = dict(zip((p.name for p in definition.parameters), converted, strict=True))
    statics = {name: value for name, value in values.items() if isinstance(value, int)}
    sizes = bind_sizes(definition, {name: np.shape(value) for name, value in values.items()}, statics)
    for name, value in given.items():
        if sizes[name] != value:
            message = f"--size gives {name}={value}, but the inputs have {name}={sizes[name]}"
            raise ShapeError(message, hint=f"leave {name} out of --size")
