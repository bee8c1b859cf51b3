"""The tensor IR: expressions, guarded comprehensions, loops and defs.

Expressions are interned: equal ones are one object, so `is`, `==` and hashing take constant time and
a tree is really a DAG. For that reason positions live in `Statement.spans`, not in the nodes.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, TypeAlias

from tcdsl.ir.types import Type
from tcdsl.support.errors import Span

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        # repr tells 0.0 from -0.0 and 1 from 1.0, and makes NaN equal to itself.
        key = (cls, repr(fields[0]), fields[1]) if cls is Const else (cls, *fields)
        node = _interned.get(key)
        if node is None:
            node = super().__call__(*fields)
            object.__setattr__(node, "fields", fields)
            object.__setattr__(node, "operands", _expressions_in(fields))
            with _interning:
                node = _interned.setdefault(key, node)
        return node


def _expressions_in(fields: Sequence[Any]) -> tuple[Expr, ...]:
    found: tuple[Expr, ...] = ()
    for value in fields:
        if isinstance(value, tuple):
            found += value
        elif isinstance(value, Expr):
            found += (value,)
    return found


class Expr(metaclass=_Interned):
    """An expression. Fields are given by position; `build.py` works out the types."""

    type: Type
    fields: tuple[Any, ...]
    operands: tuple[Expr, ...]  # the expressions among its fields, in order

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        """The same node, type included, over other operands. A read may get more or fewer subscripts."""
        new = tuple(operands)
        if new == self.operands:
            return self
        fields, rest = [], iter(new)
        for value in self.fields:
            if isinstance(value, tuple):
                value = tuple(itertools.islice(rest, len(value) + len(new) - len(self.operands)))
            elif isinstance(value, Expr):
                value = next(rest)
            fields.append(value)
        return type(self)(*fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: bool | int | float
    type: Type

    @property
    def has_no_bits_set(self) -> bool:
        """Whether it is 0 and not -0.0, and so what a masked load gives."""
        return self.value == 0 and math.copysign(1, self.value) > 0


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """An index, a loop's variable, a size or a static scalar."""

    name: str
    type = Type.INDEX


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """An element of a tensor. A run-time scalar is a tensor of rank 0."""

    tensor: str
    subscripts: tuple[Expr, ...]
    type: Type


@dataclass(frozen=True, eq=False)
class Padded(Expr):
    """`tensor(subscripts) ?? default`. `element` is the tensor's own type."""

    tensor: str
    subscripts: tuple[Expr, ...]
    element: Type
    default: Expr
    type: Type


@dataclass(frozen=True, eq=False)
class Cast(Expr):
    operand: Expr
    type: Type


@dataclass(frozen=True, eq=False)
class Unary(Expr):
    """`op` is `-` or `!`."""

    op: str
    operand: Expr
    type: Type


ARITHMETIC = ("+", "-", "*", "/", "%")
BITWISE = ("&", "|", "^")
SHIFTS = ("<<", ">>")
BIT_OPERATORS = (*BITWISE, *SHIFTS)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}  # a NaN fails both of an order's pair
CONNECTIVES = ("&&", "||")


@dataclass(frozen=True, eq=False)
class Binary(Expr):
    """`op` is one of ARITHMETIC, BIT_OPERATORS, COMPARISONS or the lazy CONNECTIVES."""

    op: str
    left: Expr
    right: Expr
    type: Type


@dataclass(frozen=True, eq=False)
class Select(Expr):
    """The lazy `condition ? then : otherwise`."""

    condition: Expr
    then: Expr
    otherwise: Expr
    type: Type


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """A builtin, by its name in `builtins.py`."""

    function: str
    arguments: tuple[Expr, ...]
    type: Type


