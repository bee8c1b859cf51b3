"""The instructions of one launch as the lines of a C function's body.

Store(Address(Y, i, 4), x)   ->   Y[i + 4] = x;
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tcdsl.arith.extents import Size, Symbol, Turn
from tcdsl.arith.intervals import Interval
from tcdsl.codegen.cuda import expressions as c
from tcdsl.codegen.cuda.expressions import C_TYPES, FROM_FLOAT, CExpr, constant, narrowest, spell
from tcdsl.codegen.cuda.names import Identifiers
from tcdsl.codegen.cuda.operations import OPERATIONS
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.builder import known, lane_values
from tcdsl.ir.loops.nodes import (
    Address,
    Block,
    Buffer,
    Literal,
    Load,
    Name,
    Operation,
    RunTime,
    Shuffle,
    Value,
)
from tcdsl.ir.loops.traverse import instructions_in
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

_PRODUCTS = {Type.FLOAT16: "multiply_f16", Type.BFLOAT16: "multiply_bf16", Type.FLOAT32: "multiply_tf32"}
_SHORT = 60  # characters; longer lanes get a line each
_SHORT_FORMULA = 16  # characters; a longer one in run-time sizes gets a name


@dataclass
class _Binding:
    """The variable of a loop inside the launch, and the formulas that have to be worked out after it."""

    expr: CExpr
    is_used: bool = False
    formulas: list[str] = field(default_factory=list)
    named: dict[str, CExpr] = field(default_factory=dict)


class FunctionWriter:
    """`arguments` and `turns` get the first choice of names.

    After `lines`, `buffers` and `symbols` hold those that were used, and `formulas` has
    the lines that must come first, which work out the run-time sizes.
    """

    def __init__(self, arguments: tuple[Buffer, ...], turns: tuple[Turn, ...], launch: loops.Launch) -> None:
        self._names = Identifiers()
        self._arguments = {buffer: self._names.new(buffer.name) for buffer in arguments}
        self._turns: dict[Symbol, str] = {turn: self._names.new(turn.name) for turn in turns}
        binds = [each for each in instructions_in(launch.body) if isinstance(each, loops.Bind)]
        self._bound_names = deque(self._names.new(bind.turn.name) for bind in binds)
        self._bindings: dict[Symbol, _Binding] = {}  # the outermost first
        self._has_one_thread = launch.threads == 1
        self._exprs: dict[str, CExpr] = {}
        self.buffers: dict[Buffer, str] = {}
        self.symbols: dict[Symbol, str] = {}
        self.formulas: list[str] = []
        self._named: dict[str, CExpr] = {}  # by the text of a formula
        self.written: set[Buffer] = set()
        self.read: set[Buffer] = set()
        self.can_fail = False
        self.is_reproducible = True

    def bind(self, name: Name, span: Interval | None = None, text: str | None = None) -> str:
        """The name's declaration, without a value."""
        type = narrowest(name.type, span if name.lanes == 1 else None)
        self._exprs[name.name] = expr = CExpr(text or self._names.new(name.name), type, c.ATOM, span)
        return f"{spell(type, name.lanes)} {expr.text}"

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        deeper = indent + "  "
        for place, instruction in enumerate(block):
            match instruction:
                case loops.Bind():
                    yield from self._in_turn(instruction, block[place + 1 :], indent)
                    return
                case loops.For():
                    if instruction.unroll:
                        yield f"{indent}#pragma unroll {instruction.unroll}"
                    yield f"{indent}for ({self._loop(instruction)}) {{"
                    yield from self.lines(instruction.body, deeper)
                    yield f"{indent}}}"
                case loops.If(condition, then, otherwise):
                    yield f"{indent}if ({self._expr(condition).text}) {{"
                    yield from self.lines(then, deeper)
                    if otherwise:
                        yield f"{indent}}} else {{"
                        yield from self.lines(otherwise, deeper)
                    yield f"{indent}}}"
                case loops.Fail(site, details):
                    self.can_fail = True
                    words = [str(site + 1), str(len(details)), *(self._expr(detail).text for detail in details)]
                    yield f"{indent}if ({'threadIdx.x != 0 || ' * (not self._has_one_thread)}error[0] != 0) return;"
                    yield from (f"{indent}error[{number}] = {word};" for number, word in enumerate(words))
                    yield f"{indent}return;"
                case _:
                    yield f"{indent}{self._statement(instruction)};".replace("\n", f"\n{deeper}  ")

    def _in_turn(self, bind: loops.Bind, rest: Block, indent: str) -> Iterator[str]:
        turn, name = bind.turn, self._bound_names.popleft()
        known_as = self._exprs.get(bind.value.name) if isinstance(bind.value, Name) else None
        is_counter = known_as is not None and known_as.text == name
        span = turn.least, turn.most
        type = known_as.type if known_as and is_counter else narrowest(Type.INT64, span)
        outer = self._bindings
        binding = _Binding(CExpr(name, type, span=span))
        self._bindings = {**{each: outer[each] for each in outer if each is not turn}, turn: binding}
        lines = list(self.lines(rest, indent))
        self._bindings = outer
        if binding.is_used and not is_counter:
            yield f"{indent}const {spell(type)} {name} = {self._expr(bind.value).text};"
        yield from (indent + line for line in binding.formulas)
        yield from lines

    def _loop(self, loop: loops.For) -> str:
        start, stop = self._expr(loop.start), self._expr(loop.stop)
        # The span includes the step that ends the loop, which the variable's type must hold too.
        span = (start.limits[0], min(max(start.limits[1], stop.limits[1] - 1 + loop.step), 2**63 - 1))
        is_turn = any(isinstance(first, loops.Bind) and first.value == loop.variable for first in loop.body[:1])
        text = self._bound_names[0] if is_turn else None
        declaration, name = self.bind(loop.variable, span, text), self._expr(loop.variable).text
        advance = f"{name}++" if loop.step == 1 else f"{name} += {loop.step}"
        return f"{declaration} = {start.text}; {name} < {stop.at(c.SUM)}; {advance}"

    def _statement(self, instruction: loops.Instruction) -> str:
        match instruction:
            case loops.Let(name, value):
                expr = self._expr(value)
                return f"const {self.bind(name, expr.limits if name.type.is_integer else None)} = {expr.text}"
            case loops.Declare(name, value):
                return f"{self.bind(name)} = {self._expr(value).text}"
            case loops.Assign(name, value):
                return f"{self._expr(name).text} = {self._expr(value).text}"
            case loops.Store(address, value, None):
                return f"{self._access(address, value.lanes, is_write=True).text} = {self._expr(value).text}"
            case loops.Barrier(is_for_a_warp):
                return "__syncwarp()" if is_for_a_warp else "__syncthreads()"
            case loops.Exchange(name, value, distance):
                sent = OPERATIONS["cast"](name.type.arithmetic, self._expr(value)).to(name.type.arithmetic)
                got = CExpr(f"__shfl_xor_sync(0xffffffff, {sent.text}, {distance})", sent.type)
                return f"const {self.bind(name)} = {OPERATIONS['cast'](name.type, got).text}"
            case loops.Atomic(address, op, value):
                self.is_reproducible &= not (value.type.is_float and op in ("+", "*"))
                return _atomic(self._access(address, 1, is_write=True), op, self._expr(value).to(value.type))
            case loops.Vote(name, value):
                return f"const {self.bind(name)} = __syncthreads_or({self._expr(value).text})"
            case loops.StartCopy(target, source, lanes, mask, is_reused):
                size = lanes * source.buffer.type.bytes
                copy = f"start_copy_{size}{'_once' * (size == 16 and not is_reused)}"
                return f"{copy}({self._pointer(target, True)}, {self._pointer(source)}, {self._expr(mask).text})"
            case loops.CommitCopies():
                return "commit_copies()"
            case loops.AwaitCopies(pending):
                return f"await_copies<{pending}>()"
            case loops.LoadMatrices(name, address, is_transposed):
                load = "load_transposed" if is_transposed else "load_matrices"
                return f"const {self.bind(name)} = {load}({self._pointer(address)})"
            case loops.MultiplyMatrices(total, a, b, type):
                return c.call(_PRODUCTS[type], total.type, *map(self._expr, (total, a, b))).text
        raise CompilerBug(f"a GPU cannot run this {instruction.__class__.__name__}")

    def _pointer(self, address: Address, is_write: bool = False) -> str:
        """With a constant displacement added last, where it becomes part of the instruction."""
        last = address.displacement if isinstance(address.displacement, int) else 0
        element = self._access(replace(address, displacement=address.displacement - last), 1, is_write)
        return f"&{element.text}" + f" {'+-'[last < 0]} {abs(last)}" * bool(last)

    def _access(self, address: Address, lanes: int, is_write: bool = False) -> CExpr:
        buffer, offset = address.buffer, self._expr(address.offset)
        if buffer not in self.buffers:
            self.buffers[buffer] = self._arguments.get(buffer) or self._names.new(buffer.name)
        (self.written if is_write else self.read).add(buffer)
        if address.displacement:
            step = self._expr(known(address.displacement))
            offset = step if offset.text == "0" else OPERATIONS["+"](Type.INT64, offset, step)
        element = f"{self.buffers[buffer]}[{offset.text}]"
        if lanes == 1:
            return CExpr(element, buffer.type)
        return CExpr(f"*({'const ' * (not is_write)}{spell(buffer.type, lanes)} *)&{element}", buffer.type, c.UNARY)

    def _size(self, size: Size) -> CExpr:
        """No formula overflows at sizes that a kernel takes, so it is within its limits even where C's type is not."""
        expr = size.fold(lambda number: constant(number, Type.INT64), self._symbol, self._formula)
        return replace(expr, span=(max(expr.limits[0], size.limits[0]), min(expr.limits[1], size.limits[1])))

    def _symbol(self, symbol: Symbol) -> CExpr:
        if binding := self._bindings.get(symbol):
            binding.is_used = True
            return binding.expr
        if symbol not in self.symbols:
            self.symbols[symbol] = self._turns.get(symbol) or self._names.new(symbol.name)
        return CExpr(self.symbols[symbol], Type.INT64, span=(symbol.least, symbol.most))

    def _formula(self, op: str, a: CExpr, b: CExpr) -> CExpr:
        expr = OPERATIONS[op](Type.INT64, a, b)
        if len(expr.text) <= _SHORT_FORMULA:
            return expr
        words, formulas, named = set(re.findall(r"\w+", expr.text)), self.formulas, self._named
        for binding in self._bindings.values():
            if any(each.text in words for each in (binding.expr, *binding.named.values())):
                formulas, named = binding.formulas, binding.named
        if expr.text not in named:
            named[expr.text] = CExpr(self._names.new("size"), expr.type, span=expr.span)
            formulas.append(f"const {spell(expr.type)} {named[expr.text].text} = {expr.text};")
        return named[expr.text]

    def _expr(self, value: Value) -> CExpr:
        match value:
            case Name(name):
                return self._exprs[name]
            case RunTime(size):
                return self._size(size)
            case Literal(_, type, lanes):
                exprs = [constant(number, type) for number in lane_values(value)]
                return exprs[0] if lanes == 1 else _pack(type, exprs)
            case Load(address, lanes, None):
                return self._access(address, lanes)
            case Load(address, lanes, mask) if mask is not None:
                is_plain = lanes == 1 and value.type not in FROM_FLOAT
                zero = constant(0, value.type).text if is_plain else f"{spell(value.type, lanes)}{{}}"
                text = f"{self._expr(mask).at(c.OR)} ? {self._access(address, lanes).text} : {zero}"
                return CExpr(text, value.type, c.SELECT)
            case Shuffle(first, _, (pick,)):
                return CExpr(f"{self._expr(first).at(c.ATOM)}.at[{pick}]", value.type)
            case Operation("pack", operands, type):
                return _pack(type, [self._expr(operand) for operand in operands])
            case Operation("broadcast", (operand,), type, lanes):
                scalar = self._expr(operand)
                # The condition of a choice between vectors stays a scalar.
                return scalar if type is Type.BOOL else _pack(type, [scalar] * lanes)
            case Operation(op, operands, type, lanes) if lanes == 1 or op == "select":
                return OPERATIONS[op](type, *map(self._expr, operands))
        raise CompilerBug("a GPU only moves vectors, and computes with scalars")


def _pack(type: Type, exprs: list[CExpr]) -> CExpr:
    texts = [expr.to(type).text for expr in exprs]
    lanes = ", ".join(texts) if sum(map(len, texts)) <= _SHORT else "\n" + ",\n".join(texts)
    return CExpr(spell(type, len(exprs)) + "{{" + lanes + "}}", type)


def _atomic(cell: CExpr, op: str, x: CExpr) -> str:
    word = Type.UINT64 if x.type.bits == 64 else Type.UINT32
    if op == "+" and x.type is Type.INT64:
        return f"atomicAdd(({C_TYPES[word]} *)&{cell.text}, {x.to(word).text})"
    if op == "+" or (op in ("min", "max") and x.type.is_integer):
        return f"atomic{'Add' if op == '+' else op.title()}(&{cell.text}, {x.text})"
    type, combined = C_TYPES[x.type], OPERATIONS[op](x.type, CExpr("a", x.type), CExpr("b", x.type))
    combine = f"[]({type} a, {type} b) {{ return {combined.text}; }}"
    return f"atomic_update<{C_TYPES[word]}>(&{cell.text}, {x.text}, {combine})"
