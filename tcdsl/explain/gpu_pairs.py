"""A GPU's launch for blocks of pairs, in words.

O, Top: pairs go in blocks of 64 i by 64 j, with a running maximum or total; one launch of 512 blocks of 128 threads
  each thread has 4 rows in registers; 68 KiB of shared memory
  Dot: a matrix product, with Q and K staged
"""

from __future__ import annotations

from collections.abc import Iterator

from tcdsl.explain.pairwise import describe_blocks
from tcdsl.explain.words import KernelPart, stem
from tcdsl.ir.concrete.program import Repeat
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import Group
from tcdsl.ir.types import Type
from tcdsl.lower.loops.uses import loops_in
from tcdsl.schedule.gpu.pairs.forms import Product
from tcdsl.support.spelling import listed

RERUN = "  a block runs again without its shortcuts if a check finds that an infinity or a NaN could matter"


def describe_pairs(part: KernelPart, loop: Repeat[Nest | Group[Nest]], shapes: str) -> Iterator[str]:
    if any(inner.rerun_if for inner in loops_in([loop])):  # type: ignore[list-item]
        yield RERUN
        return
    choices = [chosen for _, chosen in part.section.plans if isinstance(chosen, tuple)]
    plan = choices[0][0]
    stored = [stem(nest.written) for nest in part.nests if nest.written not in part.private]
    results = dict.fromkeys([name for name in stored if name not in ("doubt", "failed")] or stored)
    yield f"{', '.join(results)}: {describe_blocks(loop, f'one launch of {shapes}')}"
    yield f"  a thread has {plan.layout.own_rows} rows in registers; {plan.shared_bytes // 1024} KiB of shared memory"
    for product in filter(None, (product for _, product in choices)):
        names = list(dict.fromkeys(source.name for source in product.sources.values()))
        kind = "a matrix product" if product.factors else "a tiled reduction"
        yield f"  {stem(product.nest.written)}: {kind}{f', with {listed(names)} staged' * bool(names)}{_cores(product)}"


def _cores(product: Product) -> str:
    if product.tensor_type is None:
        return ""
    type = "TF32" if product.tensor_type is Type.FLOAT32 else product.tensor_type.value
    return f"; on tensor cores in {type}" + f", as {len(product.terms)} products of parts" * bool(product.terms[1:])
