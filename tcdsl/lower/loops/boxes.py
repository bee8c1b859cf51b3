"""The box around the elements that an access reaches, which shows when two accesses cannot meet.

for t in 1:T { Y(t, c) = ... }      ->      (t..t, 0..C-1) in one turn; (1..T-1, 0..C-1) for the whole loop
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tcdsl.arith.affine import Form, coefficients, expr_of, form_of, interval, is_linear, scaled, total, variable
from tcdsl.arith.extents import Extent, Range, Turn, as_expr, is_at_most, maximum, minimum, over_turns, typical_volume
from tcdsl.ir.concrete.program import Abort, Array, Repeat
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Padded, Read
from tcdsl.lower.loops.uses import Step, reads_of

Box: TypeAlias = tuple[Range, ...]


@dataclass(frozen=True)
class Use:
    access: Read | Padded
    step: Nest | Abort
    is_write: bool
    around: tuple[Turn, ...]  # the loops that `box` covers all turns of

    @property
    def box(self) -> Box:
        own = box_of(self.access, self.step)
        return tuple((over_turns(low, self.around)[0], over_turns(high, self.around)[1]) for low, high in own)


def uses_of(name: str, steps: Iterable[Step], around: tuple[Turn, ...] = ()) -> Iterator[Use]:
    for step in steps:
        if isinstance(step, Repeat):
            yield from uses_of(name, step.body, (*around, step.turn))
            continue
        yield from (Use(read, step, False, around) for read in reads_of(step) if read.tensor == name)
        if isinstance(step, Nest) and step.written == name:
            yield Use(step.target, step, True, around)


def box_of(access: Read | Padded, step: Nest | Abort) -> Box:
    ranges = step.ranges if isinstance(step, Nest) else {}
    return tuple(interval(form_of(subscript), ranges) for subscript in access.subscripts)


def offset_of(access: Read | Padded, arrays: Mapping[str, Array]) -> Form:
    """Its place in memory, or 0 in an array that has no layout yet."""
    strides = arrays[access.tensor].strides or ()
    return total(
        scaled(form_of(subscript), stride) for subscript, stride in zip(access.subscripts, strides, strict=False)
    )


def stored_box(nest: Nest) -> Box | None:
    """The box of its target, if the nest is sure to store all of that."""
    forms = [form_of(subscript) for subscript in nest.target.subscripts]
    is_dense = all(is_linear(form) and [*map(abs, form.terms.values())] in ([], [1]) for form in forms)
    is_onto = sorted(index for form in forms for index in coefficients(form)) == sorted(nest.left)
    return box_of(nest.target, nest) if is_dense and is_onto and nest.always_stores and not nest.ragged_left else None


def are_apart(a: Box, b: Box) -> bool:
    return any(is_at_most(x[1] + 1, y[0]) or is_at_most(y[1] + 1, x[0]) for x, y in zip(a, b, strict=True))


def contains(outer: Box, inner: Box, shape: Sequence[Extent]) -> bool:
    """Whether it does as far as the array goes."""
    return all(
        (is_at_most(a[0], b[0]) or is_at_most(a[0], 0)) and (is_at_most(b[1], a[1]) or is_at_most(size - 1, a[1]))
        for a, b, size in zip(outer, inner, shape, strict=True)
    )


def whole_box(shape: Sequence[Extent]) -> Box:
    return tuple((0, size - 1) for size in shape)


def hull(boxes: Iterable[Box], shape: Sequence[Extent]) -> Box:
    """The box around them, cut to the array."""
    sides = zip(zip(*boxes, strict=True), shape, strict=True)
    return tuple(
        (maximum(minimum(*(low for low, _ in ends)), 0), minimum(maximum(*(high for _, high in ends)), size - 1))
        for ends, size in sides
    )


def with_side(box: Box, axis: int, side: Range) -> Box:
    return (*box[:axis], side, *box[axis + 1 :])


def lengths(box: Box) -> tuple[Extent, ...]:
    return tuple(high - low + 1 for low, high in box)


def typical_size(box: Box) -> int:
    return typical_volume(lengths(box))


def part_of(array: Array, box: Box) -> tuple[Read, dict[str, Extent]]:
    """A read of every element in the box, and the extents of its indices, which are those of `whole_array`."""
    extents = {f"i{axis}": length for axis, length in enumerate(lengths(box)) if length != 1}
    subscripts = (
        expr_of(variable(f"i{axis}") + low) if f"i{axis}" in extents else as_expr(low)
        for axis, (low, _) in enumerate(box)
    )
    return Read(array.name, tuple(subscripts), array.type), extents


def moved(access: Read | Padded, name: str, box: Box) -> Read | Padded:
    """The same element in an array that holds only the box."""
    subscripts = tuple(expr_of(form_of(s) - low) for s, (low, _) in zip(access.subscripts, box, strict=True))
    if isinstance(access, Read):
        return Read(name, subscripts, access.type)
    return Padded(name, subscripts, access.element, access.default, access.type)
