"""A source's checked defs. A process that finds them in the disk cache neither parses nor checks.

file = CheckedFile(Source("f.tc", "def f(num(N) X) -> (S) { S +=! X(i) }"))
file.generic("f"), file.bound("f", Type.INT8)   ->  the Def with `num` unbound, and the Def for int8
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tcdsl.driver.plain import from_plain, to_plain
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.parser import parse, without_mark
from tcdsl.runtime import disk_cache
from tcdsl.runtime.forks import compiler_entry
from tcdsl.runtime.store import digest
from tcdsl.support.errors import Caution, Source, warn_of_source

if TYPE_CHECKING:
    from tcdsl.parser import syntax


class CheckedFile:
    @compiler_entry
    def __init__(self, source: Source) -> None:
        self.source = source
        self.key = digest(source.name, source.text)  # warnings quote the name
        self._syntax: syntax.File | None = None
        self._checked: dict[tuple[str, Type], tuple[Def, list[Caution]]] = {}
        self._outline: dict[str, tuple[str, list[str]]] = disk_cache.remembered_data(
            ("outline", self.key),
            lambda: {name: (item.span.text, list(_callees(item))) for name, item in self._parsed().defs.items()},
        )

    @property
    def names(self) -> list[str]:
        return list(self._outline)

    def text(self, name: str) -> str:
        return self._outline[name][0]

    def text_with_callees(self, name: str) -> str:
        needed, pending = set(), [name]
        while pending:
            name = pending.pop()
            if name in self._outline and name not in needed:
                needed.add(name)
                pending += self._outline[name][1]
        return "\n".join(f"{self.text(name)}\n" for name in self._outline if name in needed)

    def generic(self, name: str) -> Def:
        return self.bound(name, Type.NUM)

    def bound(self, name: str, num: Type) -> Def:
        return self._entry(name, num)[0]

    def warn(self, name: str) -> None:
        """Check a def, and say what is doubtful in it."""
        warn_of_source(self._entry(name, Type.NUM)[1])

    def _entry(self, name: str, num: Type) -> tuple[Def, list[Caution]]:
        if (name, num) not in self._checked:
            self._checked.setdefault((name, num), self._recall_or_check(name, num))
        return self._checked[name, num]

    @compiler_entry
    def _recall_or_check(self, name: str, num: Type) -> tuple[Def, list[Caution]]:
        key = "def", self.key, name, num.value
        if payload := disk_cache.recall(key):
            rows, cautions = json.loads(payload)
            return from_plain(rows, without_mark(self.source)), cautions
        from tcdsl.check import check_quietly

        definition, cautions = check_quietly(self._parsed(), name, num)
        if disk_cache.is_on():
            disk_cache.keep(key, json.dumps([to_plain(definition), cautions]).encode())
        return definition, cautions

    @compiler_entry
    def _parsed(self) -> syntax.File:
        if self._syntax is None:
            self._syntax = parse(self.source)
        return self._syntax


def _callees(definition: syntax.Def) -> Iterator[str]:
    """Every name that may be a call: `A = f(X)` is one unless a tensor hides f."""
    from tcdsl.parser import syntax

    yield from sorted(definition.applied - BUILTINS.keys())
    for statement in syntax.items_in(definition.body):
        match statement:
            case syntax.Call(apply=apply) | syntax.Assignment(subscripts=None, value=syntax.Apply() as apply):
                yield apply.callee.name
