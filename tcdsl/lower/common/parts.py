"""A part of a nest's value, moved to an array of its own.

exp(X(i + k)) in a nest over i and k      ->      the nest T(u) = exp(X(u)), and the read T(i + k)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tcdsl.arith.affine import expr_of, form_of, indices_of, interval, is_linear, variable
from tcdsl.arith.extents import Range, maximum, minimum, typical, typical_volume
from tcdsl.arith.fold import number
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.nests.values import Total, converted
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, Reduction, Var, reads, variables, walk
from tcdsl.ir.types import Type


@dataclass(frozen=True)
class Part:
    """The sum of `value` over `summed`, for each point of `axes`."""

    value: Expr
    nest: Nest
    summed: tuple[str, ...]
    axes: Mapping[Expr, Range]  # the part's indices, or its reads' subscripts if these take no more values

    @staticmethod
    def of(value: Expr, nest: Nest, arrays: Mapping[str, Array], summed: tuple[str, ...] = ()) -> Part:
        indices = [index for index in variables(*reads(value), value) if index not in summed]
        by_index = Part(value, nest, summed, {Var(index): nest.ranges[index] for index in indices})
        by_subscript = _by_subscript(value, nest, arrays, summed)
        return by_subscript if by_subscript and by_subscript.size <= by_index.size else by_index

    @property
    def size(self) -> int:
        """The typical one."""
        return typical_volume(high - low + 1 for low, high in self.axes.values())

    def store(self, arrays: dict[str, Array]) -> tuple[Nest, Expr]:
        """Add an array for the part. Gives the nest that fills it, and what to read in the part's place."""
        taken, indices = dict(self.nest.extents), {}
        for axis in self.axes:
            indices[axis] = axis.name if isinstance(axis, Var) else fresh_name(min(indices_of(axis)), taken)
            taken[indices[axis]] = 0
        extents = {indices[axis]: high - low + 1 for axis, (low, high) in self.axes.items()}
        type = self.value.type.stored
        array = new_temporary(arrays, self.nest.written, type, tuple(extents.values()))
        value = replace_outermost(
            self.value, {a: expr_of(variable(indices[a]) + low) for a, (low, _) in self.axes.items()}
        )
        target = Read(array.name, tuple(map(Var, extents)), type)
        extents |= {index: self.nest.extents[index] for index in self.summed}
        reduction = Reduction.SUM if self.summed else None
        writer = Nest(target, extents, converted(value, type), Total(type), reduction, self.summed)
        read = Read(array.name, tuple(expr_of(form_of(a) - low) for a, (low, _) in self.axes.items()), type)
        return writer, converted(read, self.value.type)


def _by_subscript(value: Expr, nest: Nest, arrays: Mapping[str, Array], summed: tuple[str, ...]) -> Part | None:
    axes: dict[Expr, Range] = {}
    # Without a choice in it, the part is wanted only where its plain reads are in bounds.
    may_clip = not any(map(_is_choice, walk(value)))
    for read in reads(value):
        for subscript, size in zip(read.subscripts, arrays[read.tensor].shape, strict=True):
            if not is_linear(form_of(subscript)):
                return None
            kept = [Var(index) for index in sorted(indices_of(subscript)) if index not in summed]
            for axis in [subscript] if len(kept) == len(indices_of(subscript)) > 0 else kept:
                low, high = interval(form_of(axis), nest.ranges)
                if may_clip and not isinstance(read, Padded) and not isinstance(axis, Var):
                    low, high = maximum(low, 0), minimum(high, size - 1)
                known = axes.get(axis, (low, high))
                axes[axis] = (minimum(low, known[0]), maximum(high, known[1]))
    unexplained = indices_of(replace_outermost(value, dict.fromkeys(axes, number(0)))).difference(summed)
    if (
        unexplained
        or all(isinstance(axis, Var) for axis in axes)
        or any(typical(high - low) <= 0 for low, high in axes.values())
    ):
        return None
    return Part(value, nest, summed, axes)


def _is_choice(node: Expr) -> bool:
    """Whether the node can leave a read unused: a condition does, and so does `??` with reads on its right."""
    return node.type is Type.BOOL or (isinstance(node, Padded) and any(reads(node.default)))


def replace_outermost(expr: Expr, replacements: dict[Expr, Expr]) -> Expr:
    if expr not in replacements:
        operands = [replace_outermost(operand, replacements) for operand in expr.operands]
        replacements[expr] = expr.with_operands(operands)
    return replacements[expr]
