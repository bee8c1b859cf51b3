"""Syntax errors in the user's words: from where parsing stopped and what could have come next.

Y(i) = X(i) ** 2   ->   "`**` is not an operator", help: write pow(x, y)
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection

from tcdsl.parser.builder import COMPLEX_TYPES, TYPES
from tcdsl.parser.loop_mistakes import loop_error
from tcdsl.parser.text import open_brackets, without_comments
from tcdsl.support.errors import Source, SourceError, Span
from tcdsl.support.spelling import did_you_mean

RESERVED = (
    frozenset({"def", "where", "in", "exists", "if", "inf", "nan", "true", "false", *TYPES}) - COMPLEX_TYPES.keys()
)

_TOKEN = re.compile(
    r"\.?[0-9][A-Za-z0-9_.]*|[A-Za-z_][A-Za-z0-9_]*|<=>|->|<<|>>|&&|\|\||\?\?|[-+*/%]=!?|[<>=!]=|.", re.DOTALL
)

_LOOKALIKES = {
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-"),
    **dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}\N{ASTERISK OPERATOR}", "*"),
    **dict.fromkeys("\N{DIVISION SIGN}\N{DIVISION SLASH}", "/"),
    "\N{LESS-THAN OR EQUAL TO}": "<=",
    "\N{GREATER-THAN OR EQUAL TO}": ">=",
    "\N{NOT EQUAL TO}": "!=",
    "\N{RIGHTWARDS ARROW}": "->",
    "\N{INFINITY}": "inf",
}

# Habits from other languages. Each pattern is tried on the text around the place where parsing stopped.
_FOREIGN = {
    r"\*\*": "write pow(x, y) for a power",
    r"//": "`/` already rounds integers down, and a comment starts with `#`",
    r"/\*": "a comment starts with `#`",
    r"[\[\]]": "subscripts go in round brackets: X(i, j)",
    r"-=!?": "add the negation: T(i) += -x",
    r"/=!?": "multiply by the reciprocal: T(i) *= 1.0 / x",
    r"(<<|>>|[&|^])=!?": "write it out: T(i) = T(i) | x. On bools, `max=` is an or, and `min=` an and",
    r"\band\b": "write `&&`",
    r"\bor\b": "write `||`",
    r"\bnot\b": "write `!`",
    r"\.\.": "a range is written `i in a:b`",
}

# The grammar's terminals, in the order in which a message lists them.
_EXPECTED = {
    "DEF": "`def`",
    "TYPE": "a type",
    "NAME": "a name",
    "_EXISTS": "`exists`",
    "_IF": "`if`",
    "_IN": "`in`",
    "OPEN": "`(`",
    "_EQUALS": "`=`",
    "REDUCTION": "a reduction such as `+=!`",
    "PLUS": "an operator",
    "COLON": "`:`",
    "COMMA": "`,`",
    "CLOSE": "`)`",
    "_ARROW": "`->`",
    "LBRACE": "`{`",
    "CLOSE_BRACE": "`}`",
}


def syntax_error(source: Source, position: int | None, expected: Collection[str]) -> SourceError:
    """`position` is that of the first token that cannot stand where it does, or None at the end."""
    text = source.text
    before = without_comments(text[:position]).rstrip()
    if position is None:
        span = Span(source, max(len(before) - 1, 0), len(before))
        hint = _unclosed(source, len(text)) or ("end the def with `}`" if "CLOSE_BRACE" in expected else None)
        return SourceError(f"the text ends where {_describe(expected)} is expected", span, hint=hint)

    match = _TOKEN.match(text, position)
    assert match is not None
    found, span = match[0], Span(source, position, match.end())
    if not (found.isascii() and found.isprintable()):
        return _strange_character(found, span)
    if foreign := _foreign_habit(span, before) or loop_error(without_comments(text), span, expected):
        return foreign
    if re.match(r"\.?[0-9]", found) and "NUMBER" in expected:
        product = re.fullmatch(r"([0-9.]+)([A-Za-z_]\w*)", found)
        hint = f"for a product, write {product[1]}*{product[2]}" if product and product[2] != "x" else None
        return SourceError(f"`{found[:40]}` is not a number", span, hint=hint or "write 12, 0x1F, 0.5 or 1e-3")

    last = re.search(r"(?:[A-Za-z_]\w*|[-+*/%<>=!&|^~?]+)$", before[-100:])
    previous = last[0] if last else before[-1:]
    previous_span = Span(source, len(before) - len(previous), len(before))
    if found in RESERVED and "NAME" in expected and "CLOSE_BRACE" not in expected and "PLUS" not in expected:
        if found == "if" and "NUMBER" in expected:
            return SourceError("`if` cannot start an expression", span, hint="write `cond ? a : b`")
        if found != "where" or "NUMBER" not in expected:
            return _reserved(found, span)
    if previous == "return":
        return SourceError("there is no `return`", previous_span, hint="a def returns the outputs listed after `->`")
    if previous in ("break", "continue") and "REDUCTION" in expected:
        hint = "a loop takes all its turns: skip a statement with `where if cond`"
        return SourceError(f"there is no `{previous}`", previous_span, hint=hint)
    if previous in TYPES and previous in RESERVED and "OPEN" in expected:
        return SourceError(
            f"`{previous}` is a type, and cannot be a name or a value",
            previous_span,
            hint=f"cast with {previous}(x), or choose another name",
        )
    hint = _hint(found, previous, expected) or (_unclosed(source, position) if "CLOSE" in expected else None)
    return SourceError(f"expected {_describe(expected)}, but found `{found[:40]}`", span, hint=hint)


def _describe(expected: Collection[str]) -> str:
    if "NUMBER" in expected:
        return "an expression"
    if "CLOSE_BRACE" in expected:
        return "an operator, a statement or `}`" if "PLUS" in expected else "a statement or `}`"
    hidden = {"OPEN"} if "PLUS" in expected else set()
    *others, last = [word for name, word in _EXPECTED.items() if name in expected and name not in hidden]
    return f"{', '.join(others)} or {last}" if others else last


def _hint(found: str, previous: str, expected: Collection[str]) -> str | None:
    if "DEF" in expected:
        return "a file holds only defs: def name(float(N) X) -> (Y) { Y(i) = X(i) }"
    if "_ARROW" in expected:
        return "list the outputs after the inputs: -> (Y)"
    if "LBRACE" in expected:
        return "the statements go between `{` and `}`, and several outputs in brackets: -> (A, B)"
    if "TYPE" in expected and not {"NAME", "NUMBER"} & set(expected):
        return did_you_mean(found, TYPES) or "an input is written `float(N, M) X` or `int stride`"
    if "_EXISTS" in expected or (previous == "where" or "_IN" in expected):
        return "a clause is `i in a:b`, `x = expr`, `exists expr` or `if cond`, with commas only between them"
    if "REDUCTION" in expected:
        return did_you_mean(previous, ["where"]) or (
            "a statement is written `Y(i) = ...` or `Y(i) +=! ...`; if none starts here, an operator is missing"
        )
    if "NUMBER" in expected and previous not in ("(", ","):
        return "`+` cannot start an expression: remove it" if found == "+" else f"put a value after `{previous}`"
    if "COLON" in expected:
        return "a range is written `i in a:b`, and a choice `cond ? a : b`"
    if "CLOSE_BRACE" in expected:
        return {
            "def": "end the def before this one with `}`",
            "if": "a guard is a clause: `where if cond`, or `, if cond` after another; a choice is `cond ? a : b`",
            ")": "this bracket closes nothing: remove it",
            "??": "only a read can be padded; to pad with another, write A(i) ?? (B(i) ?? 0)",
            "=": "compare with `==`; otherwise the statement before this one is incomplete",
        }.get(found)
    return "compare with `==`" if found == "=" and "PLUS" in expected else None


def _unclosed(source: Source, position: int) -> str | None:
    if opened := open_brackets(source, position):
        bracket = Span(source, opened[-1], opened[-1] + 1)
        return f"the `(` at line {bracket.line}, column {bracket.column} is still open"
    return None


def _reserved(word: str, span: Span) -> SourceError:
    return SourceError(f"`{word}` is a reserved word", span, hint=f"choose another name, such as {word}_")


def _foreign_habit(found: Span, before: str) -> SourceError | None:
    source, position, end = found.source, found.start, found.end
    start = max(len(before) - 8, 0)
    for pattern, hint in _FOREIGN.items():
        for match in re.compile(pattern).finditer(source.text, start, end + 8):
            is_previous_word = match.end() == len(before) and match[0].isalpha()
            if (match.start() < end and position < match.end()) or is_previous_word:
                span = Span(source, match.start(), match.end())
                return SourceError(f"`{match[0]}` is not an operator of this language", span, hint=hint)
    return None


def _strange_character(character: str, span: Span) -> SourceError:
    name = unicodedata.name(character, "").lower()
    plain = _LOOKALIKES.get(character) or unicodedata.normalize("NFKC", character)
    if character == "\0":
        hint = "if the text is in UTF-16, save it as UTF-8"
    elif plain.isascii() and plain.isprintable() and not plain.isdigit():
        hint = f"type `{plain}` instead"
    else:
        hint = "outside comments, only ASCII is allowed" if character.isprintable() else "delete it"
    code = f"U+{ord(character):04X}"
    return SourceError(f"unexpected character {code}{f' ({name})' if name else ''}", span, hint=hint)
