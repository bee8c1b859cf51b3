"""Random run-time sizes for a def, and its arguments at other values of those.

names = random_names(rng, function)
kernel = dynamic_kernel(rng, function, arguments, names)
kernel(*taken_by(kernel, function, resized(function, arguments, {"N0": 17})))
"""

import math

import numpy as np

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.api.kernel import signature_for
from tcdsl.arith.extents import symbol
from tcdsl.arith.size_formulas import extents_of
from tcdsl.arith.sizes import bind_sizes, shape_of, sizes_to_solve
from tcdsl.driver.roles import constant_names
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.tensor.nodes import Var, variables
from tests.support.defs import as_tuple
from tests.support.random_programs.program import random_values

TYPICAL = [1, 3, 8, 16, 29, 64, 300]
AROUND_TILES = [0, 1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 23, 31, 32, 33, 47, 65]
FAR = [130, 257, 700, 1500]
MAX_POINTS = 60_000  # of a statement, for the interpreter


def sizes_of(function, arguments):
    definition, sizes = routine_of(function).definition, {}
    for parameter, value in zip(definition.parameters, arguments := list(arguments), strict=True):
        pairs = (
            [(Var(parameter.name), value)] if parameter.static else zip(parameter.shape, np.shape(value), strict=True)
        )
        sizes |= {dim.name: size for dim, size in pairs if isinstance(dim, Var)}
    if sizes_to_solve(definition):
        shapes = {parameter.name: np.shape(x) for parameter, x in zip(definition.parameters, arguments, strict=True)}
        return bind_sizes(definition, shapes, sizes)
    return sizes


def random_names(rng, function, arguments):
    constants, share = constant_names(routine_of(function).definition), rng.choice([0.3, 0.6, 1])
    names = [name for name in sizes_of(function, arguments) if name not in constants]
    return [name for name in names if rng.random() < share] or names[:1]


def dynamic_kernel(rng, function, arguments, names, target="cpu"):
    return tcdsl.compile(function, *dynamic_specs(rng, function, arguments, names), target=target)


def declared(function, *specs):
    """The signature of the Kernel for these, which is not compiled."""
    return signature_for(function, specs, {}, "cpu", "compile", takes_slices=True)[1]


def dynamic_specs(rng, function, arguments, names):
    sizes, specs = sizes_of(function, arguments), []
    typical = {name: tcdsl.Dynamic(rng.choice([max(sizes[name], 1), rng.choice(TYPICAL)])) for name in names}
    symbols = sizes | {name: symbol(name, number, 1) for number, name in enumerate(names)}
    for parameter, value in zip(routine_of(function).definition.parameters, arguments, strict=True):
        if parameter.static:
            specs.append(typical.get(parameter.name, value))
            continue
        if not isinstance(value, np.ndarray):
            specs.append(value)
            continue
        dims = zip(parameter.shape, extents_of(parameter, symbols), strict=True)
        shape = [n if isinstance(n, int) else typical.get(getattr(dim, "name", ""), tcdsl.Dynamic()) for dim, n in dims]
        specs.append(tcdsl.Spec(shape, value.dtype))
    return specs


def taken_by(function, arguments, names):
    """Without the static scalars that a Kernel has fixed."""
    pairs = zip(routine_of(function).definition.parameters, arguments, strict=True)
    return [value for parameter, value in pairs if not parameter.static or parameter.name in names]


def other_sizes(rng, function, arguments, names):
    """Some of the named sizes change, and perhaps one is far above the typical one."""
    definition, sizes = routine_of(function).definition, sizes_of(function, arguments)
    for _ in range(50):
        changed = {name: rng.choice(AROUND_TILES) for name in names if rng.random() < 0.6}
        changed |= {name: rng.choice(FAR) for name in names if rng.random() < 0.25 / len(names)}
        if max(_points(statement, sizes | changed) for statement in definition.statements) <= MAX_POINTS:
            arrays = [[(sizes | changed).get(name, 1) for name in variables(*p.shape)] for p in definition.parameters]
            if max(map(math.prod, arrays), default=0) <= MAX_POINTS:
                return sizes | changed
    return sizes


def _points(statement, sizes):
    return math.prod(
        max(1, sum(abs(sizes.get(name, 8)) for name in variables(i.start, i.stop))) for i in statement.indices
    )


def resized(function, arguments, sizes):
    """The same values, repeated or cut short."""
    pairs = zip(routine_of(function).definition.parameters, arguments, strict=True)
    return [np.resize(value, shape_of(p, sizes)) if p.shape else sizes.get(p.name, value) for p, value in pairs]


def result_of(call, *args, **kwargs):
    try:
        return as_tuple(call(*args, **kwargs))
    except tcdsl.Error as error:
        return error


def starting_values(function, sizes, family, seed):
    definition, numbers = routine_of(function).definition, np.random.default_rng(seed)
    tensors = [definition.tensors[name] for name in definition.outputs]
    try:
        return [random_values(numbers, shape_of(t, sizes), dtype_of(t.type), family) for t in tensors]
    except (ValueError, tcdsl.Error):  # the sizes do not fit
        return []
