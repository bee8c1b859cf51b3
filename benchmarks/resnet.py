"""One training step of a ResNet-18 whose convolutions and pools are `tcdsl.ops`, against stock PyTorch.

python -m benchmarks resnet                     # forward, backward and an SGD update: strict, fast, and no option
python -m benchmarks resnet layers contiguous   # each distinct layer alone, with how often a step runs it

Batch norm, ReLU, the classifier and the optimiser are PyTorch's on both sides. Only convolutions count as work.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

import tcdsl
from benchmarks.harness import Case, Settings, compete
from benchmarks.layers import FORMATS, PASSES, random_arrays
from tcdsl import ops
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.options import is_fast

FILTERS = {"part": ("step", "layers"), "format": FORMATS, "result": PASSES}

IMAGES = (8, 3, 224, 224)
CLASSES = 1000
MOST_STEPS = 500  # that are waited for, for the kernels to settle
WIDTHS = (64, 64, 64, 128, 128, 256, 256, 512, 512)  # after the stem, then after each block
MEMORY_FORMATS = dict(zip(FORMATS, [torch.contiguous_format, torch.channels_last], strict=True))


class Operator(nn.Module):  # type: ignore[misc]
    """A function that `tcdsl.ops` and `torch.nn.functional` both have, with its weight if it takes one."""

    def __init__(self, operators: Any, name: str, *weights: Tensor, **options: int) -> None:
        super().__init__()
        self.name, self.options, self.function = name, options, getattr(operators, name)
        self.weights = nn.ParameterList(weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.weights, **self.options)


def conv_norm(operators: Any, before: int, after: int, taps: int, stride: int) -> nn.Module:
    weight = nn.init.kaiming_normal_(torch.empty(after, before, taps, taps), mode="fan_out")
    return nn.Sequential(Operator(operators, "conv2d", weight, stride=stride, padding=taps // 2), nn.BatchNorm2d(after))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, operators: Any, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.first = conv_norm(operators, before, after, 3, stride)
        self.second = conv_norm(operators, after, after, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else conv_norm(operators, before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def resnet18(operators: Any) -> nn.Module:
    """Always with the same weights."""
    torch.manual_seed(0)
    return nn.Sequential(
        conv_norm(operators, IMAGES[1], WIDTHS[0], 7, 2),
        nn.ReLU(inplace=True),
        Operator(operators, "max_pool2d", kernel_size=3, stride=2, padding=1),
        *(Block(operators, before, after) for before, after in itertools.pairwise(WIDTHS)),
        Operator(operators, "adaptive_avg_pool2d", output_size=1),
        nn.Flatten(),
        nn.Linear(WIDTHS[-1], CLASSES),
    )


def training_step(operators: Any, format: str) -> Callable[[], Tensor]:
    """A function that takes a step and returns its loss.

    One step has been taken already, so the loss that is compared depends on every gradient too.
    """
    network = resnet18(operators).to(memory_format=MEMORY_FORMATS[format])
    images, labels = torch.from_numpy(*random_arrays(IMAGES, format=format)), torch.randint(CLASSES, IMAGES[:1])
    optimiser = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9)

    def step() -> Tensor:
        optimiser.zero_grad()
        loss = functional.cross_entropy(network(images), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    step()
    return step


@dataclass(frozen=True)
class Pass:
    """One result of one Operator, on the shapes that it meets in the network."""

    name: str
    options: tuple[tuple[str, int], ...]
    inputs: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    result: str  # one of PASSES

    @property
    def title(self) -> str:
        _, channels, size, _ = self.inputs[0]
        if len(self.inputs) == 1:
            return f"{self.name.split('_')[-2]} pool @{size} {self.result}"
        stride = dict(self.options)["stride"]
        return f"{channels}>{self.output[1]} k{self.inputs[1][-1]} s{stride} @{size} {self.result}"

    @property
    def flops(self) -> int:
        return sum(2 * torch.Size(self.output + weight[1:]).numel() for weight in self.inputs[1:])

    def call(self, operators: Any, seed: Tensor, *inputs: Tensor) -> Callable[[], Any]:
        function = functools.partial(getattr(operators, self.name), **dict(self.options))
        if self.result == "forward":
            return functools.partial(function, *inputs)
        leaves = [tensor.detach() for tensor in inputs]
        leaf = leaves[self.result == "d_W"].requires_grad_()
        return functools.partial(torch.autograd.grad, function(*leaves), leaf, seed, retain_graph=True)


def passes() -> Counter[Pass]:
    """How often a step runs each pass, found by sending shapes through the network."""
    found: Counter[Pass] = Counter()

    def record(operator: Operator, arguments: tuple[Tensor], output: Tensor) -> None:
        tensors = [*arguments, *operator.weights]
        options, shapes = tuple(operator.options.items()), tuple(tuple(tensor.shape) for tensor in tensors)
        for result, tensor in zip(PASSES, [output, *tensors], strict=False):
            if tensor.requires_grad:
                found[Pass(operator.name, options, shapes, tuple(output.shape), result)] += 1

    network = resnet18(functional).to("meta")
    for module in network.modules():
        if isinstance(module, Operator):
            module.register_forward_hook(record)
    network(torch.empty(IMAGES, device="meta"))
    return found


def steps_to_settle(format: str) -> int:
    """How many steps run a kernel for run-time sizes, before every layer has earned its own."""
    with mock.patch.object(BoundCall, "entry_point", autospec=True, side_effect=BoundCall.entry_point) as shared:
        step, count = training_step(ops, format), 0
        while shared.called and count < MOST_STEPS:
            shared.reset_mock()
            step()
            count += 1
    return count


def step_cases(settings: Settings) -> Iterator[Case]:
    flops = sum(pass_.flops * count for pass_, count in passes().items())

    def case(title: str, format: str, group: str = "step") -> Case:
        ours, theirs = training_step(ops, format), training_step(functional, format)
        return Case(f"{title} {format}", group, ours, {"PyTorch": theirs}, flops)

    for (format,) in settings.combinations({"format": FORMATS}):
        # First, or it would find the other case's kernels. The block stays open while its case is timed.
        with tcdsl.options(dynamic="auto"):
            count = steps_to_settle(format)
            name, unit = f"steps to settle with no option set, {format}", "or more" if count == MOST_STEPS else ""
            print(f"{name}: {count} {unit}", flush=True)
            settings.note(name, count, unit)
            yield case("step with no option set, settled", format)
        yield case("step", format)
        if not is_fast():
            with tcdsl.options(precision="fast"):
                fast = case("fast step", format, "fast step")
            yield fast


def layer_cases(settings: Settings) -> Iterator[Case]:
    for format, (pass_, count) in itertools.product(FORMATS, passes().items()):
        if settings.wants(format=format, result=pass_.result):
            tensors = [*map(torch.from_numpy, random_arrays(pass_.output, *pass_.inputs, format=format))]
            ours, peers = pass_.call(ops, *tensors), {"PyTorch": pass_.call(functional, *tensors)}
            traffic = sum(tensor.nbytes for tensor in tensors)
            title = f"{count}x {pass_.title} {format}"
            yield Case(title, f"layers {format}", ours, peers, pass_.flops, traffic=traffic)


def run(settings: Settings) -> bool:
    parts = settings.chosen["part"] or {"layers" if settings.chosen["result"] else "step"}
    cases = {"step": step_cases, "layers": layer_cases}
    return compete((case for part in FILTERS["part"] if part in parts for case in cases[part](settings)), settings)
