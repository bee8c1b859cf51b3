"""The formulas of docs/gallery.md, read from that page, against plain PyTorch, eager and compiled.

Each plain function takes its def's arguments, but for a seed. The tests use them too, as the right answers.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import tcdsl
from benchmarks.common_formulas import Tensor
from benchmarks.harness import Case, Settings, compete
from benchmarks.workload import title
from tcdsl.api.kernel import prepare_call
from tcdsl.tuning.flops import count_flops

PAGE = Path(__file__).parents[1] / "docs" / "gallery.md"
RESULTS = ("forward", "training")


@functools.cache
def functions() -> dict[str, tcdsl.Function]:
    """The last def of each block."""
    blocks = re.findall(r"^```tc\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return {list(program)[-1]: program[list(program)[-1]] for program in map(tcdsl.define, blocks)}


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, eps)


def rope(x: Tensor, base: float) -> Tensor:
    first, second = x.chunk(2, -1)
    half = first.shape[-1]
    turn = torch.arange(x.shape[-2])[:, None] * base ** (-torch.arange(half, dtype=x.dtype) / half)
    return torch.cat([first * turn.cos() - second * turn.sin(), second * turn.cos() + first * turn.sin()], -1)


def swiglu(x: Tensor, gate: Tensor, up: Tensor, p: float, keeps: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up) * keeps / (1 - p)


def attend(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    sees = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - window)
    return F.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)


def int4_matmul(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    weights = torch.stack([packed & 15, packed >> 4], -1).view(*scale.shape, 32).float() - 8
    return F.linear(x, (weights * scale[..., None]).flatten(1))


def sample(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Bilinear, with zeros outside. The positions count pixels, and have the shape (N, any, any)."""
    grid = torch.stack([(2 * columns + 1) / x.shape[3] - 1, (2 * rows + 1) / x.shape[2] - 1], -1)
    return F.grid_sample(x, grid, align_corners=False)


