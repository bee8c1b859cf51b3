"""A Concrete program as text for people, which `emit("ir")` shows. It is not meant to be parsed.

kernel double(X, Y) {
  input float(8) X strides (1)
  output float(8) Y strides (1)

  Y(i) = X(i) * float(2.0) where i in 0:8
}
"""

from __future__ import annotations

import textwrap

from tcdsl.ir.tensor.concrete import Abort, Array, Concrete
from tcdsl.ir.tensor.nodes import Statement
from tcdsl.ir.tensor.printer import print_expr, print_statement, type_name


def print_concrete(program: Concrete) -> str:
    arrays = "\n".join(map(_print_array, program.arrays.values()))
    steps = "\n".join(map(_print_step, program.steps))
    body = textwrap.indent(f"{arrays}\n\n{steps}", "  ")
    return f"kernel {program.name}({', '.join(program.arguments)}) {{\n{body}\n}}\n"


def _print_array(array: Array) -> str:
    text = f"{array.role.value} {type_name(array.type)}({', '.join(map(str, array.shape))}) {array.name}"
    return f"{text} strides ({', '.join(map(str, array.strides))})" if array.strides else text


def _print_step(step: Statement | Abort) -> str:
    if isinstance(step, Statement):
        return print_statement(step)
    details = "; ".join(map(print_expr, step.details))
    return f"abort at site {step.site} if {print_expr(step.condition)}, reporting [{details}]"
