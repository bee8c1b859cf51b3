"""Print the kernel for given sizes.

tcdsl emit-kernel conv conv1d --size N=1,C=4,IX=32,M=8,KX=3 --emit asm
"""

from __future__ import annotations

import argparse

from tcdsl.api.kernel import compile
from tcdsl.cli import options
from tcdsl.cli.files import replacing

_KINDS = ("ir", "concrete", "nests", "loops", "llvm", "asm", "cuda", "deterministic", "ptx", "resources", "explain")
_DEFAULT_KINDS = {"cpu": "llvm", "cuda": "cuda", "reference": "ir"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_sized(parser)
    options.add_dynamic(parser)
    options.add_target(parser)
    parser.add_argument(
        "--emit", choices=_KINDS, help="a stage (default: llvm for cpu, cuda for cuda), or the choices in words"
    )
    parser.add_argument("-o", "--output", metavar="PATH", default="-", help="write to this file")


def run(arguments: argparse.Namespace) -> None:
    sized = options.open_sized(arguments)
    kernel = compile(sized.function, *sized.specs, target=arguments.target)
    options.warn_if_tuned_for_another_gpu(sized, arguments.target)
    kind = arguments.emit or _DEFAULT_KINDS[kernel.target.partition(":")[0]]
    text = (kernel.explain() if kind == "explain" else kernel.emit(kind)).rstrip("\n")
    if arguments.output == "-":
        print(text)
    else:
        with replacing(arguments.output, [arguments.file]) as stream:
            stream.write(f"{text}\n".encode())
