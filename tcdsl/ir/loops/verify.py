"""Checks what `nodes` promises of a loop kernel, in one walk. A broken promise is the compiler's fault.

verify_loops(a kernel whose parallel loop stores `x`, which was bound outside it)
    ->   CompilerBug("f: Section Y: Parallel chunk: Store Y: x is not in scope")
"""

from __future__ import annotations

from typing import TypeAlias

from tcdsl.arith.extents import typical
from tcdsl.ir.dot_instructions import DOT_INSTRUCTIONS, WORD
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.builder import PREDICATES
from tcdsl.ir.loops.nodes import Address, Block, Instruction, LoopKernel, Name, Operation, Space, Value
from tcdsl.ir.tensor.builtins import BUILTINS, Typing
from tcdsl.ir.tensor.nodes import BIT_OPERATORS
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

_ARITIES = {
    **dict.fromkeys(("neg", "not", "cast", "broadcast", "any", "words", "tf32"), 1),
    **dict.fromkeys(("+", "-", "*", "/", "%", "<", "<=", ">", ">=", "==", "!=", "and", "or"), 2),
    **dict.fromkeys(("low_exp", "bit", "bit_count"), 1),
    **dict.fromkeys(("common_bits", "plain_min", "plain_max", "quick_max", "two_float16", "two_bfloat16"), 2),
    **dict.fromkeys(("select", "muladd", *DOT_INSTRUCTIONS), 3),
    **dict.fromkeys(BIT_OPERATORS, 2),
    "threefry": 4,
    **{name: builtin.arity for name, builtin in BUILTINS.items()},
}
_MOVES = "pack", "broadcast", "select"  # these compute nothing with their values
_NOT_IN_A_LAUNCH = loops.Launch, loops.HostLoop, loops.Section, loops.Parallel, loops.Poll, loops.Prefetch, loops.Clear

_Scope: TypeAlias = dict[str, Name]


def verify_loops(kernel: LoopKernel) -> None:
    _Verifier(kernel).block(kernel.body, {})


def _has_launch(block: Block) -> bool:
    starts = loops.Launch | loops.HostLoop
    return any(isinstance(i, starts) or (isinstance(i, loops.Section) and _has_launch(i.body)) for i in block)


def _title(instruction: Instruction) -> str:
    """Its kind, and the name in its first field."""
    first = next(iter(vars(instruction).values()), None)
    subject = first.buffer if isinstance(first, Address) else first
    name = subject if isinstance(subject, str) else getattr(subject, "name", "")
    return f"{type(instruction).__name__} {name}".strip()


