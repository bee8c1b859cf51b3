"""The public Python interface: programs, arguments, layouts, out=, kernels and their caches."""

import copy
import gc
import inspect
import pickle
import pydoc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tcdsl
from tcdsl.api.function import with_orders
from tcdsl.driver.routine import PREPARED
from tcdsl.runtime import arrays, launch, scratch
from tcdsl.runtime.targets import cpu_target
from tcdsl.support.lru import Lru
from tests.support.paths import ROOT
from tests.support.recipes import prepared

SOURCE = """
def add(num(N) A, num(N) B) -> (Y) { Y(i) = A(i) + B(i) }
def twice(num(N) A) -> (Y) { Y = add(A, A) }
def window(float(N) X, int step = 1, float scale = 1) -> (Y) { Y(i) +=! scale * X(step*i + k) where k in 0:2 }
def square(double(N, M, K) X) -> (Y) { Y(n, m, k) = X(n, m, k) * X(n, m, k) }
def flip(float(N) X) -> (Y) { Y(i) = X(N - 1 - i) }
def both(float(N) X) -> (Y, S) { Y(i) = 2 * X(i)  S +=! X(i) }
def pair(float(N) X) -> (Y, Z) { Y(i) = X(i) + 1  Z(i) = X(i) - 1 }
def onto(float(N) X) -> (Y) { Y(i) += X(N - 1 - i) }
def lookup(float(N) X, int(M) P) -> (Z, Y) { Z(j) = X(j)  Y(i) = X(P(i)) }
def shift(int8(N) A, int8 b) -> (Y) { Y(i) = A(i) + b }
"""


@pytest.fixture(scope="module")
def program():
    return tcdsl.define(SOURCE)


def floats(*values):
    return np.array(values, np.float32)


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


def test_import_is_light():
    heavy = "lark", "llvmlite", "islpy", "rich", "ml_dtypes", "torch", "scipy"
    code = f"import sys, tcdsl; print([name for name in {heavy} if name in sys.modules])"
    root = ROOT
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"


def test_a_program_is_its_defs(program):
    assert list(program)[:2] == ["add", "twice"]
    assert dir(program) == sorted(program)
    assert program["add"] is program.add
    assert "add" in program and not hasattr(program, "source")
    with pytest.raises(AttributeError, match="did you mean window"):
        _ = program.windw
    with pytest.raises(KeyError, match="has no def nope"):
        program["nope"]


def test_load_and_library(tmp_path):
    path = tmp_path / "bad.tc"
    path.write_text("def f(float(N) X) -> (Y) {\n  Y(i) = Z(i) }")
    with pytest.raises(tcdsl.SourceError, match=r"bad\.tc:2:10") as raised:
        tcdsl.load(path)
    assert (raised.value.line, raised.value.column) == (2, 10)
    assert "conv2d" in tcdsl.library("conv")
    for name in ("cnv", "../library/conv"):
        with pytest.raises(tcdsl.Error, match="conv"):
            tcdsl.library(name)
    with pytest.raises(tcdsl.ArgumentError, match=r"tcdsl\.load"):
        tcdsl.define(path)


def test_source_holds_the_called_defs(program):
    assert list(tcdsl.define(program.twice.source)) == ["add", "twice"]
    assert list(tcdsl.define(program.flip.source)) == ["flip"]


def test_signature_and_help(program):
    assert str(inspect.signature(program.window)) == "(X, step=1, scale=1.0)"
    assert str(inspect.signature(tcdsl.grad(program.window))) == "(X, step=1, scale=1.0, *, d_Y)"
    assert "X(step*i + k)" in pydoc.render_doc(program.window)


def test_awkward_parameter_names():
    body = "{ Y = a + out + self + function + lambda }"
    f = tcdsl.define(f"def f(int a = 1, int out, int lambda, int self, int function) -> Y {body}").f
    assert list(inspect.signature(f).parameters) == ["a", "out", "lambda", "self", "function"]
    rest = {"lambda": 3, "self": 4, "function": 5}
    assert f(1, 2, **rest) == tcdsl.compile(f, 1, 2, **rest)(1, 2, **rest) == 15
    with pytest.raises(tcdsl.ArgumentError, match="pass out by position"):
        f(1, out=2, **rest)


