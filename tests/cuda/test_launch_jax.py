"""JAX's arrays on a GPU, through XLA's FFI. On the stand-in driver, JAX's CPU devices are made to pass for GPUs."""

import gc
import re
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec, ops
from tcdsl.api import kinds
from tcdsl.driver.cuda import CudaCall
from tcdsl.driver.live import retune
from tcdsl.driver.recipe import Recipe
from tcdsl.driver.records import write_record
from tcdsl.driver.routine import PREPARED
from tcdsl.runtime.cuda.driver import Device
from tcdsl.runtime.device import foreign
from tcdsl.runtime.store import TUNING
from tcdsl.schedule.machines import Gpu
from tcdsl.tuning.recording import recording
from tests.cuda.test_gpu_tuning import NAME, PLAN, ROWS
from tests.cuda.test_launch import large_module
from tests.support.against_jax import close, draw, jax, jnp, layer, peak, pick, plain_layer, pulled, scale
from tests.support.cuda.device_arrays import Interface
from tests.support.cuda.toolchain import ON_GPU
from tests.support.defs import last_def
from tests.support.recipes import following
from tests.support.thresholds import GPU_LOOP_FORMS

export = pytest.importorskip("jax.export")
cuda = pytest.importorskip("tcdsl.interop.jax.cuda")

FORMULAS = tcdsl.define("""
def centre(float(N) X) -> (Y, mean) { mean +=! X(i) / N   Y(i) = X(i) - mean }
def divide(int(N) A, int(N) B) -> (Y) { Y(i) = A(i) / B(i) }
def bins(float(N) X, int(N) P) -> (float(4) H) { H(P(i)) +=! X(i) }
def count(float(N) X) -> (Y) { Y(i) = float(i) where i in 0:N }
def add(float(N) X) -> (Y) { Y(i) += X(i) }
def seven(int(1) X) -> (Y) { Y(i) = X(i) }
def solve(float(N, N) L, float(N) B) -> (X) {
  X(i) = B(i)
  for i in reversed(0:N) { X(k) += L(k, i) * X(i) where k in 0:i }
}
def chase(int(N) Next, int(B) First, int steps) -> (At) {
  At(b) = First(b)
  for t in 0:steps { At(b) = Next(At(b)) }
}
""")
solve, chase = (following(FORMULAS[name], Recipe(GPU_LOOP_FORMS["host"])) for name in ("solve", "chase"))
FAILED = ValueError, jax.errors.JaxRuntimeError


@pytest.fixture
def bridge(stand_in, monkeypatch):
    from tests.support.cuda.xla import pass_for_gpus

    with pass_for_gpus(stand_in, monkeypatch) as bridge:
        yield bridge


@pytest.fixture
def devices(gpu, request):
    """JAX's GPUs."""
    if ON_GPU and not cuda.local_gpus():
        pytest.skip("this JAX has no plugin for CUDA")
    if not ON_GPU:
        request.getfixturevalue("bridge")
    with jax.default_matmul_precision("highest"):  # for JAX's own products, which ours are compared with
        yield jax.local_devices()[:2]


def on_streams(driver):
    """What the handler has done. The bridge's own copies are on the default stream."""
    log, driver.log = driver.log, []
    return [entry for entry in log if entry[:2] not in (("upload", 0), ("download", 0))]


def targets(function, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"custom_call @(tcdsl\w*)", text)


def test_a_call_and_its_gradients(devices):
    x, w = draw(4, 3), draw(3, 5)
    close(jax.jit(pulled(layer))(x, w), pulled(plain_layer)(x, w))


def test_several_launches_share_scratch_memory(devices):
    x = draw(5000)
    close(jax.jit(FORMULAS.centre)(x), (x - x.mean(), x.mean()))


def test_vmap_and_scan(devices):
    xs, x = draw(6, 3), draw(6)
    close(jax.jit(jax.vmap(scale, (1, None)))(xs, 2.5), 2.5 * xs.T)
    found = jax.lax.scan(lambda x, a: (scale(x, a), x), x, xs[0])
    close(found, jax.lax.scan(lambda x, a: (x * a, x), x, xs[0]))


def test_each_device_runs_its_shard(devices):
    mesh, P, x = jax.sharding.Mesh(devices, "i"), jax.sharding.PartitionSpec, draw(6 * len(devices))
    close(jax.jit(jax.shard_map(lambda x: scale(x, 3.0), mesh=mesh, in_specs=P("i"), out_specs=P("i")))(x), 3 * x)


