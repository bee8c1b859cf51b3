"""The arguments that several commands share: FILE, NAME, --size, --dynamic, --dtype, --grad, --precision, --target.

conv conv2d --size N=8,C=64 ...   ->  a Function, its sizes, and a Spec for each of its inputs
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tcdsl.api.function import Function, routine_of
from tcdsl.api.gradient import grad
from tcdsl.api.kernel import prepare_call
from tcdsl.api.program import Program, library, library_names, load, read
from tcdsl.arith.extents import typical
from tcdsl.arith.sizes import check_sizes, shape_of, size_names
from tcdsl.driver.literals import to_integer
from tcdsl.driver.spec import Dynamic, Spec
from tcdsl.driver.tuned import tuned_gpus
from tcdsl.ir.dtypes import STORED_TYPES
from tcdsl.ir.tensor.leading import ELLIPSIS
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.runtime.targets import gpu_target
from tcdsl.support.errors import ArgumentError, Error, ShapeError
from tcdsl.support.precision import Precision
from tcdsl.support.spelling import suggest

_ALIASES = {"byte": "uint8", "int": "int32", "half": "float16", "float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Sized:
    function: Function
    definition: Def  # with --dtype for `num`
    sizes: dict[str, int]  # and static scalars; for a run-time one, its typical value
    specs: Sequence[Spec | Dynamic | int]  # the arguments of `tcdsl.compile`
    dynamic: Sequence[str] = ()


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
    parser.add_argument("--dtype", type=numeric_type, default=dtype, help=f"the type of num (default: {default})")


def add_sized(parser: argparse.ArgumentParser) -> None:
    """All that `open_sized` reads, and the precision."""
    add_program(parser)
    add_sizes(parser)
    add_precision(parser)
    parser.add_argument(
        "--grad",
        metavar="A,B",
        type=names,
        nargs="?",
        const=(),
        help="use the gradient, for these inputs or for all floating ones; it goes after FILE and NAME",
    )


def add_dynamic(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dynamic",
        metavar="N,H",
        type=_dynamic_names,
        action="extend",
        help="make these run-time sizes; a value in --size is then the typical one, and may be left out",
    )
    # --d is still short for --dtype.
    parser.add_argument("--d", dest="dtype", type=numeric_type, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=[precision.value for precision in Precision],
        help="fast allows algorithms that round more (default: TCDSL_PRECISION, else strict)",
    )


def call_options(arguments: argparse.Namespace) -> dict[str, str]:
    """The options that a command runs under."""
    precision = getattr(arguments, "precision", None)
    return {"precision": precision} if precision else {}


def add_target(parser: argparse.ArgumentParser) -> None:
    choices = "cpu (default), cpu:<LLVM cpu name>, cuda, cuda:sm_XX or reference"
    parser.add_argument("--target", default="cpu", help=choices)


def add_measured_target(parser: argparse.ArgumentParser) -> None:
    choices = "cpu (default), cpu:<LLVM cpu name>, cuda or cuda:sm_XX; this machine must run its code"
    parser.add_argument("--target", default="cpu", help=choices)


def names(text: str, others: Container[str] = ()) -> tuple[str, ...]:
    listed = tuple(name.strip() for name in text.split(","))
    if not all(name.isidentifier() or name in others for name in listed):
        advice = "; put FILE and NAME before this option" if text == "-" or os.path.exists(text) else ""
        raise argparse.ArgumentTypeError(f"expected names such as A,B, but got {text!r}{advice}")
    return listed


def _dynamic_names(text: str) -> tuple[str, ...]:
    if "=" in text:
        raise argparse.ArgumentTypeError(f"expected names such as N,H, but got {text!r}; typical values go in --size")
    return names(text, [ELLIPSIS])


def _sizes(text: str) -> list[tuple[str, int]]:
    matches = [re.fullmatch(r"\s*(\w+|\.\.\.)\s*=\s*([-+]?[0-9]{1,30})\s*", item) for item in text.split(",")]
    if not all(matches):
        reason = "; a floating scalar is data, not a size" if re.search(r"=\s*[-+]?\d*\.\d", text) else ""
        raise argparse.ArgumentTypeError(f"expected names with integers such as N=8,C=64, but got {text!r}{reason}")
    return [(match[1], int(match[2])) for match in matches if match]


def numeric_type(text: str) -> Type:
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


def open_sized(arguments: argparse.Namespace) -> Sized:
    function = open_function(arguments)
    origin = routine_of(function).origin
    definition = origin.bound(arguments.dtype)
    if not (run_time := getattr(arguments, "dynamic", None)):
        sizes = all_sizes(definition, arguments.size)
        specs = [sizes[p.name] if p.static else Spec(shape_of(p, sizes), p.type.value) for p in definition.parameters]
        return Sized(function, definition, sizes, specs)
    from tcdsl.cli import dynamic  # a slow import, which exact sizes do without

    if repeated := [name for name in run_time if run_time.count(name) > 1]:
        raise argparse.ArgumentTypeError(f"--dynamic gives {repeated[0]} twice")
    _refuse_unknown(definition, run_time)
    values = _values(definition, arguments.size, optional=run_time)
    extents = dynamic.with_symbols(origin, arguments.dtype, values, run_time)
    sizes = {name: typical(extents[name]) if value is None else value for name, value in values.items()}
    return Sized(function, definition, sizes, dynamic.specs(definition, extents), run_time)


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
        _refuse_stray_word(arguments.name, program, getattr(arguments, "dynamic", None))
    function = program[next(iter(program)) if arguments.name is None else arguments.name]
    types = {parameter.type for parameter in routine_of(function).definition.parameters}
    if getattr(arguments, "dtype", None) not in (None, Type.FLOAT32, *types) and Type.NUM not in types:
        hint = "declare its inputs as num, or leave --dtype out"
        raise ArgumentError(f"--dtype sets the type of num, but {function.name} has fixed types", hint=hint)
    wrt = getattr(arguments, "grad", None)
    return function if wrt is None else grad(function, wrt or None)


def _refuse_stray_word(word: str, program: Program, dynamic: Sequence[str] | None) -> None:
    """A space in a list, as in `--size N=8 C=64` or `--wrt A B`, leaves a word where NAME goes."""
    if "=" in word:
        raise argparse.ArgumentTypeError(f"{word} is not the name of a def; sizes are written --size N=8,C=64")
    if word in _input_names(program):
        raise argparse.ArgumentTypeError(f"{word} is an input, not a def; join inputs with commas: A,{word}")
    if dynamic and any(word in size_names(routine_of(program[name]).definition) for name in program):
        raise argparse.ArgumentTypeError(f"{word} is a size, not a def; join sizes with commas: {dynamic[-1]},{word}")


def given_sizes(definition: Def, pairs: list[tuple[str, int]]) -> dict[str, int]:
    """What --size gives. Each name must be one of the def's."""
    statics = {p.name: p for p in definition.parameters if p.static}
    sizes: dict[str, int] = {}
    for name, value in pairs:
        if sizes.setdefault(name, value) != value:
            raise argparse.ArgumentTypeError(f"--size gives {name} twice, as {sizes[name]} and {value}")
    _refuse_unknown(definition, sizes)
    return {name: to_integer(n, statics[name]) if name in statics else n for name, n in sizes.items()}


