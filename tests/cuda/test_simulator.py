"""The simulator computes what CUDA defines, and finds each kind of planted bug at its line."""

import re

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from tcdsl.codegen.cuda import CudaModule, Entry, Pointer
from tcdsl.codegen.cuda.helpers import definitions
from tcdsl.codegen.cuda.ptx import PTX_HELPERS
from tcdsl.ir.loops.nodes import Space
from tests.support.cuda import machine
from tests.support.cuda.machine import Finding
from tests.support.cuda.simulator import simulate

HEADERS = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"


def launch(parameters, body, *arrays, grid=2, block=64, shared=0, workspace=0, bounds="", **options):
    helpers = "\n".join(definitions(body) if PTX_HELPERS.keys() & re.findall(r"\w+", body) else [])
    source = f"// k for sm_{options.get('arch', 80)}\n{HEADERS}{helpers}\n"
    source += f'extern "C" __global__ void {bounds} k({parameters}) {{\n'
    source += f"int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n{body}\n}}\n"
    pointers = [Pointer(Space.ARGUMENT, k) for k in range(len(arrays))] + [Pointer(Space.WORKSPACE, 0)] * bool(
        workspace
    )
    grid, block = (size if isinstance(size, tuple) else (size, 1, 1) for size in (grid, block))
    entry = Entry("k", grid, block, shared, tuple(pointers), False)
    return simulate(CudaModule(source, (entry,), workspace), arrays, **options)


def floats(body, **options):
    x, y = np.arange(128, dtype=np.float32), np.zeros(128, np.float32)
    launch("const float* __restrict__ X, float* Y, float* W", body, x, y, inputs=[0], workspace=512, **options)
    return y


I = np.arange(128)
TILE = "__shared__ float S[64];"
WIDE = "__shared__ __align__(128) float S[512];"
COPY = "start_copy_4(&S[t], &X[i], true);"
FILLED = f"{WIDE} for (int n = t; n < 512; n += 64) S[n] = 0; __syncthreads();"

