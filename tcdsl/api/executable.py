"""A def fixed to one call's shapes, strides and types on one target.

Executable(definition, plan).run([x, w, 2])   ->  the outputs, newly allocated
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tcdsl.api.names import suggest
from tcdsl.errors import ArgumentError, DeviceError
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import allocator
from tcdsl.sizes import shape_of, updated_outputs

Strides = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Plan:
    """Everything besides the def that decides the code. It is plain data, so it hashes and pickles."""

    target: str
    num: Type
    sizes: tuple[tuple[str, int], ...]  # and static scalars
    strides: tuple[tuple[str, tuple[int, ...]], ...]  # of the array arguments, then of the outputs


class Backend(Protocol):
    """One target's code for one plan. It compiles no earlier than it has to."""

    def build(self) -> None:
        """Compile now, which needs no device."""

    def run(self, values: Sequence[Any], outputs: Sequence[NDArray]) -> None:
        """`values` has one for each parameter; static scalars are ints."""

    def emit(self, kind: str) -> str: ...

    @property
    def kinds(self) -> tuple[str, ...]:
        """What `emit` accepts."""

    @property
    def may_stop_midway(self) -> bool:
        """Can a run fail after it has written to the outputs?"""

    @property
    def workspace_bytes(self) -> int: ...


class Executable:
    def __init__(self, definition: Def, plan: Plan) -> None:
        sizes, strides = dict(plan.sizes), dict(plan.strides)
        self.definition = definition
        self.plan = plan
        self.backend = _backend(plan.target, definition, sizes, strides)
        self.outputs = [definition.tensors[name] for name in definition.outputs]
        self.shapes = {p.name: shape_of(p, sizes) for p in definition.parameters}
        self.shapes |= {t.name: shape_of(t, sizes) for t in self.outputs}
        self.updated = updated_outputs(definition)
        # These hold only for the plan that a call without out= gets, whose outputs are dense.
        self.allocators = [allocator(self.shapes[t.name], dtype_of(t.type), strides[t.name]) for t in self.outputs]

    def run(self, values: Sequence[Any]) -> Any:
        if len(self.allocators) == 1:
            result = self.allocators[0]()
            self.backend.run(values, (result,))
            return result
        results = tuple([allocate() for allocate in self.allocators])
        self.backend.run(values, results)
        return results


def check_target(target: object) -> str:
    family, colon, name = target.partition(":") if isinstance(target, str) else ("", "", "")
    if family == "cuda":
        raise DeviceError(f"the target {target} is not available: tcdsl has no CUDA back end", hint='use "cpu"')
    if target != "reference" and (family != "cpu" or (colon and not name)):
        hint = suggest(target, ("cpu", "cpu:<LLVM cpu name>", "reference"), "targets")
        raise ArgumentError(f"{target!r} is not a target", hint=hint)
    return str(target)


def _backend(target: str, definition: Def, sizes: Mapping[str, int], strides: Strides) -> Backend:
    # Each back end is imported on first use, to keep `import tcdsl` fast.
    if target == "reference":
        from tcdsl.api.interpreted import Interpreted

        return Interpreted(definition, sizes)
    from tcdsl.api.native import Native

    return Native(definition, sizes, strides, target.partition(":")[2] or None)
