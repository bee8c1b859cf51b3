"""Files in the user's cache folder: private, written atomically, and checked when they are read.

store = FileStore("tuning"); key = digest("matmul", (64, 64))
store.write(key, b"...")   ->  the file; OSError if the folder cannot hold it
store.read(key)            ->  b"...", or None if it is missing, damaged, or could have been written by another user

A file is a line with a checksum of its name and payload, then the payload. Other names are never touched.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from tcdsl.arith.integers import round_up

_OURS = re.compile(r"[0-9a-f]{40}\.tcdsl(\.[0-9a-f]{16}\.part)?")


def cache_folder() -> Path:
    """TCDSL_CACHE_DIR, else the platform's folder for a user's caches."""
    given = os.environ.get("TCDSL_CACHE_DIR")
    return Path(os.path.expanduser(given) if given else platformdirs.user_cache_dir("tcdsl"))


def digest(*parts: object) -> str:
    """A key for values whose `repr` says all about them, and is the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int  # on the disk
    last_use: float


class FileStore:
    """One sub-folder of the cache folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def folder(self) -> Path:
        return cache_folder() / self._name

    def read(self, key: str) -> bytes | None:
        try:
            with self._opened() as folder:
                # Without O_NONBLOCK, a named pipe would wait for a writer.
                file = os.open(f"{key}.tcdsl", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                status = os.fstat(file)
                if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
                    return None
                heading, _, payload = os.read(file, status.st_size).partition(b"\n")
                with contextlib.suppress(OSError):  # a read-only cache still serves
                    os.utime(file)
            finally:
                os.close(file)
        except OSError:
            return None
        return payload if heading == _heading(key, payload) else None

    def write(self, key: str, payload: bytes) -> Path:
        for path in (cache_folder(), self.folder):
            path.mkdir(0o700, parents=True, exist_ok=True)
        name = f"{key}.tcdsl"
        part = f"{name}.{os.urandom(8).hex()}.part"
        with self._opened() as folder:
            try:
                with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
                    file.write(_heading(key, payload) + b"\n" + payload)
                os.replace(part, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(part, dir_fd=folder)
        return self.folder / name

    def entries(self) -> list[StoredFile]:
        """With what an interrupted write left behind. OSError if the folder is there but cannot be used."""
        found = []
        with contextlib.suppress(FileNotFoundError), self._opened() as folder, os.scandir(folder) as files:
            for file in files:
                if _OURS.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):  # another process is removing it
                        status = file.stat(follow_symlinks=False)
                        found.append(StoredFile(file.name, size_on_disk(status.st_size), status.st_mtime))
        return found

    def remove(self, entries: list[StoredFile]) -> None:
        for entry in entries:
            (self.folder / entry.name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        """Files are opened through this handle, so that the folder cannot be swapped once it has been checked."""
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _is_private(os.fstat(folder)):
                raise PermissionError(errno.EACCES, "another user can write to it", str(self.folder))
            yield folder
        finally:
            os.close(folder)


def size_on_disk(size: int) -> int:
    return round_up(size, 4096)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _heading(key: str, payload: bytes) -> bytes:
    return b"tcdsl " + hashlib.sha256(key.encode() + payload).hexdigest().encode()


TUNING = FileStore("tuning")  # never evicted
