"""Show inferred ranges, shapes and types; with sizes, prove the bounds.

tcdsl check conv conv1d --size N=1,C=4,IX=32,M=8,KX=3
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping

from tcdsl.api.function import Function, routine_of
from tcdsl.arith.sizes import evaluate, size_names
from tcdsl.cli import options
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Const, Def, Expr, Statement, substitute, variables
from tcdsl.ir.tensor.printer import print_expr
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError
from tcdsl.support.spelling import counted
from tcdsl.support.stack import with_deep_stack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_program(parser)
    options.add_sizes(parser, dtype=None)


def run(arguments: argparse.Namespace) -> None:
    program = options.open_program(arguments.file)
    if not len(program):
        raise ArgumentError(f"{arguments.file} has no def", hint="a def starts: def name(float(N) X) -> (Y) {")
    if arguments.name is None and not arguments.size:
        functions = [program[name] for name in program]
    else:
        functions = [options.choose(program, arguments)]
    print("\n\n".join(_report(function, arguments) for function in functions))


@with_deep_stack
def _report(function: Function, arguments: argparse.Namespace) -> str:
    definition = routine_of(function).definition
    if arguments.dtype or arguments.size:
        definition = routine_of(function).origin.bound(arguments.dtype or Type.FLOAT32)
    needs_sizes = size_names(definition) or any(p.static for p in definition.parameters)
    if needs_sizes and not arguments.size:
        return "\n".join([*_describe(definition, {}), "  bounds: give --size to prove them"])
    sizes = options.all_sizes(definition, arguments.size)
    bounds = _prove(routine_of(function).origin.bound(arguments.dtype or Type.FLOAT32), sizes)
    return "\n".join([*_describe(definition, sizes), *bounds])


def _describe(definition: Def, sizes: Mapping[str, int]) -> Iterator[str]:
    yield _code(f"def {definition.name}") + (f" with {options.describe(sizes)}" if sizes else "")
    rows = [("static" if p.static else "input", p.type, p.shape, p.name) for p in definition.parameters]
    for name, tensor in definition.tensors.items():
        rows.append(("output" if name in definition.outputs else "temporary", tensor.type, tensor.shape, name))
    for role, type, shape, name in rows:
        dims = f"({', '.join(_formula(dim, sizes) for dim in shape)})" if shape else ""
        yield f"  {role:10}" + _code(f"{type.value}{dims} {name}")
    for statement in definition.statements:
        yield from _ranges(statement, sizes)


def _ranges(statement: Statement, sizes: Mapping[str, int]) -> Iterator[str]:
    line = f"line {statement.span.line}: " if statement.span else ""
    left = f"({', '.join(map(brief, statement.subscripts))})" if statement.subscripts else ""
    op = f"{statement.reduction.value}={'!' * statement.reset}" if statement.reduction else "="
    yield f"  {line}" + _code(f"{statement.target}{left} {op} {brief(statement.value)}")
    kept = variables(*statement.subscripts)
    for index in statement.indices:
        start, stop = (_formula(bound, sizes) for bound in (index.start, index.stop))
        yield _code(f"    {index.name} in {start}:{stop}") + ("" if index.name in kept else " (reduced)")
    for guard in statement.guards:
        yield _code(f"    if {brief(guard)}")


def _code(text: str) -> str:
    from tcdsl.parser.highlight import for_terminal

    return for_terminal(text)


def _formula(expr: Expr, sizes: Mapping[str, int]) -> str:
    if sizes and all(name in sizes for name in variables(expr)):
        return str(evaluate(expr, sizes))
    return print_expr(substitute(expr, {name: Const(size, Type.INDEX) for name, size in sizes.items()}))


def _prove(definition: Def, sizes: Mapping[str, int]) -> list[str]:
    from tcdsl.explain.words import checked
    from tcdsl.lower.bounds.proof import prove_bounds

    left = [f"    {checked(check.fault)}" for checks in prove_bounds(definition, sizes).checks for check in checks]
    if not left:
        return ["  bounds: every subscript is proved in bounds"]
    return [f"  bounds: proved, except for {counted(len(left), 'check')} that the kernel makes as it runs", *left]
