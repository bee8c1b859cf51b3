"""What a release pickled still loads, and gives NumPy's values."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import tcdsl
from tests.compatibility.make_fixtures import ODD, SEED, TAPS, W, X, public_objects
from tests.compatibility.releases import (
    assert_close,
    for_each_release,
    has_haswell,
    in_fresh_process,
    layer,
    layer_grad,
    windows,
)
from tests.support.cuda.toolchain import require_nvrtc

pytestmark = for_each_release


@pytest.fixture
def load(release):
    return lambda name: pickle.loads((release / "pickles" / f"{name}.pickle").read_bytes())


def test_a_program_and_a_function(load):
    program, function = load("program"), load("function")
    assert isinstance(program, tcdsl.Program) and isinstance(function, tcdsl.Function)
    assert {"squash", "layer", "windows", "spread"} <= set(program)
    assert function.source == program.layer.source
    assert_close(program.squash(X), np.tanh(X))
    assert_close(function(X, W), layer(X, W))


def test_a_gradient_and_its_kernel_keep_their_layouts(load):
    x = np.asfortranarray(X)
    for name in "gradient", "gradient_kernel":
        gradients = load(name)(x, W, gain=3, d_Y=SEED)
        assert_close(gradients, layer_grad(X, W, 3, SEED))
        assert gradients[0].strides == x.strides
    with pytest.raises(tcdsl.ArgumentError, match="is a gradient"):
        load("gradient")(X.astype(int), W.astype(int), 3, SEED.astype(int))


def test_a_jvp(load):
    tangent = W[::-1].copy()
    assert_close(load("jvp")(X, W, t_W=tangent), 2 * (1 - layer(X, W, 1) ** 2) * (X @ tangent))


@pytest.mark.parametrize("target", ["cpu", "cpu:haswell", "cpu:neoverse-n1", "cuda:sm_90", "reference"])
def test_a_kernel_keeps_its_target_sizes_static_scalars_and_strides(load, target):
    if target.startswith("cuda"):
        require_nvrtc()
    kernel = load(f"kernel_{target.replace(':', '_').replace('-', '_')}")
    assert repr(kernel) == f"<tcdsl.Kernel windows(stride=2, N=6, L=9, K=3) for {target}>"
    if target != "reference":
        anew = tcdsl.compile(load("program").windows, ODD, TAPS, stride=2, target=target)
        assert kernel.emit("loops") == anew.emit("loops")
    if target in ("cpu", "reference") or (target == "cpu:haswell" and has_haswell()):
        assert_close(kernel(ODD, TAPS), windows(ODD, TAPS, 2))
        with pytest.raises(tcdsl.ShapeError):
            kernel(ODD[1:], TAPS)


def test_an_einsum(load):
    assert_close(load("einsum")(X, W, SEED), np.einsum("nk,km,nm->n", X, W, SEED))


def test_a_def_of_the_library_and_an_operator(load):
    arguments, expected = (X[:, None], TAPS[None, None]), windows(X, TAPS, 2)[:, None]
    assert_close(load("library")(*arguments, stride=2), expected)
    assert_close(load("operator")(*arguments), expected)


def test_specs(load):
    assert load("specs") == [tcdsl.Spec((6, 9), np.float32), tcdsl.Spec((), ml_dtypes.bfloat16)]


def test_public_functions_and_classes_are_todays(load):
    loaded = load("by_reference")
    assert loaded and loaded.items() <= public_objects().items()


def test_errors_and_warnings(load):
    errors, raised = load("errors"), load("raised")
    assert {"ShapeError", "RecompileWarning", "UnknownName"} <= errors.keys()
    for name, error in errors.items():
        assert (type(error).__name__, str(error)) == (name, "what went wrong")
        assert type(error) is getattr(tcdsl, name, type(error))
    assert (type(raised), raised.line, raised.column) == (tcdsl.SourceError, 2, 10)
    assert str(raised).startswith(f"wrong.tc:2:10: {raised.message}\n")


def test_a_process_need_not_import_tcdsl_first(release):
    script = """
import numpy, pickle, sys
kernel = pickle.load(open(sys.argv[1], "rb"))
print(kernel(numpy.ones((6, 9), "f4"), [1, 2, 4]).tolist(), {"pygments", "torch"} & set(sys.modules))
"""
    printed = in_fresh_process("-c", script, release / "pickles" / "kernel_reference.pickle")
    assert printed == f"{[[7.0] * 4] * 6} set()\n"
