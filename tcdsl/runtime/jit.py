"""LLVM IR text to object code, and object code to addresses in this process.

code = compile_object(print_llvm(kernel, cpu), cpu)
library = LinkedCode(code, ["tcdsl_kernel"])      # unloaded when the last reference goes
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tcdsl.schedule.machines import Cpu
from tcdsl.support.errors import CompilerBug

# Held across a fork, so that a child never inherits LLVM in the middle of another thread's work.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_library_numbers = itertools.count()
# A linker keeps 8 KB for every library that it ever held, so each takes only so many, and goes with the last of them.
_LIBRARIES_PER_LINKER = 32


def compile_object(llvm: str, cpu: Cpu) -> bytes:
    """Position-independent code that needs only libc, libm and pthreads."""
    with _prepared(llvm, cpu) as (machine, module):
        return bytes(machine.emit_object(module))


def version() -> object:
    """What decides object code besides its text and its processor."""
    import llvmlite

    return llvmlite.__version__, _binding().llvm_version_info


def assembly(llvm: str, cpu: Cpu) -> str:
    with _prepared(llvm, cpu) as (machine, module):
        return str(machine.emit_assembly(module))


class LinkedCode:
    """Object code linked into this process. Its `addresses` are valid while it lives.

    It may call the C library, and the symbols of `uses`.
    """

    def __init__(self, object_code: bytes, symbols: Sequence[str], uses: LinkedCode | None = None) -> None:
        self._uses = uses  # stays loaded as long as this does
        with lock:
            builder = _binding().JITLibraryBuilder().add_object_img(object_code).add_current_process()
            for symbol in symbols:
                builder.export_symbol(symbol)
            for symbol, address in uses.addresses.items() if uses else ():
                builder.import_symbol(symbol, address)
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            tracker = builder.link(linker, f"tcdsl.{number}")
        self.addresses: dict[str, int] = {symbol: tracker[symbol] for symbol in symbols}
        # Not at exit, when other threads may still be running the code.
        weakref.finalize(self, _unload, tracker, [linker]).atexit = False


def _unload(tracker: Any, linkers: list[Any]) -> None:
    with lock:
        tracker.close()
        linkers.clear()


@functools.cache
def _binding() -> Any:
    import llvmlite.binding as binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    # JITLink keeps a library's sections together, as the small code model needs.
    return _binding().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@functools.cache
def _machine(triple: str, name: str, features: str) -> Any:
    _binding().initialize_all_targets()
    _binding().initialize_all_asmprinters()
    target = _binding().Target.from_triple(triple)
    return target.create_target_machine(cpu=name, features=features, opt=2, reloc="pic", codemodel="small")


@contextmanager
def _prepared(llvm: str, cpu: Cpu) -> Iterator[tuple[Any, Any]]:
    """The target machine and the parsed module, with its variables in registers.

    No other pass runs: the schedule has done their work, and they would only add compile time.
    """
    with lock:
        binding = _binding()
        machine = _machine(cpu.triple, cpu.name, cpu.features)
        # A context never frees its constants, so each module has its own.
        with binding.create_context() as context, _parse(llvm, context) as module:
            with machine.target_data as layout:
                module.data_layout = str(layout)
            with (
                binding.create_pipeline_tuning_options() as options,
                binding.create_pass_builder(machine, options) as builder,
                binding.create_new_module_pass_manager() as passes,
            ):
                passes.add_sroa_pass()
                passes.run(module, builder)
            yield machine, module


def _parse(llvm: str, context: Any) -> Any:
    module = None
    try:
        module = _binding().parse_assembly(llvm, context)
        module.verify()  # the code generator aborts the process on a malformed module
    except RuntimeError as error:
        if module is not None:
            module.close()
        raise CompilerBug(f"LLVM rejects the generated code: {error}") from None
    return module
