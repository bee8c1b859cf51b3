"""The handler that XLA calls: its structures, errors, threads, and executables that outlive what made them."""

import contextlib
import gc
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tcdsl
from tcdsl import ops
from tcdsl.driver.options import chosen
from tcdsl.driver.routine import PREPARED
from tcdsl.runtime import jit
from tcdsl.runtime.targets import cpu_target
from tests.support.against_jax import close, draw, jax, jnp, layer, pick, plain_layer, pulled, scale
from tests.support.paths import ROOT

export = pytest.importorskip("jax.export")
handler = pytest.importorskip("tcdsl.interop.jax.handler")
cpu = pytest.importorskip("tcdsl.interop.jax.cpu")
requirements = handler.requirements

X, W, V = draw(4, 3), draw(3, 5), draw(6)
ALLOWED = [export.DisabledSafetyCheck.custom_call("tcdsl")]


@pytest.mark.skipif(not shutil.which("g++") and not os.environ.get("TCDSL_TEST_NO_SKIPS"), reason="needs g++")
def test_the_structures_are_those_of_jaxlibs_header():
    facts = [f"offsetof(XLA_FFI_{name.replace('.', ', ', 1)}) == {at}" for name, at in handler.OFFSETS.items()]
    facts += [f"XLA_FFI_{name} == {value}" for name, value in handler.CONSTANTS.items()]
    facts += [f"sizeof(XLA_FFI_{name}) == 4" for name in ("Extension_Type", "AttrType", "Error_Code", "Handler_Traits")]
    facts += [f"XLA_FFI_API_MAJOR == {requirements.FFI_MAJOR}"]
    source = f'#include "{requirements.header()}"\n' + "".join(f"static_assert({fact});\n" for fact in facts)
    if "InternalExtension" in requirements.header().read_text():  # the name in later headers
        source = re.sub(
            "XLA_FFI_Extension_(Base|(Type))", lambda m: "XLA_FFI_InternalExtension" + "_Type" * bool(m[2]), source
        )
    command = ["g++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-w", "-x", "c++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_handler_compiles_for_arm():
    arm = cpu_target("neoverse-n1")
    assert "fpcr" in jit.assembly(f'target triple = "{arm.triple}"\n{cpu.llvm_for(arm)}', arm).lower()


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (jax, "__version_info__", (0, 5, 3), "it is too old"),
        (requirements, "ffi_version", lambda: (1, 0), "its FFI has the version 1.0"),
        (requirements, "NEEDED", {"jax.ffi": ["gone"]}, "it has no jax.ffi.gone"),
    ],
)
def test_a_version_that_does_not_fit_is_refused(monkeypatch, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(tcdsl.Error, match=f"(?s)cannot work with JAX.*{reason}.*use JAX {requirements.OLDEST}"):
        requirements.check()


def test_ci_runs_the_oldest_release_that_is_claimed():
    assert f"JAX ?= {requirements.OLDEST}\n" in (ROOT / "Makefile").read_text(encoding="utf-8")


def test_no_python_runs(monkeypatch):
    compiled = jax.jit(pulled(layer)).lower(X, W).compile()
    assert "callback" not in compiled.as_text()
    monkeypatch.delattr("tcdsl.runtime.launch.LoadedKernel.run")
    close(compiled(X, W), pulled(plain_layer)(X, W))


def operations(function, *args):
    entry = jax.jit(function).lower(*args).compile().as_text().split("ENTRY")[1]
    return set(re.findall(r" ([a-z-]+)\(", entry)) - {"parameter", "bitcast", "tuple", "get-tuple-element"}


def test_nothing_is_copied():
    def backward(x, w, seed):
        return jax.vjp(lambda x, w: ops.conv2d(x, w, groups=2, channels_last=True), x, w)[1](seed)

    assert operations(backward, draw(2, 5, 5, 4), draw(3, 3, 2, 6), draw(2, 3, 3, 6)) == {"custom-call"}
    assert operations(jax.vmap(layer, (1, 2)), draw(4, 2, 3), draw(3, 5, 2)) == {"custom-call"}


@pytest.mark.parametrize(("picker", "x"), [(pick, V), (jax.vmap(pick, (0, None)), draw(2, 6))], ids=["call", "vmap"])
def test_a_failed_check_points_at_the_users_source(picker, x):
    function = jax.jit(lambda x, p: jax.vjp(lambda x: picker(x, p), x)[0])
    with pytest.raises(Exception, match=r"(?s)BoundsError: defs.tc:6.*at i=1 the subscript is 9; the size is 6"):
        function(x, jnp.array([0, 9])).block_until_ready()
    close(function(x, jnp.array([0, 5])), x[..., jnp.array([0, 5])] ** 2)


def test_a_failed_check_quotes_its_own_constants():
    """All three calls have one key."""
    jax.jit(lambda x: pick(x, np.array([0, 1, 2])))(V)
    with pytest.raises(Exception, match="the subscript is 1099511627776"):
        jax.jit(lambda x: pick(x, np.array([0, 1, 2**40])))(V).block_until_ready()
    with pytest.raises(Exception, match="the subscript is 11"):
        jax.jit(pick)(V, jnp.array([0, 11, 2])).block_until_ready()


def test_a_check_that_fails_on_one_device_is_printed_too(capsys):
    mesh, P = jax.sharding.Mesh(jax.devices(), "i"), jax.sharding.PartitionSpec
    function = jax.jit(jax.shard_map(pick, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i")))
    with pytest.raises(Exception, match="the subscript is 9"):
        np.asarray(function(V, jnp.array([0, 1, 9, 2])))
    assert capsys.readouterr().err.count("the subscript is 9") == 1


def test_a_failed_check_keeps_its_class_without_jit():
    with pytest.raises(tcdsl.BoundsError, match=r"defs\.tc:6"):
        jax.vmap(pick, (None, 0))(V, jnp.array([[0], [9]]))


def test_padding_beside_values_that_are_not_finite():
    """At these sizes the kernel skips the padding, and needs its rerun to find that zero times infinity is NaN."""
    x, w = np.ones((1, 8, 12, 12), "float32"), np.ones((8, 8, 3, 3), "float32")
    w[0, 0, 0, 0] = np.inf
    expected = tcdsl.compile(tcdsl.library("conv").conv2d, x, w, pad=1, target="reference")(x, w)
    assert np.isnan(expected[0, 0, 0, 0])
    np.testing.assert_array_equal(jax.jit(lambda x, w: ops.conv2d(x, w, padding=1))(x, w), expected)


def test_subnormal_numbers_are_kept_and_xlas_own_mode_is_restored():
    tiny = np.full(6, 1e-30, "float32")
    found, flushed = jax.jit(lambda x: (y := scale(x, 1e-10), y * 0.5))(tiny)
    assert np.array_equal(found, tiny * np.float32(1e-10)) and np.all(np.asarray(found) > 0)
    assert np.array_equal(flushed, jax.jit(lambda y: y * 0.5)(found))


def test_precision_is_that_of_the_trace_in_the_backward_pass_too():
    def precisions(jaxpr):
        return [e.params["call"].routine.origin.precision.value for e in jaxpr.eqns if "call" in e.params]

    def fast(x, w):
        with tcdsl.options(precision="fast"):
            return layer(x, w)

    assert precisions(jax.make_jaxpr(pulled(fast))(X, W)) == ["fast", "fast"]
    assert precisions(jax.make_jaxpr(lambda x: layer(x, W, options={"precision": "fast"}))(X)) == ["fast"]
    assert precisions(jax.make_jaxpr(pulled(layer))(X, W)) == ["strict", "strict"]


@pytest.mark.parametrize("order", [("fast", "strict"), ("strict", "fast")])
def test_a_block_of_options_does_not_share_a_trace_with_the_code_around_it(order):
    traced = []
    function = jax.jit(lambda x: traced.append(chosen()["precision"]))
    for precision in order * 2:
        with tcdsl.options(precision="fast") if precision == "fast" else contextlib.nullcontext():
            function(V)
    assert tuple(traced) == (order if hasattr(jax, "make_user_context") else order[:1])


def test_many_threads_share_the_pool():
    inputs, w = [draw(256, 128, seed=n) for n in range(4)], draw(128, 256)
    function, before = jax.jit(lambda x, w: layer(x, w)), tcdsl.get_num_threads()
    tcdsl.set_num_threads(3)
    try:
        expected = [np.asarray(layer(x, w)) for x in inputs]
        placed = [jax.device_put((x, w), device) for x, device in zip(inputs, jax.devices(), strict=True)]

        def repeat(n):
            return all(np.array_equal(function(*placed[n]), expected[n]) for _ in range(25))

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(repeat, range(4)))
    finally:
        tcdsl.set_num_threads(before)


def test_a_large_result_is_asked_to_have_huge_pages():
    y = jax.jit(scale)(np.ones(1 << 21, "float32"), 2.0)
    assert np.all(np.asarray(y) == 2)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        middle = y.unsafe_buffer_pointer() + y.nbytes // 2
        regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
        assert ["hg" in flags for start, stop, flags in regions if int(start, 16) <= middle < int(stop, 16)] == [True]


def test_an_executable_outlives_its_function(monkeypatch):
    monkeypatch.setattr(PREPARED, "capacity", 0)
    function = tcdsl.define("def f(float(N) X) -> (Y) { Y(i) = 41 * X(i) }").f
    exported = export.export(jax.jit(function), disabled_checks=ALLOWED)(V)
    del function
    jax.clear_caches()
    gc.collect()
    close(exported.call(V), 41 * V)


def test_a_key_that_is_not_loaded_is_an_error():
    jax.jit(scale)(V, 1.0)
    for attributes in {"key": "0" * 32}, {"key": "short"}, {"key": np.int32(1)}, {}:
        with pytest.raises(Exception, match="a kernel of tcdsl that is not loaded in this process"):
            jax.ffi.ffi_call("tcdsl", jax.ShapeDtypeStruct((6,), "float32"))(V, **attributes).block_until_ready()


SCRIPT = """
import sys, tcdsl
assert "jax" not in sys.modules
import jax, numpy as np
folder, factor = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_compilation_cache_dir", folder)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
f = tcdsl.define(f"def f(float(N) X) -> (Y) {{ Y(i) = {factor} * X(i) }}").f
print(jax.jit(f)(np.ones(1, "float32")).item(), any(hits))
"""


@pytest.mark.long
def test_the_persistent_cache_finds_the_right_kernel_in_another_process(tmp_path):
    def run(factor):
        command = [sys.executable, "-c", SCRIPT, str(tmp_path), str(factor)]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout.split()

    assert [run(2), run(3), run(2)] == [["2.0", "False"], ["3.0", "False"], ["2.0", "True"]]
