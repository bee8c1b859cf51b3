"""tcdsl.einsum against numpy.einsum."""

import random

import ml_dtypes
import numpy as np
import pytest

import tcdsl
from tests.support.sweeps import sweep

TYPES = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]


def random_case(seed):
    """Values are small whole numbers (larger for integers, which wrap), so that results are exact."""
    choose, values = random.Random(seed), np.random.default_rng(seed)
    sizes = {letter: choose.choice([1, 2, 2, 3, 3, 4, 0 if seed % 9 == 0 else 5]) for letter in "ijkXY"}
    batch = [choose.randint(2, 3) for _ in range(choose.randint(0, 2))]
    types = choose.sample(TYPES, choose.randint(1, 2))
    terms, arrays = [], []
    for _ in range(choose.choice([1, 2, 2, 3, 3, 4, 5])):
        term = choose.choices(list(sizes), k=choose.randint(0, 3))
        own = {letter: 1 if choose.random() < 0.15 else size for letter, size in sizes.items()}
        shape = [own[letter] for letter in term]
        if choose.random() < 0.3:
            at = choose.randint(0, len(term))
            term.insert(at, "...")
            shape[at:at] = [choose.choice([1, size, size]) for size in batch[choose.randint(0, len(batch)) :]]
        terms.append("".join(term))
        high = 2 if any("float" in type for type in types) else 50
        type = choose.choice(types)
        low, high = (0, 2) if type == "bool" else (0 if "u" in type else -1, high)
        arrays.append(np.asarray(values.integers(low, high, shape), type))
    spec = choose.choice([",", " , "]).join(terms)
    if choose.random() < 0.7:
        output = [letter for letter in sizes if letter in spec and choose.random() < 0.5] + ["..."] * ("." in spec)
        spec += "->" + "".join(choose.sample(output, len(output)))
    return spec, arrays


def assert_same(result, expected):
    np.testing.assert_array_equal(result, np.asarray(expected), strict=True)


@pytest.mark.parametrize("first", sweep([0, 100, 200], quick=[0]))
def test_random_subscripts_on_the_interpreter(first):
    for seed in range(first, first + 100):
        spec, arrays = random_case(seed)
        kernel = tcdsl.compile(tcdsl.einsum_function(spec, *arrays), *arrays, target="reference")
        assert_same(kernel(*arrays), np.einsum(spec, *arrays))


@pytest.mark.parametrize("seed", sweep(range(300, 360), quick=range(300, 320)))
def test_random_subscripts_compiled(seed):
    spec, arrays = random_case(seed)
    assert_same(tcdsl.einsum(spec, *arrays), np.einsum(spec, *arrays))


@pytest.mark.parametrize(
    "call", [("", 3), (",i", 2.5, np.float32([1, 2])), ("ij,j", [[1, 2], [3, 4]], [0.5, 2]), (",", True, np.int8(3))]
)
def test_numbers_and_lists(call):
    assert_same(tcdsl.einsum(*call), np.einsum(*call))


