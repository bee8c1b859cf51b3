"""A loop kernel as text for people: `kernel.emit("loops")`.

kernel scale(float32[64] X, float32[64] Y):
  for i in 0:64 step 16:
    Y[i : 16] = X[i : 16] * 2.0

`X[i : 16]` is 16 lanes from element `i`, `X[i : 16 if m]` is masked, and `x16(a)` is `a` in 16 lanes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.inline_lets import fold_lets
from tcdsl.ir.loops.nodes import Address, Block, Buffer, Literal, LoopKernel, Space, Value

_SELECT, _OR, _AND, _COMPARISON, _SUM, _PRODUCT, _UNARY, _ATOM = range(8)
_INFIX = {
    "or": _OR,
    "and": _AND,
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), _COMPARISON),
    **dict.fromkeys("+-", _SUM),
    **dict.fromkeys("*/%", _PRODUCT),
}


def print_loops(kernel: LoopKernel) -> str:
    printer = _Printer()
    body = list(printer.block(fold_lets(kernel.body), "  "))
    lines = [f"kernel {_name(kernel.name)}({', '.join(map(_declaration, kernel.arguments))}):"]
    lines += [f"  {x.space.value} {_declaration(x)} at byte {x.position}" for x in printer.scratch]
    return "\n".join(lines + body) + "\n"


def _name(text: str) -> str:
    return text if re.fullmatch(r"\w[\w.']*", text) else json.dumps(text)


def _declaration(buffer: Buffer) -> str:
    return f"{buffer.type.value}[{buffer.size}] {_name(buffer.name)}"


def _literal(literal: Literal) -> str:
    def number(x: float) -> str:
        return repr(float(x)) if literal.type.is_float else str(int(x))

    if isinstance(literal.value, tuple):
        return f"<{' '.join(map(number, literal.value))}>"
    if literal.type.is_float or literal.type.is_integer:
        return number(literal.value)
    return "true" if literal.value else "false"


class _Printer:
    def __init__(self) -> None:
        self.scratch: dict[Buffer, None] = {}  # in order of first use

    def block(self, block: Block, indent: str) -> Iterator[str]:
        deeper = indent + "  "
        if not block:
            yield f"{indent}pass"
        for instruction in block:
            match instruction:
                case loops.Let(name, value):
                    yield f"{indent}let {_name(name.name)} = {self.value(value)}"
                case loops.Declare(name, value):
                    type = name.type.value + (f"x{name.lanes}" if name.lanes > 1 else "")
                    yield f"{indent}{type} {_name(name.name)} = {self.value(value)}"
                case loops.Assign(name, value):
                    yield f"{indent}{_name(name.name)} = {self.value(value)}"
                case loops.Store(address, value, mask):
                    yield f"{indent}{self.access(address, value.lanes, mask)} = {self.value(value)}"
                case loops.Clear(address, count):
                    yield f"{indent}clear {self.value(count)} from {self.access(address, 1, None)}"
                case loops.Prefetch(address, write):
                    yield f"{indent}prefetch {self.access(address, 1, None)}{' to write' * write}"
                case loops.For(variable, start, stop, step, body):
                    span = f"{self.value(start, _SUM)}:{self.value(stop, _SUM)}" + f" step {step}" * (step > 1)
                    yield f"{indent}for {_name(variable.name)} in {span}:"
                    yield from self.block(body, deeper)
                case loops.Bind(turn, value):
                    yield f"{indent}turn {_name(turn.name)} = {self.value(value)}"
                case loops.If(condition, then, otherwise):
                    yield f"{indent}if {self.value(condition)}:"
                    yield from self.block(then, deeper)
                    if otherwise:
                        yield f"{indent}else:"
                        yield from self.block(otherwise, deeper)
                case loops.Parallel(variable, chunks, setup, body):
                    yield f"{indent}parallel {_name(variable.name)} in 0:{chunks}:"
                    if setup:
                        yield f"{deeper}once per worker:"
                        yield from self.block(setup, deeper + "  ")
                    yield from self.block(body, deeper)
                case loops.Fail(site, details):
                    yield f"{indent}fail {site} ({self.values(details)})"
                case loops.Section(title, body):
                    yield f"{indent}section {json.dumps(title)}:"
                    yield from self.block(body, deeper)
                case loops.Launch(number, blocks, thread, threads, body):
                    yield f"{indent}launch {_name(number.name)} in 0:{blocks}, {_name(thread.name)} in 0:{threads}:"
                    yield from self.block(body, deeper)
                case loops.HostLoop(turn, is_reversed, body):
                    yield f"{indent}on the host, for {_name(turn.name)} in {turn.range.text(is_reversed)}:"
                    yield from self.block(body, deeper)
                case loops.Barrier(is_for_a_warp):
                    yield f"{indent}{'warp ' * is_for_a_warp}barrier"
                case loops.Exchange(name, value, distance):
                    yield f"{indent}let {_name(name.name)} = exchange({self.value(value)}, {distance})"
                case loops.Atomic(address, op, value):
                    yield f"{indent}atomic {self.access(address, 1, None)} {op}= {self.value(value)}"
                case loops.Vote(name, value):
                    yield f"{indent}let {_name(name.name)} = vote({self.value(value)})"
                case loops.StartCopy(target, source, lanes, mask):
                    yield f"{indent}start {self.access(target, lanes, None)} = {self.access(source, lanes, mask)}"
                case loops.CommitCopies():
                    yield f"{indent}commit copies"
                case loops.AwaitCopies(pending):
                    yield f"{indent}await copies but {pending}"
                case loops.LoadMatrices(name, address, is_transposed):
                    matrices = f"{'transposed_' * is_transposed}matrices({self.access(address, 1, None)})"
                    yield f"{indent}let {_name(name.name)} = {matrices}"
                case loops.MultiplyMatrices(total, a, b, type):
                    yield f"{indent}{_name(total.name)} += {type.value}_product({self.value(a)}, {self.value(b)})"

    def access(self, address: Address, lanes: int, mask: Value | None) -> str:
        if address.buffer.space is not Space.ARGUMENT:
            self.scratch[address.buffer] = None
        offset, displacement = address.offset, address.displacement
        if isinstance(offset, Literal) and not isinstance(offset.value, tuple):
            text = str(int(offset.value) + displacement)
        else:
            text = self.value(offset, _SUM) + f" + {displacement}".replace(" + -", " - ") * bool(displacement)
        if lanes > 1:
            text = f"{text} : {lanes}" if offset.lanes == 1 else f"each {text}"
        if mask is not None:
            text += f" if {self.value(mask)}"
        return f"{_name(address.buffer.name)}[{text}]"

    def values(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.value, values))

    def value(self, value: Value, least: int = _SELECT) -> str:
        text, precedence = self.formula(value)
        return text if precedence >= least else f"({text})"

    def formula(self, value: Value) -> tuple[str, int]:
        match value:
            case Literal():
                return _literal(value), _ATOM
            case loops.RunTime(size):
                return str(size), _SUM
            case loops.Name(name):
                return _name(name), _ATOM
            case loops.Load(address, lanes, mask):
                return self.access(address, lanes, mask), _ATOM
            case loops.Shuffle(first, second, picks):
                sources = (first,) if max(picks) < first.lanes else (first, second)
                order = " ".join("_" if pick < 0 else str(pick) for pick in picks)
                return f"shuffle({self.values(sources)}, <{order}>)", _ATOM
            case loops.Operation(op, (a, b)) if op in _INFIX:
                level = _INFIX[op]
                return f"{self.value(a, level + (level == _COMPARISON))} {op} {self.value(b, level + 1)}", level
            case loops.Operation("neg" | "not" as op, (a,)):
                return f"{'-' if op == 'neg' else '!'}{self.value(a, _ATOM)}", _UNARY
            case loops.Operation("select", (condition, a, b)):
                return f"{self.value(condition, _OR)} ? {self.value(a, _OR)} : {self.value(b)}", _SELECT
            case loops.Operation(op, operands, type, lanes):
                function = {"cast": type.value, "broadcast": f"x{lanes}"}.get(op, op)
                return f"{function}({self.values(operands)})", _ATOM
