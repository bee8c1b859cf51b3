"""Check, specialise and run a def with no scheduler or back end, holding it to Concrete's contract."""

from dataclasses import replace

import numpy as np

from tcdsl.arith import fold
from tcdsl.arith.sizes import bind_sizes
from tcdsl.check import check
from tcdsl.ir.concrete.program import Abort
from tcdsl.ir.concrete.verify import verify_concrete
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.tensor.nodes import (
    Binary,
    Const,
    Def,
    Index,
    Padded,
    Read,
    Select,
    Statement,
    Tensor,
    rewrite,
)
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.proof import prove_bounds
from tcdsl.lower.specialise.specialise import specialise
from tcdsl.parser import parse
from tcdsl.reference import interpret
from tcdsl.support.errors import Source
from tcdsl.support.stack import with_deep_stack


@with_deep_stack
def checked(source, name="test.tc"):
    file = parse(Source(name, source))
    return check(file, list(file.defs)[-1], Type.FLOAT32)


@with_deep_stack
def concrete(definition, **sizes):
    program = specialise(definition, sizes, {}, prove_bounds(definition, sizes))
    verify_concrete(program)
    assert all(len(step.details) <= 40 for step in program.steps if isinstance(step, Abort))
    return program


def sizes_of(definition, arguments):
    statics = {name: value for name, value in arguments.items() if isinstance(value, int)}
    return bind_sizes(definition, {name: np.shape(value) for name, value in arguments.items()}, statics)


def run_reference(definition, **arguments):
    return interpret(definition, sizes_of(definition, arguments), arguments)


def run_specialised(definition, **arguments):
    program = concrete(definition, **sizes_of(definition, arguments))
    memory = {name: np.zeros(array.shape, dtype_of(array.type)) for name, array in program.arrays.items()}
    memory |= arguments
    for step in program.steps:
        if isinstance(step, Statement):
            array = program.arrays[step.target]
            memory[step.target] = _store(step, array.type, array.shape, memory)
        elif _scalar(step.condition, memory):
            raise program.sites[step.site]([_scalar(detail, memory) for detail in step.details])
    return tuple(memory[name] for name in definition.outputs)


def _scalar(expr, memory):
    return int(_store(Statement("?", (), None, False, (), (), expr), Type.INT64, (), memory))


def _store(statement, type, shape, memory):
    statement = replace(
        statement,
        subscripts=tuple(map(_total, statement.subscripts)),
        indices=tuple(Index(index.name, _total(index.start), _total(index.stop)) for index in statement.indices),
        guards=tuple(map(_total, statement.guards)),
        value=_total(statement.value),
    )
    target = Tensor(statement.target, type, tuple(map(fold.number, shape)))
    return interpret(Def("step", (), (target.name,), {target.name: target}, (statement,)), {}, memory)[0]


def _total(expr):
    """Give bad reads and divisions a value that would be noticed."""

    def rule(node):
        if isinstance(node, Read):
            return Padded(node.tensor, node.subscripts, node.type, Const(99, Type.INDEX), node.type)
        if isinstance(node, Binary) and node.op in "/%" and node.type.is_integer:
            is_zero = Binary("==", node.right, fold.zero(node.type), Type.BOOL)
            return Select(is_zero, Const(99, node.type), node, node.type)
        return node

    return rewrite(expr, rule)