@pytest.mark.parametrize("type", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_rounded_once(type):
    ones = np.ones(70_000, type)  # their sum is past float16's range
    assert_same(tcdsl.einsum("i,i,", ones, ones, np.asarray(2**-10, type)), np.asarray(70_000 / 2**10, type))


def test_the_order_of_contraction_follows_the_sizes():
    matrix, vector = tcdsl.Spec((500, 500), "float32"), tcdsl.Spec((500,), "float32")
    for spec, operands in [("ij,jk,k", (matrix, matrix, vector)), ("i,ij,jk", (vector, matrix, matrix))]:
        assert "T1(j) +=!" in tcdsl.einsum_function(spec, *operands).source
    assert "Result = T1 * T2" in tcdsl.einsum_function("ij,kl->", matrix, matrix).source


def test_a_long_chain_and_out():
    matrices = list(np.random.default_rng(0).normal(size=(20, 4, 4)))
    letters, out = "abcdefghijklmnopqrstu", np.empty((4, 4))
    assert tcdsl.einsum(",".join(letters[n : n + 2] for n in range(20)), *matrices, out=out) is out
    np.testing.assert_allclose(out, np.linalg.multi_dot(matrices), rtol=1e-9)


def test_only_shapes_and_types_choose_the_function():
    torch = pytest.importorskip("torch")
    function = tcdsl.einsum_function("ij,j", np.ones((2, 3), "float32"), np.ones(3, "int64"))
    assert tcdsl.einsum_function("ij,j", torch.ones(2, 3, requires_grad=True), torch.arange(3)) is function


def test_gradients():
    torch = pytest.importorskip("torch")
    spec, values = "...ii,...ij,jk,l->...k", np.random.default_rng(0)
    arrays = [values.normal(size=shape) for shape in [(2, 3, 3), (1, 3, 4), (4, 5), (2,)]]
    seed, tensors = values.normal(size=(2, 5)), [torch.tensor(array, requires_grad=True) for array in arrays]
    torch.einsum(spec, *tensors).backward(torch.tensor(seed))
    for result, tensor in zip(tcdsl.grad(tcdsl.einsum_function(spec, *arrays))(*arrays, seed), tensors, strict=True):
        np.testing.assert_allclose(result, tensor.grad.numpy(), rtol=1e-12, atol=1e-12, strict=True)


def random_keywords(seed):
    """A call of `random_case` with its operands in any layout, and keywords that NumPy may refuse."""
    choose, (spec, arrays) = random.Random(-seed), random_case(seed)
    orders = [choose.sample(range(array.ndim), array.ndim) for array in arrays]
    arrays = [x.transpose(order).copy().transpose(np.argsort(order)) for x, order in zip(arrays, orders, strict=True)]
    types = [*TYPES, "complex64", "complex128"]
    if choose.random() < 0.2:
        arrays[0] = np.asarray(arrays[0] * np.complex64(1 + 2j))
    keywords = {"order": choose.choice("CFAK"), "casting": choose.choice(["no", "safe", "same_kind", *["unsafe"] * 3])}
    if choose.random() < 0.5:
        keywords["dtype"] = choose.choice([type for type in types if type != "float16"])  # which NumPy rounds often
    return spec, arrays, keywords, choose.choice([None, None, "int64", "float64", "complex128"])


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("first", sweep(range(400, 1400, 25), quick=[400]))
def test_random_keywords(first):
    for seed in range(first, first + 25):
        spec, arrays, keywords, out_type = random_keywords(seed)
        if len(arrays) == 1:  # of which NumPy may give a view, whatever the keywords
            spec, arrays = f",{spec}", [np.ones((), arrays[0].dtype), *arrays]
        shape = np.shape(np.einsum(spec, *arrays))
        outs = [np.zeros(shape, out_type) if out_type and "dtype" not in keywords else None for _ in range(2)]
        try:
            expected = np.einsum(spec, *arrays, out=outs[0], **keywords)
        except TypeError:
            with pytest.raises(tcdsl.ArgumentError, match="cannot convert"):
                tcdsl.einsum(spec, *arrays, out=outs[1], **keywords)
            continue
        result = tcdsl.einsum(spec, *arrays, out=outs[1], **keywords)
        assert type(result) is np.ndarray, seed
        if expected.dtype.kind in "fc" and np.abs(expected).max(initial=0) > 2**24:
            np.testing.assert_allclose(result, expected, rtol=1e-5, strict=True)
        else:
            assert_same(result, expected)
        long_axes = [axis for axis, size in enumerate(shape) if size > 1 and expected.size]
        assert [result.strides[axis] for axis in long_axes] == [expected.strides[axis] for axis in long_axes], seed


def test_sublists():
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(12.0).reshape(4, 3)
    for call in [(a, [..., 30, 2], b, np.array([2, 1])), (a, range(3), b, (2, 1), [1, 0])]:
        assert_same(tcdsl.einsum(*call), np.einsum(*call))


def test_a_wider_out_holds_what_the_operands_cannot():
    x, out = np.full(300, 100, np.int8), np.zeros((), np.int64)
    assert tcdsl.einsum("i,i", x, x, out=out) is out and out == 3_000_000
    rows = np.zeros((3, 2), ">f8")
    assert tcdsl.einsum("ij,jk", [[1, 2]], np.eye(2), out=rows).tolist() == [[1, 2]] * 3


def test_unsafe_casts_are_numpy_s():
    x = np.array([-1.5, 300.7, 0.25])
    for type in ["int8", "uint8", "uint64", "bool", "float16"]:
        expected = x.astype(np.int64).astype(type) if "int" in type else x.astype(type)
        assert_same(tcdsl.einsum("i->i", x, dtype=type, casting="unsafe"), expected)
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_same(tcdsl.einsum("i->", x + 1j, dtype=float, casting="unsafe"), x.sum())
    assert_same(tcdsl.einsum("i->", np.arange(5, dtype=object), dtype="int8", casting="unsafe"), np.int8(10))


def test_the_default_order_is_row_major_except_with_optimize_on_column_major_operands():
    a = np.ones((3, 4))
    assert tcdsl.einsum("ij->ji", a).flags.c_contiguous and tcdsl.einsum("ij,ij->ij", a.T, a.T).flags.c_contiguous
    assert tcdsl.einsum("ij,ji->ij", a.T, a, optimize=True).flags.c_contiguous
    assert tcdsl.einsum("ij,ij->ij", a.T, a.T, optimize=True).flags.f_contiguous


def test_a_result_without_dimensions_is_an_array():
    x = np.arange(3.0)
    result = tcdsl.einsum("i,i", x, x)
    assert type(result) is np.ndarray and result.shape == () and result == 5
    assert tcdsl.einsum("i,i", x, x + 1, out=result) is result and result == 8


@pytest.mark.parametrize(("path", "expected"), [([(0, 1), (0, 1)], np.inf), ([(1, 2), (0, 1)], 2.0**100)])
def test_a_given_path_is_followed(path, expected):
    big, small = np.float32(np.eye(40) * 2.0**100), np.float32(np.eye(40) * 2.0**-100)
    assert tcdsl.einsum("ij,jk,kl", big, big, small, optimize=["einsum_path", *path])[0, 0] == expected


@pytest.mark.parametrize("optimize", [True, "greedy", "optimal", ("greedy", 0), ["optimal", 1e9], [(2, 0), (1, 0)]])
def test_every_kind_of_optimize(optimize):
    arrays = [np.arange(np.prod(shape)).reshape(shape) for shape in [(2, 3, 6), (3, 4), (5, 4, 2)]]
    assert_same(tcdsl.einsum("ijm,jk,...kl->il", *arrays, optimize=optimize), np.einsum("ijm,jk,nkl->il", *arrays))


def test_a_limit_on_memory_leaves_no_temporary():
    matrix = tcdsl.Spec((9, 9), "float32")
    assert "T1" not in tcdsl.einsum_function("ij,jk,kl", *[matrix] * 3, optimize=("greedy", 80)).source


def test_tensors_take_the_keywords():
    torch = pytest.importorskip("torch")

    def product(x, w):
        path = ["einsum_path", (0, 2), (0, 1)]
        y = tcdsl.einsum(x, [..., 0], w, [0, 1], x, [..., 0], dtype=torch.float64, order="F", optimize=path)
        z = tcdsl.einsum("ij,jk", x.T, y, dtype=np.float32, casting="same_kind", order="K")
        return y, z, tcdsl.einsum("ij->i", x.detach(), out=torch.empty(3, dtype=torch.float64))

    x, w = (torch.arange(12.0).reshape(shape).requires_grad_() for shape in [(3, 4), (4, 3)])
    y = (x * x).double() @ w.double()
    expected = y, x.T @ y.float(), x.detach().double().sum(1)
    gradients = torch.autograd.grad(expected[1].sum(), (x, w))
    for function in (product, torch.compile(product, fullgraph=True, backend="aot_eager")):
        results = function(x, w)
        torch.testing.assert_close(results, expected)
        torch.testing.assert_close(torch.autograd.grad(results[1].sum(), (x, w)), gradients)
        assert results[0].stride() == (1, 3)


def test_tracers_take_the_keywords():
    jax = pytest.importorskip("jax")
    x, w = np.arange(6, dtype=np.float16).reshape(2, 3), np.arange(12, dtype=np.float32).reshape(3, 4)

    def product(w):
        return tcdsl.einsum(x, [0, 1], w, [1, 2], dtype=jax.numpy.float32, order="F", optimize="greedy")

    assert_same(jax.jit(product)(w), x @ w)
    assert_same(jax.grad(lambda w: (product(w) * w[:2]).sum())(w)[2], x[:, 2] @ w[:2])


A = np.ones((2, 3))


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"dtype": "float32"}, tcdsl.ArgumentError, "operand 0 from float64 to float32 with casting='safe'"),
        ({"dtype": object}, tcdsl.ArgumentError, "cannot compute in"),
        ({"out": np.zeros((2, 2), "int32")}, tcdsl.ArgumentError, "for out=, from float64 to int32"),
        ({"out": np.zeros((2, 3))}, tcdsl.ShapeError, "out= must have the shape"),
        ({"casting": "some"}, tcdsl.ShapeError, "is not a rule"),
        ({"order": "R"}, tcdsl.ShapeError, "is not a layout"),
        ({"optimize": "best"}, tcdsl.ArgumentError, "does not know"),
        ({"optimize": ["einsum_path", (0, 2)]}, tcdsl.ShapeError, "does not fit 2 operands"),
        ({"optimize": ["einsum_path", (0, 0)]}, tcdsl.ShapeError, "does not fit 2 operands"),
        ({"optimize": ["einsum_path", (0,)]}, tcdsl.ShapeError, "2 operands left"),
        ({"optimize": ["einsum_path", 0]}, tcdsl.ArgumentError, "a tuple of integers"),
    ],
)
def test_errors_of_keywords(keywords, error, cause):
    with pytest.raises(error, match="help: ") as caught:
        tcdsl.einsum("ij,kj", A, A, **keywords)
    assert cause in caught.value.message


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (("i1", A), tcdsl.ShapeError, "'1' is not a subscript"),
        (("i..", A), tcdsl.ShapeError, "'.' is not a subscript"),
        (("...i...", A), tcdsl.ShapeError, "only one `...`"),
        (("ij->i->j", A), tcdsl.ShapeError, "cannot follow"),
        (("ij->ii", A), tcdsl.ShapeError, "i twice"),
        (("ij->k", A), tcdsl.ShapeError, "no operand does"),
        (("i...->i", A), tcdsl.ShapeError, "leaves out"),
        (("i", A), tcdsl.ShapeError, "is given 1 subscript"),
        (("...ijk", A), tcdsl.ShapeError, "is given 3 subscripts"),
        (("ii", A), tcdsl.ShapeError, "repeats i"),
        (("ij,jk", A, A), tcdsl.ShapeError, "j has the size 3 in operand 0, but 2 in operand 1"),
        (("...,...", A, A.T), tcdsl.ShapeError, "a dimension of `...`"),
        (("ij,jk", A), tcdsl.ArgumentError, "2 operands, but einsum got 1"),
        ((A, "ij"), tcdsl.ArgumentError, "as a string"),
        ((A,), tcdsl.ArgumentError, "needs subscripts"),
        ((A, [0, 1.5]), tcdsl.ArgumentError, "but is 1.5"),
        ((A, [0, 52]), tcdsl.ShapeError, "52 is not in 0..51"),
        (("ij", A.astype("m8")), tcdsl.ArgumentError, "timedelta64"),
        (("ij", [[1], [1, 2]]), tcdsl.ArgumentError, "ragged"),
        (("", None), tcdsl.ArgumentError, "object"),
        (("a...,b->ab...", np.ones((1,) * 64), [1]), tcdsl.LimitError, "rank 65"),
    ],
)
def test_errors(call, error, cause):
    with pytest.raises(error, match="help: ") as caught:
        tcdsl.einsum(*call)
    assert cause in caught.value.message
