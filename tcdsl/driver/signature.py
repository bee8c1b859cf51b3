"""All that a call's code depends on besides its def: the target, the type of `num`, and the sizes and strides.

def f(num(N, M) X) -> (Y) { Y(i) +=! X(i, j) }, on a float32 array of shape (8, 3):
CallSignature("cpu", Type.FLOAT32, sizes=(("N", 8), ("M", 3)), strides=(("X", (3, 1)), ("Y", (1,))))

In the signature of a kernel with run-time sizes, any size or stride may be a formula in symbols instead of a number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tcdsl.arith.sizes import Symbols, evaluate, sizes_to_solve
from tcdsl.driver.plain import from_plain, to_plain
from tcdsl.ir.tensor.nodes import Def, Var
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError
from tcdsl.support.spelling import suggest

if TYPE_CHECKING:
    from tcdsl.arith.extents import Extent, Symbol

# For each parameter: a static scalar's value, or an array's shape and its strides in elements.
Layouts: TypeAlias = tuple[int | tuple[tuple[int, ...], tuple[int, ...]], ...]


@dataclass(frozen=True)
class CallSignature:
    """It hashes and pickles."""

    target: str
    num: Type
    sizes: tuple[tuple[str, Extent], ...]  # and static scalars
    strides: tuple[tuple[str, tuple[Extent, ...]], ...]  # of the array arguments, then of the outputs

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """By their numbers. There are none if the sizes are exact."""
        extents = [*(size for _, size in self.sizes), *(step for _, strides in self.strides for step in strides)]
        found = {symbol for extent in extents if not isinstance(extent, int) for symbol in extent.symbols}
        return tuple(sorted(found, key=lambda symbol: symbol.number))

    def at(self, symbols: Sequence[int]) -> CallSignature:
        """The exact signature for these values of the symbols."""

        def value(extent: Extent) -> int:
            return extent if isinstance(extent, int) else extent.at(lambda symbol: symbols[symbol.number])

        sizes = tuple([(name, value(size)) for name, size in self.sizes])
        strides = tuple([(name, tuple(map(value, strides))) for name, strides in self.strides])
        return CallSignature(self.target, self.num, sizes, strides)

    def to_plain(self) -> list[Any]:
        """As data that JSON can hold, and that names no module."""
        return to_plain((self.target, self.num, self.sizes, self.strides))

    def __reduce__(self) -> tuple[Any, ...]:
        return signature_from_plain, (self.to_plain(),)


def signature_from_plain(rows: list[Any]) -> CallSignature:
    return CallSignature(*from_plain(rows))


def check_target(target: object) -> str:
    family, colon, name = target.partition(":") if isinstance(target, str) else ("", "", "")
    if target != "reference" and (family not in ("cpu", "cuda") or (colon and not name)):
        hint = suggest(target, ("cpu", "cpu:<LLVM cpu name>", "cuda", "cuda:sm_90", "reference"), "targets")
        if family.lower() == "gpu":  # the nearest spelling is cpu
            hint = "did you mean cuda?"
        raise ArgumentError(f"{target!r} is not a target", hint=hint)
    return str(target)


def size_places(definition: Def) -> dict[str, tuple[int, int | None]]:
    """Where a call has each of a signature's sizes, in their order: the parameter, and for an array the axis.

    A size that never stands alone has the place of the dimension that `size_solver` works it out from.
    """
    parameters = list(enumerate(definition.parameters))
    places: dict[str, tuple[int, int | None]] = {p.name: (n, None) for n, p in parameters if p.static}
    for position, parameter in parameters:
        for axis, dim in enumerate(parameter.shape):
            if isinstance(dim, Var):
                places.setdefault(dim.name, (position, axis))
    positions = {parameter.name: position for position, parameter in parameters}
    return places | {size.name: (positions[size.parameter.name], size.axis) for size in sizes_to_solve(definition)}


def size_solver(definition: Def, symbols: Symbols | None = None) -> Callable[[Iterable[Any]], dict[str, Any]]:
    """A function from what a call has at the `size_places` to its sizes. It checks no shape against them."""
    names = list(size_places(definition))
    formulas = {size.name: size.formula for size in sizes_to_solve(definition)}

    def solve(values: Iterable[Any]) -> dict[str, Any]:
        sizes = dict(zip(names, values, strict=True))
        for name, formula in formulas.items():
            sizes[name] = evaluate(formula, sizes, symbols=symbols)
        return sizes

    return solve