def test_arguments_by_position_name_and_default(program):
    x = floats(1, 2, 3, 4)
    assert_same(program.window(x), floats(3, 5, 7))
    assert_same(program.window(x, 2), floats(3, 7))
    assert_same(program.window(scale=10, X=x, step=np.int64(2)), floats(30, 70))
    assert_same(program.window(x, 2, np.float64(0.5)), floats(1.5, 3.5))
    assert_same(program.window(x, 2, 2), floats(6, 14))


def test_num_follows_the_arrays(program):
    assert_same(program.add([1, 2], [3, 4]), np.array([4.0, 6.0]))
    assert_same(program.add([1, 2], np.int64([3, 4])), np.int64([4, 6]))
    assert_same(program.twice(np.float16([1, 2])), np.float16([2, 4]))


X = floats(1, 2, 3)
ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "error", "mentions"),
    [
        ("add", [X], {}, tcdsl.ArgumentError, "missing B"),
        ("add", [X, X, X], {}, tcdsl.ArgumentError, "takes 2 arguments"),
        ("add", [X, X], {"A": X}, tcdsl.ArgumentError, "A twice"),
        ("add", [X, X], {"target": "cpu"}, tcdsl.ArgumentError, "tcdsl.compile"),
        ("add", [X, X.astype(float)], {}, tcdsl.ArgumentError, "must agree"),
        ("add", [X > 0, X > 0], {}, tcdsl.ArgumentError, "but is bool"),
        ("add", [X.astype("m8"), X.astype("m8")], {}, tcdsl.ArgumentError, "timedelta64"),
        ("window", [X], {"stp": 2}, tcdsl.ArgumentError, "did you mean step"),
        ("window", [X, 1.0], {}, tcdsl.ArgumentError, "1.0 is a float"),
        ("window", [X, 2**40], {}, tcdsl.ArgumentError, "out of its range"),
        ("window", [X, 10**5000], {}, tcdsl.ArgumentError, "out of its range"),
        ("window", [X, [1]], {}, tcdsl.ShapeError, "one integer"),
        ("window", [X, None], {}, tcdsl.ArgumentError, "not a number"),
        ("window", [X, 1, "2"], {}, tcdsl.ArgumentError, "not a number"),
        ("window", [X, 1, 1e39], {}, tcdsl.ArgumentError, "too large"),
        ("flip", [X.astype(float)], {}, tcdsl.ArgumentError, "must be float32, but is float64"),
        ("flip", [np.ma.array(X, mask=[0, 1, 0])], {}, tcdsl.ArgumentError, "masked"),
        ("flip", [[1, np.ma.masked]], {}, tcdsl.ArgumentError, "not a number"),
        ("flip", [None], {}, tcdsl.ArgumentError, "but is None"),
        ("flip", ["123"], {}, tcdsl.ArgumentError, "but is a str"),
        ("flip", [tcdsl.Spec(3, "float32")], {}, tcdsl.ArgumentError, "no values"),
        ("flip", [3], {}, tcdsl.ShapeError, "rank 1"),
        ("flip", [[1, [2]]], {}, tcdsl.ShapeError, "ragged"),
        ("flip", [ENDLESS], {}, tcdsl.ShapeError, "nested"),
        ("shift", [[1.5], 1], {}, tcdsl.ArgumentError, "1.5 is a float"),
        ("shift", [[1], 128], {}, tcdsl.ArgumentError, "-128 to 127"),
        ("onto", [X], {}, tcdsl.ArgumentError, r"\+=!"),
        ("flip", [X], {"out": [0, 0, 0]}, tcdsl.ArgumentError, "but is a list"),
        ("flip", [X], {"out": np.zeros(3)}, tcdsl.ArgumentError, "must be float32"),
        ("flip", [X], {"out": floats(0, 0)}, tcdsl.ShapeError, r"\(3,\)"),
        ("flip", [X], {"out": np.frombuffer(bytes(12), np.float32)}, tcdsl.ArgumentError, "read-only"),
        ("flip", [X], {"out": as_strided(floats(0), (3,), (0,))}, tcdsl.ArgumentError, "share memory"),
        ("pair", [X], {"out": X}, tcdsl.ArgumentError, "2 outputs"),
        ("pair", [X], {"out": (X, X[::-1])}, tcdsl.ArgumentError, "share elements"),
    ],
)
def test_bad_arguments(program, name, args, kwargs, error, mentions):
    with pytest.raises(error, match=mentions):
        program[name](*args, **kwargs)
    assert X.tolist() == [1, 2, 3]


