"""Show or empty the cache of compiled code.

tcdsl cache info
tcdsl cache clear --tuning
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence

from tcdsl.runtime.disk_cache import CODE, size_limit
from tcdsl.runtime.store import TUNING, FileStore, StoredFile, cache_folder
from tcdsl.support.spelling import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"), help="show what the cache holds, or remove its code")
    parser.add_argument("--tuning", action="store_true", help="with clear: remove the tuning records too")


def run(arguments: argparse.Namespace) -> None:
    if arguments.action == "clear":
        print(f"removed code: {_clear(CODE)}")
        if arguments.tuning:
            print(f"removed tuning records: {_clear(TUNING)}")
        else:
            with contextlib.suppress(OSError):  # none could be used, and `info` says why
                if records := TUNING.entries():
                    print(f"kept tuning records: {_amount(records)}; --tuning removes them")
    elif arguments.tuning:
        raise argparse.ArgumentTypeError("--tuning goes with clear")
    else:
        limit = size_limit()
        print(f"folder: {cache_folder()}")
        print(f"limit: {limit / 2**20:g} MB" if limit else "limit: 0 MB, so no code is kept or used")
        print(f"code: {_describe(CODE)}")
        print(f"tuning records: {_describe(TUNING)}")


def _clear(store: FileStore) -> str:
    entries = store.entries()
    store.remove(entries)
    return _amount(entries)


def _describe(store: FileStore) -> str:
    try:
        return _amount(store.entries())
    except OSError as error:
        return f"{store.folder} is not used: {error.strerror}"


def _amount(entries: Sequence[StoredFile]) -> str:
    return f"{counted(len(entries), 'file')}, {sum(entry.size for entry in entries) / 2**20:.2f} MB"
