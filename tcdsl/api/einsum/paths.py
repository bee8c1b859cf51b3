"""`optimize=`: the order in which `einsum` contracts its operands, given or searched for.

parse_optimize(["einsum_path", (1, 2), (0, 1)], 3)     ->  ((1, 2), (0, 1))
parse_optimize("greedy", 3).find(labels, output, sizes)   ->  the same kind of path
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcdsl.api.einsum.subscripts import Labels
from tcdsl.support.errors import ArgumentError, ShapeError
from tcdsl.support.spelling import counted

Path = tuple[tuple[int, ...], ...]  # the operands that each step takes out of the list; its result goes on the end

_METHODS = ("auto", "greedy", "optimal")
_MOST_FOR_EVERY_ORDER = 6  # operands; trying every order of 7 takes about a second
_FORMS = 'use True, False, "greedy", "optimal", ("greedy", most_elements) or a path: ["einsum_path", (0, 1), ...]'


class PathError(ShapeError, RuntimeError):
    """NumPy raises a RuntimeError for this."""


@dataclass(frozen=True)
class Search:
    method: str = "auto"
    most_elements: int | None = None  # of a temporary

    def find(self, operands: Sequence[Labels], output: Labels, sizes: Mapping[str, int]) -> Path:
        if len(operands) < 3:
            return ()
        from opt_einsum.paths import get_path_fn

        # Numbers, since sets of strings have another order in every process.
        number = {label: position for position, label in enumerate(sizes)}
        inputs = [frozenset(number[label] for label in labels) for labels in operands]
        extents = {number[label]: max(size, 1) for label, size in sizes.items()}
        is_too_many = self.method == "optimal" and len(operands) > _MOST_FOR_EVERY_ORDER
        search: Any = get_path_fn("auto" if is_too_many else self.method)
        limit = None if self.most_elements is None else max(self.most_elements, 1)
        return tuple(tuple(sorted(step)) for step in search(inputs, frozenset(map(number.get, output)), extents, limit))


def parse_optimize(optimize: Any, count: int) -> Path | Search:
    """`count` is the number of operands. Even False searches, as every order gives the same sum."""
    match optimize:
        case None | bool() | np.bool_():
            return Search()
        case str() if optimize in _METHODS:
            return Search(optimize)
        case ["einsum_path", *steps]:
            return _checked(steps, count)
        case [str() as method, int() | float() | np.number() as limit] if method in _METHODS:
            return Search(method, int(max(limit, 0)) if limit < np.inf else None)
        case [[*_], *_]:  # as opt_einsum and JAX give it
            return _checked(optimize, count)
    raise ArgumentError(f"einsum does not know optimize={optimize!r}", hint=_FORMS)


def _checked(steps: Sequence[Any], count: int) -> Path:
    hint = "each step takes operands out of the list by position, and puts its result on the end, until one is left"
    for step in steps:
        if not isinstance(step, list | tuple) or not all(isinstance(n, numbers.Integral) for n in step):
            raise ArgumentError(f"a step of a path must be a tuple of integers, but is {step!r}", hint=hint)
        if not step or len(set(step)) < len(step) or not all(0 <= n < count for n in step):
            raise PathError(f"the step {tuple(step)} of the path does not fit {counted(count, 'operand')}", hint=hint)
        count -= len(step) - 1
    if count > 1:
        raise PathError(f"the path ends with {count} operands left", hint=hint)
    return tuple(tuple(sorted(map(int, step))) for step in steps)
