"""Labels and types to the text of one def, whose statements contract the operands a few at a time.

ij,jk,k   ->   T1(j) +=! X1(j, k) * X2(k)   Result(i) +=! X0(i, j) * T1(j)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tcdsl.api.einsum.operands import Operand
from tcdsl.api.einsum.paths import Path, Search
from tcdsl.api.einsum.subscripts import Labels
from tcdsl.api.einsum.types import Types, converted, is_safe
from tcdsl.ir.types import Type


@dataclass(frozen=True, eq=False)
class _Factor:
    text: str
    labels: Labels  # each once, and without the broadcast ones


class Writer:
    def __init__(
        self,
        inputs: Sequence[Labels],
        output: Labels,
        sizes: Mapping[str, int],
        operands: Sequence[Operand],
        types: Types,
    ) -> None:
        self.output, self.sizes = output, sizes
        self.type, self.stored = types.computed, types.stored
        self.working = self.type.arithmetic if self.type.is_float else self.type  # halves are rounded only once
        self.parameters: list[str] = []
        self.lines: list[str] = []
        self.temporaries = 0
        self.factors = [self._input(labels, *operand) for labels, operand in zip(inputs, operands, strict=True)]

    def source(self, path: Path | Search) -> str:
        for position, factor in enumerate(list(self.factors)) if self.factors[1:] else ():
            if self._needed([factor]) != factor.labels:  # a label of one operand alone is summed first
                self._contract([factor])
                if not isinstance(path, Search):  # whose steps count on the operands' places
                    self.factors.insert(position, self.factors.pop())
        if isinstance(path, Search):
            path = path.find([factor.labels for factor in self.factors], self.output, self.sizes)
        for positions in path[:-1]:
            self._contract([self.factors[position] for position in positions])
        if self.stored is self.type:
            self._assign("Result", self.output, self.factors)
        else:
            self.lines.append(_declaration(self.type, "Total", self.output))
            self._assign("Total", self.output, self.factors)
            value = converted(_element("Total", self.output), self.type, self.stored)
            self.lines.append(f"{_element('Result', self.output)} = {value}")
        result = _declaration(self.stored, "Result", self.output)
        return "\n  ".join([f"def einsum({', '.join(self.parameters)}) -> ({result}) {{", *self.lines]) + "\n}\n"

    def _input(self, labels: Labels, shape: tuple[int, ...], type: Type) -> _Factor:
        name = f"X{len(self.parameters)}"
        subscripts = [label if size == self.sizes[label] else "0" for label, size in zip(labels, shape, strict=True)]
        self.parameters.append(_declaration(type, name, subscripts))
        # What the computed type holds exactly need not be rounded to it.
        wanted = self.working if is_safe(type, self.type) else self.type
        text = _element(name, subscripts) if type is self.type else converted(_element(name, subscripts), type, wanted)
        return _Factor(text, tuple(label for label in dict.fromkeys(subscripts) if label != "0"))

    def _needed(self, group: Sequence[_Factor]) -> Labels:
        """The labels of `group` that the output or another factor has."""
        outside = {*self.output, *(label for factor in self.factors if factor not in group for label in factor.labels)}
        return tuple(dict.fromkeys(label for factor in group for label in factor.labels if label in outside))

    def _contract(self, group: Sequence[_Factor]) -> None:
        self.temporaries += 1
        name, labels = f"T{self.temporaries}", self._needed(group)
        self.lines.append(_declaration(self.working, name, labels))
        self._assign(name, labels, group)
        self.factors = [factor for factor in self.factors if factor not in group]
        self.factors.append(_Factor(_element(name, labels), labels))

    def _assign(self, name: str, labels: Labels, group: Sequence[_Factor]) -> None:
        add, times = ("max=!", " && ") if self.type is Type.BOOL else ("+=!", " * ")
        reduces = any(label not in labels for factor in group for label in factor.labels)
        self.lines.append(f"{_element(name, labels)} {add if reduces else '='} {times.join(f.text for f in group)}")


def _element(name: str, subscripts: Sequence[str]) -> str:
    return f"{name}({', '.join(subscripts)})" if subscripts else name


def _declaration(type: Type, name: str, subscripts: Sequence[str]) -> str:
    """A broadcast dimension has the subscript 0."""
    dims = ["1" if subscript == "0" else f"N_{subscript}" for subscript in subscripts]
    return f"{type.value}({', '.join(dims)}) {name}"
