"""Operator options as plain Python integers, or a ShapeError that names the option.

per_axis(2, "stride", 3, least=1)            ->  (2, 2, 2)
sizes([1, 3, 8, 8], "input_size", 4)         ->  (1, 3, 8, 8)
"""

from __future__ import annotations

import operator
import sys
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.support import spelling
from tcdsl.support.errors import ArgumentError, ShapeError

GREATEST = 2**31 - 1  # the formulas take options as `int`


def integer(value: Any, name: str, least: int | None = 0) -> int:
    number = value
    if type(value) is not int:
        # A size that `torch.export` follows would be fixed by `operator.index`, and narrowed by a test of GREATEST.
        if _is_symbol(value) and (least is None or value >= least):
            return number  # type: ignore[no-any-return]
        try:
            # PyTorch would take the only element of any tensor.
            number = None if isinstance(value, bool) or getattr(value, "shape", None) else operator.index(value)
        except TypeError:
            number = None
        if number is None:
            raise ShapeError(f"{name} must be made of integers, but has {value!r}", hint="pass whole numbers")
    least = -GREATEST if least is None else least
    if not least <= number <= GREATEST:
        bound = f"at least {least}" if number < least else f"at most {GREATEST}"
        raise ShapeError(f"{name} must be {bound}, but is {number}")
    return number  # type: ignore[no-any-return]


def _is_symbol(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.SymInt)


def items(value: Any) -> tuple[Any, ...] | None:
    """The items of a sequence or an array, or None for anything else."""
    if isinstance(value, (tuple, list, range)):
        return tuple(value)
    if isinstance(value, (int, str)):
        return None
    if (kinds.is_torch(value) or isinstance(value, np.ndarray) or kinds.is_foreign(value)) and value.ndim:
        return tuple(value.tolist())
    return None


def spread(value: Any, name: str, rank: int) -> tuple[Any, ...]:
    """An unchecked item for each of `rank` axes, from one item, or a sequence of 1 or of `rank`."""
    listed = items(value)
    if listed is None:
        return (value,) * rank
    if len(listed) not in (1, rank):
        message = f"{name} must have one value, or one for each of the {rank} spatial dimensions, but has {len(listed)}"
        raise ShapeError(message, note=f"{name} is {listed}")
    return listed if len(listed) == rank else listed * rank


def per_axis(value: Any, name: str, rank: int, least: int = 0) -> tuple[int, ...]:
    return tuple([integer(item, name, least) for item in spread(value, name, rank)])


def sizes(value: Any, name: str, length: int) -> tuple[int, ...]:
    """A shape: a flat sequence of this length."""
    listed = items(value)
    if listed is None or len(listed) != length:
        raise ShapeError(f"{name} must be a flat sequence of {length} integers, but is {value!r}")
    return tuple([integer(item, name) for item in listed])


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ArgumentError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def real(value: Any, name: str) -> float:
    if not isinstance(value, (int, float, np.integer, np.floating)):
        raise ArgumentError(f"{name} must be a number, but is {value!r}")
    return float(value)


def fraction(value: Any, name: str) -> float:
    number = real(value, name)
    if not 0 <= number <= 1:
        raise ShapeError(f"{name} must be from 0 to 1, but is {value}")
    return number


def choice(value: Any, name: str, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} must be {spelling.listed([repr(x) for x in allowed], 'or')}, but is {value!r}")
    return value
