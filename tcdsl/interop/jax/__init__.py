"""Calls on JAX's tracers, and on its arrays on a GPU. This package is imported when the first of them is seen.

`entry` takes a call, and `arguments` converts its values. `calls` describes it, and `primitive` makes it one equation
of a jaxpr. That has rules in `derivatives`, `batching` and `lowering`. The last gives XLA a custom call, which
`handler` serves, with `cpu` or `cuda`. `eager` takes a call outside `jit`, which on the CPU `host` runs.
"""

from tcdsl.interop.jax import requirements

requirements.check()

from tcdsl.interop.jax import derivatives  # noqa: E402, F401  The primitive must never exist without its rules.
