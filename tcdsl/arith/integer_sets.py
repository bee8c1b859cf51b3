"""Where in a box, or at which run-time sizes, a condition holds. This is the only module that uses islpy.

    first_point({"i": (0, 7), "k": (0, 2)}, i + k >= 8, ...)   ->  {"i": 6, "k": 2}
    holding_sizes({"i": (0, 7)}, i >= n, ...)                  ->  1 if n <= 7, and otherwise 0

A comparison that is not affine may go either way, so the answer can be UNKNOWN.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial, reduce

import islpy as isl

from tcdsl.arith.extents import Extent, Size, Symbol, maximum, minimum, size_of
from tcdsl.arith.size_formulas import is_true
from tcdsl.ir.tensor.nodes import COMPARISONS, Binary, Call, Cast, Const, Expr, Select, Unary, Var, walk
from tcdsl.ir.types import Type

# isl counts allocations and pivots. The second limit stops piecewise values from doubling at each node.
_MAX_OPERATIONS = 50_000
_MAX_PIECES = 64

_COMPARE = {"<": "lt_set", "<=": "le_set", ">": "gt_set", ">=": "ge_set", "==": "eq_set", "!=": "ne_set"}

# isl's tests give 0 or 1 here. Its remainders are of numbers that are not negative, or are only compared with 0.
_AST_OPERATIONS: dict[str, Callable[..., Extent]] = {
    **dict.fromkeys(("and_", "and_then", "min"), minimum),
    **dict.fromkeys(("or_", "or_else", "max"), maximum),
    **dict.fromkeys(("div", "fdiv_q", "pdiv_q"), operator.floordiv),
    **dict.fromkeys(("pdiv_r", "zdiv_r"), operator.mod),
    **dict.fromkeys(("cond", "select"), lambda test, a, b: test * a + (1 - test) * b),
    **{"minus": operator.neg, "add": operator.add, "sub": operator.sub, "mul": operator.mul},
    **{name.removesuffix("_set"): partial(is_true, op) for op, name in _COMPARE.items()},
}


class Answer(Enum):
    NOWHERE = "the condition holds at no point"
    UNKNOWN = "data, or something else that is not affine, decides"
    TOO_HARD = "isl ran out of operations"


def first_point(
    box: Mapping[str, tuple[int, int]], condition: Expr, may_wrap: Callable[[Expr], bool]
) -> dict[str, int] | Answer:
    """The least point, in the order of `box` (whose ends are included), where `condition` is sure to hold."""
    try:
        surely, possibly = _Translation(box, (), may_wrap).truth(condition)
        if possibly.is_empty():
            return Answer.NOWHERE
        if surely.is_empty():
            return Answer.UNKNOWN
        point = surely.lexmin().sample_point()
        return {name: point.get_coordinate_val(isl.dim_type.set, n).to_python() for n, name in enumerate(box)}
    except isl.Error:
        return Answer.TOO_HARD


def holding_sizes(
    box: Mapping[str, tuple[int, int]], condition: Expr, may_wrap: Callable[[Expr], bool]
) -> Extent | Answer:
    """A formula that is 1 at the run-time sizes where `condition` holds at some point, and 0 at the others."""
    symbols = list(dict.fromkeys(s for node in walk(condition) if isinstance(node, Size) for s in node.symbols))
    try:
        translation = _Translation(box, symbols, may_wrap)
        surely, possibly = translation.truth(condition)
        if possibly.is_empty():
            return Answer.NOWHERE
        if not surely.is_equal(possibly):
            return Answer.UNKNOWN
        return _formula(isl.AstBuild.from_context(translation.sizes).expr_from_set(surely.params()), symbols)
    except isl.Error:
        return Answer.TOO_HARD


def _formula(node: isl.AstExpr, symbols: Sequence[Symbol]) -> Extent:
    if node.get_type() == isl.ast_expr_type.int:
        return int(node.get_val().to_python())
    if node.get_type() == isl.ast_expr_type.id:
        return size_of(symbols[int(node.get_id().get_name()[1:])])
    operands = [_formula(node.get_op_arg(place), symbols) for place in range(node.get_op_n_arg())]
    return _AST_OPERATIONS[node.get_op_type().name](*operands)


class _Translation:
    def __init__(
        self, box: Mapping[str, tuple[int, int]], symbols: Sequence[Symbol], may_wrap: Callable[[Expr], bool]
    ) -> None:
        self._context = isl.Context()  # not the default one, which threads would share
        self._context.set_max_operations(_MAX_OPERATIONS)
        self._may_wrap = may_wrap
        space = isl.Space.set_alloc(self._context, len(symbols), len(box))
        for position in range(len(symbols)):
            space = space.set_dim_name(isl.dim_type.param, position, f"p{position}")
        self._universe = self._box = isl.Set.universe(space)
        self._nowhere = isl.Set.empty(space)
        self._values: dict[Expr, isl.PwAff] = {}
        self._truths: dict[Expr, tuple[isl.Set, isl.Set]] = {}  # where surely and where possibly true
        for position, symbol in enumerate(symbols):
            self._limit(symbol, isl.dim_type.param, position, symbol.least, symbol.most)
        self.sizes = self._box.params()
        for position, (name, limits) in enumerate(box.items()):
            self._limit(Var(name), isl.dim_type.set, position, *limits)

    def _limit(self, variable: Expr, kind: isl.dim_type, position: int, least: int, greatest: int) -> None:
        space = isl.LocalSpace.from_space(self._universe.get_space())
        value = self._values[variable] = isl.PwAff.var_on_domain(space, kind, position)
        self._box &= value.ge_set(self._constant(least)) & value.le_set(self._constant(greatest))

    def truth(self, condition: Expr) -> tuple[isl.Set, isl.Set]:
        for node in walk(condition):
            if node.type is Type.BOOL:
                self._truths[node] = self._truth(node)
            elif node.type.is_integer and node not in self._values:
                value = self._value(node)
                if value is not None and value.n_piece() <= _MAX_PIECES and not self._may_wrap(node):
                    self._values[node] = value
        return self._truths[condition]

    def _truth(self, node: Expr) -> tuple[isl.Set, isl.Set]:
        values, truths = self._values, self._truths
        match node:
            case Const(value):
                return (self._box, self._box) if value else (self._nowhere, self._nowhere)
            case Unary("!", operand):
                return self._not(truths[operand])
            case Binary("&&", left, right):
                return _combine(isl.Set.intersect, truths[left], truths[right])
            case Binary("||", left, right):
                return _combine(isl.Set.union, truths[left], truths[right])
            case Select(condition, then, otherwise):
                taken = _combine(isl.Set.intersect, truths[condition], truths[then])
                untaken = _combine(isl.Set.intersect, self._not(truths[condition]), truths[otherwise])
                return _combine(isl.Set.union, taken, untaken)
            case Binary(op, left, right) if op in COMPARISONS and left in values and right in values:
                holds = getattr(values[left], _COMPARE[op])(values[right]) & self._box
                return holds, holds
        return self._nowhere, self._box

    def _not(self, truth: tuple[isl.Set, isl.Set]) -> tuple[isl.Set, isl.Set]:
        surely, possibly = truth
        outside = self._box.subtract(possibly)
        return outside, outside if surely is possibly else self._box.subtract(surely)

    def _value(self, node: Expr) -> isl.PwAff | None:
        values = self._values
        match node:
            case Const(value):
                return self._constant(int(value))
            case Size():
                for part in walk(node.expr):
                    if (
                        part not in values
                        and (exact := self._value(part)) is not None
                        and exact.n_piece() <= _MAX_PIECES
                    ):
                        values[part] = exact
                return values.get(node.expr)
            case Cast(operand) if operand.type is Type.BOOL:
                return self._choice(operand, self._constant(1), self._constant(0))
            case Select(condition, then, otherwise) if then in values and otherwise in values:
                return self._choice(condition, values[then], values[otherwise])
            case _ if not all(operand in values for operand in node.operands):
                return None
            case Cast(operand):
                return values[operand]
            case Unary("-", operand):
                return values[operand].neg()
            case Binary("+", left, right):
                return values[left].add(values[right])
            case Binary("-", left, right):
                return values[left].sub(values[right])
            case Binary("*", Const(factor), operand) | Binary("*", operand, Const(factor)):
                return values[operand].scale_val(self._number(int(factor)))
            case Binary("/" | "%" as op, left, Const(divisor)):
                dividend = values[left] if divisor > 0 else values[left].neg()
                quotient = dividend.scale_down_val(self._number(abs(int(divisor)))).floor()
                return quotient if op == "/" else values[left].sub(quotient.scale_val(self._number(int(divisor))))
            case Call("min" | "max" as function, arguments):
                return reduce(getattr(isl.PwAff, function), [values[argument] for argument in arguments])
            case Call("abs", (argument,)):
                return values[argument].max(values[argument].neg())
            case Call("sign", (argument,)):
                return values[argument].min(self._constant(1)).max(self._constant(-1))
        return None

    def _choice(self, condition: Expr, then: isl.PwAff, otherwise: isl.PwAff) -> isl.PwAff | None:
        surely, possibly = self._truths[condition]
        if surely is not possibly:
            return None
        return then.intersect_domain(surely).union_add(otherwise.subtract_domain(surely))

    def _number(self, value: int) -> isl.Val:
        return isl.Val.read_from_str(self._context, str(value))

    def _constant(self, value: int) -> isl.PwAff:
        return isl.PwAff.val_on_domain(self._universe, self._number(value))


def _combine(
    operation: Callable[[isl.Set, isl.Set], isl.Set],
    left: tuple[isl.Set, isl.Set],
    right: tuple[isl.Set, isl.Set],
) -> tuple[isl.Set, isl.Set]:
    """A decided condition is the same set twice, and stays so."""
    surely = operation(left[0], right[0])
    is_decided = left[0] is left[1] and right[0] is right[1]
    return surely, surely if is_decided else operation(left[1], right[1])
