"""Which values a store, or an argument of a call, converts without being asked.

check_conversion(scope, node, FLOAT32, "Y", INT32)   ->   SourceError: float to integer needs a cast
"""

from __future__ import annotations

from tcdsl.check.complexes import refuse_real_target
from tcdsl.check.scope import Scope
from tcdsl.ir.tensor.nodes import Const, Expr
from tcdsl.ir.tensor.printer import type_name
from tcdsl.ir.types import Type
from tcdsl.parser import syntax


def describe_type(type: Type) -> str:
    return {Type.INDEX: "an integer", Type.REAL: "a float", Type.COMPLEX: "complex"}.get(type, type.value)


def check_conversion(scope: Scope, node: syntax.Node, source: Type, name: str, type: Type) -> None:
    """`num` may yet turn out to be an integer, so it is judged only once it is bound."""
    refuse_real_target(scope, node, source, name, type)
    if source.is_float and source is not Type.NUM and type.is_integer:
        message = f"{name} is declared {type.value}, but this is {describe_type(source)}"
        raise scope.error(node, message, f"float to integer needs a cast: {type_name(type)}(...)")


def check_argument(scope: Scope, node: syntax.Node, value: Expr, name: str, type: Type) -> None:
    check_conversion(scope, node, value.type, name, type)
    if isinstance(value, Const) and type.is_integer and not type.limits[0] <= value.value <= type.limits[1]:
        raise scope.error(node, f"{name} is {type.value}, which cannot hold {value.value}", "use a wider type")
