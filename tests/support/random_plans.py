"""Random but legal schedules, so that small shapes reach every path that the cost model keeps for large ones."""

import functools
import math
from dataclasses import replace
from itertools import islice

from tcdsl.driver.recipe import Recipe
from tcdsl.ir.nests.cost import cost
from tcdsl.schedule.common.operands import is_fresh, operands
from tcdsl.schedule.cpu.blocking import best_plan, whole_plan
from tcdsl.schedule.cpu.plan import Tile
from tcdsl.schedule.cpu.space import alternatives, is_legal, mutate
from tcdsl.support.thresholds import Thresholds
from tests.support.thresholds import low_thresholds, with_panels

MAX_TILE_COST = 2000  # LLVM takes many seconds over a large tile of gathers


def random_plan(random, nest):
    free = nest.free
    lane = random.choice([*free, *free, None])
    width = random.choice([2, 4, 8, 16]) if lane else 1
    sizes = {}
    for index in random.sample(free, min(len(free), random.randint(0, 2))):
        if index in nest.left:
            sizes[index] = random.randint(min(nest.extents[index], 2), min(nest.extents[index], 5))
        elif nest.extents[index] <= 3 and index not in nest.most:
            sizes[index] = nest.extents[index]
    if lane:
        sizes[lane] = width * random.randint(1, min(2, -(-nest.extents[lane] // width)))
    sources = operands(nest, nest.value, nest.condition)
    packed = tuple(source.expr for source in sources if source.is_packable and random.random() < 0.5)
    tile = Tile(lane, width, sizes, packed)
    plan = whole_plan(nest, tile)
    blocks = dict(plan.blocks)
    for index in free:
        if random.random() < 0.4:
            blocks[index] = min(blocks[index], tile.size(index) * random.randint(1, 3))
    plan = replace(
        plan,
        blocks=blocks,
        block_order=tuple(random.sample(plan.block_order, len(plan.block_order))),
        shared=tuple(s.expr for s in sources if s.expr in packed and not is_fresh(nest, s) and random.random() < 0.3),
    )
    if nest.ordered or nest.is_grouped or random.random() < 0.5:
        return plan
    return replace(plan, splits=random.randint(1, min(5, plan.reduction_blocks(nest))))


def tuned_plan(random, nest, cpu):
    """One that the tuner can reach: a few legal steps from one of the plans that it starts with."""
    starts = (plan for plan in alternatives(nest, cpu) if is_legal(nest, plan, cpu))
    plan = next(islice(starts, random.randrange(4), None), None) or best_plan(nest, cpu)
    for _ in range(12):
        changed = mutate(nest, plan, cpu, random)
        plan = changed if is_legal(nest, changed, cpu) else plan
    return plan


def small_random_plan(rng, nest):
    while True:
        plan = random_plan(rng, nest)
        if not plan.tile.sizes or math.prod(plan.tile.sizes.values()) * cost(*nest.inputs) <= MAX_TILE_COST:
            return plan


def random_recipe(rng, family):
    """The cost model's plans, a tuner's or any at all, with or without the passes for large arrays."""
    thresholds = low_thresholds(rng) if rng.random() < 0.5 or family == "windows" else Thresholds()
    plans = rng.choice(["model", "model", "tuned", "any", "any", "any"])
    if thresholds.loop_piece_points == 2:  # a third of the low ones; another draw would change what each seed reaches
        thresholds = with_panels(thresholds)
    if plans == "any" and family not in ("scatter", "gather"):  # these plans ignore the rule for long sums
        return Recipe(thresholds, lambda nest, _: small_random_plan(rng, nest))
    return Recipe(thresholds, None if plans == "model" else functools.partial(tuned_plan, rng))
