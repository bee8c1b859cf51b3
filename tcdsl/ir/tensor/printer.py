"""IR to .tc text that a person might have written, and that parses back to the same IR.

print_expr(binary("*", binary("+", Var("i"), const(1)), Var("N")))   ->  "(i + 1)*N"
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.leading import ELLIPSIS, LEADING, ellipsis_index, has_leading, with_leading
from tcdsl.ir.tensor.nodes import (
    COMPARISONS,
    Binary,
    Body,
    Call,
    Cast,
    Const,
    Def,
    Expr,
    Index,
    Loop,
    Padded,
    Parameter,
    Read,
    Select,
    Statement,
    Tensor,
    Unary,
    Var,
    statements_in,
    walk,
)
from tcdsl.ir.tensor.renaming import expressions_in, names_in, rename_def, unused_name
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

WIDTH = 100
_LONGEST_REPEATED = 36  # characters; a longer subexpression that is used twice gets a name
_LONGEST_SIZE = 8  # characters; a longer size of an input is written as `X.0`
_DEEPEST = 12  # brackets; a deeper subexpression gets a name

_TYPE_NAMES = {
    Type.FLOAT16: "half",
    Type.FLOAT32: "float",
    Type.FLOAT64: "double",
    Type.INT32: "int",
    Type.INDEX: "int64",
    Type.REAL: "double",
    Type.COMPLEX: "complex128",
}


class _Level(IntEnum):
    """How tightly a piece of text binds."""

    SELECT = 0
    OR = 1
    AND = 2
    COMPARISON = 3
    BIT_OR = 4
    BIT_XOR = 5
    BIT_AND = 6
    SHIFT = 7
    SUM = 8
    PRODUCT = 9
    UNARY = 10
    PADDED = 11
    ATOM = 12


_LEVELS = {
    "||": _Level.OR,
    "&&": _Level.AND,
    **dict.fromkeys(COMPARISONS, _Level.COMPARISON),
    "|": _Level.BIT_OR,
    "^": _Level.BIT_XOR,
    "&": _Level.BIT_AND,
    **dict.fromkeys(("<<", ">>"), _Level.SHIFT),
    **dict.fromkeys("+-", _Level.SUM),
    **dict.fromkeys("*/%", _Level.PRODUCT),
}


@dataclass(frozen=True)
class _Text:
    text: str
    level: _Level = _Level.ATOM
    depth: int = 0  # at least the nesting of its brackets

    def at(self, level: int) -> _Text:
        """In brackets, unless it binds as tightly as `level`."""
        return self if self.level >= level else _Text(f"({self.text})", _Level.ATOM, self.depth + 1)


def _join(level: _Level, *parts: _Text | str) -> _Text:
    depth = max((part.depth for part in parts if isinstance(part, _Text)), default=0)
    return _Text("".join(part if isinstance(part, str) else part.text for part in parts), level, depth)


def _applied(name: str, arguments: Sequence[_Text]) -> _Text:
    depth = max((argument.depth for argument in arguments), default=0)
    return _Text(f"{name}({', '.join(argument.text for argument in arguments)})", _Level.ATOM, depth + 1)


@dataclass(frozen=True)
class _Context:
    """What the enclosing def means for the text of a statement."""

    taken: Collection[str] = ()
    written: Collection[str] = ()  # of rank 0 they are read as `T()`, unlike scalar inputs
    dims: Mapping[Expr, str] = field(default_factory=dict)  # short names, such as `X.0`, for long sizes
    indent: str = ""
    leading: Collection[str] = ()  # the tensors that are written with `...`


class _Printer:
    """The texts of some expressions, and the lets that they need."""

    def __init__(self, roots: Sequence[Expr], let_names: Iterator[str] | None, context: _Context):
        self.lets: list[str] = []
        self._written = context.written
        self._texts: dict[Expr, _Text] = {}
        nodes = list(walk(*roots))
        uses = Counter([*roots, *(operand for node in nodes for operand in node.operands)])
        uses.subtract(node.left.operands[1] for node in nodes if isinstance(node, Binary) and _chains(node))
        for node in nodes:
            text = _Text(context.dims[node]) if node in context.dims else self._print(node)
            repeated = uses[node] > 1 and len(text.text) > _LONGEST_REPEATED and node.operands
            if let_names and (repeated or text.depth > _DEEPEST):
                name = next(let_names)
                self.lets.append(f"{name} = {text.text}")
                text = _Text(name)
            self._texts[node] = text
            # Otherwise a long sum would keep the text of each of its prefixes.
            if node.operands and node.type.is_float and uses[node.operands[0]] == 1:
                first = node.operands[0]
                if first.type.is_float and isinstance(node, Binary):
                    del self._texts[first]

    def text(self, node: Expr, level: _Level = _Level.SELECT) -> str:
        return self._texts[node].at(level).text

    def _print(self, node: Expr) -> _Text:
        operands = [self._texts[operand] for operand in node.operands]
        match node:
            case Const(value, type):
                literal = _Text(_literal(value), _Level.UNARY if str(value)[0] == "-" else _Level.ATOM)
                return literal if type.is_weak or type is Type.BOOL else _applied(type_name(type), [literal])
            case Var(name):
                return _Text(name)
            case Read(tensor):
                return _applied(tensor, operands) if operands or tensor in self._written else _Text(tensor)
            case Padded(tensor, _, _, default):
                plain = operands[-1].text.removeprefix("-").isidentifier() or (
                    isinstance(default, Const) and "(" not in operands[-1].text
                )
                padding = operands[-1] if plain else operands[-1].at(_Level.ATOM + 1)
                # The brackets are not needed, but `X(i) ?? 0 * W(k)` misleads.
                return _join(_Level.SELECT, _applied(tensor, operands[:-1]), " ?? ", padding)
            case Cast(_, type):
                return _applied(type_name(type), operands)
            case Call("complex", (Const(0, Type.REAL) as zero, Const(value, Type.REAL))) if (
                zero.has_no_bits_set and repr(value)[0].isdigit()
            ):
                return _Text(_literal(value * 1j))
            case Call(function):
                return _applied(function, operands)
            case Unary(op):
                return _join(_Level.UNARY, op, operands[0].at(_Level.PADDED))
            case Binary():
                return self._print_binary(node, *operands)
            case Select():
                condition, then = operands[0].at(_Level.OR), operands[1].at(_Level.OR)
                return _join(_Level.SELECT, condition, " ? ", then, " : ", operands[2])
        raise CompilerBug(f"cannot print a {node.__class__.__name__}")

    def _print_binary(self, node: Binary, left: _Text, right: _Text) -> _Text:
        if _chains(node) and left.level is right.level is _Level.COMPARISON:
            assert isinstance(node.right, Binary)
            last = self._texts[node.right.right].at(_Level.SUM)
            return _join(_Level.COMPARISON, left, f" {node.right.op} ", last)
        level = _LEVELS[node.op]
        if level is _Level.COMPARISON:  # C would read `i & 1 == 0` otherwise, and so do its programmers
            left, right = left.at(_Level.SUM), right.at(_Level.SUM)
        left, right = left.at(level), right.at(level + 1)
        tight = node.op == "*" and node.type is Type.INDEX and not _is_quotient(node.left)
        return _join(level, left, node.op if tight else f" {node.op} ", right)


def _is_quotient(node: Expr) -> bool:
    return isinstance(node, Binary) and node.op in "/%"


def _chains(node: Binary) -> bool:
    return node.op == "&&" and continues(node.left, node.right)


def _literal(value: bool | int | float | complex) -> str:
    return str(value).lower().strip("()")


def type_name(type: Type) -> str:
    return _TYPE_NAMES.get(type, type.value)


def _names_in(roots: Iterable[Expr]) -> set[str]:
    nodes = [node for node in walk(*roots) if isinstance(node, Var | Read | Padded)]
    return {node.name if isinstance(node, Var) else node.tensor for node in nodes}


def _let_names(*taken: Collection[str]) -> Iterator[str]:
    names = (f"t{number}" for number in itertools.count(1))
    return (name for name in names if not any(name in group for group in taken))


def print_expr(expr: Expr) -> str:
    """One line, which ends in `where` and lets if it would otherwise repeat much or nest deeply."""
    [text], lets = print_together([expr])
    return text + (f" where {', '.join(lets)}" if lets else "")


def print_together(roots: Sequence[Expr]) -> tuple[list[str], list[str]]:
    """The text of each expression, and the lets that they share."""
    printer = _Printer(roots, _let_names(_names_in(roots)), _Context())
    return [printer.text(root) for root in roots], printer.lets


def print_statement(statement: Statement) -> str:
    """One statement with all of its ranges, wrapped if it is long."""
    return _print_statement(statement, (), _Context())


def _print_statement(statement: Statement, implied: Collection[Index], context: _Context) -> str:
    indent = context.indent
    if context.leading and (ellipsis := ellipsis_index(statement, context.leading)):
        implied = [*implied, ellipsis]
        context = replace(context, dims={**context.dims, Var(ellipsis.name): ELLIPSIS})
    ranges = [index for index in statement.indices if index not in implied]
    bounds = [bound for index in ranges for bound in (index.start, index.stop)]
    roots = [*statement.subscripts, *bounds, *statement.guards, statement.value]
    own = _names_in(roots) | {statement.target, *(index.name for index in statement.indices)}
    printer = _Printer(roots, _let_names(own, context.taken), context)
    operator = f"{statement.reduction.value if statement.reduction else ''}={'!' if statement.reset else ''}"
    subscripts = ", ".join(map(printer.text, statement.subscripts))
    head = f"{indent}{statement.target}({subscripts}) {operator} {printer.text(statement.value)}"
    clauses = printer.lets + [
        f"{index.name} in {printer.text(index.start, _Level.SUM)}:{printer.text(index.stop, _Level.SUM)}"
        for index in ranges
    ]
    clauses += [f"if {printer.text(guard)}" for guard in statement.guards]
    if not clauses:
        return _wrap(head, indent + "    ")
    where = f"where {', '.join(clauses)}"
    if len(head) + len(where) < WIDTH:
        return f"{head} {where}"
    return f"{_wrap(head, indent + '    ')}\n{_wrap(f'{indent}  {where}', indent + '        ')}"


# Where a line may break, best first.
_BREAK = re.compile(r"[()]|(?<=,) | (?=(?:[?:+\-*/&|^]|&&|\|\|) )")
_BREAK_COSTS = {"?": 1, ":": 1, "|": 2, "^": 3, "&": 3, "+": 4, "-": 4, "*": 5, "/": 5}


def _wrap(text: str, indent: str) -> str:
    """Break long lines at the loosest operator or comma within reach."""
    breaks, depth = [], 0
    for match in _BREAK.finditer(text):
        if match[0] == " ":
            at = match.start()
            breaks.append((at, depth, 0 if text[at - 1] == "," else _BREAK_COSTS[text[at + 1]]))
        else:
            depth += 1 if match[0] == "(" else -1
    lines, start, first, room = [], 0, 0, WIDTH
    while len(text) - start > room and first < len(breaks):
        last = first + 1
        while last < len(breaks) and breaks[last][0] - start <= room:
            last += 1
        late = [n for n in range(first, last) if breaks[n][0] - start > room // 4] or [last - 1]
        best = min(reversed(late), key=lambda n: breaks[n][1:])
        lines.append(text[start : breaks[best][0]])
        start, first, room = breaks[best][0] + 1, best + 1, WIDTH - len(indent)
    return f"\n{indent}".join([*lines, text[start:]])


def _print_declaration(tensor: Tensor | Parameter, context: _Context) -> str:
    if isinstance(tensor, Parameter) and not tensor.shape:
        default = "" if tensor.default is None else f" = {_literal(tensor.default)}"
        return f"{type_name(tensor.type)} {tensor.name}{default}"
    printer = _Printer(tensor.shape, None, _Context(dims={LEADING: context.dims[LEADING]}))
    dims = [*map(printer.text, tensor.shape)]
    if tensor.name in context.leading:
        dims[0] = ELLIPSIS
    return f"{type_name(tensor.type)}({', '.join(dims)}) {tensor.name}"


def _implied_ranges(statement: Statement, tensor: Tensor) -> set[Index]:
    """The ranges that a declaration gives to the bare left indices of its first statement."""
    counts = Counter(statement.subscripts)
    return {
        Index(subscript.name, Const(0, Type.INDEX), size)
        for subscript, size in zip(statement.subscripts, tensor.shape, strict=True)
        if isinstance(subscript, Var) and counts[subscript] == 1 and size is not LEADING
    }


def with_builtins_visible(definition: Def) -> Def:
    """A name that hides a builtin in use, as one from a called def or a derivative may be, gains `_`."""
    nodes, taken = list(walk(*expressions_in(definition))), names_in(definition)
    called = {node.function for node in nodes if isinstance(node, Call)}
    cast_to = {type_name(node.type) for node in nodes if isinstance(node, Cast | Const)}  # complex64 is no keyword
    return rename_def(definition, {name: unused_name(name, taken) for name in taken & (called | cast_to)})


def print_def(definition: Def) -> str:
    tensors = definition.tensors
    shaped: list[Tensor | Parameter] = [*definition.parameters, *tensors.values()]
    taken = {tensor.name for tensor in shaped} | _names_in(size for t in shaped for size in t.shape)
    dims = {
        size: f"{parameter.name}.{axis}"
        for parameter in reversed(definition.parameters)
        for axis, size in enumerate(parameter.shape)
        if size.operands and len(print_expr(size)) > _LONGEST_SIZE
    }
    # A transform may have put a dimension before `...`, which is then printed as a size like any other.
    first = next((p for p in definition.parameters if LEADING in walk(*p.shape)), None)
    leading = with_leading(shaped) if first and has_leading(first.shape) else set()
    dims[LEADING] = f"{first.name}.0" if first and leading else unused_name("LEADING", taken, _index_names(definition))
    context = _Context(taken, tensors, dims, "  ", leading)
    inputs = ", ".join(_print_declaration(parameter, context) for parameter in definition.parameters)
    outputs = ", ".join(
        _print_declaration(tensors[name], context) if tensors[name].declared else name for name in definition.outputs
    )
    head, results = f"def {definition.name}({inputs})", f"-> ({outputs}) {{"
    lines = [f"{head} {results}"]
    if len(lines[0]) > WIDTH:
        lines = [_wrap(head, "        "), _wrap(f"    {results}", "        ")]
    local = {name for loop in loops_in(definition.body) for name in loop.locals}
    own = [name for name in tensors if name not in local and name not in definition.outputs]
    lines += _print_body(definition.body, own, tensors, set(), context)
    return "\n".join([*lines, "}\n"])


def _index_names(definition: Def) -> set[str]:
    turns = [loop.index for loop in loops_in(definition.body)]
    return {index.name for indices in (turns, *(each.indices for each in definition.statements)) for index in indices}


def _print_body(
    body: Body, own: Iterable[str], tensors: Mapping[str, Tensor], written: set[str], context: _Context
) -> Iterator[str]:
    """`own` are the tensors to declare here. `written` gathers the targets so far."""
    undeclared = {name for name in own if tensors[name].declared}
    for item in body:
        for statement in statements_in([item]):
            if statement.target in undeclared:
                undeclared.remove(statement.target)
                yield f"{context.indent}{_print_declaration(tensors[statement.target], context)}"
        if isinstance(item, Loop):
            yield f"{context.indent}{print_loop_head(item, context.dims)} {{"
            inside = replace(context, taken={*context.taken, item.index.name}, indent=context.indent + "  ")
            yield from _print_body(item.body, item.locals, tensors, written, inside)
            yield f"{context.indent}}}"
        else:
            tensor = tensors[item.target]
            implied = _implied_ranges(item, tensor) if tensor.declared and tensor.name not in written else ()
            written.add(tensor.name)
            yield _print_statement(item, implied, context)


def print_loop_head(loop: Loop, dims: Mapping[Expr, str] | None = None) -> str:
    bounds = loop.index.start, loop.index.stop
    printer = _Printer(bounds, None, _Context(dims=dims or {}))
    turns = ":".join(printer.text(bound, _Level.SUM) for bound in bounds)
    return f"for {loop.index.name} in {f'reversed({turns})' if loop.is_reversed else turns}"


def continues(before: Expr, after: Expr) -> bool:
    """Whether two comparisons read as one chain, such as `a <= b < c`."""
    match before, after:
        case Binary("<" | "<=", _, middle), Binary("<" | "<=", start):
            return middle is start
        case Binary(">" | ">=", _, middle), Binary(">" | ">=", start):
            return middle is start
    return False
