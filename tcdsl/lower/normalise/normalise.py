"""One concrete statement to a dense Nest, by changes of variables.

Floor divisions become indices, equalities are solved, bands are skewed, and overlapping writes are split
by residue, so a handwritten gradient and a derived one end as the same nest:

    d_X(j) +=! d_Y((j - k) / 2) * W(k) where if (j - k) % 2 == 0 && ...
    ->  d_X(2*q + p) = sum over m of d_Y(q - m) * W(2*m + p)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tcdsl.arith.affine import (
    Form,
    bounds_of,
    coefficients,
    expr_of,
    form_of,
    hidden_indices,
    indices_of,
    interval,
    is_linear,
    simplify,
    variable,
)
from tcdsl.arith.extents import Extent, is_at_most, maximum, minimum, offset_in, pieces, product, typical, typical_count
from tcdsl.arith.fold import number
from tcdsl.arith.logic import conjunction, conjuncts, guard_negation
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.ragged import is_from_data, rows_of
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Binary, Const, Read, Select, Statement, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.normalise.data_guards import ranges_first
from tcdsl.lower.normalise.domain import Domain, EmptyDomain

# Removing divisions may grow the box by this much: masked points are far cheaper than gathers.
_MAX_GROWTH = 2.5
_MAX_GUARDED_WORK = 0.5  # those of guards go only if that shrinks the box
_MAX_ENUMERATION = 1 << 16
# A gather that visits this many times the points and elements of its scatter is slower, threads and all.
_MAX_WASTE = 8
_MAX_PIVOT_WASTE = 2


def normalise(statement: Statement, target: Array) -> Nest | None:
    """The statement as a nest whose result is its bare Total, or None if it has no points."""
    try:
        plain = _domain(statement)
        dense, narrow = plain.copy(), plain.copy()
        nest = _nest(statement, plain, target)
        for domain, in_guards, limit in ((dense, False, _MAX_GROWTH), (narrow, True, _MAX_GUARDED_WORK)):
            if not nest.ragged and _remove_divisions(domain, in_guards):
                _solve_floors(domain)
                candidate = _nest(statement, domain, target)
                is_as_good = len(candidate.ordered) <= len(nest.ordered) and candidate.volume <= limit * nest.volume
                if is_as_good or nest.volume > _MAX_WASTE * (candidate.volume + target.typical_size):
                    nest = candidate
    except EmptyDomain:
        return None
    return nest


def _domain(statement: Statement) -> Domain:
    domain = Domain({}, [], statement.value)
    for index in statement.indices:
        start, stop = (form_of(simplify(bound, domain.ranges)) for bound in (index.start, index.stop))
        low, high = interval(start, domain.ranges)[0], interval(stop, domain.ranges)[1] - 1
        position = variable(domain.add_index(index.name, low, high))
        domain.require_guard(position - start)
        domain.require_guard(stop - position - 1)
    domain.subscripts = [form_of(simplify(subscript, domain.ranges)) for subscript in statement.subscripts]
    statement = with_arms_as_guards(replace(statement, value=simplify(statement.value, domain.ranges)))
    tests = conjuncts(*(simplify(guard, domain.ranges) for guard in statement.guards))
    for test in ranges_first(tests, domain.ranges):
        domain.require(test)
    domain.pass_on_data_guards()
    domain.value = statement.value
    return domain


def with_arms_as_guards(statement: Statement) -> Statement:
    """A reduction of `c ? x : identity` as one of `x` where `c` holds."""
    value, guards = statement.value, list(statement.guards)
    identity = statement.reduction.identity(value.type) if statement.reduction else None
    while isinstance(value, Select) and identity in (value.then, value.otherwise):
        is_then = value.otherwise is identity
        guards.append(value.condition if is_then else guard_negation(value.condition))
        value = value.then if is_then else value.otherwise
    return replace(statement, value=value, guards=tuple(guards))


def _remove_divisions(domain: Domain, in_guards: bool) -> bool:
    """Write `numerator = divisor * quotient + remainder` for each division that decides an address, or a guard."""
    count, most = 0, len(domain.ranges) + 8
    if in_guards and not _next_division(domain, domain.guards):
        return False
    while count < most and (division := _next_division(domain, _forms(domain, in_guards))):
        numerator, divisor = division
        units, left = domain.unit_indices(numerator), _left_indices(domain)
        index = next((index for index in units if in_guards and index not in left), units[0])
        low, high = interval(numerator, domain.ranges)
        quotient = variable(domain.add_index(index, low // divisor, high // divisor))
        remainder = variable(domain.add_index(index, 0, divisor - 1))
        domain.solve_for(index, numerator - quotient * divisor - remainder)
        count += 1
    return count > 0


def _solve_floors(domain: Domain) -> None:
    """Where `0 <= a - c*x < c` and no index has a unit step, `x` is `a / c`. This undoes a wasteful gather."""
    domain.solve_equalities()
    for _ in range(len(domain.ranges)):
        for band, width in domain.bands():
            floors = [index for index, c in coefficients(band).items() if abs(c) == width]
            if floors and isinstance(width, int) and is_linear(band) and not domain.unit_indices(band):
                index, opposite = max(floors, key=domain.typical_extent), -band + width - 1
                domain.guards = [guard for guard in domain.guards if guard not in (band, opposite)]
                dividend = (band if band[Var(index)] < 0 else opposite).without(Var(index))
                quotient = simplify(Binary("/", expr_of(dividend), number(width), Type.INDEX), domain.ranges)
                domain.substitute({index: form_of(quotient)})
                break
        else:
            return


def _forms(domain: Domain, with_guards: bool) -> list[Form]:
    subscripts = [form_of(s) for read in reads(domain.value, *domain.conditions) for s in read.subscripts]
    return [*domain.equalities, *(domain.guards if with_guards else ()), *domain.subscripts, *subscripts]


def _next_division(domain: Domain, forms: Sequence[Form]) -> tuple[Form, int] | None:
    """`k / 32` goes before `k / 2`, which then splits its remainder. The other way round leaves `(2*q + r) / 32`."""
    found: tuple[Form, int] | None = None
    for atom in (atom for form in forms for atom in form.terms):
        match atom:
            case Binary("/" | "%", left, Const(divisor, _), _) if divisor > 0:
                numerator = form_of(left)
                is_coarser = found is None or (numerator == found[0] and divisor % found[1] == 0)
                if is_coarser and is_linear(numerator) and domain.unit_indices(numerator):
                    found = numerator, int(divisor)
    return found


def _nest(statement: Statement, domain: Domain, target: Array) -> Nest:
    domain.solve_equalities()
    domain.tighten(keep=_bare_indices(domain))
    if statement.reduction is None:
        writers = frozenset(domain.ranges)
    elif domain.ragged:  # other variables would hide which index the data bound
        writers = _bare_indices(domain)
    else:
        _skew_bands(domain)
        scatter = domain.copy()
        writers = _give_each_element_one_writer(domain, target.shape, cover=statement.reset)
        if domain.volume > _MAX_WASTE * (scatter.volume + target.typical_size):  # far more residues than values
            domain, writers = scatter, _bare_indices(scatter)
        domain.tighten(keep=writers)
    # Shifting renames indices, so their roles are read off the subscripts afterwards.
    is_scatter = not _with_rows(_left_indices(domain), domain) <= writers
    domain.start_at_zero()
    left = _with_rows(_left_indices(domain), domain) if statement.reduction else frozenset(domain.ranges)
    inside = bounds_of(domain.subscripts, target.shape)
    return Nest(
        target=Read(target.name, tuple(map(expr_of, domain.subscripts)), target.type),
        extents={index: domain.extent(index) for index in domain.ranges},
        value=domain.value,
        result=Total(domain.value.type),
        reduction=statement.reduction,
        reduced=tuple(index for index in domain.ranges if index not in left),
        guards=tuple(g for g in domain.guards if is_from_data(g) or not any(f.primitive().implies(g) for f in inside)),
        condition=conjunction(domain.conditions),
        ordered=tuple(i for i in domain.ranges if is_scatter and i in left - _bare_indices(domain)),
        ragged=domain.ragged,
    )


def _left_indices(domain: Domain) -> frozenset[str]:
    return frozenset().union(*(indices_of(expr_of(subscript)) for subscript in domain.subscripts))


def _with_rows(left: frozenset[str], domain: Domain) -> frozenset[str]:
    """A ragged index runs inside its rows' loops. So if it is a left one, they scatter rather than reduce."""
    rows = rows_of(domain.guards, left.intersection(domain.ragged))
    return left if rows <= left else _with_rows(left | rows, domain)


