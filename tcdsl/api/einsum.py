"""`numpy.einsum`'s subscripts to one def, whose statements contract the operands two at a time.

einsum_function("ij,jk,k", A, B, x)
    ->  T1(j) +=! X1(j, k) * X2(k)   Result(i) +=! X0(i, j) * T1(j)
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapters
from tcdsl.api.function import Function
from tcdsl.api.program import define
from tcdsl.driver.options import using
from tcdsl.driver.spec import DEFAULT_TYPICAL, Dynamic
from tcdsl.ir.dtypes import STORED_TYPES, dtype_of, type_of
from tcdsl.ir.types import Type, promote
from tcdsl.support.errors import ArgumentError, Error, ShapeError, Source, Span
from tcdsl.support.spelling import counted
from tcdsl.support.untraced import is_compiling

Labels = tuple[str, ...]  # a letter for each dimension; an ellipsis becomes e0, e1, ...
Operand = tuple[tuple[Any, ...], Type]  # a size is an int or a Dynamic

_TOKEN = re.compile(r"\.\.\.|->|\S")


def einsum(spec: str, /, *arrays: Any, out: Any = None, options: Any = None) -> Any:
    """`numpy.einsum(spec, *arrays)`, as one compiled def."""
    if is_compiling():
        with using(options):
            return adapters.torch.einsum(spec, arrays, out)
    return einsum_function(spec, *arrays)(*arrays, out=out, options=options)


def einsum_function(spec: str, /, *arrays: Any) -> Function:
    """The Function that `einsum` calls for these arrays or Specs: `einsum(X0, X1, ...) -> (Result)`."""
    if not isinstance(spec, str):
        message = f"einsum takes its subscripts first, as a string, but got a {type(spec).__name__}"
        raise ArgumentError(message, hint='write einsum("ij,jk->ik", A, B)')
    return _function(spec, tuple([_describe(array, position) for position, array in enumerate(arrays)]))


def _describe(array: Any, position: int) -> Operand:
    """All that is ever read of an operand. Numbers and lists have the shape and type that NumPy gives them."""
    if not hasattr(array, "dtype") and kinds.is_foreign(array):
        array = kinds.from_foreign(array, f"operand {position} of einsum")
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        try:
            array = np.asarray(array)
        except ValueError:
            hint = "give its rows one length"
            raise ArgumentError(f"operand {position} of einsum is a ragged list", hint=hint) from None
    dtype = array.dtype
    element = type_of(dtype) if isinstance(dtype, np.dtype) else STORED_TYPES.get(str(dtype).rpartition(".")[2])
    if element is None:
        kinds.refuse_proxy(array, f"operand {position} of einsum")
        hint = "pass an array of bools, integers or real floats"
        raise ArgumentError(f"operand {position} of einsum has the type {dtype}", hint=hint)
    return tuple(array.shape), element


@functools.lru_cache(maxsize=1024)
def _function(spec: str, operands: tuple[Operand, ...]) -> Function:
    """With no order of contraction to choose, it only matters which sizes are equal and which are 1."""
    if len(operands) < 3:
        numbers = {1: 1}
        alike = [(tuple([numbers.setdefault(n, len(numbers) + 1) for n in shape]), type) for shape, type in operands]
        try:
            return _written(spec, tuple(alike))
        except Error:  # which is raised again below, with the real sizes
            pass
    return _written(spec, operands)


@functools.lru_cache(maxsize=256)
def _written(spec: str, operands: tuple[Operand, ...]) -> Function:
    inputs, output = _Subscripts(spec).labels([shape for shape, _ in operands])
    operands = _with_typical_sizes(inputs, operands)
    shapes = [shape for shape, _ in operands]
    return _defined(_Writer(inputs, output, _sizes(inputs, shapes), operands).source())


def _with_typical_sizes(inputs: Sequence[Labels], operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """A label's Dynamics become one number, which is not 1, since they do not broadcast."""
    typical: dict[str, int] = {}
    for labels, (shape, _) in zip(inputs, operands, strict=True):
        for label, size in zip(labels, shape, strict=True):
            if isinstance(size, Dynamic):
                typical[label] = max(typical.get(label, 2), size.typical_or(DEFAULT_TYPICAL))

    def numbers(labels: Labels, shape: Sequence[Any]) -> tuple[int, ...]:
        return tuple([typical[label] if isinstance(n, Dynamic) else n for label, n in zip(labels, shape, strict=True)])

    return tuple((numbers(labels, shape), type) for labels, (shape, type) in zip(inputs, operands, strict=True))


