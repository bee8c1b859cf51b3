"""A prepared call: a def fixed to one CallSignature. Every caller runs code through it; every back end is a subclass.

call = routine.prepare(signature)
call.layouts, call.workspace_bytes           what it writes, and the scratch memory that it takes
call.run([x, w, 2], [y])                     on arrays
call.entry_point(None)([x_at, w_at, y_at])   on the addresses of arrays that another library owns

One with run-time sizes also takes the values of its symbols, which a BoundCall has. Its `sizes`, `strides`, `shapes`,
`layouts` and `workspace_bytes` are those at the typical sizes; the formulas are in `signature` and `extents`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from tcdsl.arith.sizes import shape_of, updated_outputs
from tcdsl.driver.origin import Origin
from tcdsl.driver.signature import CallSignature
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.tensor.nodes import Parameter, Tensor
from tcdsl.runtime.arrays import allocator
from tcdsl.runtime.device.array import Place
from tcdsl.support.errors import Error

if TYPE_CHECKING:
    from tcdsl.arith.extents import Extent
    from tcdsl.ir.concrete.program import Concrete

# It takes an address for each of a call's `inputs`, then one for each output, then the value of each symbol.
# It raises if a run-time check fails.
EntryPoint: TypeAlias = Callable[[Sequence[int]], None]
OutputLayout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # shape, strides, type


class PreparedCall(ABC):
    """It compiles no earlier than it has to. Threads that race to a stage each compute it, with equal results."""

    forms: ClassVar[tuple[str, ...]] = ()  # what `emit` accepts
    may_stop_midway = False  # can a run fail after it has written to the outputs?

    def __init__(self, origin: Origin, signature: CallSignature) -> None:
        self.origin, self.signature = origin, signature
        self.definition = definition = origin.bound(signature.num)
        self.typical = [symbol.typical for symbol in signature.symbols]  # empty if the sizes are exact
        numbers: Any = signature.at(self.typical) if self.typical else signature
        self.sizes: dict[str, int] = dict(numbers.sizes)
        self.strides: dict[str, tuple[int, ...]] = dict(numbers.strides)
        self.inputs = [n for n, p in enumerate(definition.parameters) if not p.static]  # positions among the values
        self.outputs = [definition.tensors[name] for name in definition.outputs]
        self.updated = updated_outputs(definition)
        self.extents = _extents([*definition.parameters, *self.outputs], signature)
        self.shapes = {
            name: tuple([size if isinstance(size, int) else size.typical for size in shape])
            for name, shape in self.extents.items()
        }
        self.layouts = [(self.shapes[t.name], self.strides[t.name], dtype_of(t.type)) for t in self.outputs]
        # These serve only a call without out=, whose outputs are dense.
        self.allocators = [allocator(shape, dtype, strides) for shape, strides, dtype in self.layouts]
        self._program: Concrete | None = None
        self._is_counted = False

    @property
    def prepared(self) -> PreparedCall:
        """With this and `again`, one for exact sizes serves wherever a BoundCall does."""
        return self

    def again(self) -> bool:
        return True

    @property
    def conditions(self) -> Sequence[Extent]:
        """The code is right where its symbols are within their limits, and these are all 0 or more."""
        return self.program.conditions

    @property
    def program(self) -> Concrete:
        """The def with extents for its sizes. Making it imports the passes, which code from the disk does without."""
        if self._program is None:
            from tcdsl.driver import pipeline

            sizes, strides = dict(self.signature.sizes), dict(self.signature.strides)
            program = pipeline.fix(self.definition, sizes, strides, self.origin.precision)
            self._program = replace(program, saved=self.origin.saved)
        return self._program

    def error(self, site: int, details: Sequence[int], symbols: Sequence[int]) -> Error:
        """What a run-time check that failed has to say. A fault that exact sizes make certain is raised instead."""
        if symbols:
            from tcdsl.driver import pipeline

            exact = self.signature.at(symbols)
            pipeline.fix(self.definition, dict(exact.sizes), dict(exact.strides))
        return self.program.sites[site](details)

    def build(self) -> None:  # noqa: B027
        """Compile now, which needs no device."""

    def count_kernel(self) -> None:
        """A back end says so when it has compiled its code, or fetched it from the disk."""
        if not self._is_counted:
            self._is_counted = True
            self.origin.kernel_count += 1

    @abstractmethod
    def run(self, values: Sequence[Any], outputs: Sequence[Any], symbols: Sequence[int] = ()) -> None:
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


Prepare: TypeAlias = Callable[[CallSignature], PreparedCall]


def _extents(tensors: Sequence[Parameter | Tensor], signature: CallSignature) -> dict[str, tuple[Extent, ...]]:
    numbers = {name: size for name, size in signature.sizes if isinstance(size, int)}
    if len(numbers) == len(signature.sizes):
        return {tensor.name: shape_of(tensor, numbers) for tensor in tensors}
    from tcdsl.arith.size_formulas import extents_of  # a slow import, which exact sizes do without

    return {tensor.name: extents_of(tensor, dict(signature.sizes)) for tensor in tensors}
