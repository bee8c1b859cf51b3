"""Phrases for messages: suggestions for misspelt names, lists and plurals.

did_you_mean("sqr", ["sqrt", "exp"])             ->  "did you mean sqrt?"
suggest("x", ["pad", "stride"], "parameters")    ->  "the parameters are pad, stride"
listed(["A", "B", "C"]), counted(2, "file")      ->  "A, B and C", "2 files"
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def closest(word: str, known: Iterable[str]) -> str | None:
    by_lowercase = {name.lower(): name for name in known if name != word}
    close = difflib.get_close_matches(word[:100].lower(), by_lowercase, n=1, cutoff=0.65)
    return by_lowercase[close[0]] if close else None


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    close = closest(word, known)
    return f"did you mean {close}?" if close else None


def suggest(name: object, known: Iterable[str], plural: str) -> str:
    """A close name, or else all of them."""
    known = list(known)
    if close := did_you_mean(str(name), known):
        return close
    return f"the {plural} are {', '.join(known)}" if known else f"there are no {plural}"


def listed(names: Iterable[str], joint: str = "and") -> str:
    *most, last = names
    return f"{', '.join(most)} {joint} {last}" if most else last


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
