"""Objects exported with --dynamic: their values at many sizes, their shape functions, and sizes that do not fit."""

import random
import shutil

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.arith.sizes import shape_of
from tcdsl.ir.dtypes import dtype_of
from tests.compatibility.releases import FOLDER
from tests.support.defs import as_tuple, run
from tests.support.exporting import FORMULA_SHAPES, FORMULAS, Status, build, execute, export, loaded
from tests.support.paths import ROOT
from tests.support.properties import assert_same
from tests.support.random_programs import random_case
from tests.support.random_sizes import other_sizes, random_names, resized, sizes_of
from tests.support.sweeps import sweep

BLUR = """
def blur(float(B, L) X, float(K) W) -> (Y) {
  H(b, i) +=! X(b, 2*i + k) * W(k)
  top(b) +=! H(b, i) * H(b, i)
  Y(b, i) = H(b, i) / sqrt(1 + top(b))
}"""
LENGTHS_AND_BATCHES = [(3, 1), (1, 4), (2, 0), (40, 0), (4, 2), (17, 3), (64, 8), (67, 33), (2001, 130), (9, 5)]


@pytest.fixture(scope="module")
def blur(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    assert export(folder, BLUR, "--size", "K=3,L=64,B=8", "--dynamic", "L,B") == 0
    assert export(folder, BLUR, "--size", "K=3", "--dynamic", "B", "--dynamic", "L", "--grad") == 0
    shutil.copy(ROOT / "tests" / "cases" / "exported_sizes_caller.c", folder / "caller.c")
    build(folder, "cc", "-std=c99", "caller.c", "blur.o", "blur_grad.o", "-o", "caller")
    return folder


def test_a_c_program_at_many_sizes(blur):
    rng, function = np.random.default_rng(0), tcdsl.define(BLUR).blur
    calls = [
        [rng.standard_normal(shape, np.float32) for shape in [(B, L), 3, (B, (L - 1) // 2)]]
        for L, B in LENGTHS_AND_BATCHES
    ]
    data, sizes = b"".join(x.tobytes() for call in calls for x in call), map(str, np.ravel(LENGTHS_AND_BATCHES))
    command = [blur / "caller", *sizes]
    printed = execute(*command, data=data, TCDSL_NUM_THREADS="1")
    assert execute(*command, data=data, TCDSL_NUM_THREADS="3") == printed

    specs = tcdsl.Spec((tcdsl.Dynamic(8), tcdsl.Dynamic(64)), "float32"), tcdsl.Spec(3, "float32")
    kernel, found = tcdsl.compile(function, *specs), np.frombuffer(printed, np.float32)
    for X, W, d_Y in calls:
        np.testing.assert_array_equal(found[: d_Y.size], kernel(X, W).ravel())  # the same bits as from Python
        gradients = tcdsl.compile(tcdsl.grad(function), X, W, d_Y, target="reference")(X, W, d_Y)
        for expected in tcdsl.compile(function, X, W, target="reference")(X, W), *gradients:
            got, found = np.split(found, [expected.size])
            np.testing.assert_allclose(got, expected.ravel(), rtol=0, atol=1e-5 * np.abs(expected).max(initial=1))
    assert found.size == 0


def test_the_header_gives_the_sizes_in_order_and_the_shapes_as_formulas(blur):
    header = " ".join((blur / "blur.h").read_text().split())
    for fact in (
        "int blur(int64_t size_L, int64_t size_B, const float *in_X, const float *in_W, float *out_Y);",
        "int blur_Y_shape(int64_t size_L, int64_t size_B, int64_t shape[2]);",
        "static scalars: K=3.",
        "planned for 64",
        "in_X float32 [B][L]",
        "out_Y float32 [B][(L - 1) / 2]",
    ):
        assert fact in header


@pytest.mark.parametrize("order", [1, -1])
def test_its_header_and_a_released_one_meet(blur, order):
    includes = ['#include "blur.h"\n', f'#include "{FOLDER}/7721bb8/cpu/spread.h"\n'][::order]
    (blur / "both.c").write_text("".join(includes) + "int codes[TCDSL_ERROR_SIZE - TCDSL_ERROR_DEVICE];\n")
    build(blur, "cc", "-fsyntax-only", "both.c")


def test_shapes_are_exact_or_refused(tmp_path):
    assert export(tmp_path, FORMULAS, "--dynamic", "A,B,C,shift") == 0
    measure, formulas = loaded(tmp_path, "formulas", "formulas_Y_shape"), loaded(tmp_path, "formulas")
    for sizes, expected in FORMULA_SHAPES:
        shape = np.full(3, -7)
        assert measure(*sizes, shape) == (Status.OK if expected else Status.ERROR_SIZE), sizes
        assert tuple(shape) == (expected or (-7, -7, -7))
        if not expected:
            assert formulas(*sizes, shape, shape) == Status.ERROR_SIZE
    assert measure(*FORMULA_SHAPES[0][0], None) == Status.ERROR_POINTER


def test_scratch_memory_that_cannot_be_had_or_counted(tmp_path):
    source = """def f(float(N) X, int64 steps) -> (S) {
      H(i, j) = 0 * X(0) where i in 0:steps, j in 0:steps
      H(int(X(n)), 0) += 1
      G(i, j) = 0 * X(0) where i in 0:steps, j in 0:steps
      G(0, int(X(n))) += 1
      S +=! H(i, j) * G(j, i)
      S += H(int(X(0)), int(X(1))) + G(int(X(0)), int(X(1)))  # with these reads, neither can go panel by panel
    }"""
    assert export(tmp_path, source, "--size", "N=2", "--dynamic", "steps") == 0
    f, X, S = loaded(tmp_path, "f"), np.float32([1, 2]), np.zeros((), np.float32)
    assert f(2**25, X, S) == Status.ERROR_MEMORY
    assert f(2**30, X, S) == Status.ERROR_SIZE  # each temporary has 2^62 bytes
    assert (f(3, X, S), S) == (Status.OK, 2)
    assert loaded(tmp_path, "f", "f_S_shape")(3, None) == Status.OK


@pytest.mark.parametrize(
    ("subscript", "longest"),
    sweep([("i + 2", 8), ("i*i", 4), ("i*M", 3), ("i + i / (5 - M)", 4)], quick=[("i + 2", 8), ("i*i", 4)]),
)
def test_sizes_that_put_a_subscript_out_of_bounds_write_nothing(tmp_path, subscript, longest):
    source = f"""def f(float(N) X, int(M) P) -> (Copy, Y) {{
      Copy(n) = X(n)
      Y(i) = X(P(i)) + X({subscript})  where i in 0:M
    }}"""
    assert export(tmp_path, source, "--dynamic", "N,M") == 0
    f, X, P = loaded(tmp_path, "f"), np.arange(10, dtype=np.float32), np.ones(12, np.int32)
    Copy, Y = np.full(10, -1, np.float32), np.full(12, -1, np.float32)
    assert f(10, longest + 1, X, P, Copy, Y) == Status.ERROR_SIZE
    assert {*Copy, *Y} == {-1}
    assert f(10, longest, X, P, Copy, Y) == Status.OK
    expected = tcdsl.compile(tcdsl.define(source).f, X, P[:longest], target="reference")(X, P[:longest])
    assert (Copy.tolist(), Y[:longest].tolist()) == tuple(array.tolist() for array in expected)
    assert f(10, longest, X, 10 * P, Copy, Y) == Status.ERROR_BOUNDS


def test_empty_arrays_may_be_anywhere_and_others_keep_their_checks(tmp_path):
    source = "def f(float(N) X, int(M) P, int(M) D) -> (Y) { Y(i) = X(P(i) / D(i)) ?? -1 }"
    assert export(tmp_path, source, "--dynamic", "N,M") == 0
    f, P, Y = loaded(tmp_path, "f"), np.arange(37, dtype=np.int32), np.zeros(37, np.float32)
    for nowhere in None, 1, 4096:
        Y[:] = 0
        assert (f(0, 37, nowhere, P, P + 1, Y), set(Y)) == (Status.OK, {-1})
        assert f(0, 0, *[nowhere] * 4) == Status.OK
    assert f(0, 37, None, P, P, Y) == Status.ERROR_DIVISION
    assert f(1, 37, None, P, P + 1, Y) == Status.ERROR_POINTER
    assert f(20, 17, Y, P, P + 1, Y[20:]) == Status.OK
    assert f(21, 17, Y, P, P + 1, Y[20:]) == Status.ERROR_POINTER  # now they overlap


@pytest.mark.parametrize("compiler", ["cc -std=c99 -x c", "c++ -std=c++11 -x c++"])
def test_names_of_sizes_stay_text(tmp_path, compiler):
    source = """def f(float(EOF, class) I, int t, int8 in_I, int shape) -> (errno) {
      errno(i) +=! I(i + t, j + in_I) ?? 100 where i in 0:EOF + shape, j in 0:class
    }"""
    assert export(tmp_path, source, "--dynamic", "t,class,EOF,in_I,shape") == 0
    (tmp_path / "caller.c").write_text("""
        #include <errno.h>
        #include <stdio.h>
        #include "f.h"
        int main(void) {
          const float x[] = {1, 2, 3, 4, 5, 6};
          float y[2];
          int64_t shape[1];
          printf("%d %d ", f(1, 2, 3, -1, -1, x, y), f_errno_shape(1, 2, 3, -1, -1, shape));
          printf("%d %g %g %d", (int)shape[0], y[0], y[1], f(1, 2, 3, 128, -1, x, y) == TCDSL_ERROR_SIZE);
        }
    """)
    build(tmp_path, *compiler.split(), "caller.c", "-x", "none", "f.o", "-o", "caller")
    assert execute(tmp_path / "caller") == b"0 0 2 103 105 1"


@pytest.mark.parametrize("cpu", sweep(["x86-64", "skylake-avx512", "neoverse-v1", "cortex-a53"], quick=["cortex-a53"]))
def test_a_named_processor(tmp_path, cpu):
    assert export(tmp_path, FORMULAS, "--dynamic", "A,B,C,shift", "--target", f"cpu:{cpu}") == 0
    code = (tmp_path / "formulas.o").read_bytes()
    assert code.startswith(b"\x7fELF") and b"formulas_Y_shape" in code
    assert b"__mulo" not in code  # LLVM's own library, which libgcc does not replace


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::tcdsl.check.ExtentWarning")
@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_takes_and_refuses_the_sizes_that_the_interpreter_does(tmp_path, seed):
    rng, case = random.Random(f"export {seed}"), random_case(seed, "whole")
    function, arguments = tcdsl.define(case.source).f, list(case.arguments.values())
    definition = routine_of(function).definition
    names, sizes = random_names(rng, function, arguments), sizes_of(function, arguments)
    rng.shuffle(names)
    given = ",".join(f"{name}={value}" for name, value in sizes.items())
    assert export(tmp_path, case.source, "f", "--size", given, "--dynamic", ",".join(names)) == 0
    for _ in range(8):
        values, first = resized(function, arguments, sizes), [sizes[name] for name in names]
        inputs = [
            np.array(x, dtype_of(p.type), order="C")
            for p, x in zip(definition.parameters, values, strict=True)
            if not p.static
        ]
        outputs = []
        for name in definition.outputs:
            shape = np.zeros(len(definition.tensors[name].shape), np.int64)
            loaded(tmp_path, "f", f"f_{name}_shape")(*first, shape)
            outputs.append(np.ones(shape, dtype_of(definition.tensors[name].type)))
        before = tuple(map(np.copy, outputs))
        status = loaded(tmp_path, "f")(*first, *inputs, *outputs)
        if status == Status.OK:
            assert_same(tuple(outputs), as_tuple(run(function, *values, target="reference", out=before)), case.family)
        else:
            assert status != Status.ERROR_SIZE or all(map(np.array_equal, outputs, before))
            tensors = [definition.tensors[name] for name in definition.outputs]
            out = tuple(np.ones(np.maximum(shape_of(t, sizes), 0).astype(int), dtype_of(t.type)) for t in tensors)
            with pytest.raises(tcdsl.Error):
                run(function, *values, target="reference", out=out)
        sizes = other_sizes(rng, function, arguments, names)
