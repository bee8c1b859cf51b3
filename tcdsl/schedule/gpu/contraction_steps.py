"""The main loop of a contraction's tile: operands come to shared memory some steps ahead of their use.

Each operand has `plan.stages` slots there, which the steps use in turn. With three of them:

    start the copies of steps 0 and 1
    for step:  await the copies of this step;  barrier;  accumulate it, and meanwhile start those of step + 2

An operand that goes through registers is one step ahead: loaded before the arithmetic, and stored after it.
One barrier is enough, as what a step overwrites was last read in the step before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tcdsl.ir.loops.builder import Offset, fixed
from tcdsl.ir.loops.nodes import AwaitCopies, CommitCopies
from tcdsl.schedule.gpu.contraction_block import ThreadBlock
from tcdsl.schedule.gpu.contraction_tiles import RegisterTile, TensorTile
from tcdsl.schedule.gpu.staging import Stage


def write_steps(block: ThreadBlock, stages: Sequence[Stage], tile: RegisterTile | TensorTile) -> None:
    """Afterwards no thread uses the stages' memory any more."""
    code, ahead = block.code, block.plan.stages - 1
    copied, fetched = ([stage for stage in stages if stage.copy.is_async == wanted] for wanted in (True, False))

    def slot_of(step: Offset) -> Offset:
        return code.named("slot", code.digits(step, [block.plan.stages])[0])

    def copying(step: Offset) -> list[Callable[[], None]]:
        """Steps past the last are masked. Without a branch, their instructions can go between the arithmetic's."""
        is_live = code.non_negative(block.stop - step - 1)
        return [functools.partial(stage.start_copies, step, slot_of(step), is_live) for stage in copied]

    def fetch(step: Offset) -> None:
        """The branch stops the compiler from putting the loads off until the arithmetic is nearly done."""

        def load() -> None:
            for stage in fetched:
                stage.fetch(step)

        if fetched:
            code.branch(code.non_negative(block.stop - step - 1), load)

    def put(step: Offset) -> None:
        for stage in fetched:
            stage.put(step, slot_of(step))

    def if_copying(instruction: AwaitCopies | CommitCopies) -> None:
        if copied:
            code.emit(instruction)

    if copied:
        with code.loop("early", fixed(0), fixed(ahead), unroll=1) as early:
            for start_copies in copying(block.start + early):
                start_copies()
            code.emit(CommitCopies())
    fetch(block.start)
    put(block.start)
    with code.loop("step", block.start, block.stop, unroll=1) as step:
        if_copying(AwaitCopies(ahead - 1))
        code.barrier()
        fetch(step + 1)
        tile.accumulate(step, slot_of(step), copying(step + ahead))
        if_copying(CommitCopies())
        put(step + 1)
    if_copying(AwaitCopies(0))
    code.barrier()
