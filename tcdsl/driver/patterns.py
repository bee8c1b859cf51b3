"""The narrowest signature with run-time sizes that fits some calls of a def.

def f(float(N, C) X, float(R, M) B), called with N=R=8, C=3, M=4 and with N=R=5, C=3, M=4:
pattern.signature(pattern.typical_sizes()).sizes   ->  N = R = one symbol, planned for 64; C = 3, M = 4

Sizes that have been equal in every call share a symbol. A stride is a product of sizes if it has always been that, else
a number if it has never changed, as in a slice of a key cache, and else a symbol of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tcdsl.arith.extents import Extent, typical
from tcdsl.arith.sizes import all_tensors, shape_of
from tcdsl.driver.origin import Origin
from tcdsl.driver.roles import offsets, periods, taps
from tcdsl.driver.signature import CallSignature
from tcdsl.driver.symbols import Draft

SHORT = 8  # a size up to this fills no vector

# A plan for a long loop is fairly good on a short one, but not the reverse, and the first sizes seen may be the least.
_LEAST_TYPICAL = 64


class Pattern:
    def __init__(self, origin: Origin, calls: Sequence[CallSignature]) -> None:
        """`calls` have exact sizes."""
        self._origin, self._calls = origin, calls
        self._definition = definition = origin.bound(calls[0].num)
        exact: Any = calls
        self._sizes: list[dict[str, int]] = [dict(call.sizes) for call in exact]
        self._values = {name: tuple([sizes[name] for sizes in self._sizes]) for name in self._sizes[0]}
        self.changed = {name for name, values in self._values.items() if len(set(values)) > 1}
        self._arrays = {
            p.name: _Array([shape_of(p, sizes) for sizes in self._sizes], [dict(c.strides)[p.name] for c in exact])
            for p in definition.parameters
            if not p.static
        }

    def including(self, call: CallSignature) -> Pattern | None:
        """None if one kernel for this call and the others would be slow for all of them."""
        wider = Pattern(self._origin, (*self._calls, call))
        if not all(array.is_one_layout() for array in wider._arrays.values()):
            return None
        # In `B(n % R)`, an R of 1 broadcasts and an R of N changes nothing. A mixture would divide at every point.
        for name in periods(self._definition) & wider.changed:
            values = wider._values[name]
            was_free = name in self.changed and len(self._tied(name)) == 1
            if not was_free and len(wider._tied(name)) == 1 and 1 in (max(values[:-1]), values[-1]):
                return None
        return wider

    def _tied(self, name: str) -> list[str]:
        return [other for other, values in self._values.items() if values == self._values[name]]

    def typical_sizes(self) -> dict[str, int]:
        """The largest values seen, and for the lengths of loops no small ones."""
        largest = {name: max(values) for name, values in self._values.items()}
        kept = offsets(self._definition) | taps(self._definition, self._sizes[-1], SHORT)
        raised = [name for name in self.changed if not kept.issuperset(self._tied(name))]
        sizes = largest | {name: max(largest[name], _LEAST_TYPICAL) for name in raised}
        draft = self._draft(sizes, ())
        if not draft.is_plausible:
            return largest if self._is_possible(self._draft(largest, ())) else self._sizes[-1]
        return sizes if self._is_possible(draft) else self._sizes[-1]

    def _is_possible(self, draft: Draft) -> bool:
        extents = [typical(size) for tensor in all_tensors(self._definition) for size in draft.shape(tensor.name)]
        return min(extents, default=0) >= 0

    def signature(self, typical_sizes: Mapping[str, int], constants: Collection[str] = ()) -> CallSignature:
        """The sizes in `constants` have their typical values for good."""
        draft = self._draft(typical_sizes, constants)
        for name, array in self._arrays.items():
            draft.strides[name] = array.strides(draft, name)
        return draft.finish({name: array.order() or () for name, array in self._arrays.items()})

    def _draft(self, typical_sizes: Mapping[str, int], constants: Collection[str]) -> Draft:
        draft = Draft(self._origin, self._calls[0].target, self._calls[0].num)
        for name in self._values:
            tied = self._tied(name)
            if name not in self.changed or name in constants:
                draft.sizes[name] = typical_sizes[name]
            else:
                draft.sizes[name] = draft.sizes.get(tied[0]) or draft.size_symbol(tied, typical_sizes[name])
        return draft


class _Array:
    """One argument in each of the calls."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], strides: Sequence[tuple[int, ...]]) -> None:
        axes = range(len(shapes[0]))
        self._shapes = shapes
        # For each axis, its stride in the calls that step along it.
        self._seen = [
            {call: strides[call][axis] for call, shape in enumerate(shapes) if shape[axis] > 1 and 0 not in shape}
            for axis in axes
        ]
        is_broadcast = [0 in seen.values() for seen in self._seen]
        self._moving = [axis for axis in axes if not is_broadcast[axis] and any(s[axis] != 1 for s in shapes)]

    def is_one_layout(self) -> bool:
        """Do the calls agree on the order of the dimensions, on which run backwards, and on having unit steps?"""
        signs = [{(stride > 0) - (stride < 0) for stride in seen.values()} for seen in self._seen]
        if (order := self.order()) is None or any(len(each) > 1 for each in signs):
            return False
        innermost = [self._seen[axis].values() for axis in order if axis in self._moving][-1:]
        return len({abs(stride) == 1 for strides in innermost for stride in strides}) < 2

    def order(self) -> tuple[int, ...] | None:
        """As `dimension_order` gives, or None if the calls disagree."""
        outside = {
            (outer, inner)
            for outer, inner in itertools.permutations(self._moving, 2)
            for call in self._seen[outer].keys() & self._seen[inner].keys()
            if (abs(self._seen[outer][call]), inner) > (abs(self._seen[inner][call]), outer)
        }
        order, left = list(range(len(self._seen))), list(self._moving)
        for place in self._moving:
            outermost = [axis for axis in left if not any((other, axis) in outside for other in left)]
            if not outermost:
                return None
            order[place] = outermost[0]
            left.remove(outermost[0])
        return tuple(order)

    def strides(self, draft: Draft, name: str) -> tuple[Extent, ...]:
        shape = draft.shape(name)
        strides: list[Extent] = [0] * len(shape)
        # The stride that a dense array would have next: as a formula, and in each call that shows it.
        step: Extent = 1
        steps = dict.fromkeys(range(len(self._shapes)), 1)
        for axis in [axis for axis in reversed(self.order() or ()) if axis in self._moving]:
            seen = {call: abs(stride) for call, stride in self._seen[axis].items()}
            sign = -1 if any(stride < 0 for stride in self._seen[axis].values()) else 1
            if not steps or any(steps.get(call) != stride for call, stride in seen.items()):
                longest = max(seen.values(), default=0)
                if len(set(seen.values())) <= 1 or shape[axis] == 1:
                    step, steps = longest, dict.fromkeys(range(len(self._shapes)), longest)
                else:
                    # A call does not show this symbol where the size is 1, so other strides cannot follow from it.
                    is_always_shown = isinstance(shape[axis], int)
                    step, steps = (
                        sign * draft.stride_symbol(name, axis, sign * longest),
                        seen if is_always_shown else {},
                    )
            strides[axis] = sign * step
            step = step * shape[axis]
            steps = {call: stride * self._shapes[call][axis] for call, stride in steps.items()}
        return tuple(strides)
