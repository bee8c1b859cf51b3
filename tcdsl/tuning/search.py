"""The measured search: compile a candidate, check its values, and time it against the best so far.

search = Search(subject, deadline); search.run(earlier_plans, keep, show)
search.outcome   ->  Outcome(plans={...}, default_seconds=0.0021, share=0.8, tried=37, wrong=0)

A round times each kernel once. A few rounds, the heat, drop slow candidates, and more, the final, decide. Only
times from one round are compared, so a machine whose speed drifts favours no kernel.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic

from tcdsl.driver.records import Plans, unnumbered
from tcdsl.support.stack import with_deep_stack
from tcdsl.tuning.proposals import Proposals
from tcdsl.tuning.subject import OutOfTime, Subject
from tcdsl.tuning.trial import CannotRun, Runnable

_SAMPLE_SECONDS = 0.002  # a short kernel is timed over this many seconds of calls
_HOPELESS = 1.6  # times the best, in each of two rounds
_MARGIN = 0.98  # a win takes at most this share of its rivals' time
_LONG_SECONDS = 0.03
_SLOW_CANDIDATE = 4  # how much longer than the default an unknown kernel is expected to take, at worst

clock = time.perf_counter


@dataclass(frozen=True)
class _Rounds:
    """Chance alone wins so many rounds of the final about once in 60, and must also win the heat and the margin."""

    heat: int
    final: int
    to_win: int


_MANY, _FEW = _Rounds(5, 15, 12), _Rounds(2, 6, 6)  # for short kernels, and for long ones


@dataclass
class Outcome:
    plans: Plans = field(default_factory=dict)  # for the nests whose default was beaten
    default_seconds: float | None = None  # None if there was no time to measure anything
    share: float = 1.0  # of the default's time that these plans take
    tried: int = 0
    wrong: int = 0  # candidates that were dropped for their values
    unfit: int = 0  # and those that spill registers, do not compile or cannot be launched
    is_exhausted: bool = False  # there was nothing more to try


class Search(Generic[Runnable]):
    def __init__(self, subject: Subject[Runnable], deadline: float) -> None:
        self.outcome = Outcome()
        self._subject, self._trial, self._deadline = subject, subject.trial, deadline
        self._ahead: deque[tuple[str, dict[str, Any]]] = deque()  # the proposals that are being compiled
        self._compiling = self._checking = self._sampling = 0.0  # the seconds that each is expected to take
        self._calls, self._rounds = 1, _MANY

    def run(self, earlier: Plans, keep: Callable[[Plans], None], show: Callable[[], None]) -> None:
        """`earlier` is the last search's result. `keep` gets each better one, so stopping loses nothing."""
        try:
            self._measure_default()
            usable = with_deep_stack(self._subject.usable)(earlier)
            # Another release, which shares the cache, may have a use for the rest.
            used = set(map(unnumbered, usable))
            stale = {name: data for name, data in earlier.items() if unnumbered(name) not in used}
            if usable:
                self._review(usable)
                if not self.outcome.plans:
                    keep(stale)
            self._afford(self._compiling)
            proposals = Proposals(with_deep_stack(self._subject.explorers)())
            while True:
                show()
                self._afford(self._compiling + self._checking + 2 * self._rounds.heat * self._sampling)
                if (proposal := self._next(proposals)) is None:
                    self.outcome.is_exhausted = True
                    return
                name, data = proposal
                plans = {**self.outcome.plans, name: data}
                share = self._challenge(plans)
                if self.outcome.plans is plans:
                    keep({**stale, **plans})
                proposals.report(name, data, share)
        except OutOfTime:
            pass
        finally:
            self._subject.close()

    def _next(self, proposals: Proposals) -> tuple[str, dict[str, Any]] | None:
        outcome, subject = self.outcome, self._subject
        while len(self._ahead) <= subject.lookahead and (proposal := proposals.next(outcome.plans, outcome.share)):
            self._ahead.append(proposal)
        for name, data in self._ahead if subject.lookahead else ():
            self._afford(self._compiling + self._checking)
            subject.foresee({**outcome.plans, name: data})
        return self._ahead.popleft() if self._ahead else None

    def _afford(self, seconds: float) -> None:
        """One more compile is kept in hand, for the kernel that is returned."""
        if clock() + seconds + self._compiling >= self._deadline:
            raise OutOfTime

    @contextmanager
    def _timed_compile(self) -> Iterator[None]:
        start = clock()
        yield
        self._compiling = max(0.9 * self._compiling, 1.25 * (clock() - start))

    def _measure_default(self) -> None:
        self._afford(0)
        with self._timed_compile():
            self._default = self._best = self._subject.default()
        self._afford(0)
        start = clock()
        self._trial.adopt(self._default)
        self._afford(clock() - start)
        once = self._trial.seconds(self._default, 1)
        self._checking = _SLOW_CANDIDATE * once + min(clock() - start, 10 * once)
        self._calls = max(1, round(_SAMPLE_SECONDS / once))
        self._sampling = once * self._calls
        self._rounds = _MANY if once < _LONG_SECONDS else _FEW
        self.outcome.default_seconds = once

    def _checked(self, plans: Plans) -> Runnable | None:
        self._afford(self._compiling + self._checking)
        with self._timed_compile():
            kernel = self._subject.kernel(plans, self._deadline - self._compiling - clock())
        self._afford(self._checking)
        self.outcome.tried += 1
        with suppress(CannotRun):
            if kernel is not None:
                start = clock()
                is_right = self._trial.agrees(kernel)
                self._checking = max(self._checking, clock() - start)
                self.outcome.wrong += not is_right
                return kernel if is_right else None
        self.outcome.unfit += 1
        return None

    def _review(self, plans: Plans) -> None:
        """An earlier winner needs no margin to stay: noise should not undo a long search."""
        if kernel := self._checked(plans):
            share = statistics.median(own / default for own, default in self._race([kernel, self._default]))
            if share < 1:
                self._best, self.outcome.plans, self.outcome.share = kernel, plans, share

    def _challenge(self, plans: Plans) -> float:
        """The candidate's time as a share of the default's. If it wins, it becomes the outcome."""
        outcome, kernel = self.outcome, self._checked(plans)
        if kernel is None:
            return math.inf
        ratios: list[float] = []
        while len(ratios) < self._rounds.heat and not (len(ratios) >= 2 and min(ratios) > _HOPELESS):
            pair = [kernel, self._best] if len(ratios) % 2 else [self._best, kernel]
            self._afford((1 + min(ratios, default=_SLOW_CANDIDATE)) * self._sampling)
            times = {id(runner): self._trial.seconds(runner, self._calls) for runner in pair}
            ratios.append(times[id(kernel)] / times[id(self._best)])
        if statistics.median(ratios) > _MARGIN:
            return statistics.median(ratios) * outcome.share
        # The heat picks out luck as well as speed, so only fresh times decide.
        rounds = self._race([kernel, self._best, self._default] if outcome.plans else [kernel, self._default])
        against = [[times[0] / times[n] for times in rounds] for n in (1, -1)]
        share = statistics.median(against[-1])
        wins = min(sum(ratio < 1 for ratio in own) for own in against)
        if wins >= self._rounds.to_win and max(map(statistics.median, against)) <= _MARGIN:
            self._best, outcome.plans, outcome.share = kernel, plans, share
        return share

    def _race(self, kernels: Sequence[Runnable]) -> list[list[float]]:
        """Each round's times. The last kernel is the default, and the order turns round every time."""
        rounds = []
        for number in range(self._rounds.final):
            self._afford((self._rounds.final - number) * len(kernels) * self._sampling)
            step = -1 if number % 2 else 1
            rounds.append([self._trial.seconds(kernel, self._calls) for kernel in kernels[::step]][::step])
            self._sampling = min(self._sampling, rounds[-1][-1] * self._calls)
        self.outcome.default_seconds = statistics.median(times[-1] for times in rounds)
        return rounds
