"""The run-time sizes that a user declares with `Dynamic`: their signature, and the calls of their Kernel.

def f(float(N, M) X) -> (Y) { Y(i) +=! X(i, j) }
declared_signature(origin, "cpu", num, [Spec((Dynamic(64), 3), "float32")]).sizes   ->  (("N", a symbol), ("M", 3))
DeclaredCalls(prepared, prepare).bind(layouts)                                      ->  a BoundCall, at any N
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tcdsl.arith.extents import Extent, Size, most, typical
from tcdsl.arith.size_formulas import size_margins
from tcdsl.arith.sizes import bind_sizes, evaluate, sizes_to_solve
from tcdsl.arith.solved_sizes import SolvedSize
from tcdsl.driver.binding import Binder
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.origin import Origin
from tcdsl.driver.prepared import Prepare, PreparedCall
from tcdsl.driver.roles import constant_names
from tcdsl.driver.signature import CallSignature, Layouts
from tcdsl.driver.spec import DEFAULT_TYPICAL, Dynamic, Spec
from tcdsl.driver.symbols import Draft
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Def, Parameter, Var, variables
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import canonical_strides, dense_strides, dimension_order, element_strides
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import ArgumentError, LimitError, ShapeError
from tcdsl.support.lru import Lru

# What `Dynamic()` is planned for: the first of these at which the def makes sense.
_DEFAULTS = [DEFAULT_TYPICAL * 4**step for step in range(5)]
_SMALL_DEFAULTS = (16, 4, 2, 1)  # for a tensor with many such dimensions

_LEAST_SLICED_RUN = 64  # elements. A sum over rows of 10 takes 2.3 times as long if they may be apart.


def declared_signature(
    origin: Origin, target: str, num: Type, arguments: Sequence[Any], takes_slices: bool
) -> CallSignature:
    """For converted arguments. With `takes_slices`, a Spec's array may be cut from one that is longer where Dynamic."""
    definition = origin.bound(num)
    named = dict(zip(definition.parameters, arguments, strict=True))
    draft = declared_draft(origin, target, num, _given_sizes(definition, named))
    _check(draft, named)
    steady = {p.name: element_strides(x) for p, x in named.items() if not (p.static or isinstance(x, Spec))}
    return _with_strides(draft, steady, {}, takes_slices)


def declared_draft(origin: Origin, target: str, num: Type, given: Mapping[str, int | Dynamic]) -> Draft:
    """It has the sizes, with a symbol for each Dynamic, but no strides yet."""

    def drafted(default: int) -> Draft:
        draft = Draft(origin, target, num)
        for name, size in given.items():
            draft.sizes[name] = size if isinstance(size, int) else draft.size_symbol([name], size.typical_or(default))
        return draft

    sensible = (d for d in map(drafted, _DEFAULTS) if all(typical(m) >= 0 for m in _margins(d)))
    draft = next(sensible, None) or drafted(DEFAULT_TYPICAL)
    if draft.is_plausible:
        return draft
    smaller = (d for d in map(drafted, _SMALL_DEFAULTS) if all(typical(m) >= 0 for m in _margins(d)))
    return next((d for d in smaller if d.is_plausible), draft)


def _with_strides(
    draft: Draft, steady: Mapping[str, tuple[int, ...]], orders: Mapping[str, Sequence[int]], takes_slices: bool
) -> CallSignature:
    """The arrays that `steady` has no strides for are dense, and row-major unless `orders` has them."""
    orders = dict(orders)
    for name in [p.name for p in draft.definition.parameters if not p.static]:
        if name in steady:
            draft.strides[name] = steady[name]
            orders[name] = dimension_order(list(map(typical, draft.shape(name))), steady[name])
        else:
            draft.strides[name] = _dense(draft, name, orders.get(name), takes_slices)
    return draft.finish(orders)


def _margins(draft: Draft) -> list[Extent]:
    return size_margins(draft.definition, draft.sizes)


