"""A def with a loop or with ranges from data, its inputs and its peers; out come cases, forward and gradient.

recurrence = Recurrence(SOURCE, "running_sum", {"N": 1000}, inputs.signal, peers, flops=1000)
case = recurrence.case("gradient")
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tcdsl
from benchmarks.harness import PAUSE, Case, Settings
from benchmarks.workload import RESULTS, load

Calls = dict[str, Callable[[], Any]]
# From a def's arguments and its seeds to calls by title. With no seed, they give the forward result.
Peer = Callable[[Sequence[Any], Sequence[Any]], Calls]


@dataclass(frozen=True)
class Recurrence:
    source: Path
    name: str
    sizes: Mapping[str, int]
    inputs: Callable[..., list[Any]]  # from a random generator and the sizes
    peers: Sequence[Peer]  # the first judges values
    flops: int  # of the forward pass; a gradient is taken to need twice as many
    results: tuple[str, ...] = RESULTS
    pause: float = PAUSE

    def function(self, result: str) -> tcdsl.Function:
        forward = load(self.source)[self.name]
        return forward if result == "forward" else tcdsl.grad(forward)

    def arguments(self, result: str) -> tuple[list[Any], list[Any]]:
        """The def's arguments, and the seed if `result` takes one."""
        random = np.random.default_rng(0)
        arguments = self.inputs(random, **self.sizes)
        if result == "forward":
            return arguments, []
        return arguments, [random.standard_normal(self.function("forward")(*arguments).shape, np.float32)]

    def case(self, result: str) -> Case:
        """A gradient is that of every float input, and its time includes the forward work that it needs."""
        arguments, seeds = self.arguments(result)
        ours = functools.partial(self.function(result), *arguments, *seeds)
        outputs = written if isinstance(written := ours(), tuple) else (written,)
        return Case(
            f"{self.name} {result}",
            result,
            ours,
            {title: call for peer in self.peers for title, call in peer(arguments, seeds).items()},
            self.flops * (2 if seeds else 1),
            pause=self.pause,
            traffic=sum(np.asarray(x).nbytes for x in (*arguments, *seeds, *outputs)),
        )


def chosen_cases(recurrences: Mapping[str, Recurrence], settings: Settings) -> Iterator[Case]:
    for name, recurrence in recurrences.items():
        for result in recurrence.results:
            if settings.wants(name=name, result=result):
                yield recurrence.case(result)


def unpacked(gradients: Sequence[Any]) -> Any:
    """As a `Function` returns them: a lone one is no tuple."""
    return gradients[0] if len(gradients) == 1 else tuple(gradients)