def walk(*roots: Expr, into: Callable[[Expr], Sequence[Expr]] | None = None) -> Iterator[Expr]:
    """Each distinct node once, operands first and left to right, without recursion. `into` picks the operands."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for node in pending:
            if node not in seen:
                seen.add(node)
                if operands := into(node) if into else node.operands:
                    stack.append((node, iter(operands)))
                    break
                yield node
        else:
            stack.pop()
            if parent is not None:
                yield parent


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` bottom-up: it sees each node with its operands already rewritten."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        operands = tuple([done[operand] for operand in node.operands])
        done[node] = rule(node if operands == node.operands else node.with_operands(operands))
    return done[root]


def substitute(root: Expr, values: Mapping[str, Expr]) -> Expr:
    """Replace variables by name, all at once."""
    return rewrite(root, lambda node: values.get(node.name, node) if isinstance(node, Var) else node)


def variables(*roots: Expr) -> list[str]:
    """The names of the variables in `roots`, in order of appearance."""
    return [node.name for node in walk(*roots) if isinstance(node, Var)]


def reads(*roots: Expr) -> list[Read | Padded]:
    return [node for node in walk(*roots) if isinstance(node, Read | Padded)]


def divisions(*roots: Expr) -> list[Binary]:
    """The quotients and remainders in `roots`."""
    return [node for node in walk(*roots) if isinstance(node, Binary) and node.op in "/%"]


class Reduction(Enum):
    SUM = "+"
    PRODUCT = "*"
    MIN = "min"
    MAX = "max"
    LOGSUMEXP = "logsumexp"
    ARGMAX = "argmax"
    ARGMIN = "argmin"

    @property
    def gives_index(self) -> bool:
        return self in (Reduction.ARGMAX, Reduction.ARGMIN)

    def identity(self, type: Type) -> Const:
        """What it gives for no terms."""
        if self.gives_index:
            return Const(-1.0 if type.is_float else -1, type)
        if self in (Reduction.SUM, Reduction.PRODUCT):
            value: float = int(self is Reduction.PRODUCT)
        else:
            least, greatest = (float("-inf"), float("inf")) if type.is_float else type.limits
            value = greatest if self is Reduction.MIN else least
        return Const(float(value) if type.is_float else bool(value) if type is Type.BOOL else value, type)


@dataclass(frozen=True)
class Index:
    """`name in start:stop`. The bounds may use indices that come earlier in the statement, and may read tensors."""

    name: str
    start: Expr
    stop: Expr


def in_nesting_order(indices: Iterable[Index]) -> list[Index]:
    """The indices in their order, except that each comes after those in its bounds."""
    own: dict[Expr, Index] = {Var(index.name): index for index in indices}
    nodes = walk(*own, into=lambda node: (own[node].start, own[node].stop) if node in own else node.operands)
    return [own[node] for node in nodes if node in own]


@dataclass(frozen=True)
class Statement:
    """`target(subscripts) reduction value`, at each point of `indices` where all `guards` hold."""

    target: str
    subscripts: tuple[Expr, ...]
    reduction: Reduction | None  # None is `=`
    reset: bool  # the `!`
    indices: tuple[Index, ...]
    guards: tuple[Expr, ...]  # lazy, left to right
    value: Expr
    span: Span | None = field(default=None, compare=False)
    # Where a read, a division or a left subscript first stands in the source.
    spans: Mapping[Expr, Span] = field(default_factory=dict, compare=False, repr=False)
    keeps_rest: bool = False  # the `!` on a tensor that a loop carries: it resets only the elements that it reaches

    @property
    def bounds(self) -> list[Expr]:
        return [bound for index in self.indices for bound in (index.start, index.stop)]

    @property
    def expressions(self) -> list[Expr]:
        return [*self.subscripts, self.value, *self.bounds, *self.guards]

    @property
    def tensors_read(self) -> set[str]:
        return {read.tensor for read in reads(*self.expressions)}

    def map(self, change: Callable[[Expr], Expr]) -> Statement:
        """The statement with `change` applied to each of its `expressions`."""
        return replace(
            self,
            subscripts=tuple(map(change, self.subscripts)),
            indices=tuple(Index(index.name, change(index.start), change(index.stop)) for index in self.indices),
            guards=tuple(map(change, self.guards)),
            value=change(self.value),
        )


@dataclass(frozen=True)
class Loop:
    """`body` once for each value of `index`, in order. Each time through is a *turn*.

    Its `locals` are new in each turn. It *carries* every other tensor that its body writes, which holds zeros until
    something is written to it. A tensor is a local of at most one loop.
    """

    index: Index
    body: Body
    is_reversed: bool = False
    locals: tuple[str, ...] = ()
    span: Span | None = field(default=None, compare=False)


Body: TypeAlias = tuple[Statement | Loop, ...]


def statements_in(body: Iterable[Statement | Loop]) -> Iterator[Statement]:
    """In the order of the text."""
    for item in body:
        yield from statements_in(item.body) if isinstance(item, Loop) else [item]


@dataclass(frozen=True)
class Tensor:
    """An output or a temporary."""

    name: str
    type: Type
    shape: tuple[Expr, ...]
    declared: bool = False
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Parameter:
    """An input. A static scalar is read as a Var, everything else as a Read."""

    name: str
    type: Type
    shape: tuple[Expr, ...]
    default: bool | int | float | complex | None = None
    static: bool = False
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes and static scalars that only a call can decide; a ShapeError if false."""

    condition: Expr
    message: str
    hint: str | None = None
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Def:
    """A checked def: calls inlined, lets substituted, every range explicit, sizes still symbolic."""

    name: str
    parameters: tuple[Parameter, ...]
    outputs: tuple[str, ...]
    tensors: Mapping[str, Tensor]  # every written tensor
    body: Body
    requirements: tuple[Requirement, ...] = ()
    span: Span | None = field(default=None, compare=False)

    @functools.cached_property
    def statements(self) -> tuple[Statement, ...]:
        """Those inside loops too."""
        return tuple(statements_in(self.body))

    def holds_unrounded(self, name: str) -> bool:
        """Whether a written tensor has its 16-bit type only for promotion, and keeps its values in float32."""
        tensor = self.tensors[name]
        return tensor.type.may_be_half and not tensor.declared and name not in self.outputs
