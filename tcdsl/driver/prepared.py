"""A prepared call: a def fixed to one CallSignature. Every caller runs code through it; every back end is a subclass.

call = routine.prepare(signature)
call.layouts, call.workspace_bytes           what it writes, and the scratch memory that it takes
call.run([x, w, 2], [y])                     on arrays
call.entry_point(None)([x_at, w_at, y_at])   on the addresses of arrays that another library owns
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from tcdsl.arith.sizes import shape_of, updated_outputs
from tcdsl.driver.origin import Origin
from tcdsl.driver.signature import CallSignature
from tcdsl.ir.dtypes import dtype_of
from tcdsl.runtime.arrays import allocator
from tcdsl.runtime.device.array import Place
from tcdsl.support.errors import Error

if TYPE_CHECKING:
    from tcdsl.ir.concrete.program import Concrete

# It takes an address for each of a call's `inputs`, then one for each output, and raises if a run-time check fails.
EntryPoint: TypeAlias = Callable[[Sequence[int]], None]


class PreparedCall(ABC):
    """It compiles no earlier than it has to. Threads that race to a stage each compute it, with equal results."""

    forms: ClassVar[tuple[str, ...]] = ()  # what `emit` accepts
    may_stop_midway = False  # can a run fail after it has written to the outputs?

    def __init__(self, origin: Origin, signature: CallSignature) -> None:
        self.origin, self.signature = origin, signature
        self.definition = definition = origin.bound(signature.num)
        self.sizes, self.strides = dict(signature.sizes), dict(signature.strides)
        self.inputs = [n for n, p in enumerate(definition.parameters) if not p.static]  # positions among the values
        self.outputs = [definition.tensors[name] for name in definition.outputs]
        self.updated = updated_outputs(definition)
        self.shapes = {t.name: shape_of(t, self.sizes) for t in definition.parameters}
        self.shapes |= {t.name: shape_of(t, self.sizes) for t in self.outputs}
        self.layouts = [(self.shapes[t.name], self.strides[t.name], dtype_of(t.type)) for t in self.outputs]
        # These serve only a call without out=, whose outputs are dense.
        self.allocators = [allocator(shape, dtype, strides) for shape, strides, dtype in self.layouts]
        self._program: Concrete | None = None

    def allocators_on(self, place: Place | None) -> Sequence[Callable[[], Any]]:
        return self.allocators if place is None else [partial(place.empty, *layout) for layout in self.layouts]

    @property
    def program(self) -> Concrete:
        """The def with numbers for its sizes. Making it imports the passes, which code from the disk does without."""
        if self._program is None:
            from tcdsl.driver import pipeline

            self._program = pipeline.fix(self.definition, self.sizes, self.strides)
        return self._program

    def error(self, site: int, details: Sequence[int]) -> Error:
        """What a run-time check that failed has to say."""
        return self.program.sites[site](details)

    def build(self) -> None:  # noqa: B027
        """Compile now, which needs no device."""

    @abstractmethod
    def run(self, values: Sequence[Any], outputs: Sequence[Any]) -> None:
        """`values` has one for each parameter; static scalars are ints."""

    def entry_point(self, place: Place | None) -> EntryPoint | None:
        """For arrays on that GPU, or on the host. There is none if they have to be copied, or read, by `run`."""
        return None

    @property
    @abstractmethod
    def workspace_bytes(self) -> int: ...

    def emit(self, form: str) -> str:
        raise ValueError(form)

    @abstractmethod
    def explain(self) -> str: ...
