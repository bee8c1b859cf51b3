"""The prepared call of the CUDA targets: the pipeline's stages for one signature, each run when it is first needed.

CudaCall(origin, signature).emit("cuda")

With no architecture named, each GPU runs code that is scheduled for it, and `emit` shows that of the latest one.
Each architecture has its own tuning record. So has the deterministic kernel, which until then follows the usual one's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias

from tcdsl.arith.extents import typical
from tcdsl.codegen.cuda import CudaModule, print_cuda
from tcdsl.driver import pipeline
from tcdsl.driver.gpu_records import with_plans
from tcdsl.driver.live import enrol
from tcdsl.driver.origin import Origin
from tcdsl.driver.prepared import EntryPoint, PreparedCall
from tcdsl.driver.recipe import DEFAULT, Recipe
from tcdsl.driver.records import read_record
from tcdsl.driver.signature import CallSignature
from tcdsl.driver.tuned import find_record, tuning_keys
from tcdsl.ir.concrete.printer import print_concrete
from tcdsl.ir.loops.nodes import LoopKernel
from tcdsl.ir.loops.printer import print_loops
from tcdsl.ir.nests.printer import print_nests
from tcdsl.runtime.arrays import element_strides
from tcdsl.runtime.cuda.driver import Device, Queue, open_device
from tcdsl.runtime.cuda.launch import LoadedModule, scratch_bytes
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tcdsl.runtime.device.array import HOST_PLACE, DeviceArray, Place
from tcdsl.runtime.forks import compiler_entry
from tcdsl.runtime.formulas import evaluator
from tcdsl.runtime.launch import Failure
from tcdsl.runtime.targets import gpu_target
from tcdsl.schedule.machines import Gpu
from tcdsl.support.errors import DeviceError

_OLDEST = 75


class CudaCall(PreparedCall):
    """As on a CPU, calls at which the code for typical sizes would take too much scratch memory go to a twin."""

    forms = ("concrete", "nests", "loops", "cuda", "deterministic", "ptx", "resources")

    def __init__(
        self, origin: Origin, signature: CallSignature, is_bounded: bool = False, is_deterministic: bool = False
    ) -> None:
        super().__init__(origin, signature)
        if is_deterministic:
            self._program = replace(self.program, is_deterministic=True)
        self._is_bounded = self._is_counted = is_bounded
        arch = signature.target.partition(":")[2]
        self.gpu = gpu_target(arch or None)
        self._is_named = bool(arch)
        recipe = origin.recipe or DEFAULT
        self.default_recipe = replace(recipe, thresholds=replace(recipe.thresholds, panel_any_size=is_bounded))
        self._modules: dict[tuple[Gpu, bool], CudaModule] = {}
        self._loaded: dict[tuple[int, bool], LoadedModule] = {}
        self._array_count = len(self.inputs) + len(self.outputs)
        self.may_stop_midway = bool(self.program.sites)
        self._records: dict[str, bytes | None] = {}  # by key, those that have been looked for
        enrol(self)

    def tuning_key(self, gpu: Gpu) -> str:
        return next(tuning_keys(self.origin, self.signature, gpu, self.program.is_deterministic))

    def tuning(self, gpu: Gpu) -> bytes | None:
        if self.typical or self.origin.recipe:
            return None
        return (self._record(gpu, True) if self.program.is_deterministic else None) or self._record(gpu, False)

    def _record(self, gpu: Gpu, is_deterministic: bool) -> bytes | None:
        if (key := next(tuning_keys(self.origin, self.signature, gpu, is_deterministic))) not in self._records:
            self._records.setdefault(key, find_record(self.origin, self.signature, gpu, is_deterministic))
        return self._records[key]

    def follow(self, key: str, record: bytes | None) -> None:
        if self._records.get(key, record) != record:
            self._records[key] = record
            self._modules, self._loaded = {}, {}

    def recipe(self, gpu: Gpu) -> Recipe:
        plans = read_record(self.tuning(gpu))
        return with_plans(self.default_recipe, plans) if plans else self.default_recipe

    @compiler_entry
    def compile(self, gpu: Gpu, recipe: Recipe) -> CudaModule:
        """A candidate for the tuner, which this call does not keep."""
        return print_cuda(pipeline.lower_for_gpu(self.program, gpu, recipe=recipe), gpu)

    def build(self) -> None:
        self.module()

    def at_sizes(self, symbols: Sequence[int]) -> CudaCall:
        """This call, or its twin if this one's scratch memory would be over the budget."""
        return self.bounded if symbols and not self._is_bounded and self._excess_bytes(*symbols) > 0 else self

    @cached_property
    def bounded(self) -> CudaCall:
        """The call whose code keeps to the budget at all sizes."""
        return type(self)(self.origin, self.signature, True, self.program.is_deterministic) if self.typical else self

    @cached_property
    def deterministic(self) -> CudaCall:
        """The call whose scatters give the same bits on every run."""
        return type(self)(self.origin, self.signature, self._is_bounded, is_deterministic=True)

    def launched_at(self, place: Place) -> CudaCall:
        """This call, or the deterministic one if that would run there now."""
        if not place.wants_determinism():
            return self
        entries = self.module_for(open_device(place.device)).entries
        return self if all(entry.is_reproducible for entry in entries) else self.deterministic

    @cached_property
    @compiler_entry
    def _excess_bytes(self) -> Callable[..., int]:
        excess = pipeline.excess_bytes(self.program, self.module().workspace_bytes, 0, self.bounded.default_recipe)
        return evaluator(excess, len(self.typical))

    def run(self, values: Sequence[Any], outputs: Sequence[Any], symbols: Sequence[int] = ()) -> None:
        """NumPy's arrays are copied to the GPU and back. As outputs, they have no gaps."""
        inputs = [values[position] for position in self.inputs]
        places = list(dict.fromkeys([x.place for x in (*outputs, *inputs) if isinstance(x, DeviceArray)]))
        place = places[0] if places else HOST_PLACE.get() or Place(0)
        device = open_device(place.device)
        arrays = [x if isinstance(x, DeviceArray) else place.upload(x) for x in inputs]
        for y, name in zip(outputs, self.definition.outputs, strict=True):
            if not isinstance(y, DeviceArray):
                y = place.upload(y) if name in self.updated else place.empty(y.shape, element_strides(y), y.dtype)
            arrays.append(y)
        if len(places) > 1:  # each library has its own stream
            device.synchronise()
        self.launch([*[x.address for x in arrays], *symbols], place, waits=len(places) > 1)
        for y, result in zip(outputs, arrays[len(inputs) :], strict=True):
            if y is not result:
                result.download_into(y)

    def entry_point(self, place: Place | None) -> EntryPoint | None:
        return partial(self.launch, place=place) if place else None

    def launch(self, words: Sequence[int], place: Place, waits: bool = False) -> None:
        addresses, low_bits = words[: self._array_count], 0
        for address in addresses:
            low_bits |= address
        key = place.device, not low_bits & 15
        loaded = self._loaded.get(key) or self._loaded.setdefault(key, self._load(*key))
        if (call := self.at_sizes(words[self._array_count :])) is not self:
            call.launch(words, place, waits)
            return
        if not loaded.is_reproducible and place.wants_determinism():
            assert not self.program.is_deterministic
            self.deterministic.launch(words, place, waits)
            return
        size, launches = loaded.at_sizes(*words[self._array_count :])
        scratch, _owner = place.allocate(size) if size else (0, None)
        with loaded.device.queue(place.stream()) as queue:
            if watcher := _watcher:
                failure = watcher(self, words, place, queue, partial(loaded.run, queue, addresses, scratch, launches))
            else:
                failure = loaded.run(queue, addresses, scratch, launches)
        if waits or not place.is_asynchronous:
            loaded.device.synchronise()
        if failure:
            raise self.error(*failure, words[self._array_count :])

    def emit(self, form: str) -> str:
        if form == "concrete":
            return print_concrete(self.program)
        if form == "nests":
            return print_nests(pipeline.nests_for_gpu(self.program, self.gpu, self.recipe(self.gpu)))
        if form == "loops":
            return print_loops(self.lower())
        if form == "deterministic":
            return self.deterministic.emit("cuda")
        module = self.module()
        if form == "cuda":
            return module.source
        binary = compile_cuda(module.source, self.gpu.arch)
        if form == "ptx":
            return binary.ptx
        lines = []
        for entry in module.entries:
            usage, grid = binary.usage[entry.symbol], ", ".join(map(str, entry.grid))
            lines.append(
                f"{entry.symbol}: grid ({grid}), block {entry.block}, {usage.registers} registers, "
                f"{usage.spill_bytes} bytes spilled, {usage.shared_bytes + entry.shared_bytes} bytes of shared memory\n"
            )
        return "".join(lines)

    def explain(self) -> str:
        from tcdsl.explain import explain_gpu

        stages: dict[str, object] = {}
        loops = pipeline.lower_for_gpu(
            self.program, self.gpu, recipe=replace(self.recipe(self.gpu), observer=stages.__setitem__)
        )
        return explain_gpu(self.program, stages, loops, self.gpu)

    @property
    def workspace_bytes(self) -> int:
        return typical(scratch_bytes(self.module()))

    def lower(self, gpu: Gpu | None = None, aligned: bool = True) -> LoopKernel:
        return pipeline.lower_for_gpu(self.program, gpu or self.gpu, aligned, self.recipe(gpu or self.gpu))

    @compiler_entry
    def module(self, gpu: Gpu | None = None, aligned: bool = True) -> CudaModule:
        key, modules = (gpu or self.gpu, aligned), self._modules  # read once, as `follow` may replace it
        if key not in modules:
            modules[key] = print_cuda(self.lower(*key), key[0])
            self.count_kernel()
        return modules[key]

    def module_for(self, device: Device, aligned: bool = True) -> CudaModule:
        return self.module(self.gpu_for(device), aligned)

    def gpu_for(self, device: Device) -> Gpu:
        """The architecture whose code this device runs."""
        if device.arch < _OLDEST:
            raise DeviceError(f"{device} is too old: tcdsl needs sm_{_OLDEST} or later", hint="run on the CPU")
        if self._is_named and device.arch < self.gpu.arch:
            hint = 'compile with target="cuda" to run here; emit() works for any target'
            raise DeviceError(f"{device} cannot run code for {self.gpu.name}", hint=hint)
        self.gpu = gpu = self.gpu if self._is_named else Gpu(device.arch)
        return gpu

    def _load(self, number: int, aligned: bool) -> LoadedModule:
        device = open_device(number)
        return LoadedModule(self.module_for(device, aligned), device, len(self.typical))


# It is given a call with its words, place and open queue, and a function that launches the kernels, for it to call.
Watcher: TypeAlias = Callable[[CudaCall, Sequence[int], Place, Queue, Callable[[], Failure | None]], Failure | None]
_watcher: Watcher | None = None


def watch(watcher: Watcher | None) -> None:
    global _watcher
    _watcher = watcher


def is_watched() -> bool:
    return _watcher is not None
