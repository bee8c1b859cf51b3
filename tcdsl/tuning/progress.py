"""A progress bar on standard error, if that is a terminal.

with progress_bar("conv2d", seconds=30) as show: show("12 tried, 1.20x")
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(name: str, seconds: float) -> Iterator[Callable[[str], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = [
        TextColumn("tuning {task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:.0f}/{task.total:.0f} s  {task.fields[status]}", markup=False),
    ]
    start = time.perf_counter()
    # A thread that redraws the bar would disturb the timings.
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(name, total=seconds, status="")
        yield lambda status: bar.update(task, completed=time.perf_counter() - start, status=status, refresh=True)
