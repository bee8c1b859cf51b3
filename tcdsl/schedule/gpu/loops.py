"""A loop in any order as one launch, with the loops inside it. Each of its turns goes to one *worker*.

for c in any order { for t { S = A(c) * S + X(c, t) } }                  a thread for each c, with S in a register
for b in any order { for t { G(d) +=! W(d, k) * H(k)   H(d) = ... } }    a block for each b; a barrier after each nest

A worker's own arrays are in registers or in shared memory. If they do not fit, each has a copy in the workspace.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import expr_of, form_of, scaled
from tcdsl.arith.extents import Extent, most, size_of, typical_volume, volume, widest
from tcdsl.arith.integers import ceil_div, power_of_two_above
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Role, Steps
from tcdsl.ir.loops.builder import Offset, fixed
from tcdsl.ir.loops.nodes import Bind, Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import FlatProgram, Group, nests_in
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, rewrite, walk
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.steps import FlatLoop, in_role, nest_runs, shared_out, write_abort
from tcdsl.schedule.gpu.builder import GpuContext
from tcdsl.schedule.gpu.choice import BlockChoice
from tcdsl.schedule.gpu.nests import threads_for, write_in_worker
from tcdsl.schedule.gpu.plan import THREADS
from tcdsl.schedule.machines import WARP

_UNROLLED_POINTS = 16  # a thread's innermost loop is unrolled to about this many, so that several loads are in flight
_MAX_UNROLLED_TURNS = 4


def write_in_workers(context: GpuContext, program: FlatProgram, loop: FlatLoop) -> None:
    code, shared, nests = context.code, list(shared_out(loop)), nests_in(loop)
    counts = [volume([each.count]) for each in shared]
    count, typical_count = volume(counts), typical_volume(counts)
    runs = nest_runs(loop)
    is_thread = context.thresholds.suits_threads([(nest.volume, times) for nest, times in runs], typical_count)
    number: Extent = 0
    for each, radix in zip(shared, counts, strict=True):
        number = number * radix + size_of(each.turn) - each.turn.range.start
    private = in_role(program, Role.PRIVATE, loop)
    copies = _allocate(context, private, Space.STACK if is_thread else Space.SHARED, number, count)
    once = min((times for _, times in runs), default=0)
    hot = [nest for nest, times in runs if times > once] or nests
    threads = 1 if is_thread else max(threads_for(nest.volume, nest.count(nest.left)) for nest in hot)
    threads = 1 if is_thread else BlockChoice(context, nests, threads).answer()

    def write(own: Offset, thread: Offset) -> None:
        with code.inline(isolated=True):
            for each, digit in zip(shared, code.digits(own, counts), strict=True):
                code.emit(Bind(each.turn, code.scalar(digit + each.turn.range.start)))
            written = frozenset(nest.written for nest in nests)
            _Worker(context, thread, threads, written, copies).write(shared[-1].body)

    if is_thread:
        # Such threads mostly wait for their own last result, so few of them are spread over all multiprocessors.
        together = power_of_two_above(ceil_div(typical_count, context.gpu.multiprocessors))
        together = 1 if count == 1 else BlockChoice(context, nests, min(max(together, WARP), THREADS)).answer()
        with code.launch((count + together - 1) // together, together) as (block, thread):
            own = block * together + thread
            code.branch(code.non_negative(-own + count - 1), lambda: write(own, fixed(0)))
    else:
        with code.launch(count, threads) as (block, thread):
            write(block, thread)
    context.memory.release(*(array.name for array in private))


def _allocate(
    context: GpuContext, arrays: Sequence[Array], space: Space, worker: Extent, workers: Extent
) -> dict[str, tuple[Extent, Extent]]:
    """For each array that goes to the workspace, where a worker's copy starts and how far apart its elements are."""
    copies: dict[str, tuple[Extent, Extent]] = {}
    room = context.thresholds.gpu_thread_bytes if space is Space.STACK else context.thresholds.gpu_block_bytes
    for array in sorted(arrays, key=lambda array: array.typical_size * array.type.bytes):
        size = widest(array.size)
        if most(size) * array.type.bytes <= room:
            context.memory.allocate(array.name, array.type, max(most(size), 1), space)
            room -= most(size) * array.type.bytes
        else:
            context.memory.allocate(array.name, array.type, size * widest(workers), Space.WORKSPACE)
            # Either way, neighbouring threads reach neighbouring elements.
            copies[array.name] = (worker, workers) if space is Space.STACK else (worker * size, 1)
    return copies


@dataclass(frozen=True)
class _Worker:
    context: GpuContext
    thread: Offset
    threads: int
    written: frozenset[str]
    copies: dict[str, tuple[Extent, Extent]]

    def write(self, steps: Steps[FlatNest | Group[FlatNest]]) -> None:
        code = self.context.code
        for previous, step in zip((None, *steps), steps, strict=False):
            with code.inline(isolated=True):
                if isinstance(step, Repeat):
                    with code.turns(step.turn, step.order is Order.DOWN, self._unrolled_turns(step)):
                        self.write(step.body)
                    continue
                if isinstance(step, Abort):
                    if not isinstance(previous, FlatNest):
                        self._barrier()  # after the threads' look at the error record, with which a launch may start
                    write_abort(code, self.context.memory.buffers, step.map(self._in_own_copies))
                else:
                    assert isinstance(step, FlatNest)
                    self._write_nest(replace(step.map(self._in_own_copies), group_writes=self.written))
                self._barrier()

    def _write_nest(self, nest: FlatNest) -> None:
        context, switch = self.context, nest.switch
        if any(isinstance(node, Element) and node.array == nest.written for node in walk(switch)):
            switch = TRUE  # the threads might not agree on it
        is_on = Evaluator(context.code, context.memory.buffers, {}).value(switch, Point())
        context.code.branch(is_on, lambda: write_in_worker(context, nest, {}, self.thread, self.threads))

    def _barrier(self) -> None:
        if self.threads > 1:
            self.context.code.barrier()

    def _unrolled_turns(self, loop: FlatLoop) -> int:
        if self.threads > 1 or not all(isinstance(step, FlatNest) for step in loop.body):
            return 1
        points = sum(nest.volume for nest in nests_in(loop))
        return max(1, min(_MAX_UNROLLED_TURNS, _UNROLLED_POINTS // max(points, 1)))

    def _in_own_copies(self, expr: Expr) -> Expr:
        def rule(node: Expr) -> Expr:
            if not isinstance(node, Element) or node.array not in self.copies:
                return node
            start, pitch = self.copies[node.array]
            offset = expr_of(scaled(form_of(node.offset), pitch) + start)
            return Element(node.array, offset, node.bounds, node.fill, node.type)

        return rewrite(expr, rule)
