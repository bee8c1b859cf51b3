"""Values and memory accesses of the loop IR as instructions of one function.

Load(Address(X, i, 16), lanes=8)   ->   two getelementptr and a load of <8 x float>
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace

from tcdsl.arith.extents import Extent, Size, Symbol, Turn, maximum, offset_in, size_of, typical
from tcdsl.codegen import abi
from tcdsl.codegen.llvm.accesses import Cells, kept
from tcdsl.codegen.llvm.builder import LlvmBuilder, Term, constant, identifier, spell
from tcdsl.codegen.llvm.builtins import FUNCTIONS
from tcdsl.codegen.llvm.casts import cast
from tcdsl.codegen.llvm.dots import DOTS
from tcdsl.codegen.llvm.exponentials import low_exp
from tcdsl.codegen.llvm.lanes import inline
from tcdsl.codegen.llvm.masks import is_held_wide, signs, widened
from tcdsl.codegen.llvm.operators import OPERATORS
from tcdsl.codegen.llvm.random import threefry
from tcdsl.codegen.llvm.shared_pointers import Pointer, pointer_of
from tcdsl.codegen.llvm.shuffles import shuffle
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.builder import lane_values
from tcdsl.ir.loops.nodes import Address, Buffer, Literal, Load, Name, Operation, RunTime, Shuffle, Space, Value
from tcdsl.ir.loops.traverse import instructions_in, values_in
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

_LOWERINGS = {**OPERATORS, **FUNCTIONS, "low_exp": inline(low_exp), "threefry": inline(threefry)}
_MAX_LANES = 16


class Values:
    """The names of one function, which has `%call` (see `abi`) and `%private`, its worker's memory."""

    def __init__(self, builder: LlvmBuilder, argument_count: int) -> None:
        self.b, self._argument_count = builder, argument_count
        self.terms: dict[str, Term] = {}
        self.slots: dict[str, str] = {}  # the stack slots of declared names
        self.shared: dict[int, Term] = {}  # operands of the present instruction, by identity
        self._words: dict[int, str] = {}
        self._bases: dict[tuple[bool, Extent], str] = {}
        self._sizes: dict[object, Term] = {}
        self._in_turn: dict[object, Term] = {}  # as `_sizes`, for what depends on a loop's turn
        self._stack: dict[str, str] = {}
        self._pointers: dict[str, str] = {}
        self._frozen: Set[Pointer] = frozenset()

    @contextmanager
    def scope(self, frozen: Set[Pointer]) -> Iterator[None]:
        """Pointers made in a nested block are not at hand after it. For `frozen`, see `shared_pointers.py`."""
        outer = self._pointers, self._in_turn, self._frozen
        self._pointers, self._in_turn, self._frozen = dict(self._pointers), dict(self._in_turn), frozen
        yield
        self._pointers, self._in_turn, self._frozen = outer

    def bind(self, turn: Turn, value: Term) -> None:
        if turn in self._in_turn:  # by a loop of one turn, which has no block of its own
            self._in_turn = {key: term for key, term in self._in_turn.items() if not isinstance(key, Size)}
        self._in_turn[turn] = value

    def word(self, place: int, stem: str) -> str:
        """A pointer held by the call."""
        if place not in self._words:
            field = self.b.at_entry("field", f"getelementptr ptr, ptr %call, i64 {place}")
            self._words[place] = self.b.at_entry(stem, f"load ptr, ptr {field}")
        return self._words[place]

    def extent(self, value: Extent) -> Term:
        """A run-time one is worked out at the start of the function, or where it is used if it holds a turn."""
        if isinstance(value, int):
            return constant(value, Type.INT64)
        if value.turns:
            if value not in self._in_turn:
                self._in_turn[value] = value.fold(self.extent, self._in_this_turn, self._turn_operation)
            return self._in_turn[value]
        if value not in self._sizes:
            lines, stem, self.b.lines, self.b.stem = self.b.lines, self.b.stem, self.b.prologue, "size"
            self._sizes[value] = value.fold(self.extent, self._symbol, self._size_operation)
            self.b.lines, self.b.stem = lines, stem
        return self._sizes[value]

    def work_out_sizes(self, body: loops.Block) -> None:
        """Before an innermost loop, those of its body that hold a turn. LLVM would leave their arithmetic inside it."""
        if not self._in_turn or any(isinstance(each, loops.For | loops.Bind) for each in instructions_in(body)):
            return
        for instruction in instructions_in(body):
            for part in (instruction, *values_in(instruction)):
                if isinstance(part, RunTime):
                    self.extent(part.size)
                elif isinstance(part, Load | loops.Store):
                    self.extent(part.address.displacement - offset_in(part.address.displacement))

    def _in_this_turn(self, symbol: Symbol) -> Term:
        return self._in_turn[symbol] if isinstance(symbol, Turn) else self.extent(size_of(symbol))

    def _turn_operation(self, op: str, a: Term, b: Term) -> Term:
        if (key := (op, a.text, b.text)) not in self._in_turn:
            self._in_turn[key] = _LOWERINGS[op](self.b, a, b)
        return self._in_turn[key]

    def _symbol(self, symbol: Symbol) -> Term:
        if symbol not in self._sizes:
            place = abi.ARGUMENTS + self._argument_count + symbol.number
            field = self.b.register(f"getelementptr i64, ptr %call, i64 {place}")
            self._sizes[symbol] = Term(
                self.b.at_entry(identifier(symbol.name), f"load i64, ptr {field}"), Type.INT64, 1
            )
        return self._sizes[symbol]

    def _size_operation(self, op: str, a: Term, b: Term) -> Term:
        if (key := (op, a.text, b.text)) not in self._sizes:
            self._sizes[key] = _LOWERINGS[op](self.b, a, b)
        return self._sizes[key]

    def term(self, value: Value) -> Term:
        if isinstance(value, Name):
            if value.name in self.terms:
                return self.terms[value.name]
            if value.name not in self.slots:
                raise CompilerBug(f"{value.name} is not bound in this section or parallel loop")
            load = f"load {spell(value.type, value.lanes)}, ptr {self.slots[value.name]}"
            return self.b.emit(load, value.type, value.lanes)
        if isinstance(value, Literal):
            return constant(value.value, value.type, value.lanes)
        if isinstance(value, RunTime):
            return self.extent(value.size)
        if id(value) not in self.shared:
            self.shared[id(value)] = self._compute(value)
        return self.shared[id(value)]

    def _compute(self, value: Operation | Shuffle | Load) -> Term:
        if isinstance(value, Load):
            return self._load(value)
        if isinstance(value, Shuffle):
            first, second = self.term(value.first), self.term(value.second)
            if not is_held_wide(self.b, value.type, value.lanes):
                return shuffle(self.b, first, second, value.picks)
            first, second = (widened(self.b, x, value.lanes) for x in (first, second))
            return signs(self.b, shuffle(self.b, first, second, value.picks))
        operands = [self.term(operand) for operand in value.operands]
        if value.op == "cast":
            result = cast(self.b, operands[0], value.type)
        elif value.op == "broadcast" and is_held_wide(self.b, value.type, value.lanes):
            result = signs(self.b, self.b.broadcast(widened(self.b, operands[0], value.lanes), value.lanes))
        elif value.op == "broadcast":
            result = self.b.broadcast(operands[0], value.lanes)
        elif value.op in ("and", "or") and is_held_wide(self.b, value.type, value.lanes):
            result = signs(self.b, self.b.binary(value.op, *(widened(self.b, x, value.lanes) for x in operands)))
        elif value.op == "pack":
            result = self.b.vector(operands, value.lanes)
        elif value.op in DOTS:
            result = DOTS[value.op](self.b, *operands)
        else:
            _check_operands(value.op, operands[1:] if value.op == "select" else operands)
            result = _LOWERINGS[value.op](self.b, *operands)
        if result.type is not value.type or result.lanes != value.lanes:
            raise CompilerBug(f"{value.op} gives {_kind(result)}, not {_kind(value)}")
        return result

    def _base(self, buffer: Buffer) -> str:
        stem = identifier(buffer.name)
        if buffer.space is Space.ARGUMENT:
            return self.word(abi.ARGUMENTS + typical(buffer.position), stem)
        if buffer.space is Space.STACK:
            if buffer.name not in self._stack:
                room = typical(buffer.size) + _MAX_LANES
                self._stack[buffer.name] = self.b.at_entry(
                    stem, f"alloca [{room} x {spell(_stored(buffer.type))}], align 64"
                )
            return self._stack[buffer.name]
        is_private = buffer.space is Space.PRIVATE
        key = (is_private, buffer.position)
        if key not in self._bases:
            memory = "%private" if is_private else self.word(abi.SCRATCH, "scratch")
            position = self.extent(buffer.position)
            self._bases[key] = self.b.at_entry(stem, f"getelementptr i8, ptr {memory}, {position.typed}")
        return self._bases[key]

    def _advance(self, pointer: str, type: Type, offset: Term) -> str:
        if offset.number == 0 and offset.lanes == 1:
            return pointer
        # Never `inbounds`: the first lanes of a masked access may lie outside the buffer.
        return self._once(f"getelementptr {spell(type)}, ptr {pointer}, {offset.typed}")

    def _once(self, instruction: str) -> str:
        if instruction not in self._pointers:
            self._pointers[instruction] = self.b.register(instruction)
        return self._pointers[instruction]

    def pointer(self, address: Address) -> str:
        """The displacement is a step of its own, which becomes part of the machine's addressing mode."""
        offset = self.term(address.offset)
        if not (offset.type is Type.INT32 and offset.lanes > 1):  # gathers are faster with narrow offsets
            offset = cast(self.b, offset, Type.INT64)
        near = offset_in(address.displacement)
        steps = [offset, self.extent(address.displacement - near), Term(str(near), Type.INT64, 1, near)]
        pointer = self._base(address.buffer)
        for step in steps if offset.lanes == 1 else reversed(steps):
            pointer = self._advance(pointer, _stored(address.buffer.type), step)
            if step is offset and self._frozen and pointer_of(address) in self._frozen:
                pointer = self._once(f"freeze ptr {pointer}")
        return pointer

    def _mask(self, mask: Value | None, lanes: int) -> Term:
        return constant(True, Type.BOOL, lanes) if mask is None else self.b.broadcast(self.term(mask), lanes)

    def _cells(self, address: Address, lanes: int) -> Cells:
        type = address.buffer.type
        alignment = 1 if address.buffer.space is Space.ARGUMENT else type.bytes
        return Cells(self.b, self.pointer(address), _stored(type), lanes, alignment, address.offset.lanes > 1)

    def _load(self, load: Load) -> Term:
        address, lanes = load.address, load.lanes
        cells, mask = self._cells(address, lanes), self._mask(load.mask, lanes)
        if load.mask and _may_be_a_register(address):
            return kept(self.b, mask, self._load(replace(load, mask=None)))
        is_in_reach = None if address.buffer.reach == 0 else lambda: self._is_within_reach(address, lanes)
        return cast(self.b, cells.load(mask, _flags(load.mask), is_in_reach), load.type)

    def _is_within_reach(self, address: Address, lanes: int) -> Term:
        b = self.b
        start = b.binary("add", cast(b, self.term(address.offset), Type.INT64), self.extent(address.displacement))
        return b.compare("ult", start, self.extent(maximum(address.buffer.reach - lanes + 1, 0)))

    def store(self, address: Address, value: Value, mask: Value | None) -> None:
        term = self.term(value)
        if mask and _may_be_a_register(address):
            old = self._load(Load(address, term.lanes))
            term, mask = _LOWERINGS["select"](self.b, self._mask(mask, term.lanes), term, old), None
        if term.type is not address.buffer.type:
            raise CompilerBug(f"{_kind(term)} is stored in {address.buffer.name}: {address.buffer.type.value}")
        term = cast(self.b, term, _stored(term.type))
        self._cells(address, term.lanes).store(term, self._mask(mask, term.lanes), _flags(mask))


def _may_be_a_register(address: Address) -> bool:
    """A masked access would keep it in memory. Whole vectors are safe there, as it has room for one past its end."""
    if address.buffer.space is not Space.STACK or not isinstance(address.offset, Literal):
        return False
    return address.offset.value == 0 and address.displacement in range(typical(address.buffer.size))


def _flags(mask: Value | None) -> Sequence[object] | None:
    return lane_values(mask) if isinstance(mask, Literal) else None


def _stored(type: Type) -> Type:
    return Type.UINT8 if type is Type.BOOL else type


def _check_operands(op: str, operands: Sequence[Term]) -> None:
    if op not in _LOWERINGS:
        raise CompilerBug(f"there is no operation {op}")
    first = operands[0]
    if first.type.is_float and first.type.bits == 16 and op not in ("select", "detach"):
        raise CompilerBug(f"{op} on {first.type.value}, which is only a storage type")
    for other in operands[1:]:
        if other.type is not first.type or other.lanes != first.lanes:
            raise CompilerBug(f"{op} mixes {_kind(first)} with {_kind(other)}")


def _kind(x: Term | Value) -> str:
    return f"{x.lanes} x {x.type.value}"
