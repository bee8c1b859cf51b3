"""The sources of a block's products in shared memory: copying them there, and reading them back as vectors.

stages.copy(source, nest);  barrier;  ...;  stages.read(source, line, start, 4)

Beyond a source's extents its cells hold 0.
"""

from __future__ import annotations

from tcdsl.arith.affine import form_of
from tcdsl.arith.extents import common_factor
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.loops.builder import Offset, fixed, zero
from tcdsl.ir.loops.nodes import Address, AwaitCopies, Buffer, CommitCopies, Space, StartCopy, Value
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element
from tcdsl.schedule.common.evaluate import Point
from tcdsl.schedule.gpu.builder import VECTOR_BYTES
from tcdsl.schedule.gpu.contraction_form import elements_of, strides_of
from tcdsl.schedule.gpu.pairs.forms import COLUMN, ROW, TF32, Product, Source, padded
from tcdsl.schedule.gpu.pairs.plan import tables_of
from tcdsl.schedule.gpu.pairs.registers import CellEvaluator, Registers
from tcdsl.schedule.gpu.vectors import vector_of

_UNROLLED_COPIES = 8  # loads of one thread that are in flight together


class Stages:
    def __init__(self, registers: Registers) -> None:
        self.registers, self.code, self.plan = registers, registers.code, registers.plan
        scratch = registers.context.scratch
        self._buffers: dict[Source, Buffer] = {
            source: scratch(f"{source.name}_tile", source.type, self.plan.room_of(source), Space.SHARED)
            for source in self.plan.sources
            if not source.is_a_table
        }
        self._tables = {key: scratch("table", key[0], n, Space.SHARED) for key, n in self.plan.table_sizes.items()}
        self.slot = fixed(0)  # that the sources of the columns are copied to or read from

    def address(self, source: Source, line: Offset, place: Offset) -> Address:
        """Mates read lines that are a vector's width apart. Those lie side by side, and so in different banks."""
        code, width = self.code, self.plan.layout.width
        if source.line == COLUMN and width == 4:
            group, lane = code.digits(line, [padded(source.lines) // width, width])
            line = lane * (padded(source.lines) // width) + group
        start = self.slot * self.plan.size_of(source) if source.line == COLUMN else fixed(0)
        return code.address(self._buffers[source], start + line * source.pitch + place)

    def read(self, source: Source, line: Offset, start: Offset, count: int) -> list[Value]:
        """The values from `start`, which is a multiple of `count`."""
        code, width = self.code, min(count, VECTOR_BYTES // source.type.bytes)
        vectors = [code.load(self.address(source, line, start + n), width) for n in range(0, count, width)]
        return [code.lane(vector, lane) for vector in vectors for lane in range(width)]

    def copy(self, source: Source, nest: FlatNest) -> None:
        """All threads take part. Neighbours go along whichever index lies closer in memory."""
        code, threads = self.code, self.plan.layout.threads
        width = VECTOR_BYTES // source.type.bytes
        lines, vectors = self.plan.size_of(source) // source.pitch, padded(source.length) // width
        strides = [strides_of(element) for element in elements_of(source.expr)]
        is_across = all(each.get(source.line) == 1 for each in strides)
        rounds = ceil_div(lines * vectors, threads)
        with code.loop("round", fixed(0), fixed(rounds), unroll=min(rounds, _UNROLLED_COPIES)) as round:
            fast, slow = (lines, vectors) if is_across else (vectors, lines)
            if threads % fast:
                outer, inner = code.digits(round * threads + self.registers.thread, [slow, fast])
            else:
                outer, inner = code.digits(self.registers.thread, [threads // fast, fast])
                outer += round * (threads // fast)
            line, vector = (inner, outer) if is_across else (outer, inner)
            is_inside = code.non_negative(-round * threads - self.registers.thread + lines * vectors - 1)
            code.branch(is_inside, lambda: self._copy_vector(source, nest, line, vector * width, width))

    def _copy_vector(self, source: Source, nest: FlatNest, line: Offset, start: Offset, width: int) -> None:
        evaluator = self.registers.evaluator(nest, {source.line: line, source.run: start})
        evaluator.tile = {source.run: width}
        target, element = self.address(source, line, start), source.expr
        if source.is_a_copy and isinstance(element, Element) and self._moves_whole(element, evaluator, source.run):
            address, mask = evaluator.address(element, Point()), evaluator.inside(element, Point())
            if self.is_asynchronous:
                self.code.emit(StartCopy(target, address, width, mask))
            else:
                self.code.store(target, self.code.load(address, width, mask))
            return
        values = [self._value(source, evaluator, Point({source.run: lane})) for lane in range(width)]
        self.code.store(target, self.code.pack(values))

    def _moves_whole(self, element: Element, evaluator: CellEvaluator, run: str) -> bool:
        """Whether each vector of a line is aligned in memory, and lies all inside its array or all outside."""
        width = evaluator.tile[run]
        if vector_of(self.registers.context, evaluator.nest, element, evaluator.tile) != (run, width):
            return False
        masks = {evaluator.inside(element, Point({run: lane})) for lane in range(width)}
        start = evaluator.offset(form_of(element.offset), Point())
        return len(masks) == 1 and common_factor(start.constant) % width == 0

    @property
    def is_asynchronous(self) -> bool:
        return self.registers.context.gpu.arch >= 80 and any(source.is_a_copy for source in self.plan.sources)

    def await_copies(self) -> None:
        """After this, all that any thread has copied can be read."""
        if self.is_asynchronous:
            self.code.emit(CommitCopies())
            self.code.emit(AwaitCopies(0))
        self.code.barrier()

    def _value(self, source: Source, evaluator: CellEvaluator, point: Point) -> Value:
        value = evaluator.value(source.expr, point)
        is_rounded = source.type is TF32 and value.type.is_float
        value = self.code.op("tf32", value, type=TF32) if is_rounded else self.code.cast(value, source.type)
        indices = [index for index in (source.line, source.run) if index != ROW]
        return self.code.select(evaluator.exists(indices, point), value, zero(source.type))

    def put_tables(self, product: Product) -> None:
        """Each thread's cells, for its mates to read."""
        code, registers, nest = self.code, self.registers, product.nest
        if not (tables := tables_of(product)):
            return
        evaluator, points = registers.evaluator(nest), registers.points(nest, (ROW, COLUMN))
        code.barrier(is_for_a_warp=True)
        for number, source in enumerate(tables):
            self._buffers[source] = self._tables[source.type, number]
            width = min(self.plan.layout.width, VECTOR_BYTES // source.type.bytes)
            for first in range(0, len(points), width):
                line, start = (registers.origin[index] + points[first].steps[index] for index in (ROW, COLUMN))
                values = [self._value(source, evaluator, point) for point in points[first : first + width]]
                code.store(self.address(source, line, start), code.pack(values))
        code.barrier(is_for_a_warp=True)
