"""A def's formulas over sizes, where some of those are run-time ones.

    def f(float(N) X, float(K) W) -> (Y) { Y(i) +=! X(i + k) * W(k) }       with sizes = {"N": n, "K": 3}

    extents_of(f.tensors["Y"], sizes)   ->  (n - 2,)
    size_conditions(f, sizes)           ->  [n - 2], which must be 0 or more, as `check_sizes` demands of numbers

A test becomes 0 or 1 by way of min and max, so every result is an extent and its users need nothing but arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set

from tcdsl.arith.extents import Extent, Size, is_nonnegative, least, maximum, minimum, most, product
from tcdsl.arith.overflow import may_wrap
from tcdsl.arith.sizes import MAX_BYTES, all_tensors, evaluate, sizes_to_solve, static_divisors
from tcdsl.ir.tensor.bodies import in_their_loops, loops_in, over_all_turns
from tcdsl.ir.tensor.nodes import (
    BIT_OPERATORS,
    COMPARISONS,
    Binary,
    Call,
    Def,
    Expr,
    Parameter,
    Select,
    Tensor,
    Unary,
    Var,
    reads,
    variables,
    walk,
)
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

Sizes = Mapping[str, Extent]  # of each size name and static scalar

_GREATEST = 2**62  # of a sum or a product. It leaves a margin room in 64 bits, where exported code works that out


def extents_of(tensor: Tensor | Parameter, sizes: Sizes) -> tuple[Extent, ...]:
    return tuple(extent_of(dim, sizes) for dim in tensor.shape)


def extent_of(expr: Expr, sizes: Sizes) -> Extent:
    """No name in `unsupported_sizes` may be a run-time one. A true test is 1."""
    if isinstance(expr, Var):
        return sizes[expr.name]
    return _Formula(sizes).value(expr)


def size_conditions(definition: Def, sizes: Sizes) -> list[Size]:
    """Formulas that are all 0 or more only where `check_sizes` passes. What is known already is left to that."""
    return [size for size in size_margins(definition, sizes) if isinstance(size, Size) and not is_nonnegative(size)]


def size_margins(definition: Def, sizes: Sizes) -> list[Extent]:
    """`size_conditions`, with those that are known."""
    formula = _Formula(sizes)
    found = [sizes[name] - 1 for name in static_divisors(definition)]
    found += [formula.value(requirement.condition) - 1 for requirement in definition.requirements]
    for tensor in all_tensors(definition):
        shape = [formula.value(dim) for dim in tensor.shape]
        found += [*shape, MAX_BYTES // tensor.type.bytes - product(maximum(extent, 1) for extent in shape)]
    found += [is_true("!=", formula.value(size.factor), 0) - 1 for size in sizes_to_solve(definition)]
    for loop in loops_in(definition.body):
        for bound in (loop.index.start, loop.index.stop):
            if is_size_formula(bound, sizes):
                formula.value(bound)
    found += [zero_divisor * -1 for zero_divisor in formula.zero_divisors]
    # A kernel works out its ranges in 64 bits, and its caller the memory for them in Python's integers.
    for bound in (bound for statement in definition.statements for bound in statement.bounds):
        if is_size_formula(bound, sizes) and not is_size_formula(bound, formula.numbers):
            formula.value(bound)
    found += [_GREATEST - maximum(value, -value) for value in formula.large]
    return list(dict.fromkeys(found))


def unsupported_sizes(definition: Def) -> dict[str, Expr]:
    """The names that cannot be run-time sizes, each with a formula that is more than plain integer arithmetic."""
    names = {*variables(*(dim for p in definition.parameters for dim in p.shape))}
    names |= {p.name for p in definition.parameters if p.static}
    return {
        name: root
        for root in _size_formulas(definition, names)
        for node in walk(root)
        if not _is_plain(node) or (node is root and may_wrap(root))
        for name in variables(node)
        if name in names
    }


def _size_formulas(definition: Def, names: set[str]) -> Iterator[Expr]:
    yield from (dim for tensor in all_tensors(definition) for dim in tensor.shape)
    yield from (requirement.condition for requirement in definition.requirements)
    for statement, loops in in_their_loops(definition.body):
        known = names | {loop.index.name for loop in loops}
        yield from (bound for bound in over_all_turns(statement, loops).bounds if is_size_formula(bound, known))


def is_size_formula(expr: Expr, names: Mapping[str, Extent] | set[str]) -> bool:
    """Whether it is the same at every point."""
    return all(name in names for name in variables(expr)) and not reads(expr)


def is_extent_formula(expr: Expr, sizes: Sizes) -> bool:
    """Whether `extent_of` takes it. A loop's variable is a run-time size even in `int(sqrt(t))`."""
    varying = {name for name, value in sizes.items() if isinstance(value, Size)}
    return is_size_formula(expr, sizes) and not intricate_parts(expr, varying)


