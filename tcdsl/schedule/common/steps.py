"""What every scheduler does with a flat NestProgram: name its buffers, go through its steps, and write its checks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from tcdsl.ir.loops.builder import Builder
from tcdsl.ir.loops.nodes import Buffer, Fail, Space
from tcdsl.ir.nests.nest import Element, Nest, NestProgram
from tcdsl.ir.tensor.concrete import Abort, Array, Role
from tcdsl.ir.tensor.nodes import walk
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.memory import Memory


def argument_buffers(program: NestProgram) -> tuple[Buffer, ...]:
    given = [program.arrays[name] for name in program.arguments]
    return tuple(Buffer(a.name, a.type, Space.ARGUMENT, position, a.size) for position, a in enumerate(given))


def parts_in_turn(program: NestProgram, memory: Memory) -> Iterator[list[Nest | Abort]]:
    """Each group's nests together, and every other step alone, with memory for their temporaries."""
    runs = itertools.groupby(program.steps, key=lambda step: (isinstance(step, Nest) and step.group) or object())
    parts = [list(run) for _, run in runs]
    return memory.holding(parts, [in_role(program, Role.TEMPORARY, *part) for part in parts], Space.WORKSPACE)


def title_of(part: Sequence[Nest | Abort]) -> str:
    return ", ".join("check" if isinstance(step, Abort) else _arrays(step)[0] for step in part)


def in_role(program: NestProgram, role: Role, *steps: Nest | Abort) -> list[Array]:
    arrays = [program.arrays[name] for step in steps for name in _arrays(step)]
    return [array for array in arrays if array.role is role]


def _arrays(step: Nest | Abort) -> list[str]:
    """The arrays that a step touches, its target first."""
    roots = (step.condition, *step.details) if isinstance(step, Abort) else (step.target, *step.inputs)
    elements = [node for node in (roots[0], *walk(*roots)) if isinstance(node, Element)]
    return list(dict.fromkeys(element.array for element in elements))


def write_abort(code: Builder, buffers: Mapping[str, Buffer], abort: Abort) -> None:
    def fail() -> None:
        inner = Evaluator(code, buffers, {})
        code.emit(Fail(abort.site, tuple(inner.value(detail, Point()) for detail in abort.details)))

    code.branch(Evaluator(code, buffers, {}).value(abort.condition, Point()), fail)
