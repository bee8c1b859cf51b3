"""Jobs in two steps: processes take the first side by side, and each the second with the machine to itself.

def job():
    kernel = compile()
    return lambda: time(kernel)
outcomes(start, [job, ...], 8, deadline)   yields   (0, seconds), (2, Failure("ValueError: ...")), (1, seconds), ...

The other processes are stopped meanwhile. A job that raises, hangs or ends its process costs only itself.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeAlias

Job: TypeAlias = Callable[[], Callable[[], Any]]
# Sets a process up. What it returns is called after each job, and raises if the process can take no more.
Start: TypeAlias = Callable[[], Callable[[], object]]

FIRST_STEP = 150  # seconds in which a process is not stopped; `torch.compile` can take a minute
SECOND_STEP = 40  # seconds

_STARTED, _READY = "started", "ready"


@dataclass(frozen=True)
class Failure:
    reason: str


def failure(error: BaseException) -> Failure:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:300]
    return Failure(f"{type(error).__name__}: {text} ({Path(frame.filename).name}:{frame.lineno})")


def _attempt(job: Job, pipe: Connection) -> Any:
    try:
        second_step = job()
        pipe.send(_READY)
        pipe.recv()
        return second_step()
    except Exception as error:
        return failure(error)


def _serve(start: Start, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tidy = start()
    pipe.send(_STARTED)
    while True:
        outcome = _attempt(pipe.recv(), pipe)
        try:
            tidy()
        except Exception:
            pipe.send((outcome, False))
            os._exit(1)
        pipe.send((outcome, True))


class _Worker:
    def __init__(self, start: Start) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(start, theirs))
        self._process.start()
        theirs.close()
        self.job: int | None = None
        self.due = time.monotonic() + FIRST_STEP

    def signal(self, number: int) -> None:
        if self._process.is_alive() and self._process.pid:
            os.kill(self._process.pid, number)

    def give(self, number: int, job: Job) -> None:
        self.job, self.due = number, time.monotonic() + FIRST_STEP
        self.pipe.send(job)

    def receive(self, until: float) -> Any:
        try:
            if self.pipe.poll(max(0, until - time.monotonic())):
                return self.pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            return Failure(f"its process ended with status {self._process.exitcode}"), False
        return Failure("it took too long"), False

    def end(self) -> None:
        self._process.kill()
        self._process.join(5)  # a driver can hold it for longer
        self.pipe.close()


def _alone(worker: _Worker, others: Sequence[_Worker], deadline: float) -> Any:
    began = time.monotonic()
    for other in others:
        other.signal(signal.SIGSTOP)
    worker.pipe.send(None)
    message = worker.receive(min(began + SECOND_STEP, deadline))
    for other in others:
        other.signal(signal.SIGCONT)
        other.due += time.monotonic() - began
    return message


def outcomes(start: Start, jobs: Sequence[Job], count: int, deadline: float) -> Iterator[tuple[int, Any]]:
    """Each job's number and result, as they come. Jobs start in order. Those that `deadline` cuts short give none."""
    waiting = deque(enumerate(jobs))
    workers = [_Worker(start) for _ in range(min(count, len(jobs)))]
    try:
        while workers and time.monotonic() < deadline:
            first_due = min(workers, key=lambda each: each.due)
            ready = wait([each.pipe for each in workers], min(first_due.due, deadline) - time.monotonic())
            # The one that has waited longest.
            worker = min([each for each in workers if each.pipe in ready] or [first_due], key=lambda each: each.due)
            message = worker.receive(0)
            if message == _READY:
                message = _alone(worker, [each for each in workers if each is not worker], deadline)
            outcome, is_sound = (None, True) if message == _STARTED else message
            if not is_sound and time.monotonic() >= deadline:
                return
            if worker.job is not None:
                yield worker.job, outcome
            elif not is_sound:
                print(f"a process did not start: {message[0].reason}", flush=True)
            if is_sound and waiting:
                worker.give(*waiting.popleft())
                continue
            worker.end()
            workers.remove(worker)
            if waiting and worker.job is not None:
                workers.append(_Worker(start))
    finally:
        for worker in workers:
            worker.signal(signal.SIGKILL)
        for worker in workers:
            worker.end()
