"""Python numbers and nested lists, converted to a parameter's type or refused.

to_array([[1, 2]], <float(N, M) X>, Type.FLOAT32)   ->  array([[1., 2.]], dtype=float32)
to_array([1.5], <int(N) P>, Type.INT32)             ->  ArgumentError
"""

from __future__ import annotations

import math
import reprlib
from typing import Any

import numpy as np

from tcdsl.ir.dtypes import NDArray, dtype_of, type_of
from tcdsl.ir.tensor.nodes import Parameter
from tcdsl.ir.types import Type
from tcdsl.parser.text import MAX_RANK
from tcdsl.support.errors import ArgumentError, ShapeError

_SEQUENCES = (list, tuple, range)


def is_literal(value: object) -> bool:
    return isinstance(value, (int, float, complex, np.generic, *_SEQUENCES))


def holds_complex(value: Any, depth: int = MAX_RANK) -> bool:
    """Whether it is a complex number, or a list with one."""
    if isinstance(value, list | tuple):
        return depth > 0 and any(holds_complex(item, depth - 1) for item in value)
    return isinstance(_plain(value), complex)


def to_array(value: Any, parameter: Parameter, type: Type) -> NDArray:
    shape, numbers = _flatten(value, parameter)
    for number in numbers:
        _check(number, parameter, type)
    if not type.is_float:
        return np.array(numbers, dtype_of(type)).reshape(shape)
    return np.array(numbers, np.complex128 if type.is_complex else np.float64).astype(dtype_of(type)).reshape(shape)


def nested_shape(value: Any, parameter: Parameter) -> tuple[int, ...]:
    return tuple(_flatten(value, parameter)[0])


def to_integer(value: Any, parameter: Parameter) -> int:
    """The value of a static scalar."""
    if np.ndim(value) if isinstance(value, np.ndarray) else isinstance(value, _SEQUENCES):
        message = f"{parameter.name} must be one integer, but is {reprlib.repr(value)}"
        raise ShapeError(message, parameter.span, hint="pass a single number")
    number = _plain(value)
    _check(number, parameter, parameter.type)
    return int(number)


def _plain(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and type_of(value.dtype):  # `torch.compile` cannot read a `|` here
        return value.tolist()  # a masked element becomes None, which is then refused
    return value


def _flatten(value: Any, parameter: Parameter) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    items = [_plain(value)]
    while any(isinstance(item, _SEQUENCES) for item in items):
        lengths = {len(item) if isinstance(item, _SEQUENCES) else None for item in items}
        if len(lengths) > 1:
            found = sorted("a number" if n is None else f"a list of {n}" for n in lengths)
            raise ShapeError(
                f"the lists given for {parameter.name} are ragged",
                parameter.span,
                f"dimension {len(shape)} has both {found[0]} and {found[1]}",
                "give all lists at one depth the same length",
            )
        if len(shape) == MAX_RANK:
            message = f"the lists given for {parameter.name} are nested more than {MAX_RANK} deep"
            raise ShapeError(message, parameter.span, hint=f"pass lists of rank {len(parameter.shape)}")
        shape.append(len(items[0]))
        items = [_plain(element) for item in items for element in item]
    return shape, items


# The least magnitude that rounds to infinity.
_OVERFLOW = {
    Type.FLOAT16: 2**16 - 2**4,
    Type.BFLOAT16: 2**128 - 2**119,
    Type.FLOAT32: 2**128 - 2**103,
    Type.FLOAT64: 2**1024 - 2**970,
}


def _check(number: Any, parameter: Parameter, type: Type) -> None:
    if not isinstance(number, int | float | complex):
        problem, hint = "is not a number", "pass only Python or NumPy numbers"
    elif isinstance(number, complex) and not type.is_complex:
        problem, hint = "is complex", "pass its real part, or use a complex type"
    elif type.is_float or isinstance(number, complex):
        if not any(_OVERFLOW[type.part] <= abs(part) < math.inf for part in (number.real, number.imag)):
            return
        problem, hint = "is too large for it", "declare a wider type"
    elif isinstance(number, float):
        problem, hint = "is a float", "pass True or False" if type is Type.BOOL else "pass an integer"
    else:
        least, greatest = type.limits
        if least <= number <= greatest:
            return
        problem, hint = "is out of its range", f"pass values from {least} to {greatest}"
    huge = isinstance(number, int) and number.bit_length() > 128
    shown = f"an integer of {number.bit_length()} bits" if huge else reprlib.repr(number)
    raise ArgumentError(f"{parameter.name} is {type.value}, but {shown} {problem}", parameter.span, hint=hint)
