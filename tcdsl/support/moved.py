"""Keeps modules of earlier releases importable, since pickles and users' code name them.

from tcdsl.api.spec import Spec   ->   the class that is now in tcdsl.driver.spec

When a module that a release's fixtures name is gone, give it a row. When it stays but such a name leaves it, import
the name there.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module that is gone, the present path of each of its names that is still wanted.
_MOVED = {
    "tcdsl.api.dispatch": {"RecompileWarning": "tcdsl.RecompileWarning"},
    "tcdsl.api.executable": {"Plan": "tcdsl.driver.signature.CallSignature"},
    "tcdsl.api.names": {"UnknownName": "tcdsl.support.errors.UnknownName"},
    "tcdsl.api.origin": {"_restore": "tcdsl.driver.origin._restore"},
    "tcdsl.api.spec": {"Spec": "tcdsl.Spec"},
    "tcdsl.measure": {
        **{name: f"tcdsl.tuning.measure.{name}" for name in ("best_time", "peak_flops", "peak_bandwidth")},
        "count_flops": "tcdsl.tuning.flops.count_flops",
    },
}


class _Importer:
    """Python's finder and loader protocols. It is asked last, so only about modules that have no file."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        # Deriving from `importlib.abc.Loader` would slow `import tcdsl`.
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for old_name, path in _MOVED[module.__name__].items():
            home, _, name = path.rpartition(".")
            setattr(module, old_name, getattr(importlib.import_module(home), name))


def keep_importable() -> None:
    sys.meta_path.append(_Importer())
