"""Shorthands for the front end's tests."""

from tcdsl.check import check
from tcdsl.ir.tensor.printer import print_expr
from tcdsl.ir.types import Type
from tcdsl.parser import parse
from tcdsl.support.errors import Source


def checked(text, num=Type.NUM):
    """The last def of `text`."""
    file = parse(Source("test.tc", text))
    return check(file, list(file.defs)[-1], num)


def ranges(statement):
    return ", ".join(f"{i.name} in {print_expr(i.start)}:{print_expr(i.stop)}" for i in statement.indices)


def requirements(definition):
    return [print_expr(requirement.condition) for requirement in definition.requirements]
