"""The kernels with run-time sizes that a def gets without being asked.

A *family* is calls that one kernel can serve well: their arrays are laid out alike, and they agree on the sizes that
must be constants, such as a stride. Its *general* kernel has a symbol for each size that has changed. A *class* is
those of its calls whose sizes are far from that kernel's plan in the same way. It can earn a kernel too.

calls with N = 100, 120, 90   ->  an exact kernel; the general one, planned for N = 120; the general one again
many calls with N = 1         ->  the general one, and in time one for the class N = 1
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tcdsl.driver import work
from tcdsl.driver.binding import Binder
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.origin import Origin
from tcdsl.driver.patterns import SHORT, Pattern
from tcdsl.driver.prepared import Prepare
from tcdsl.driver.roles import constant_names, look_backs
from tcdsl.driver.signature import CallSignature, Layouts
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import Error
from tcdsl.support.lru import Lru
from tcdsl.support.thresholds import MAX_LOOK_BACK

_MAX_CONSTANTS = 128  # sets of values, for one def
_MAX_LAYOUTS = 32  # families that have the same constants
_MAX_CLASSES = 8  # kernels of a family, besides the general one
_COUNTED_CLASSES = 64
_MAX_SYMBOLS = 24  # with more, a kernel takes as long to compile as dozens of exact ones, and is slower

# A size is large from this many times the one that was planned for: a matmul's plan for 512 rows is as good as any up
# to 2,000.
_FAR_LARGER = 8
_MIDDLING, _LARGE = "middling", "large"

# The work that earns a class its kernel, in compiles. A short size often wastes most lanes, so it soon pays.
_SHORT_PRICE, _LARGE_PRICE = 1, 4
# Beyond its first kernels a family must also have made this many calls in the class, so that few calls never compile
# many kernels, however long they run.
_FIRST_KERNELS, _LATER_CALLS = 3, 100

Class = tuple[int | str, ...]  # for each size that has changed: its value if that is short, else _MIDDLING or _LARGE


@dataclass(slots=True)
class _Account:
    calls: int = 0
    work: int = 0


class _Kernels:
    """Those of one pattern. A family swaps them all at once, so that no thread sees a mixture."""

    def __init__(self, pattern: Pattern, general: Binder) -> None:
        self.pattern, self.general = pattern, general
        planned = general.prepared.sizes
        self.large_from = [
            (position, _FAR_LARGER * max(planned[name], SHORT))
            for position, name in enumerate(planned)
            if name in pattern.changed
        ]
        self.by_class: dict[Class, Binder] = {}
        self.accounts: Lru[_Account] = Lru(_COUNTED_CLASSES)

    def class_of(self, sizes: Sequence[int]) -> Class | None:
        """None for the sizes that the general kernel suits."""
        kinds: list[int | str] = []
        for position, large in self.large_from:
            size = sizes[position]
            kinds.append(_LARGE if size >= large else size if 0 <= size <= SHORT else _MIDDLING)
        return None if kinds.count(_MIDDLING) == len(kinds) else tuple(kinds)


class Family:
    def __init__(self, origin: Origin, first: CallSignature) -> None:
        self._pattern = Pattern(origin, (first,))
        self._kernels: _Kernels | None = None
        self._kernel_count = 1
        self.compile_time = work.compile_time(origin.generic, first.target)

    def fit(self, layouts: Layouts, sizes: Sequence[int]) -> BoundCall | None:
        kernels = self._kernels
        if kernels is None:
            return None
        own = kernels.by_class and kernels.by_class.get(kernels.class_of(sizes) or ())
        return (own and own.fit(layouts)) or kernels.general.fit(layouts)

    def count(self, sizes: Sequence[int], calls: int, work: int, prepare: Prepare) -> bool:
        """Count calls of these sizes, each with this work. True if their class has now earned a kernel."""
        kernels = self._kernels
        assert kernels
        kind = kernels.class_of(sizes)
        if kind is None or kind in kernels.by_class or len(kernels.by_class) >= _MAX_CLASSES:
            return False
        account = kernels.accounts.get(kind) or kernels.accounts.put(kind, _Account())
        account.calls += calls
        account.work += calls * work
        if account.work < self.compile_time * (_LARGE_PRICE if _is_only_large(kind) else _SHORT_PRICE):
            return False
        if self._kernel_count >= _FIRST_KERNELS and account.calls < _LATER_CALLS:
            return False
        self._add_class(kernels, kind, sizes, prepare)
        return True

    @compiler_entry
    def _add_class(self, kernels: _Kernels, kind: Class, sizes: Sequence[int], prepare: Prepare) -> None:
        typical, constants = dict(kernels.general.prepared.sizes), set()
        names = list(typical)
        for (position, _), part in zip(kernels.large_from, kind, strict=True):
            if part != _MIDDLING:
                typical[names[position]] = sizes[position]
            if isinstance(part, int):
                constants.add(names[position])
        signature = kernels.pattern.signature(typical, constants)
        if signature.symbols and (binder := _binder(signature, prepare)):
            kernels.by_class[kind] = binder
        self._kernel_count += 1

    def wider(self, signature: CallSignature) -> Pattern | None:
        """The pattern with this call too, if it is of the family."""
        return self._pattern.including(signature)

    def widen(self, pattern: Pattern, layouts: Layouts, prepare: Prepare) -> bool:
        """False, with nothing changed, if the call is out of bounds or beyond the limits of run-time sizes."""
        signature = pattern.signature(pattern.typical_sizes())
        if not 0 < len(signature.symbols) <= _MAX_SYMBOLS:
            return False
        if not (general := _binder(signature, prepare)) or not general.fit(layouts):
            return False
        self._pattern, self._kernels = pattern, _Kernels(pattern, general)
        self._kernel_count += 1
        return True


def _is_only_large(kind: Class) -> bool:
    return not any(isinstance(part, int) for part in kind)


def _binder(signature: CallSignature, prepare: Prepare) -> Binder | None:
    try:
        prepared = prepare(signature)
    except Error:  # it is wrong at every size, and the exact kernel says so best
        return None
    return Binder(prepared, work.run_time(prepared.definition, dict(signature.sizes), signature.target))


class Families:
    """Those of one def, target and type of `num`."""

    def __init__(self, origin: Origin, first: CallSignature) -> None:
        self._origin = origin
        definition = origin.bound(first.num)
        constants, orders = constant_names(definition), look_backs(definition)
        positions = [position for position, (name, _) in enumerate(first.sizes) if name in constants]
        self._fixed = operator.itemgetter(slice(0), *positions)  # the slice lets there be none
        self._orders = [position for position, (name, _) in enumerate(first.sizes) if name in orders]
        self._by_constants: Lru[list[Family]] = Lru(_MAX_CONSTANTS)
        exact: Any = tuple([size for _, size in first.sizes])
        self._by_constants.put(self._constants(exact), [Family(origin, first)])

    def _constants(self, sizes: tuple[int, ...]) -> Hashable:
        """A filter's order counts while it is short: a kernel for just that one is ten times as fast."""
        fixed: Hashable = self._fixed(sizes)
        if not self._orders:
            return fixed
        return fixed, *[min(sizes[position], MAX_LOOK_BACK + 1) for position in self._orders]

    def of(self, sizes: tuple[int, ...]) -> Sequence[Family]:
        """Those that a call with these sizes may be of."""
        return self._by_constants.get(self._constants(sizes)) or ()

    def admit(
        self, signature: CallSignature, layouts: Layouts, sizes: tuple[int, ...], prepare: Prepare
    ) -> Family | None:
        """For a call that no kernel fits: its family, with a wider one. None if it is to get an exact kernel."""
        families = self._by_constants.put(self._constants(sizes), [])
        for family in families:
            if pattern := family.wider(signature):
                return family if family.widen(pattern, layouts, prepare) else None
        prepare(signature)  # a call that fails founds no family
        families[_MAX_LAYOUTS - 1 :] = [Family(self._origin, signature)]
        return None
