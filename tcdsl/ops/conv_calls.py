"""Calling library/conv.tc: the caller's arrays are viewed with the formula's six axes, and the result viewed back.

convolve(x, w, None, options)   x (N, 6, X) as (N, 2, 3, 1, 1, X)   ->  (N, 2, M, 1, 1, OX) as (N, 2*M, OX)
"""

from __future__ import annotations

from typing import Any

from tcdsl.api import kinds
from tcdsl.api.function import Function, routine_of
from tcdsl.api.gradient import grad
from tcdsl.driver.origin import Origin
from tcdsl.driver.routine import Routine
from tcdsl.ops import dtypes, views
from tcdsl.ops.autocast import autocast
from tcdsl.ops.conv_geometry import Axes, Geometry, Options, Shape, geometry, reorder
from tcdsl.ops.formulas import Orders, formula, operate
from tcdsl.ops.options import sizes
from tcdsl.ops.tf32 import tf32_options
from tcdsl.ops.views import Array
from tcdsl.support.errors import ArgumentError, ShapeError
from tcdsl.support.untraced import once

# Orders in memory, outermost first, of data (N, G, C, Z, Y, X) and of filters (G, M, C, Z, Y, X).
_ROW_MAJOR = (0, 1, 2, 3, 4, 5)
_DATA_CHANNELS_LAST = (0, 3, 4, 5, 1, 2)
_FILTER_CHANNELS_LAST = (0, 1, 3, 4, 5, 2)
_FILTER_TENSORFLOW = (3, 4, 5, 2, 0, 1)


def convolve(input: Any, weight: Any, bias: Any, options: Options) -> Array:
    return operate(_convolve, None, (input, weight, bias), options)


def _convolve(input: Any, weight: Any, bias: Any, *given: Any) -> Array:
    options: Options = given
    x, w = views.as_array(input, "input"), views.as_array(weight, "weight")
    b = None if bias is None else views.as_array(bias, "bias")
    x, w, b = autocast("lower", x, w, b)
    shapes = geometry(x.shape, w.shape, options)
    _check_types(x, "input", w, "weight")
    x, w = _inward(x, shapes.data_axes), _inward(w, shapes.weight_axes)
    name = "transposed" if options[1] else "grouped"
    arrays = [_data(x, shapes.grouped_input, shapes), _filters(w, shapes)]
    if b is not None:
        _check_types(x, "input", b, "bias")
        if b.shape != (shapes.channels,):
            message = f"bias must have the shape ({shapes.channels},), but has {tuple(b.shape)}"
            raise ShapeError(message, hint="give one value for each output channel")
        name += "_bias"
        arrays.append(b.reshape(*shapes.grouped_result[1:3]))
    orders = (("O", _DATA_CHANNELS_LAST),) if _is_channels_last(x, shapes) else ()
    function = formula("conv", name, (*orders, *_traced_orders(shapes, I=x, W=w)))
    result = function(*arrays, *shapes.statics, options=tf32_options("conv", x))
    return _outward(result, shapes.result, shapes.data_axes, input)


def input_gradient(input_size: Any, weight: Any, grad_output: Any, options: Options) -> Array:
    return operate(_input_gradient, None, (grad_output, weight), (input_size, *options))


def _input_gradient(grad_output: Any, weight: Any, input_size: Any, *given: Any) -> Array:
    options: Options = given
    w, seed = views.as_array(weight, "weight"), views.as_array(grad_output, "grad_output")
    rank = options[0] + 2
    shapes = geometry(sizes(input_size, "input_size", rank - (seed.ndim == rank - 1)), w.shape, options)
    _check_types(w, "weight", seed, "grad_output")
    w, seed = _inward(w, shapes.weight_axes), _seed(seed, shapes, "input_size")
    order = _DATA_CHANNELS_LAST if _is_channels_last(seed, shapes) else _ROW_MAJOR
    function = once(_gradient, "I", order, _traced_orders(shapes, W=w, d_O=seed))
    arrays = views.placeholder(w, shapes.grouped_input), _filters(w, shapes)
    result = function(
        *arrays, *shapes.statics, _data(seed, shapes.grouped_result, shapes), options=tf32_options("conv", w)
    )
    return _outward(result, shapes.input, shapes.data_axes, grad_output)


def weight_gradient(input: Any, weight_size: Any, grad_output: Any, options: Options) -> Array:
    return operate(_weight_gradient, None, (input, grad_output), (weight_size, *options))