def _given_sizes(definition: Def, named: Mapping[Parameter, Any]) -> dict[str, Any]:
    """A number or a Dynamic for each name, in the order of `bind_sizes`."""
    uses = [(p.name, x, p) for p, x in named.items() if p.static]
    for parameter, x in named.items():
        if not parameter.static:
            if len(x.shape) != len(parameter.shape):
                _refuse(definition, named, {})
            dims = zip(parameter.shape, x.shape, strict=True)
            uses += [(dim.name, size, parameter) for dim, size in dims if isinstance(dim, Var)]
    constants, given = constant_names(definition), dict[str, Any]()
    for name, size, parameter in uses:
        first = given.setdefault(name, size)
        if isinstance(size, Dynamic) != isinstance(first, Dynamic):
            owner = next(p for other, _, p in uses if other == name)
            raise ShapeError(
                f"{name} is {first} in {owner.name}, but {size} in {parameter.name}",
                parameter.span,
                hint=f"make {name} a Dynamic wherever it is used, with a Spec for each array that has it",
            )
        if isinstance(size, Dynamic):
            if name in constants:
                message = f"{name} cannot be Dynamic, as {constants[name]}"
                raise ArgumentError(message, parameter.span, hint=f"give {name} as a number")
            given[name] = max(first, size, key=lambda each: each.typical_or(-1))
    for solved in sizes_to_solve(definition):
        length = named[solved.parameter].shape[solved.axis]
        given[solved.name] = _solved_size(solved, {**given, solved.name: length})
        if isinstance(length, Dynamic) and solved.name in constants:
            message = f"{solved.name} cannot be Dynamic, as {constants[solved.name]}"
            raise ArgumentError(message, solved.parameter.span, hint=f"give {solved.parameter.name} a fixed shape")
    return given


def _solved_size(size: SolvedSize, given: Mapping[str, int | Dynamic]) -> int | Dynamic:
    """`given` has the length of its dimension under its name. If no size fits that, `_check` will say so."""
    length = given[size.name]
    if isinstance(length, Dynamic) and length.typical_or(-1) < 0:
        return length
    numbers = {name: x if isinstance(x, int) else x.typical_or(DEFAULT_TYPICAL) for name, x in given.items()}
    value = max(int(evaluate(size.formula, numbers)), 0) if evaluate(size.factor, numbers) else 0
    return Dynamic(value) if isinstance(length, Dynamic) else value


def _check(draft: Draft, named: Mapping[Parameter, Any]) -> None:
    """Raise what is wrong at every size."""
    for parameter, x in named.items():
        dims = zip(parameter.shape, draft.shape(parameter.name), () if parameter.static else x.shape, strict=True)
        for axis, (dim, wanted, size) in enumerate(dims):
            if isinstance(wanted, Size) != isinstance(size, Dynamic):
                kind = "a run-time size" if isinstance(wanted, Size) else f"always {wanted}"
                names = ", ".join(variables(dim))
                raise ShapeError(
                    f"dimension {axis} of {parameter.name} is {size}, but must be {brief(dim)}, which is {kind}",
                    parameter.span,
                    hint=f"make both it and {names} Dynamic, or neither" if names else f"give it as {wanted}",
                )
            if isinstance(wanted, int) and wanted != size:
                _refuse(draft.definition, named, draft.sizes)
    if any(most(margin) < 0 for margin in _margins(draft)):
        _refuse(draft.definition, named, draft.sizes)


def _refuse(definition: Def, named: Mapping[Parameter, Any], sizes: Mapping[str, Extent]) -> NoReturn:
    """With the error that a call at the typical sizes gets."""

    def example(size: Any, dim: Any = None) -> int:
        if not isinstance(size, Dynamic):
            return int(size)
        return typical(sizes.get(getattr(dim, "name", ""), size.typical_or(DEFAULT_TYPICAL)))

    statics = {p.name: example(x, p) for p, x in named.items() if p.static}
    shapes = {
        p.name: tuple(map(example, x.shape, (*p.shape, *[None] * len(x.shape))))
        for p, x in named.items()
        if not p.static
    }
    bind_sizes(definition, shapes, statics)
    raise ShapeError(f"no sizes fit these arguments of {definition.name}")


