"""Room for recursion over very deep expressions, paid for only by the programs that need it.

@with_deep_stack
def check(file, name): ...
"""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tcdsl.support.errors import LimitError

P = ParamSpec("P")
T = TypeVar("T")

# Over 2.5 KB a frame: enough for calls that pass through C, such as generators and caches.
_STACK_BYTES = 256 * 2**20
_RECURSION_LIMIT = 100_000

_settings = threading.Lock()  # the recursion limit and the size of new stacks belong to the whole process
_saved_limits: list[int] = []  # one for each deep call under way; the first is the limit to return to


class _DeepThread(threading.Thread):
    pass


def with_deep_stack(function: Callable[P, T]) -> Callable[P, T]:
    """After a RecursionError, run `function` again from the start on a thread with a large stack."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except RecursionError:
            if isinstance(threading.current_thread(), _DeepThread):
                raise
        return _run_deep(functools.partial(function, *args, **kwargs))

    return wrapper


def _run_deep(job: Callable[[], T]) -> T:
    results: list[T] = []
    failures: list[BaseException] = []

    def run() -> None:
        with _settings:
            _saved_limits.append(sys.getrecursionlimit())
            sys.setrecursionlimit(max(_RECURSION_LIMIT, _saved_limits[-1]))
        try:
            results.append(job())
        except RecursionError:
            hint = "split it into several statements"
            failures.append(LimitError("an expression or a chain of calls is nested too deeply", hint=hint))
        except BaseException as failure:
            failures.append(failure)
        finally:
            with _settings:
                sys.setrecursionlimit(_saved_limits.pop())

    thread = _DeepThread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    with _settings:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        except RuntimeError:
            raise MemoryError("no memory is left for the stack that this deep expression needs") from None
        finally:
            threading.stack_size(usual)
    thread.join()
    if failures:
        raise failures.pop()
    return results.pop()
