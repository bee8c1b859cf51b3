"""Reading arrays without running any of their content, and writing files whole or not at all.

read_arrays("in.npz")   ->  {"X": array}
with replacing("out.npz") as stream: ...
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import IO, cast

import numpy as np

from tcdsl.ir.dtypes import NDArray
from tcdsl.support.errors import ArgumentError

_OPEN_FILES = "/proc/self/fd"
_NPY_MAGIC = b"\x93NUMPY"

_DAMAGED = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,  # an encrypted archive, or an unknown compression
    SyntaxError,
    TypeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: str) -> NDArray | dict[str, NDArray]:
    """The array of a .npy file, or the arrays of a .npz file by name."""
    hint = "save numeric arrays with numpy.save or numpy.savez"
    with open(path, "rb") as file:
        try:
            magic = file.read(len(_NPY_MAGIC))
            if magic == _NPY_MAGIC:
                return np.lib.format.read_array(_from_the_start(file, magic), allow_pickle=False)
            if magic.startswith(b"PK"):
                with zipfile.ZipFile(_from_the_start(file, magic)) as archive:
                    return {
                        name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                        for name in archive.namelist()
                    }
        except _DAMAGED as error:
            if "pickle" in str(error):
                raise ArgumentError(f"{path} holds pickled objects, which are never loaded", hint=hint) from None
            raise ArgumentError(f"{path} is damaged", note=str(error), hint=hint) from None
    raise ArgumentError(f"{path} is not a .npy or .npz file", hint=hint)


def _from_the_start(file: IO[bytes], head: bytes) -> IO[bytes]:
    """`file` with `head` unread again. NumPy and zipfile both seek, so what comes from a pipe is held in memory."""
    if file.seekable():
        file.seek(-len(head), os.SEEK_CUR)
        return file
    memory = io.BytesIO()
    memory.write(head)
    shutil.copyfileobj(file, memory)
    memory.seek(0)
    return memory


def write_array(stream: IO[bytes], array: NDArray) -> None:
    """As `numpy.save`. Given a real file, NumPy would go round `stream`, fail on a pipe and lose a write's errno."""
    np.lib.format.write_array(cast("IO[bytes]", SimpleNamespace(write=stream.write)), array, allow_pickle=False)


def write_arrays(stream: IO[bytes], arrays: Mapping[str, NDArray]) -> None:
    """As `numpy.savez`, whose own keywords are legal names for outputs."""
    if "a" in stream.mode:  # zipfile would seek back to its headers, and those writes would be appended too
        stream = cast("IO[bytes]", SimpleNamespace(write=stream.write, flush=stream.flush))
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, array)


def is_stream(path: str) -> bool:
    """Whether `path` must stay what it is: a device, a pipe, or a file that the shell has opened, as with `>>`."""
    is_open = os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", f"{_OPEN_FILES}/"))
    return os.path.exists(path) and (is_open or not os.path.isfile(path))


@contextlib.contextmanager
def replacing(path: str, inputs: Iterable[str] = ()) -> Iterator[IO[bytes]]:
    """A stream whose content replaces `path` only if the block ends without an error. `inputs` are never replaced."""
    if os.path.isfile(path) and any(os.path.exists(name) and os.path.samefile(path, name) for name in inputs):
        raise ArgumentError(f"{path} is an input of this command, and would be lost", hint="give -o another path")
    if is_stream(path):
        with open(path, "ab") as stream:
            yield stream
        return
    final = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(final), f".tcdsl-{secrets.token_hex(8)}.tmp")
    try:
        if os.path.exists(final):
            open(path, "ab").close()  # renaming would not notice that the file is read-only
        with _drafting(draft) as stream:
            yield stream
        if os.path.exists(final):
            shutil.copymode(final, draft)
        os.replace(draft, final)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if error.filename == draft or (is_full and error.filename is None):
            error.filename = path
        raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


@contextlib.contextmanager
def _drafting(path: str) -> Iterator[IO[bytes]]:
    """On Linux the file has no name until it is whole, so that even a killed command leaves nothing behind."""
    nameless = None
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):  # not every file system can
            nameless = os.open(os.path.dirname(path), os.O_TMPFILE | os.O_WRONLY, 0o666)
    with open(path, "xb") if nameless is None else open(nameless, "wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())  # else a power cut could keep the new name and lose the content
        if nameless is not None:
            # The path is absolute; only when it is given a descriptor does Python follow the link.
            os.link(f"{_OPEN_FILES}/{nameless}", path, src_dir_fd=nameless)