def _dense(draft: Draft, name: str, order: Sequence[int] | None, takes_slices: bool) -> tuple[Extent, ...]:
    """A stride over a Dynamic dimension is a symbol of its own, so that `cache[:, :n]` is read in place.

    Short rows, and Dynamic neighbours such as an image's height and width, stay together: their loops may run as one.
    """
    shape = draft.shape(name)
    strides: list[Extent] = [0] * len(shape)
    step: Extent = 1
    inner: Extent = 1
    is_cut = False
    for axis in reversed(order or range(len(shape))):
        if (size := shape[axis]) != 1:
            is_apart = isinstance(size, int) and typical(step) >= _LEAST_SLICED_RUN
            if takes_slices and isinstance(inner, Size) and (is_cut or is_apart):
                step, is_cut = draft.stride_symbol(name, axis, max(typical(step), 1)), True
            inner = size
        strides[axis] = step
        step = step * (size or 1)
    return tuple(strides)


class DeclaredCalls:
    """As in any Kernel, other strides get code of their own, but only a few of them for an array with a Dynamic.

    Such an array gets code for each order of its dimensions. If it has gaps that this code does not expect, as `x[::2]`
    has, it is copied, since gaps can change with every size.
    """

    def __init__(self, prepared: PreparedCall, prepare: Prepare) -> None:
        self._prepared, self._prepare = prepared, prepare
        self._binder = self._latest = Binder(prepared)
        self._variants: Lru[Binder] = Lru(16)
        self._names = {n: prepared.definition.parameters[n].name for n in prepared.inputs}
        self.varying = [n for n, name in self._names.items() if prepared.extents[name] != prepared.shapes[name]]

    def bind(self, layouts: Layouts) -> BoundCall | None:
        """None if the sizes do not fit, or if the arrays at `varying` have to be copied."""
        return self._binder.fit(layouts) or self._bind_variant(layouts)

    def _bind_variant(self, layouts: Any) -> BoundCall | None:
        steady, orders = {}, {}
        for position, name in self._names.items():
            shape, strides = layouts[position]
            if position in self.varying and len(shape) == len(self._prepared.shapes[name]):
                orders[name] = dimension_order(shape, canonical_strides(shape, strides))
            elif shape == self._prepared.shapes[name]:
                steady[name] = canonical_strides(shape, strides)
            else:
                return None
        key = tuple(steady.values()), tuple(orders.values())
        if binder := self._variants.get(key):
            return binder.fit(layouts)
        # A size of 1 hides its place in the order, so such a call may fit the code of the one before.
        if call := self._latest.fit(layouts):
            return call
        self._latest = self._variants.put(key, self._variant(steady, orders))
        return self._latest.fit(layouts)

    @compiler_entry
    def _variant(self, steady: Mapping[str, tuple[int, ...]], orders: Mapping[str, Sequence[int]]) -> Binder:
        signature = self._prepared.signature
        draft = Draft(self._prepared.origin, signature.target, signature.num)
        for name, size in signature.sizes:
            draft.sizes[name] = size if isinstance(size, int) else draft.size_symbol([name], size.typical)
        return Binder(self._prepare(_with_strides(draft, steady, orders, takes_slices=True)))

    def fits_if_dense(self, layouts: Any) -> bool:
        dense = [
            (x[0], dense_strides(x[0], dimension_order(*x))) if n in self.varying else x for n, x in enumerate(layouts)
        ]
        return self.bind(tuple(dense)) is not None

    @compiler_entry
    def refuse(self, exact: CallSignature) -> NoReturn:
        """For a call whose shapes suit the def, but not this kernel."""
        from tcdsl.driver import pipeline

        definition = self._prepared.definition
        pipeline.fix(definition, dict(exact.sizes), dict(exact.strides))  # which words a subscript out of bounds
        sizes = ", ".join(f"{name}={value}" for name, value in exact.sizes)
        raise LimitError(
            f"a kernel of {definition.name} with run-time sizes cannot take {sizes}",
            hint=f"call {definition.name} itself, or compile it for these sizes",
        )