# Each has one part written «right¦wrong», with what the right kernel gives and what is said about the wrong one.
PLANTED = {
    "barrier before reading": (f"{TILE} S[t] = X[i]; «__syncthreads();¦» Y[i] = S[63 - t];", I ^ 63, "race|uninit"),
    "barrier before refilling": (
        f"{TILE} for (int n = 0; n < 2; n++) {{ S[t] = n; __syncthreads(); Y[i] += S[0]; «__syncthreads();¦» }}",
        1,
        "race: .* shared S, which another thread",
    ),
    "warp barrier": (f"{TILE} S[t] = 0; __syncthreads(); S[t] = i; «__syncwarp();¦» Y[i] = S[t ^ 1];", I ^ 1, "race"),
    "warp barrier for a block": (
        f"{TILE} S[t] = 0; __syncthreads(); S[t] = i; __syncwarp(); Y[i] = S[t ^ «1¦32»];",
        I ^ 1,
        "race",
    ),
    "atomic": ("«atomicAdd(Y, 1.0f)¦Y[0] += 1»;", 128 * (I == 0), "race: .* argument 1"),
    "atomic between blocks": ("if (t == 0) «atomicAdd(Y, 1.0f)¦Y[0] += 1»;", 2 * (I == 0), "race: .* another block"),
    "read among atomics": ("atomicAdd(Y, 1.0f); if (i == 5) Y[1] = «0¦Y[0]»;", 128 * (I == 0), "race"),
    "barrier between blocks": ("Y[i] = 1; __syncthreads(); W[i] = Y[i ^ «1¦64»];", 1, "race: .* another block"),
    "neighbouring bytes": ("((char*)W)[i «¦/ 2»] = 1;", 0, "race: .* the workspace"),
    "write past the end": ("Y[i «¦+ 1»] = 1;", 1, "out of bounds: write of 4 bytes at byte 512 of argument 1"),
    "read before the start": ("Y[i] = X[i «¦- 1»];", I, "out of bounds: read of 4 bytes at byte -4 of argument 0"),
    "unused read": ("float x = X[i «¦+ 1»];", 0, "out of bounds: read"),
    "wild write": ("Y[i «¦+ (1ll << 44)»] = 1;", 1, "out of bounds: write"),
    "vector store": ("if (i < 32) ((float4*)Y)[i «¦+ 1»] = make_float4(1, 1, 1, 1);", 1, "out of bounds: write of"),
    "own vector type": (
        "struct alignas(16) P { float v[4]; }; P p = *(const P*)(X + «124¦128»); Y[i] = p.v[1];",
        125,
        "out of bounds: read of 16",
    ),
    "half load": ("Y[i] = __half2float(((const __half*)X)[«0¦256»]);", 0, "out of bounds: read of 2"),
    "half store": ("((__half*)W)[i «¦+ 129»] = __float2half(1);", 0, "out of bounds: write of 2"),
    "shared subscript": (f"{TILE} S[t «¦+ 1»] = 1;", 0, "out of bounds"),
    "shared pointer": (f"{TILE} __shared__ float T[64]; float* p = S; p[t «¦+ 1»] = T[t] = 1;", 0, "of shared S"),
    "dynamic shared": ("extern __shared__ float D[]; D[t «¦+ 1»] = i; Y[i] = D[t «¦+ 1»];", I, "of dynamic shared"),
    "register array": ("float r[4] = {}; Y[i] = r[t % «4¦5»];", 0, "out of bounds: a subscript"),
    "write to an input": ("((float*)«Y¦X»)[i] = 1;", 1, "read-only"),
    "misaligned load": ("float4 v = *(const float4*)(X + «4¦2»); Y[i] = v.y;", 5, "misaligned"),
    "misaligned shared": ("__shared__ «__align__(16)¦» float S[256]; ((float4*)S)[t] = float4{};", 0, "misaligned"),
    "unset shared": (f"{TILE} if («true¦blockIdx.x») S[t] = 1; Y[i] = S[t];", 1, "uninitialised: .* shared S"),
    "unset workspace": ("«W[i] = 1;¦» Y[i] = W[i];", 1, "uninitialised: .* the workspace"),
    "early return": ("«¦if (t == 9) return;» __syncthreads();", 0, "divergence: thread 9 returned"),
    "two barriers": (
        "if («i < 64¦t < 32») __syncthreads(); else __syncthreads();",
        0,
        "divergence: .* another barrier",
    ),
    "absent lane": ("if (t < «32¦16») Y[i] = __shfl_xor_sync(~0u, 0.0f, 16);", 0, "divergence: lane 0 reads lane 16"),
    "stuck shuffle": ("if (t < «32¦16») __shfl_sync(~0u, 0, 0); __syncthreads();", 0, "divergence: some lanes"),
    "overflow": ("Y[i] = «(long long)¦»i * 0x2000000;", I << 25, "undefined: a signed product"),
    "division": ("Y[i] = 0 / (i «+ 1¦»);", 0, "undefined: an integer division"),
    "cast": ("Y[i] = «__float2int_rz¦int»(X[i] * 1e30f) > 0;", I > 0, "undefined: a float"),
    "trap": ("if (i == «128¦127») __trap();", 0, "trap"),
    "matrix alignment": (f"{FILLED} load_matrices(S + t * 4 «¦+ 2»);", 0, "misaligned"),
    "matrix in the same banks": (f"{FILLED} load_transposed(S + t * «4¦8»);", 0, "bank conflict"),
    "matrix by half a warp": (f"{FILLED} if (t < «32¦16») load_matrices(S + t * 4);", 0, "lane 16"),
    "copy not awaited": (f"{TILE} {COPY} commit_copies(); await_copies<«0¦1»>(); Y[i] = S[t];", I, "in flight: read"),
    "copy not committed": (f"{TILE} {COPY} «commit_copies();¦» await_copies<0>(); Y[i] = S[t];", I, "in flight: read"),
    "copy left behind": (f"{TILE} {COPY} commit_copies(); await_copies<«0¦1»>();", 0, "returns without waiting"),
    "barrier before the wait": (
        f"{TILE} {COPY} commit_copies(); __syncthreads(); «await_copies<0>();¦» __syncthreads(); await_copies<0>();"
        " Y[i] = S[63 - t];",
        I ^ 63,
        "race|in flight",
    ),
    "copy over what is read": (
        f"{FILLED} Y[i] = S[63 - t]; «__syncthreads();¦» {COPY} commit_copies(); await_copies<0>();",
        0,
        "race|in flight",
    ),
    "copy alignment": (
        f"{WIDE} start_copy_16(&S[4 * t], &X[«4¦2»], true); commit_copies(); await_copies<0>(); Y[i] = S[4 * t + 1];",
        5,
        "misaligned",
    ),
    "copy of zeros": (
        f"{TILE} start_copy_4(&S[t], &X[i + 1], i < «127¦128»); commit_copies(); await_copies<0>(); Y[i] = S[t];",
        (I + 1) % 128,
        "out of bounds",
    ),
}