@functools.lru_cache(maxsize=256)
def _defined(source: str) -> Function:
    """Sizes are symbolic, so shapes that contract in one order share a Function."""
    return define(source, "<einsum>")["einsum"]


class _Subscripts:
    def __init__(self, spec: str) -> None:
        self.source = Source("<subscripts>", spec)
        self.inputs: list[list[Span]] = [[]]
        self.output: list[Span] | None = None
        term = self.inputs[0]
        for match in _TOKEN.finditer(spec):
            text, token = match[0], Span(self.source, *match.span())
            if text in (",", "->"):
                if self.output is not None:
                    raise ShapeError(f"`{text}` cannot follow `->`", token, hint="einsum has one output")
                term = []
                if text == ",":
                    self.inputs.append(term)
                else:
                    self.output = term
            elif text == "..." and any(other.text == text for other in term):
                raise ShapeError("an operand or output can have only one `...`", token, hint="name the dimensions")
            elif text == "..." or (text.isascii() and text.isalpha()):
                term.append(token)
            else:
                hint = "write ASCII letters, `...`, `,` and `->`, as in ...ij,jk->...ik"
                raise ShapeError(f"{text!r} is not a subscript", token, hint=hint)

    def labels(self, shapes: Sequence[tuple[int, ...]]) -> tuple[list[Labels], Labels]:
        """Those of each operand, and of the output."""
        if len(shapes) != len(self.inputs):
            count = len(self.inputs)
            message = f"the subscripts are for {counted(count, 'operand')}, but einsum got {len(shapes)}"
            whole = Span(self.source, 0, len(self.source.text))
            raise ArgumentError(message, whole, hint="pass an array for each comma-separated group")
        unnamed = [self._unnamed(position, shape) for position, shape in enumerate(shapes)]
        batch = tuple(f"e{axis}" for axis in range(max(unnamed)))
        inputs = [_expand(term, batch[len(batch) - count :]) for term, count in zip(self.inputs, unnamed, strict=True)]
        uses = Counter(label for labels in inputs for label in labels if label not in batch)
        if self.output is None:
            return inputs, (*batch, *sorted(label for label, count in uses.items() if count == 1))
        seen: set[str] = set()
        for token in self.output:
            if token.text in seen:
                raise ShapeError(f"the output has {token.text} twice", token, hint="keep one")
            if token.text != "..." and token.text not in uses:
                hint = f"use {token.text} in an operand, or remove it"
                raise ShapeError(f"the output has {token.text}, but no operand does", token, hint=hint)
            seen.add(token.text)
        if batch and "..." not in seen:
            arrow = self.source.text.index("->")
            hint = "add `...` to the output; to sum over those dimensions, name them"
            raise ShapeError(
                "the output leaves out the operands' `...`", Span(self.source, arrow, arrow + 2), hint=hint
            )
        return inputs, _expand(self.output, batch)

    def _unnamed(self, position: int, shape: tuple[int, ...]) -> int:
        """How many dimensions of an operand its ellipsis stands for."""
        term = self.inputs[position]
        named = sum(token.text != "..." for token in term)
        if named > len(shape) or len(term) == named < len(shape):
            raise ShapeError(
                f"operand {position} has the shape {shape}, but is given {counted(named, 'subscript')}",
                Span(self.source, term[0].start, term[-1].end) if term else None,
                hint="give it a letter for each dimension, or `...` for several",
            )
        return len(shape) - named


