"""The prepared call of the CPU targets: the pipeline's stages for one signature, each run when it is first needed.

CpuCall(origin, signature).emit("asm")

Code that is found in the disk cache is loaded without importing the passes, so they are imported where they run.

A sum that skips or adds padding zeros has a *rerun*: a second, exact version for totals that are not finite. That is a
quarter of a convolution's compile and most data never needs it, so where a call can start afresh it is left out until
one does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from tcdsl.codegen import abi
from tcdsl.driver.live import enrol, live_calls
from tcdsl.driver.origin import Origin
from tcdsl.driver.plain import from_plain, to_plain
from tcdsl.driver.prepared import EntryPoint, PreparedCall
from tcdsl.driver.signature import CallSignature
from tcdsl.driver.tuned import cpu_of, find_record, tuning_keys
from tcdsl.ir.dtypes import NDArray
from tcdsl.runtime import disk_cache, jit
from tcdsl.runtime.arrays import READABLE, address
from tcdsl.runtime.device.array import Place
from tcdsl.runtime.forks import compiler_entry
from tcdsl.runtime.launch import TOO_LARGE, LoadedKernel, Runner
from tcdsl.runtime.targets import host_cpu, runs_here
from tcdsl.runtime.threads import get_num_threads
from tcdsl.schedule.machines import Cpu
from tcdsl.support.collector import collector_paused
from tcdsl.support.errors import DeviceError

if TYPE_CHECKING:
    from tcdsl.arith.extents import Extent
    from tcdsl.driver.recipe import Recipe
    from tcdsl.ir.loops.nodes import LoopKernel
    from tcdsl.lower.algorithms.winograd.choice import Picker
    from tcdsl.schedule.cpu.kernel import Planner

_NEEDS_RERUN = -1  # the site that code without its reruns fails with


@dataclass(frozen=True)
class MachineCode:
    """All that loading a kernel needs."""

    object_code: bytes = field(repr=False)
    argument_count: int
    workspace_bytes: Extent
    private_bytes: Extent
    max_chunks: Extent
    polls: Extent
    symbol_count: int = 0
    excess_bytes: Extent = 0  # of scratch memory; a call for which this is above 0 is left to other code

    @staticmethod
    def of(loops: LoopKernel, cpu: Cpu, recipe: Recipe) -> MachineCode:
        from tcdsl.driver import pipeline

        polling = pipeline.interruptible(loops, recipe)
        sizes = len(loops.arguments), loops.workspace_bytes, loops.private_bytes, abi.max_chunks(loops.body)
        return MachineCode(pipeline.assemble(polling, cpu), *sizes, polls=polling is not loops)

    @property
    def description(self) -> tuple[Any, ...]:
        """The fields after the code."""
        return tuple([getattr(self, each.name) for each in fields(self)[1:]])

    def load(self) -> LoadedKernel:
        return LoadedKernel(self.object_code, *self.description)


class CpuCall(PreparedCall):
    """Code for run-time sizes is the fastest at the typical ones. Calls at which it would take too much scratch memory
    go to a twin that `is_bounded`, whose code suits any size.
    """

    forms = ("concrete", "nests", "loops", "llvm", "asm")

    def __init__(self, origin: Origin, signature: CallSignature, is_bounded: bool = False) -> None:
        super().__init__(origin, signature)
        self._is_bounded = self._is_counted = is_bounded
        self.cpu = cpu_of(signature)
        self.tuning_key = next(tuning_keys(origin, signature))
        # An update in place cannot start afresh, and a kernel for run-time sizes must never compile again.
        self._has_reruns = bool(self.updated or self.typical)
        self.retune(None if self.typical else find_record(origin, signature))
        enrol(self)

    def follow(self, key: str, record: bytes | None) -> None:
        if key == self.tuning_key and record != self.tuning:
            self.retune(record)

    def retune(self, record: bytes | None) -> None:
        """Follow this tuning record from the next call on."""
        self.tuning = record
        self._code: MachineCode | None = None
        self._kernel: LoadedKernel | None = None
        self._loaded: Runner | None = None  # that kernel, or what `watch` has put in front of it
        if self._is_cached and (payload := disk_cache.recall(self._code_key(self._has_reruns))):
            rows, object_code = disk_cache.detach(payload)
            self.may_stop_midway, self._conditions, description = from_plain(rows)
            self._code = MachineCode(object_code, *description)
        else:
            self.may_stop_midway, self._conditions = bool(self.program.sites), tuple(super().conditions)

    @property
    def conditions(self) -> Sequence[Extent]:
        conditions: Sequence[Extent] = self._conditions
        return conditions

    def offer_default(self, code: MachineCode) -> None:
        """Code that the tuner has compiled with no record, which saves compiling it again."""
        if self.tuning is None:
            self._code = code

    def build(self) -> None:
        if self._machine_code().excess_bytes:
            self._bounded.build()

    @functools.cached_property
    def _bounded(self) -> CpuCall:
        return CpuCall(self.origin, self.signature, is_bounded=True)

    def run(self, values: Sequence[Any], outputs: Sequence[NDArray], symbols: Sequence[int] = ()) -> None:
        locate = _readable_address if symbols else address
        words = []  # in loops, which cost less than comprehensions do
        for position in self.inputs:
            words.append(locate(values[position]))
        for array in outputs:
            words.append(locate(array))
        if failure := (self._loaded or self._load()).run(*words, *symbols):
            self._recover(*failure, symbols).run(values, outputs, symbols)

    def entry_point(self, place: Place | None) -> EntryPoint:
        return self.launch

    def launch(self, words: Sequence[int]) -> None:
        if failure := (self._loaded or self._load()).run(*words):
            self._recover(*failure, words[len(self.inputs) + len(self.outputs) :]).launch(words)

    @compiler_entry
    def self_contained(self, symbols: Sequence[int]) -> tuple[MachineCode, LoadedKernel]:
        """Code that never asks Python for reruns or less memory at these sizes. It fails only if a check does."""
        if not self._has_reruns:
            self._has_reruns = True
            self.retune(self.tuning)
        kernel = self._loaded_kernel()
        if kernel.demands(symbols) is None:
            return self._bounded.self_contained(symbols)
        return self._machine_code(), kernel

    @compiler_entry
    def _recover(self, site: int, details: Sequence[int], symbols: Sequence[int]) -> CpuCall:
        """Raise what a failed check has to say, or give what can repeat a call that needs reruns or less memory."""
        if site == TOO_LARGE:
            return self._bounded
        if site != _NEEDS_RERUN:
            raise self.error(site, details, symbols)
        self._has_reruns = True
        self.retune(self.tuning)
        return self

    def emit(self, form: str) -> str:
        from tcdsl.codegen.llvm import print_llvm
        from tcdsl.driver import pipeline
        from tcdsl.ir.concrete.printer import print_concrete
        from tcdsl.ir.loops.printer import print_loops
        from tcdsl.ir.nests.printer import print_nests

        if form == "concrete":
            return print_concrete(self.program)
        if form == "nests":
            return print_nests(pipeline.nests_for_cpu(self.program, self.cpu, self._own_recipe))
        loops = pipeline.lower(self.program, self.cpu, self._own_recipe)
        if form == "loops":
            return print_loops(loops)
        llvm = print_llvm(pipeline.interruptible(loops, self.recipe), self.cpu)
        return llvm if form == "llvm" else jit.assembly(llvm, self.cpu)

    def explain(self) -> str:
        from tcdsl.driver import pipeline
        from tcdsl.explain import explain_cpu

        stages: dict[str, object] = {}
        recipe = replace(self._own_recipe, observer=stages.__setitem__)
        loops = pipeline.lower(self.program, self.cpu, recipe)
        return explain_cpu(self.program, stages, loops, self.cpu, recipe.planner)

    @property
    def workspace_bytes(self) -> int:
        from tcdsl.arith.extents import typical

        code = self._machine_code()
        workers = max(1, min(get_num_threads(), typical(code.max_chunks)))
        return typical(abi.scratch_bytes(code.workspace_bytes, code.private_bytes, workers))

    def compile(self, planner: Planner | None, picker: Picker | None = None) -> MachineCode:
        """A candidate for the tuner, which this call does not keep."""
        from tcdsl.driver import pipeline

        recipe = replace(self.recipe, planner=planner, picker=picker)
        return MachineCode.of(pipeline.lower(self.program, self.cpu, recipe), self.cpu, recipe)

    def lower(self) -> LoopKernel:
        """The loops that serve every call, in the tuned schedule if there is one."""
        from tcdsl.driver import pipeline

        return pipeline.lower(self.program, self.cpu, self.recipe)

    @property
    def _own_recipe(self) -> Recipe:
        recipe = self.recipe
        return replace(recipe, thresholds=replace(recipe.thresholds, panel_any_size=self._is_bounded))

    @property
    def recipe(self) -> Recipe:
        from tcdsl.driver.recipe import Recipe
        from tcdsl.driver.records import picker_of, planner_of, read_record

        plans = read_record(self.tuning)
        return self.origin.recipe or Recipe(planner=planner_of(plans) if self.tuning else None, picker=picker_of(plans))

    @property
    def _is_cached(self) -> bool:
        return disk_cache.is_on() and not self.origin.recipe

    def _code_key(self, has_reruns: bool) -> object:
        definition = to_plain(self.definition, with_spans=False)
        layout = self.signature.sizes, self.signature.strides
        return (
            "kernel",
            jit.version(),
            self.cpu,
            definition,
            layout,
            self.origin.precision.value,
            self.origin.saved,
            self.tuning,
            has_reruns,
            self._is_bounded,
        )

    @compiler_entry
    def _machine_code(self) -> MachineCode:
        code, has_reruns = self._code, self._has_reruns  # read once, as another thread may change them
        if code is None:
            from tcdsl.driver import pipeline

            with collector_paused():
                loops = pipeline.lower(self.program, self.cpu, self._own_recipe, None if has_reruns else _NEEDS_RERUN)
                code = MachineCode.of(loops, self.cpu, self.recipe)
            if self.typical:
                from tcdsl.driver.work import may_be_long

                # Watching for Ctrl-C would nearly double the time of a small call.
                polls = code.polls and may_be_long(self.definition, dict(self.signature.sizes))
                scratch = loops.workspace_bytes, loops.private_bytes
                excess = 0 if self._is_bounded else pipeline.excess_bytes(self.program, *scratch, self.recipe)
                code = replace(code, polls=polls, symbol_count=len(self.typical), excess_bytes=excess)
            self._code = code
            if self._is_cached:
                rows = to_plain((self.may_stop_midway, self._conditions, code.description))
                disk_cache.keep(self._code_key(has_reruns), disk_cache.attach(rows, code.object_code))
        self.count_kernel()
        return code

    def _loaded_kernel(self) -> LoadedKernel:
        if not runs_here(self.cpu):
            raise DeviceError(
                f"this machine's {host_cpu().name} cannot run code for {self.cpu.name}",
                hint='compile with target="cpu" to run here; emit() works for any target',
            )
        self._kernel = kernel = self._kernel or self._machine_code().load()
        return kernel

    def _load(self) -> Runner:
        kernel = self._loaded_kernel()
        self._loaded = loaded = watcher(self, kernel) if (watcher := _watcher) else kernel
        return loaded


def _readable_address(array: NDArray) -> int:
    return address(array) if array.size else READABLE


_watcher: Callable[[CpuCall, LoadedKernel], Runner] | None = None


def watch(watcher: Callable[[CpuCall, LoadedKernel], Runner] | None) -> None:
    """From now on every kernel runs through what `watcher` makes of it. Only loading asks, so no call pays for this."""
    global _watcher
    _watcher = watcher
    for call in live_calls():
        if isinstance(call, CpuCall):
            call._loaded = None