VIEWS = {
    "transposed": lambda x: x.transpose(2, 0, 1),
    "reversed": lambda x: x[::-1, :, ::-1],
    "sliced": lambda x: x[1:, ::2, 1::3],
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "overlapping": lambda x: as_strided(x, (3, 4, 5), (8, 8, 8)),
    "empty": lambda x: x[:, :0],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_are_read(program, view):
    x = VIEWS[view](np.random.default_rng(0).normal(size=(3, 4, 19)))
    program.square(np.zeros(x.shape))  # a kernel for other strides must not be mistaken for this one's
    for _ in range(2):
        y = program.square(x)
        assert_same(y, x * x)
        assert y.flags.c_contiguous


@pytest.mark.parametrize("view", ["transposed", "reversed", "sliced", "empty", "swapped", "unaligned"])
def test_any_strides_are_written(program, view):
    memory, expected = np.zeros((3, 4, 19)), np.zeros((3, 4, 19))
    out = VIEWS[view](memory)
    x = np.random.default_rng(0).normal(size=out.shape)
    assert program.square(x, out=out) is out
    VIEWS[view](expected)[...] = x * x
    np.testing.assert_array_equal(out, x * x)
    assert_same(memory, expected)


def test_views_are_not_copied(program):
    x = np.broadcast_to(np.arange(4.0)[::-1], (2, 3, 4))
    assert prepared(program.square, x, target="reference").strides["X"] == (0, 0, -1)
    assert arrays.address(x) == x.ctypes.data


def test_strides_of_size_one_dimensions_share_a_kernel(program):
    x = np.zeros((2, 1, 3))
    first, second = (prepared(program.square, a, target="reference") for a in (x, x[:, 0, None, :]))
    assert first is second


def test_internal_overlap_is_exact():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape, strides = random.integers(1, 4, 3), random.integers(0, 8, 3)
        offsets = [int(np.dot(point, strides)) for point in np.ndindex(*shape)]
        array = as_strided(np.zeros(64), shape, strides * 8)
        assert arrays.overlaps_itself(array) == (len(set(offsets)) < len(offsets))


def test_large_results_are_aligned(program):
    results = [program.flip(np.zeros(5000, np.float32)) for _ in range(8)]
    assert [y.ctypes.data % 64 for y in results] == [0] * 8


def test_a_result_too_large_for_memory():
    f = tcdsl.define("def f(int64 n) -> (float(n) Y) { Y(i) = 1 }").f
    with pytest.raises(MemoryError):
        f(2**58)


def test_several_outputs(program):
    y, total = program.both(X)
    assert_same(y, floats(2, 4, 6))
    assert isinstance(total, np.ndarray) and total.shape == () and total == 6
    memory = np.zeros(6, np.float32)
    program.pair(X, out=(memory[::2], memory[1::2]))
    assert memory.tolist() == [2, 0, 3, 1, 4, 2]
    assert program.both(X, out=(None, total))[1] is total


def test_out_may_overlap_an_input(program, target):
    x = np.arange(101, dtype=np.float32)
    tcdsl.compile(program.flip, x[1:], target=target)(x[1:], out=x[:-1])
    assert x.tolist() == [*range(100, 0, -1), 100]


def test_accumulating_onto_out(program, target):
    kernel = tcdsl.compile(program.onto, X, target=target)
    y = floats(10, 20, 30)
    assert kernel(X, out=y).tolist() == [13, 22, 31]
    assert kernel(y, out=y).tolist() == [44, 44, 44]


def test_a_failure_leaves_out_untouched(program, target):
    kernel = tcdsl.compile(program.lookup, X, [0, 0], target=target)
    out = floats(9, 9, 9), floats(9, 9)
    with pytest.raises(tcdsl.BoundsError, match="7"):
        kernel(X, [0, 7], out=out)
    assert [array.tolist() for array in out] == [[9, 9, 9], [9, 9]]
    kernel(X, [2, 0], out=out)
    assert [array.tolist() for array in out] == [[1, 2, 3], [3, 1]]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_a_gradient_has_its_primals_layout(program, order):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 4, 5)).transpose(order)
    for seed in (np.asfortranarray(random.normal(size=x.shape)), np.broadcast_to(2.0, x.shape)):
        d_x = tcdsl.grad(program.square)(x, seed)
        np.testing.assert_allclose(d_x, 2 * x * seed)
        assert d_x.strides == x.strides


