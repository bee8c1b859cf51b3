"""The part of each array that a nest needs, if its indices keep to one block of each dimension of a loop.

Y(i) +=! S(i + 1, j) - S(i, j), with i in a block      ->      the block's rows of S and one more, with all columns
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from tcdsl.arith.affine import coefficients, form_of, hidden_indices, interval
from tcdsl.arith.extents import Extent, most
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, Var
from tcdsl.lower.loops.uses import reads_of
from tcdsl.lower.panels.tables import Tables


class Span(NamedTuple):
    """For a block from `first` to `last`, the values from `step*first + low` to `step*last + high`."""

    dimension: int
    step: int = 1
    low: int = 0
    high: int = 0

    def length(self, block: Extent) -> Extent:
        return (block - 1) * self.step + self.high - self.low + 1


Spans: TypeAlias = Mapping[str, Span]  # of the indices that do not take all their values
Box: TypeAlias = tuple[Span | None, ...]  # None stands for a whole axis


class Part(NamedTuple):
    array: str
    box: Box


class Demand:
    def __init__(self, tables: Tables, arrays: Mapping[str, Array]) -> None:
        self.tables, self.arrays = tables, arrays
        self._behind: dict[Part, dict[Part, None]] = {}

    def part(self, access: Read | Padded, nest: Nest, spans: Spans) -> Part:
        sides = zip(access.subscripts, self.arrays[access.tensor].shape, strict=True)
        return Part(access.tensor, tuple(_span(subscript, side, nest, spans) for subscript, side in sides))

    def of_nest(self, nest: Nest, spans: Spans) -> dict[Part, None]:
        """What it reads, and all that is needed to compute the tables among that. Each comes after its sources."""
        found: dict[Part, None] = {}
        for read in reads_of(nest):
            if read.tensor != nest.written:
                found |= self._with_sources(self.part(read, nest, spans))
        return found

    def _with_sources(self, part: Part) -> dict[Part, None]:
        if part not in self._behind:
            found: dict[Part, None] = {}
            for nest, spans in self.writers(part):
                found |= self.of_nest(nest, spans)
            self._behind[part] = found | {part: None}
        return self._behind[part]

    def writers(self, part: Part) -> Iterator[tuple[Nest, Spans]]:
        """The nests that make a part of a table. One may have points outside the part, which store nothing."""
        for nest in self.tables.writers.get(part.array, ()):
            spans: dict[str, Span] = {}
            for subscript, span in zip(nest.target.subscripts, part.box, strict=True):
                form = form_of(subscript)
                match [*form.terms.items()]:
                    case [(Var(index), 1)] if span and isinstance(shift := form.constant, int):
                        spans.setdefault(index, span._replace(low=span.low - shift, high=span.high - shift))
            yield nest, spans

    def panels(self, parts: Iterable[Part]) -> list[Part]:
        """The fewest parts of tables that hold those among `parts`."""
        alike: dict[tuple[str, object], list[Box]] = defaultdict(list)
        for name, box in parts:
            if name in self.tables:
                alike[name, tuple(span and span[:2] for span in box)].append(box)
        found = [Part(name, tuple(map(_hull, zip(*boxes, strict=True)))) for (name, _), boxes in alike.items()]
        return [part for part in found if not any(other != part and holds(other, part) for other in found)]


def holds(outer: Part, inner: Part) -> bool:
    return outer.array == inner.array and all(
        a is None or (b is not None and a[:2] == b[:2] and a.low <= b.low and b.high <= a.high)
        for a, b in zip(outer.box, inner.box, strict=True)
    )


def _hull(spans: Iterable[Span | None]) -> Span | None:
    cut = [span for span in spans if span]
    return cut[0]._replace(low=min(s.low for s in cut), high=max(s.high for s in cut)) if cut else None


def _span(subscript: Expr, side: Extent, nest: Nest, spans: Spans) -> Span | None:
    form = form_of(subscript)
    moving = [(index, slope) for index, slope in coefficients(form).items() if index in spans]
    if len(moving) != 1 or moving[0][1] < 0 or not hidden_indices(form).isdisjoint(spans):
        return None
    ((index, slope),) = moving
    low, high = interval(form.without(Var(index)), nest.ranges)
    if not (isinstance(low, int) and isinstance(high, int)) or 2 * (high - low) >= min(most(side), 1 << 20):
        return None
    own = spans[index]
    return Span(own.dimension, slope * own.step, slope * own.low + low, slope * own.high + high)