@pytest.mark.parametrize(("text", "expected", "finding"), PLANTED.values(), ids=PLANTED)
def test_a_planted_bug_is_found_and_its_repair_passes(text, expected, finding):
    right, wrong = (re.sub("«(.*?)¦(.*?)»", side, text) for side in (r"\1", r"\2"))
    np.testing.assert_array_equal(floats(right, shared=256), expected)
    with pytest.raises(Finding, match=finding) as caught:
        floats(wrong, shared=256)
    assert re.match(r"k, line \d+, block \(", str(caught.value))
    assert wrong.strip() in str(caught.value)


def test_a_hang_is_a_finding(monkeypatch):
    monkeypatch.setattr(machine, "SECONDS", 1)
    with pytest.raises(Finding, match="hang"):
        floats("while (i >= 0) {}")


@pytest.mark.parametrize(
    "body", ["((void (*)())Y)();", "struct R { static int f(int n) { return f(n + 1) + 1; } }; Y[i] = R::f(0);"]
)
def test_a_crash_is_a_finding(body):
    with pytest.raises(Finding, match="crash"):
        floats(body)


def test_outputs_start_unset_and_must_be_written():
    with pytest.raises(Finding, match=r"unwritten: element \(127,\)"):
        floats("if (i < 127) Y[i] = 1;", outputs=[1])
    with pytest.raises(Finding, match="uninitialised"):
        floats("Y[i] += 1;", outputs=[1])


def test_the_gaps_in_a_view_are_out_of_bounds():
    whole = np.zeros(256, np.float32)
    launch("float* Y", "Y[-2 * i] = i;", whole[::-2])
    np.testing.assert_array_equal(whole[::-2], I)
    with pytest.raises(Finding, match="between its elements"):
        launch("float* Y", "Y[i] = 1;", whole[::2])


@pytest.mark.parametrize(
    "options",
    [
        {"grid": 0},
        {"grid": (1, 65536, 1)},
        {"block": (1, 1, 65)},
        {"block": (64, 32, 1)},
        {"bounds": "__launch_bounds__(32)"},
        {"shared": 164 << 10},
        {"shared": 65 << 10, "arch": 75},
    ],
    ids=str,
)
def test_launch_limits(options):
    with pytest.raises(Finding, match="launch limit"):
        floats("", **options)


def test_every_thread_runs_once_in_a_permuted_order():
    order = np.zeros(1 + 24 * 30, np.int32)
    block = "(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x"
    thread = "(threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t"
    launch("int* Y", f"Y[1 + atomicAdd(Y, 1)] = ({block}) * 30 + {thread};", order, grid=(2, 3, 4), block=(5, 3, 2))
    assert sorted(order[1:]) == list(range(720)) != list(order[1:])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("__shfl_sync(~0u, X[i], 11, 8)", I // 8 * 8 + 3),
        ("__shfl_up_sync(~0u, i, 3, 16)", np.where(I % 16 < 3, I, I - 3)),
        ("__shfl_down_sync(~0u, double(i), 5)", np.where(I % 32 < 27, I + 5, I)),
        ("__shfl_xor_sync(~0u, __half(i), 4)", I ^ 4),
        ("__ballot_sync(~0u, t % 32 < 3)", 7),
        ("__syncthreads_count(i < 70)", np.where(I < 64, 64, 6)),
    ],
)
def test_warp_functions(call, expected):
    np.testing.assert_array_equal(floats(f"Y[i] = {call};"), expected)


