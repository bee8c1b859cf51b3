"""Values and memory accesses of the loop IR as instructions of one function.

Load(Address(X, i, 16), lanes=8)   ->   two getelementptr and a load of <8 x float>
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace

from tcdsl.arith.extents import Extent, Size, Symbol, Turn, maximum, offset_in, size_of, typical
from tcdsl.codegen import abi
from tcdsl.codegen.llvm.builder import LlvmBuilder, Term, constant, identifier, spell, suffix
from tcdsl.codegen.llvm.builtins import FUNCTIONS
from tcdsl.codegen.llvm.casts import cast
from tcdsl.codegen.llvm.dots import DOTS
from tcdsl.codegen.llvm.exponentials import low_exp
from tcdsl.codegen.llvm.lanes import inline
from tcdsl.codegen.llvm.operators import OPERATORS
from tcdsl.codegen.llvm.shared_pointers import Pointer, pointer_of
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.builder import lane_values, zero
from tcdsl.ir.loops.nodes import Address, Buffer, Literal, Load, Name, Operation, RunTime, Shuffle, Space, Value
from tcdsl.ir.loops.traverse import instructions_in, values_in
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

_LOWERINGS = {**OPERATORS, **FUNCTIONS, "low_exp": inline(low_exp)}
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
            return self._shuffle(self.term(value.first), self.term(value.second), value.picks)
        operands = [self.term(operand) for operand in value.operands]
        if value.op == "cast":
            result = cast(self.b, operands[0], value.type)
        elif value.op == "broadcast":
            result = self.b.broadcast(operands[0], value.lanes)
        elif value.op in DOTS:
            result = DOTS[value.op](self.b, *operands)
        else:
            _check_operands(value.op, operands[1:] if value.op == "select" else operands)
            result = _LOWERINGS[value.op](self.b, *operands)
        if result.type is not value.type or result.lanes != value.lanes:
            raise CompilerBug(f"{value.op} gives {_kind(result)}, not {_kind(value)}")
        return result

    def _shuffle(self, first: Term, second: Term, picks: Sequence[int]) -> Term:
        if len(picks) == 1:
            pick = max(picks[0], 0)
            return self.b.extract(first, pick) if pick < first.lanes else self.b.extract(second, pick - first.lanes)
        lanes = max(first.lanes, second.lanes, 2)
        moved = [pick if pick < first.lanes else pick - first.lanes + lanes for pick in picks]
        operands = f"{self._widen(first, lanes).typed}, {self._widen(second, lanes).typed}"
        order = ", ".join(["i32 poison" if pick < 0 else f"i32 {pick}" for pick in moved])
        result = self.b.emit(f"shufflevector {operands}, <{len(picks)} x i32> <{order}>", first.type, len(picks))
        is_mix = first != second and first.number is None and second.number is None
        takes_half_of_each = len(picks) == lanes == 2 * len([pick for pick in moved if pick >= lanes])
        return self._unmerged(result) if is_mix and takes_half_of_each else result

    def _unmerged(self, x: Term) -> Term:
        """With AVX-512, each round of a transpose is one instruction, but LLVM searches long for rounds to merge."""
        is_wide = (
            x.type in (Type.FLOAT32, Type.FLOAT64) and x.lanes * x.type.bytes == self.b.module.cpu.vector_bytes == 64
        )
        return self.b.intrinsic("arithmetic.fence", x) if is_wide else x

    def _widen(self, x: Term, lanes: int) -> Term:
        if x.lanes == lanes:
            return x
        if x.lanes == 1:
            return self.b.vector([x], lanes)
        return self._shuffle(x, x, [*range(x.lanes)] + [-1] * (lanes - x.lanes))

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

    def _opaque(self, mask: Term) -> Term:
        """The mask, behind a fence that keeps LLVM's x86 back end from its faulty rules for constant ones."""
        b = self.b
        if b.module.is_arm or mask.lanes == 1:
            return mask
        bits = b.convert("bitcast", b.convert("sext", mask, Type.INT32), Type.FLOAT32)
        return b.compare("slt", b.convert("bitcast", b.intrinsic("arithmetic.fence", bits), Type.INT32), 0)

    def _load(self, load: Load) -> Term:
        type, lanes, address = _stored(load.type), load.lanes, load.address
        pointer, mask = self.pointer(address), self._mask(load.mask, lanes)
        is_gather = address.offset.lanes > 1
        # Only AVX-512 masks narrow lanes. Elsewhere LLVM would load them one by one, each behind a branch.
        lacks_masks = type.bits < 32 and self.b.module.cpu.vector_bytes < 64 and not is_gather
        if load.mask and _may_be_a_register(address):
            return self._kept(mask, self._load(replace(load, mask=None)))
        if mask.number and not is_gather:
            loaded = self.b.load(pointer, type, lanes, _alignment(address))
        elif lacks_masks and isinstance(load.mask, Literal) and mask.number is None:
            return self._kept(mask, self._load_between(address, lane_values(load.mask)))
        elif lacks_masks and address.buffer.reach != 0:
            loaded = self.b.either(
                self._is_within_reach(address, lanes),
                lambda: self._kept(mask, self.b.load(pointer, type, lanes, _alignment(address))),
                lambda: self._masked_load(load, pointer, mask),
            )
        else:
            loaded = self._masked_load(load, pointer, mask)
        return cast(self.b, loaded, load.type)

    def _kept(self, mask: Term, x: Term) -> Term:
        return self.b.select(mask, x, self.term(zero(x.type, x.lanes)))

    def _masked_load(self, load: Load, pointer: str, mask: Term) -> Term:
        type, is_gather = _stored(load.type), load.address.offset.lanes > 1
        if not is_gather and not isinstance(load.mask, Literal) and self.b.module.cpu.vector_bytes == 32:
            # AVX folds false lanes to any value without a sign bit, then takes all but 0 for true.
            mask = self._opaque(mask)
        symbol, arguments = _masked("gather" if is_gather else "load", pointer, load.address, mask)
        spelled = spell(type, load.lanes)
        return self.b.emit(
            self.b.external(symbol, spelled, [*arguments, (spelled, "zeroinitializer")]), type, load.lanes
        )

    def _load_between(self, address: Address, wanted: Sequence[object]) -> Term:
        """The lanes from the first that is wanted to the last, in one load or two that overlap."""
        first, *_, last = 2 * [lane for lane, is_wanted in enumerate(wanted) if is_wanted]
        length = 1 << (last + 1 - first).bit_length() - 1
        second = last + 1 - length
        pieces = {
            start: self._load(Load(replace(address, displacement=address.displacement + start), length))
            for start in (first, second)
        }
        picks = [*[-1] * first, *range(length), *range(2 * length + first - second, 2 * length)]
        return self._shuffle(pieces[first], pieces[second], picks + [-1] * (len(wanted) - len(picks)))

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
        pointer, active = self.pointer(address), self._mask(mask, term.lanes)
        is_scatter = address.offset.lanes > 1
        if active.number and not is_scatter:
            self.b.do(f"store {term.typed}, ptr {pointer}, align {_alignment(address)}")
        elif not is_scatter and self.b.module.cpu.vector_bytes == 32 and (count := _leading_lanes(mask)):
            self._store_in_pieces(address, term, count)
        else:
            is_narrow = term.type.bits < 64 and term.type is not Type.FLOAT32
            if not is_scatter and is_narrow and self.b.module.cpu.vector_bytes == 64:
                # With one live lane, AVX-512 stores a truncated value at its width before the truncation.
                active = self._opaque(active)
            symbol, arguments = _masked("scatter" if is_scatter else "store", pointer, address, active)
            self.b.do(self.b.external(symbol, "void", [(spell(term.type, term.lanes), term.text), *arguments]))

    def _store_in_pieces(self, address: Address, term: Term, count: int) -> None:
        """The first `count` lanes. On AMD's processors, AVX's masked store takes as long as ten plain ones."""
        start = 0
        for length in (1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1):
            piece = self._shuffle(term, term, range(start, start + length))
            pointer = self.pointer(replace(address, displacement=address.displacement + start))
            self.b.do(f"store {piece.typed}, ptr {pointer}, align {_alignment(address)}")
            start += length


