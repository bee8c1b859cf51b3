"""Calls on PyTorch tensors. This package is imported when the first tensor is seen.

`entry` takes a call, and `outputs` its `out=`. `autograd` records it, and `eager` runs it on the tensors' memory or,
for tensors that are only being traced, `custom_op` makes it one node of a graph. `reverse` has what a recorded call
saves, and its backward pass. `tensors` converts arguments, and `shapes` predicts results. `shortcuts` takes
an operator of `tcdsl.ops` straight to `eager`.
"""

from tcdsl.interop.pytorch import requirements

requirements.check()

from tcdsl.interop.pytorch import autograd  # noqa: E402, F401  The operator must never exist without its derivative.