@pytest.mark.parametrize(("name", "dtype"), [("__half", np.float16), ("__nv_bfloat16", ml_dtypes.bfloat16)])
def test_narrow_floats_convert_as_numpy_does(name, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        ties = exact / 2 + np.roll(exact, 1) / 2
        given = np.stack([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)], 1)
        wide, narrow = np.zeros_like(exact), np.zeros(given.shape, dtype)
        body = "W[i] = E[i]; for (int k = 4 * i; k < 4 * i + 4; k++) N[k] = G[k];"
        launch(f"{name}* E, float* W, float* G, {name}* N", body, every, wide, given, narrow, grid=1024)
        np.testing.assert_array_equal(wide, exact)
        np.testing.assert_array_equal(narrow.astype(np.float32), given.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "dtype", "arch"),
    [("f16", np.float16, 75), ("f16", np.float16, 80), ("bf16", ml_dtypes.bfloat16, 80), ("tf32", np.float32, 80)],
)
def test_tensor_cores(name, dtype, arch):
    """Each lane's words are picked as the PTX manual's formulas say, without the loads that kernels use."""
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 16, 32 // np.dtype(dtype).itemsize)).astype(dtype)
    c = np.zeros((16, 16), np.float32)
    body = f"""
        const int group = t >> 2, member = t % 4;
        Pack<unsigned, 4> a, b;
        Pack<float, 8> c;
        for (int n = 0; n < 4; n++) a.at[n] = A[(group + n % 2 * 8) * 8 + member + n / 2 * 4];
        for (int n = 0; n < 4; n++) b.at[n] = B[(group + n / 2 * 8) * 8 + member + n % 2 * 4];
        for (int n = 0; n < 8; n++) c.at[n] = 0.5f;
        multiply_{name}(c, a, b);
        for (int n = 0; n < 8; n++) C[(group + n / 2 % 2 * 8) * 16 + n / 4 * 8 + member * 2 + n % 2] = c.at[n];
    """
    words = a.view(np.uint32), b.view(np.uint32)
    launch("unsigned* A, unsigned* B, float* C", body, *words, c, grid=1, block=32, arch=arch)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T + 0.5)


def test_the_functions_that_c_lacks_agree_with_scipy():
    special = scipy.special
    functions = {
        "sinpi(x)": lambda x: special.sindg(180 * np.fmod(x, 2)),
        "cospi(x)": lambda x: special.cosdg(180 * np.fmod(x, 2)),
        "cyl_bessel_i0(x)": special.i0,
        "cyl_bessel_i1(x)": special.i1,
        "erfcx(x)": special.erfcx,
        "erfinv(x)": special.erfinv,
        "erfcinv(x)": special.erfcinv,
        "normcdf(x)": special.ndtr,
        "normcdfinv(x)": special.ndtri,
        "rsqrt(x)": lambda x: 1 / np.sqrt(x),
        "rcbrt(x)": lambda x: 1 / np.cbrt(x),
        "rhypot(x, 2.0)": lambda x: 1 / np.hypot(x, 2),
        "norm3d(x, 3.0, 4.0)": lambda x: np.hypot(x, 5),
        "rnorm4d(x, 1.0, 2.0, 2.0)": lambda x: 1 / np.hypot(x, 3),
    }
    x = np.array([*np.arange(-33, 34) / 16, 1e-300, 1e-9, 1 - 2**-30, -20.25, 30.5, 60.25, 500.125, np.nan])
    y = np.zeros((len(functions), x.size))
    body = "double x = X[i];" + "".join(f"Y[{k * x.size} + i] = {call};" for k, call in enumerate(functions))
    launch("double* X, double* Y", body, x, y, grid=1, block=x.size)
    with np.errstate(all="ignore"):
        for row, (call, function) in zip(y, functions.items(), strict=True):
            np.testing.assert_allclose(row, function(x), rtol=1e-12, err_msg=call)
