"""The gradient of a tensor whose elements are written once, as a gather: each turn writes its own slice, once.

for t in 0:T { Y(t) = a * (Y(t - 1) ?? 0) + X(t) }
->   for t in reversed(0:T) { d(t) = d_Y(t) + (t + 1 < T ? a * d(t + 1) : 0) }

The scatter `d(t - 1) += a * d(t)` is as right, but passes over `d` twice, and no state can stay in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tcdsl.arith.logic import all_of, within
from tcdsl.arith.polynomials import normal_form
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Expr, Index, Reduction, Select, Statement, Var, reads, rewrite, substitute, variables
from tcdsl.transforms.accesses import Site
from tcdsl.transforms.autodiff.accumulate import Contribution, accumulate
from tcdsl.transforms.autodiff.arithmetic import add, choose
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.loops.footprints import colliding_indices, footprint, unsure
from tcdsl.transforms.autodiff.loops.keeping import Keeper, degree
from tcdsl.transforms.autodiff.loops.outline import Outline
from tcdsl.transforms.autodiff.rules import Guarded
from tcdsl.transforms.autodiff.steps import with_indices_used
from tcdsl.transforms.gather import gather, map_index_expressions
from tcdsl.transforms.rotations import unrotated


def is_gatherable(name: str, outline: Outline, keeper: Keeper, draft: Draft) -> bool:
    """For a tensor whose reads are settled: whether each element's readers are few, and easy to find."""
    accesses, depth = outline.accesses, draft.depth(name)
    stores = [site for site in accesses.writers[name] if outline.active_reads(site)]
    if all(len(site.around) == depth for site in stores):
        return False
    for store in stores:
        points = footprint(draft.read(name, store.statement.subscripts), store.statement, draft)
        if colliding_indices(points) or reads(*points.subscripts, *points.bounds):
            return False
        if any(accesses.overwrites(other, store.written, is_after=True) for other in stores):
            return False
    slice_degree = max(degree([index.stop for index in assigned(store)]) for store in stores)
    end, is_recurrent = accesses.writers[name][-1].path[: depth + 1], False
    for site in accesses.sites.values():
        own = [read for read in outline.active_reads(site) if read.tensor == name]
        if not own or site.path[: depth + 1] > end:
            continue
        is_recurrent = True
        # The reader's gradient has to be kept for each turn.
        is_large = degree([index.stop for index in assigned(site)]) > slice_degree
        if is_large or site.statement.reduction is Reduction.PRODUCT or not keeper.is_lasting(site):
            return False
        if not all(_finds_turn(name, read.subscripts, site, draft) for read in own):
            return False
    return is_recurrent


def assigned(site: Site) -> list[Index]:
    left = variables(*site.statement.subscripts)
    return [index for index in site.statement.indices if index.name in left]


def _finds_turn(name: str, subscripts: tuple[Expr, ...], reader: Site, draft: Draft) -> bool:
    """Whether an element tells the turn that reads it, given the reader's other indices."""
    depth, statement = draft.depth(name), reader.statement
    turns = reader.turns[depth:]
    scatter = Statement(name, subscripts, Reduction.SUM, False, (*turns, *statement.indices), (), ZERO)
    scatter = unrotated(scatter, draft.tensors[name].shape, draft.statics)
    large = [*(turn.name for turn in turns), *variables(*statement.subscripts)]
    with draft.within(reader.turns[:depth]):
        gathered = gather(scatter, draft.tensors[name].shape, draft.facts, draft.statics, large, draft.index_name)
    summed = {index.name for index in gathered.indices if Var(index.name) not in gathered.subscripts}
    own = {index.name for index in gathered.indices}
    is_solved = all(isinstance(x, Var) or own.isdisjoint(variables(x)) for x in gathered.subscripts)
    is_plain = not reads(*gathered.subscripts, *scatter.bounds)
    return is_solved and is_plain and summed <= {index.name for index in statement.indices}


def is_map(scatter: Statement) -> bool:
    """Whether each element gets at most one term, which its subscripts are enough to work out."""
    own = {Var(index.name) for index in scatter.indices}
    is_plain = all(x in own or own.isdisjoint(map(Var, variables(x))) for x in scatter.subscripts)
    return is_plain and own <= set(scatter.subscripts) and not reads(*scatter.subscripts, *scatter.bounds)


def gathered_slice(
    gradient: str, store: Statement, contributions: Sequence[Contribution], draft: Draft
) -> list[Statement]:
    """Statements that write `gradient` where `store` writes. The contributions run over all turns."""
    depth, tensor = draft.depth(gradient), draft.tensors[gradient]
    points = footprint(draft.read(gradient, store.subscripts), store, draft)
    with draft.within(draft.turns[:depth]):
        parts = accumulate(contributions, tensor.shape, draft)
    statements, terms = [], []
    for part in parts:
        summed, guards, value = _at(points, part, draft)
        if not summed:
            terms.append(Guarded(guards, value).or_zero)
            continue
        total = draft.per_point(f"{gradient}_sum", tensor.type, points)
        conditions = (all_of([*points.guards, *guards]),) if points.guards or guards else ()
        indices = (*points.indices, *summed)
        statements.append(Statement(total.tensor, total.subscripts, Reduction.SUM, True, indices, conditions, value))
        terms.append(total)
    return [*map(with_indices_used, statements), replace(points, value=reduce(add, terms) if terms else ZERO)]


def _at(points: Statement, part: Statement, draft: Draft) -> tuple[list[Index], tuple[Expr, ...], Expr]:
    """The summed indices, the guards and the value of a gather, at the elements of `points`."""
    ranges = {index.name: index for index in part.indices}
    values: dict[str, Expr] = {}
    tests: list[Expr] = []
    for own, subscript, size in zip(
        part.subscripts, points.subscripts, draft.tensors[points.target].shape, strict=True
    ):
        if isinstance(own, Var) and (index := ranges.pop(own.name, None)):
            values[own.name] = subscript
            tests += [] if (index.start, index.stop) == (ZERO, size) else within(index.start, own, index.stop)
        else:
            tests.append(build.binary("==", Var(f"#{len(tests)}"), own))
            values[f"#{len(tests) - 1}"] = subscript
    taken = [index.name for index in points.indices]
    for name in ranges:
        taken.append(draft.index_name(name, taken))
        values[name] = Var(taken[-1])

    def moved(*roots: Expr) -> list[Expr]:
        return map_index_expressions(roots, lambda x: x if (y := substitute(x, values)) is x else normal_form(y))

    summed = [
        Index(name, *moved(x.start, x.stop))
        for name, x in zip(taken[len(points.indices) :], ranges.values(), strict=True)
    ]
    indices = (*points.indices, *summed)

    def simplified(node: Expr) -> Expr:
        if not isinstance(node, Select):
            return node
        return choose(all_of(unsure([node.condition], indices, draft)), node.then, node.otherwise)

    *guards, value = moved(*tests, *part.guards, part.value)
    return summed, tuple(unsure(guards, indices, draft)), rewrite(value, simplified)
