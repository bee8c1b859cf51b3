"""Exported object files, linked into C and C++ programs and shared libraries."""

import os
import shutil

import ml_dtypes
import numpy as np
import pytest

import tcdsl
from tcdsl.runtime.quota import quota_cores
from tests.support.exporting import Status, build, execute, export, loaded
from tests.support.paths import ROOT

SOURCE = """
def layer(float(N, K) X, float(K, M) W, float gain) -> (Y) {
  H(n, m) +=! X(n, k) * W(k, m)
  Y(n, m) = gain * tanh(H(n, m))
}
def take(float(N) X, int(M) P, int(M) D) -> (Y) { Y(i) = X(P(i) / D(i)) }
def chain(float(N) X, int(N) P) -> (Y) {
  H(i) = 0 * X(i)
  H(P(i)) += X(i)
  Y(i) = H(N - 1 - i) where i in 0:N
}
"""
SIZES = "--size", "N=256,K=192,M=160"
OBJECTS = "layer.o", "layer_grad.o", "take.o", "chain.o"

rng = np.random.default_rng(0)
X, W, GAIN, SEED = (
    (rng.standard_normal(shape) * scale).astype(np.float32)
    for shape, scale in [((256, 192), 1), ((192, 160), 0.05), (1, 1), ((256, 160), 1)]
)
DATA = b"".join(array.tobytes() for array in (X, W, GAIN, SEED))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    assert export(folder, SOURCE, "layer", *SIZES) == 0
    assert export(folder, SOURCE, "layer", *SIZES, "--grad") == 0
    assert export(folder, SOURCE, "take", "--size", "N=4,M=3") == 0
    assert export(folder, SOURCE, "chain", "--size", f"N={1 << 20}") == 0
    shutil.copy(ROOT / "tests" / "cases" / "exported_caller.c", folder / "caller.c")
    return folder


@pytest.fixture(scope="module")
def caller(folder):
    build(folder, "cc", "-std=c99", "-fPIE", "-pie", "caller.c", *OBJECTS, "-o", "caller")
    return folder / "caller"


@pytest.fixture(scope="module")
def values(caller):
    return execute(caller, "values", data=DATA, TCDSL_NUM_THREADS="1")


def test_forward_and_gradient_agree_with_numpy(values):
    x, w, gain, seed = (array.astype(np.float64) for array in (X, W, GAIN, SEED))
    squashed = np.tanh(x @ w)
    d_H = seed * gain * (1 - squashed**2)
    expected = [gain * squashed, d_H @ w.T, x.T @ d_H, (seed * squashed).sum()]
    found = np.split(np.frombuffer(values, np.float32), np.cumsum([array.size for array in expected[:-1]]))
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted.ravel(), rtol=0, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("threads", ["2", "3", "8"])
def test_any_number_of_threads_gives_the_same_bits(caller, values, threads):
    assert execute(caller, "values", data=DATA, TCDSL_NUM_THREADS=threads) == values


@pytest.mark.parametrize(
    "command", ["c++ -std=c++11 -x c++ caller.c -x none", "cc -fno-PIE -no-pie caller.c", "cc -static caller.c"]
)
def test_other_kinds_of_program(folder, values, command, tmp_path):
    build(folder, *command.split(), *reversed(OBJECTS), "-o", tmp_path / "caller")
    assert execute(tmp_path / "caller", "values", data=DATA, TCDSL_NUM_THREADS="3") == values


def test_a_shared_library_works_and_survives_being_closed(folder, values):
    build(folder, "cc", "-shared", "-Wl,-z,defs,-z,text", *OBJECTS, "-o", "libkernels.so")
    build(folder, "cc", "caller.c", "-L.", "-lkernels", f"-Wl,-rpath,{folder}", "-o", "linked")
    assert execute(folder / "linked", "values", data=DATA, TCDSL_NUM_THREADS="3") == values
    (folder / "plugin.c").write_text("""
        #include <dlfcn.h>
        #include <unistd.h>
        static float X[256 * 192], W[192 * 160], gain, Y[256 * 160];
        int main(int count, char **arguments) {
          int (*layer)(float *, float *, float *, float *), status = count != 2;
          for (int k = 0; k < 20; k++) {
            void *library = dlopen(arguments[1], RTLD_NOW);
            *(void **)&layer = dlsym(library, "layer");
            status |= layer(X, W, &gain, Y) | dlclose(library);
            usleep(500);
          }
          return status;
        }
    """)
    build(folder, "cc", "plugin.c", "-ldl", "-o", "plugin")
    assert execute(folder / "plugin", folder / "libkernels.so", TCDSL_NUM_THREADS="3") == b""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"TCDSL_NUM_THREADS": "1"}, "1"),
        ({"TCDSL_NUM_THREADS": " 3 ", "OMP_NUM_THREADS": "2"}, "3"),
        ({"TCDSL_NUM_THREADS": " ", "OMP_NUM_THREADS": "4,2"}, "4"),
        ({"OMP_NUM_THREADS": "many"}, "1"),
        ({"OMP_NUM_THREADS": "0"}, "1"),
        ({}, "1"),
        *[({"TCDSL_NUM_THREADS": bad}, "refused") for bad in ("0", "-2", "two", "2.5", "2,2", "1025", "9" * 30)],
    ],
)
def test_kernels_share_one_pool_of_the_size_asked_for(caller, variables, expected):
    assert execute(caller, "one-core", data=DATA, **variables).decode() == expected


