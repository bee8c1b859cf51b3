"""A nest's expressions to loop IR, at one point or at a vector of consecutive points.

Nothing branches: both arms of a choice are computed, and a read that could leave its array is masked. `skipping.py`
later puts branches around the costly arms.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tcdsl.arith.affine import (
    Affine,
    Form,
    coefficients,
    factored,
    form_of,
    has_slopes_only,
    indices_of,
    inequality,
    is_linear,
)
from tcdsl.arith.extents import Extent, common_factor, offset_in, typical
from tcdsl.arith.intervals import fits
from tcdsl.ir.dot_instructions import WORD
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Builder, Offset, fixed, integer, known, lane_mask, offset_of
from tcdsl.ir.loops.nodes import Address, Buffer, Literal, Value
from tcdsl.ir.nests.values import Element, Estimate, Total, Word
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Select, Unary, Var
from tcdsl.ir.threefry import RANDOM_BITS
from tcdsl.ir.types import Type, integer_type
from tcdsl.schedule.common.vectors import (
    interleave,
    interleave_masks,
    interleaved_mask_pieces,
    interleaved_pieces,
    load_from_pairs,
    load_strided,
    store_strided,
)
from tcdsl.support.errors import CompilerBug

_UNARY = {"-": "neg", "!": "not"}
_SHORT_VECTOR_BYTES = 16  # x86 and Arm both interleave vectors of this length in one instruction


def literal(const: Const) -> Literal:
    if const.type is Type.BOOL:
        return ALWAYS if const.value else NEVER
    return integer(int(const.value)) if const.type is Type.INDEX else Literal(const.value, const.type)


@dataclass(frozen=True)
class Point:
    """A place in a tile: `steps` from its origin, and `width` consecutive values of the index `lane`."""

    steps: Mapping[str, int] = field(default_factory=dict)
    lane: str | None = None
    width: int = 1
    live: Value = ALWAYS  # the lanes that are inside the nest
    live_steps: int = 0  # the tile's steps of `lane` up to here are inside it too


class _Parts(NamedTuple):
    """What all points share of a form: the sum of its constant and its plain indices at the origin, and the rest."""

    at_origin: Offset
    coefficients: Mapping[str, int]
    other_terms: Sequence[tuple[Expr, int]]


class _Position(NamedTuple):
    """An index expression's value in each lane: `start + stride * lane + varying`."""

    start: Offset
    stride: int
    varying: Value | None


