"""The errors that users see, and the source positions that they point at.

blur.tc:2:10: X(i + k) reads past the end of X
    Y(i) +=! X(i + k) * W(k) where i in 0:N
             ^^^^^^^^
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    """The text of one .tc file and the name that messages give it."""

    name: str
    text: str = field(repr=False)

    @functools.cached_property
    def lines(self) -> str:
        """The text at the same offsets, with every line ending in a line feed."""
        return re.sub(r"\r(?!\n)", "\n", self.text)


@dataclass(frozen=True)
class Span:
    """The characters `start:end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.lines.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.lines.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def excerpt(self, width: int = 120) -> list[str]:
        """The span's first line, cut to about `width` characters, and carets under it."""
        text = self.source.lines
        line_start = self.start - self.column + 1
        line_end = text.find("\n", self.start)
        line_end = len(text) if line_end < 0 else line_end
        first = line_start if line_end - line_start <= width else max(line_start, self.start - width // 2)
        last = min(line_end, first + width)
        before = ("..." if first > line_start else "") + text[first : self.start].lstrip()
        line = before + text[self.start : last].rstrip() + ("..." if last < line_end else "")
        carets = " " * len(before) + "^" * max(1, min(self.end, last) - self.start)
        return ["".join(c if c.isprintable() else " " for c in line), carets]


def render(message: str, span: Span | None = None, note: str | None = None, hint: str | None = None) -> str:
    """Lay out a diagnostic: position, message, source line, carets, note and hint."""
    lines = [message]
    if span is not None:
        lines = [f"{span.source.name}:{span.line}:{span.column}: {message}"]
        lines += [f"    {line}" for line in span.excerpt()]
    if note:
        lines += [f"  {line}" for line in note.splitlines()]
    if hint:
        lines.append(f"  help: {hint}")
    return "\n".join(lines)


class Error(Exception):
    """A mistake in a program or its data. `line` and `column` count from 1, or are None."""

    def __init__(
        self, message: str, span: Span | None = None, note: str | None = None, hint: str | None = None
    ) -> None:
        super().__init__(render(message, span, note, hint))
        self.message = message
        self.line = span.line if span else None
        self.column = span.column if span else None


class SourceError(Error):
    """Wrong syntax, names, types or ranges."""


class ShapeError(Error, ValueError):
    """Ranks, sizes, static scalars or operator options that do not fit."""


class ArgumentError(Error, TypeError):
    """A missing, extra or wrongly typed argument."""


class BoundsError(Error, IndexError):
    """A subscript outside its tensor."""


class DivisionError(Error, ZeroDivisionError):
    """Integer division by zero."""


class LimitError(Error):
    """A program or tensor beyond the language's limits."""


class DeviceError(Error, RuntimeError):
    """A missing device or driver, or arguments on different devices."""


class UnknownName(Error, AttributeError, KeyError):
    """No def, library file or attribute has this name."""

    __str__ = Error.__str__  # KeyError's would quote the message


class CompilerBug(AssertionError):
    """A broken invariant of the compiler: never the user's mistake."""


class SourceWarning(UserWarning):
    """The source is valid, but almost surely not what was meant."""


class ExtentWarning(SourceWarning):
    """An index runs over dimensions that may differ, and stops at the shortest."""


Caution = tuple[str, str]  # a SourceWarning as the disk cache holds it: the name of its class, and its text


def warn_of_source(cautions: Iterable[Caution]) -> None:
    for kind, text in cautions:
        warnings.warn(text, ExtentWarning if kind == ExtentWarning.__name__ else SourceWarning, stacklevel=3)
