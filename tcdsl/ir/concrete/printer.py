"""A Concrete program as text for people, which `emit("concrete")` shows. It is not meant to be parsed.

kernel double(X, Y) {
  input float(8) X strides (1)
  output float(8) Y strides (1)

  Y(i) = X(i) * float(2.0) where i in 0:8
}
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from tcdsl.arith.extents import spelled_out
from tcdsl.ir.concrete.program import Abort, Array, Concrete, Order, Repeat
from tcdsl.ir.tensor.nodes import Statement
from tcdsl.ir.tensor.printer import print_expr, print_statement, type_name
from tcdsl.support.precision import Precision


def print_concrete(program: Concrete) -> str:
    steps = [f"require {size} >= 0" for size in program.conditions]
    steps += [] if program.precision is Precision.STRICT else [f"precision {program.precision.value}"]
    return print_kernel(program.name, program.arguments, program.arrays, [*steps, *map(_print_step, program.steps)])


def _print_step(step: Statement | Abort | Repeat[Statement]) -> str:
    if isinstance(step, Repeat):
        return print_repeat(step, map(_print_step, step.body))
    return print_abort(step) if isinstance(step, Abort) else print_statement(step.map(spelled_out))


def print_repeat(loop: Repeat[object], body: Iterable[str]) -> str:
    span = f"{loop.turn.range.start}:{loop.turn.range.stop}"
    span = {Order.UP: span, Order.DOWN: f"reversed({span})", Order.ANY: f"any order({span})"}[loop.order]
    heading = f"again if {print_expr(loop.rerun_if)}" if loop.rerun_if else f"for {loop.turn.name} in {span}"
    return "\n".join([f"{heading} {{", *(textwrap.indent(text, "  ") for text in body), "}"])


def print_kernel(name: str, arguments: Sequence[str], arrays: Mapping[str, Array], steps: Iterable[str]) -> str:
    body = "\n".join([*map(_print_array, arrays.values()), "", *steps])
    return f"kernel {name}({', '.join(arguments)}) {{\n{textwrap.indent(body, '  ')}\n}}\n"


def _print_array(array: Array) -> str:
    text = f"{array.role.value} {type_name(array.type)}({', '.join(map(str, array.shape))}) {array.name}"
    return f"{text} strides ({', '.join(map(str, array.strides))})" if array.strides else text


def print_abort(abort: Abort) -> str:
    abort = abort.map(spelled_out)
    details = "; ".join(map(print_expr, abort.details))
    return f"abort at site {abort.site} if {print_expr(abort.condition)}, reporting [{details}]"
