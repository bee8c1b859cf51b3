"""A derivative def while it is being written: its names, tensors and statements.

draft.declare("d_T", FLOAT32, (N,))   ->   "d_T", or "d_T_" if that name is taken
draft.finish("f_grad", ...)           ->   a Def with only the statements that its outputs need
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tcdsl.arith.facts import Facts
from tcdsl.arith.logic import all_of, within
from tcdsl.arith.polynomials import polynomial
from tcdsl.arith.sizes import size_names
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Binary, Def, Expr, Index, Padded, Parameter, Read, Statement, Tensor, Var, divisions
from tcdsl.ir.tensor.renaming import unused_name
from tcdsl.ir.types import Type
from tcdsl.support.errors import SourceError


class Draft:
    def __init__(self, primal: Def) -> None:
        self.parameters = {parameter.name: parameter for parameter in primal.parameters}
        self.tensors = {name: replace(tensor, declared=True) for name, tensor in primal.tensors.items()}
        self.statements: list[Statement] = []
        self.results: set[str] = set()  # the tensors that hold the primal's own values
        self.facts = _facts(primal)
        self.statics = {parameter.name: parameter.type for parameter in primal.parameters if parameter.static}
        self._symbols = {*self.parameters, *self.tensors, *size_names(primal)}
        self._indices = {index.name for statement in primal.statements for index in statement.indices}

    def name(self, base: str) -> str:
        """Claim a name for a tensor."""
        name = unused_name(base, self._symbols, self._indices)
        self._symbols.add(name)
        return name

    def index_name(self, base: str, taken: Collection[str]) -> str:
        """A name for an index of a statement whose other indices are `taken`."""
        names = itertools.chain([base], (f"{base}{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in taken and name not in self._symbols)
        self._indices.add(name)
        return name

    def declare(self, base: str, type: Type, shape: Sequence[Expr]) -> str:
        name = self.name(base)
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

    def per_point(self, base: str, type: Type, statement: Statement) -> Read:
        """Declare a tensor with an element for each point of `statement`, and return that element."""
        divisors = [division.right for division in divisions(*statement.bounds)]
        # A static scalar that divides must be positive.
        statics = {x.name for x in divisors if isinstance(x, Var) and x.name in self.parameters}
        facts = replace(self.facts, positive={*self.facts.positive, *statics})
        shape, subscripts = [], []
        for position, index in enumerate(statement.indices):
            span = ends(polynomial(Var(index.name)), statement.indices[: position + 1], facts)
            if span is None:
                hint = f"give {index.name} a range with simpler bounds, and narrow it with `if`"
                raise SourceError(f"the gradient needs a bound for {index.name}", statement.span, hint=hint)
            shape.append(self.facts.maximum(span[1] - span[0] + 1, polynomial(0)).expr)
            subscripts.append((polynomial(Var(index.name)) - span[0]).expr)
        return self.read(self.declare(base, type, shape), subscripts)

    def finish(self, name: str, outputs: Sequence[str], given: Collection[str] = ()) -> Def:
        """The `given` tensors are read, but not written."""
        needed, kept = set(outputs), []
        for statement in reversed(self.statements):
            if statement.target in needed and statement.target not in given:
                kept.append(statement)
                needed |= statement.tensors_read
        tensors = {statement.target: self.tensors[statement.target] for statement in reversed(kept)}
        return Def(name, tuple(self.parameters.values()), tuple(outputs), tensors, tuple(reversed(kept)))


def _facts(definition: Def) -> Facts:
    positive = set()
    for requirement in definition.requirements:
        match requirement.condition:
            case Binary(">", Var(name), limit) if limit is ZERO:
                positive.add(name)
    dims = [size for parameter in definition.parameters for size in parameter.shape]
    return Facts({size.name for size in dims if isinstance(size, Var)}, positive)
