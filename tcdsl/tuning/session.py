"""One tuning of a kernel: its search, its progress bar, and the record that later calls find.

session = Session(call, arguments, deadline); session.run()
session.outcome.share   ->  0.8, also after Ctrl-C
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from tcdsl.driver.arguments import Argument
from tcdsl.driver.choice import look_for_records
from tcdsl.driver.cpu import CpuCall, retune
from tcdsl.driver.records import Plans, is_newer, read_record, write_record
from tcdsl.runtime.store import TUNING
from tcdsl.runtime.targets import runs_here
from tcdsl.runtime.threads import get_num_threads
from tcdsl.support.errors import DeviceError
from tcdsl.tuning import search
from tcdsl.tuning.progress import progress_bar
from tcdsl.tuning.trial import Trial


class Session:
    def __init__(self, call: CpuCall, arguments: Sequence[Argument], deadline: float) -> None:
        if not runs_here(call.cpu):
            message = f"tuning measures kernels, and this machine cannot run code for {call.cpu.name}"
            raise DeviceError(message, hint="tune on a machine that has that processor")
        self.call, self._deadline = call, deadline
        self._search = search.Search(call, Trial(call, arguments), deadline)
        self.outcome = self._search.outcome
        self.unsaved: str | None = None  # why the record is not on the disk

    def run(self) -> None:
        call, outcome = self.call, self.outcome
        if read_record(stored := TUNING.read(call.tuning_key)):
            retune(call.tuning_key, stored)  # another process may have tuned since this kernel was loaded
        try:
            with progress_bar(self.call.definition.name, max(0, self._deadline - search.clock())) as show:
                self._search.run(
                    read_record(call.tuning),
                    self._keep,
                    lambda: show(f"{outcome.tried} tried, {1 / outcome.share:.2f}x"),
                )
        finally:
            if self.unsaved:
                warnings.warn(f"this tuning is not saved for later processes: {self.unsaved}", stacklevel=3)

    def _keep(self, plans: Plans) -> None:
        key = self.call.tuning_key
        about = {
            "def": self.call.definition.name,
            "sizes": self.call.sizes,
            "cpu": self.call.cpu.name,
            "precision": self.call.origin.precision.value,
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
            look_for_records()
