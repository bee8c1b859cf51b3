"""The compiler's results, kept on disk for later processes and bounded in size.

remembered(("pool", cpu), lambda: compile_object(...))   ->  the bytes, made only if no process has kept them

Every key also covers the compiler's own files, so an edit or an upgrade starts afresh. Nothing here fails for
the disk's sake: without a usable folder, results are made again.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tcdsl.runtime.store import FileStore, digest, size_on_disk
from tcdsl.support import resources
from tcdsl.support.errors import Error

CODE = FileStore("code")
DEFAULT_MEGABYTES = 256

_PACKAGE = os.path.dirname(os.path.dirname(resources.__file__))
_IMPORTED = time.time()


def size_limit() -> int:
    """In bytes. With 0 the cache is neither read nor written."""
    text = os.environ.get("TCDSL_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        hint = "set it to a number of megabytes, or to 0 to keep no code, or unset it"
        raise Error(f"TCDSL_CACHE_MB is {text!r}, which is no size", hint=hint)
    return int(float(text) * 2**20)


def is_on() -> bool:
    return bool(size_limit() and _FINGERPRINT)


def recall(key: object) -> bytes | None:
    return CODE.read(digest(_FINGERPRINT, key)) if is_on() else None


def keep(key: object, payload: bytes) -> None:
    size, limit = size_on_disk(len(payload)), size_limit()
    with contextlib.suppress(OSError):
        # Modules load late, so after an edit this process may be running a mixture of two compilers.
        if size > limit // 2 or not is_on() or _was_edited():
            return
        name = digest(_FINGERPRINT, key)
        CODE.write(name, payload)
        # Listing a full cache is slow. Using the hash as a random number, do it once per 128th of the limit written.
        if int(name[:8], 16) / 16**8 < 128 * size / limit:
            _trim(limit * 7 // 8)


def remembered(key: object, make: Callable[[], bytes]) -> bytes:
    payload = recall(key)
    if payload is None:
        keep(key, payload := make())
    return payload


def remembered_data(key: object, make: Callable[[], Any]) -> Any:
    """For what JSON can hold. Tuples come back as lists, even the first time."""
    return json.loads(remembered(key, lambda: json.dumps(make()).encode()))


def attach(data: object, binary: bytes) -> bytes:
    """A payload of machine code and what JSON can say about it."""
    return json.dumps(data).encode() + b"\n" + binary


def detach(payload: bytes) -> tuple[Any, bytes]:
    data, _, binary = payload.partition(b"\n")
    return json.loads(data), binary


def _trim(size: int) -> None:
    """Keep the most recently used entries that fit."""
    entries = sorted(CODE.entries(), key=lambda entry: -entry.last_use)
    for count, entry in enumerate(entries):
        size -= entry.size
        if size < 0:
            CODE.remove(entries[count:])
            return


def _fingerprint() -> str | None:
    """None where the sources cannot be read, as in a frozen application."""
    try:
        paths = _compiler_files()
        total = hashlib.sha256(ascii((sys.version_info[:2], _solver_files())).encode())
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                total.update(file.read() + b"\0")
        return total.hexdigest() if __file__ in paths else None
    except OSError:
        return None


def _compiler_files() -> list[str]:
    return [*sorted(_sources(_PACKAGE)), str(resources.folder("grammars") / "tc.lark")]


def _sources(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((".py", ".ll")) and entry.is_file():
                yield entry.path
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _sources(entry.path)


def _was_edited() -> bool:
    return any(os.stat(path).st_ctime > _IMPORTED for path in _compiler_files())


def _solver_files() -> list[tuple[str, int]]:
    """What islpy can prove decides which checks a kernel makes. Asking for its version would import it."""
    spec = importlib.util.find_spec("islpy")
    if spec is None or spec.origin is None:
        return []
    with os.scandir(os.path.dirname(spec.origin)) as entries:
        return sorted((entry.name, entry.stat().st_size) for entry in entries if entry.is_file())


_FINGERPRINT = _fingerprint()  # of the files as they are imported
