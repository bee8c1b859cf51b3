"""A derivative def while it is being written: its names, tensors and statements.

draft.declare("d_T", FLOAT32, (N,))   ->   "d_T", or "d_T_" if that name is taken
draft.finish("f_grad", ...)           ->   a Def with only the statements that its outputs need
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tcdsl.arith.facts import Facts
from tcdsl.arith.logic import FALSE, all_of, within
from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.arith.sizes import size_names
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor.bodies import in_their_loops, loops_in
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import (
    Binary,
    Body,
    Call,
    Def,
    Expr,
    Index,
    Padded,
    Parameter,
    Read,
    Statement,
    Tensor,
    Var,
    divisions,
    reads,
    statements_in,
)
from tcdsl.ir.tensor.renaming import unused_name
from tcdsl.ir.types import Type
from tcdsl.support.errors import SourceError
from tcdsl.transforms.autodiff.scopes import needed_part, with_first_values, with_locals


class Draft:
    def __init__(self, primal: Def) -> None:
        self.parameters = {parameter.name: parameter for parameter in primal.parameters}
        self.tensors = {name: replace(tensor, declared=True) for name, tensor in primal.tensors.items()}
        self.body: Body = ()
        self.statements: list[Statement] = []  # they follow `body`
        self.turns: tuple[Index, ...] = ()  # of the loops that new statements are for
        self.results: set[str] = set()  # the tensors that hold the primal's own values
        self.facts = _facts(primal)
        self.statics = {parameter.name: parameter.type for parameter in primal.parameters if parameter.static}
        self._symbols = {*self.parameters, *self.tensors, *size_names(primal)}
        self._indices = {index.name for statement in primal.statements for index in statement.indices}
        self._indices.update(loop.index.name for loop in loops_in(primal.body))
        self._depths = {
            name: depth
            for _, around in in_their_loops(primal.body)
            for depth, loop in enumerate(around, 1)
            for name in loop.locals
        }

    @contextmanager
    def within(self, turns: Sequence[Index]) -> Iterator[None]:
        outer, self.turns = self.turns, tuple(turns)
        yield
        self.turns = outer

    def take(self) -> list[Statement]:
        """Remove `statements`, to place them in a loop."""
        taken, self.statements = self.statements, []
        return taken

    def depth(self, name: str) -> int:
        """The number of loops whose each turn has a new tensor of this name."""
        return self._depths.get(name, 0)

    def name(self, base: str) -> str:
        """Claim a name for a tensor."""
        name = unused_name(base, self._symbols, self._indices)
        self._symbols.add(name)
        return name

    def index_name(self, base: str, taken: Collection[str]) -> str:
        """A name for an index of a statement whose other indices are `taken`."""
        taken = {*taken, *(turn.name for turn in self.turns)}
        names = itertools.chain([base], (f"{base}{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in taken and name not in self._symbols)
        self._indices.add(name)
        return name

    def declare(self, base: str, type: Type, shape: Sequence[Expr], depth: int | None = None) -> str:
        """By default it is a local of the innermost of `turns`."""
        name = self.name(base)
        self._depths[name] = len(self.turns) if depth is None else depth
        self.tensors[name] = Tensor(name, type, tuple(shape), declared=True)
        return name

    def add_input(self, base: str, like: Tensor | Parameter) -> str:
        name = self.name(base)
        self.parameters[name] = Parameter(name, like.type, like.shape)
        return name

    def lookup(self, name: str) -> Tensor | Parameter:
        return self.tensors.get(name) or self.parameters[name]

    def read(self, name: str, subscripts: Iterable[Expr]) -> Read:
        return Read(name, tuple(subscripts), self.lookup(name).type)

    def is_inside(self, read: Padded) -> Expr:
        pairs = zip(read.subscripts, self.lookup(read.tensor).shape, strict=True)
        return all_of(test for subscript, size in pairs for test in within(ZERO, subscript, size))

    def everywhere(self, name: str, like: Sequence[Expr] = ()) -> Statement:
        """`name(i, j, ...) = 0` over the whole tensor, with the index names in `like` where they fit."""
        indices: dict[str, Index] = {}
        for axis, size in enumerate(self.lookup(name).shape):
            model = like[axis] if like else None
            base = model.name if isinstance(model, Var) and model.name in self._indices else "ijkl"[axis % 4]
            index = self.index_name(base, indices)
            indices[index] = Index(index, ZERO, size)
        return Statement(name, tuple(map(Var, indices)), None, False, tuple(indices.values()), (), ZERO)

    def per_point(
        self, base: str, type: Type, statement: Statement, depth: int | None = None, rest: Sequence[Expr] = ()
    ) -> Read:
        """Declare a tensor with an element for each point of `statement`, and return that element.

        The `turns` past `depth` give it its first axes. The sizes of `rest` come last, and get no subscripts.
        """
        depth = len(self.turns) if depth is None else depth
        axes = [axis or self._axis_of_access(index, statement) for index, axis in self._axes(statement, depth)]
        name = self.declare(base, type, [*(size for size, _ in axes), *rest], depth)
        return self.read(name, [subscript for _, subscript in axes])

    def has_bounds(self, statement: Statement, depth: int) -> bool:
        """Whether `per_point` can find its sizes."""
        return all(axis or self._size_of_access(index, statement) for index, axis in self._axes(statement, depth))

    def _axes(self, statement: Statement, depth: int) -> Iterator[tuple[Index, tuple[Expr, Expr] | None]]:
        indices = (*self.turns, *statement.indices)
        return (
            (indices[position], self._axis(indices[: position + 1], depth)) for position in range(depth, len(indices))
        )

    def _axis(self, indices: Sequence[Index], depth: int) -> tuple[Expr, Expr] | None:
        """The size and the subscript of an axis for the last of `indices`. The first `depth` stay as they are."""
        index, names = indices[-1], [index.name for index in indices]
        divisors = [division.right for division in divisions(*(x for i in indices for x in (i.start, i.stop)))]
        # A static scalar that divides must be positive.
        statics = {x.name for x in divisors if isinstance(x, Var) and x.name in self.parameters}
        facts = replace(self.facts, positive={*self.facts.positive, *statics})
        turns = [turn.name for turn in self.turns]
        sliding = [
            (first, stop - 1)
            for first in _arguments("max", index.start)
            for stop in _arguments("min", index.stop)
            if first.mentions(turns) and not (stop - first).mentions(names)
        ]
        span = sliding[0] if sliding else ends(polynomial(Var(index.name)), indices[depth:], facts, may_be_loose=True)
        sizes = span and ends(span[1] - span[0] + 1, indices[:depth], facts, may_be_loose=True)
        if span and sizes and not reads(span[0].expr, sizes[1].expr):
            return self.facts.maximum(sizes[1], polynomial(0)).expr, (polynomial(Var(index.name)) - span[0]).expr
        return None

    def _axis_of_access(self, index: Index, statement: Statement) -> tuple[Expr, Expr]:
        if size := self._size_of_access(index, statement):
            return size, Var(index.name)
        hint = f"give {index.name} a range with simpler bounds, and narrow it with `if`"
        raise SourceError(f"the gradient needs a bound for {index.name}", statement.span, hint=hint)

    def _size_of_access(self, index: Index, statement: Statement) -> Expr | None:
        """A bound for an index whose range does not give one, as it reads data."""
        plain = [read for read in reads(*statement.expressions) if isinstance(read, Read)]
        left = [Read(statement.target, statement.subscripts, Type.BOOL), *reads(*statement.subscripts)]
        for access in (*plain, *left) if reads(*statement.bounds) else ():
            if Var(index.name) in access.subscripts:
                return self.lookup(access.tensor).shape[access.subscripts.index(Var(index.name))]
        return None

    def finish(self, name: str, outputs: Sequence[str], given: Collection[str] = ()) -> Def:
        """The `given` tensors are read, but not written."""
        body = needed_part((*self.body, *self.statements), set(outputs), given)
        if self.body:
            own = [tensor for tensor in self.tensors if tensor not in given]
            body = with_locals(with_first_values(body, self._zeros, {x: self.depth(x) for x in own}), self.depth)
        tensors = {statement.target: self.tensors[statement.target] for statement in statements_in(body)}
        return Def(name, tuple(self.parameters.values()), tuple(outputs), tensors, body)

    def _zeros(self, name: str, like: Sequence[Expr], turns: Sequence[Index]) -> Statement:
        with self.within(turns):
            whole = self.everywhere(name, like)
        return replace(whole, value=FALSE) if self.tensors[name].type is Type.BOOL else whole


def _arguments(function: str, bound: Expr) -> list[Polynomial]:
    """The bound, and those that it is the `function` of."""
    is_extreme = isinstance(bound, Call) and bound.function == function
    return [polynomial(x) for x in (bound, *(bound.operands if is_extreme else ()))]


def _facts(definition: Def) -> Facts:
    positive = set()
    for requirement in definition.requirements:
        match requirement.condition:
            case Binary(">", Var(name), limit) if limit is ZERO:
                positive.add(name)
    dims = [size for parameter in definition.parameters for size in parameter.shape]
    return Facts({size.name for size in dims if isinstance(size, Var)}, positive)