class Evaluator:
    """Evaluates around `origin`, where the `assumed` forms are known to be `>= 0`. The `padded` arrays have cells for
    the lanes outside the nest, so reading them needs no mask.

    It remembers what it has loaded, so make a new one in each block and after each store that it could see.
    """

    def __init__(
        self,
        code: Builder,
        buffers: Mapping[str, Buffer],
        origin: Mapping[str, Offset],
        assumed: tuple[Form, ...] = (),
        padded: frozenset[str] = frozenset(),
    ) -> None:
        self.code, self.buffers, self.origin, self.assumed, self.padded = code, buffers, origin, assumed, padded
        self._values: dict[object, Value] = {}
        self._parts: dict[Form, _Parts] = {}

    def value(self, expr: Expr, point: Point, total: Value | None = None) -> Value:
        """A vector, or a scalar where all lanes agree. `total` stands for the nest's Total."""
        if isinstance(expr, Total):
            assert total is not None
            return total
        if isinstance(expr, Const):
            return literal(expr)
        indices = indices_of(expr)
        steps = tuple([step for index, step in point.steps.items() if index in indices])
        key = (expr, steps, point.lane in indices and (point.lane, point.width, point.live), total)
        if key not in self._values:
            self._values[key] = self._compute(expr, point, total)
        return self._values[key]

    def _compute(self, expr: Expr, point: Point, total: Value | None) -> Value:
        code = self.code
        match expr:
            case Estimate(value):
                return self.value(value, point, total)
            case Element():
                return self._load(expr, point)
            case Word():
                return self._word(expr, point)
            case _ if expr.type is Type.INDEX and (isinstance(expr, Var) or form_of(expr).terms.keys() != {expr}):
                return self._lanes(self._position(form_of(expr), point, total), point)
            case Cast(operand, Type.INT32) if operand.type is Type.INDEX and point.lane in indices_of(operand):
                return self._narrow_lanes(self._position(form_of(operand), point, total), point)
            case Cast(operand, type) if type is not Type.INDEX and (short := self._short_lanes(operand, point)):
                return code.cast(short, type)
            case Cast(operand, type):
                return code.cast(self.value(operand, point, total), type.stored)
            case Call("random", arguments):
                return self._random([half for x in arguments for half in self._halves(x, point, total)])
            case Binary(_, left, _, _) if left.type is Type.INDEX and (form := inequality(expr)) is not None:
                return self.holds(form, point)
            case Select(condition, then, otherwise, _):
                mask = self.value(condition, point, total)
                if mask in (ALWAYS, NEVER):
                    return self.value(then if mask == ALWAYS else otherwise, point, total)
                return code.select(mask, self.value(then, point, total), self.value(otherwise, point, total))
        operands = [self.value(operand, point, total) for operand in expr.operands]
        match expr:
            case Binary("/" | "%" as op, _, Const(divisor), Type.INDEX) if divisor > 0 and _is_number(operands[0]):
                dividend = typical(offset_of(operands[0]).constant)  # an unrolled index, which picks a displacement
                return integer(divmod(dividend, int(divisor))[op == "%"])
            case Binary("==" | "!=" as op, left, _, _) if left.type is Type.INDEX and all(map(_is_number, operands)):
                return ALWAYS if (operands[0] == operands[1]) == (op == "==") else NEVER  # of an unrolled index
            case Binary("&&", _, _, _):
                return code.both(*operands)
            case Binary(op, _, _, type):
                return code.op("or" if op == "||" else op, *operands, type=type.stored)
            case Unary(op, _, _):
                return code.op(_UNARY[op], *operands)
            case Call(function, _, type):
                return code.op(function, *operands, type=type.stored)
        raise CompilerBug(f"cannot lower a {expr.__class__.__name__}")

    def _random(self, halves: Sequence[Value]) -> Value:
        code = self.code
        top = code.op("/", code.op("threefry", *halves), Literal(1 << 32 - RANDOM_BITS, Type.UINT32))
        whole = code.cast(code.cast(top, Type.INT32), Type.FLOAT32)  # few processors convert unsigned lanes
        return code.op("*", whole, Literal(2.0**-RANDOM_BITS, Type.FLOAT32))

    def _halves(self, expr: Expr, point: Point, total: Value | None) -> list[Value]:
        """The low and the high 32 bits of an int64. Lanes that count up from one number are never held in 64 bits."""
        code = self.code

        def split(value: Value) -> list[Value]:
            return [code.cast(x, Type.UINT32) for x in (value, code.op("/", value, integer(1 << 32)))]

        if not isinstance(expr, Cast) or expr.operand.type is not Type.INDEX:
            return split(self.value(expr, point, total))
        start, stride, varying = position = self._position(form_of(expr.operand), point, total)
        steps = tuple(stride * lane for lane in range(point.width))
        if varying is not None or stride <= 0 or not fits((0, steps[-1]), Type.INT32):
            return split(self._lanes(position, point))
        first, high = split(code.scalar(start))
        low = code.op("+", first, Literal(steps, Type.UINT32, point.width))
        least, greatest = code.interval(start)
        if fits((least, greatest + steps[-1]), Type.UINT32):
            return [low, Literal(0, Type.UINT32)]
        return [low, code.op("+", high, code.cast(code.op("<", low, first), Type.UINT32))]

    def _split(self, form: Form) -> _Parts:
        plain = coefficients(form)
        at_origin = sum((self.origin[index] * c for index, c in plain.items()), fixed(form.constant))
        return _Parts(at_origin, plain, [(atom, c) for atom, c in form.terms.items() if not isinstance(atom, Var)])

    def _position(self, form: Form, point: Point, total: Value | None = None) -> _Position:
        code, varying = self.code, None
        start, plain, other_terms = self._parts.get(form) or self._parts.setdefault(form, self._split(form))
        start += sum([plain[index] * step for index, step in point.steps.items() if index in plain])
        stride: Extent = plain.get(point.lane or "", 0) if point.width > 1 else 0
        for atom, coefficient in other_terms:
            factor, inner = factored(atom)
            if isinstance(inner, Var):
                start += code.times(self.origin[inner.name] + point.steps.get(inner.name, 0), factor * coefficient)
                stride += factor * coefficient if inner.name == point.lane and point.width > 1 else 0
            elif (value := self.value(inner, point, total)).lanes == 1:
                start += code.times(offset_of(value), factor * coefficient)
            else:
                term = value if factor * coefficient == 1 else code.op("*", value, known(factor * coefficient))
                varying = term if varying is None else code.op("+", varying, term)
        if isinstance(stride, int):
            return _Position(start, stride, varying)
        term = code.op("*", Literal(tuple(range(point.width)), Type.INT64, point.width), known(stride))
        return _Position(start, 0, term if varying is None else code.op("+", varying, term))

    def offset(self, form: Form, point: Point) -> Offset:
        """The value of `form` in the first lane."""
        return self._position(form, Point(point.steps)).start

    def _lanes(self, position: _Position, point: Point) -> Value:
        value = self.code.scalar(position.start)
        if position.stride:
            steps = tuple(position.stride * lane for lane in range(point.width))
            value = self.code.op("+", value, Literal(steps, Type.INT64, point.width))
        return value if position.varying is None else self.code.op("+", value, position.varying)

    def _narrow_lanes(self, position: _Position, point: Point) -> Value:
        """As int32, which wraps. A tile's vectors then differ only by constants, and share one broadcast."""
        code, constant = self.code, offset_in(position.start.constant)
        steps = tuple(constant + position.stride * lane for lane in range(point.width))
        if position.varying is not None or not position.stride or not fits((min(steps), max(steps)), Type.INT32):
            return code.cast(self._lanes(position, point), Type.INT32)
        first = code.cast(code.scalar(position.start - constant), Type.INT32)
        return code.op("+", first, Literal(steps, Type.INT32, point.width))

    def _short_lanes(self, expr: Expr, point: Point) -> Value | None:
        """A vector of indices in 32 bits, if they fit: few processors convert 64-bit lanes in one instruction."""
        if expr.type is not Type.INDEX or point.width == 1 or not is_linear(form := form_of(expr)):
            return None
        code, (start, stride, _) = self.code, self._position(form, point)
        if not stride or max(map(abs, code.interval(start))) + abs(stride) * point.width >= 2**31:
            return None
        steps = Literal(tuple(stride * lane for lane in range(point.width)), Type.INT32, point.width)
        return code.op("+", code.cast(code.scalar(start), Type.INT32), steps)

    def holds(self, form: Form, point: Point) -> Value:
        """The mask of `form >= 0`."""
        if any(assumed.implies(form) for assumed in self.assumed):
            return ALWAYS
        code, position = self.code, self._position(form, point)
        if position.varying is not None:
            return code.op(">=", self._lanes(position, point), integer(0))
        return lanes_non_negative(code, position.start, position.stride, point.width)

    def address(self, element: Element, point: Point) -> Address:
        """That of the first lane."""
        return self.code.address(self.buffers[element.array], self.offset(form_of(element.offset), point))

    def inside(self, element: Element, point: Point) -> Value:
        """The mask of the lanes in which the element is inside its array."""
        live = point.live if point.lane in indices_of(element) and element.array not in self.padded else ALWAYS
        return self.code.both(live, *[self.holds(form_of(bound), point) for bound in element.bounds])

    def _load(self, element: Element, point: Point) -> Value:
        code, buffer = self.code, self.buffers[element.array]
        position, mask = self._position(form_of(element.offset), point), self.inside(element, point)
        if position.varying is not None:
            value = code.load(Address(buffer, self._lanes(position, point)), point.width, mask)
        elif position.stride in (0, 1) and not element.bounds and has_slopes_only(form_of(element.offset)):
            lanes = point.width if position.stride else 1
            value = code.load(code.address(buffer, position.start), lanes, mask if lanes > 1 else ALWAYS, is_safe=True)
        elif position.stride == 2 and mask == ALWAYS and (which := self._place_in_pair(element, point)) is not None:
            value = load_from_pairs(code, buffer, position.start - which, point.width, which)
        elif position.stride:
            value = load_strided(code, buffer, position.start, position.stride, point.width, mask)
        elif mask.lanes == 1:
            value = code.load(code.address(buffer, position.start), 1, mask)
        else:
            value = code.load(code.address(buffer, position.start), 1, code.any(mask))
        return self._filled(element, value, mask)

    def _place_in_pair(self, element: Element, point: Point) -> int | None:
        """0 or 1, if its array holds pairs and the offset is sure to be even or odd."""
        if not self.buffers[element.array].holds_pairs:
            return None
        form = form_of(element.offset)
        odd = self.offset(Affine({atom: c for atom, c in form.terms.items() if c % 2}, form.constant), point)
        number = offset_in(odd.constant)
        return None if odd.terms or common_factor(odd.constant - number) % 2 else number % 2

    def _filled(self, element: Element, value: Value, mask: Value) -> Value:
        if not isinstance(element.fill, Const) or (element.fill.has_no_bits_set and value.lanes >= mask.lanes):
            return value
        return self.code.select(mask, value, literal(element.fill))

    def _word(self, word: Word, point: Point) -> Value:
        code, parts = self.code, self._adjacent_parts(word, point) or self._parts_from_long_loads(word, point)
        if parts is None:
            values = [self.value(part, point) for part in word.parts]
            if (lanes := max(value.lanes for value in values)) == 1 and word.part_type.is_integer:
                return self._scalar_word(word, values)
            parts = interleave(code, [code.spread(value, lanes) for value in values])
        return code.words(self._as_parts(word, parts))

    def _parts_from_long_loads(self, word: Word, point: Point) -> Value | None:
        """Where one part of each lane is less than a short vector, neighbouring points share the loads of such."""
        lane, count, lanes = point.lane or "", len(word.parts), _SHORT_VECTOR_BYTES // word.parts[0].type.bytes
        if not point.width < lanes <= point.width * count or form_of(word.parts[0].offset)[Var(lane)] != 1:
            return None
        if (skipped := point.steps[lane] % lanes) % point.width:  # a last vector that has moved back
            return None
        long = Point({**point.steps, lane: point.steps[lane] - skipped}, lane, lanes)
        if long.steps[lane] + lanes > point.live_steps or any(self.inside(part, long) != ALWAYS for part in word.parts):
            return None
        pieces = interleaved_pieces(self.code, [self.value(part, long) for part in word.parts])
        first, *others = pieces[skipped * count // lanes : (skipped + point.width) * count // lanes]
        return self.code.shuffle(first, others[0], range(2 * lanes)) if others else first

    def _as_parts(self, word: Word, elements: Value) -> Value:
        parts = self.code.cast(elements, word.part_type)
        return self.code.op("+", parts, Literal(word.shift, word.part_type)) if word.shift else parts

    def _scalar_word(self, word: Word, elements: Sequence[Value]) -> Value:
        """By arithmetic: from a vector of parts, LLVM would fill each lane of the word's broadcast part by part."""
        code, bits = self.code, word.part_type.bits
        unsigned = [code.cast(self._as_parts(word, x), integer_type(bits, unsigned=True)) for x in elements]
        placed = [code.op("*", code.cast(x, WORD), Literal(1 << n * bits, WORD)) for n, x in enumerate(unsigned)]
        return functools.reduce(functools.partial(code.op, "+"), placed)

    def _adjacent_parts(self, word: Word, point: Point) -> Value | None:
        """The elements of all lanes in one load, if they lie side by side."""
        code, first, count = self.code, word.parts[0], len(word.parts)
        position = self._position(form_of(first.offset), point)
        if word.step != 1 or position.varying is not None or position.stride not in (0, count):
            return None
        masks = [self.inside(part, point) for part in word.parts]
        is_masked = any(mask != ALWAYS for mask in masks)
        if is_masked and not position.stride:
            return None
        mask = interleave_masks(code, masks, point.width) if is_masked else ALWAYS
        is_safe = not any(part.bounds for part in word.parts) and has_slopes_only(form_of(first.offset))
        lanes = count * (point.width if position.stride else 1)
        address = code.address(self.buffers[first.array], position.start)
        return code.spread(self._filled(first, code.load(address, lanes, mask, is_safe), mask), lanes)

    def store(self, target: Expr, point: Point, value: Value, mask: Value = ALWAYS) -> None:
        assert isinstance(target, Element)
        code, buffer = self.code, self.buffers[target.array]
        position = self._position(form_of(target.offset), point)
        value, mask = code.spread(value, point.width), code.both(mask, point.live, self.inside(target, point))
        if position.varying is not None:
            code.store(Address(buffer, self._lanes(position, point)), value, mask)
        else:
            store_strided(code, buffer, position.start, position.stride, value, mask)

    def store_phases(self, target: Element, phase: str, results: Sequence[tuple[Point, Value, Value]]) -> None:
        """Store the values under their masks, for a target such as `Y[3*lane + phase]` at each phase in turn.

        Together they fill whole vectors. The target's bounds are linear.
        """
        code, first, count = self.code, results[0][0], len(results)
        width, start = first.width, self.offset(form_of(target.offset), first)
        values = interleaved_pieces(code, [code.spread(value, width) for _, value, _ in results])
        masks = interleaved_mask_pieces(code, [code.both(mask, point.live) for point, _, mask in results], width)
        bounds = [form for form in map(form_of, target.bounds) if not any(a.implies(form) for a in self.assumed)]
        for number, (value, mask) in enumerate(zip(values, masks, strict=True)):
            cells = [divmod(number * width + lane, count) for lane in range(width)]
            for bound in bounds:
                steps = [bound[Var(first.lane or "")] * lane + bound[Var(phase)] * step for lane, step in cells]
                mask = code.both(mask, _steps_non_negative(code, self.offset(bound, first), steps))
            store_strided(code, self.buffers[target.array], start + number * width, 1, value, mask)


def _is_number(value: Value) -> bool:
    return isinstance(value, Literal) and value.lanes == 1


def lanes_non_negative(code: Builder, start: Offset, stride: int, width: int) -> Value:
    """The mask of `start + stride * lane >= 0`: a constant wherever the loops' ranges decide it."""
    return _steps_non_negative(code, start, [stride * lane for lane in range(width)])


def _steps_non_negative(code: Builder, start: Offset, steps: Sequence[int]) -> Value:
    if not any(steps):
        return code.non_negative(start)
    low, high = code.interval(start)
    if all(low + step >= 0 or high + step < 0 for step in steps):
        return lane_mask([low + step >= 0 for step in steps])
    constant = offset_in(start.constant)
    moving, limits = start - constant, tuple(-constant - step for step in steps)
    if max(map(abs, limits)) < 2**30 <= max(map(abs, code.interval(moving))) // 2:
        # Two scalar steps let the lanes be compared in 32 bits.
        moving = code.minimum(code.maximum(moving, fixed(min(limits) - 1)), fixed(max(limits)))
    type = Type.INT32 if max(map(abs, (*code.interval(moving), *limits))) < 2**31 else Type.INT64
    return code.op(">=", code.cast(code.scalar(moving), type), Literal(limits, type, len(limits)))
