"""Hints for a name that was not found.

suggest("strid", ["pad", "stride"], "parameters")   ->  "did you mean stride?"
"""

from __future__ import annotations

from collections.abc import Iterable

from tcdsl.support.errors import Error
from tcdsl.support.spelling import did_you_mean


class UnknownName(Error, AttributeError, KeyError):
    """No def, library file or attribute has this name."""

    __str__ = Error.__str__  # KeyError's would quote the message


def suggest(name: object, known: Iterable[str], plural: str) -> str:
    known = list(known)
    if close := did_you_mean(str(name), known):
        return close
    return f"the {plural} are {', '.join(known)}" if known else f"there are no {plural}"
