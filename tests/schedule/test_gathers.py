"""Rows that data picks are read without masks, and prefetched, and never outside their arrays."""

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.schedule.common.operands import operands
from tcdsl.schedule.cpu.blocking import whole_plan
from tcdsl.schedule.cpu.plan import Tile
from tests.support.defs import define
from tests.support.guard_pages import Placed
from tests.support.recipes import compiled

PROGRAM = tcdsl.define("""
def rows(float(V, D) X, int64(N) I) -> (Y) { Y(n, d) = 0 <= I(n) < V ? X(I(n), d) : -1 }
def bags(float(V, D) X, int64(N) I) -> (Y) { Y(d) +=! X(I(n), d) where if 0 <= I(n) < V }
def padded(float(V, D) X, int64(N) I) -> (Y) { Y(n, d) = X(I(n), d) ?? -1 where d in 0:D }
""")


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("name", list(PROGRAM))
def test_unused_subscripts_may_be_anything(name, at_end):
    rng = np.random.default_rng(0)
    x = Placed(rng.standard_normal((8000, 21), np.float32), [21, 1], at_end).array
    ids = Placed(rng.choice([-(2**63), -1, 0, 5, 7999, 8000, 2**63 - 1], 203), [1], at_end).array
    is_inside = (ids >= 0) & (ids < len(x))
    expected = x[ids[is_inside]].sum(0) if name == "bags" else np.where(is_inside[:, None], x[ids * is_inside], -1)
    np.testing.assert_allclose(PROGRAM[name](x, ids), expected, atol=1e-3)
    seed = rng.standard_normal(expected.shape, np.float32)
    gradient = np.zeros_like(x)
    np.add.at(gradient, ids[is_inside], np.broadcast_to(seed, (len(ids), 21))[is_inside])
    np.testing.assert_allclose(tcdsl.grad(PROGRAM[name])(x, ids, seed), gradient, atol=1e-3)


def test_an_embedding_has_prefetches_and_no_masks():
    given = tcdsl.Spec((4096,), "int64"), tcdsl.Spec((30000, 64), "float32"), -1
    embedding = tcdsl.library("linear").embedding
    for function, seeds in (embedding, []), (tcdsl.grad(embedding), [tcdsl.Spec((4096, 64), "float32")]):
        loops = tcdsl.compile(function, *given, *seeds, target="cpu:haswell").emit("loops")
        assert "prefetch" in loops
        assert " : 8 if " not in loops


def test_a_gather_by_a_packed_operand_stays_inside_at_run_time_sizes():
    """The copy of P is padded to whole vectors, but the rows of W that those lanes would read do not exist."""

    def planner(nest, _):
        packed = tuple(source.expr for source in operands(nest, nest.value) if source.is_packable)
        return whole_plan(nest, Tile("k", 8, {"k": 8}, packed))

    source = "def f(float(K, 900) W, int(3, K) P) -> (Y) { Y(j, k) = 0 <= P(j, k) < 900 ? W(k, P(j, k)) : 0 }"
    rows = tcdsl.Dynamic(64)
    specs = tcdsl.Spec((rows, 900), "float32"), tcdsl.Spec((3, rows), "int32")
    kernel = compiled(define(source), *specs, recipe=Recipe(planner=planner))
    w = Placed(np.arange(900, dtype=np.float32)[None], [900, 1], at_end=True).array
    assert kernel(w, np.int32([[5], [899], [-1]])).tolist() == [[5], [899], [0]]
