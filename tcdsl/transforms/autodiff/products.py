"""The slope of a product along each factor, which is the product of the others, in linear time.

Y *=! X(k)   ->   Y_rest / X(k), times the factors that are set apart

Dividing by a factor is quick, but fails at 0 and infinity, and by a small one it cancels in the next derivative.
So the few factors that are the worst to divide by are set apart and multiplied out. The formula is an identity
near the present values, which makes its own derivatives right too. A short product is multiplied out whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tcdsl.arith.logic import FALSE, TRUE, all_of, any_of, negation, split_guards
from tcdsl.arith.polynomials import polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor.build import ONE, ZERO, binary, call, cast, const, select
from tcdsl.ir.tensor.nodes import Const, Expr, Index, Reduction, Statement, Var, variables
from tcdsl.ir.tensor.renaming import rename_statement
from tcdsl.ir.types import Type
from tcdsl.transforms.autodiff.arithmetic import choose, compare, multiply, negate, real
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.steps import storing, with_indices_used
from tcdsl.transforms.ragged import is_ragged

# Each takes a pass over the factors. More zeros than this make every derivative 0 up to this order.
_APART = 4
_SHORT = 32  # factors: at 16, multiplying out the others for each takes a quarter of the time of those passes
_SMALL = const(0.25)  # dividing by a larger factor loses at most two bits in the next derivative
_ZERO_RANK = 1100  # above -log2 of any other double
_POSITION_BITS = 48
_RAGGED_EXTENT = 2**28 + 1  # stands for that of a further range from data: odd, so no step of another index is lost
_INFINITY, _NAN = const(math.inf), const(math.nan)
_GREATEST_LOG = const(709)  # of a double
_LEAST_PRODUCT = const(1e-290)  # a smaller one may have been subnormal on the way


def other_factors(statement: Statement, draft: Draft) -> Expr:
    """The product of all the factors but the one at hand, in double precision. The sizes choose between two ways."""
    is_short = _is_short(statement, draft)
    if is_short is TRUE:
        return _multiplied_out(statement, draft)
    if is_short is FALSE:
        return _divided_out(statement, draft)
    short, long = (replace(statement, guards=(test, *statement.guards)) for test in (is_short, negation(is_short)))
    return select(is_short, _multiplied_out(short, draft), _divided_out(long, draft))


def _reduced(statement: Statement) -> list[Index]:
    """The indices that can differ between two factors of one element."""
    found: dict[str, Index] = {}
    for index in statement.indices:
        if Var(index.name) not in statement.subscripts or found.keys() & set(variables(index.start, index.stop)):
            found[index.name] = index
    return list(found.values())


def _is_short(statement: Statement, draft: Draft) -> Expr:
    """A condition on sizes under which no element has more than _SHORT factors."""
    if is_ragged(statement):
        return FALSE
    facts = draft.facts.over(statement.indices)
    extents = [polynomial(index.stop) - polynomial(index.start) for index in _reduced(statement)]
    count = polynomial(1)
    for extent in extents:
        span = ends(extent, statement.indices, draft.facts)
        if span is None:
            return FALSE
        count *= draft.facts.maximum(span[1], polynomial(0))
    is_short = compare("<=", count.expr, const(_SHORT))
    if isinstance(is_short, Const):
        return is_short
    # The products of a derivative have had this choice made for them.
    if all(facts.nonnegative(-extent + _SHORT) for extent in extents):
        return TRUE
    return FALSE if negation(is_short) in split_guards(*statement.guards) else is_short


def _multiplied_out(statement: Statement, draft: Draft) -> Expr:
    """At each point, the product over the other points that reach the same element."""
    taken = {index.name for index in statement.indices}
    twins: dict[str, str] = {}
    for index in _reduced(statement):
        twins[index.name] = draft.index_name(index.name, {*taken, *twins.values()})
    inner = rename_statement(statement, indices=twins)
    differs = any_of(binary("!=", Var(twin), Var(name)) for name, twin in twins.items())
    subscripts = zip(inner.subscripts, statement.subscripts, strict=True)
    same_element = [binary("==", a, b) for a, b in subscripts if a is not b]
    # Where the product is long these points are all skipped, but the next derivative has an element for each.
    capped = (
        replace(index, stop=draft.facts.minimum(polynomial(index.stop), polynomial(index.start) + _SHORT).expr)
        for index in inner.indices
        if index.name not in taken
    )
    others = draft.per_point(f"{statement.target}_others", statement.value.type.double, statement)
    pairs = replace(
        inner,
        target=others.tensor,
        subscripts=others.subscripts,
        reset=True,
        indices=(*statement.indices, *capped),
        guards=(all_of([*statement.guards, differs, *inner.guards, *same_element]),),
    )
    draft.statements.append(pairs)
    return others


def _divided_out(statement: Statement, draft: Draft) -> Expr:
    product, left = _Product(statement, draft), statement.subscripts
    apart: list[Expr] = [draft.read(product.apart, (*left, const(slot))) for slot in range(_APART)]
    head, tail = draft.read(product.head, left), draft.read(product.tail, left)
    divided = multiply(binary("/", multiply(head, apart[0]), statement.value), reduce(multiply, [tail, *apart[1:]]))
    is_in = [binary("==", product.key, draft.read(name, left)) for name in product.keys]
    of_apart = _chosen(is_in, [draft.read(product.without, (*left, const(slot))) for slot in range(_APART)])
    worst = call("detach", select(is_in[0], apart[1], apart[0]))  # of the others: a NaN, an infinity, or else 0
    has_zero = binary(
        ">", real(draft.read(product.zeros, left)), select(binary("==", statement.value, ZERO), ONE, ZERO)
    )
    scale = select(product.vanishes(left), ONE, select(has_zero, ZERO, _sign(statement.value)))
    extreme = multiply(multiply(head, scale), call("abs", worst))
    is_extreme = any_of([product.vanishes(left), product.is_crowded(left)])
    return select(is_extreme, extreme, select(product.is_in_rest, divided, of_apart))


def _sign(value: Expr) -> Expr:
    if value.type.is_complex:
        return _NAN  # it is needed only beside infinities, whose complex products have no direction
    return select(binary("<", value, ZERO), negate(ONE), ONE)


def _change_of(value: Expr) -> Expr:
    """0, with the slopes of `value`."""
    return binary("-", value, call("detach", value))


def _chosen(conditions: Sequence[Expr], values: Sequence[Expr]) -> Expr:
    """The value of the first condition that holds. The last one is taken to."""
    return values[0] if len(values) == 1 else select(conditions[0], values[0], _chosen(conditions[1:], values[1:]))


def _key(factor: Expr, position: Expr) -> Expr:
    size = call("abs", factor)
    is_finite = binary("<", size, _INFINITY)
    smallness = call("min", negate(call("log2", size)), const(_ZERO_RANK))
    beyond = select(call("isnan", factor), const(_ZERO_RANK + 2), const(_ZERO_RANK + 1))
    rank = cast(Type.INT64, cast(Type.INT32, select(is_finite, smallness, beyond)))
    own = binary("+", binary("*", rank, const(2**_POSITION_BITS)), position)
    return select(all_of([binary("<=", _SMALL, size), is_finite]), ZERO, own)


def _ragged_position(statement: Statement, draft: Draft) -> Expr:
    """A number that tells the factors of one element apart. Only one index can do without an extent."""
    reduced = _reduced(statement)
    spans = {index.name: ends(polynomial(Var(index.name)), statement.indices, draft.facts) for index in reduced}
    unbounded = [index.name for index in reduced if spans[index.name] is None]
    position: Expr = cast(Type.INT64, Var(unbounded[0]) if unbounded else ZERO)
    for name, span in spans.items():
        if name not in unbounded[:1]:
            extent = const(_RAGGED_EXTENT) if span is None else (span[1] - span[0] + 1).expr
            position = binary("+", binary("*", position, extent), Var(name))
    return binary("%", position, const(2**_POSITION_BITS))


class _Product:
    """The helper tensors of a long product, which are written as it is made."""

    def __init__(self, statement: Statement, draft: Draft) -> None:
        self._statement, self._draft = statement, draft
        self._whole = draft.everywhere(statement.target, statement.subscripts)
        taken = [index.name for index in (*statement.indices, *self._whole.indices)]
        self._slot = Var(draft.index_name("slot", taken))
        value = statement.value
        self._type = value.type.double
        self._factor = value if value.type is self._type else cast(self._type, value)
        is_zero = binary("==", statement.value, ZERO)
        one = binary("+", self._factor, ONE)  # so that the count has a slope along each zero
        self.zeros = self._write("zeros", self._type, statement, Reduction.SUM, one, is_zero)
        self.key = self._write_key()
        self.keys: list[str] = []  # of the factors that are set apart, the greatest first; not positive if absent
        for slot in range(_APART):
            below = [binary("<", self.key, draft.read(name, statement.subscripts)) for name in self.keys[-1:]]
            self.keys.append(self._write(f"key{slot}", Type.INT64, statement, Reduction.MAX, self.key, *below))
        self.is_in_rest = binary("<", self.key, call("max", draft.read(self.keys[-1], statement.subscripts), ONE))
        self.apart = self._write_apart()
        self._log = self._write_log()
        self.head, self.tail = self._write_rest()
        self.without = self._write_without()

    def vanishes(self, at: Sequence[Expr]) -> Expr:
        return binary(">", real(self._draft.read(self.zeros, at)), const(_APART))

    def is_crowded(self, at: Sequence[Expr]) -> Expr:
        """Whether the zeros, infinities and NaNs are too many to set apart, though the zeros alone are not."""
        return negation(binary("<", real(self._draft.read(self._log, at)), _INFINITY))

    def _write(self, role: str, type: Type, domain: Statement, how: Reduction | None, value: Expr, *when: Expr) -> str:
        """A tensor in the product's shape, and then the slots if `domain` has them."""
        target = self._draft.tensors[self._statement.target]
        shape = (*target.shape, const(_APART))[: len(domain.subscripts)]
        name = self._draft.declare(f"{target.name}_{role}", type, shape)
        guards = (all_of([*domain.guards, *when]),) if when else domain.guards
        written = replace(domain, target=name, reduction=how, reset=how is not None, guards=guards, value=value)
        self._draft.statements.append(with_indices_used(written))
        return name

    def _with_slots(self, domain: Statement) -> Statement:
        index = Index(self._slot.name, ZERO, const(_APART))
        return replace(domain, subscripts=(*domain.subscripts, self._slot), indices=(*domain.indices, index))

    def _key_of_slot(self, at: Sequence[Expr]) -> Expr:
        is_slot = [binary("==", self._slot, const(slot)) for slot in range(_APART)]
        return _chosen(is_slot, [self._draft.read(name, at) for name in self.keys])

    def _write_key(self) -> Expr:
        """For each factor 0 if it is good to divide by, or else a number of its own: the worse, the greater."""
        statement, draft = self._statement, self._draft
        if is_ragged(statement):  # no tensor has the shape of its points, so each pass works the keys out again
            return _key(statement.value, _ragged_position(statement, draft))
        key = draft.per_point(f"{statement.target}_key", Type.INT64, statement)
        position = polynomial(0)
        for subscript, extent in zip(key.subscripts, draft.tensors[key.tensor].shape, strict=True):
            position = position * polynomial(extent) + polynomial(subscript)
        draft.statements.append(storing(key, statement, _key(statement.value, position.expr)))
        return key

    def _write_apart(self) -> str:
        """The factor in each slot, or 1."""
        points, whole = self._with_slots(self._statement), self._with_slots(self._whole)
        is_own = binary(">", self.key, ZERO), binary("==", self.key, self._key_of_slot(self._statement.subscripts))
        found = self._write("found", self._type, points, Reduction.SUM, points.value, *is_own)
        is_there = binary(">", self._key_of_slot(self._whole.subscripts), ZERO)
        value = select(is_there, self._draft.read(found, whole.subscripts), ONE)
        return self._write("apart", self._type, whole, None, value)

    def _counts_in_rest(self) -> tuple[Expr, Expr]:
        return negation(self.vanishes(self._statement.subscripts)), self.is_in_rest

    def _write_log(self) -> str:
        """Of the rest, in size unless it is complex. A zero counts as an infinity, so that the two make no NaN."""
        is_zero = binary("==", self._statement.value, ZERO)
        size = self._factor if self._type.is_complex else call("abs", self._factor)
        size = binary("+", size, select(is_zero, _INFINITY, ZERO))
        counts = self._counts_in_rest()
        return self._write("log", self._type, self._statement, Reduction.SUM, call("log", size), *counts)

    def _write_rest(self) -> tuple[str, str]:
        """The product of the rest, as a head and a tail that are in range even where it is not."""
        points, whole, at = self._statement, self._whole, self._whole.subscripts
        factor, counts = self._factor, self._counts_in_rest()
        name = self._write("rest", self._type, points, Reduction.PRODUCT, call("detach", factor), *counts)
        rest, log, is_positive = self._draft.read(name, at), self._draft.read(self._log, at), self._write_sign()
        # Multiplying is the more accurate, but may overflow on the way, as one lane can get all the large factors.
        size = call("abs", rest)
        is_in_range = all_of([binary("<", _LEAST_PRODUCT, size), binary("<", size, _INFINITY)])
        exponent = binary("/", call("detach", log), const(2))
        root = call("exp", exponent if self._type.is_complex else call("min", exponent, _GREATEST_LOG))
        tail = self._write("tail", self._type, whole, None, select(is_in_range, ONE, root))
        half = self._draft.read(tail, at)
        signed = choose(is_positive, half, negate(half))
        # This is 1, and has all the slopes of the rest: the next derivative then needs no product of its own.
        growth = call("exp", _change_of(log))
        # With z zeros, this has slopes of 0 to the order that the true ones do. Then it gives NaN, not a wrong number.
        zeros = self._draft.read(self.zeros, at)
        nothing = call("pow", _change_of(zeros), binary("-", call("detach", zeros), const(1.5)))
        # If it is crowded only the sign of the whole product is needed. Its slopes are NaN for the same reason.
        unit = binary("+", ONE, call("sqrt", call("exp", negate(log))))
        signs = [_sign(self._draft.read(self.apart, (*at, const(slot)))) for slot in range(_APART)]
        sign = reduce(multiply, signs, choose(is_positive, unit, negate(unit)))
        usual = multiply(select(is_in_range, rest, signed), growth)
        head = select(self.vanishes(at), nothing, select(self.is_crowded(at), sign, usual))
        return self._write("head", self._type, whole, None, head), tail

    def _write_sign(self) -> Expr:
        """Whether the rest is the exponential of its logarithm, and not the opposite of that."""
        if self._type.is_complex:
            return TRUE
        is_negative = binary("<", self._factor, ZERO)
        name = self._write(
            "minus", Type.INT64, self._statement, Reduction.SUM, ONE, *self._counts_in_rest(), is_negative
        )
        return binary("==", binary("%", self._draft.read(name, self._whole.subscripts), const(2)), ZERO)

    def _write_without(self) -> str:
        """For each slot, the product of everything else. The smallest factor comes between the head and the tail."""
        read, at = self._draft.read, self._whole.subscripts
        apart = [read(self.apart, (*at, const(slot))) for slot in range(_APART)]
        first, *others = (select(binary(">", self._slot, const(n)), apart[n], apart[n + 1]) for n in range(_APART - 1))
        value = reduce(multiply, [read(self.head, at), first, read(self.tail, at), *others])
        return self._write("without", self._type, self._with_slots(self._whole), None, value)
