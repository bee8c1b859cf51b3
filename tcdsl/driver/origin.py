"""What a Routine is made from: one def of a file, checked once for each type that `num` takes.

reparse(source, "f", {}, False).generic            ->  the Def with `num` unbound
reparse(source, "f", {}, False).bound(Type.INT8)   ->  the Def for int8
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from tcdsl.driver.checked_file import CheckedFile
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.tensor.renaming import with_names_of
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import dense_strides, dimension_order
from tcdsl.runtime.disk_cache import remembered_data
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import ArgumentError, Source
from tcdsl.support.precision import Precision

if TYPE_CHECKING:
    from tcdsl.driver.recipe import Recipe

# For an output: its dimensions from outermost to innermost, or the input whose order it follows.
# An input has one only if that is to be asked of XLA, whose arrays have no strides while they are traced.
Orders: TypeAlias = Mapping[str, tuple[int, ...] | str]
Layout: TypeAlias = tuple[Sequence[int], Sequence[int]]


@dataclass(eq=False, repr=False)
class Origin:
    """Compiled code is found by the identity of its Origin, so a copy that `replace` makes shares none.

    That is also what keeps the two precisions apart in every cache in memory: each has an Origin of its own.
    """

    file: CheckedFile
    generic: Def
    orders: Orders
    is_gradient: bool = False
    former: FormerText | None = None
    # Tests lower in other ways than the default. Such code follows no tuning record, and stays out of the disk cache.
    recipe: Recipe | None = None
    precision: Precision = Precision.STRICT
    saved: tuple[str, ...] = ()  # the parameters and outputs that only carry temporaries to a backward pass

    def __post_init__(self) -> None:
        self.key = self.file.key, self.generic.name  # for the disk cache
        self.versions = itertools.count(1)  # numbers the signatures that it is compiled for
        self.kernel_count = 0  # of those whose code has been compiled or loaded
        self.choosers: dict[tuple[str, Type], Any] = {}  # what `choice` has seen of its calls, by target and `num`
        self._bound: dict[Type, Def] = {}
        self.twins: dict[Precision, Origin] = {}  # those that `at` has made

    def __reduce__(self) -> tuple[Any, ...]:
        orders = tuple(self.orders.items())
        fields = self.file.source, self.generic.name, orders, self.is_gradient, self.former
        if self.saved:
            return _restore, (*fields, self.precision.value, self.saved)
        return _restore, fields if self.precision is Precision.STRICT else (*fields, self.precision.value)

    def __deepcopy__(self, memo: object) -> Origin:
        return self

    def at(self, precision: Precision) -> Origin:
        """The same def with this precision."""
        if precision is self.precision:
            return self
        return self.twins.get(precision) or self.twins.setdefault(precision, replace(self, precision=precision))

    def bound(self, num: Type) -> Def:
        if num not in self._bound:
            name = self.generic.name
            if self.is_gradient and not num.is_float:
                message = f"{name} is a gradient, and {num.value} values have none"
                raise ArgumentError(message, hint="pass floating arrays for the num arguments")
            is_generic = re.search(r"\bnum\b", self.source)
            if self.is_gradient and num.is_complex:
                self._bound[num] = self._derived_again(num)
            else:
                self._bound[num] = self.file.bound(name, num) if is_generic else self.generic
        return self._bound[num]

    def _derived_again(self, num: Type) -> Def:
        """The text of a derivative takes `num` for a real type: it conjugates nothing."""
        if not self.former:
            message = f"{self.generic.name} was derived for real numbers, but num is {num.value} here"
            raise ArgumentError(message, hint="derive it again from the original def, with tcdsl.grad or tcdsl.jvp")
        return with_names_of(self.generic, self.former.derive_for(num))

    def output_strides(self, name: str, shape: Sequence[int], layout_of: Callable[[str], Layout]) -> tuple[int, ...]:
        """Those of a new output of this shape. `layout_of` gives an input's shape and strides, should it follow one."""
        order = self.orders.get(name)
        return dense_strides(shape, dimension_order(*layout_of(order)) if isinstance(order, str) else order)

    @property
    def source(self) -> str:
        """The def's text, with that of the defs that it calls."""
        return self.file.text_with_callees(self.generic.name)

    def sources(self) -> Iterator[str]:
        """The texts that a tuning record may be kept under, the present one first."""
        yield self.source
        if self.former:
            yield self.former.text


@dataclass(frozen=True)
class FormerText:
    """How a derivative was made, and so its other texts.

    `text` is the one that it had in the first release. Only a user who has tuning records needs it derived.
    """

    primal: Origin
    is_forward: bool
    wrt: tuple[str, ...] | None
    of: tuple[str, ...] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return FormerText, (self.primal, self.is_forward, self.wrt, self.of)  # the same bytes once `text` is known

    @functools.cached_property
    def text(self) -> str:
        return str(remembered_data(("former", self.primal.key, self.is_forward, self.wrt, self.of), self._derive))

    @compiler_entry
    def derive_for(self, num: Type) -> Def:
        """The derivative of the primal with `num` bound."""

        def derive() -> str:
            from tcdsl.transforms.derivatives import gradient_source, tangent_source

            return (tangent_source if self.is_forward else gradient_source)(self.primal.bound(num), self.wrt, self.of)

        text = remembered_data(("bound", self.primal.key, self.is_forward, self.wrt, self.of, num.value), derive)
        kind = "tangent" if self.is_forward else "gradient"
        return reparse(Source(f"<{kind} of {self.primal.generic.name}>", text), None, {}, True).generic

    @compiler_entry
    def _derive(self) -> str:
        from tcdsl.transforms.derivatives import former_source

        def parsed(text: str) -> Origin:
            return reparse(Source("<former>", text), None, {}, True)

        primal = parsed(self.primal.former.text) if self.primal.former else self.primal
        return parsed(former_source(primal.generic, self.is_forward, self.wrt, self.of)).source


def reparse(source: Source, name: str | None, orders: Orders, is_gradient: bool) -> Origin:
    """An Origin from text that was generated or seen before, so that its warnings would be noise.

    With no name, it is the last def.
    """
    file = CheckedFile(source)
    return Origin(file, file.generic(name or file.names[-1]), orders, is_gradient)


@functools.lru_cache(maxsize=128)
def _restore(
    source: Source,
    name: str,
    orders: tuple[Any, ...],
    is_gradient: bool,
    former: FormerText | None = None,
    precision: str = "strict",
    saved: tuple[str, ...] = (),
) -> Origin:
    """A worker gets its Function anew with every task. Code is found by Origin, so equal ones must be the same."""
    origin = reparse(source, name, dict(orders), is_gradient)
    return replace(origin, former=former, precision=Precision(precision), saved=saved)
