"""One tuning of a kernel: its search, its progress bar, and the record that later calls find.

session = Session(call, arguments, deadline); session.run()
session.outcome.share   ->  0.8, also after Ctrl-C
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from tcdsl.driver.arguments import Argument
from tcdsl.driver.choice import look_for_records
from tcdsl.driver.cpu import CpuCall
from tcdsl.driver.live import retune
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.records import Plans, is_newer, read_record, write_record
from tcdsl.runtime.device.array import DeviceArray, Place
from tcdsl.runtime.store import TUNING
from tcdsl.tuning import search
from tcdsl.tuning.progress import progress_bar
from tcdsl.tuning.subject import CpuSubject, Subject


def _subject(call: PreparedCall, arguments: Sequence[Argument], place: Place | None) -> Subject[Any]:
    if isinstance(call, CpuCall):
        return CpuSubject(call, arguments)
    from tcdsl.driver.cuda import CudaCall
    from tcdsl.tuning.gpu import GpuSubject

    assert isinstance(call, CudaCall)
    if place is None:
        place = next((x.place for x in arguments if isinstance(x, DeviceArray)), Place(0))
        call = call.launched_at(place)
    return GpuSubject(call, arguments, place)


class Session:
    def __init__(
        self, call: PreparedCall, arguments: Sequence[Argument], deadline: float, place: Place | None = None
    ) -> None:
        """`place` is where this CUDA kernel ran. Without one, the kernel that these arguments would run is tuned."""
        self.call, self._deadline = call, deadline
        self.subject = _subject(call, arguments, place)
        self._search = search.Search(self.subject, deadline)
        self.outcome = self._search.outcome
        self.unsaved: str | None = None  # why the record is not on the disk

    def run(self) -> None:
        subject, outcome = self.subject, self.outcome
        if read_record(stored := TUNING.read(subject.key)):
            retune(subject.key, stored)  # another process may have tuned since this kernel was loaded
        try:
            with progress_bar(self.call.definition.name, max(0, self._deadline - search.clock())) as show:
                self._search.run(
                    read_record(subject.record()),
                    self._keep,
                    lambda: show(f"{outcome.tried} tried, {1 / outcome.share:.2f}x"),
                )
        finally:
            if self.unsaved:
                warnings.warn(f"this tuning is not saved for later processes: {self.unsaved}", stacklevel=3)

    def _keep(self, plans: Plans) -> None:
        key = self.subject.key
        about = {
            "def": self.call.definition.name,
            "sizes": self.call.sizes,
            **self.subject.machine,
            "precision": self.call.origin.precision.value,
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
