"""Syntax to IR: names, types and ranges.

check(parse(Source("f.tc", "def f(float(N) X) -> (Y) { Y(i) = X(i + 2) }")), "f")
->  a Def whose Y is float32 with the shape (N - 2,), and whose statement has i in 0:N - 2
"""

from __future__ import annotations

import weakref

from tcdsl.check.callgraph import resolve_bodies
from tcdsl.check.definition import check_definition
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.support.errors import Caution, ExtentWarning, warn_of_source
from tcdsl.support.stack import with_deep_stack

__all__ = ["ExtentWarning", "check", "check_quietly"]  # older pickles and warning filters name it here


_bodies: weakref.WeakKeyDictionary[syntax.File, dict[str, syntax.Body]] = weakref.WeakKeyDictionary()
_checked: weakref.WeakKeyDictionary[syntax.File, dict[tuple[str, Type], tuple[Def, list[Caution]]]] = (
    weakref.WeakKeyDictionary()
)


def check(file: syntax.File, name: str, num: Type = Type.NUM) -> Def:
    """The def `name`, with `num` as the type of that name. Only the generic check warns."""
    definition, cautions = check_quietly(file, name, num)
    if num is Type.NUM:
        warn_of_source(cautions)
    return definition


def check_quietly(file: syntax.File, name: str, num: Type) -> tuple[Def, list[Caution]]:
    """The def, and its warnings."""
    return with_deep_stack(_check)(file, name, num)


def _check(file: syntax.File, name: str, num: Type) -> tuple[Def, list[Caution]]:
    if file not in _bodies:
        _bodies[file] = resolve_bodies(file)
    done = _checked.setdefault(file, {})
    if (name, num) not in done:
        done[name, num] = check_definition(
            file, file.defs[name], _bodies[file][name], num, lambda *callee: _check(file, *callee)[0]
        )
    return done[name, num]
