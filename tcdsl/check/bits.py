"""The bit operators: which operands they take, and the plainer expression that the later stages see where there is one.

i >> 1                 ->   i / 2, so that X(i >> 1) gives i a range
(j <= i) & (j > 0)     ->   j <= i && j > 0, so that both can become loop bounds
~x                     ->   -x - 1
"""

from __future__ import annotations

from tcdsl.arith import fold
from tcdsl.arith.bits import as_arithmetic
from tcdsl.check.conversions import describe_type
from tcdsl.check.scope import Scope
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import BITWISE, Binary, Const, Expr, divisions, reads
from tcdsl.ir.types import Type
from tcdsl.parser import syntax

_AS_CONNECTIVE = {"&": "&&", "|": "||"}
_FOR_FLOATS = {
    "^": "write pow(x, y) for a power",
    **{op: f"to join comparisons, write `{connective}`, or bracket each" for op, connective in _AS_CONNECTIVE.items()},
    **dict.fromkeys(("<<", ">>"), "multiply or divide by exp2(n), or convert it with int(...)"),
}


def check_operand(scope: Scope, op: str, node: syntax.Node, value: Expr) -> None:
    """`num` may yet turn out to be an integer, so it is judged only once it is bound."""
    type = value.type
    if type.is_integer or type is Type.NUM or (type is Type.BOOL and op in BITWISE):
        return
    if type is Type.BOOL:
        hint = "write `!` for the opposite of a condition" if op == "~" else "convert it with int(...)"
    else:
        hint = _FOR_FLOATS.get(op, "convert it with int(...)")
    raise scope.error(
        node, f"`{op}` takes integers{' or bools' * (op in BITWISE)}, but this is {describe_type(type)}", hint
    )


def combined(op: str, left: Expr, right: Expr) -> Expr:
    node = build.binary(op, left, right)
    if node.type is Type.BOOL:  # `&&` would skip a read or a division on its right
        is_total = not reads(right) and not divisions(right)
        return build.binary(_AS_CONNECTIVE[op], left, right) if op in _AS_CONNECTIVE and is_total else node
    if node.type is not Type.INDEX:
        return node
    # As a literal, `1 << 40` widens the type that it meets.
    folded = fold.folded(node)
    return folded if isinstance(folded, Const) else as_arithmetic(op, left, right) or node


def inverted(value: Expr) -> Expr:
    if isinstance(value, Const) and value.type is Type.INDEX:
        return build.const(~int(value.value))
    negated = build.unary("-", value)
    return Binary("-", negated, build.ONE, negated.type)


def warn_of_precedence(scope: Scope, node: syntax.Compare) -> None:
    for middle in node.operands[1:-1]:
        if isinstance(middle, syntax.Chain) and (connective := _AS_CONNECTIVE.get(op := middle.ops[0])):
            hint = f"write `{connective}` to join two comparisons, or put this in brackets if it is meant"
            scope.warn(f"`{op}` binds more tightly than the comparisons around it", scope.file.span(middle), hint)