def _bare_indices(domain: Domain) -> frozenset[str]:
    """The indices that have a dimension of the target to themselves."""
    return frozenset(i for form in domain.subscripts if len(form.terms) == 1 for i in coefficients(form))


def _skew_bands(domain: Domain) -> None:
    """Where `0 <= y - k < width` and `y` runs further than that, run over `y - k` instead."""
    for _ in range(len(domain.ranges)):
        left = _left_indices(domain)
        for band, width in domain.bands():
            units = [
                index for index in domain.unit_indices(band) if domain.typical_extent(index) > typical_count(width)
            ]
            # A left index is skewed only to undo a stride, which the split by residue then takes up.
            is_strided = any(abs(c) > 1 and index not in left for index, c in coefficients(band).items())
            usable = [index for index in units if index not in left] or (units if is_strided else [])
            if usable and is_linear(band):
                domain.solve_for(usable[0], band - variable(domain.add_index(usable[0], 0, width - 1)))
                domain.tighten(keep=_bare_indices(domain))
                break
        else:
            return


def _give_each_element_one_writer(domain: Domain, shape: Sequence[Extent], cover: bool) -> frozenset[str]:
    """Change variables dimension by dimension; return the indices that an element determines."""
    writers: set[str] = set()
    pending = list(range(len(shape)))

    def unknown(axis: int) -> dict[str, int]:
        return {i: c for i, c in coefficients(domain.subscripts[axis]).items() if i not in writers}

    while ready := [axis for axis in pending if hidden_indices(domain.subscripts[axis]) <= writers]:
        axis = min(ready, key=lambda axis: len(unknown(axis)))
        pending.remove(axis)
        steps = unknown(axis)
        if _is_mixed_radix(steps, domain):
            writers.update(steps)
        elif all(map(is_linear, domain.subscripts)):
            writers.update(_split_by_residue(domain, axis, steps, shape[axis], cover))
    return frozenset(writers)


