"""The run-time sizes that a user declares with `Dynamic`: their signature, and the calls of their Kernel.

def f(float(N, M) X) -> (Y) { Y(i) +=! X(i, j) }
declared_signature(origin, "cpu", num, [Spec((Dynamic(64), 3), "float32")]).sizes   ->  (("N", a symbol), ("M", 3))
DeclaredCalls(prepared, prepare).bind(layouts)                                      ->  a BoundCall, at any N
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tcdsl.arith.extents import Extent, Size, most, typical
from tcdsl.arith.size_formulas import size_margins
from tcdsl.arith.sizes import bind_sizes
from tcdsl.driver.binding import Binder
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.origin import Origin
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.roles import constant_names
from tcdsl.driver.signature import CallSignature, Layouts
from tcdsl.driver.spec import Dynamic, Spec
from tcdsl.driver.symbols import Draft
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Def, Parameter, Var, variables
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import canonical_strides, dense_strides, dimension_order, element_strides
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import ArgumentError, LimitError, ShapeError
from tcdsl.support.lru import Lru

# What `Dynamic()` is planned for: the first of these at which the def makes sense.
_DEFAULT_TYPICAL = (256, 1024, 4096, 16384, 65536)


def declared_signature(
    origin: Origin, target: str, num: Type, arguments: Sequence[Any], takes_slices: bool
) -> CallSignature:
    """For converted arguments. With `takes_slices`, a Spec's array may be cut from one that is longer where Dynamic."""
    definition = origin.bound(num)
    named = dict(zip(definition.parameters, arguments, strict=True))
    given = _given_sizes(definition, named)

    def drafted(default: int) -> Draft:
        draft = Draft(origin, target, num)
        for name, size in given.items():
            is_number = isinstance(size, int)
            draft.sizes[name] = size if is_number else draft.size_symbol([name], size.typical_or(default))
        return draft

    draft = drafted(_DEFAULT_TYPICAL[0])
    _check(draft, named)
    sensible = (d for d in map(drafted, _DEFAULT_TYPICAL) if all(typical(m) >= 0 for m in _margins(d)))
    draft, orders = next(sensible, draft), {}
    for parameter, x in named.items():
        if isinstance(x, Spec):
            draft.strides[parameter.name] = _row_major(draft, parameter.name, takes_slices)
        elif not parameter.static:
            draft.strides[parameter.name] = strides = element_strides(x)
            orders[parameter.name] = dimension_order(x.shape, strides)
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
    return given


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
        return typical(sizes.get(getattr(dim, "name", ""), size.typical_or(_DEFAULT_TYPICAL[0])))

    statics = {p.name: example(x, p) for p, x in named.items() if p.static}
    shapes = {
        p.name: tuple(map(example, x.shape, (*p.shape, *[None] * len(x.shape))))
        for p, x in named.items()
        if not p.static
    }
    bind_sizes(definition, shapes, statics)
    raise ShapeError(f"no sizes fit these arguments of {definition.name}")


def _row_major(draft: Draft, name: str, takes_slices: bool) -> tuple[Extent, ...]:
    """A stride over a Dynamic dimension is a symbol of its own, so that `cache[:, :n]` is read in place.

    Dynamic neighbours, such as an image's height and width, stay together, since their loops may then run as one.
    """
    shape, strides = draft.shape(name), list[Extent]()
    step: Extent = 1
    inner: Extent = 1
    is_cut = False
    for axis, size in reversed(list(enumerate(shape))):
        if size != 1:
            if takes_slices and isinstance(inner, Size) and (is_cut or isinstance(size, int)):
                step, is_cut = draft.stride_symbol(name, axis, max(typical(step), 1)), True
            inner = size
        strides.insert(0, step)
        step = step * (size or 1)
    return tuple(strides)


class DeclaredCalls:
    """Only an array without a Dynamic dimension gets code of its own for other strides, as in any Kernel."""

    def __init__(self, prepared: PreparedCall, prepare: Callable[[CallSignature], PreparedCall]) -> None:
        self._prepared, self._prepare = prepared, prepare
        self._binder = Binder(prepared)
        self._variants: Lru[Binder] = Lru(16)
        parameters, shapes = prepared.definition.parameters, prepared.extents
        self.varying = [n for n in prepared.inputs if not all(isinstance(s, int) for s in shapes[parameters[n].name])]

    def bind(self, layouts: Layouts) -> BoundCall | None:
        """For any strides, None unless the arrays at `varying` fit, as they do if they are dense and row-major."""
        return self._binder.fit(layouts) or self._bind_variant(layouts)

    def _bind_variant(self, layouts: Any) -> BoundCall | None:
        prepared = self._prepared
        steady = {prepared.definition.parameters[n].name: layouts[n] for n in prepared.inputs if n not in self.varying}
        if any(shape != prepared.shapes[name] for name, (shape, _) in steady.items()):
            return None
        key = tuple([(name, canonical_strides(*layout)) for name, layout in steady.items()])
        return (self._variants.get(key) or self._variants.put(key, self._variant(dict(key)))).fit(layouts)

    @compiler_entry
    def _variant(self, strides: Mapping[str, tuple[int, ...]]) -> Binder:
        prepared, signature = self._prepared, self._prepared.signature
        draft = Draft(prepared.origin, signature.target, signature.num)
        draft.sizes, draft.strides = dict(signature.sizes), {**dict(signature.strides), **strides}
        orders = {name: dimension_order(prepared.shapes[name], steps) for name, steps in strides.items()}
        return Binder(self._prepare(draft.finish(orders)))

    def fits_if_dense(self, layouts: Any) -> bool:
        dense = [(x[0], dense_strides(x[0])) if n in self.varying else x for n, x in enumerate(layouts)]
        return self.bind(tuple(dense)) is not None

    @compiler_entry
    def refuse(self, exact: Any) -> NoReturn:
        """For a call whose shapes suit the def, but not this kernel."""
        from tcdsl.driver import pipeline

        definition = self._prepared.definition
        pipeline.fix(definition, dict(exact.sizes), dict(exact.strides))  # which words a subscript out of bounds
        sizes = ", ".join(f"{name}={value}" for name, value in exact.sizes)
        raise LimitError(
            f"a kernel of {definition.name} with run-time sizes cannot take {sizes}",
            hint=f"call {definition.name} itself, or compile it for these sizes",
        )
