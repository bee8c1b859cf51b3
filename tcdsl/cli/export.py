"""Write a header and an object file, or CUDA C, for use from C or C++.

tcdsl export conv conv1d --size N=1,C=4,IX=32,M=8,KX=3 -o kernels
"""

from __future__ import annotations

import argparse
import contextlib
import os
import stat
import warnings

from tcdsl.cli import options
from tcdsl.cli.files import replacing
from tcdsl.support.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_sized(parser)
    options.add_dynamic(parser)
    parser.add_argument("--target", default="cpu", help="cpu (default), cpu:<LLVM cpu name>, cuda or cuda:sm_XX")
    parser.add_argument(
        "--name", dest="symbol", metavar="C_NAME", help="of the function and its files (default: NAME, or NAME_grad)"
    )
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder, which is made if need be")


def run(arguments: argparse.Namespace) -> None:
    from tcdsl.export import export  # it imports the whole compiler, which other commands may not need

    folder = arguments.output
    if not folder or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise ArgumentError(f"{folder!r} is not a folder", hint="give -o a folder for the two files")
    sized = options.open_sized(arguments)
    name = sized.function.name if arguments.symbol is None else arguments.symbol
    files = export(sized.function, sized.specs, arguments.target, name, sized.dynamic)
    options.warn_if_tuned_for_another_gpu(sized, arguments.target)
    contents = {os.path.join(folder, file): content for file, content in files.items()}
    os.makedirs(folder, exist_ok=True)
    with contextlib.ExitStack() as stack:  # the files belong together, so none is replaced until all are written
        for path, content in contents.items():
            stream = stack.enter_context(replacing(path, [arguments.file]))
            stream.write(content)
            stream.flush()
            if stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                os.fsync(stream.fileno())  # some file systems report a full disk only now
    print("\n".join(contents))
    for other in {f"{name}.o", f"{name}.cu"} - files.keys():
        if os.path.exists(path := os.path.join(folder, other)):
            warnings.warn(
                f"{path} does not match the new {name}.h: give each target its own -o or --name", stacklevel=1
            )
