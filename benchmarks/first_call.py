"""Print the seconds from `import tcdsl` to a layer's first result: parsing, deriving, compiling and running.

python -m benchmarks.first_call dense early d_W
"""

from __future__ import annotations

import sys
import time

from benchmarks.layers import LAYERS

if __name__ == "__main__":
    set_, name, pass_ = sys.argv[1:]
    layer = LAYERS[set_][name]
    arrays = layer.arrays("contiguous")
    start = time.perf_counter()
    layer.call(pass_, *arrays)()
    print(time.perf_counter() - start)