def _is_mixed_radix(steps: dict[str, int], domain: Domain) -> bool:
    reach: Extent = 0
    for index in sorted(steps, key=lambda index: abs(steps[index])):
        if not is_at_most(reach + 1, abs(steps[index])):
            return False
        reach += abs(steps[index]) * (domain.extent(index) - 1)
    return True


def _split_by_residue(domain: Domain, axis: int, steps: dict[str, int], size: Extent, cover: bool) -> list[str]:
    """Turn `s*q + d*k` into `s*j + d*p`, by `k = period*m + p` and `j = q + (d*period/s)*m`."""
    # The longest index is the pivot, unless another reaches much further: the pivot's step is all that is not wasted.
    longest_first = sorted(steps, key=domain.typical_extent, reverse=True)
    reaches = {index: abs(steps[index]) * domain.typical_extent(index) for index in longest_first}
    for pivot in sorted(reaches, key=lambda index: _MAX_PIVOT_WASTE * reaches[index] < max(reaches.values())):
        stride = steps[pivot]
        periods = {i: abs(stride) // math.gcd(stride, step) for i, step in steps.items() if i != pivot}
        split = [index for index, period in periods.items() if period > 1]
        if len(split) <= 1:
            break
    else:
        return []
    moved = variable(pivot)
    writers = []
    for index, period in periods.items():
        step = steps[index]
        if period > 1:
            # Start the phases where the subscript is a multiple of the stride, so that none sticks out.
            offset = offset_in(domain.subscripts[axis].constant)
            first = next((p for p in range(min(period, 1024)) if (step * p + offset) % stride == 0), 0)
            low, high = domain.ranges[index]
            writers.append(domain.add_index(index, first, first + period - 1))
            whole = domain.add_index(index, (low - first) // period, (high - first) // period)
            domain.substitute({index: variable(whole) * period + variable(writers[-1])})
            index, step = whole, step * period
        moved += variable(index) * (step // stride)
    rest = domain.subscripts[axis] - moved * stride
    rest_low, rest_high = interval(rest, domain.ranges)
    start, last = (-rest_high, size - 1 - rest_low) if stride > 0 else (rest_low - size + 1, rest_high)
    low, high = pieces(start, abs(stride)), last // abs(stride)
    if not cover:
        reached = interval(moved, domain.ranges)
        low, high = maximum(low, reached[0]), minimum(high, reached[1])
    writers.append(domain.add_index(pivot, low, high))
    domain.solve_for(pivot, moved - variable(writers[-1]))
    return writers


def covers(nest: Nest, shape: Sequence[Extent]) -> bool:
    """Whether the left indices, guards aside, reach each element of the target exactly once."""
    forms = [form_of(subscript) for subscript in nest.target.operands]
    used = [index for form in forms for index in coefficients(form)]
    if nest.ordered or nest.ragged_left or not all(map(is_linear, forms)) or sorted(used) != sorted(nest.left):
        return False
    return all(_covers_axis(form, nest, size) for form, size in zip(forms, shape, strict=True))


def _covers_axis(form: Form, nest: Nest, size: Extent) -> bool:
    indices = sorted(coefficients(form), key=lambda index: (abs(form[Var(index)]), nest.typical_extents[index]))
    steps = [(abs(form[Var(index)]), nest.extents[index]) for index in indices]
    low, high = interval(form, nest.ranges)
    if all(step == product(extent for _, extent in steps[:place]) for place, (step, _) in enumerate(steps)):
        return is_at_most(low, 0) and is_at_most(size - 1, high)
    runs = [range(0, step * extent, step) for step, extent in steps if isinstance(extent, int)]
    if len(runs) < len(steps) or not isinstance(size, int) or nest.count(indices) > _MAX_ENUMERATION:
        return False
    reached = sorted(typical(low) + sum(point) for point in itertools.product(*runs))
    return isinstance(low, int) and [value for value in reached if 0 <= value < size] == [*range(size)]