class _Verifier:
    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel = kernel
        self.is_gpu = _has_launch(kernel.body)
        self.path: list[Instruction] = []  # the present instruction, after those that hold it
        self.is_in_workers = False  # in a Parallel or a Launch
        self.bound: set[str] = set()
        self.variables: set[str] = set()
        self.scope: _Scope = {}
        self.seen: set[int] = set()  # the present instruction's values, which may share parts, by identity

    def require(self, holds: object, fault: str, *details: object) -> None:
        """`fault` is a format for `details`, so that a rule that holds costs no text."""
        if not holds:
            raise CompilerBug(": ".join([self.kernel.name, *map(_title, self.path), fault.format(*details)]))

    def block(self, block: Block, scope: _Scope, *indices: Name) -> None:
        """What is bound here, `indices` first, leaves `scope` at the end."""
        outer, self.scope, size = self.scope, scope, len(scope)
        for index in indices:
            self.expect(index, Type.INT64, 1, "the index")
            self.bind(index)
        self.instructions(block)
        while len(scope) > size:
            scope.popitem()
        self.scope = outer

    def instructions(self, block: Block) -> None:
        for instruction in block:
            self.path.append(instruction)
            self.seen.clear()
            self.placement(instruction)
            self.instruction(instruction)
            self.path.pop()

    def placement(self, instruction: Instruction) -> None:
        if not self.is_gpu:
            self.require(not isinstance(instruction, loops.GpuInstruction), "a CPU cannot run it")
        elif self.is_in_workers:
            self.require(not isinstance(instruction, _NOT_IN_A_LAUNCH), "it is in a launch")
        else:
            is_for_host = isinstance(instruction, loops.Launch | loops.HostLoop | loops.Section)
            self.require(is_for_host, "it is outside any launch")

    def instruction(self, instruction: Instruction) -> None:
        match instruction:
            case loops.Let(name, value) | loops.Declare(name, value):
                self.expect(self.value(value), name.type, name.lanes, "the value")
                self.bind(name)
                if isinstance(instruction, loops.Declare):
                    self.variables.add(name.name)
            case loops.Assign(name, value):
                self.expect(self.value(value), self.value(name).type, name.lanes, "the value")
                self.require(name.name in self.variables, "only what Declare binds may change")
            case loops.Store(address, value, mask):
                self.expect(self.value(value), address.buffer.type, value.lanes, "the value")
                self.require(mask is None or not self.is_gpu, "a GPU's store has no mask")
                self.access(address, value.lanes, mask)
            case loops.Clear(address, count):
                self.expect(self.value(count), Type.INT64, 1, "the count")
                self.access(address, 1)
            case loops.Prefetch(address):
                self.access(address, 1)
            case loops.For(variable, start, stop, step, body):
                self.expect(self.value(start), Type.INT64, 1, "the start")
                self.expect(self.value(stop), Type.INT64, 1, "the stop")
                self.require(step > 0, "the step is {}", step)
                self.block(body, self.scope, variable)
            case loops.Bind(_, value):
                self.expect(self.value(value), Type.INT64, 1, "the turn")
            case loops.If(condition, then, otherwise):
                self.expect(self.value(condition), Type.BOOL, 1, "the condition")
                self.block(then, self.scope)
                self.block(otherwise, self.scope)
            case loops.Section(body=body) | loops.HostLoop(body=body):
                self.block(body, {})
            case loops.Parallel(variable, _, setup, body):
                self.require(not self.is_in_workers, "it is in a parallel loop")
                outer, self.scope, self.is_in_workers = self.scope, {}, True
                self.instructions(setup)
                self.block(body, self.scope, variable)
                self.scope, self.is_in_workers = outer, False
            case loops.Launch(block, _, thread, _, body):
                self.is_in_workers = True
                self.block(body, {}, block, thread)
                self.is_in_workers = False
            case loops.Fail(_, details):
                self.require(self.is_gpu or not self.is_in_workers, "it is in a parallel loop")
                for detail in details:
                    self.expect(self.value(detail), Type.INT64, 1, "a detail")
            case loops.Exchange(name, value):
                self.expect(self.value(value), name.type, name.lanes, "the value")
                self.require(name.lanes == 1, "only scalars are exchanged")
                self.bind(name)
            case loops.Atomic(address, op, value):
                self.expect(self.value(value), address.buffer.type, 1, "the value")
                ops = ("and", "or") if value.type is Type.BOOL else ("+", "*", "min", "max")
                self.require(op in ops, "there is no atomic {} on {.value}", op, value.type)
                self.access(address, 1)
            case loops.Vote(name, value):
                self.expect(self.value(value), Type.BOOL, 1, "the vote")
                self.bind(name)
            case loops.StartCopy(target, source, lanes, mask):
                spaces = target.buffer.space, source.buffer.space
                is_inward = spaces in ((Space.SHARED, Space.ARGUMENT), (Space.SHARED, Space.WORKSPACE))
                self.require(is_inward, "it goes from {1.value} to {0.value} memory", *spaces)
                self.require(target.buffer.type is source.buffer.type, "{.name} holds another type", source.buffer)
                self.require(lanes * source.buffer.type.bytes in (4, 8, 16), "it is not of 4, 8 or 16 bytes")
                self.access(target, lanes)
                self.access(source, lanes, mask)
            case loops.LoadMatrices(name, address):
                self.require(address.buffer.space is Space.SHARED, "{.name} is not in shared memory", address.buffer)
                self.expect(name, Type.UINT32, 4, "the result")
                self.access(address, 1)
                self.bind(name)
            case loops.MultiplyMatrices(total, a, b):
                self.expect(self.value(total), Type.FLOAT32, 8, "the total")
                self.require(total.name in self.variables, "only what Declare binds may change")
                for factor in a, b:
                    self.expect(self.value(factor), Type.UINT32, 4, "a factor")

    def bind(self, name: Name) -> None:
        self.require(name.name not in self.bound, "{.name} is bound twice", name)
        self.bound.add(name.name)
        self.scope[name.name] = name

    def use(self, name: Name) -> None:
        known = self.scope.get(name.name)
        if known is not name:
            self.require(known, "{.name} is not in scope", name)
            self.require(known == name, "{.name} was bound with another type or shape", name)

    def expect(self, value: Value, type: Type, lanes: int, role: str) -> None:
        holds = value.type is type and value.lanes == lanes
        self.require(holds, "{} is {} x {.value}, not {} x {.value}", role, value.lanes, value.type, lanes, type)

    def value(self, value: Value) -> Value:
        if isinstance(value, Name):
            self.use(value)
            return value
        if id(value) in self.seen:
            return value
        self.seen.add(id(value))
        self.require(not (value.type.is_weak or value.type.is_generic), "no machine has the type {.value}", value.type)
        match value:
            case Operation():
                self.operation(value)
            case loops.Load(address, lanes, mask):
                self.access(address, lanes, mask)
            case loops.Literal(numbers, _, lanes):
                fits = not isinstance(numbers, tuple) or len(numbers) == lanes
                self.require(fits, "{} does not fill {} lanes", numbers, lanes)
            case loops.Shuffle(first, second, picks):
                self.expect(self.value(second), self.value(first).type, second.lanes, "a shuffle's second operand")
                count, is_simple = first.lanes + second.lanes, len(picks) == 1 and picks[0] < first.lanes
                self.require(all(-1 <= pick < count for pick in picks), "a shuffle of {} lanes picks {}", count, picks)
                self.require(is_simple or not self.is_gpu, "a GPU picks one lane, of the first operand")
        return value

    def operation(self, operation: Operation) -> None:
        op, type, lanes = operation.op, operation.type, operation.lanes
        operands = [self.value(operand) for operand in operation.operands]
        arity = lanes if op == "pack" else _ARITIES.get(op)
        self.require(len(operands) == arity, "there is no operation {} with {} operands", op, len(operands))
        self.require(lanes.bit_count() == 1, "{} has {} lanes", op, lanes)
        self.require(lanes == 1 or op in _MOVES or not self.is_gpu, "a GPU has no {} of vectors", op)
        if op == "words":
            self.require(
                operands[0].lanes * operands[0].type.bits == lanes * WORD.bits, "the parts do not fill the words"
            )
            self.expect(operation, WORD, lanes, "the result of words")
            return
        if op == "tf32":
            self.require(operands[0].type in (Type.FLOAT32, Type.UINT32), "tf32 takes a float32 or its bits")
            self.expect(operation, Type.UINT32, 1, "the result of tf32")
            return
        if op in ("two_float16", "two_bfloat16"):
            for value, wanted in zip([*operands, operation], (Type.FLOAT32, Type.FLOAT32, Type.UINT32), strict=True):
                self.expect(value, wanted, 1, f"a value of {op}")
            return
        if op in DOT_INSTRUCTIONS:
            total = DOT_INSTRUCTIONS[op].total
            for value, wanted in zip([*operands, operation], (WORD, WORD, total, total), strict=True):
                self.expect(value, wanted, lanes, f"a value of {op}")
            return
        if op == "select":
            self.mask(operands.pop(0), lanes)
        if op in PREDICATES or op in ("and", "or", "not", "any"):
            self.expect(operation, Type.BOOL, 1 if op == "any" else lanes, f"the result of {op}")
        taken = operands[0].type if op == "cast" or op in PREDICATES else type
        taken_lanes = operands[0].lanes if op == "any" else 1 if op in ("pack", "broadcast") else lanes
        for operand in operands:
            self.expect(operand, taken, taken_lanes, f"an operand of {op}")
        if op not in _MOVES and op != "cast":
            self.require(not taken.may_be_half, "{} computes in {.value}, which is only for storage", op, taken)
        needs_float = op in BUILTINS and BUILTINS[op].typing is Typing.FLOAT
        self.require(taken.is_float or not needs_float, "{} takes floats", op)

    def mask(self, mask: Value, lanes: int) -> None:
        self.expect(mask, Type.BOOL, 1 if mask.lanes == 1 else lanes, "the mask")

    def access(self, address: Address, lanes: int, mask: Value | None = None) -> None:
        buffer, offset, kernel = address.buffer, self.value(address.offset), self.kernel
        if offset.lanes == 1:
            self.require(offset.type.is_integer, "the offset in {.name} is {.value}", buffer, offset.type)
        else:
            self.require(not self.is_gpu, "a GPU has no vector of offsets")
            self.expect(offset, Type.INT32 if offset.type is Type.INT32 else Type.INT64, lanes, "the offset")
        if mask is not None:
            self.require(lanes > 1 or self.is_gpu, "a scalar access to {.name} has a mask", buffer)
            self.mask(self.value(mask), lanes)
        if buffer.space is Space.ARGUMENT:
            is_declared = kernel.arguments[typical(buffer.position) :][:1] == (buffer,)
            self.require(is_declared, "{0.name} is not argument {0.position}", buffer)
            return
        foreign = Space.PRIVATE if self.is_gpu else Space.SHARED
        self.require(buffer.space is not foreign, "this target has no {.value} memory", foreign)
        position = typical(buffer.position)
        self.require(position >= 0 and position % 64 == 0, "{.name} is not aligned", buffer)
        if buffer.space in (Space.PRIVATE, Space.WORKSPACE):
            room = typical(kernel.private_bytes if buffer.space is Space.PRIVATE else kernel.workspace_bytes)
            end = position + typical(buffer.size) * buffer.type.bytes
            self.require(end <= room, "{0.name} ends at byte {1} of {2} in {0.space.value} memory", buffer, end, room)
