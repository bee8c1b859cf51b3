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


A = np.ones((2, 3))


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
        ((A, [0, 1]), tcdsl.ArgumentError, "as a string"),
        (("ij", A.astype("m8")), tcdsl.ArgumentError, "timedelta64"),
        (("ij", [[1], [1, 2]]), tcdsl.ArgumentError, "ragged"),
        (("", None), tcdsl.ArgumentError, "object"),
        (("...", np.ones((1,) * 17)), tcdsl.LimitError, "rank 17"),
    ],
)
def test_errors(call, error, cause):
    with pytest.raises(error, match="help: ") as caught:
        tcdsl.einsum(*call)
    assert cause in caught.value.message