def _may_be_a_register(address: Address) -> bool:
    """A masked access would keep it in memory. Whole vectors are safe there, as it has room for one past its end."""
    if address.buffer.space is not Space.STACK or not isinstance(address.offset, Literal):
        return False
    return address.offset.value == 0 and address.displacement in range(typical(address.buffer.size))


def _leading_lanes(mask: Value | None) -> int:
    """How many lanes a constant mask has, if they are the first ones."""
    lanes = mask.value if isinstance(mask, Literal) and isinstance(mask.value, tuple) else ()
    return lanes.count(True) if list(lanes) == sorted(lanes, reverse=True) else 0


def _stored(type: Type) -> Type:
    return Type.UINT8 if type is Type.BOOL else type


def _alignment(address: Address) -> int:
    return 1 if address.buffer.space is Space.ARGUMENT else address.buffer.type.bytes


def _masked(access: str, pointer: str, address: Address, mask: Term) -> tuple[str, list[tuple[str, str]]]:
    """The intrinsic for a masked access, and its pointer and mask arguments."""
    type, lanes = _stored(address.buffer.type), mask.lanes
    if lanes == 1:
        raise CompilerBug(f"a scalar {access} has a mask")
    kind, ending = ("ptr", "p0") if access in ("load", "store") else (f"<{lanes} x ptr>", f"v{lanes}p0")
    arguments = [(kind, f"align {_alignment(address)} {pointer}"), (spell(Type.BOOL, lanes), mask.text)]
    return f"llvm.masked.{access}.{suffix(type, lanes)}.{ending}", arguments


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
