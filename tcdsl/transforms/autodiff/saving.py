"""A gradient cut in two: a forward def that also returns its costly values, and a backward def that takes them.

f(X, W) -> (Y) { T(i) +=! X(i, k) * W(k)  Y(i) = sin(T(i)) }
->   f_forward(X, W) -> (Y, T)   and   f_backward(X, W, T, d_Y) -> (d_X, d_W)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tcdsl.ir.tensor.nodes import Def, Expr, Parameter, Reduction
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.reverse import write_gradients
from tcdsl.transforms.autodiff.source import derived_source
from tcdsl.transforms.autodiff.steps import is_pointwise

_ROUNDING = (Reduction.SUM, Reduction.PRODUCT, Reduction.LOGSUMEXP)  # the order of their terms shows in the result


class Tape:
    def __init__(self, primal: Def, wrt: Sequence[str], of: Sequence[str]) -> None:
        self.primal, self.wrt, self.of = primal, tuple(wrt), tuple(of)
        self._draft = Draft(primal)
        self._gradients = write_gradients(primal, wrt, of, self._draft)
        self._sources: dict[str, set[str]] = defaultdict(set)  # in the order of writing
        self._reductions: dict[str, Reduction] = {}
        for statement in self._draft.statements:
            self._sources[statement.target] |= statement.tensors_read
            if statement.reduction and not is_pointwise(statement):
                self._reductions[statement.target] = statement.reduction

    def reduced(self) -> dict[str, tuple[Expr, ...]]:
        """The shapes of the temporaries that are costly to compute again."""
        names = [name for name in self._reductions if name in self._draft.results]
        return {name: self.shape(name) for name in names if name not in self.primal.outputs}

    def worth_saving(self, small: Collection[str]) -> tuple[str, ...]:
        """The forward values that the backward def should take, if there is room for these of `reduced`."""
        return self.taken_from(self.usable([*self.primal.outputs, *small]))

    def taken_from(self, given: Collection[str]) -> tuple[str, ...]:
        """Those of the forward values `given` that the backward def reads, when it has to recompute the others."""
        needed = self.needed(given)
        return tuple([name for name in self._sources if name in needed and name in given])

    def needed(self, given: Collection[str]) -> set[str]:
        """All that the backward def then reads or writes."""
        needed = set(self._gradients)
        for name in reversed(self._sources):
            if name in needed and name not in given:
                needed |= self._sources[name]
        return needed

    def usable(self, wanted: Collection[str]) -> set[str]:
        """Those of the forward values `wanted` that can stand beside recomputed ones."""
        available: set[str] = set()
        # A recomputed sum may add in another order, and then no term would equal a saved maximum.
        drifting: set[str] = set()
        for name in filter(self._draft.results.__contains__, self._sources):
            tensor, reduction = self._draft.tensors[name], self._reductions.get(name)
            drifts = not drifting.isdisjoint(self._sources[name])
            could_be_static = tensor.type.is_integer and not tensor.shape
            if name in wanted and not could_be_static and not (drifts and reduction in (Reduction.MIN, Reduction.MAX)):
                available.add(name)
            elif drifts or (tensor.type.is_float and reduction in _ROUNDING):
                drifting.add(name)
        return available

    def shape(self, name: str) -> tuple[Expr, ...]:
        return self._draft.tensors[name].shape

    def results(self, saved: Sequence[str]) -> tuple[str, ...]:
        """What the forward def returns: the primal's outputs come first."""
        return tuple(dict.fromkeys([*self.primal.outputs, *saved]))

    def forward_source(self, saved: Sequence[str]) -> str:
        forward = self._draft.finish(f"{self.primal.name}_forward", self.results(saved))
        return derived_source(replace(forward, parameters=self.primal.parameters), self.primal)

    def backward_source(self, saved: Sequence[str]) -> str:
        backward = self._draft.finish(f"{self.primal.name}_backward", self._gradients, given=saved)
        values = [Parameter(t.name, t.type, t.shape) for t in map(self._draft.tensors.__getitem__, saved)]
        seeds = backward.parameters[len(self.primal.parameters) :]
        parameters = (*self.primal.parameters, *values, *seeds)
        return derived_source(replace(backward, parameters=parameters), self.primal, saved)