def intricate_parts(root: Expr, names: Set[str]) -> list[Expr]:
    """The nodes that do more than plain integer arithmetic with some of the names."""
    return [node for node in walk(root) if not _is_plain(node) and not names.isdisjoint(variables(node))]


def _is_plain(node: Expr) -> bool:
    is_known = not isinstance(node, Call) or node.function in ("min", "max", "abs", "sign")
    is_known &= not isinstance(node, Binary) or node.op not in BIT_OPERATORS
    is_compared = not isinstance(node, Binary) or node.op not in COMPARISONS or node.left.type is node.right.type
    is_operation = isinstance(node, Unary | Binary | Select | Call) or not node.operands
    return (
        is_operation
        and is_known
        and is_compared
        and all(x.type in (Type.INDEX, Type.BOOL) for x in (node, *node.operands))
    )


def is_true(op: str, left: Extent, right: Extent) -> Extent:
    """1 where the comparison holds, and 0 elsewhere."""
    if op in ("==", "!="):
        differs = minimum(maximum(left - right, right - left), 1)
        return 1 - differs if op == "==" else differs
    margin = (left - right if op[0] == ">" else right - left) + ("=" in op)
    return minimum(maximum(margin, 0), 1)


def divided(op: str, dividend: Extent, divisor: Extent) -> Extent:
    """`/` or `%`, with any result for a divisor of 0."""
    if least(divisor) == 0:
        divisor = maximum(divisor, 1)
    elif least(divisor) < 0 <= most(divisor):
        divisor += is_true("==", divisor, 0)
    return dividend // divisor if op == "/" else dividend % divisor


class _Formula:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.numbers = {name: value for name, value in sizes.items() if isinstance(value, int)}
        self.zero_divisors: list[Extent] = []  # each is 1 where a division that is evaluated has one
        self.large: list[Extent] = []  # the sums and products that may pass _GREATEST
        self._values: dict[tuple[Expr, Extent], Extent] = {}

    def value(self, node: Expr, is_reached: Extent = 1) -> Extent:
        if is_reached == 0:
            return 0
        if (node, is_reached) not in self._values:
            self._values[node, is_reached] = self._compute(node, is_reached)
        return self._values[node, is_reached]

    def _compute(self, node: Expr, is_reached: Extent) -> Extent:
        divides = any(isinstance(part, Binary) and part.op in "/%" for part in walk(node))
        is_known = all(name in self.numbers for name in variables(node))
        if is_known and (is_reached == 1 or not divides or not _is_plain(node)):
            return int(evaluate(node, self.numbers))
        is_reached = is_reached if divides else 1
        match node:
            case Var(name):
                return self.sizes[name]
            case Select(condition, then, otherwise):
                test = self.value(condition, is_reached)
                taken = test * self.value(then, minimum(is_reached, test))
                return taken + (1 - test) * self.value(otherwise, minimum(is_reached, 1 - test))
            case Binary("&&", left, right):
                test = self.value(left, is_reached)
                return minimum(test, self.value(right, minimum(is_reached, test)))
            case Binary("||", left, right):
                test = self.value(left, is_reached)
                return maximum(test, self.value(right, minimum(is_reached, 1 - test)))
        match node, [self.value(operand, is_reached) for operand in node.operands]:
            case Unary(op), [a]:
                return 1 - a if op == "!" else -a
            case Binary("+" | "-" | "*" as op), [a, b]:
                result = a * b if op == "*" else a + b if op == "+" else a - b
                if max(-least(result), most(result)) > _GREATEST:
                    self.large.append(result)
                return result
            case Binary("/" | "%" as op), [a, b]:
                self.zero_divisors.append(minimum(is_reached, is_true("==", b, 0)))
                return divided(op, a, b)
            case Binary(op), [a, b]:
                return is_true(op, a, b)
            case Call("min" | "max" as function), arguments:
                return minimum(*arguments) if function == "min" else maximum(*arguments)
            case Call("abs"), [a]:
                return maximum(a, -a)
            case Call("sign"), [a]:
                return minimum(maximum(a, -1), 1)
        raise CompilerBug(f"a run-time size is used in a {node.__class__.__name__}")