def test_a_broadcast_primal_gets_a_dense_gradient(program):
    x = np.broadcast_to(np.arange(4.0), (2, 3, 4))
    assert tcdsl.grad(program.square)(x, x).flags.c_contiguous


def test_outputs_in_a_given_order(program):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    y = with_orders(program.square, {"Y": (0, 2, 1)})(x)
    assert_same(y, x * x)
    assert y.transpose(0, 2, 1).flags.c_contiguous


def test_grad_chooses_and_orders_inputs(program):
    backward = tcdsl.grad(program.window, wrt=["scale", "X"])
    assert backward is tcdsl.grad(program.window, ("scale", "X"))
    d_scale, d_x = backward(X, scale=2, d_Y=[1, 10])
    assert (d_scale, d_x.tolist()) == (53, [2, 22, 20])
    assert tcdsl.grad(program.both, of="S")(X, 5).tolist() == [5, 5, 5]
    with pytest.raises(tcdsl.Error, match="Q"):
        tcdsl.grad(program.window, "Q")
    with pytest.raises(tcdsl.ArgumentError, match="takes a Function"):
        tcdsl.grad(program)
    with pytest.raises(tcdsl.ArgumentError, match="int64 values have none"):
        tcdsl.grad(program.twice)(np.int64([1]), [1])


def test_a_kernel_is_fixed_to_shapes_but_not_strides(program, target):
    kernel = tcdsl.compile(program.window, tcdsl.Spec((4,), np.float32), step=2, target=target)
    x = floats(1, 2, 3, 4)
    assert str(inspect.signature(kernel)) == "(X, scale=1.0)"
    assert kernel(x, 10).tolist() == [30, 70]
    assert kernel(x[::-1]).tolist() == [7, 3]
    with pytest.raises(tcdsl.ShapeError, match=r"compiled for \(4,\)"):
        kernel(X)
    with pytest.raises(tcdsl.ArgumentError, match="step was fixed"):
        kernel(x, step=2)


def test_a_kernel_keeps_its_num(program):
    kernel = tcdsl.compile(program.twice, tcdsl.Spec(3, "int64"))
    assert_same(kernel([1, 2, 3]), np.int64([2, 4, 6]))
    with pytest.raises(tcdsl.ArgumentError, match="must be int64"):
        kernel(X)


def test_emit(program):
    kernel = tcdsl.compile(program.flip, X)
    assert tcdsl.define(kernel.emit("ir")).flip(X).tolist() == [3, 2, 1]
    assert "Y[" in kernel.emit("loops")
    assert "define" in kernel.emit("llvm")
    assert "ret" in kernel.emit("asm")
    with pytest.raises(tcdsl.ArgumentError, match="llvm"):
        kernel.emit("ptx")


