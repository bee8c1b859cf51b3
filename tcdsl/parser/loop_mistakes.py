"""Syntax errors in the head of a loop, most of them habits from other languages.

for t in range(T):   ->   "there is no `range`", help: write `for t in 0:T { ... }`
"""

from __future__ import annotations

import re
from collections.abc import Collection

from tcdsl.support.errors import SourceError, Span

_HEAD = re.compile(r"\bfor\s++(\w++)\s++in\b\s*+")
_RANGE = re.compile(r"(reversed\s*\(\s*)?(range\s*\((?:([^(),:]{1,40}),)?([^(),:]{1,40})\)|range\b(?=\s*\())")
# Either word may be a name, but then a block or a colon does not end its line.
_FOREIGN_HEAD = re.compile(
    r"(?:^|(?<=[{};]))[ \t]*+(for|while)\b(?!\s*=|\s+\w+\s+in\b)(?=[^\r\n]*?(?:\{|:[ \t]*\r?$))", re.MULTILINE
)


def loop_error(text: str, found: Span, expected: Collection[str]) -> SourceError | None:
    """None unless parsing stopped in the head of a loop. `text` is the source without its comments."""
    start = max(text.rfind(brace, 0, found.start) for brace in "{}") + 1
    if head := _HEAD.search(text, start, found.start):
        return _in_head(text, head, found, expected)
    line_start = max(text.rfind("\n", 0, found.start) + 1, start)
    if word := _FOREIGN_HEAD.match(text, line_start):
        span = Span(found.source, *word.span(1))
        if word[1] == "while":
            hint = "give the most turns that it may take, `for t in 0:n { ... }`, and guard the statements with `if`"
            return SourceError("there is no `while`", span, hint=hint)
        hint = "write `for t in 0:T { ... }`, with one variable and no brackets around it"
        return SourceError("expected a name and `in` after `for`", span, hint=hint)
    return None


def _in_head(text: str, head: re.Match[str], found: Span, expected: Collection[str]) -> SourceError:
    def form(turns: str) -> str:
        return f"`for {head[1]} in {turns} {{ ... }}`"

    if call := _RANGE.match(text, head.end()):
        turns = f"{(call[3] or '0').strip()}:{call[4].strip()}" if call[4] else "a:b"
        hint = f"write {form(f'reversed({turns})' if call[1] else turns)}"
        hint += "" if call[4] else f", or {form('reversed(a:b)')} to count down"
        return SourceError("there is no `range`", Span(found.source, *call.span(2)), hint=hint)
    written = " ".join(text[head.end() : found.start].split())
    if "LBRACE" in expected and found.text == ":":
        hint = f"write {form(written[:80])}. It steps by 1: scale {head[1]} where it is used, or write reversed(a:b)"
    elif "LBRACE" in expected and found.text == ",":
        hint = f"a loop has one variable: put another loop inside {form('a:b')}"
    elif "LBRACE" in expected:
        hint = f"the statements of a loop go in braces, even if there is one: {form('a:b')}"
    elif found.text == "{" and "COLON" in expected and not re.search(r"[(?]", written):
        hint = f"give both ends: {form(f'0:{written[:80]}')}"
    else:
        hint = f"a loop is written {form('a:b')} or {form('reversed(a:b)')}"
    wanted = "`{`" if "LBRACE" in expected else "`:`" if "COLON" in expected else "a range `a:b`"
    return SourceError(f"expected {wanted} in this loop, but found `{found.text[:40]}`", found, hint=hint)