def test_an_eager_call_gives_an_array_on_the_same_device(devices):
    for device in devices:
        x = jax.device_put(draw(6), device)
        for y in scale(x, 2.0), jax.jvp(lambda x: scale(x, 2.0), (x,), (x,))[0]:
            assert isinstance(y, jax.Array) and y.devices() == {device}
            close(y, 2 * x)
    with jax.disable_jit():
        close(scale(x, 2.0), 2 * x)


def test_eager_calls_with_changing_sizes_share_their_code(devices, monkeypatch):
    loads, load = [], Device.load_for_good
    monkeypatch.setattr(Device, "load_for_good", lambda *args: loads.append(args[0]) or load(*args))
    rows = last_def("def rows(float(N, M) X) -> (Y) { Y(i) +=! 3 * X(i, j) }")
    with tcdsl.options(dynamic="auto"):
        for size in 20, 21, 22, 40, 21, 20, 0, 1:
            x = draw(size, 5)
            close(rows(x), 3 * x.sum(1))
    assert loads.count(loads[0]) == 2


def test_a_call_that_reads_only_shapes_runs_where_its_arrays_are(devices):
    y = FORMULAS.count(jax.device_put(draw(4), devices[-1]))
    assert y.tolist() == [0, 1, 2, 3] and y.devices() == {devices[-1]}


def test_a_static_scalar_does_not_move_a_call(devices):
    y = scale(np.arange(4) + 1e-9, 2.0, jnp.asarray(2))
    assert isinstance(y, np.ndarray) and y.tolist() == [2e-9, 4 + 2e-9]


def test_eager_calls_that_cannot_run(devices):
    x = draw(6) + 1
    with pytest.raises(tcdsl.ArgumentError, match="Y, which has no starting values"):
        FORMULAS.add(x)
    x.delete()
    with pytest.raises(tcdsl.ArgumentError, match="X has been deleted"):
        scale(x, 2.0)


@pytest.mark.long
def test_operators_beside_another_librarys_arrays(devices, monkeypatch):
    """They go through DLPack, and so do the constants that stand in for a missing bias."""
    if not ON_GPU:
        view = kinds.from_foreign
        monkeypatch.setattr(kinds, "from_foreign", lambda x, name: view(Interface.of(x) if kinds.is_jax(x) else x))
        monkeypatch.setattr(foreign, "to_library", lambda array, _: jnp.asarray(np.asarray(array)))
    x, weight = draw(3, 4), draw(4)
    close(ops.layer_norm(x, (4,), Interface.of(weight)), jax.nn.standardize(x) * weight, 1e-4)
    mean, variance = Interface.of(jnp.zeros(4)), Interface.of(jnp.ones(4))
    close(ops.batch_norm(x, mean, variance, training=True), jax.nn.standardize(x, 0), 1e-4)
    close((mean.get(), variance.get()), (0.1 * x.mean(0), 0.9 + 0.1 * x.var(0, ddof=1)))


def test_new_indices_of_64_bits_compile_nothing(devices, monkeypatch):
    """JAX would narrow them, so under `jit` they are constants of the executable."""
    x = draw(6)
    close(pick(x, np.array([0, 5])), x[::5] ** 2)
    monkeypatch.delattr(cuda, "register")
    close(pick(x, np.array([2, 3])), x[2:4] ** 2)
    with pytest.raises(tcdsl.BoundsError, match="the subscript is 1099511627776"):
        pick(x, np.array([0, 2**40]))


