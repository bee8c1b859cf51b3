"""The arguments that several commands share: FILE, NAME, --size, --dtype, --grad and --target.

conv conv2d --size N=8,C=64 ...   ->  a Function, its sizes, and a Spec for each of its inputs
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Container, Mapping

from tcdsl.api.function import Function, routine_of
from tcdsl.api.gradient import grad
from tcdsl.api.program import Program, library, library_names, load, read
from tcdsl.arith.sizes import check_sizes, shape_of, size_names
from tcdsl.driver.literals import to_integer
from tcdsl.driver.spec import Spec
from tcdsl.ir.dtypes import STORED_TYPES
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError, Error, ShapeError
from tcdsl.support.spelling import suggest

_ALIASES = {"byte": "uint8", "int": "int32", "half": "float16", "float": "float32", "double": "float64"}


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a path, - for standard input, or a library name")
    parser.add_argument("name", metavar="NAME", nargs="?", help="a def; not needed if the file has one")


def add_sizes(parser: argparse.ArgumentParser, dtype: Type | None = Type.FLOAT32) -> None:
    parser.add_argument(
        "--size",
        metavar="N=8,C=64",
        type=_sizes,
        action="extend",
        default=[],
        help="sizes and static scalars; may be repeated",
    )
    default = dtype.value if dtype else "from the inputs, else float32"
    parser.add_argument("--dtype", type=_numeric_type, default=dtype, help=f"the type of num (default: {default})")


def add_sized(parser: argparse.ArgumentParser) -> None:
    """All that `open_sized` reads."""
    add_program(parser)
    add_sizes(parser)
    parser.add_argument(
        "--grad",
        metavar="A,B",
        type=names,
        nargs="?",
        const=(),
        help="use the gradient, for these inputs or for all floating ones; it goes after FILE and NAME",
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    choices = "cpu (default), cpu:<LLVM cpu name>, cuda, cuda:sm_XX or reference"
    parser.add_argument("--target", default="cpu", help=choices)


def names(text: str) -> tuple[str, ...]:
    listed = tuple(name.strip() for name in text.split(","))
    if not all(name.isidentifier() for name in listed):
        advice = "; put FILE and NAME before this option" if text == "-" or os.path.exists(text) else ""
        raise argparse.ArgumentTypeError(f"expected names such as A,B, but got {text!r}{advice}")
    return listed


def _sizes(text: str) -> list[tuple[str, int]]:
    matches = [re.fullmatch(r"\s*(\w+)\s*=\s*([-+]?[0-9]{1,30})\s*", item) for item in text.split(",")]
    if not all(matches):
        reason = "; a floating scalar is data, not a size" if re.search(r"=\s*[-+]?\d*\.\d", text) else ""
        raise argparse.ArgumentTypeError(f"expected names with integers such as N=8,C=64, but got {text!r}{reason}")
    return [(match[1], int(match[2])) for match in matches if match]


def _numeric_type(text: str) -> Type:
    numeric = {name: type for name, type in STORED_TYPES.items() if type is not Type.BOOL}
    type = numeric.get(_ALIASES.get(text, text))
    if type is None:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(numeric)}, but got {text!r}")
    return type


def open_program(file: str) -> Program:
    if file == "-":
        return read(sys.stdin.buffer, "<stdin>")
    # A folder does not hide the library file of its name.
    if not os.path.exists(file) or os.path.isdir(file):
        if file in library_names():
            return library(file)
        if not os.path.exists(file):
            hint = f"give a path, - for standard input, or a library name: {', '.join(library_names())}"
            raise Error(f"{file}: no such file", hint=hint)
    return load(file)


def open_sized(arguments: argparse.Namespace) -> tuple[Function, Def, dict[str, int]]:
    """The Function, its def with --dtype for `num`, and all its sizes."""
    function = open_function(arguments)
    definition = routine_of(function).origin.bound(arguments.dtype)
    return function, definition, all_sizes(definition, arguments.size)


def open_function(arguments: argparse.Namespace) -> Function:
    """The def that FILE and NAME give, or its gradient under --grad."""
    if not os.path.exists(arguments.file) and arguments.file not in ("-", *library_names()):
        _refuse_as_inputs(arguments, "FILE", library_names())
    program = open_program(arguments.file)
    if arguments.name is None:
        _refuse_as_inputs(arguments, "NAME", set(program) - _input_names(program))
    return choose(program, arguments)


def _refuse_as_inputs(arguments: argparse.Namespace, meant: str, words: Container[str]) -> None:
    """--grad takes the next word as its list, even where that was meant as FILE or NAME."""
    match getattr(arguments, "grad", None):
        case (word,) if word in words:
            raise argparse.ArgumentTypeError(f"--grad took {word} as a list of inputs; put {meant} before --grad")


def _input_names(program: Program) -> set[str]:
    return {p.name for name in program for p in routine_of(program[name]).definition.parameters}


def choose(program: Program, arguments: argparse.Namespace) -> Function:
    """The def that NAME gives, or its gradient under --grad."""
    if arguments.name is None and len(program) != 1:
        hint = f"name one after the file: {', '.join(program)}" if len(program) else "add one"
        raise ArgumentError(f"{arguments.file} has {len(program)} defs", hint=hint)
    if arguments.name is not None and arguments.name not in list(program):
        _refuse_stray_word(arguments.name, program)
    function = program[next(iter(program)) if arguments.name is None else arguments.name]
    types = {parameter.type for parameter in routine_of(function).definition.parameters}
    if getattr(arguments, "dtype", None) not in (None, Type.FLOAT32, *types) and Type.NUM not in types:
        hint = "declare its inputs as num, or leave --dtype out"
        raise ArgumentError(f"--dtype sets the type of num, but {function.name} has fixed types", hint=hint)
    wrt = getattr(arguments, "grad", None)
    return function if wrt is None else grad(function, wrt or None)


def _refuse_stray_word(word: str, program: Program) -> None:
    """A space in a list, as in `--size N=8 C=64` or `--wrt A B`, leaves a word where NAME goes."""
    if "=" in word:
        raise argparse.ArgumentTypeError(f"{word} is not the name of a def; sizes are written --size N=8,C=64")
    if word in _input_names(program):
        raise argparse.ArgumentTypeError(f"{word} is an input, not a def; join inputs with commas: A,{word}")


def given_sizes(definition: Def, pairs: list[tuple[str, int]]) -> dict[str, int]:
    """What --size gives. Each name must be one of the def's."""
    statics = {p.name: p for p in definition.parameters if p.static}
    known = [*size_names(definition), *statics]
    sizes: dict[str, int] = {}
    for name, value in pairs:
        if sizes.setdefault(name, value) != value:
            raise argparse.ArgumentTypeError(f"--size gives {name} twice, as {sizes[name]} and {value}")
    if unknown := [name for name in sizes if name not in known]:
        raise ShapeError(
            f"{definition.name} has no size or static scalar named {', '.join(unknown)}",
            hint=suggest(unknown[0], known, "sizes and static scalars"),
        )
    return {name: to_integer(n, statics[name]) if name in statics else n for name, n in sizes.items()}


def all_sizes(definition: Def, pairs: list[tuple[str, int]]) -> dict[str, int]:
    """Every size and static scalar, from --size and the defaults, checked."""
    defaults = {p.name: p.default for p in definition.parameters if p.static}
    values = {**dict.fromkeys(size_names(definition)), **defaults, **given_sizes(definition, pairs)}
    if missing := [name for name, value in values.items() if value is None]:
        raise ShapeError(
            f"{definition.name} needs a value for {', '.join(missing)}",
            hint=f"add --size {','.join(f'{name}=...' for name in missing)}",
        )
    sizes = {name: int(value) for name, value in values.items() if value is not None}
    check_sizes(definition, sizes)
    return sizes


def specs(definition: Def, sizes: Mapping[str, int]) -> list[Spec | int]:
    """The arguments of `tcdsl.compile`, for a def whose `num` is bound."""
    return [sizes[p.name] if p.static else Spec(shape_of(p, sizes), p.type.value) for p in definition.parameters]


def describe(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())