def test_the_default_is_the_usable_cores(caller):
    cores = str(min(len(os.sched_getaffinity(0)), quota_cores() or 1024))
    assert execute(caller, "count", data=DATA) == execute(caller, "count", data=DATA, TCDSL_NUM_THREADS=cores)


@pytest.mark.parametrize("scene", ["crowd", "failures", "memory"])
def test_the_callers_own_checks_pass(caller, scene):
    assert execute(caller, scene, data=DATA, TCDSL_NUM_THREADS="3") == b""


def test_every_kind_of_argument(tmp_path):
    source = """
    def mixed(half(N) H, bfloat16(N) B, bool(N) keep, uint8(E) none, int step, int64 offset = 5, double scale = 0.5)
        -> (half(N) Y, bool(N) Z, int64 count, double(N / step) S, uint8(E) nothing) {
      Y(i) = keep(i) ? H(i) : tan(float(B(i)))
      Z(i) = H(i) > 0
      count += offset * int64(keep(i))
      S(j) = scale * pow(abs(double(H(step * j))), scale) where j in 0:N / step
      nothing(e) = none(e)
    }"""
    assert export(tmp_path, source, "--size", "N=38,E=0,step=2") == 0
    header = " ".join((tmp_path / "mixed.h").read_text().split())
    assert (
        "int mixed( const uint16_t *in_H, const uint16_t *in_B, const bool *in_keep, const uint8_t *in_none, "
        "const int64_t *in_offset, const double *in_scale, uint16_t *out_Y, bool *out_Z, int64_t *inout_count, "
        "double *out_S, uint8_t *out_nothing);"
    ) in header
    for fact in (
        "step=2",
        "in_B bfloat16 [38]",
        "out_S float64 [19]",
        "[0] empty",
        "one value the formula's default is 5",
    ):
        assert fact in header

    rng = np.random.default_rng(1)
    H, B, keep = rng.normal(size=38).astype("float16"), rng.random(38).astype(ml_dtypes.bfloat16), rng.random(38) < 0.5
    offset, scale, count = np.array(3), np.array(0.25), np.array(100)
    arguments = H, B, keep, np.empty(0, np.uint8), 2, offset, scale
    reference = tcdsl.compile(tcdsl.define(source).mixed, *arguments, target="reference")
    expected = reference(*arguments[:4], offset, scale, out=(None, None, count.copy(), None, None))
    Y, Z, S = np.empty(38, np.float16), np.empty(38, bool), np.empty(19)
    assert loaded(tmp_path, "mixed")(H, B, keep, None, offset, scale, Y, Z, count, S, None) == 0
    np.testing.assert_allclose(Y, expected[0], rtol=2**-10)
    np.testing.assert_allclose(S, expected[3], rtol=1e-14)
    assert (Z.tolist(), count) == (expected[1].tolist(), 100 + 3 * keep.sum())


def test_a_chosen_gradient_type_and_name(tmp_path):
    source = "def product(num(N, M) A, num(M) B) -> (Y) { Y(m, n) = A(n, m) * B(m) }"
    assert export(tmp_path, source, "--size", "N=3,M=5", "--grad", "A", "--dtype", "double", "--name", "worker") == 0
    rng = np.random.default_rng(2)
    A, B, d_Y, d_A = rng.random((3, 5)), rng.random(5), rng.random((5, 3)), np.empty((3, 5))
    assert loaded(tmp_path, "worker")(A, B, d_Y, d_A) == 0
    np.testing.assert_array_equal(d_A, d_Y.T * B)


@pytest.mark.parametrize(
    ("cpu", "machine"), [("x86-64", 62), ("haswell", 62), ("neoverse-v1", 183), ("cortex-a53", 183)]
)
def test_a_named_processor(tmp_path, cpu, machine):
    assert export(tmp_path, SOURCE, "layer", *SIZES, "--target", f"cpu:{cpu}") == 0
    code = (tmp_path / "layer.o").read_bytes()
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", machine)
    assert cpu in (tmp_path / "layer.h").read_text()


def test_objects_for_different_processors_share_the_pool(folder, tmp_path):
    if os.uname().machine != "x86_64":
        pytest.skip("needs an x86-64 processor")
    assert export(tmp_path, SOURCE, "layer", *SIZES, "--target", "cpu:x86-64") == 0
    build(folder, "cc", "caller.c", tmp_path / "layer.o", *OBJECTS[1:], "-o", tmp_path / "caller")
    assert execute(tmp_path / "caller", "count", data=DATA, TCDSL_NUM_THREADS="3") == b"3"


def test_complex_arrays_are_pairs_of_floats(tmp_path):
    source = "def turn(num(N) Z, num a) -> (Y) { Y(i) = abs(a * Z(i) + 1) }"
    assert export(tmp_path, source, "--dtype", "complex64", "--dynamic", "N", "--grad", "Z") == 0
    header = " ".join((tmp_path / "turn_grad.h").read_text().split())
    assert "in_Z float32 [N][2] complex64, as real and imaginary parts" in header and "const float *in_Z" in header
    assert "conj(a)" in header
    z, d_z = np.complex64([4, 1j]), np.zeros(2, np.complex64)
    assert loaded(tmp_path, "turn_grad")(2, z, np.array(2j, np.complex64), np.float32([0, 3]), d_z) == Status.OK
    np.testing.assert_allclose(d_z, [0, 6j])
