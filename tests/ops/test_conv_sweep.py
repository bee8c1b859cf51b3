"""Seeded combinations of the convolutions' options against PyTorch.

The right answer is PyTorch's in float64, with padding that PyTorch lacks added or cut by hand.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import tcdsl
from tcdsl import ops
from tests.support.against_torch import seeds, to_numpy
from tests.support.sweeps import sweep

CASES = seeds(36)
LAYOUTS = ["contiguous", "channels-last", "tensorflow"]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


class Case:
    """Options and shapes in PyTorch's axes; `stored` gives an array as this case's layout has it."""

    def __init__(self, seed, transposed):
        pick = random.Random(f"{seed} {transposed}")
        torch.manual_seed(seed)
        self.rank = rank = seed % 3 + 1
        self.layout = LAYOUTS[seed // 3 % 3]
        self.transposed = transposed
        self.name = f"conv{'_transpose' * transposed}{rank}d"
        self.batch = pick.choice([(1,), (2,), (2,), (3,), (3,), (5,), (), (0,)])
        self.groups = groups = pick.choice([1, 1, 2, 3])
        C, M = pick.choice([1, 2, 3, 5, 17]), pick.choice([1, 2, 3, 6, 19])
        self.has_bias = pick.random() < 0.5
        self.stride = tuple(pick.choice([1, 1, 2, 3]) for _ in range(rank))
        self.dilation = tuple(pick.choice([1, 1, 2, 3]) for _ in range(rank))
        taps = [pick.randint(1, 5 - rank + 1) for _ in range(rank)]
        reaches = [d * (k - 1) + 1 for d, k in zip(self.dilation, taps, strict=True)]
        style = pick.choice(["numbers", "numbers", "pairs", "same", "valid"])
        self.pads = [(pick.randint(0, 3), pick.randint(0, 3)) for _ in range(rank)]
        if style != "pairs":
            self.pads = [(before, before) if style == "numbers" else (0, 0) for before, _ in self.pads]
        padding = {"numbers": [before for before, _ in self.pads], "pairs": tuple(self.pads)}.get(style, style)
        self.options = {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": groups}
        self.options["channels_last"] = self.layout == "tensorflow"

        sizes = []
        for axis, (stride, reach) in enumerate(zip(self.stride, reaches, strict=True)):
            least = sum(self.pads[axis]) // stride + 2 if transposed else reach - sum(self.pads[axis])
            size = (1 if style == "same" else max(least, 1)) + pick.randint(0, [40, 18, 5][rank - 1])
            sizes.append(size)
            if style == "same":  # TensorFlow's rule, for the larger side of the convolution
                rest = 0 if transposed else size % stride
                total = max(reach - (rest or stride), 0)
                self.pads[axis] = (total // 2, total - total // 2)
                if transposed and reach < stride:
                    self.pads[axis] = (0, reach - stride)
        self.extra = [0] * rank
        if transposed and style != "same":
            self.extra = [pick.randrange(max(pair)) for pair in zip(self.stride, self.dilation, strict=True)]
            self.options["output_padding"] = self.extra
        self.input = (*self.batch, groups * C, *sizes)
        self.weight = (groups * C, M, *taps) if transposed else (groups * M, C, *taps)
        self.bias = (groups * M,)

    def expected(self, I, W, B=None):
        conv = getattr(F, self.name)
        options = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        pads = [cells for pair in reversed(self.pads) for cells in pair]
        if self.transposed:
            O = F.pad(conv(I, W, output_padding=self.extra, **options), [-cells for cells in pads])
        else:
            O = conv(F.pad(I, pads), W, **options)
        return O if B is None else O + B.reshape(-1, *[1] * self.rank)

    def axes(self, x, role):
        if self.layout != "tensorflow" or role == "bias":
            return x
        return x.permute(*range(2, x.ndim), 1, 0) if role == "weight" else x.movedim(-self.rank - 1, -1)

    def stored(self, x, role):
        if self.layout == "channels-last" and role != "bias":
            return x.movedim(-self.rank - 1, -1).contiguous().movedim(-1, -self.rank - 1)
        return self.axes(x, role).contiguous()

    def arrays(self, dtype):
        """The inputs in float64, with values that `dtype` holds, by role."""
        shapes = {"data": self.input, "weight": self.weight, **({"bias": self.bias} if self.has_bias else {})}
        return {role: draw(shape, dtype) for role, shape in shapes.items()}


def draw(shape, dtype):
    values = torch.randn(shape) if dtype.is_floating_point else torch.randint(-9, 10, shape)
    return values.to(dtype).double()


def assert_matches(found, expected, dtype):
    """Integers wrap. Floats are summed in float32 at least, and rounded once."""
    assert found.shape == expected.shape and str(found.dtype) == str(dtype).removeprefix("torch.")
    if not dtype.is_floating_point:
        assert (found == expected.long().to(dtype).numpy()).all()
        return
    scale = expected.abs().max().item() if expected.numel() else 0
    summing = 30 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps * max(scale, 1)
    found = torch.from_numpy(found.astype("float64"))
    torch.testing.assert_close(found, expected, rtol=torch.finfo(dtype).eps / 2, atol=summing)


@pytest.mark.parametrize("seed", sweep(CASES, quick=[*range(9), 15, 16, 21, 35]))
def test_values_and_gradient_functions(seed):
    case = Case(seed, transposed=random.Random(seed).random() < 0.4)
    dtype = random.Random(-seed - 1).choice(FLOATS * 2 + INTEGERS)
    exact = {role: x.requires_grad_() for role, x in case.arrays(dtype).items()}

    def given(x, role):
        x = x.detach() if dtype.is_floating_point else x.detach().long()
        return to_numpy(case.stored(x.to(dtype), role))

    I, W, *B = [given(x, role) for role, x in exact.items()]
    expected = case.expected(*exact.values())
    O = getattr(ops, case.name)(I, W, *B, **case.options)
    assert_matches(O, case.axes(expected.detach(), "data"), dtype)
    if math.prod(case.input[-case.rank :]) > 1 and case.input[-case.rank - 1] > 1:  # else both formats fit I
        assert_same_layout(O, given(expected, "data"))
    if case.transposed:
        return
    d_O = draw(expected.shape, dtype)
    d_I, d_W = torch.autograd.grad(expected, [exact["data"], exact["weight"]], d_O)
    found_I = getattr(ops, f"{case.name}_input")(I.shape, W, given(d_O, "data"), **case.options)
    found_W = getattr(ops, f"{case.name}_weight")(I, W.shape, given(d_O, "data"), **case.options)
    assert_matches(found_I, case.axes(d_I, "data"), dtype)
    assert_matches(found_W, case.axes(d_W, "weight"), dtype)
    if case.layout != "channels-last":
        assert found_W.flags.c_contiguous
    if math.prod(d_O.shape[-case.rank :]) > 1 and case.bias[0] > 1:
        assert_same_layout(found_I, I)


def assert_same_layout(found, expected):
    assert found.size == 0 or all(
        size == 1 or a == b for size, a, b in zip(found.shape, found.strides, expected.strides, strict=True)
    )


def derivatives(O, inputs, d_O, directions):
    first = torch.autograd.grad(O, inputs, d_O, create_graph=True)
    total = sum((gradient * direction).sum() for gradient, direction in zip(first, directions, strict=True))
    return [O, *first, *torch.autograd.grad(total, [*inputs[:2], d_O], materialize_grads=True)]


@pytest.mark.parametrize("seed", sweep(CASES[::2], quick=[4, 22, 26, 32]))
def test_first_and_second_gradients(seed):
    case = Case(seed + 10_000, transposed=seed % 4 == 0)
    dtype = random.Random(seed).choice(FLOATS + FLOATS[:2])
    exact, directions = case.arrays(dtype), case.arrays(dtype)
    inputs = [x.clone().requires_grad_() for x in exact.values()]
    O = case.expected(*inputs)
    d_O = draw(O.shape, dtype)
    expected = derivatives(O, inputs, d_O.clone().requires_grad_(), directions.values())

    def given(arrays):
        return [case.stored(x.to(dtype), role).requires_grad_() for role, x in arrays.items()]

    inputs = given(exact)
    O = getattr(ops, case.name)(*inputs, **case.options)
    found = derivatives(O, inputs, *given({"data": d_O}), given(directions))
    triples = list(zip(found, expected, ["data", *exact, "data", "weight", "data"], strict=True))
    # The last is a sum of up to three convolutions, whose roundings to 16 bits would show.
    for ours, theirs, role in triples[: -1 if dtype.itemsize == 2 else None]:
        assert_matches(to_numpy(ours.detach()), case.axes(theirs.detach(), role), dtype)


def test_refuses_what_pytorch_refuses():
    refused = 0
    for seed in range(3 * len(CASES)):
        pick = random.Random(seed)

        def usually(good, bad, pick=pick):
            return pick.choice(bad if pick.random() < 0.12 else good)

        name, groups = pick.choice(["conv1d", "conv_transpose1d"]), pick.choice([1, 2])
        I = torch.ones(usually([(2, 4, 5), (4, 5)], [(2, 3, 5), (2, 4, 0), (5,), (1, 2, 4, 5), (2, 4, 1)]))
        W = torch.ones(usually([(4, 4 // groups, 3)], [(3, 4, 3), (4, 3, 3), (4, 4), (4, 4 // groups, 0), (0, 4, 3)]))
        B = torch.ones(usually([(4,)], [(3,), (), (1,), (4, 1)]))
        options = {
            "stride": usually([1, [2]], [0, -1, (1, 1), 1.0]),
            "padding": usually([0, (1,)], [-1, (1, 1), "full", 0.5, None]),
            "dilation": usually([1], [0, -2, 4]),
            "groups": usually([groups], [0, -1, 3, (1,)]),
        }
        if name == "conv_transpose1d":
            options["output_padding"] = usually([0], [-1, 1, 2])
        try:
            expected = getattr(F, name)(I, W, B, **options)
        except (RuntimeError, TypeError, ValueError):
            refused += 1
            with pytest.raises(tcdsl.ShapeError):
                getattr(ops, name)(I.numpy(), W.numpy(), B.numpy(), **options)
        else:
            found = getattr(ops, name)(I.numpy(), W.numpy(), B.numpy(), **options)
            assert found.tolist() == expected.tolist()
    assert len(CASES) < refused < 3 * len(CASES)