def _refuse_unknown(definition: Def, given: Iterable[str]) -> None:
    known = [*size_names(definition), *(p.name for p in definition.parameters if p.static)]
    if unknown := [name for name in given if name not in known]:
        raise ShapeError(
            f"{definition.name} has no size or static scalar named {', '.join(unknown)}",
            hint=suggest(unknown[0], known, "sizes and static scalars"),
        )


def all_sizes(definition: Def, pairs: list[tuple[str, int]]) -> dict[str, int]:
    """Every size and static scalar, from --size and the defaults, checked."""
    sizes = {name: value for name, value in _values(definition, pairs).items() if value is not None}
    check_sizes(definition, sizes)
    return sizes


def _values(definition: Def, pairs: list[tuple[str, int]], optional: Container[str] = ()) -> dict[str, int | None]:
    defaults = {p.name: None if p.default is None else int(p.default.real) for p in definition.parameters if p.static}
    values = {**dict.fromkeys(size_names(definition)), **defaults, **given_sizes(definition, pairs)}
    if missing := [name for name, value in values.items() if value is None and name not in optional]:
        raise ShapeError(
            f"{definition.name} needs a value for {', '.join(missing)}",
            hint=f"add --size {','.join(f'{name}=' + ('ROWS' if name == ELLIPSIS else '...') for name in missing)}",
        )
    return values


def describe(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())


def warn_if_tuned_for_another_gpu(sized: Sized, target: str) -> None:
    """`tune` takes "cuda" for the GPU at hand, but a command that opens none takes it for sm_80."""
    if target != "cuda" or sized.dynamic:
        return
    call, own = prepare_call(sized.function, tuple(sized.specs), {}, target), gpu_target(None)
    if (tuned := tuned_gpus(call.origin, call.signature)) and own not in tuned:
        targets = " or ".join(f"--target cuda:{gpu.name}" for gpu in tuned)
        warnings.warn(f"this is untuned code for {own.name}: give {targets} for the tuned code", stacklevel=1)
