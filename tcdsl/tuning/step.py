"""Tuning the kernels that a step ran, in one budget, which they share by the time that they take.

tune_step(runs, deadline, report)
print(report)   ->  a line for each kernel, the costliest first
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tcdsl.arith.sizes import shape_of
from tcdsl.driver import work
from tcdsl.driver.cuda import CudaCall
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.routine import Routine
from tcdsl.driver.signature import CallSignature
from tcdsl.driver.tuned import tuning_keys
from tcdsl.support.errors import Error
from tcdsl.tuning import search
from tcdsl.tuning.recording import Run
from tcdsl.tuning.report import KernelReport, TuningReport
from tcdsl.tuning.session import Session

# A search that has the time of fewer compiles than this tries two or three plans, and seldom gains.
_LEAST_COMPILES = 12


def tune_step(runs: Iterable[Run], deadline: float, report: TuningReport) -> None:
    """`report` is filled as the work goes on, so it is also right after Ctrl-C."""
    waiting = _distinct(runs)
    report.kernels += [line for _, line in waiting]
    for run, line in waiting:
        if _is_declared(run):
            line.note = "a Kernel with Dynamic sizes follows no record"
    waiting = [(run, line) for run, line in waiting if not _is_declared(run)]
    is_first = True
    while waiting:
        left = deadline - search.clock()
        costs = [(line.seconds, _least_seconds(run)) for run, line in waiting]
        run, line = waiting.pop(0)
        if left > (0 if is_first else _least_seconds(run)):
            _tune(run, line, search.clock() + first_share(costs, left))
        else:
            line.note = "no time was left"
        is_first = False


def first_share(costs: Sequence[tuple[float, float]], seconds: float) -> float:
    """Each kernel has the time that it takes, the costliest first, and the least that is worth giving to its search.

    The budget goes to as many of them as can have that least. Whatever one leaves over is shared again.
    """
    totals = itertools.accumulate(own for own, _ in costs)
    worthwhile = [total for (own, least), total in zip(costs, totals, strict=True) if seconds * own > least * total]
    return seconds * costs[0][0] / worthwhile[-1] if worthwhile else seconds


def _least_seconds(run: Run) -> float:
    return _LEAST_COMPILES * work.compile_time(run.call.definition, run.signature.target) / 1e9


def _distinct(runs: Iterable[Run]) -> list[tuple[Run, KernelReport]]:
    """One for each record, the costliest first. Two Functions may have one text, and two kernels serve one shape."""
    found: dict[str, tuple[Run, KernelReport]] = {}
    for run in runs:
        origin, signature = run.call.origin, _own_signature(run)
        gpu = run.call.gpu if isinstance(run.call, CudaCall) else None
        key = next(tuning_keys(origin, signature, gpu, _is_deterministic(run))) + " declared" * _is_declared(run)
        line = KernelReport(origin.generic.name, run.numbers[0])
        _, line = found.setdefault(key, (run, line))
        line.calls += run.calls
        line.seconds += run.seconds
    return sorted(found.values(), key=lambda each: -each[1].seconds)


def _own_signature(run: Run) -> CallSignature:
    """The one that a call of these layouts looks for a record under. A formula's stride differs where a size is 1."""
    if not run.call.typical:
        return run.signature
    sizes, strides = run.numbers
    parameters = run.call.definition.parameters
    layouts = tuple([sizes[p.name] if p.static else (shape_of(p, sizes), strides[p.name]) for p in parameters])
    return _routine(run).signature_of(layouts, run.signature.num)


def _routine(run: Run) -> Routine:
    return Routine(run.call.origin, run.signature.target)


def _is_deterministic(run: Run) -> bool:
    return isinstance(run.call, CudaCall) and run.call.program.is_deterministic


def _at_own_sizes(run: Run) -> PreparedCall:
    if not run.call.typical:
        return run.call
    call = _routine(run).prepare(_own_signature(run))
    return call.deterministic if isinstance(call, CudaCall) and _is_deterministic(run) else call


def _is_declared(run: Run) -> bool:
    """Are its run-time sizes the user's own choice? Else a shape with a record is given its own kernel."""
    chooser = run.call.origin.choosers.get((run.signature.target, run.signature.num))
    return bool(run.call.typical) and not (chooser and chooser.has_families)


def _tune(run: Run, line: KernelReport, deadline: float) -> None:
    line.note = "interrupted"
    try:
        call = _at_own_sizes(run)
        session = Session(call, run.arguments(), deadline, run.place)
        try:
            session.run()
        finally:
            line.tried, line.speed_up = session.outcome.tried, 1 / session.outcome.share
        call.build()  # so that the next step does not have to
    except (Error, MemoryError) as error:  # on made-up values, say; the other kernels still get their turn
        line.note = f"failed: {error.message if isinstance(error, Error) else 'out of memory'}"
    else:
        outcome = session.outcome
        line.note = "" if outcome.tried else "it has no other plan" if outcome.is_exhausted else "too little time"
