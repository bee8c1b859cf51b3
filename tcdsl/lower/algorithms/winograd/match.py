"""Recognise a nest as a convolution: a sum of products of two operands, one of which is seen through windows.

    O(n, m, x) = sum over c, k if x + 1 >= k of I(n, c, x - k + 1) * W(m, c, k)
    ->   image (I(n, c, x - 1) ?? 0), other W(m, c, k), a mirrored window x, k; rows n, depth c, columns m

The *image* depends on a window's *position* x and *tap* k only through `x + k` or `x - k`. The other operand has the
taps and the result the positions or, as in a filter's gradient, the other way round.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tcdsl.arith.affine import at_least_zero, expr_of, indices_of, is_index_arithmetic, simplify, variable
from tcdsl.arith.extents import MAX_SIZE
from tcdsl.arith.factors import factors
from tcdsl.arith.logic import TRUE, conjuncts
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr, Select, reads
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.winograd.transforms import TAPS
from tcdsl.lower.algorithms.winograd.values import cases

_MAX_WINDOWS = 3
_TERM = "@term"


@dataclass(frozen=True)
class Window:
    position: str
    tap: str
    is_mirrored: bool  # `x - k`


@dataclass(frozen=True)
class Operand:
    """The product of `factors` where all `tests` hold, and 0 elsewhere."""

    factors: tuple[Expr, ...]
    tests: tuple[Expr, ...]

    @property
    def product(self) -> Expr:
        return _product(self.factors)

    @property
    def indices(self) -> frozenset[str]:
        return frozenset().union(*map(indices_of, (*self.factors, *self.tests)))


@dataclass(frozen=True)
class Convolution:
    """In `image`, each window's position runs over the whole padded image: two further than in the nest.

    The other indices are sorted as those of a matrix product from taps to positions. A window that is not among
    `windows` has its position in the rows and its tap in the depth.
    """

    written: Nest
    nest: Nest  # the same, with one product in each term
    windows: tuple[Window, ...]
    image: Operand
    other: Operand
    scale: Operand  # what is the same for all terms of a total, and so can be applied to that
    groups: tuple[str, ...]  # in all three arrays
    rows: tuple[str, ...]  # in the image and with the positions
    depth: tuple[str, ...]  # in the image and with the taps; the longest last
    columns: tuple[str, ...]  # not in the image; the longest last

    @property
    def gives_taps(self) -> bool:
        """Whether the positions are summed over."""
        return self.windows[0].position in self.nest.reduced

    def stored_as(self, written: Nest) -> Convolution:
        """That of a nest which differs only in its target and its result."""
        return replace(self, written=written, nest=replace(self.nest, target=written.target, result=written.result))


def convolutions(written: Nest) -> Iterator[Convolution]:
    """The nest seen through each set of its windows."""
    if not written.is_float_sum or written.ordered or written.ragged or written.data_guards:
        return
    nest = _with_one_product(written)
    # As written, whole tiles are skipped by a condition that holds or fails for many totals at once.
    if nest.is_repeatable or (nest.outer_condition is not TRUE and indices_of(nest.outer_condition) != {*nest.left}):
        return
    parts = [*_factors(nest.value, nest), *map(at_least_zero, nest.guards), *conjuncts(nest.condition)]
    scale = _operand([part for part in parts if nest.is_outer(part) and part is not TRUE])
    parts = [part for part in parts if not nest.is_outer(part)]
    for positions, taps in (nest.left, nest.reduced), (nest.reduced, nest.left):
        candidates = (Window(*each) for each in itertools.product(positions, taps, (False, True)))
        windows = [each for each in candidates if nest.extents[each.tap] == TAPS and _is_window(each, parts, nest)]
        for count in range(1, _MAX_WINDOWS + 1):
            for chosen in itertools.combinations(windows, count):
                if convolution := _through(chosen, parts, scale, nest, positions):
                    yield replace(convolution, written=written)


def _with_one_product(nest: Nest) -> Nest:
    """`A(x + k) * B(k) + C(x + k) * D(k)`, as in a tangent, is a sum over one more index, which picks A or C."""
    terms = [_factors(term, nest) for term in _terms(nest.value)]
    slides = [
        [any(len(indices_of(s)) > 1 for read in reads(f) for s in read.subscripts) for f in term] for term in terms
    ]
    if len(terms) == 1 or not all(any(flags) and not all(flags) for flags in slides):
        return nest
    image, other = (
        cases(
            _TERM,
            [
                _product([f for f, flag in zip(*each, strict=True) if flag is side])
                for each in zip(terms, slides, strict=True)
            ],
        )
        for side in (True, False)
    )
    extents = {**nest.extents, _TERM: len(terms)}
    return replace(nest, value=_product([image, other]), extents=extents, reduced=(*nest.reduced, _TERM))


def _terms(value: Expr) -> list[Expr]:
    match value:
        case Call("muladd", (left, right, rest), type):
            return [Binary("*", left, right, type), *_terms(rest)]
        case Binary("+", left, right, _):
            return [*_terms(left), *_terms(right)]
    return [value]


def _factors(term: Expr, nest: Nest) -> list[Expr]:
    """Also those that both arms of a `?:` have, as in `X == 0 ? 0.5 * A * B : A * B` from the gradient of `max`."""
    found, one = [], Const(1.0, term.type)
    for op, factor in factors(term):
        if op == "*" and isinstance(factor, Select) and nest.is_outer(factor.condition):
            arms = [Counter(_factors(arm, nest)) for arm in (factor.then, factor.otherwise)]
            common = arms[0] & arms[1]
            then, otherwise = (_product([*(arm - common).elements()] or [one]) for arm in arms)
            found += [*common.elements(), Select(factor.condition, then, otherwise, term.type)]
        else:
            found.append(factor if op == "*" else Binary("/", one, factor, term.type))
    return found


def _product(values: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: Binary("*", a, b, a.type), values)


def _on_the_image(part: Expr, windows: Sequence[Window], nest: Nest) -> Expr:
    """With each position counting along the image. The tap of a true window cancels."""
    ranges, values = nest.ranges, {}
    for window in windows:
        position, tap = variable(window.position), variable(window.tap)
        values[window.position] = expr_of(position + tap - (TAPS - 1) if window.is_mirrored else position - tap)
        ranges[window.position] = (-2 * MAX_SIZE, 2 * MAX_SIZE)
    return simplify(part, ranges, values)


def _is_window(window: Window, parts: Sequence[Expr], nest: Nest) -> bool:
    sliding = [part for part in parts if {window.position, window.tap} <= indices_of(part)]
    has_values = any(part.type is not Type.BOOL for part in sliding)
    return has_values and all(window.tap not in indices_of(_on_the_image(part, [window], nest)) for part in sliding)


def _through(
    windows: tuple[Window, ...], parts: Sequence[Expr], scale: Operand, nest: Nest, with_positions: Sequence[str]
) -> Convolution | None:
    pairs = [{window.position, window.tap} for window in windows]
    own = set().union(*pairs)
    sliding = [part for part in parts if any(pair <= indices_of(part) for pair in pairs)]
    seen = frozenset().union(*map(indices_of, sliding)) - own
    image = [part for part in parts if part in sliding or indices_of(part) <= seen]
    other = _operand([part for part in parts if part not in image])
    is_partly_sliding = any(len(pair & indices_of(part)) == 1 for pair in pairs for part in image)
    if len(own) < 2 * len(windows) or is_partly_sliding or not other.factors:
        return None
    # What only the totals that a guard leaves out would read may be anything, and would share a patch with the rest.
    if any(is_index_arithmetic(test) and not own.isdisjoint(indices_of(test)) for test in scale.tests):
        return None
    if other.indices & own != own.intersection(nest.reduced):
        return None
    rest = [index for index in nest.extents if index not in own]
    if any((index in seen) + (index in other.indices) + (index in nest.left) < 2 for index in rest):
        return None
    groups = tuple(index for index in rest if index in seen and index in other.indices and index in nest.left)
    rows = tuple(index for index in rest if index in seen and index in with_positions and index not in groups)
    depth = tuple(index for index in rest if index in seen and index not in (*rows, *groups))
    columns = tuple(index for index in rest if index not in seen)
    if not depth or not columns:
        return None
    depth, columns = (tuple(sorted(each, key=nest.typical_extents.__getitem__)) for each in (depth, columns))
    image = [_on_the_image(part, windows, nest) for part in image]
    return Convolution(nest, nest, windows, _operand(image), other, scale, groups, rows, depth, columns)


def _operand(parts: Sequence[Expr]) -> Operand:
    tests = tuple(part for part in parts if part.type is Type.BOOL)
    return Operand(tuple(part for part in parts if part not in tests), tests)