def deform_conv(x: Tensor, offset: Tensor, filters: Tensor) -> Tensor:
    (n, _, h, w), (_, _, r, s) = x.shape, filters.shape
    rows = offset[:, :, :, 0] + (torch.arange(r) - r // 2).view(r, 1, 1, 1) + torch.arange(h)[:, None]
    columns = offset[:, :, :, 1] + (torch.arange(s) - s // 2).view(s, 1, 1) + torch.arange(w)
    taps = sample(x, rows.view(n, r * s, h * w), columns.view(n, r * s, h * w))
    return (filters.flatten(1) @ taps.flatten(1, 2)).unflatten(2, (h, w))


def roi_align(x: Tensor, image: Tensor, box: Tensor, bins: int) -> Tensor:
    """The boxes are in order of their images, and each image has as many."""
    steps = (torch.arange(2 * bins, dtype=x.dtype) + 0.5) / (2 * bins)
    rows, columns = (box[:, axis, None] + (box[:, axis + 2] - box[:, axis])[:, None] * steps for axis in (0, 1))
    rows, columns = (
        each.reshape(len(x), -1, 2 * bins) for each in torch.broadcast_tensors(rows[:, :, None], columns[:, None])
    )
    means = F.avg_pool2d(sample(x, rows, columns), 2)
    return means.unflatten(2, (-1, bins)).transpose(1, 2).flatten(0, 1)


def nearest(query: Tensor, point: Tensor, count: int) -> tuple[Tensor, Tensor]:
    gap, which = (query[:, None] - point).square().sum(2).sort(stable=True)
    return gap[:, :count], which[:, :count]


def nearest_by_topk(query: Tensor, point: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """It takes ties in any order."""
    gap, which = (query[:, None] - point).square().sum(2).topk(count, largest=False)
    return gap, which


def sinkhorn(cost: Tensor, eps: float, steps: int) -> Tensor:
    scores, (n, m) = -cost / eps, cost.shape
    f, g = cost.new_zeros(n, 1), cost.new_zeros(1, m)
    for _ in range(steps):
        f = -math.log(n) - (g + scores).logsumexp(1, keepdim=True)
        g = -math.log(m) - (f + scores).logsumexp(0, keepdim=True)
    return (f + g + scores).exp()


def graph_attention(x: Tensor, a: Tensor, b: Tensor, start: Tensor, source: Tensor) -> Tensor:
    target = torch.repeat_interleave(start.diff(), output_size=len(source)).long()
    score = F.leaky_relu((x @ a)[target] + (x @ b)[source], 0.2)
    top = x.new_zeros(len(x)).scatter_reduce(0, target, score.detach(), "amax", include_self=False)
    weight = (score - top[target]).exp()
    weight = weight / x.new_zeros(len(x)).index_add(0, target, weight)[target]
    return F.embedding_bag(source, x, start, mode="sum", per_sample_weights=weight, include_last_offset=True)


def beam_power(spectrum: Tensor, delay: Tensor, frequency: Tensor) -> Tensor:
    phase = 2 * math.pi * frequency[:, None, None] * delay
    beam = torch.polar(torch.ones_like(phase) / len(spectrum), phase) @ spectrum.transpose(0, 1)
    return torch.view_as_real(beam).square().sum((2, 3)).mT / spectrum.shape[2]


def crf(emit: Tensor, move: Tensor, tag: Tensor, length: Tensor) -> Tensor:
    tag, is_live = tag.long(), torch.arange(emit.shape[1]) < length[:, None]
    alpha = emit[:, 0]
    for step, live in zip(emit.unbind(1)[1:], is_live.unbind(1)[1:], strict=True):
        alpha = torch.where(live[:, None], (alpha[:, :, None] + move).logsumexp(1) + step, alpha)
    gold = emit.gather(2, tag[..., None])[..., 0] + F.pad(move[tag[:, :-1], tag[:, 1:]], (1, 0))
    return alpha.logsumexp(1) - (gold * is_live).sum(1)


def integers(stop: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(stop, shape, dtype=dtype)


def between_pixels(*shape: int, spread: int) -> Tensor:
    """Never at a whole number, where the slope jumps."""
    return integers(2 * spread, *shape) - spread + 0.1 + 0.8 * torch.rand(shape)


def _boxes(n: int, c: int, side: int, each: int, bins: int) -> list[Any]:
    """Sides that are whole multiples of the samples' spacing keep every sample between pixels."""
    corner = integers(side // 2, n * each, 2) + 0.05 + 0.1 * torch.rand(n * each, 2)
    box = torch.cat([corner, corner + bins * (1 + integers(3, n * each, 2))], 1)
    return [torch.randn(n, c, side, side), torch.arange(n, dtype=torch.int32).repeat_interleave(each), box, bins]


def _with_mask(arguments: list[Any]) -> list[Any]:
    """In place of the seed, so that a peer drops the same elements, and draws no numbers."""
    x, gate, up, p, seed = arguments
    draw = tcdsl.define("def f(int N, int64 seed) -> (float(N) R) { R(i) = random(seed, i) }").f
    return [x, gate, up, p, torch.from_numpy(draw(len(x) * len(gate), seed)).view(len(x), -1) >= p]


def _graph(n: int, d: int, degree: int) -> list[Any]:
    start = F.pad(integers(2 * degree, n).cumsum(0), (1, 0)).int()
    return [torch.randn(n, d), *torch.randn(2, d) / d**0.5, start, integers(n, int(start[-1]))]


def _packed(m: int, k: int, n: int) -> list[Any]:
    return [torch.randn(m, k), integers(256, n, k // 2, dtype=torch.uint8), torch.rand(n, k // 32)]


@dataclass(frozen=True)
class Entry:
    plain: Sequence[Callable[..., Any]]  # the first gives the right answers
    arguments: Callable[..., list[Any]]
    small: Sequence[int]  # sizes, for the tests
    large: Sequence[int]
    compiles: bool = True  # torch.compile unrolls a loop, and takes minutes over a long one
    for_plain: Callable[[list[Any]], list[Any]] = list


ENTRIES = {
    entry.plain[0].__name__: entry
    for entry in (
        Entry([rms_norm], lambda *s: [torch.randn(s), torch.randn(s[-1]), 1e-6], (2, 3, 20), (4, 500, 1024)),
        Entry([rope], lambda *s: [torch.randn(s), 10000.0], (2, 3, 9, 12), (2, 16, 500, 64)),
        Entry(
            [swiglu],
            lambda n, d, f: [torch.randn(n, d), *torch.randn(2, f, d) / d**0.5, 0.25, 7],
            (9, 12, 20),
            (500, 512, 1376),
            for_plain=_with_mask,
        ),
        Entry(
            [attend],
            lambda h, g, t, d, window: [torch.randn(1, h, t, d), *torch.randn(2, 1, g, t, d), window],
            (4, 2, 19, 8, 5),
            (8, 2, 1500, 64, 256),
        ),
        Entry([int4_matmul], _packed, (3, 64, 10), (4, 4096, 4096)),
        Entry(
            [deform_conv],
            lambda n, c, side, m: [
                torch.randn(n, c, side, side),
                between_pixels(n, 3, 3, 2, side, side, spread=2),
                torch.randn(m, c, 3, 3),
            ],
            (2, 3, 6, 4),
            (2, 64, 40, 64),
        ),
        Entry([roi_align], _boxes, (2, 3, 8, 2, 3), (2, 256, 50, 100, 7)),
        Entry(
            [nearest, nearest_by_topk],
            lambda q, n, d, k: [torch.randn(q, d), torch.randn(n, d), k],
            (5, 30, 3, 4),
            (1000, 4000, 3, 16),
        ),
        Entry([sinkhorn], lambda n, m, steps: [torch.rand(n, m), 0.125, steps], (7, 10, 3), (500, 700, 20), False),
        Entry([graph_attention], _graph, (12, 5, 2), (20000, 64, 10)),
        Entry(
            [beam_power],
            lambda m, f, t, a: [torch.randn(m, f, t, dtype=torch.complex64), torch.rand(a, m), torch.rand(f)],
            (3, 4, 9, 5),
            (8, 257, 100, 90),
            False,  # it generates no code for complex numbers
        ),
        Entry(
            [crf],
            lambda b, t, k: [torch.randn(b, t, k), torch.randn(k, k), integers(k, b, t), 1 + integers(t, b)],
            (3, 6, 4),
            (32, 100, 24),
            False,
        ),
    )
}
FILTERS = {"name": tuple(ENTRIES), "result": RESULTS}


def evaluation(function: Callable[..., Any], arguments: Sequence[Any], result: str) -> Callable[[], list[Tensor]]:
    """A call that gives the outputs, and for training also the gradients under a fixed random seed."""
    is_varied = [isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()) for x in arguments]
    varies = result == "training"
    values = [x.detach().requires_grad_(varies) if v else x for x, v in zip(arguments, is_varied, strict=True)]
    inputs = [x for x, v in zip(values, is_varied, strict=True) if v]
    seed_for = functools.cache(lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(1)))

    def call() -> list[Tensor]:
        results = function(*values)
        outputs = list(results) if isinstance(results, tuple) else [results]
        return [*outputs, *(torch.autograd.grad(outputs[0], inputs, seed_for(outputs[0].shape)) if varies else ())]

    return call


def cases(settings: Settings) -> Iterator[Case]:
    for name, result in settings.combinations(FILTERS):
        torch.manual_seed(0)
        torch.compiler.reset()
        entry, ours = ENTRIES[name], functions()[name]
        arguments = entry.arguments(*entry.large)
        peers = {title("eager", plain): plain for plain in entry.plain}
        if entry.compiles:
            peers[title("torch.compile", entry.plain[-1])] = torch.compile(entry.plain[-1], dynamic=False)
        calls = {key: evaluation(peer, entry.for_plain(arguments), result) for key, peer in peers.items()}
        traffic = sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
        call = prepare_call(ours, tuple(arguments), {})
        flops = count_flops(call.definition, call.sizes) * (3 if result == "training" else 1)
        yield Case(f"{name} {result}", result, evaluation(ours, arguments, result), calls, flops, traffic=traffic)


def run(settings: Settings) -> bool:
    return compete(cases(settings), settings)
