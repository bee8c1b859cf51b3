"""Show inferred ranges, shapes and types; with sizes, prove the bounds.

tcdsl check conv conv1d --size N=1,C=4,IX=32,M=8,KX=3
"""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterator, Mapping

from tcdsl.api.function import Function, routine_of
from tcdsl.arith.size_formulas import is_size_formula
from tcdsl.arith.sizes import all_tensors, evaluate, size_names
from tcdsl.cli import options
from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.leading import ELLIPSIS, ellipsis_index, with_leading
from tcdsl.ir.tensor.nodes import Body, Const, Def, Expr, Statement, statements_in, substitute, variables
from tcdsl.ir.tensor.printer import print_expr
from tcdsl.ir.tensor.renaming import rename_statement
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError, Span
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
    yield from _body(definition.body, sizes, with_leading(all_tensors(definition)))


def _body(body: Body, sizes: Mapping[str, int], leading: Collection[str]) -> Iterator[str]:
    for item in body:
        if isinstance(item, Statement):
            index = ellipsis_index(item, leading)
            yield from _ranges(rename_statement(item, indices={index.name: ELLIPSIS}) if index else item, sizes)
            continue
        turns = ":".join(_formula(bound, sizes) for bound in (item.index.start, item.index.stop))
        head = _code(f"for {item.index.name} in {f'reversed({turns})' if item.is_reversed else turns}")
        written = dict.fromkeys(statement.target for statement in statements_in(item.body))
        local = {name for loop in loops_in((item,)) for name in loop.locals}
        roles = {"carries": [name for name in written if name not in local], "local": item.locals}
        note = "; ".join(f"{role} {', '.join(names)}" for role, names in roles.items() if names)
        yield f"  {_line(item.span)}{head}" + (f" ({note})" if note else "")
        yield from (f"  {line}" for line in _body(item.body, sizes, leading))


def _line(span: Span | None) -> str:
    return f"line {span.line}: " if span else ""


def _ranges(statement: Statement, sizes: Mapping[str, int]) -> Iterator[str]:
    left = f"({', '.join(map(brief, statement.subscripts))})" if statement.subscripts else ""
    op = f"{statement.reduction.value}={'!' * statement.reset}" if statement.reduction else "="
    yield f"  {_line(statement.span)}" + _code(f"{statement.target}{left} {op} {brief(statement.value)}")
    kept = variables(*statement.subscripts)
    for index in statement.indices:
        start, stop = (_formula(bound, sizes) for bound in (index.start, index.stop))
        text = ELLIPSIS if index.name == stop == ELLIPSIS else f"{index.name} in {start}:{stop}"
        yield _code(f"    {text}") + ("" if index.name in kept else " (reduced)")
    for guard in statement.guards:
        yield _code(f"    if {brief(guard)}")


def _code(text: str) -> str:
    from tcdsl.parser.highlight import for_terminal

    return for_terminal(text)


def _formula(expr: Expr, sizes: Mapping[str, int]) -> str:
    if sizes and is_size_formula(expr, sizes):
        return str(evaluate(expr, sizes))
    return print_expr(substitute(expr, {name: Const(size, Type.INDEX) for name, size in sizes.items()}))


def _prove(definition: Def, sizes: Mapping[str, int]) -> list[str]:
    from tcdsl.explain.words import checked
    from tcdsl.lower.bounds.proof import prove_bounds

    left = [f"    {checked(check.fault)}" for checks in prove_bounds(definition, sizes).checks for check in checks]
    if not left:
        return ["  bounds: every subscript is proved in bounds"]
    return [f"  bounds: proved, except for {counted(len(left), 'check')} that the kernel makes as it runs", *left]
