"""Sum over some indices first, where the factors that lack them can wait outside that sum.

Y(i, j) +=! A(i, k) * B(k, l) * C(l, j)      ->      T(i, l) +=! A(i, k) * B(k, l)   Y(i, j) +=! T(i, l) * C(l, j)

The term may be any linear function of the inner sum's, as that of a derivative is:

Y(i) +=! G(i, m) * F(m, c) * A(i, c) - G(i, m) * F(m, c) * B(i, c)
->      T(i, c) +=! G(i, m) * F(m, c)   Y(i) +=! T(i, c) * A(i, c) - T(i, c) * B(i, c)
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from tcdsl.arith.affine import Affine, expr_of, indices_of
from tcdsl.arith.extents import is_nonnegative
from tcdsl.arith.factors import Factor, factors
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Array, expand
from tcdsl.ir.nests.cost import computed_nodes, cost, own_cost
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Binary, Const, Expr, Read, Select, Unary, reads, rewrite
from tcdsl.lower.common.parts import Part
from tcdsl.lower.normalise.hoist import hoist_factors, product, scales_of
from tcdsl.support.thresholds import Thresholds

_MAX_GROWTH = 4  # the new array's size, in units of the largest one


class Room(Enum):
    """Which new arrays may dwarf those that there are, as later passes keep to the budget."""

    NONE = "none"
    PRODUCTS = "long inner sums that gather nothing"  # a GPU would sooner compute any other again than fetch it
    ALL = "all"


@dataclass(frozen=True)
class _Split:
    inner: Part
    outer: Expr  # the term that is left, with a Total in the inner sum's place
    work: float
    may_rebracket: bool = True  # for `_as_bracketed`
    saves_alone: bool = True  # otherwise it pays only if another nest has the same inner sum

    @property
    def key(self) -> object:
        """Equal for nests that can share the inner sum."""
        return self.inner.value, self.inner.summed


def factorise(program: NestProgram, thresholds: Thresholds, room: Room = Room.NONE) -> NestProgram:
    arrays = dict(program.arrays)
    largest = max((array.typical_size for array in arrays.values()), default=0)

    def fits(split: _Split, nest: Nest) -> bool:
        has_more_to_sum = bool(nest.ordered) or not indices_of(split.outer).isdisjoint(nest.reduced)
        is_long = nest.count(split.inner.summed) >= thresholds.gpu_roomy_terms
        is_product = is_long and not any(reads(*read.subscripts) for read in reads(split.inner.value))
        is_roomy = room is Room.ALL or (room is Room.PRODUCTS and is_product)
        return (is_roomy and has_more_to_sum) or split.inner.size <= _MAX_GROWTH * largest

    def best_split(nest: Nest) -> _Split | None:
        if not nest.is_float_sum or nest.volume < thresholds.factorise_min_points:
            return None
        splits = [split for split in _splits(nest.as_written(), arrays, thresholds) if fits(split, nest)]
        return min(splits, key=lambda split: (not split.saves_alone, split.work), default=None)

    nests = [step for step in program.steps if isinstance(step, Nest)]
    wanted = Counter(best.key for nest in nests if (best := best_split(nest)))
    shared = _shared_splits(nests, arrays, thresholds)

    def expanded(nest: Nest) -> Iterator[Nest]:
        best = best_split(nest)
        split = best and (best if wanted[best.key] > 1 else _for_one_nest(best, arrays))
        if not (split := split or shared.get(id(nest))):
            yield nest
            return
        writer, read = split.inner.store(arrays)
        yield from expanded(hoist_factors(writer, thresholds))
        extents = {index: extent for index, extent in nest.extents.items() if index not in split.inner.summed}
        reduced = tuple(index for index in nest.reduced if index in extents)
        value = rewrite(split.outer, lambda node: read if isinstance(node, Total) else node)
        # An empty inner sum is no term at all: see `_splits`.
        lasts = [nest.extents[index] - 1 for index in split.inner.summed]
        guards = (*nest.guards, *(Affine[Expr](constant=last) for last in lasts if not is_nonnegative(last)))
        outer = replace(nest.as_written(), extents=extents, reduced=reduced, value=value, guards=guards)
        yield from expanded(hoist_factors(outer, thresholds).as_a_map())

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _shared_splits(nests: Sequence[Nest], arrays: Mapping[str, Array], thresholds: Thresholds) -> dict[int, _Split]:
    """By each nest's id, a split that saves no arithmetic, but spares several nests their own passes over one array.

    The gradients of a norm's mean and of its bias both start from the sum of `d_Y(n, g, c, s)` over `s`.
    """
    users: dict[Expr, list[tuple[Nest, list[Factor], set[str]]]] = defaultdict(list)
    for nest in nests:
        is_plain = nest.is_float_sum and not (nest.guards or nest.ordered) and nest.condition is TRUE
        terms = factors(nest.as_written().value) if is_plain and nest.volume >= thresholds.factorise_min_points else []
        whole = [term for term in terms if indices_of(term[1]) == nest.extents.keys()]
        if len(whole) == 1 and whole[0][0] == "*" and isinstance(whole[0][1], Read):
            outside = [term for term in terms if term is not whole[0]]
            free = set(nest.reduced).difference(*(indices_of(operand) for _, operand in outside))
            users[whole[0][1]].append((nest, outside, free))
    found = {}
    for read, alike in users.items():
        first = alike[0][0]
        summed = tuple(index for index in first.reduced if all(index in free for _, _, free in alike))
        is_written = any(not outside for _, outside, _ in alike)  # so the inner sum overflows no sooner than that nest
        is_useful = (
            len(alike) > 1 and is_written and summed and first.count(summed) >= 2 * thresholds.factorise_store_cost
        )
        if is_useful and all(nest.extents == first.extents and len(nest.reduced) > len(summed) for nest, _, _ in alike):
            for nest, outside, _ in alike:
                outer = product([("*", Total(read.type)), *outside])
                found[id(nest)] = _Split(Part.of(read, nest.as_written(), arrays, summed), outer, 0)
    return found


def _for_one_nest(split: _Split, arrays: Mapping[str, Array]) -> _Split | None:
    if not split.saves_alone:
        return None
    return _as_bracketed(split, arrays) if split.may_rebracket else split


def _as_bracketed(split: _Split, arrays: Mapping[str, Array]) -> _Split | None:
    """The split with each factor beside those that it was written with, which may be what keeps it in range.

    In `(X(i) / N) * W(j)`, the sum over i is of `X(i) / N`. It can then move `N` safely, as a scale of its own.
    """
    inner, nest = split.inner, split.inner.nest
    own, inside = indices_of(inner.value), list[Factor]()

    def taken(op: str, operand: Expr) -> Expr | None:
        inside.append((op, operand))
        return None if inside[1:] else Total(operand.type)

    def carved(node: Expr) -> Expr | None:
        match node:
            case _ if indices_of(node).isdisjoint(inner.summed):
                return node
            case Binary("*", left, right) if not indices_of(node) <= own:
                kept = [carved(left), carved(right)]
            case Binary("/", left, right) if not indices_of(node) <= own:
                if indices_of(right).isdisjoint(inner.summed):
                    return product([("*", carved(left) or Const(1.0, node.type)), ("/", right)])
                kept = [carved(left), taken("/", right)]
            case Unary("-", operand) if not indices_of(node) <= own:
                kept = [carved(operand), Const(-1.0, node.type)]
            case _:
                return taken("*", node)
        return product([("*", part) for part in kept if part]) if any(kept) else None

    outer = carved(nest.value)
    fuller = Part.of(product(inside), nest, arrays, inner.summed)
    saves_a_loop = inner.size * nest.count(inner.summed) < nest.volume
    # With no loop saved the inner sum is the whole term, but without the guards that keep its reads in bounds.
    if outer and fuller.size <= inner.size and (saves_a_loop or (not nest.guards and nest.condition is TRUE)):
        return replace(split, inner=fuller, outer=outer)
    return split if saves_a_loop else None


def _splits(nest: Nest, arrays: Mapping[str, Array], thresholds: Thresholds) -> Iterator[_Split]:
    # An inner sum must never be empty, or an infinite factor outside would turn its 0 into NaN.
    guarded = indices_of(nest.condition).union(*(indices_of(expr_of(guard)) for guard in nest.guards))
    scales = scales_of(nest, thresholds)
    terms = [term for term in factors(nest.value) if term not in scales]
    for index in (index for index in nest.reduced if index not in guarded):
        inside = [term for term in terms if index in indices_of(term[1])]
        outside = [term for term in terms if term not in inside]
        needed = guarded.union(*(indices_of(operand) for _, operand in outside))
        summed = tuple(index for index in nest.reduced if index not in needed)
        # A plain product is left whole: a register tile does more for it.
        if inside and (outside or len(inside) == 1) and 0 < len(summed) < len(nest.reduced):
            part = Part.of(product(inside), nest, arrays, summed)
            count = nest.count(summed)
            each = count * max(1, len(inside) - 1) + thresholds.factorise_store_cost
            work = part.size * each + nest.volume / count * len(outside)
            if work <= thresholds.factorise_max_work * nest.volume * max(1, len(terms) - 1):
                yield _Split(part, product([("*", Total(nest.value.type)), *outside, *scales]), work)
        if split := _around_a_contraction(nest, index, guarded, arrays, thresholds):
            yield split


def _around_a_contraction(
    nest: Nest, index: str, guarded: frozenset[str], arrays: Mapping[str, Array], thresholds: Thresholds
) -> _Split | None:
    """For a term that is linear in one product with `index`, but is more than a product of cheap factors."""
    found: dict[Expr, None] = {}
    outer = _linear_in_a_product(nest.value, index, found, {})
    if outer is None or len(found) != 1 or nest.ragged or len(factors(inner := next(iter(found)))) < 2:
        return None
    summed = tuple(index for index in nest.reduced if index not in guarded | indices_of(outer))
    count, steps = nest.count(summed), len(factors(inner)) - 1
    if count < thresholds.factorise_min_terms or isinstance(outer, Total):
        return None
    if summed != nest.reduced and not nest.ordered and indices_of(outer).isdisjoint(nest.reduced):
        return None  # all the rest can wait outside the whole sum, whose guarded indices then need no array
    part = Part.of(inner, nest, arrays, summed)
    work = part.size * (count * steps + thresholds.factorise_store_cost) + nest.volume / count * cost(outer)
    # What a tile does at each point. The parts of the term that lack the index leave its loop.
    each = 1 + sum(own_cost(node) for node in computed_nodes(nest.value) if index in indices_of(node))
    is_product = ("*", Total(outer.type)) in factors(outer)
    if is_product and summed == nest.reduced:  # the factors wait outside anyway, but a scatter has no tile of rows
        return _Split(part, outer, work, False, saves_alone=bool(nest.ordered))
    scales = scales_of(nest, thresholds)  # which wait outside the whole sum
    if is_product and cost(product([f for f in factors(outer) if f not in scales])) < thresholds.precompute_min_cost:
        return None
    return _Split(part, outer, work, False, saves_alone=work <= thresholds.factorise_max_work * nest.volume * each)


def _linear_in_a_product(
    node: Expr, index: str, found: dict[Expr, None], known: dict[Expr, Expr | None]
) -> Expr | None:
    """The node with a Total for each product of the factors that have `index`, if it is linear in those."""

    def linear(part: Expr) -> Expr | None:
        is_zero = isinstance(part, Const) and part.value == 0
        return part if is_zero else _linear_in_a_product(part, index, found, known)

    def compute() -> Expr | None:
        match node:
            case _ if index not in indices_of(node):
                return None
            case Binary("+" | "-", left, right) if (a := linear(left)) and (b := linear(right)):
                return node.with_operands([a, b])
            case Select(test, then, otherwise) if index not in indices_of(test):
                return node.with_operands([test, a, b]) if (a := linear(then)) and (b := linear(otherwise)) else None
            case Binary("+" | "-"):
                return None
        inside = [term for term in factors(node) if index in indices_of(term[1])]
        outside = [term for term in factors(node) if term not in inside]
        if outside and len(inside) == 1 and inside[0][0] == "*":
            return product([("*", part), *outside]) if (part := linear(inside[0][1])) else None
        found[product(inside)] = None
        return product([("*", Total(node.type)), *outside])

    if node not in known:
        known[node] = compute()
    return known[node]
