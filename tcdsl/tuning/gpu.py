"""A GPU's kernel as the subject of a search.

subject = GpuSubject(call, arguments, Place(0))
subject.default(); subject.foresee(plans); subject.kernel(plans, seconds=10)   ->  None, if it spills

NVRTC takes most of a candidate's time, so it runs on other threads, for several candidates at once.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from tcdsl.codegen.cuda import CudaModule
from tcdsl.driver import gpu_records
from tcdsl.driver.arguments import Argument
from tcdsl.driver.cuda import CudaCall
from tcdsl.driver.gpu_records import PAIRS
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.records import Plans, stored_under
from tcdsl.ir.concrete.program import Repeat, typical_runs
from tcdsl.ir.nests.program import nests_in
from tcdsl.runtime.cuda.driver import open_device
from tcdsl.runtime.cuda.launch import LoadedModule, binary_for
from tcdsl.runtime.cuda.nvrtc import GpuCode
from tcdsl.runtime.device.array import Place
from tcdsl.runtime.forks import compiler_entry
from tcdsl.schedule.gpu.choice import BlockChoice, Choice, GpuPlan
from tcdsl.schedule.gpu.pairs.plan import holds_pairs
from tcdsl.schedule.gpu.space import GpuSpace, space_of
from tcdsl.support.errors import CompilerBug, DeviceError
from tcdsl.tuning.gpu_trial import GpuTrial
from tcdsl.tuning.proposals import Explorer, PlanExplorer
from tcdsl.tuning.subject import OutOfTime, Subject

_MAX_COMPILERS = 6  # lowering, on the search's own thread, keeps no more busy
_SAMPLES, _SAMPLE_SECONDS = 20, 0.002


def _compilers() -> int:
    return max(1, min(_MAX_COMPILERS, (os.cpu_count() or 1) - 1))


class GpuSubject(Subject[LoadedModule]):
    def __init__(self, call: CudaCall, arguments: Sequence[Argument], place: Place) -> None:
        self._call, self._device = call, open_device(place.device)
        self._gpu = call.gpu_for(self._device)
        self.trial, self.key = GpuTrial(call, arguments, place), call.tuning_key(self._gpu)
        self.machine = {"gpu": self._gpu.name, "measured_on": self._device.name}
        self.lookahead = _compilers()
        self._pool = futures.ThreadPoolExecutor(self.lookahead, "tcdsl-nvrtc")
        self._started: dict[str, tuple[CudaModule, futures.Future[GpuCode]] | None] = {}
        self._spaces: dict[str, GpuSpace] = {}
        self._runs: dict[str, int] = {}  # of the nests in loops, by the array that they write
        self._pairs: list[dict[str, Any]] = []  # the entries for blocks of pairs, if the default has any
        self._spilled = 0  # bytes, in the default

    def record(self) -> bytes | None:
        return self._call.tuning(self._gpu)

    def default(self) -> LoadedModule:
        def note(choice: Choice | BlockChoice) -> None:
            self._spaces.setdefault(gpu_records.choice_name(choice), space_of(choice))

        def note_loops(stage: str, program: Any) -> None:
            if stage == "flatten":
                loops = [step for step in program.steps if isinstance(step, Repeat)]
                for step, times in (run for loop in loops for run in typical_runs(loop)):
                    self._runs |= {nest.written: max(times, self._runs.get(nest.written, 1)) for nest in nests_in(step)}
                if any(map(holds_pairs, loops)):
                    self._pairs = [data for data, _ in gpu_records.pairs_options(recipe.thresholds)]

        recipe = replace(self._call.default_recipe, gpu_planner=note, observer=note_loops)
        module = self._call.compile(self._gpu, recipe)
        binary = binary_for(module, self._device)
        self._spilled = _spilled(binary)
        return LoadedModule(module, self._device, binary=binary)

    def usable(self, earlier: Plans) -> Plans:
        found = {name: stored_under(name, earlier) for name in self._spaces}
        plans = {name: data for name, data in found.items() if gpu_records.decode(data, self._spaces[name])}
        return plans | ({PAIRS: earlier[PAIRS]} if earlier.get(PAIRS) in self._pairs else {})

    def explorers(self) -> Mapping[str, Explorer]:
        return {PAIRS: _EachInTurn(list(self._pairs))} | {
            name: PlanExplorer(_Space(space, max(self._runs.get(nest.written, 1) for nest in space.nests)))
            for name, space in self._spaces.items()
        }

    def foresee(self, plans: Plans) -> None:
        if (name := json.dumps(plans, sort_keys=True)) in self._started:
            return
        while len(self._started) > 2 * self.lookahead:  # a win has made these out of date
            del self._started[next(iter(self._started))]
        recipe = gpu_records.with_plans(self._call.default_recipe, plans, self._spaces)
        try:
            module = self._call.compile(self._gpu, recipe)
        except CompilerBug:
            self._started[name] = None
        else:
            self._started[name] = module, self._pool.submit(compiler_entry(binary_for), module, self._device)

    def kernel(self, plans: Plans, seconds: float) -> LoadedModule | None:
        self.foresee(plans)
        if (started := self._started.pop(json.dumps(plans, sort_keys=True))) is None:
            return None
        module, compiling = started
        if not futures.wait([compiling], max(seconds, 0)).done:
            raise OutOfTime
        try:
            binary = compiling.result()
            return LoadedModule(module, self._device, binary=binary) if _spilled(binary) <= self._spilled else None
        except (CompilerBug, DeviceError, MemoryError):
            return None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def time_on_gpu(call: PreparedCall, arguments: Sequence[Argument]) -> tuple[float, str]:
    """The seconds that the first GPU takes for a call at the typical sizes, at best, and that GPU in words."""
    assert isinstance(call, CudaCall)
    device, trial = open_device(0), GpuTrial(call, arguments, Place(0))
    kernel = LoadedModule(call.at_sizes(call.typical).module(call.gpu_for(device)), device, len(call.typical))
    trial.adopt(kernel)
    calls = math.ceil(_SAMPLE_SECONDS / (once := trial.seconds(kernel, 1)))
    samples = max(2, min(_SAMPLES, round(_SAMPLES * _SAMPLE_SECONDS / once)))
    return min(trial.seconds(kernel, calls) for _ in range(samples)), str(device)


def _spilled(binary: GpuCode) -> int:
    return sum(usage.spill_bytes for usage in binary.usage.values())


@dataclass
class _EachInTurn:
    """It goes first, as its choice decides which nests there are."""

    untried: list[dict[str, Any]]
    cycles: float = math.inf
    turns: int = 0

    def propose(self, data: Any, share: float, random: Random) -> dict[str, Any] | None:
        self.untried = [other for other in self.untried if other != data]
        return self.untried.pop(0) if self.untried else None

    def report(self, data: dict[str, Any], share: float) -> None:
        pass


@dataclass
class _Space:
    space: GpuSpace
    runs: int

    def start(self) -> tuple[GpuPlan, float]:
        """The root evens out the nests' shares of the trials, as their estimates may be far out."""
        return self.space.default, math.sqrt(self.runs * self.space.work)

    def alternatives(self) -> Iterator[GpuPlan]:
        return self.space.alternatives()

    def mutate(self, plan: GpuPlan, random: Random) -> GpuPlan:
        other = self.space.mutate(plan, random)
        return self.space.legal(other) or other  # so that two spellings of one plan are not both tried

    def is_legal(self, plan: GpuPlan) -> bool:
        return self.decode(self.encode(plan)) is not None

    def encode(self, plan: GpuPlan) -> dict[str, Any]:
        return gpu_records.encode(plan)

    def decode(self, data: Any) -> GpuPlan | None:
        return gpu_records.decode(data, self.space)
