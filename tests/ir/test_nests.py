"""The printer of nests, and their verifier on planted faults."""

from dataclasses import replace

import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.ir.concrete.verify import verify_concrete
from tcdsl.ir.nests.printer import print_nests
from tcdsl.ir.nests.program import NestProgram
from tcdsl.ir.nests.values import Total
from tcdsl.ir.nests.verify import verify_nests
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Read, Var
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug
from tcdsl.support.thresholds import Thresholds
from tests.support.recipes import compiled
from tests.support.specialised import checked, concrete

FLOAT, DOUBLE = Type.FLOAT32, Type.FLOAT64
PROGRAM = tcdsl.define("""
def center(float(N, D) X) -> (Y) {
  top(n) max=! X(n, d)
  Y(n, d) = X(n, d) - top(n)
}
def mixed(float(N, D) X, int(N) P) -> (Mean, Lag, float(9) H) {
  Mean(n) +=! X(n, d) / D
  Lag(n) +=! (X(n - k, 0) ?? 2) * X(k, 1) where n in 0:N, k in 0:3, if n + k < N
  H(P(n)) +=! X(n, 0) where if X(n, 1) > 0
}
""")


def results_of(function, *shapes):
    """Of each pass, by its name."""
    results = {}
    specs = [tcdsl.Spec(shape, "float32" if shape[1:] else "int32") for shape in shapes]
    recipe = Recipe(Thresholds(group_cache_bytes=4096), observer=results.__setitem__)
    compiled(function, *specs, recipe=recipe, target="cpu:haswell")
    return results


@pytest.fixture(scope="module")
def center():
    return results_of(PROGRAM.center, (256, 64))


def test_each_phase_prints(center, golden):
    mixed = results_of(PROGRAM.mixed, (10, 5), (10,))
    phases = [center["to_nests"], center["form_groups"], center["flatten"], mixed["form_groups"], mixed["flatten"]]
    golden("nests.txt", "\n".join(map(print_nests, phases)))


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_a_kernel_emits_its_nests(target):
    text = tcdsl.compile(PROGRAM.center, tcdsl.Spec((8192, 512), "float32"), target=target).emit("nests")
    assert "  group for n@rows in 0:" in text
    assert "total = max for d in 0:512 of X(" in text


def with_first(program, **changes):
    return replace(program, steps=(replace(program.steps[0], **changes), *program.steps[1:]))


n, d = Var("n"), Var("d")
NEST_FAULTS = {
    "d has no extent": {"extents": {"n": 256}},
    "d has the extent 0": {"extents": {"n": 256, "d": 0}},
    "reduced indices, but no reduction": {"reduction": None},
    "its condition is not bool": {"condition": n},
    "stores float64 in an array of float32": {"result": Const(1.0, DOUBLE)},
    "its total has another type": {"value": Const(1.0, DOUBLE)},
    "its total is used outside its result": {"value": Total(FLOAT)},
    "the reduced d is used outside": {"result": Read("X", (n, d), FLOAT)},
    "every value of n writes the same element": {"target": Read("top", (Const(0, Type.INDEX),), FLOAT)},
    "no array that can be written": {"target": Read("X", (n, n), FLOAT)},
    "Y is read before it is written": {"value": Read("Y", (n, d), FLOAT)},
    "X has rank 2, but 1 subscripts": {"value": Read("X", (n,), FLOAT)},
    "[+] gives float32 from float32 and index": {"value": Binary("+", Const(1.0, FLOAT), d, FLOAT)},
    "no builtin expp": {"value": Call("expp", (Const(1.0, FLOAT),), FLOAT)},
    "1 is no constant of float32": {"value": Const(1, FLOAT)},
}


@pytest.mark.parametrize("message", NEST_FAULTS)
def test_a_broken_nest_is_found(message, center):
    with pytest.raises(CompilerBug, match=message):
        verify_nests(with_first(center["to_nests"], **NEST_FAULTS[message]))


def test_a_broken_program_or_group_is_found(center):
    plain, grouped, flat = center["to_nests"], center["form_groups"], center["flatten"]
    faults = {
        "Y is never written": replace(plain, steps=plain.steps[:1]),
        "a group before groups are formed": NestProgram(**vars(grouped)),
        "is not one of its left indices": with_first(grouped, extents={"n@rows": 3}),
        "a private array outside a group": replace(grouped, steps=grouped.steps[0].body),
        "told of another group": with_first(flat, extents={}),
        "X still has subscripts": replace(flat, steps=grouped.steps),
        "X has an offset before": replace(grouped, steps=flat.steps),
    }
    for message, program in faults.items():
        with pytest.raises(CompilerBug, match=message):
            verify_nests(program)


def test_a_broken_concrete_statement_is_found():
    program = concrete(checked("def f(float(N) X) -> (Y) { Y(n) +=! X(n) }"), N=4)
    faults = {
        "accumulated in float16": {"value": Const(1.0, Type.FLOAT16)},
        "a guard of Y is not bool": {"guards": (n,)},
        "a subscript or bound of Y is not an index": {"subscripts": (Const(0, Type.INT32),)},
        "X is read as another type": {"value": Read("X", (n,), DOUBLE)},
    }
    for message, changes in faults.items():
        with pytest.raises(CompilerBug, match=message):
            verify_concrete(with_first(program, **changes))


def test_the_tests_verify_every_pass_and_the_fault_names_it(center):
    def drop_a_step(program):
        return replace(program, steps=program.steps[1:])

    with pytest.raises(CompilerBug, match="after drop_a_step: center: the nest of Y: top is read before"):
        Recipe().run(drop_a_step, center["to_nests"])
    assert {"straighten_windows", "inline_maps", "schedule", "skip_unneeded", "with_polls"} <= center.keys()


def test_the_total_gives_way_to_a_users_name():
    function = tcdsl.define("def f(float(N, K) X) -> (Y) { Y(total) +=! X(total, k) }").f
    assert "Y(total) = total'2" in tcdsl.compile(function, tcdsl.Spec((4, 3), "float32")).emit("nests")
