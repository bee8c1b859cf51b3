"""`numpy.einsum`, as one def that is written for the call.

einsum_function("ij,jk,k", A, B, x)
    ->  T1(j) +=! X1(j, k) * X2(k)   Result(i) +=! X0(i, j) * T1(j)
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.einsum.layout import Strides, are_column_major, parse_order, result_order, strides_of
from tcdsl.api.einsum.operands import Operand, as_array, describe, element_type, with_typical_sizes
from tcdsl.api.einsum.paths import Path, Search, parse_optimize
from tcdsl.api.einsum.subscripts import Subscripts, label_sizes, split_arguments
from tcdsl.api.einsum.types import check_casting, choose_types, requested_type, without_foreign_types
from tcdsl.api.einsum.writer import Writer
from tcdsl.api.frameworks import adapters
from tcdsl.api.function import Function, with_orders
from tcdsl.api.program import define
from tcdsl.driver.options import using
from tcdsl.ir.types import Type
from tcdsl.support.errors import Error
from tcdsl.support.untraced import is_compiling

_ndarray = np.ndarray


class _Request(NamedTuple):
    """The keywords of a call, checked."""

    dtype: Type | None = None
    out: Type | None = None
    casting: str = "safe"
    order: str = "C"
    strides: tuple[Strides, ...] = ()
    path: Path | Search | None = None  # only with `optimize=`, which makes NumPy take some calls that it else refuses


_PLAIN = _Request()


def einsum(
    spec: Any,
    /,
    *arrays: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = None,
    casting: str = "safe",
    optimize: Any = None,
    options: Any = None,
) -> Any:
    """`numpy.einsum`, as one compiled def. In the sublist form, `spec` is the first operand."""
    spec, arrays = split_arguments(spec, arrays)
    if is_compiling():
        with using(options):
            keywords = {"dtype": dtype, "order": order, "casting": casting, "optimize": optimize}
            return adapters.torch.einsum(spec, arrays, out, keywords)
    request = _request(arrays, out, dtype, order, casting, optimize)
    if request.dtype:
        arrays = without_foreign_types(arrays, request.dtype, casting)
    described = tuple([describe(array, position) for position, array in enumerate(arrays)])
    function = _function(spec, described, request)
    if type(out) is _ndarray and _needs_a_copy(out, _result_shape(spec, described, request.path is not None)):
        out[...] = function(*arrays, options=options)
        return out
    return function(*arrays, out=out, options=options)


def einsum_function(
    spec: Any,
    /,
    *arrays: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = None,
    casting: str = "safe",
    optimize: Any = None,
) -> Function:
    """The Function that `einsum` calls for these arrays or Specs: `einsum(X0, X1, ...) -> (Result)`."""
    spec, arrays = split_arguments(spec, arrays)
    request = _request(arrays, out, dtype, order, casting, optimize)
    return _function(spec, tuple([describe(array, position) for position, array in enumerate(arrays)]), request)


def _request(arrays: Sequence[Any], out: Any, dtype: Any, order: Any, casting: Any, optimize: Any) -> _Request:
    check_casting(casting)
    if out is None and dtype is None and order is None and casting == "safe" and optimize is None:
        return _PLAIN
    if order is None:  # Results are row-major, but NumPy promises a call with `optimize=` its operands' layout.
        order = "K" if optimize is not None and are_column_major(arrays) else "C"
    order = parse_order(order)
    order = order if out is None else "C"
    strides = tuple(map(strides_of, arrays)) if order in "AK" else ()
    path = parse_optimize(optimize, len(arrays))
    return _Request(requested_type(dtype), _out_type(out), casting, order, strides, path if optimize else None)


def _out_type(out: Any) -> Type | None:
    """The call itself refuses an `out=` that is no array, or has a type that the language lacks."""
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    return element_type(as_array(out, "out").dtype) if hasattr(out, "dtype") or kinds.is_foreign(out) else None


def _needs_a_copy(out: Any, shape: tuple[int, ...]) -> bool:
    """Whether the result is to be broadcast to a NumPy array, or have its bytes swapped."""
    if out.shape == shape:
        return not out.dtype.isnative and bool(out.flags.writeable)
    fits = out.ndim == len(shape) and all(size in (1, wanted) for size, wanted in zip(shape, out.shape, strict=True))
    return fits and out.flags.writeable and element_type(out.dtype) is not None


@functools.lru_cache(maxsize=256)
def _result_shape(spec: str, operands: tuple[Operand, ...], is_optimised: bool) -> tuple[int, ...]:
    shapes = [shape for shape, _ in operands]
    inputs, output = Subscripts(spec).labels(shapes, is_optimised)
    return tuple(map(label_sizes(inputs, shapes).__getitem__, output))


@functools.lru_cache(maxsize=1024)
def _function(spec: str, operands: tuple[Operand, ...], request: _Request) -> Function:
    """With no order of contraction or layout to choose, it only matters which sizes are equal and which are 1."""
    if (len(operands) < 3 or isinstance(request.path, tuple)) and not request.strides:
        numbers = {1: 1}
        alike = [(tuple([numbers.setdefault(n, len(numbers) + 1) for n in shape]), type) for shape, type in operands]
        try:
            return _written(spec, tuple(alike), request)
        except Error:  # which is raised again below, with the real sizes
            pass
    return _written(spec, operands, request)


@functools.lru_cache(maxsize=256)
def _written(spec: str, operands: tuple[Operand, ...], request: _Request) -> Function:
    is_optimised = request.path is not None
    inputs, output = Subscripts(spec).labels([shape for shape, _ in operands], is_optimised)
    operands = with_typical_sizes(inputs, operands)
    shapes = [shape for shape, _ in operands]
    types = choose_types([type for _, type in operands], request.dtype, request.out, request.casting, is_optimised)
    writer = Writer(inputs, output, label_sizes(inputs, shapes), operands, types)
    source = writer.source(Search() if request.path is None else request.path)
    return _defined(source, result_order(request.order, inputs, output, shapes, request.strides))


@functools.lru_cache(maxsize=256)
def _defined(source: str, order: tuple[int, ...]) -> Function:
    """Sizes are symbolic, so shapes that contract in one order share a Function."""
    function = define(source, "<einsum>")["einsum"]
    return function if list(order) == sorted(order) else with_orders(function, {"Result": order})
