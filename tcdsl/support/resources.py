"""Where the files that ship with the package are.

folder("grammars") / "tc.lark"
"""

from __future__ import annotations

from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parents[1]


def folder(name: Literal["grammars", "library"]) -> Path:
    """A wheel holds these folders inside the package; a checkout has them beside it."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name
