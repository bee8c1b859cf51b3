"""Names for sizes too long to print. A declaration has no `where`, so it repeats shared parts, perhaps exponentially.

float(<long>) T   ->   bool(0, size) sized   sized(i, j) = true where t1 = ..., j in 0:<long>   float(size) T
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcdsl.arith.logic import TRUE
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Def, Expr, Index, Statement, Var, walk
from tcdsl.ir.types import Type
from tcdsl.transforms.autodiff.draft import Draft

_LONGEST = 1000  # nodes


def with_long_inputs_named(definition: Def) -> tuple[Def, list[Expr]]:
    """Each long size of an input as a size name, and the conditions that these names must meet."""
    draft = Draft(definition)
    sizes = dict.fromkeys(size for parameter in definition.parameters for size in parameter.shape)
    names = {size: Var(draft.name("size")) for size in sizes if _is_long(size)}
    return _resized(definition, names), [build.binary("==", name, size) for size, name in names.items()]


def with_long_sizes_named(definition: Def) -> Def:
    """Each long size of a written tensor as a new name, which takes its value from a range."""
    draft = Draft(definition)
    names: dict[Expr, Var] = {}
    binders: list[Statement] = []
    for statement in definition.statements:
        for size, left in zip(definition.tensors[statement.target].shape, statement.subscripts, strict=True):
            if size not in names and _is_long(size):
                names[size] = Var(draft.name("size"))
                if not (isinstance(left, Var) and Index(left.name, ZERO, size) in statement.indices):
                    empty = draft.declare("sized", Type.BOOL, [ZERO, size])
                    binders.append(replace(draft.everywhere(empty), value=TRUE))
    tensors = {**{binder.target: draft.tensors[binder.target] for binder in binders}, **definition.tensors}
    return _resized(replace(definition, tensors=tensors, body=(*binders, *definition.body)), names)


def _is_long(size: Expr) -> bool:
    lengths: dict[Expr, int] = {}
    for node in walk(size):
        lengths[node] = 1 + sum(lengths[operand] for operand in node.operands)
    return lengths[size] > _LONGEST


def _resized(definition: Def, names: Mapping[Expr, Var]) -> Def:
    def named(shape: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(names.get(size, size) for size in shape)

    return replace(
        definition,
        parameters=tuple(replace(parameter, shape=named(parameter.shape)) for parameter in definition.parameters),
        tensors={name: replace(tensor, shape=named(tensor.shape)) for name, tensor in definition.tensors.items()},
    )
