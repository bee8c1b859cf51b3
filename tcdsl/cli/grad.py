"""Print the gradient as .tc source.

tcdsl grad conv conv2d --wrt W
"""

from __future__ import annotations

import argparse

from tcdsl.api.function import function_of, routine_of
from tcdsl.api.gradient import grad
from tcdsl.cli import options
from tcdsl.driver.derived import differentiable
from tcdsl.ir.types import Type


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_program(parser)
    parser.add_argument("--wrt", metavar="A,B", type=options.names, help="inputs (default: all floating ones)")
    parser.add_argument("--of", metavar="Y,Z", type=options.names, help="outputs (default: all floating ones)")
    help = "the type of num, if it is complex or an integer (default: the text holds for every real float)"
    parser.add_argument("--dtype", type=options.numeric_type, help=help)


def run(arguments: argparse.Namespace) -> None:
    from tcdsl.parser.highlight import for_terminal

    function = options.open_function(arguments)
    routine = differentiable(routine_of(function), arguments.dtype or Type.FLOAT32)
    print(for_terminal(grad(function_of(routine), arguments.wrt, arguments.of).source), end="")
