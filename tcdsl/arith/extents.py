"""Whole numbers that a kernel may learn only when it is called.

    n = symbol("N", number=0, typical=128)
    rows = (n + 3) // 4                         a Size: a formula in symbols
    typical(rows), most(minimum(rows, 8))       ->  32, 8
    is_at_most(n, 4 * rows)                     ->  True, whatever N is

An *extent* is an int or a Size. A Size has no `<`, so whoever compares two extents has to say what is meant: a cost
model compares their `typical` values, and what must be right at every size asks `is_at_most`. `==` holds between equal
formulas only, and a Size counts as true, since it need not be 0.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tcdsl.arith.evaluate import INTEGER_OPERATORS
from tcdsl.arith.facts import Facts
from tcdsl.arith.intervals import INTEGERS, Interval, Order, of_operation
from tcdsl.arith.polynomials import Polynomial, extremum, polynomial
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr, Index, Unary, Var, rewrite, walk
from tcdsl.ir.types import Type

# The limit of a symbol. It leaves index arithmetic with steps of up to 4,096 exact: see `lower/specialise/wrapping.py`.
MAX_SIZE = 2**40
_LONGEST_REST = 1024

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Symbol(Var):
    """What a call passes: the `number`th of its run-time sizes. It occurs only inside a Size."""

    number: int
    least: int
    most: int
    typical: int  # the value that schedules are chosen for


@dataclass(frozen=True)
class TurnRange:
    start: Extent
    stop: Extent

    def text(self, is_reversed: bool) -> str:
        """As a loop is written."""
        return f"reversed({self.start}:{self.stop})" if is_reversed else f"{self.start}:{self.stop}"


@dataclass(frozen=True, eq=False)
class Turn(Symbol):
    """A loop's variable. No call passes it: the loop gives it each value in its range, and it means nothing outside."""

    range: TurnRange


