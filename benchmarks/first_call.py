"""Print the milliseconds that `import tcdsl` takes after NumPy's; then those of a layer's first and second call.

python -m benchmarks.first_call dense early d_W
"""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable


def show_time(action: Callable[[], object]) -> None:
    start = time.perf_counter()
    action()
    print((time.perf_counter() - start) * 1e3)


if __name__ == "__main__":
    importlib.import_module("numpy")
    show_time(lambda: importlib.import_module("tcdsl"))
    if sys.argv[1:]:
        from benchmarks.layers import LAYERS

        set_, name, pass_ = sys.argv[1:]
        layer = LAYERS[set_][name]
        arrays = layer.arrays("contiguous")
        for _ in range(2):
            show_time(lambda: layer.call(pass_, *arrays)())
