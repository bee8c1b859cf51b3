"""The subscripts of `einsum`, as a string or as sublists, to a label for each dimension and a size for each label.

split_arguments(A, ([0, 1], B, [1, ...]))            ->  "AB,B...", (A, B)
Subscripts("ij,j...").labels([(2, 3), (3, 4)], ...)  ->  [("i", "j"), ("j", "e0")], ("e0", "i")
"""

from __future__ import annotations

import operator
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tcdsl.support.errors import ArgumentError, ShapeError, Source, Span
from tcdsl.support.spelling import counted

Labels = tuple[str, ...]  # a letter for each dimension; an ellipsis becomes e0, e1, ...

_TOKEN = re.compile(r"\.\.\.|->|\S")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order in which an implicit output sorts them
_FORMS = 'write einsum("ij,jk->ik", A, B), or einsum(A, [0, 1], B, [1, 2], [0, 2])'


class OperandCountError(ArgumentError, ValueError):
    """NumPy raises a ValueError for this."""


def split_arguments(first: Any, rest: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts as a string, and the operands."""
    if isinstance(first, (str, bytes)):
        return first if isinstance(first, str) else first.decode("latin-1"), rest
    arguments = (first, *rest)
    if not rest:
        raise OperandCountError("einsum needs subscripts and at least one operand", hint=_FORMS)
    spec = ",".join([_letters(sublist) for sublist in arguments[1::2]])
    if len(arguments) % 2:
        return f"{spec}->{_letters(arguments[-1])}", tuple(arguments[:-1:2])
    return spec, tuple(arguments[::2])


def _letters(sublist: Any) -> str:
    if not isinstance(sublist, (list, tuple, range)) and getattr(sublist, "ndim", None) != 1:
        found = f"got a {type(sublist).__name__} in place of one"
        message = f"einsum takes its subscripts first, as a string, or as a list after each operand, but {found}"
        raise ArgumentError(message, hint=_FORMS)
    return "".join(["..." if item is Ellipsis else _letter(item) for item in sublist])


def _letter(item: Any) -> str:
    try:
        number = None if isinstance(item, bool) else operator.index(item)
    except TypeError:
        number = None
    if number is None:
        raise ArgumentError(f"a subscript in a list must be an integer or `...`, but is {item!r}", hint=_FORMS)
    if not 0 <= number < len(_LETTERS):
        raise ShapeError(f"the subscript {number} is not in 0..{len(_LETTERS) - 1}", hint="number them from 0")
    return _LETTERS[number]


class Subscripts:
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

    def labels(self, shapes: Sequence[tuple[int, ...]], may_sum_ellipsis: bool) -> tuple[list[Labels], Labels]:
        """Those of each operand, and of the output."""
        if len(shapes) != len(self.inputs):
            count = len(self.inputs)
            message = f"the subscripts are for {counted(count, 'operand')}, but einsum got {len(shapes)}"
            whole = Span(self.source, 0, len(self.source.text))
            raise OperandCountError(message, whole, hint="pass an array for each comma-separated group")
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
        if batch and "..." not in seen and not may_sum_ellipsis:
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


def label_sizes(inputs: Sequence[Labels], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The size of each label, after broadcasting."""
    sizes: dict[str, int] = {}
    owners: dict[str, int] = {}
    for position, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for label, size in zip(labels, shape, strict=True):
            if size != shape[labels.index(label)]:
                message = f"operand {position} repeats {label} on dimensions that differ: its shape is {shape}"
                raise ShapeError(message, hint=f"a diagonal needs the same size wherever {label!r} stands")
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