@dataclass(frozen=True, eq=False, repr=False)
class Size(Expr):
    """A formula in symbols that is not constant. As an expression it is a leaf, the same at every point."""

    formula: Polynomial
    type = Type.INDEX

    def __add__(self, other: Extent) -> Extent:
        return _extent(self.formula + _formula(other)) if other else self

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __neg__(self) -> Extent:
        return Size(-self.formula)

    def __mul__(self, other: Extent) -> Extent:
        return self if other == 1 else _extent(self.formula * _formula(other))

    def __floordiv__(self, other: Extent) -> Extent:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _quotient(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return _extent(self.formula % _formula(other))

    def __rmod__(self, other: Extent) -> Extent:
        return _extent(_formula(other) % self.formula)

    __radd__, __rmul__ = __add__, __mul__

    @functools.cached_property
    def expr(self) -> Expr:
        """The formula as `+ - * / %`, `min` and `max` of symbols and constants. No divisor is ever 0."""
        return self.formula.expr

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(node for node in walk(self.expr) if isinstance(node, Symbol))

    @functools.cached_property
    def turns(self) -> tuple[Turn, ...]:
        """Those in the formula and in their ranges, the outermost first."""
        own = [symbol for symbol in self.symbols if isinstance(symbol, Turn)]
        outer = [turn for each in own for end in (each.range.start, each.range.stop) for turn in turns_in(end)]
        return tuple(dict.fromkeys([*outer, *own]))

    @functools.cached_property
    def limits(self) -> Interval:
        return self.fold(lambda value: (value, value), lambda s: (s.least, s.most), _limits)

    @functools.cached_property
    def typical(self) -> int:
        return self.at(lambda symbol: symbol.typical)

    def at(self, value_of: Callable[[Symbol], int]) -> int:
        return self.fold(int, value_of, lambda op, a, b: int(_OPERATIONS[op](a, b)))

    def fold(self, constant: Callable[[int], T], symbol: Callable[[Symbol], T], op: Callable[[str, T, T], T]) -> T:
        """Work the formula out on any kind of value. `op` gets one of `+ - * / %`, "min" and "max"."""
        done: dict[Expr, T] = {}
        for node in walk(self.expr):
            match node:
                case Const(value):
                    done[node] = constant(int(value))
                case Symbol():
                    done[node] = symbol(node)
                case Unary(_, operand):
                    done[node] = op("-", constant(0), done[operand])
                case Binary(name, left, right) | Call(name, (left, right)):
                    done[node] = op(name, done[left], done[right])
        return done[self.expr]

    @functools.cached_property
    def _text(self) -> str:
        from tcdsl.ir.tensor.printer import print_expr

        return print_expr(self.expr)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        """The same in every process, for the keys of caches."""
        return f"Size({self}, {[symbol.fields for symbol in self.symbols]})"


Extent: TypeAlias = int | Size
Range: TypeAlias = tuple[Extent, Extent]  # both ends included; it may be empty at some sizes

_OPERATIONS: dict[str, Callable[..., float]] = {**INTEGER_OPERATORS, "min": min, "max": max}


def symbol(name: str, number: int, typical: int, least: int = 0, most: int = MAX_SIZE) -> Size:
    """The names of one kernel's symbols differ."""
    return size_of(Symbol(name, number, least, most, typical))


def new_turn(name: str, start: Extent, stop: Extent) -> Turn:
    """The names of loops that are inside one another differ."""
    low = least(start)
    high = max(low, most(stop) - 1)
    middle = min(max((typical(start) + typical(stop)) // 2, low), high)
    return Turn(name, -1, low, high, middle, TurnRange(start, stop))


def turns_in(value: Extent) -> tuple[Turn, ...]:
    return () if isinstance(value, int) else value.turns


def with_turn(value: Extent, turn: Turn, given: Extent) -> Extent:
    """The value in one turn."""
    if turn not in turns_in(value):
        return value
    assert isinstance(value, Size)

    def combine(op: str, a: Extent, b: Extent) -> Extent:
        result: Extent = {**INTEGER_OPERATORS, "min": minimum, "max": maximum}[op](a, b)  # type: ignore[operator]
        return result

    return value.fold(lambda number: number, lambda each: given if each is turn else size_of(each), combine)


def over_turns(value: Extent, only: Container[Turn] | None = None) -> Range:
    """A range that holds the value in every turn, and depends on none. `only` keeps that to some inner loops."""
    if isinstance(value, int) or not any(only is None or turn in only for turn in value.turns):
        return value, value

    def of_symbol(each: Symbol) -> Range:
        if isinstance(each, Turn) and (only is None or each in only):
            return over_turns(each.range.start, only)[0], over_turns(each.range.stop, only)[1] - 1
        return size_of(each), size_of(each)

    return value.fold(lambda number: (number, number), of_symbol, lambda op, a, b: of_operation(op, [a, b], EXTENTS))


def widest(count: Extent) -> Extent:
    """Room for a count in any turn."""
    return maximum(over_turns(count)[1], 0) if turns_in(count) else count


def size_of(symbol: Symbol) -> Size:
    return Size(Polynomial.atom(symbol))


def _formula(value: Extent) -> Polynomial:
    return value.formula if isinstance(value, Size) else polynomial(value)


def _extent(formula: Polynomial) -> Extent:
    return Size(formula) if (constant := formula.constant) is None else constant


def _limits(op: str, a: Interval, b: Interval) -> Interval:
    return of_operation(op, [a, b], INTEGERS)


def _quotient(dividend: Extent, divisor: Extent) -> Extent:
    if divisor == 1:
        return dividend
    result = _extent(_formula(dividend) // _formula(divisor))
    return low if (low := least(result)) == most(result) else result


def typical(value: Extent) -> int:
    return value if isinstance(value, int) else value.typical


def has_a_square(extent: Extent) -> bool:
    """Whether a symbol is multiplied by itself."""
    Part = tuple[bool, frozenset[Symbol]]

    def combine(op: str, a: Part, b: Part) -> Part:
        return a[0] or b[0] or (op == "*" and not a[1].isdisjoint(b[1])), a[1] | b[1]

    if isinstance(extent, int):
        return False
    whole: Part = extent.fold(lambda _: (False, frozenset()), lambda symbol: (False, frozenset([symbol])), combine)
    return whole[0]


def typical_count(value: Extent) -> int:
    """A count to plan for. Other calls may have more than one, and a short rest may be of any length."""
    if isinstance(value, int):
        return value
    return max(2, value.typical, value.limits[1] // 2 if value.limits[1] <= _LONGEST_REST else 0)


def typical_volume(counts: Iterable[Extent]) -> int:
    return math.prod(map(typical_count, counts))


def least(value: Extent) -> int:
    return value if isinstance(value, int) else value.limits[0]


def most(value: Extent) -> int:
    return value if isinstance(value, int) else value.limits[1]


def offset_in(value: Extent) -> int:
    """The term without symbols: 1 for `N + 1`."""
    return value if isinstance(value, int) else value.formula.terms.get((), 0)


def common_factor(value: Extent) -> int:
    """A number that divides it at every size: 4 for `12*N + 8`."""
    return abs(value) if isinstance(value, int) else math.gcd(*value.formula.terms.values())


def is_nonnegative(value: Extent) -> bool:
    """True if it is so at every size; False says nothing."""
    return value >= 0 if isinstance(value, int) else _is_proved(value)


def is_at_most(a: Extent, b: Extent) -> bool:
    return is_nonnegative(b - a)


@functools.lru_cache(maxsize=8192)
def _is_proved(value: Size) -> bool:
    if value.limits[0] >= 0 or value.typical < 0 or (not value.turns and value.at(lambda symbol: symbol.least) < 0):
        return value.limits[0] >= 0
    loops = [Index(turn.name, _formula(turn.range.start).expr, _formula(turn.range.stop).expr) for turn in value.turns]
    nodes = walk(value.expr, *(end for loop in loops for end in (loop.start, loop.stop)))
    sizes = [node.name for node in nodes if isinstance(node, Symbol) and node.least >= 0]
    return Facts(sizes, (), loops).nonnegative(value.formula)


def minimum(*values: Extent) -> Extent:
    return _extreme("min", values)


def maximum(*values: Extent) -> Extent:
    return _extreme("max", values)


@functools.lru_cache(maxsize=8192)
def _extreme(function: str, values: tuple[Extent, ...]) -> Extent:
    """A number goes only if `limits` can do without it, so that `most(minimum(x, 8))` is never above 8."""
    sign = 1 if function == "min" else -1
    numbers = [value for value in values if isinstance(value, int)]
    if len(numbers) == len(values):
        return min(numbers) if sign > 0 else max(numbers)
    kept = list(dict.fromkeys([value for value in values if isinstance(value, Size)]))
    for size in list(kept):
        others: list[Extent] = [*kept, *numbers]
        if any(other is not size and is_nonnegative((size - other) * sign) for other in others):
            kept.remove(size)
    if numbers:
        best = min(numbers) if sign > 0 else max(numbers)
        if not kept:
            return best
        if all(most(size * sign) > best * sign for size in kept):
            return _extent(extremum(function, [*(size.formula for size in kept), polynomial(best)]))
    return _extent(extremum(function, [size.formula for size in kept]))


EXTENTS: Order[Extent] = Order(0, is_nonnegative, minimum, maximum, lambda end: (least(end), most(end)))


def product(factors: Iterable[Extent]) -> Extent:
    result: Extent = 1
    for factor in factors:
        result = result * factor
    return result


def volume(counts: Iterable[Extent]) -> Extent:
    """The points of a box. A side below 0 counts as 0."""
    return product(count if isinstance(count, int) else maximum(count, 0) for count in counts)


def pieces(length: Extent, size: Extent) -> Extent:
    """How many pieces of `size` cover `length`."""
    return (length + size - 1) // size


def limits(ends: Range) -> Interval:
    """Numbers around a range, at any size."""
    return least(ends[0]), most(ends[1])


def as_expr(value: Extent) -> Expr:
    return Const(value, Type.INDEX) if isinstance(value, int) else value


def as_extent(expr: Expr) -> Extent | None:
    """The value of index arithmetic that is the same at every point, if it is a single leaf."""
    if isinstance(expr, Const) and expr.type is Type.INDEX:
        return int(expr.value)
    return expr if isinstance(expr, Size) else None


def spelled_out(root: Expr) -> Expr:
    """With the formula in place of each Size."""
    return rewrite(root, lambda node: node.expr if isinstance(node, Size) else node)


def at_typical(root: Expr) -> Expr:
    return rewrite(root, lambda node: as_expr(node.typical) if isinstance(node, Size) else node)


def has_sizes(*roots: Expr) -> bool:
    return any(isinstance(node, Size) for node in walk(*roots))
