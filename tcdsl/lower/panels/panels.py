"""Keep scratch memory near the size of the arguments, where groups alone do not.

S(i, j) +=! ...   a(i) max=! S(i, j)   b(j) +=! S(i, j) - a(i)   Y(i) +=! S(i, j) * b(j)
->      for each block of rows: that *panel* of S; a; b(j) += ...      for each block of rows: the panel again; Y

The blocks run one after another, each on all threads. So a total has one copy, whatever the number of threads.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import replace

from tcdsl.ir.concrete.program import Repeat
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import GroupedProgram, LoopedProgram
from tcdsl.ir.tensor.nodes import Call, walk
from tcdsl.lower.loops.uses import loops_in, nests_of, read_in
from tcdsl.lower.panels.budget import Budget, Probe, Trial
from tcdsl.lower.panels.lookups import with_plain_aborts
from tcdsl.lower.panels.rewriter import MustBeStoredError, Rewriter
from tcdsl.lower.panels.sizing import MAX_GROUP_TERMS
from tcdsl.lower.panels.tables import Tables
from tcdsl.support.thresholds import Thresholds

_CHEAP = 16  # an element's cost. Distances in 3 dimensions gained 2 to 3 times; a sigmoid, at 27, lost a third
_TABLE = 3  # times the budget: more than the fewest shares of an argument's gradient come to
_MAX_GROWTH, _FREE_NESTS = 6, 64  # of the number of nests; a long chain of tables needs the square of its length


def cut_into_panels(
    program: LoopedProgram, saved: Collection[str], thresholds: Thresholds, trial: Trial
) -> LoopedProgram:
    """`saved` names the arguments that count as scratch memory."""
    budget = Budget(program, saved, thresholds)
    if probes := budget.exceeding(trial):
        wanted = {name for probe in probes for name in budget.oversized(probe)}
        result = _within(Budget(with_plain_aborts(program), saved, thresholds), wanted, probes[0], trial)
    else:
        result = _if_faster(budget, trial) or _without_logits(budget, trial)
    is_short = result and len(nests_of(result.steps)) <= _MAX_GROWTH * len(nests_of(program.steps)) + _FREE_NESTS
    return result if result and is_short else program


def is_over_budget(program: LoopedProgram, saved: Collection[str], thresholds: Thresholds, trial: Trial) -> bool:
    """At the typical sizes, or by so much at larger ones that a table must be stored whole."""
    budget = Budget(program, saved, thresholds)

    def is_over(form: LoopedProgram | GroupedProgram) -> bool:
        return budget.excess(form, budget.probes[0]) > 1 or any(budget.excess(form, p) > _TABLE for p in budget.probes)

    return thresholds.panel_min_units > 0 and is_over(program) and is_over(trial.group(program))


def _within(budget: Budget, wanted: set[str], probe: Probe, trial: Trial) -> LoopedProgram | None:
    """The program without as many of the `wanted` arrays as can go."""
    while (tables := Tables(budget.program, wanted)).writers:
        try:
            result = Rewriter(budget, tables, probe, trial).program()
            grouped = trial.group(result)  # a group that was counted on may not have formed
            if any(budget.excess(grouped, each) > 1 for each in budget.probes):
                result = Rewriter(budget, tables, probe, None).program()
        except MustBeStoredError as error:
            wanted = wanted - error.names
        else:
            return result
    return None


def _if_faster(budget: Budget, trial: Trial) -> LoopedProgram | None:
    """A table that there is room for still goes, if computing it again in a group costs less than fetching it."""
    probe = budget.probes[0]
    wanted = budget.uncached(budget.program)
    if (
        not wanted
        or any(loops_in(budget.program.steps))
        or wanted.isdisjoint(budget.uncached(trial.group(budget.program)))
    ):
        return None
    if not (tables := Tables(budget.program, wanted)).writers:
        return None
    rewriter = Rewriter(budget, tables, probe, trial)
    try:
        result = rewriter.program()
    except MustBeStoredError:
        return None
    is_cheap = all(rewriter.sizing.is_cheap([name], _CHEAP) for name in rewriter.repeated())
    return result if is_cheap and rewriter.is_all_grouped else None


def _without_logits(budget: Budget, trial: Trial) -> LoopedProgram | None:
    """Nor do the logits of a loss outgrow the arguments, if one sweep serves all their readers."""
    program, probe = budget.program, budget.probes[0]
    wanted = budget.beyond_arguments(program)
    if any(loops_in(program.steps)) or not (logits := list(_logits(nests_of(program.steps), wanted))):
        return None
    is_shallow = all(nest.count(nest.reduced) <= MAX_GROUP_TERMS for nest in logits)
    if is_shallow and wanted.isdisjoint(budget.beyond_arguments(trial.group(program))):
        return None
    lean = replace(budget, thresholds=replace(budget.thresholds, panel_units=1))
    try:
        result = Rewriter(lean, Tables(program, wanted), probe, trial).program()
    except MustBeStoredError:
        return None
    return result if sum(isinstance(step, Repeat) for step in result.steps) == 1 else None


def _logits(nests: Sequence[Nest], tables: Set[str]) -> Iterator[Nest]:
    """The sums among the tables that go into an exponential, in their own nest or in one that reads them."""
    exponentials = [
        nest
        for nest in (nests if tables else ())
        if any(isinstance(node, Call) and node.function == "exp" for node in walk(nest.value, nest.result))
    ]
    near = read_in(exponentials) | {nest.written for nest in exponentials}
    return (nest for nest in nests if nest.is_float_sum and nest.written in tables and nest.written in near)
