"""Store as little of each loop's histories as can be. A *history* is an array that a loop fills slice by slice.

    H(t) = 0   for t { H(t) = f(H(t - 1) ?? 0) }   Y(t) = g(H(t))      ->      S = 0   for t { S = f(S)   Y(t) = g(S) }

The steps help one another, so each level goes through all of them before the loops inside it do.
"""

from __future__ import annotations

from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops.joining import join_readers, sink_producers
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.states import keep_states
from tcdsl.lower.loops.stores import drop_needless_stores, drop_overwritten
from tcdsl.support.thresholds import Thresholds


def shorten_histories(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    def change(level: Level) -> None:
        drop_overwritten(level)
        for position in level.ordered_loops():
            position = join_readers(level, position, thresholds)
            keep_states(level, sink_producers(level, position, thresholds), thresholds)

    return drop_needless_stores(on_each_level(program, change))
