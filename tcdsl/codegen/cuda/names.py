"""Any text to a C identifier: the same text, unless C++, CUDA or one of their headers could have a use for it.

X -> X      j0 -> j0_v      Y'2 -> Y_2      größe -> gru00f6u00dfe
"""

from __future__ import annotations

import re

from tcdsl.codegen.cuda.helpers import HELPERS
from tcdsl.ir.tensor.builtins import BUILTINS

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof union unsigned using virtual void volatile while xor xor_eq
"""
KEYWORDS = frozenset(_KEYWORDS.split())  # of C and C++
_WORDS = """
    threadIdx blockIdx blockDim gridDim warpSize atomicAdd atomicMin atomicMax nvcuda wmma error shared_memory
    assert complex errno i386 linux math_errhandling sched_priority stderr stdin stdout unix
"""
_TAKEN = frozenset([*KEYWORDS, *_WORDS.split(), *HELPERS, *BUILTINS, *(f"{name}f" for name in BUILTINS)])
_LIKE_A_MACRO = re.compile(r"[A-Z][A-Z0-9]{2}[A-Z0-9_]*|[A-Z]{2}_.*|[A-Z]_[A-Za-z0-9]{2}.*|M_E|[FRWX]_OK|(cuda|SNAN).*")
_LIKE_A_TYPE = re.compile(r"char(8|16|32)_t|wchar_t|(sa|si|st|sigev)_.*")


def plain(text: str) -> str:
    """Letters, digits and single underscores, starting with a letter."""
    letters = "".join(c if c.isascii() else f"u{ord(c):04x}" for c in text)
    words = re.sub(r"[^A-Za-z0-9]+", "_", letters).strip("_")
    return words if words[:1].isalpha() else f"v{words}"


class Identifiers:
    """The identifiers of one function."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._counts: dict[str, int] = {}

    def new(self, text: str) -> str:
        stem = plain(re.sub(r"\.\d+$", "", text))
        while True:
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = stem if count == 1 else f"t{count}" if stem == "t" else f"{stem}_{count}"
            is_numbered = re.fullmatch(r"[A-Z]_\d+", name)
            if name in _TAKEN or _LIKE_A_TYPE.fullmatch(name) or (_LIKE_A_MACRO.fullmatch(name) and not is_numbered):
                name += "_v"
            if name not in self._used:
                self._used.add(name)
                return name
