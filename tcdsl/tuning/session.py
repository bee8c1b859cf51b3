"""One tuning of a kernel: its search, its progress bar, and the record that later calls find.

session = Session(executable, arguments, deadline); session.run()
session.outcome.share   ->  0.8, also after Ctrl-C
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from tcdsl.driver.arguments import Argument
from tcdsl.driver.executable import Executable
from tcdsl.driver.native import Native, retune
from tcdsl.driver.records import Plans, is_newer, read_record, write_record
from tcdsl.runtime.store import TUNING
from tcdsl.runtime.targets import runs_here
from tcdsl.runtime.threads import get_num_threads
from tcdsl.support.errors import DeviceError
from tcdsl.tuning import search
from tcdsl.tuning.progress import progress_bar
from tcdsl.tuning.trial import Trial


class Session:
    def __init__(self, executable: Executable, arguments: Sequence[Argument], deadline: float) -> None:
        native = executable.backend
        assert isinstance(native, Native)
        if not runs_here(native.cpu):
            message = f"tuning measures kernels, and this machine cannot run code for {native.cpu.name}"
            raise DeviceError(message, hint="tune on a machine that has that processor")
        self.executable, self._native, self._deadline = executable, native, deadline
        self._search = search.Search(native, Trial(executable, arguments), deadline)
        self.outcome = self._search.outcome
        self.unsaved: str | None = None  # why the record is not on the disk

    def run(self) -> None:
        native, outcome = self._native, self.outcome
        if read_record(stored := TUNING.read(native.tuning_key)):
            retune(native.tuning_key, stored)  # another process may have tuned since this kernel was loaded
        try:
            with progress_bar(self.executable.definition.name, max(0, self._deadline - search.clock())) as show:
                self._search.run(
                    read_record(native.tuning),
                    self._keep,
                    lambda: show(f"{outcome.tried} tried, {1 / outcome.share:.2f}x"),
                )
        finally:
            if self.unsaved:
                warnings.warn(f"this tuning is not saved for later processes: {self.unsaved}", stacklevel=3)

    def _keep(self, plans: Plans) -> None:
        key, plan = self._native.tuning_key, self.executable.plan
        about = {
            "def": self.executable.definition.name,
            "sizes": dict(plan.sizes),
            "cpu": self._native.cpu.name,
            "threads": get_num_threads(),
            "speed_up": round(1 / self.outcome.share, 3),
        }
        record = write_record(plans, about)
        try:
            if is_newer(TUNING.read(key)):
                self.unsaved = "it would replace a record from a newer tcdsl"
            else:
                TUNING.write(key, record)
                self.unsaved = None
        except OSError as error:
            self.unsaved = f"{TUNING.folder}: {error.strerror}"
        finally:
            retune(key, record)
