"""Replace histories that are too large by about √T checkpoints, and recompute the T turns between them.

A gradient keeps such a history of a state that its def overwrites. segments.py shows the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from tcdsl.arith.extents import most, turns_in
from tcdsl.ir.concrete.program import Concrete, Repeat, Role
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.tensor.nodes import Reduction, Statement
from tcdsl.lower.checkpoints.histories import Walks
from tcdsl.lower.checkpoints.lengths import bytes_of, segment_length
from tcdsl.lower.checkpoints.replays import Stages
from tcdsl.lower.checkpoints.segments import Segments
from tcdsl.lower.checkpoints.steps import Step, box, cell, copying, element, turns_of
from tcdsl.support.thresholds import Thresholds


def keep_checkpoints(program: Concrete, thresholds: Thresholds) -> Concrete:
    temporaries = [array for array in program.arrays.values() if array.role is Role.TEMPORARY]
    if not any(turns_of(program.steps)) or most(bytes_of(temporaries)) <= thresholds.checkpoint_min_bytes:
        return program
    levels = _Levels(program, thresholds)
    updated = {name for name, array in program.arrays.items() if array.role is Role.UPDATED}
    return replace(program, steps=levels.changed(program.steps, updated), arrays=levels.arrays)


class _Levels:
    """A *level* is the kernel's steps or a loop's. The arrays `given` have values before it."""

    def __init__(self, program: Concrete, thresholds: Thresholds) -> None:
        self.arrays, self._thresholds = dict(program.arrays), thresholds
        self._arguments = set(program.arguments)
        self._inputs = bytes_of(array for array in self.arrays.values() if array.role is Role.INPUT)
        self._names = {turn.name for turn in turns_of(program.steps)}

    def changed(self, steps: Sequence[Step], given: Set[str]) -> tuple[Step, ...]:
        shared = given | self._arguments
        ranges = list(dict.fromkeys(step.turn.range for step in steps if isinstance(step, Repeat)))
        found = [Walks(steps, turns, self.arrays, shared) for turns in ranges]
        kept = bytes_of(history.array for walks in found for history in walks.histories.values())
        finished: set[str] = set()  # the variables of the loops over segments of several turns
        for turns in (x.turns for x in found if x.histories and not turns_in(x.turns.stop - x.turns.start)):
            widened = list(self._with_wide_sums(Walks(steps, turns, self.arrays, shared)))
            stages = Stages(Walks(widened, turns, self.arrays, shared))
            if stages.replays and (length := segment_length(stages, kept, self._inputs, self._thresholds)):
                self._names.add(name := fresh_name("segment", self._names))
                steps = Segments(stages, length, self.arrays, name, given).steps()
                finished.update([] if length == 1 else [name])
        return tuple(
            replace(step, body=self.changed(step.body, step.carried))
            if isinstance(step, Repeat) and step.turn.name not in finished
            else step
            for step in steps
        )

    def _with_wide_sums(self, walks: Walks) -> Iterator[Step]:
        """A sum that goes on from segment to segment must not be rounded after each."""
        for at, step in enumerate(walks.steps):
            if (
                at not in walks.statements
                or not isinstance(step, Statement)
                or step.reduction is not Reduction.SUM
                or (target := self.arrays[step.target]).type is step.value.type.stored
            ):
                yield step
            else:
                sums, indices = (
                    new_temporary(self.arrays, target.name, step.value.type.stored, target.shape),
                    box(target.shape),
                )
                store = copying(element(target, cell(indices)), element(sums, cell(indices)), indices)
                yield replace(step, target=sums.name, reset=True)
                yield replace(store, reduction=Reduction.SUM, reset=step.reset)
