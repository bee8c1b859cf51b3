"""Checks the rules that `program.py` lists. Nests keep the same rules for their expressions.

verify_concrete(a program that adds an int to a float)   ->   CompilerBug("f: + gives float32 from float32 and int32")
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from tcdsl.ir.concrete.program import Abort, Array, Concrete, leaves
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.nodes import (
    CONNECTIVES,
    Binary,
    Call,
    Const,
    Expr,
    Padded,
    Read,
    Select,
    Statement,
    Unary,
    Var,
    reads,
    walk,
)
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

_OF_PASSES = ("muladd", "low_exp", "bit", "common_bits", "bit_count", "only_where")  # functions that the language lacks


def verify_concrete(program: Concrete) -> None:
    for step in leaves(program.steps):
        for fault in abort_faults(step) if isinstance(step, Abort) else _statement_faults(step, program.arrays):
            raise CompilerBug(f"{program.name}: {fault}")


def abort_faults(abort: Abort) -> Iterator[str]:
    if abort.condition.type is not Type.BOOL or any(detail.type is not Type.INDEX for detail in abort.details):
        yield "an abort has a condition that is not bool, or details that are not indices"
    yield from expression_faults(abort.inputs, ())


def _statement_faults(statement: Statement, arrays: Mapping[str, Array]) -> Iterator[str]:
    roots = statement.expressions
    if any(part.type is not Type.INDEX for part in (*statement.subscripts, *statement.bounds)):
        yield f"a subscript or bound of {statement.target} is not an index"
    if any(guard.type is not Type.BOOL for guard in statement.guards):
        yield f"a guard of {statement.target} is not bool"
    if statement.reduction and statement.value.type.bits < 32:
        yield f"{statement.target} is accumulated in {statement.value.type.value}"
    yield from expression_faults(roots, [index.name for index in statement.indices])
    for read in reads(*roots):
        yield from access_faults(read, arrays)


def access_faults(read: Read | Padded, readable: Mapping[str, Array]) -> Iterator[str]:
    if (array := readable.get(read.tensor)) is None:
        yield f"{read.tensor} is read before it is written"
    elif len(read.subscripts) != len(array.shape) or any(s.type is not Type.INDEX for s in read.subscripts):
        yield f"{array.name} has rank {len(array.shape)}, but {len(read.subscripts)} subscripts or one of another type"
    elif (read.element if isinstance(read, Padded) else read.type) is not array.type:
        yield f"{array.name} is read as another type than {array.type.value}"


def expression_faults(roots: Sequence[Expr], indices: Collection[str], may_be_narrow: bool = False) -> Iterator[str]:
    """`may_be_narrow` allows arithmetic in integers of under 32 bits."""
    for node in walk(*roots):
        if node.type.is_generic or node.type is Type.REAL:
            yield f"the type {node.type.value} is left"
        match node:
            case Var(name) if name not in indices:
                yield f"{name} has no extent"
            case Const(value, type) if value.__class__ is not (
                float if type.is_float else bool if type is Type.BOOL else int
            ):
                yield f"{value!r} is no constant of {type.value}"
            case Padded(tensor, _, _, default, type) if default.type is not type:
                yield f"the padding of {tensor} is not converted"
            case Select(condition, a, b, type) if (condition.type, a.type, b.type) != (Type.BOOL, type, type):
                yield "a choice has a condition that is not bool, or arms of other types"
            case Call(function) if function not in BUILTINS and function not in _OF_PASSES:
                yield f"there is no builtin {function}"
            case Unary(op) | Binary(op) | Call(op) if not _is_well_typed(op, node, may_be_narrow):
                yield f"{op} gives {node.type.value} from {' and '.join(part.type.value for part in node.operands)}"


def _is_well_typed(op: str, node: Expr, may_be_narrow: bool) -> bool:
    type, *others = {operand.type for operand in node.operands}
    is_computed_in = type.bits >= 32 or (may_be_narrow and type.is_integer)
    is_allowed = type is Type.BOOL if op in ("!", *CONNECTIVES) else is_computed_in and op != "detach"
    return is_allowed and not others and node.type in ((Type.FLOAT32,) if op == "random" else (type, Type.BOOL))
