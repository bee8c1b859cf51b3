"""What cannot be done with complex numbers.

max(Z(i), 0)   ->   SourceError: max does not take complex numbers, and this is complex64

A def that uses `num` is judged again for each type that `num` takes.
"""

from __future__ import annotations

from tcdsl.check.scope import Scope, ScopeEntry
from tcdsl.ir.tensor.builtins import ON_COMPLEX
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Reduction, Unary
from tcdsl.ir.tensor.printer import type_name
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.support.errors import SourceError

_TAKE_A_PART = "take real(...), imag(...) or abs(...) first"


def refuse_misuse(scope: Scope, value: Expr, node: syntax.Node) -> None:
    """Looks only at the outermost operation of `value`."""
    found = next((operand.type for operand in value.operands if operand.type.is_complex), None)
    if found is None:
        return
    match value:
        case Binary("<" | "<=" | ">" | ">=" as op):
            raise _error(scope, node, f"`{op}` needs an order, which complex numbers lack", found, _TAKE_A_PART)
        case Binary("%"):
            raise _error(scope, node, "`%` does not take complex numbers", found, _TAKE_A_PART)
        case Cast(_, type) if not _may_be_complex(type):
            message = f"a cast to {type_name(type)} would drop the imaginary part"
            raise _error(scope, node, message, found, _TAKE_A_PART)
        case Call("complex"):
            raise _error(scope, node, "complex takes two real parts", found, "for complex parts, write a + 1j * b")
        case Call(function) if function not in ON_COMPLEX:
            hint = f"{_TAKE_A_PART}. The builtins for complex numbers are {', '.join(ON_COMPLEX)}"
            raise _error(scope, node, f"{function} does not take complex numbers", found, hint)


def refuse_ordering(
    scope: Scope, node: syntax.Assignment, reduction: Reduction | None, value: Expr, target: ScopeEntry | None
) -> None:
    if reduction in (None, Reduction.SUM, Reduction.PRODUCT):
        return
    problem = (
        "does not take complex numbers"
        if reduction is Reduction.LOGSUMEXP
        else "needs an order, which complex numbers lack"
    )
    if value.type.is_complex:
        raise _error(scope, node.value, f"`{node.op}` {problem}", value.type, _TAKE_A_PART)
    if target and target.type.is_complex:
        raise _error(scope, node.target, f"`{node.op}` {problem}", target.type, "reduce into a real tensor")


def refuse_real_target(scope: Scope, node: syntax.Node, source: Type, name: str, type: Type) -> None:
    if source.is_complex and not _may_be_complex(type):
        hint = f"declare it {type_name(type.complex if type.is_float else Type.COMPLEX64)}, or {_TAKE_A_PART}"
        raise _error(scope, node, f"{name} is declared {type.value}, so it cannot hold an imaginary part", source, hint)


def complex_literal(value: Expr) -> complex | None:
    """The value of `2j`, `-2j` or `1 - 2j`."""
    match value:
        case Call("complex", (Const(real), Const(imag))):
            return complex(real, imag)
        case Unary("-", Call() as operand) if (number := complex_literal(operand)) is not None:
            return 0 - number
        case Binary("+" | "-" as op, Const(real), Call() as operand) if (
            number := complex_literal(operand)
        ) is not None:
            return real + number if op == "+" else real - number
    return None


def _may_be_complex(type: Type) -> bool:
    return type.is_complex or type.is_generic


def _error(scope: Scope, node: syntax.Node, message: str, found: Type, hint: str) -> SourceError:
    note = f"this is {found.value}"
    if scope.num and scope.num is not Type.NUM:
        note += f", and num is {scope.num.value} in this call"
    return SourceError(message, scope.file.span(node), note, hint)
