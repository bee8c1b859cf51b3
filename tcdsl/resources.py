"""Where the files that ship with the package are.

folder("grammars") / "tc.lark"
"""

from __future__ import annotations

from pathlib import Path
from typing import Literal


def folder(name: Literal["grammars", "library"]) -> Path:
    """A wheel holds these folders inside the package; a checkout has them beside it."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name
