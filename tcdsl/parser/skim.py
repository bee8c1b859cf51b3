"""The limits on rank, indices and statements, found without parsing, which takes seconds for a long source.

skim(Source("f.tc", "def f(float(N, N, ...65 of them) X) ..."))   ->   LimitError: X has rank 65

No count here is above the checker's exact one, so whatever is in doubt is left to the checker.
"""

from __future__ import annotations

import graphlib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.nodes import Reduction
from tcdsl.parser.builder import TYPES
from tcdsl.parser.mistakes import RESERVED
from tcdsl.parser.text import (
    MAX_INDICES,
    MAX_RANK,
    MAX_STATEMENTS,
    rank_too_high,
    too_many_indices,
    too_many_statements,
    without_comments,
)
from tcdsl.support.errors import Source, Span

# Lazy repeats, as Python 3.11.2 gets a possessive one wrong if it holds a lookahead.
_DEF = re.compile(r"\bdef\s+(\w+)([^{}]*)\{?([^{]*?)(?=\bdef\b|\{|\Z)")
_LOOP_HEAD = re.compile(r"\bfor\s++(\w++)\s++in\b(?>[^{}]*?(?=\bfor\s++\w++\s++in\b|[{}]|\Z))\{")
_REDUCTIONS = "|".join(reduction.value for reduction in Reduction if reduction.value.isalpha())
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_BARE_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*+(?!\s*\()")
# A statement starts wherever a name follows a value with no operator or keyword between them.
_BOUNDARY = re.compile(
    r";\s*|(?:(?<=[\w.])(?<!\bwhere)(?<!\bin)(?<!\bif)(?<!\bexists)\s++|(?<=\))\s*+)"
    rf"(?=[A-Za-z_])(?!(?:where|in|if|exists)\b|(?:{_REDUCTIONS})=)"
)
_CLAUSE = re.compile(
    r"(?:\bwhere\b|,)\s*+(?:(?P<let>\w++)\s*+=(?!=)|(?P<used>if\b|(?=\w++\s++in\b))|exists\b)|<=>"
    rf"|\b(?:{_REDUCTIONS})="
)
_CALL = re.compile(r"[\w\s,]++=\s*(\w+)\s*\(")
_LIST_MARK = re.compile(r"[(),]")
_LAST_WORD = re.compile(r"\w+(?=\s*$)")
_AFTER_LIST = re.compile(rf"\s*+(?:(?P<operator>(?:[+*]|{_REDUCTIONS})?=(?!=))|(?P<name>[A-Za-z_]\w*))")


@dataclass(frozen=True)
class _Outline:
    words: Counter[str]
    statements: list[Span]


def skim(source: Source) -> None:
    # A loop's head becomes a piece that only names its variable, as a declaration names its tensor.
    text = _LOOP_HEAD.sub(lambda head: f";{head[1]};".ljust(len(head[0])), without_comments(source.text))
    text = text.replace("}", ";")
    matches = list(_DEF.finditer(text))
    _check_ranks(source, text, {match[1] for match in matches})
    outlines = {match[1]: _outline(source, match) for match in matches}
    _check_statements(text, outlines)


def _check_ranks(source: Source, text: str, defs: Collection[str]) -> None:
    """A tensor gets its rank from a declaration or a left side."""
    opened: list[list[int]] = []  # the position of each open bracket, and of its commas
    for mark in _LIST_MARK.finditer(text):
        if mark[0] == "(":
            opened.append([mark.start()])
        elif opened and mark[0] == ",":
            opened[-1].append(mark.start())
        elif opened and len(starts := opened.pop()) > MAX_RANK:
            rank = len(starts) - (not text[starts[-1] + 1 : mark.start()].strip())
            before = _LAST_WORD.search(text, max(starts[0] - 100, 0), starts[0])
            after = _AFTER_LIST.match(text, mark.end())
            if rank > MAX_RANK and before and after and before[0] not in defs:
                if before[0] in TYPES and after["name"]:
                    raise rank_too_high(after["name"], rank, Span(source, *after.span("name")))
                if after["operator"]:
                    raise rank_too_high(before[0], rank, Span(source, *before.span()))


def _pieces(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The statements of a body. A declaration comes as two pieces, neither with an `=`."""
    start = end - len(text[start:end].lstrip())
    for boundary in _BOUNDARY.finditer(text, start, end):
        yield start, start + len(text[start : boundary.start()].rstrip())
        start = boundary.end()
    yield start, start + len(text[start:end].rstrip())


def _outline(source: Source, definition: re.Match[str]) -> _Outline:
    """Also refuses a statement with too many indices."""
    text = definition.string
    known = {*RESERVED, *_REDUCTIONS.split("|"), *_NAME.findall(definition[2])}
    statements = []
    for start, end in _pieces(text, *definition.span(3)):
        left, equals, right = text[start:end].partition("=")
        known.update(_NAME.findall(left.partition("(")[0] if equals else left))
        if equals:
            statements.append(Span(source, start, end))
            if len(statements) > MAX_STATEMENTS:
                raise too_many_statements(definition[1], statements[-1])
            if end - start > 2 * MAX_INDICES and (count := _count_indices(left, right, known)) > MAX_INDICES:
                raise too_many_indices(count, statements[-1])
    return _Outline(Counter(_NAME.findall(text, definition.end(1), definition.end())), statements)


def _count_indices(left: str, right: str, known: set[str]) -> int:
    clauses = list(_CLAUSE.finditer(right))
    starts = [*(clause.start() for clause in clauses), len(right)]
    pending, lets = [left, right[: starts[0]]], {}
    for clause, end in zip(clauses, starts[1:], strict=True):
        if clause["let"]:
            lets[clause["let"]] = right[clause.end() : end]
        elif clause["used"] is not None:
            pending.append(right[clause.end() : end])
    names: set[str] = set()
    while pending:
        for name in set(_BARE_NAME.findall(pending.pop())) - known - names:
            names.add(name)
            pending += [lets[name]] if name in lets else []
    return len(names - lets.keys())


def _callees(text: str, outline: _Outline, defs: Collection[str]) -> list[str | None]:
    """For each statement, the def that it calls. A name that has another use may be a tensor."""
    calls = [_CALL.match(text, statement.start, statement.end) for statement in outline.statements]
    names = [call[1] if call and call[1] in defs and call[1] not in BUILTINS else None for call in calls]
    uses = Counter(names)
    return [name if name and uses[name] == outline.words[name] else None for name in names]


def _check_statements(text: str, outlines: Mapping[str, _Outline]) -> None:
    callees = {name: _callees(text, outline, outlines) for name, outline in outlines.items()}
    graph = {name: [callee for callee in called if callee] for name, called in callees.items()}
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError:
        return  # the checker names the recursion
    counts: dict[str, int] = {}
    for name in order:
        counts[name] = 0
        for statement, callee in zip(outlines[name].statements, callees[name], strict=True):
            counts[name] += counts[callee] if callee else 1
            if counts[name] > MAX_STATEMENTS:
                raise too_many_statements(name, statement)
