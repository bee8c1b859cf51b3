"""Bytes to source text, and the limits that can be checked before parsing.

decode(b"\\xef\\xbb\\xbfdef f ...", "f.tc")   ->   Source("f.tc", "def f ...")
"""

from __future__ import annotations

import codecs
import re

from tcdsl.support.errors import LimitError, Source, SourceError, Span

MAX_SOURCE_BYTES = 2**20
MAX_NESTING = 100
MAX_LOOP_DEPTH = 16
MAX_RANK = 64
MAX_INDICES = 128
MAX_STATEMENTS = 5000
MAX_INLINED_NODES = 100_000

_COMMENT = re.compile(r"#[^\r\n]*")
_BRACKET = re.compile(r"[()]")


def decode(data: bytes, name: str) -> Source:
    _check_size(len(data), name)
    hint = "save the file as UTF-8"
    if encoding := _wide_encoding(data):
        raise SourceError(f"the text is in {encoding}, not UTF-8", Span(Source(name, ""), 0, 0), hint=hint)
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return Source(name, data.decode("utf-8"))
    except UnicodeDecodeError as error:
        at = len(data[: error.start].decode("utf-8"))
        span = Span(Source(name, data.decode("utf-8", "replace")), at, at + 1)
        raise SourceError(f"the byte 0x{data[error.start]:02X} is not UTF-8", span, hint=hint) from None


def _wide_encoding(data: bytes) -> str | None:
    """By the BOM, or else by the zeros between the first ASCII letters."""
    zeros = tuple(byte == 0 for byte in data[:4])
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) or zeros.count(True) == 3:
        return "UTF-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "UTF-16"
    return "UTF-16" if zeros in ((True, False) * 2, (False, True) * 2) else None


def check_limits(source: Source) -> None:
    _check_size(len(source.text[: MAX_SOURCE_BYTES + 1].encode("utf-8", "replace")), source.name)
    open_brackets(source, len(source.text))


def rank_too_high(name: str, rank: int, span: Span) -> LimitError:
    return LimitError(f"{name} has rank {rank}; the limit is {MAX_RANK}", span, hint="merge some of its dimensions")


def too_many_indices(count: int, span: Span) -> LimitError:
    message = f"this statement has {count} indices; the limit is {MAX_INDICES}"
    return LimitError(message, span, hint="split it into several statements")


def too_many_statements(name: str, span: Span) -> LimitError:
    return LimitError(
        f"{name} has more than {MAX_STATEMENTS:,} statements, counting those of the defs that it calls",
        span,
        hint="split it into defs that Python calls one after another",
    )


def expressions_too_long(name: str, span: Span) -> LimitError:
    message = f"the defs that {name} calls in expressions come to more than {MAX_INLINED_NODES:,} names and operations"
    return LimitError(message, span, hint="each call is written out in full; to repeat one many times, use a loop")


def loops_too_deep(span: Span) -> LimitError:
    message = f"loops are nested more than {MAX_LOOP_DEPTH} deep, counting those of the defs that are called"
    return LimitError(message, span, hint="write the loops whose turns are independent as indices")


def without_comments(text: str) -> str:
    """Comments become spaces, so that positions stay."""
    return _COMMENT.sub(lambda comment: " " * len(comment[0]), text)


def _check_size(size: int, name: str) -> None:
    if size > MAX_SOURCE_BYTES:
        raise LimitError(f"{name} is longer than the limit of 1 MiB", hint="split it into several files")


def open_brackets(source: Source, end: int) -> list[int]:
    """The positions of the brackets that are still open at `end`."""
    opened: list[int] = []
    for match in _BRACKET.finditer(without_comments(source.text[:end])):
        if match[0] == "(":
            opened.append(match.start())
            if len(opened) > MAX_NESTING:
                raise LimitError(
                    f"brackets are nested more than {MAX_NESTING} deep",
                    Span(source, match.start(), match.end()),
                    hint="name the inner parts with `where x = ...`",
                )
        elif opened:
            opened.pop()
    return opened
