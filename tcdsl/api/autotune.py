"""Tuning: measure a kernel's schedules on this machine, and keep the fastest for later calls and processes.

kernel = autotune(conv, I, W, stride=2, seconds=10)
conv(I, W, stride=2)   ->  runs the tuned code too

with autotuning(seconds=60) as report:   every kernel that the block runs, backward ones too
    model(x).sum().backward()
"""

from __future__ import annotations

import contextlib
import numbers
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tcdsl.api.function import Function, routine_of, using_options
from tcdsl.api.kernel import CPU_OR_THEIRS, Kernel, signature_for
from tcdsl.support.errors import ArgumentError, Error

if TYPE_CHECKING:
    from tcdsl.tuning.report import TuningReport
    from tcdsl.tuning.session import Session

MAX_SECONDS = 1e7


class BudgetError(Error, ValueError):
    """A number of seconds that cannot be used."""


def autotune(
    function: Function,
    /,
    *args: Any,
    seconds: float = 30,
    target: str = CPU_OR_THEIRS,
    options: Any = None,
    **kwargs: Any,
) -> Kernel:
    """Search for at most `seconds` for a faster schedule of `function` on these arguments, and return its Kernel.

    Arguments and `target` are as for `compile`, and are never written. Each better schedule is stored at once,
    so Ctrl-C keeps the best so far. A CUDA kernel is timed on the GPU that its arguments are on, or on the first.
    """
    routine_of(function, "autotune")
    with using_options(function, options):
        session = start_session(function, args, kwargs, seconds, target)
        session.run()
    return Kernel(session.call.origin, session.call.signature)


def autotuning(seconds: float = 60) -> contextlib.AbstractContextManager[TuningReport]:
    """Note every kernel that runs inside a `with` block, and on leaving it tune them for at most `seconds` in all.

    That takes in what autograd, `vjp`, `einsum` and `tcdsl.ops` run, in any thread. Kernels share the time by what they
    cost in the block, and their records are those of `autotune`. Nothing is tuned if the block raises.
    """
    return _tuning_block(check_seconds(seconds))


@contextlib.contextmanager
def _tuning_block(seconds: float) -> Iterator[TuningReport]:
    from tcdsl.tuning.recording import recording
    from tcdsl.tuning.report import TuningReport
    from tcdsl.tuning.step import tune_step

    report = TuningReport()
    with recording() as runs:
        yield report
    if not runs:
        warnings.warn("no kernel ran inside tcdsl.autotuning, so nothing was tuned", stacklevel=3)
    tune_step(list(runs.values()), time.perf_counter() + seconds, report)


def start_session(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], seconds: object, target: str = CPU_OR_THEIRS
) -> Session:
    """The time starts to run here."""
    deadline = time.perf_counter() + check_seconds(seconds)
    routine, signature, arguments = signature_for(function, args, kwargs, target, "autotune")
    if signature.target == "reference":
        message = f"tcdsl.autotune searches the schedules of CPU and CUDA kernels, but the target is {signature.target}"
        raise ArgumentError(message, hint="use tcdsl.compile, which gives that target's one schedule")
    if signature.symbols:
        message = "tcdsl.autotune measures a kernel at exact sizes, so none can be Dynamic"
        raise ArgumentError(message, hint="tune each shape that matters, and call the Function with it")
    call = routine.prepare(signature)
    from tcdsl.tuning.session import Session

    return Session(call, arguments, deadline)


def check_seconds(seconds: object) -> float:
    hint = "give the time that the search may take, such as 30"
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise ArgumentError(f"seconds must be a number, not {seconds!r}", hint=hint)
    if seconds < 0 or not seconds <= MAX_SECONDS:
        raise BudgetError(f"seconds must be from 0 to {MAX_SECONDS:,.0f}, not {seconds}", hint=hint)
    return float(seconds)