def _expand(term: Sequence[Span], batch: Labels) -> Labels:
    return tuple(label for token in term for label in (batch if token.text == "..." else (token.text,)))


def _sizes(inputs: Sequence[Labels], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The size of each label, after broadcasting."""
    sizes: dict[str, int] = {}
    owners: dict[str, int] = {}
    for position, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for label, size in zip(labels, shape, strict=True):
            if size != shape[labels.index(label)]:
                message = f"operand {position} repeats {label} on dimensions that differ: its shape is {shape}"
                raise ShapeError(message, hint="a diagonal needs equal sizes")
            if sizes.get(label, 1) == 1:
                sizes[label], owners[label] = size, position
            elif size not in (1, sizes[label]):
                name, owner = label if len(label) == 1 else "a dimension of `...`", owners[label]
                raise ShapeError(
                    f"{name} has the size {sizes[label]} in operand {owner}, but {size} in operand {position}",
                    note=f"their shapes are {shapes[owner]} and {shape}",
                    hint="the sizes must be equal, or one of them 1",
                )
    return sizes


def _result_type(types: Sequence[Type]) -> Type:
    try:
        result = type_of(np.result_type(*map(dtype_of, types)))
    except TypeError:  # NumPy has no rule for bfloat16 with most other types
        result = None
    return result or functools.reduce(promote, types)


@dataclass(frozen=True, eq=False)
class _Factor:
    text: str
    labels: Labels  # each once, and without the broadcast ones


class _Writer:
    def __init__(
        self, inputs: Sequence[Labels], output: Labels, sizes: Mapping[str, int], operands: Sequence[Operand]
    ) -> None:
        self.output, self.sizes = output, sizes
        self.type = _result_type([type for _, type in operands])
        self.working = self.type.arithmetic if self.type.is_float else self.type  # halves are rounded only once
        self.parameters: list[str] = []
        self.lines: list[str] = []
        self.temporaries = 0
        self.factors = [self._input(labels, *operand) for labels, operand in zip(inputs, operands, strict=True)]

    def source(self) -> str:
        for factor in list(self.factors) if self.factors[1:] else ():
            if self._needed([factor]) != factor.labels:  # a label of one operand alone is summed first
                self._contract([factor])
        for positions in self._order()[:-1]:
            self._contract([self.factors[position] for position in positions])
        self._assign("Result", self.output, self.factors)
        result = _declaration(self.type, "Result", self.output)
        return "\n  ".join([f"def einsum({', '.join(self.parameters)}) -> ({result}) {{", *self.lines]) + "\n}\n"

    def _input(self, labels: Labels, shape: tuple[int, ...], type: Type) -> _Factor:
        name = f"X{len(self.parameters)}"
        subscripts = [label if size == self.sizes[label] else "0" for label, size in zip(labels, shape, strict=True)]
        self.parameters.append(_declaration(type, name, subscripts))
        read = _element(name, subscripts)
        text = read if type in (self.type, self.working) else f"{self.working.value}({read})"
        return _Factor(text, tuple(label for label in dict.fromkeys(subscripts) if label != "0"))

    def _order(self) -> list[tuple[int, ...]]:
        """The factors that each step takes out of the list; its result goes on the end."""
        if len(self.factors) < 3:
            return []
        from opt_einsum.paths import auto

        # Numbers, since sets of strings have another order in every process.
        numbers = {label: number for number, label in enumerate(self.sizes)}
        inputs = [frozenset(numbers[label] for label in factor.labels) for factor in self.factors]
        sizes = {numbers[label]: max(size, 1) for label, size in self.sizes.items()}
        return [tuple(sorted(step)) for step in auto(inputs, frozenset(map(numbers.get, self.output)), sizes)]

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
