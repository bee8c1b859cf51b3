"""Colours for .tc text: a Pygments lexer, whose words are those of the grammar and the builtin table.

for_terminal("Y(i) = exp(X(i))")   ->  the text, with colours if standard output is a terminal
as_html("Y(i) = X(i) < 0")         ->  '<div ...>Y(i) ... &lt; ...</div>'
"""

from __future__ import annotations

import os
import re
import sys
from typing import Any, ClassVar

import lark
import pygments
from pygments import token
from pygments.formatters.html import HtmlFormatter
from pygments.formatters.terminal import TerminalFormatter
from pygments.lexer import RegexLexer, bygroups, words

from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.support import resources


def _rules() -> list[tuple[Any, ...]]:
    grammar = (resources.folder("grammars") / "tc.lark").read_text(encoding="utf-8")
    terminals = lark.Lark(grammar, parser=None, lexer="basic").terminals
    pattern = {terminal.name: terminal.pattern.to_regexp() for terminal in terminals}
    keywords = [text for text in pattern.values() if re.fullmatch(r"[a-z]+\\b", text)]
    heading = bygroups(token.Keyword, token.Whitespace, token.Name.Function)  # type: ignore[no-untyped-call]
    return [
        (r"[\s\ufeff]+", token.Whitespace),
        (r"#[^\r\n]*", token.Comment.Single),
        (rf"({pattern['DEF']})(\s+)(\w+)", heading),
        ("|".join([*keywords, pattern["FOR"], rf"{pattern['REVERSED']}(?=[^)?]*:)"]), token.Keyword),
        (pattern["CONSTANT"], token.Keyword.Constant),
        (f"{pattern['TYPE']}|{pattern['COMPLEX_TYPE']}", token.Keyword.Type),
        (pattern["REDUCTION"] + "(?!=)", token.Operator.Word),
        (words(BUILTINS, suffix=r"(?=\s*\()"), token.Name.Builtin),
        (pattern["NAME"], token.Name),
        (f"{pattern['NUMBER']}|{pattern['AXIS']}", token.Number),
        (rf"[(){{}},;]|{pattern['ELLIPSIS']}", token.Punctuation),
        (r"[-+*/%<>=!&|^~?:]", token.Operator),
    ]


class TcLexer(RegexLexer):
    """The tensor expressions of tcdsl."""

    name = "TC"
    aliases = ("tc", "tcdsl")
    filenames = ("*.tc",)
    tokens: ClassVar[dict[str, list[Any]]] = {"root": _rules()}


def _highlight(text: str, formatter: Any) -> str:
    return str(pygments.highlight(text, TcLexer(stripnl=False, ensurenl=False), formatter))


def for_terminal(text: str) -> str:
    wants_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return _highlight(text, TerminalFormatter()) if wants_colour else text


def as_html(text: str) -> str:
    # A notebook has no style sheet for it, and its theme may be dark.
    return _highlight(text, HtmlFormatter(noclasses=True, prestyles="color: #000; background: #f8f8f8; padding: 0.5em"))
