"""A def fixed to one call's shapes, strides and types on one target.

Executable(definition, plan).run([x, w, 2])   ->  the outputs, newly allocated
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tcdsl.arith.sizes import shape_of, updated_outputs
from tcdsl.driver.native import Native
from tcdsl.driver.origin import Origin
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import allocator
from tcdsl.runtime.device.array import Place
from tcdsl.support.errors import ArgumentError
from tcdsl.support.spelling import suggest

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

    def run(self, values: Sequence[Any], outputs: Sequence[Any]) -> None:
        """`values` has one for each parameter; static scalars are ints."""

    def emit(self, kind: str) -> str: ...

    def explain(self) -> str: ...

    @property
    def kinds(self) -> tuple[str, ...]:
        """What `emit` accepts."""

    @property
    def may_stop_midway(self) -> bool:
        """Can a run fail after it has written to the outputs?"""

    @property
    def workspace_bytes(self) -> int: ...


class Executable:
    def __init__(self, origin: Origin, plan: Plan) -> None:
        sizes, strides = dict(plan.sizes), dict(plan.strides)
        self.definition = definition = origin.bound(plan.num)
        self.plan = plan
        self.backend = _backend(plan.target, definition, sizes, strides, origin)
        self.outputs = [definition.tensors[name] for name in definition.outputs]
        self.shapes = {p.name: shape_of(p, sizes) for p in definition.parameters}
        self.shapes |= {t.name: shape_of(t, sizes) for t in self.outputs}
        self.updated = updated_outputs(definition)
        # These hold only for the plan that a call without out= gets, whose outputs are dense.
        self._layouts = [(self.shapes[t.name], strides[t.name], dtype_of(t.type)) for t in self.outputs]
        self.allocators = [allocator(shape, dtype, steps) for shape, steps, dtype in self._layouts]

    def allocators_on(self, place: Place | None) -> Sequence[Callable[[], Any]]:
        return self.allocators if place is None else [partial(place.empty, *layout) for layout in self._layouts]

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
    if target != "reference" and (family not in ("cpu", "cuda") or (colon and not name)):
        hint = suggest(target, ("cpu", "cpu:<LLVM cpu name>", "cuda", "cuda:sm_90", "reference"), "targets")
        raise ArgumentError(f"{target!r} is not a target", hint=hint)
    return str(target)


def _backend(target: str, definition: Def, sizes: Mapping[str, int], strides: Strides, origin: Origin) -> Backend:
    # The other back ends are imported on first use, to keep `import tcdsl` fast.
    if target == "reference":
        from tcdsl.driver.interpreted import Interpreted

        return Interpreted(definition, sizes)
    family, _, name = target.partition(":")
    if family == "cuda":
        from tcdsl.driver.cuda import Cuda

        return Cuda(definition, sizes, strides, name or None, origin.recipe)
    return Native(definition, sizes, strides, name or None, origin.sources(), origin.recipe)
