"""What is known at one point of a def: its sizes and tensors, and what a call must still check."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from tcdsl.arith.facts import Facts
from tcdsl.check.every_turn import in_every_turn
from tcdsl.check.storage import Storage
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Const, Def, Expr, Index, Reduction, Requirement, Var, substitute, variables
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.parser.text import MAX_RANK, rank_too_high
from tcdsl.support.errors import Caution, SourceError, SourceWarning, Span, render

Callees = Callable[[str, Type], Def]  # a def of the file, with a type for its `num`


@dataclass
class ScopeEntry:
    """A tensor or run-time scalar that has a type and a shape: an input, or one declared or written."""

    name: str
    type: Type
    shape: tuple[Expr, ...]
    span: Span | None
    is_input: bool = False
    declared: bool = False
    written: bool = False
    inlined: bool = False  # a callee gave it its type and shape, which its statements alone may not
    depth: int = 0  # the loops around its declaration or first statement; it is a local of the innermost


@dataclass(frozen=True)
class OpenLoop:
    """A loop around the point that is being checked."""

    node: syntax.Loop
    index: Index
    written: Collection[str]  # anywhere in its body


@dataclass
class Scope:
    file: syntax.File
    num: Type | None  # None if no input has that type
    storage: Storage
    statics: set[str]
    outputs: tuple[str, ...]
    rewritten: set[str]  # the tensors that several statements write
    callees: Callees
    called: Collection[str]  # the defs that its expressions may call
    leading_index: str  # the name of the index that `...` stands for, which the def uses for nothing else
    tensors: dict[str, ScopeEntry] = field(default_factory=dict)
    sizes: dict[str, Expr] = field(default_factory=dict)  # static scalars too
    open_sizes: set[str] = field(default_factory=set)  # only declared so far: a first write will bind them
    input_sizes: set[str] = field(default_factory=set)
    positive: set[str] = field(default_factory=set)
    requirements: dict[Expr, Requirement] = field(default_factory=dict)
    warnings: list[Caution] = field(default_factory=list)
    retyped: bool = False  # a tensor's type has grown since its first statement
    loops: list[OpenLoop] = field(default_factory=list)  # the outermost first
    ended: dict[str, syntax.Loop] = field(default_factory=dict)  # the locals of loops that are over

    @property
    def facts(self) -> Facts:
        return Facts(self.input_sizes, self.positive)

    @property
    def turns(self) -> dict[str, Index]:
        """The variables of the loops around this point."""
        return {loop.index.name: loop.index for loop in self.loops}

    def facts_over(self, indices: Sequence[Index]) -> Facts:
        return self.facts.over([*self.turns.values(), *indices])

    def error(self, node: syntax.Node, message: str, hint: str | None = None) -> SourceError:
        return SourceError(message, self.file.span(node), hint=hint)

    def warn(self, message: str, span: Span | None, hint: str, kind: type[SourceWarning] = SourceWarning) -> None:
        if (caution := (kind.__name__, render(message, span, hint=hint))) not in self.warnings:
            self.warnings.append(caution)

    def describe(self, name: str) -> str | None:
        """What `name` is, or None if it is free."""
        if name in self.statics or (name in self.tensors and self.tensors[name].is_input):
            return "an input"
        if name in self.outputs:
            return "an output"
        if name in self.tensors:
            return "a tensor"
        if name in self.turns:
            return "a loop's variable"
        return "a size" if name in self.sizes or name in self.open_sizes else None

    def claim(self, name: syntax.Name, role: str) -> None:
        if meaning := self.describe(name.name):
            raise self.error(name, f"{name.name} is already {meaning}", f"give this {role} another name")

    def bind_type(self, type: Type, node: syntax.Node) -> Type:
        if not type.is_generic:
            return type
        if self.num is None:
            which = "that type" if type is Type.NUM else "the type num"
            raise self.error(node, f"{type.value} has no meaning here: no input has {which}", "name a type, like float")
        return type.given(self.num)

    def check_rank(self, name: syntax.Name, rank: int) -> None:
        if rank > MAX_RANK:
            raise rank_too_high(name.name, rank, self.file.span(name))

    def writable(self, target: syntax.Name) -> ScopeEntry | None:
        """The tensor that a statement is about to write, if it is declared or already written."""
        name = target.name
        match self.describe(name):
            case "an input":
                hint = f"write a tensor with another name, such as {name}_new"
                raise self.error(target, f"{name} is an input, and inputs are never written", hint)
            case "a size" | "a loop's variable" as meaning:
                raise self.error(target, f"{name} is {meaning}, so it cannot be written", "use another name")
            case "an output" if self.loops and name not in self.tensors:
                message = f"the output {name} is first written in a loop, so it would not outlast the turn"
                hint = f"declare it with its sizes, as in -> (float(N, M) {name}), or write it before the loop"
                raise self.error(target, message, hint)
        return self.tensors.get(name)

    def add(self, entry: ScopeEntry) -> ScopeEntry:
        self._refuse_turns(entry.name, entry.shape, entry.span)
        entry.depth = len(self.loops)
        self.tensors[entry.name] = entry
        return entry

    def _refuse_turns(self, name: str, shape: Sequence[Expr], span: Span | None) -> None:
        for axis, dim in enumerate(shape if self.loops else ()):
            for turn in filter(self.turns.__contains__, variables(dim)):
                raise SourceError(
                    f"the shape of {name} cannot depend on the loop's variable {turn}",
                    span,
                    f"dimension {axis} would be {brief(dim)}",
                    f"declare {name} with sizes that fit every turn, and write the part that this turn needs",
                )

    def is_carried(self, entry: ScopeEntry) -> bool:
        return entry.depth < len(self.loops)

    def has_value(self, entry: ScopeEntry) -> bool:
        """Whether it may be read. One that a loop carries starts as zeros."""
        return entry.is_input or entry.written or self.is_carried(entry)

    def refuse_local(self, name: syntax.Name) -> None:
        """Raise if `name`, which has no value here, is a local of a loop that is over or that writes it later."""
        text = name.name
        for loop in self.loops[::-1] if text not in self.tensors else ():
            if text in loop.written:
                raise SourceError(
                    f"{text} is read before it is written",
                    self.file.span(name),
                    f"{text} is local to the loop over {loop.index.name}, so it is new in each turn",
                    f"to carry {text} from one turn to the next, declare or write it before the loop",
                )
        if text not in self.tensors and (node := self.ended.get(text)):
            raise SourceError(
                f"{text} is unknown after the loop over {node.variable.name}",
                self.file.span(name),
                f"it is local to that loop, which starts on line {self.file.span(node).line}",
                f"to keep {text}, declare or write it before the loop",
            )

    def stored_as(self, name: str) -> str:
        """The name under which `storage` knows a tensor: two loops may each have a local of one name."""
        depth = self.tensors[name].depth if name in self.tensors else len(self.loops)
        return f"{name}@{self.loops[depth - 1].node.start}" if depth else name

    def record(self, name: str, value: Expr, reduction: Reduction | None) -> None:
        self.storage.record(self.stored_as(name), value, reduction)

    def type_of(self, name: str) -> Type:
        return self.storage.type_of(self.stored_as(name))

    def retype(self, entry: ScopeEntry) -> None:
        type = self.type_of(entry.name)
        self.retyped |= type is not entry.type
        entry.type = type

    def require(self, condition: Expr, message: str, hint: str | None, span: Span | None) -> None:
        if condition in self.requirements or self.proves(condition):
            return
        always = in_every_turn(condition, list(self.turns.values()), self.facts)
        if always is None:
            raise SourceError(message, span, f"nothing shows that {brief(condition)} in every turn", hint)
        self.requirements.setdefault(always, Requirement(always, message, hint, span))

    def require_positive(self, value: Expr, reason: str, span: Span | None) -> None:
        condition = build.binary(">", value, build.ZERO)
        text = brief(value)
        self.require(condition, f"{text} must be positive, as it {reason}", f"make {text} 1 or more", span)
        if isinstance(value, Var) and value.name not in self.turns:
            self.positive.add(value.name)

    def proves(self, condition: Expr) -> bool:
        return bool(condition.value) if isinstance(condition, Const) else self.facts_over(()).proves(condition)

    def open_in(self, *roots: Expr) -> list[str]:
        return [name for name in variables(*roots) if name in self.open_sizes] if self.open_sizes else []

    def refuse_open(self, span: Span, *roots: Expr) -> None:
        for name in self.open_in(*roots):
            raise SourceError(
                f"nothing gives the size {name} a value before it is needed here",
                span,
                hint=f"use {name} as a dimension of an input, or pass it: int {name}",
            )

    def agree(self, entry: ScopeEntry, extents: Sequence[Expr], span: Span) -> None:
        """Give `entry` these extents: they bind its open sizes, and must equal its other dims."""
        self.refuse_open(span, *extents)
        self._refuse_turns(entry.name, extents, span)
        for dim, extent in zip(entry.shape, extents, strict=True):
            if isinstance(dim, Var) and dim.name in self.open_sizes:
                self.open_sizes.remove(dim.name)
                self.sizes[dim.name] = extent
                for other in self.tensors.values():
                    other.shape = tuple(substitute(size, {dim.name: extent}) for size in other.shape)
        self.refuse_open(span, *entry.shape)
        for axis, (dim, extent) in enumerate(zip(entry.shape, extents, strict=True)):
            if dim is not extent:
                self.require(
                    build.binary("==", dim, extent),
                    f"dimension {axis} of {entry.name} is {brief(dim)}, but {brief(extent)} is written to it",
                    "the two must be equal",
                    span,
                )