def test_workspace_bytes_are_what_a_call_reserves(monkeypatch):
    f = tcdsl.define("def f(float(N, N) A) -> (Y) { Y(i, j) +=! A(i, k) * A(j, k) }").f
    x, sizes = np.ones((200, 200), np.float32), []
    kernel = tcdsl.compile(f, x)
    monkeypatch.setattr(launch, "reserve", lambda size: sizes.append(size) or scratch.reserve(size))
    kernel(x)
    assert sizes == [kernel.workspace_bytes] != [0]


def test_compiling_needs_no_device(program):
    foreign = "neoverse-n1" if cpu_target(None).triple.startswith("x86") else "haswell"
    kernel = tcdsl.compile(program.flip, X, target=f"cpu:{foreign}")
    assert "ret" in kernel.emit("asm")
    assert kernel.workspace_bytes >= 0
    with pytest.raises(tcdsl.DeviceError, match=foreign):
        kernel(X)


@pytest.mark.parametrize("name", ["cuda:", "gpu", "cpu:", "cpu:haswel", None])
def test_unusable_targets(program, name):
    with pytest.raises(tcdsl.ArgumentError, match=str(name).removeprefix("cpu:") or "cpu:"):
        tcdsl.compile(program.flip, X, target=name)


@pytest.mark.parametrize(
    ("keywords", "hint"),
    [
        ({"target": "gpu"}, "did you mean cuda"),
        ({"target": "cuda:0"}, "the GPU that holds the arguments"),
        ({"target": "cuda:90"}, "such as sm_80 or sm_90"),
        ({"precision": "fast"}, 'options={"precision"'),
        ({"dynamic": False}, 'options={"dynamic"'),
    ],
)
def test_habits_from_other_libraries_get_the_spelling_that_works(program, keywords, hint):
    with pytest.raises(tcdsl.ArgumentError, match=hint):
        tcdsl.compile(program.flip, X, **keywords)


@pytest.mark.parametrize("args", [((-1,), "float32"), ((1.5,), "float32"), ((1,), "cfloat"), ((1,), None)])
def test_bad_specs(args):
    with pytest.raises(tcdsl.Error):
        tcdsl.Spec(*args)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_pickle_and_deepcopy(program, clone):
    assert clone(program).flip(X).tolist() == [3, 2, 1]
    assert clone(program.twice)(X).tolist() == [2, 4, 6]
    assert clone(tcdsl.compile(program.window, X, 2))(X).tolist() == [3]
    x = np.ones((2, 3, 4), order="F")
    assert clone(tcdsl.grad(program.square))(x, x).flags.f_contiguous
    with pytest.raises(tcdsl.SourceError) as raised:
        tcdsl.define("\ndef")
    error = clone(raised.value)
    assert (type(error), str(error), error.line) == (tcdsl.SourceError, str(raised.value), 2)


def test_the_least_recently_used_entry_goes():
    cache = Lru(2)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.get("a")
    cache.put("c", 3)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_threads_share_a_small_cache(program, monkeypatch):
    monkeypatch.setattr(PREPARED, "capacity", 4)
    monkeypatch.setattr(PREPARED, "_entries", {})
    kernel = tcdsl.compile(program.flip, X)
    inputs = [np.arange(n % 6, dtype=np.float32) for n in range(36)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(program.flip, inputs), strict=True):
            assert_same(y, x[::-1])
    assert len(PREPARED) <= 4
    assert kernel(X).tolist() == [3, 2, 1]


@pytest.mark.parametrize("name", ["emit", "explain", "workspace_bytes"])
def test_a_function_points_to_compile_for_what_only_kernels_have(name):
    f = tcdsl.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }").f
    with pytest.raises(AttributeError, match=rf"tcdsl\.compile\(f, \*args\)\.{name}"):
        getattr(f, name)
    assert not hasattr(f, name)


def test_a_dropped_function_takes_its_derivatives_with_it():
    function = tcdsl.define("def f(float(N) X) -> (S) { S +=! X(i) * X(i) }").f
    function(np.ones(3, np.float32))
    gradient = weakref.ref(tcdsl.grad(function))
    del function
    gc.collect()
    assert gradient() is None
