"""A gradient cut in two: a forward def that also returns its costly values, and a backward def that takes them.

f(X, W) -> (Y) { T(i) +=! X(i, k) * W(k)  Y(i) = sin(T(i)) }
->   f_forward(X, W) -> (Y, T)   and   f_backward(X, W, T, d_Y) -> (d_X, d_W)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tcdsl.ir.tensor.nodes import Def, Expr, Parameter, Reduction, statements_in
from tcdsl.ir.types import Type
from tcdsl.transforms.accesses import Accesses
from tcdsl.transforms.autodiff import early
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.reverse import write_gradients
from tcdsl.transforms.autodiff.softmaxes import attention_scores, corner_tests, logits, mere_shifts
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
        for statement in statements_in((*self._draft.body, *self._draft.statements)):
            self._sources[statement.target] |= statement.tensors_read
            if statement.reduction and not is_pointwise(statement):
                self._reductions[statement.target] = statement.reduction
        self._looped: set[str] = set()  # the forward values that a loop writes
        self._unsettled: dict[str, set[str]] = defaultdict(set)  # the sources that change after they are read
        accesses = Accesses(self._draft.body)
        for site in accesses.sites.values():
            if (name := site.statement.target) in self._draft.results:
                self._unsettled[name] |= accesses.unsettled_reads(site)
                self._looped.update([name] if site.around else [])

    def reduced(self) -> dict[str, tuple[Expr, ...]]:
        """The shapes of the temporaries that are costly to compute again."""
        costly = [name for name in self._sources if name in self._reductions or name in self._looped]
        names = [name for name in costly if name in self._draft.results and not self._draft.depth(name)]
        return {name: self.shape(name) for name in names if name not in self.primal.outputs}

    def scores(self) -> dict[str, tuple[Expr, ...]]:
        """Attention's, each with the tests of sizes that all hold if it has no pair to skip; and logits."""
        scores = dict.fromkeys(attention_scores(self.primal), tuple(corner_tests(self.primal)))
        return dict.fromkeys(logits(self.primal), ()) | scores

    def _is_early(self, small: Collection[str]) -> bool:
        """Whether the gradient is of one real number, and would have to compute logits again: see early.py."""
        result = self.primal.tensors[self.of[0]]
        if len(self.of) > 1 or result.shape or result.type.is_complex or self._looped:
            return False
        unsaved = set(logits(self.primal)).intersection(self.reduced()).difference(small)
        return bool(unsaved) and not unsaved.isdisjoint(self.needed(self.usable([*self.primal.outputs, *small])))

    def worth_saving(self, small: Collection[str], without: Collection[Type] = ()) -> tuple[str, ...]:
        """The forward values that the backward def should take, if there is room for these of `reduced`."""
        if self._is_early(small):
            return tuple(self._gradients)
        wanted = [name for name in (*self.primal.outputs, *small) if self._draft.tensors[name].type not in without]
        return self.taken_from(self.usable(wanted))

    def taken_from(self, given: Collection[str]) -> tuple[str, ...]:
        """Those of the forward values `given` that the backward def reads, when it has to recompute the others."""
        given = self._enough(given)
        needed = self._reached(given)
        return tuple([name for name in self._sources if name in needed and name in given])

    def needed(self, given: Collection[str]) -> set[str]:
        """All that the backward def then reads or writes."""
        return self._reached(self._enough(given))

    def _reached(self, given: Collection[str]) -> set[str]:
        found, pending = set(), list(self._gradients)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += () if name in given else self._sources.get(name, ())
        return found

    def _enough(self, given: Collection[str]) -> set[str]:
        """A tensor's final values are of no use to a loop that has to run again, and reads earlier ones."""
        found = set(given)
        while changing := found & {x for name in self._reached(found) - found for x in self._unsettled.get(name, ())}:
            found -= changing
        return found

    def usable(self, wanted: Collection[str]) -> set[str]:
        """Those of the forward values `wanted` that can stand beside recomputed ones."""
        results = [name for name in self._sources if name in self._draft.results]
        extremes = {name for name in results if self._reductions.get(name) in (Reduction.MIN, Reduction.MAX)}
        needed = self._reached(())
        statements = [s for s in statements_in((*self._draft.body, *self._draft.statements)) if s.target in needed]
        extremes -= mere_shifts(extremes - self._looped, statements)
        if any(self._draft.tensors[name].type.is_float for name in extremes & self._looped):
            extremes |= self._looped  # any of them may be a copy of one
        # A recomputed sum may add in another order, and then no term would equal a saved maximum.
        drifting: set[str] = set()
        available = {name for name in results if name in wanted and not self._could_be_static(name)}
        count = -1
        while count < (count := len(drifting)):
            available = self._enough(available)
            for name in results:
                drifts = not drifting.isdisjoint(self._sources[name])
                if drifts and name in extremes:
                    available.discard(name)
                is_rounded = self._draft.tensors[name].type.is_float and self._reductions.get(name) in _ROUNDING
                if name not in available and (drifts or is_rounded):
                    drifting.add(name)
        return available

    def _could_be_static(self, name: str) -> bool:
        return self._draft.tensors[name].type.is_integer and not self.shape(name)

    def shape(self, name: str) -> tuple[Expr, ...]:
        return self._draft.tensors[name].shape

    def results(self, saved: Sequence[str]) -> tuple[str, ...]:
        """What the forward def returns: the primal's outputs come first."""
        return tuple(dict.fromkeys([*self.primal.outputs, *saved]))

    def forward_source(self, saved: Sequence[str]) -> str:
        if list(saved) == self._gradients:
            return early.forward_source(self.primal, self._draft, saved)
        forward = self._draft.finish(f"{self.primal.name}_forward", self.results(saved))
        return derived_source(replace(forward, parameters=self.primal.parameters), self.primal)

    def backward_source(self, saved: Sequence[str]) -> str:
        if list(saved) == self._gradients:
            return early.backward_source(self.primal, self.wrt, self.of[0])
        backward = self._draft.finish(f"{self.primal.name}_backward", self._gradients, given=saved)
        values = [Parameter(t.name, t.type, t.shape) for t in map(self._draft.tensors.__getitem__, saved)]
        seeds = backward.parameters[len(self.primal.parameters) :]
        parameters = (*self.primal.parameters, *values, *seeds)
        return derived_source(replace(backward, parameters=parameters), self.primal, saved)
