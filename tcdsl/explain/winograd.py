"""A convolution that uses Winograd's algorithm, in words. They stand for all the nests that it has become.

O: sum over c, ky, kx by Winograd's F(4,3) along y and F(4,3) along x, with 4 times fewer products
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tcdsl.lower.algorithms.winograd.plan import WinogradPlan
from tcdsl.lower.algorithms.winograd.transforms import TAPS
from tcdsl.support.spelling import counted, listed


def describe_winograd(plan: WinogradPlan, at_all_sizes: bool) -> Iterator[str]:
    convolution, nest = plan.convolution, plan.convolution.written
    used = listed([f"F({each.outputs},{TAPS}) along {window.position}" for window, each in plan.algorithms.items()])
    saving = math.prod(each.outputs * TAPS for each in plan.algorithms.values()) / plan.points
    heading = f"{nest.written}: sum over {', '.join(nest.reduced)} by Winograd's {used}"
    yield f"{heading}, with {saving:.3g} times fewer products".replace("@", "")

    count = plan.typical_count
    if not plan.threads_take_boxes:
        chunks, cut = count(*convolution.columns), convolution.columns
    else:
        along = [index for index in (*convolution.groups, *plan.box) if count(index) > 1]
        chunks = count(*convolution.groups) * (plan.shares if convolution.gives_taps else count(*plan.box))
        cut = tuple(along)
    threads = f"{chunks} chunks for the threads, cut along {listed(cut)}" if chunks > 1 else "one thread"
    blocks = f"{counted(count(*plan.box), 'block')} of up to {plan.room} patches"
    yield f"  {plan.lanes} lanes along {plan.column}; {blocks}; {threads}".replace("@", "")
    yield f"  it runs as written if a result is not finite{'' if at_all_sizes else ', and at sizes too small to gain'}"
