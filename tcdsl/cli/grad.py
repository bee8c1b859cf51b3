"""Print the gradient as .tc source.

tcdsl grad conv conv2d --wrt W
"""

from __future__ import annotations

import argparse

from tcdsl.api.gradient import grad
from tcdsl.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_program(parser)
    parser.add_argument("--wrt", metavar="A,B", type=options.names, help="inputs (default: all floating ones)")
    parser.add_argument("--of", metavar="Y,Z", type=options.names, help="outputs (default: all floating ones)")


def run(arguments: argparse.Namespace) -> None:
    from tcdsl.parser.highlight import for_terminal

    function = options.open_function(arguments)
    print(for_terminal(grad(function, arguments.wrt, arguments.of).source), end="")
