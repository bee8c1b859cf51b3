"""A job that fails in any way costs only itself, and second steps run alone."""

import os
import time
from functools import partial

from benchmarks import process_pool
from benchmarks.process_pool import Failure, outcomes

START = partial(partial, int)


def then(*call):
    """A job whose second step is this call."""
    return partial(partial, *call)


def test_jobs_that_raise_end_their_process_or_hang(monkeypatch):
    monkeypatch.setattr(process_pool, "SECOND_STEP", 0.3)
    jobs = [partial(int, "x"), then(divmod, 1, 0), partial(os._exit, 3), then(time.sleep, 60), then(pow, 2, 5)]
    found = dict(outcomes(START, jobs, 2, time.monotonic() + 60))
    assert [found[number].reason.split(":")[0] for number in (0, 1)] == ["ValueError", "ZeroDivisionError"]
    assert [found[2], found[3], found[4]] == [
        Failure("its process ended with status 3"),
        Failure("it took too long"),
        32,
    ]


def test_a_process_that_cannot_go_on_is_replaced():
    found = dict(outcomes(then(divmod, 1, 0), [then(os.getpid)] * 2, 1, time.monotonic() + 60))
    assert len(set(found.values())) == 2


def test_the_deadline_ends_the_run_and_its_processes():
    ((_, process),) = outcomes(START, [then(os.getpid), partial(time.sleep, 60), then(int)], 1, time.monotonic() + 1.5)
    assert not os.path.exists(f"/proc/{process}")


def test_the_others_are_stopped_during_a_second_step():
    stopped = """(time := __import__("time")).sleep(0.2) or [
        child.status() for child in __import__("psutil").Process().parent().children()
    ].count("stopped")"""
    assert next(outcomes(START, [then(eval, stopped)] * 3, 3, time.monotonic() + 60))[1] == 2
