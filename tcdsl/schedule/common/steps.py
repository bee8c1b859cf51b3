"""What every scheduler does with a FlatProgram: name its buffers, go through its steps, and write its checks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeAlias, TypeVar

from tcdsl.arith.extents import Extent, least, maximum, minimum, turns_in, typical
from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Role, typical_runs
from tcdsl.ir.loops.builder import Builder
from tcdsl.ir.loops.nodes import Buffer, Fail, Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import FlatProgram, Group, nests_in
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import walk
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.common.operands import PAGE_BYTES

Step = TypeVar("Step")
FlatLoop: TypeAlias = Repeat[FlatNest | Group[FlatNest]]
FlatStep: TypeAlias = FlatNest | Group[FlatNest] | Abort | FlatLoop


def argument_buffers(program: FlatProgram) -> tuple[Buffer, ...]:
    given = [program.arrays[name] for name in program.arguments]
    return tuple(
        Buffer(a.name, a.type, Space.ARGUMENT, position, a.size, _reach(a), a.holds_pairs)
        for position, a in enumerate(given)
    )


def _reach(array: Array) -> Extent:
    """The cells between an array's elements can be read, unless a whole page could lie there."""
    steps = sorted(zip(array.shape, array.strides or (), strict=True), key=lambda step: abs(typical(step[1])))
    span: Extent = 1
    for size, stride in steps:
        if size != 1 and least(maximum(stride, -stride) - span) * array.type.bytes >= PAGE_BYTES:
            return 0
        span += (size - 1) * maximum(stride, -stride)
    return minimum(array.size, 1) * (1 + sum((size - 1) * maximum(stride, 0) for size, stride in steps))


def steps_with_memory(program: FlatProgram, memory: Memory) -> Iterator[FlatStep]:
    """Each step in order, while its temporaries have their place in the workspace."""
    used = [in_role(program, Role.TEMPORARY, step) for step in program.steps]
    return memory.holding(program.steps, used, Space.WORKSPACE)


def title_of(step: FlatStep) -> str:
    targets = [nest.written for nest in nests_in(step)]
    if isinstance(step, Repeat):  # which has many versions of each
        targets = list(dict.fromkeys(name.partition("'")[0] for name in targets))
    return ", ".join(targets) or "check"


def in_role(program: FlatProgram, role: Role, step: FlatStep) -> list[Array]:
    return [array for name in dict.fromkeys(_arrays(step)) if (array := program.arrays[name]).role is role]


def _arrays(step: FlatStep) -> list[str]:
    """The arrays that a step touches, each target before what is read for it."""
    if isinstance(step, Group | Repeat):
        tested = walk(step.rerun_if) if isinstance(step, Repeat) and step.rerun_if else ()
        own = [node.array for node in tested if isinstance(node, Element)]
        return [*own, *(name for inner in step.body for name in _arrays(inner))]
    roots = step.inputs if isinstance(step, Abort) else (step.target, *step.inputs)
    return [node.array for node in (roots[0], *walk(*roots)) if isinstance(node, Element)]


def shared_out(loop: Repeat[Step]) -> Iterator[Repeat[Step]]:
    """It and the loops in any order directly inside it, which make up one parallel loop."""
    yield loop
    match loop.body:
        case (Repeat(order=Order.ANY) as inner,) if loop.turn not in turns_in(inner.count):
            yield from shared_out(inner)


def nest_runs(loop: FlatLoop) -> list[tuple[FlatNest, int]]:
    """Each nest, and how often it typically runs."""
    return [(nest, times) for step, times in typical_runs(loop) for nest in nests_in(step)]


def write_abort(code: Builder, buffers: Mapping[str, Buffer], abort: Abort) -> None:
    def fail() -> None:
        inner = Evaluator(code, buffers, {})
        code.emit(Fail(abort.site, tuple(inner.value(detail, Point()) for detail in abort.details)))

    code.branch(Evaluator(code, buffers, {}).value(abort.condition, Point()), fail)