def _weight_gradient(input: Any, grad_output: Any, weight_size: Any, *given: Any) -> Array:
    options: Options = given
    x, seed = views.as_array(input, "input"), views.as_array(grad_output, "grad_output")
    shapes = geometry(x.shape, sizes(weight_size, "weight_size", options[0] + 2), options)
    _check_types(x, "input", seed, "grad_output")
    x, seed = _inward(x, shapes.data_axes), _seed(seed, shapes, "weight_size")
    order = _FILTER_CHANNELS_LAST if _is_channels_last(x, shapes) else _ROW_MAJOR
    order = order if shapes.weight_axes.inward is None else _FILTER_TENSORFLOW
    function = once(_gradient, "W", order, _traced_orders(shapes, I=x, d_O=seed))
    arrays = _data(x, shapes.grouped_input, shapes), views.placeholder(x, shapes.grouped_weight)
    result = function(
        *arrays, *shapes.statics, _data(seed, shapes.grouped_result, shapes), options=tf32_options("conv", x)
    )
    return _outward(result, shapes.weight, shapes.weight_axes, input, _FILTER_TENSORFLOW)


def _gradient(wrt: str, order: Shape, inputs: Orders) -> Function:
    derived = routine_of(grad(formula("conv", "grouped"), wrt)).origin
    # No longer marked as a gradient, so that it takes integers too.
    return Function(Routine(Origin(derived.file, derived.generic, {f"d_{wrt}": order, **dict(inputs)})))


def _traced_orders(shapes: Geometry, **arrays: Array) -> Orders:
    """A tracer has no strides to say that TensorFlow's axes have only been renumbered."""
    if shapes.data_axes.inward is None:
        return ()
    traced = [name for name, x in arrays.items() if kinds.is_left_to_xla(x)]
    return tuple([(name, _FILTER_TENSORFLOW if name == "W" else _DATA_CHANNELS_LAST) for name in traced])


def _inward(x: Array, axes: Axes) -> Array:
    return x if axes.inward is None else views.permute(x, axes.inward)


def _data(x: Array, grouped: Shape, shapes: Geometry) -> Array:
    return _grouped(x, grouped, shapes.data_axes, _DATA_CHANNELS_LAST)


def _filters(w: Array, shapes: Geometry) -> Array:
    return _grouped(w, shapes.grouped_weight, shapes.weight_axes, _FILTER_TENSORFLOW)


def _grouped(x: Array, shape: Shape, axes: Axes, order: Shape) -> Array:
    """XLA cancels two transposes only if no reshape stands between them, so a tracer is reshaped in its own order."""
    if axes.outward is None or not kinds.is_left_to_xla(x):
        return x.reshape(*shape)
    return (
        x.transpose(axes.outward).reshape(reorder(shape, order)).transpose([order.index(axis) for axis in _ROW_MAJOR])
    )


def _outward(result: Array, shape: Shape, axes: Axes, given: Any, order: Shape = _DATA_CHANNELS_LAST) -> Array:
    if axes.outward is not None and kinds.is_left_to_xla(result):
        return result.transpose(order).reshape(reorder(shape, axes.outward))
    result = views.reshape_result(result, shape)
    return views.like(result if axes.outward is None else views.permute(result, axes.outward), given)


def _seed(seed: Array, shapes: Geometry, size_name: str) -> Array:
    wanted = reorder(shapes.result, shapes.data_axes.outward)
    if seed.shape != wanted:
        input = reorder(shapes.input, shapes.data_axes.outward)
        weight = reorder(shapes.weight, shapes.weight_axes.outward)
        raise ShapeError(
            f"grad_output must have the shape {wanted} of the convolution's result, but has {tuple(seed.shape)}",
            note=f"the input's shape is {input} and the weight's is {weight}",
            hint=f"pass the {size_name} and the options of the convolution that grad_output belongs to",
        )
    return _inward(seed, shapes.data_axes)


def _is_channels_last(x: Array, shapes: Geometry) -> bool:
    if shapes.data_axes.inward is not None and (x.shape[int(shapes.batched)] == 1 or kinds.is_left_to_xla(x)):
        return True  # one channel, or a tracer, fits either format, and TensorFlow's axes say which is meant
    return views.is_channels_last(x, shapes.batched)


def _check_types(first: Array, first_name: str, second: Array, second_name: str) -> None:
    if first.dtype is not second.dtype and dtypes.name(first) != dtypes.name(second):
        raise ArgumentError(
            f"{first_name} is {dtypes.name(first)}, but {second_name} is {dtypes.name(second)}",
            hint="convert one of them, so that the types agree",
        )
