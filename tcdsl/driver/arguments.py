"""From what the caller passed to what a kernel takes: an int for a static scalar, else an array of its type.

def f(num(N) X, num a, int s):   convert(parameters, [x_float32, 2, 3])
    ->  [x_float32, array(2., dtype=float32), 3], Type.FLOAT32
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tcdsl.driver.literals import holds_complex, is_literal, to_array, to_integer
from tcdsl.driver.signature import Layouts
from tcdsl.driver.spec import Dynamic, Spec
from tcdsl.ir.dtypes import NDArray, type_of
from tcdsl.ir.tensor.nodes import Def, Parameter
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import addressable, dense_strides
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError, Span

Argument: TypeAlias = NDArray | DeviceArray | Spec | Dynamic | int

_ASTYPE = 'astype("{}")'


def convert(
    parameters: Sequence[Parameter],
    values: Sequence[Any],
    num: Type | None = None,
    cast: str = _ASTYPE,
    bound: Callable[[Type], Def] | None = None,
) -> tuple[list[Argument], Type]:
    """The arguments, and the type of `num`, which they decide unless it is given. `cast` is for hints.

    `bound` gives the def for a complex `num`, in which the seed of an output such as `abs(X)` is real.
    """
    num = num or _find_num(parameters, values)
    if num.is_complex and bound:
        pairs = zip(parameters, bound(num).parameters, strict=True)
        parameters = [own if own.type.given(num) is other.type else other for own, other in pairs]
    return [_convert(p, value, num, cast) for p, value in zip(parameters, values, strict=True)], num


def convert_to_run(
    parameters: Sequence[Parameter],
    values: Sequence[Any],
    num: Type | None = None,
    cast: str = _ASTYPE,
    bound: Callable[[Type], Def] | None = None,
) -> tuple[list[Any], Type]:
    """`convert`, for a call that needs values."""
    arguments, num = convert(parameters, values, num, cast, bound)
    for parameter, value in zip(parameters, values, strict=True):
        if isinstance(value, Spec):
            message = f"{parameter.name} is a Spec, which has no values to run on"
            raise ArgumentError(message, parameter.span, hint="pass an array; a Spec is for tcdsl.compile")
        if isinstance(value, Dynamic):
            message = f"{parameter.name} is a Dynamic, which has no value to run with"
            raise ArgumentError(message, parameter.span, hint="pass an integer; a Dynamic is for tcdsl.compile")
    return arguments, num


def as_array(value: Any, name: str, span: Span | None) -> NDArray:
    """A plain view of the caller's array."""
    kind = type(value)
    if kind is np.ndarray:
        return value  # type: ignore[no-any-return]
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            hint = f"say what the masked elements are, with {name}.filled(value)"
            raise ArgumentError(f"{name} is a masked array, and a kernel cannot see its mask", span, hint=hint)
        if kind.__array_ufunc__ is np.ndarray.__array_ufunc__:  # else it has its own arithmetic, such as units
            return np.asarray(value)
    hint = f"pass numpy.asarray({name})" if hasattr(value, "__array__") else "pass a NumPy array"
    found = "None" if value is None else f"a {kind.__module__}.{kind.__qualname__}".replace(" builtins.", " ")
    raise ArgumentError(f"{name} must be a NumPy array, but is {found}", span, hint=hint)


def _convert(parameter: Parameter, value: Any, num: Type, cast: str) -> Argument:
    if parameter.static:
        if isinstance(value, Spec):
            message = f"{parameter.name} is static, so compiling needs its value"
            raise ArgumentError(message, parameter.span, hint="pass an integer instead of a Spec")
        return value if isinstance(value, Dynamic) else to_integer(value, parameter)
    wanted = parameter.type.given(num)
    if isinstance(value, Dynamic):
        if parameter.shape:
            message = f"{parameter.name} is an array, so it cannot be a Dynamic"
            raise ArgumentError(message, parameter.span, hint="pass a Spec with Dynamic dimensions")
        return Spec((), wanted.value)  # a kernel takes such a scalar at each call anyway
    if is_literal(value) or not (parameter.shape or hasattr(value, "dtype")):
        return to_array(value, parameter, wanted)
    array = value if isinstance(value, Spec | DeviceArray) else as_array(value, parameter.name, parameter.span)
    if type_of(array.dtype) is not wanted:
        generic = parameter.type is Type.NUM
        raise ArgumentError(
            f"{parameter.name} must be {wanted.value}, but is {array.dtype}",
            parameter.span,
            f"num is {num.value} here, and all num arguments must agree" if generic else None,
            _conversion_hint(parameter, type_of(array.dtype), wanted, cast),
        )
    return array if isinstance(array, Spec | DeviceArray) else addressable(array)


def _conversion_hint(parameter: Parameter, given: Type | None, wanted: Type, cast: str) -> str:
    """It never suggests a cast that drops an imaginary part."""
    if not given or not given.is_complex or wanted.is_complex:
        return f"convert it with {parameter.name}.{cast.format(wanted.value)}"
    if parameter.type is Type.NUM:
        return f"convert the real num arguments with .{cast.format(given.value)}"
    return f"pass {parameter.name}.real, if its imaginary part does not matter"


def _find_num(parameters: Sequence[Parameter], values: Sequence[Any]) -> Type:
    """Arrays decide; failing those NumPy scalars do, and Python's own numbers leave it float64 or complex128."""
    generic = [(p, value) for p, value in zip(parameters, values, strict=True) if p.type is Type.NUM]
    for kinds in ((np.ndarray, DeviceArray, Spec), (np.generic,)):
        for parameter, value in generic:
            if isinstance(value, kinds):
                num = type_of(value.dtype)
                if num is None or num is Type.BOOL:
                    message = f"{parameter.name} must have an integer, floating or complex type, but is {value.dtype}"
                    hint = f'convert it, for example with {parameter.name}.astype("float32")'
                    raise ArgumentError(message, parameter.span, hint=hint)
                return num
    return Type.COMPLEX128 if any(holds_complex(value) for _, value in generic) else Type.FLOAT64


def layouts_of(arguments: Sequence[Any]) -> Layouts:
    """For converted arguments without a Dynamic."""
    layouts: list[Any] = []
    for x in arguments:
        if type(x) is int:
            layouts.append(x)
        elif type(x) is Spec:
            layouts.append((x.shape, dense_strides(x.shape)))
        else:
            strides, itemsize = [], x.itemsize
            for stride in x.strides:
                strides.append(stride // itemsize)
            layouts.append((x.shape, tuple(strides)))
    return tuple(layouts)