@pytest.mark.long
def test_operators_with_tracers_and_arrays_in_one_call(devices):
    def plain(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def conv(x, w):
        return ops.conv2d(x, w, channels_last=True)

    x, w = draw(2, 5, 5, 4), draw(3, 3, 4, 6)
    close(conv(x, w), plain(x, w))
    close(jax.jit(pulled(lambda x: conv(x, w)))(x), pulled(lambda x: plain(x, w))(x))
    close(ops.softmax(x, -1), jax.nn.softmax(x))
    close(tcdsl.einsum("nhwc,ijcd->nd", x, w), jnp.einsum("nhwc,ijcd->nd", x, w), 1e-4)
    y, pullback = tcdsl.vjp(layer, x[0, 0], w[0, 0])
    close((y, pullback(draw(*y.shape, seed=7))), pulled(plain_layer)(x[0, 0], w[0, 0]))


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex64", "int32"])
def test_other_types(devices, dtype):
    x = (4 * draw(7, dtype=dtype if dtype == "complex64" else "float32")).astype(dtype)
    close(jax.jit(scale)(x, 2), 2 * x)


@pytest.mark.long
def test_results_that_jax_narrows(devices):
    x = draw(3, 5)
    close(jax.jit(peak)(x), (x.max(1), x.argmax(1), jnp.sqrt(abs(x[:, 0]))))


def test_a_loop_of_the_host_at_run_time_sizes(devices):
    """Grids depend on the turn, and come to 0 in the last one."""
    n = Dynamic(64)
    kernel = tcdsl.compile(solve, Spec((n, n), "float32"), Spec((n,), "float32"), target="cuda")
    for size in 0, 1, 9:
        L, b = draw(size, size) / 2, draw(size)
        expected = np.linalg.solve(np.eye(size) - np.triu(L, 1), np.asarray(b, float))
        close(jax.jit(kernel)(L, b), expected.astype("float32"))


def test_more_than_48_kb_of_shared_memory(devices, monkeypatch):
    module = large_module(60_000)
    (entry,) = module.entries
    writing_the_result = replace(entry, pointers=(replace(entry.pointers[0], position=1),))
    monkeypatch.setattr(CudaCall, "module_for", lambda *_: replace(module, steps=(writing_the_result,)))
    assert jax.jit(FORMULAS.seven)(jnp.zeros(1, "int32")).tolist() == [7]


def test_a_failed_check_points_at_the_users_source(devices):
    x, good, bad = draw(6), jnp.array([0, 5]), jnp.array([0, 9])
    message = r"(?s)defs.tc:6.*at i=1 the subscript is 9; the size is 6"
    with pytest.raises(FAILED, match=f"(?s)BoundsError: {message[4:]}"):
        jax.jit(pick)(x, bad).block_until_ready()
    with pytest.raises(tcdsl.BoundsError, match=message) as raised:
        pick(x, bad)
    assert raised.value.line == 6
    close(pick(x, good), x[good] ** 2)
    with pytest.raises(FAILED, match=message):
        jax.jit(jax.vmap(pick, (None, 0)))(x, jnp.stack([good, bad])).block_until_ready()


@pytest.mark.long
def test_division_by_zero(devices):
    with pytest.raises(tcdsl.DivisionError):
        FORMULAS.divide(jnp.array([4, 5]), jnp.array([2, 0]))


def test_a_failed_check_ends_a_long_loop(devices):
    with pytest.raises(tcdsl.BoundsError, match="t=3"):
        chase(jnp.array([1, 2, 2**31 - 1]), jnp.array([0, 0]), 2**31 - 1)


def test_xlas_flag_selects_the_deterministic_scatter(devices, monkeypatch):
    """Its sum is the same in any order, which one of floats is not."""
    x, places, order = 1e4 * draw(300) ** 3, jnp.arange(300) % 4, np.random.default_rng(0).permutation(300)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_deterministic_ops=true")
    function = jax.jit(lambda x, p: FORMULAS.bins(x, p))
    assert np.array_equal(function(x, places), function(x[order], places[order]))
    close(function(x, places), np.bincount(places, x).astype("float32"))
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    other = jax.jit(lambda x, p: FORMULAS.bins(x, p))
    assert other.lower(x, places).as_text() != function.lower(x, places).as_text()


@pytest.mark.long
def test_calls_that_xla_may_record_in_a_cuda_graph(devices):
    """It does so only on a real GPU."""

    def many(step):
        return lambda x: jax.lax.fori_loop(0, 8, lambda _, x: jnp.sin(step(x)), x, unroll=True)

    options = {"xla_gpu_graph_min_graph_size": 1}
    compiled = jax.jit(many(lambda x: FORMULAS.centre(x)[0])).lower(draw(5000)).compile(options)
    for x in [draw(5000, seed=seed) for seed in range(4)]:  # at several addresses
        close(compiled(x), many(lambda x: x - x.mean())(x))


def test_launches_go_to_the_devices_stream_and_nothing_waits(bridge, stand_in):
    function = jax.jit(FORMULAS.centre)
    for number, device in enumerate(jax.devices()[:2]):
        for call in function, FORMULAS.centre:
            jax.block_until_ready(call(jax.device_put(draw(5000), device)))
            log = on_streams(stand_in)
            assert len(log) > 1 and {entry[:3] for entry in log} == {("launch", number, bridge.streams[number])}


def test_a_kernel_with_checks_waits_for_its_own_stream_only(bridge, stand_in):
    jax.jit(pick)(draw(6), jnp.array([0, 5])).block_until_ready()
    log = on_streams(stand_in)
    assert re.fullmatch("memset( launch)+ download synchronize", " ".join(entry[0] for entry in log))
    assert all(bridge.streams[0] in entry for entry in log)


def test_only_what_can_be_recorded_has_the_trait_for_graphs(bridge):
    from tests.support.cuda.xla import traits_of

    assert (traits_of("tcdsl_cuda"), traits_of("tcdsl_cuda_graph")) == (0, 1)
    assert targets(scale, draw(6), 2.0) == ["tcdsl_cuda_graph"]
    assert targets(pick, draw(6), jnp.array([0, 5])) == ["tcdsl_cuda"]
    n = Dynamic(64)
    kernel = tcdsl.compile(solve, Spec((n, n), "float32"), Spec((n,), "float32"), target="cuda")
    found = [targets(kernel, draw(size, size), draw(size))[0] for size in (0, 9, 300)]
    assert found == ["tcdsl_cuda", "tcdsl_cuda_graph", "tcdsl_cuda"]


def test_the_tuner_sees_eager_calls_and_its_records_reach_them(bridge, stand_in, cache_folder):
    rows, x = last_def(ROWS), draw(6, 64)

    def launches(function):
        on_streams(stand_in)
        close(function(x), x.sum(1))
        return len(on_streams(stand_in))

    with recording() as runs:
        jax.grad(lambda x: rows(x).sum())(x)
    forward, backward = runs.values()
    assert np.array_equal(forward.copies["X"], x) and backward.place.device == 0
    assert launches(rows) == 1
    key, record = forward.call.tuning_key(Gpu(80)), write_record({NAME: PLAN}, {})  # it splits the sum
    TUNING.write(key, record)
    retune(key, record)
    try:
        assert launches(rows) == launches(jax.jit(rows)) == 2
    finally:
        retune(key, None)


def test_what_goes_wrong_outside_a_kernel_is_named(bridge, stand_in):
    def fails(message):
        with pytest.raises(FAILED, match=f"(?s)DeviceError: .*{message}"):
            jax.jit(scale)(draw(6), 2.0).block_until_ready()

    bridge.skew = 4
    fails("an array whose address is not a multiple of 16")
    bridge.skew, bridge.streams[0] = 16, stand_in.new_stream(device=2)
    fails("scale has no code for the GPU that XLA runs it on")
    bridge.streams[0] = 12345
    fails("the CUDA driver failed in a call of scale.*invalid handle")


def test_a_kernel_runs_on_the_gpus_that_its_target_fits(bridge):
    x, (older, newer) = draw(6), jax.devices()[:2]
    kernel = tcdsl.compile(scale, np.asarray(x), 2.0, target="cuda:sm_90")
    close(kernel(jax.device_put(x, newer), 2.0), 2 * x)
    with pytest.raises(FAILED, match="scale has no code for the GPU"):
        kernel(jax.device_put(x, older), 2.0).block_until_ready()
    with pytest.raises(tcdsl.DeviceError, match="cannot run code for sm_100"):
        tcdsl.compile(scale, np.asarray(x), 2.0, target="cuda:sm_100")(x, 2.0)
    with pytest.raises(tcdsl.DeviceError, match="on a GPU, but this kernel was compiled for cpu"):
        jax.jit(tcdsl.compile(scale, np.asarray(x), 2.0))(x, 2.0)


def test_an_executable_outlives_its_function(devices, monkeypatch):
    monkeypatch.setattr(PREPARED, "capacity", 0)
    function, x = tcdsl.define("def f(float(N) X) -> (Y) { Y(i) = 41 * X(i) }").f, draw(6)
    allowed = [export.DisabledSafetyCheck.custom_call(cuda.GRAPH_TARGET)]
    exported = export.export(jax.jit(function), disabled_checks=allowed)(x)
    del function
    jax.clear_caches()
    gc.collect()
    close(exported.call(x), 41 * x)
    with pytest.raises(FAILED, match="a kernel of tcdsl that is not loaded in this process"):
        jax.ffi.ffi_call(cuda.TARGET, jax.ShapeDtypeStruct((6,), "float32"))(x, key="0" * 32).block_until_ready()
