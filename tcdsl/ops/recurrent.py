"""Linear recurrences, from library/recurrent.tc.

selective_scan(x, step, a, b, c)
lfilter(*scipy.signal.butter(4, 0.2), recording)
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.ops import dtypes, views
from tcdsl.ops.formulas import formula, kind_for, operate
from tcdsl.ops.host_values import beside, on_host
from tcdsl.ops.views import Array
from tcdsl.support.errors import ArgumentError, ShapeError

_SCAN_AXES = {"x": "BTD", "step": "BTD", "a": "DN", "b": "BTN", "c": "BTN"}
_PARTS = {"complex64": "float32", "complex128": "float64"}
_COMPUTED = ("float32", "float64", *_PARTS)
_FEW_ROWS = 4  # a kernel for any number has its lanes along them, and takes up to ten times as long


def selective_scan(x: Array, step: Array, a: Array, b: Array, c: Array) -> Array:
    """Mamba's scan: `h[t] = exp(step[t] * a) * h[t - 1] + step[t] * x[t] * b[t]` gives `y[t] = h[t] @ c[t]`.

    `x`, `step` and the result are (B, T, D), `a` is (D, N), and `b` and `c` are (B, T, N).
    """
    return operate(_selective_scan, None, (x, step, a, b, c))


def _selective_scan(*given: Array) -> Array:
    arrays = {name: views.as_array(value, name) for name, value in zip(_SCAN_AXES, given, strict=True)}
    types = {name: dtypes.require(x, f"{name} of selective_scan", dtypes.FLOATS) for name, x in arrays.items()}
    _check_scan_shapes({name: tuple(x.shape) for name, x in arrays.items()})
    common = functools.reduce(dtypes.promoted, [types[name] for name in ("x", "step", "b", "c")])
    common = "float64" if types["a"] == "float64" else common
    wanted = {name: dtypes.promoted(common, "float32") if name == "a" else common for name in arrays}
    y = formula("recurrent", "selective_scan")(*[dtypes.cast(x, wanted[name]) for name, x in arrays.items()])
    return views.like(dtypes.cast(y, types["x"]), given[0])


def _check_scan_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        axes = _SCAN_AXES[name]
        if len(shape) != len(axes) or any([sizes.setdefault(a, n) != n for a, n in zip(axes, shape, strict=True)]):  # noqa: C419
            message = f"{name} of selective_scan must be ({', '.join(axes)}), but its shape is {shape}"
            raise ShapeError(message, note=", ".join([f"{other} is {shapes[other]}" for other in shapes]))


def lfilter(b: Any, a: Any, x: Array) -> Array:
    """The `y` for which `a[0] y[t] + a[1] y[t - 1] + ... = b[0] x[t] + b[1] x[t - 1] + ...` along the last axis.

    This is `scipy.signal.lfilter`. `b` and `a` are vectors, sequences or single numbers.
    """
    if _are_ready(b, a, x):
        _check_leading(a)
        return operate(_lfilter, _lfilter_outline, (x, b, a))
    signal = views.as_array(_from_sequence(x) if isinstance(x, (list, tuple)) else x, "x")
    forward, back = _coefficients(b, "b"), _coefficients(a, "a")
    if not signal.ndim:
        raise ShapeError("lfilter filters along the last axis of x, which has none")
    _check_leading(back)
    dtype = _filter_type(signal, "x")
    # Python's numbers are float64 to SciPy, but take a tensor's or a tracer's type, as in its own arithmetic.
    real = "float64" if isinstance(x, np.ndarray) else dtype
    for name, vector in ("b", forward), ("a", back):
        if isinstance(vector, list):
            dtype = _common(dtype, _common(real, "complex64") if any(map(_is_complex, vector)) else real)
        else:
            dtype = _common(dtype, _filter_type(vector, name))
    computed = _common(dtype, "float32")
    example = [*filter(kinds.is_torch, (signal, forward, back)), signal][0]
    y = operate(
        _lfilter, _lfilter_outline, tuple([beside(example, each, computed) for each in (signal, forward, back)])
    )
    return views.like(y if computed == dtype else dtypes.cast(y, dtype), x)


def _are_ready(b: Any, a: Any, x: Any) -> bool:
    """Whether they need no converting. Finding out in full takes longer than filtering a few thousand samples."""
    is_plain = type(x) is type(b) is type(a) is np.ndarray or (
        all(map(kinds.is_torch, (x, b, a))) and x.device == b.device == a.device
    )
    are_vectors = is_plain and b.ndim == a.ndim == 1 and x.ndim > 0 and 0 not in (*b.shape, *a.shape)
    return bool(are_vectors and x.dtype == b.dtype == a.dtype and dtypes.name(x) in _COMPUTED)


def _from_sequence(x: Any) -> Array:
    try:
        return np.asarray(x)
    except ValueError:
        raise ShapeError("the rows of x must all have one length") from None


def _check_leading(a: Array | list[Any]) -> None:
    if (known := on_host(a)) is not None and known[0] == 0:
        raise ShapeError("a[0] must not be 0, as lfilter divides by it")


def _coefficients(value: Any, name: str) -> Array | list[Any]:
    if isinstance(value, (list, tuple)) or type(value) in (int, float, complex):
        found: Any = list(value) if isinstance(value, (list, tuple)) else [value]
        if not all([isinstance(number, (int, float, complex, np.number)) for number in found]):  # noqa: C419
            raise ArgumentError(f"{name} must be an array or a flat sequence of numbers, but is {value!r}")
        shape = (len(found),)
    else:
        found = views.as_array(np.asarray(value) if isinstance(value, np.generic) else value, name)
        found = found if found.ndim else found.reshape(1)
        shape = tuple(found.shape)
    if len(shape) != 1 or not shape[0]:
        raise ShapeError(f"{name} must be a vector of at least one coefficient, but its shape is {shape}")
    return found


def _is_complex(number: Any) -> bool:
    return isinstance(number, (complex, np.complexfloating))


def _filter_type(x: Array, name: str) -> str:
    dtype = dtypes.require(x, f"{name} of lfilter", (*dtypes.NUMBERS, "bool", *_PARTS))
    return dtype if dtype in dtypes.FLOATS or dtype in _PARTS else "float64"


def _common(first: str, second: str) -> str:
    real = dtypes.promoted(_PARTS.get(first, first), _PARTS.get(second, second))
    if first in _PARTS or second in _PARTS:
        return "complex128" if real == "float64" else "complex64"
    return real


def _lfilter_outline(x: tuple[int, ...], b: tuple[int, ...], a: tuple[int, ...]) -> tuple[Any, Any]:
    return (x[-1], b, a, kind_for(math.prod(x[:-1]), _FEW_ROWS)), x[:-1]


def _lfilter(x: Array, b: Array, a: Array) -> Array:
    shape = tuple(views.as_array(x, "x").shape)
    rows = math.prod(shape[:-1])
    function = formula("recurrent", "lfilter" if a.shape[0] > 1 else "fir_filter", kind=kind_for(rows, _FEW_ROWS))
    if len(shape) == 2:
        return function(x, b, a)
    return views.reshape_result(function(x.reshape(rows, shape[-1]), b, a), shape)
