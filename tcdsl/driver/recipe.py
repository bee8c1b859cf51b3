"""What the tuner, `explain` and tests may change about the pipeline, and how each of its passes is run.

Recipe(Thresholds(group_min_chunks=2), observer=lambda name, ir: print(name))

With TCDSL_VERIFY=1, as in the tests, each pass's result goes through the verifier of its IR.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from tcdsl.ir.concrete.program import Concrete
from tcdsl.ir.concrete.verify import verify_concrete
from tcdsl.ir.loops.nodes import LoopKernel
from tcdsl.ir.loops.verify import verify_loops
from tcdsl.ir.nests.program import AnyProgram, LoopedProgram, NestProgram
from tcdsl.ir.nests.verify import verify_nests
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.tensor.verify import verify
from tcdsl.lower.algorithms.winograd.choice import Picker
from tcdsl.lower.loops.stretches import stretchwise
from tcdsl.schedule.cpu.kernel import Planner
from tcdsl.schedule.gpu.choice import GpuPlanner
from tcdsl.support.errors import CompilerBug
from tcdsl.support.thresholds import Thresholds

Arguments = ParamSpec("Arguments")
Ir = TypeVar("Ir", bound=Def | Concrete | AnyProgram | LoopKernel)


@dataclass(frozen=True)
class Recipe:
    """Code from any recipe but the default is never kept in a cache."""

    thresholds: Thresholds = field(default_factory=Thresholds)
    planner: Planner | None = None  # is asked for each nest's plan before the CPU's cost model is
    observer: Callable[[str, Any], None] | None = None  # is shown each pass's name and result
    picker: Picker | None = None  # chooses among the ways to compute a convolution, at fast precision
    gpu_planner: GpuPlanner | None = None  # as `planner`, for a GPU

    def run(self, step: Callable[Arguments, Ir], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Ir:
        result = step(*args, **kwargs)
        if os.environ.get("TCDSL_VERIFY") == "1":
            try:
                _verify(result)
            except CompilerBug as bug:
                raise CompilerBug(f"after {step.__name__}: {bug}") from None
        return self.show(step.__name__, result)

    def run_stretchwise(
        self,
        step: Callable[Concatenate[NestProgram, Arguments], NestProgram],
        program: LoopedProgram,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> LoopedProgram:
        """For a pass that knows no loops."""
        return self.run(stretchwise(step), program, *args, **kwargs)

    def show(self, name: str, result: Ir) -> Ir:
        if self.observer:
            self.observer(name, result)
        return result


DEFAULT = Recipe()


def _verify(result: Def | Concrete | AnyProgram | LoopKernel) -> None:
    match result:
        case Def():
            verify(result)
        case Concrete():
            verify_concrete(result)
        case LoopKernel():
            verify_loops(result)
        case _:
            verify_nests(result)
