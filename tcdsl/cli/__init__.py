"""The `tcdsl` command. Each subcommand is a module with `add_arguments` and `run`.

main(["grad", "conv", "conv2d", "--wrt", "W"])   prints the gradient and returns 0
"""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from tcdsl import __version__
from tcdsl.cli import bench, cache, check, emit_kernel, export, grad, options, run, tune
from tcdsl.driver.options import using
from tcdsl.support.errors import Error

_COMMANDS: dict[str, ModuleType] = {
    "emit-kernel": emit_kernel,
    "check": check,
    "grad": grad,
    "run": run,
    "bench": bench,
    "tune": tune,
    "export": export,
    "cache": cache,
}

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for an error in the program or data, 2 for wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(sys.argv[1:] if argv is None else list(argv))
        sys.stdout.flush()
        return status
    except Error as error:
        message = str(error)
    except MemoryError as error:
        message = f"tcdsl: out of memory{': ' * bool(str(error))}{error}\n  help: use smaller sizes"
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except OSError as error:
        message = f"tcdsl: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}"
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
    except KeyboardInterrupt:
        return _INTERRUPTED
    print(message, file=sys.stderr)
    return 1


def _discard_output() -> None:
    """Python flushes stdout again on exit, and would report the same failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tcdsl", description="Compile, differentiate and run .tc files.")
    parser.add_argument("--version", action="version", version=f"tcdsl {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = str(module.__doc__).splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    try:
        if not argv or argv[0] not in _COMMANDS:
            parser.parse_args(argv)  # prints help or an error
            parser.error("the command must come first")
        command = commands.choices[argv[0]]
        arguments = command.parse_intermixed_args(argv[1:])
        with warnings.catch_warnings(), using(options.call_options(arguments)):
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            try:
                _COMMANDS[argv[0]].run(arguments)
            except argparse.ArgumentTypeError as error:
                command.error(str(error))
    except SystemExit as exit:
        return int(exit.code or 0)
    return 0
