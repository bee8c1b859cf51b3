"""The CPU targets: the pipeline's stages for one plan, each run when it is first needed.

Native(definition, sizes, strides, "haswell").emit("asm")
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tcdsl import pipeline
from tcdsl.codegen import abi
from tcdsl.codegen.listing import print_loops
from tcdsl.codegen.llvm import print_llvm
from tcdsl.errors import DeviceError, Error
from tcdsl.ir.concrete import Concrete
from tcdsl.ir.concrete_printer import print_concrete
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.nodes import Def
from tcdsl.runtime.arrays import address
from tcdsl.runtime.jit import assembly
from tcdsl.runtime.launch import LoadedKernel
from tcdsl.runtime.targets import cpu_target, runs_here
from tcdsl.runtime.threads import get_num_threads
from tcdsl.stack import with_deep_stack


@dataclass(frozen=True)
class MachineCode:
    """All that loading a kernel needs, as plain data."""

    object_code: bytes = field(repr=False)
    argument_count: int
    workspace_bytes: int
    private_bytes: int
    max_chunks: int


class Native:
    """Threads that race to a stage each compute it; the results are equal, so any may be kept."""

    kinds = ("concrete", "loops", "llvm", "asm")

    def __init__(
        self,
        definition: Def,
        sizes: Mapping[str, int],
        strides: Mapping[str, tuple[int, ...]],
        cpu: str | None,
    ) -> None:
        self._cpu = cpu_target(cpu)
        self._program: Concrete = pipeline.fix(definition, sizes, strides)
        self._inputs = [position for position, p in enumerate(definition.parameters) if not p.static]
        self._code: MachineCode | None = None
        self._loaded: LoadedKernel | None = None
        self.may_stop_midway = bool(self._program.sites)

    def build(self) -> None:
        self._machine_code()

    def run(self, values: Sequence[Any], outputs: Sequence[NDArray]) -> None:
        arrays = map(values.__getitem__, self._inputs)
        if failure := (self._loaded or self._load()).run(*map(address, arrays), *map(address, outputs)):
            raise self._error(*failure)

    def launch(self, addresses: Sequence[int]) -> None:
        """`addresses` has one for each parameter that is not static, then one for each output."""
        if failure := (self._loaded or self._load()).run(*addresses):
            raise self._error(*failure)

    def _error(self, site: int, details: Sequence[int]) -> Error:
        return self._program.sites[site](details)

    def emit(self, kind: str) -> str:
        if kind == "concrete":
            return print_concrete(self._program)
        loops = pipeline.lower(self._program, self._cpu)
        if kind == "loops":
            return print_loops(loops)
        llvm = print_llvm(loops, self._cpu)
        return llvm if kind == "llvm" else assembly(llvm, self._cpu)

    @property
    def workspace_bytes(self) -> int:
        code = self._machine_code()
        workers = max(1, min(get_num_threads(), code.max_chunks))
        return abi.padded(code.workspace_bytes) + abi.padded(code.private_bytes) * workers

    @with_deep_stack
    def _machine_code(self) -> MachineCode:
        if self._code is None:
            loops = pipeline.lower(self._program, self._cpu)
            self._code = MachineCode(
                pipeline.assemble(loops, self._cpu),
                len(loops.arguments),
                loops.workspace_bytes,
                loops.private_bytes,
                abi.max_chunks(loops.body),
            )
        return self._code

    def _load(self) -> LoadedKernel:
        if not runs_here(self._cpu):
            raise DeviceError(
                f"this machine's {cpu_target(None).name} cannot run code for {self._cpu.name}",
                hint='compile with target="cpu" to run here; emit() works for any target',
            )
        code = self._machine_code()
        self._loaded = LoadedKernel(
            code.object_code, code.argument_count, code.workspace_bytes, code.private_bytes, code.max_chunks
        )
        return self._loaded
