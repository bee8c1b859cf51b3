"""What a search needs of a back end, and the CPU's. `gpu.py` has the GPU's.

subject = CpuSubject(call, arguments)
subject.default(), subject.kernel(plans, seconds=10)   ->  two kernels, for `subject.trial` to check and time
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Generic

from tcdsl.driver.arguments import Argument
from tcdsl.driver.cpu import CpuCall
from tcdsl.driver.records import (
    Plans,
    algorithm_name,
    decode,
    encode,
    matching,
    nest_name,
    picker_of,
    planner_of,
    stored_plan,
)
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.lower.algorithms.winograd.choice import Options
from tcdsl.lower.algorithms.winograd.plan import WinogradPlan
from tcdsl.runtime.launch import LoadedKernel
from tcdsl.runtime.targets import runs_here
from tcdsl.runtime.threads import get_num_threads
from tcdsl.schedule.cpu.blocking import best_plan
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.cpu.space import alternatives, is_legal, mutate
from tcdsl.schedule.machines import Cpu
from tcdsl.support.errors import DeviceError
from tcdsl.tuning.proposals import AlgorithmExplorer, Explorer, PlanExplorer
from tcdsl.tuning.trial import BaseTrial, Runnable, Trial


class OutOfTime(Exception):
    pass


class Subject(ABC, Generic[Runnable]):
    """A call that is being tuned."""

    trial: BaseTrial[Runnable]
    key: str  # of its record
    machine: Mapping[str, object]  # for people who read that
    lookahead = 0  # how many candidates it can compile while another is timed

    @abstractmethod
    def record(self) -> bytes | None:
        """The one that the call follows now."""

    @abstractmethod
    def default(self) -> Runnable:
        """The kernel of the cost models' plans. Compiling it shows what there is to choose, so this comes first."""

    @abstractmethod
    def usable(self, earlier: Plans) -> Plans:
        """Those that are legal, under today's names."""

    @abstractmethod
    def explorers(self) -> Mapping[str, Explorer]: ...

    def foresee(self, plans: Plans) -> None:
        """Start to compile these, which `kernel` will probably be asked for."""

    @abstractmethod
    def kernel(self, plans: Plans, seconds: float) -> Runnable | None:
        """None if it is not fit to run. It may raise OutOfTime once `seconds` have passed."""

    def close(self) -> None:
        """The search is over."""


class CpuSubject(Subject[LoadedKernel]):
    def __init__(self, call: CpuCall, arguments: Sequence[Argument]) -> None:
        if not runs_here(call.cpu):
            message = f"tuning measures kernels, and this machine cannot run code for {call.cpu.name}"
            raise DeviceError(message, hint="tune on a machine that has that processor")
        self._call, self.trial, self.key = call, Trial(call, arguments), call.tuning_key
        self.machine = {"cpu": call.cpu.name, "threads": get_num_threads()}
        self._nests: dict[str, TypicalNest] = {}
        self._convolutions: dict[str, Options] = {}

    def record(self) -> bytes | None:
        return self._call.tuning

    def default(self) -> LoadedKernel:
        def note(nest: TypicalNest, _: Cpu) -> None:
            self._nests.setdefault(nest_name(nest), nest)

        def note_options(options: Options) -> WinogradPlan | None:
            self._convolutions.setdefault(algorithm_name(options), options)
            return options.default

        code = self._call.compile(note, note_options)
        self._call.offer_default(code)
        return code.load()

    def usable(self, earlier: Plans) -> Plans:
        found = {name: stored_plan(nest, earlier) for name, nest in self._nests.items()}
        plans = {name: data for name, data in found.items() if decode(data, self._nests[name], self._call.cpu)}
        return plans | {
            name: earlier[name] for name, options in self._convolutions.items() if matching(earlier.get(name), options)
        }

    def explorers(self) -> Mapping[str, Explorer]:
        return {
            **{name: PlanExplorer(_CpuSpace(nest, self._call.cpu)) for name, nest in self._nests.items()},
            **{name: AlgorithmExplorer(options) for name, options in self._convolutions.items()},
        }

    def kernel(self, plans: Plans, seconds: float) -> LoadedKernel:
        return self._call.compile(planner_of(plans), picker_of(plans)).load()


@dataclass
class _CpuSpace:
    nest: TypicalNest
    cpu: Cpu

    def start(self) -> tuple[CpuPlan, float]:
        default = best_plan(self.nest, self.cpu)
        return default, default.cycles

    def alternatives(self) -> Iterator[CpuPlan]:
        return alternatives(self.nest, self.cpu)

    def mutate(self, plan: CpuPlan, random: Random) -> CpuPlan:
        return mutate(self.nest, plan, self.cpu, random)

    def is_legal(self, plan: CpuPlan) -> bool:
        return is_legal(self.nest, plan, self.cpu)

    def encode(self, plan: CpuPlan) -> dict[str, Any]:
        return encode(plan, self.nest)

    def decode(self, data: Any) -> CpuPlan | None:
        return decode(data, self.nest, self.cpu)
