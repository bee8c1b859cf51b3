"""Expressions, evaluated at a batch of points at once.

Every operand is evaluated at every point, so that a shared one is evaluated once. A bad read or division
only marks its points as faulty, and a lazy operator drops the faults of the arm that it does not take.

Batch(statement, sizes, tensors, {"i": np.arange(3)}).evaluate(<X(i) * 2>)   ->  X[:3] * 2
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.excerpts import at_point, brief_in
from tcdsl.ir.tensor.leading import written_as_ellipsis
from tcdsl.ir.tensor.nodes import (
    COMPARISONS,
    CONNECTIVES,
    SHIFTS,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Padded,
    Read,
    Select,
    Statement,
    Unary,
    Var,
    reads,
    walk,
)
from tcdsl.ir.types import Type, promote
from tcdsl.reference.conversions import cast, convert
from tcdsl.reference.functions import call, call_on_complex, paired
from tcdsl.support.errors import BoundsError, CompilerBug, DivisionError, Error

_OPERATORS: dict[str, Callable[[NDArray, NDArray], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": lambda a, b: a / b if a.dtype.kind in "fc" else a // b,
    "%": np.mod,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}

# For each point, 0 or the number of the node that failed there; None if no point is faulty.
Faults = NDArray | None


@dataclass
class Batch:
    """Points of `statement`. Each array has an element for each point, or one for all of them."""

    statement: Statement
    sizes: Mapping[str, int]
    tensors: Mapping[str, NDArray]
    points: Mapping[str, NDArray]
    turn: Mapping[str, int] = field(default_factory=dict)  # the variables of the loops around it
    _values: dict[Expr, NDArray] = field(default_factory=dict, init=False)
    _faults: dict[Expr, Faults] = field(default_factory=dict, init=False)
    _culprits: list[Read | Binary] = field(default_factory=list, init=False)

    @property
    def count(self) -> int:
        return next((len(values) for values in self.points.values()), 1)

    def where(self, condition: Expr) -> Batch:
        keep = self.evaluate(condition)
        points = {name: values[keep] for name, values in self.points.items()}
        # A statement with no index has one point, which needs a coordinate to be dropped by.
        return replace(self, points=points or {"": np.flatnonzero(keep)})

    def evaluate(self, root: Expr) -> NDArray:
        """The value at each point. Raises the error of the first faulty one."""
        values, faults = self.unchecked(root), self._faults[root]
        if faults is not None:
            faults = np.broadcast_to(faults, self.count)
            for point in np.flatnonzero(faults):
                raise self._error(self._culprits[faults[point] - 1], int(point))
        return values

    def unchecked(self, root: Expr) -> NDArray:
        """The value at each point, which at a faulty one may be any."""
        for node in walk(root):
            if node not in self._values:
                self._values[node], self._faults[node] = self._step(node)
        return np.broadcast_to(self._values[root], self.count)

    def _step(self, node: Expr) -> tuple[NDArray, Faults]:
        values = [self._values[operand] for operand in node.operands]
        faults = [self._faults[operand] for operand in node.operands]
        match node:
            case Const(value, type):
                stored = np.array([value], np.float64 if type.is_float else None)
                return convert(stored, type), None
            case Var(name) if name in self.points:
                return self.points[name], None
            case Var(name):
                return np.array([self.turn[name] if name in self.turn else self.sizes[name]]), None
            case Read(tensor, _, type):
                elements, inside = _gather(self.tensors[tensor], values)
                return convert(elements, type), _first(*faults, self._blame(node, ~inside))
            case Padded(tensor, _, element, _, type):
                elements, inside = _gather(self.tensors[tensor], values[:-1])
                elements = convert(convert(elements, element), type)
                padded = np.where(inside, elements, convert(values[-1], type))
                return padded, _first(*faults[:-1], _only(~inside, faults[-1]))
            case Cast(_, type):
                return convert(cast(values[0], type), type), faults[0]
            case Unary(op, _, type):
                return ~values[0] if op == "!" else -convert(values[0], type), faults[0]
            case Select(type=type):
                taken, then, otherwise = values
                chosen = np.where(taken, convert(then, type), convert(otherwise, type))
                return chosen, _first(faults[0], _only(taken, faults[1]), _only(~taken, faults[2]))
            case Binary(op) if op in CONNECTIVES:
                undecided = values[0] if op == "&&" else ~values[0]
                return np.where(undecided, values[1], values[0]), _first(faults[0], _only(undecided, faults[1]))
            case Binary(op, left, right) if op in COMPARISONS:
                common = promote(left.type, right.type)
                if common.is_float:  # NumPy compares any two integers exactly
                    values = [convert(value, common) for value in values]
                return _OPERATORS[op](*values), _first(*faults)
            case Binary(op, type=type) if op in SHIFTS:
                return _shifted(op, convert(values[0], type), values[1]), _first(*faults)
            case Binary("*" | "/" as op, left, right, type) if type.is_complex and _scales(op, left, right):
                return _scaled(op, values[0], values[1], type), _first(*faults)
            case Binary(op, type=type):
                a, b = (convert(value, type) for value in values)
                if op in "/%" and not type.is_float:
                    faults.append(self._blame(node, b == 0))
                return _OPERATORS[op](a, b), _first(*faults)
            case Call(function, _, type):
                if type.is_complex or any(map(np.iscomplexobj, values)):
                    return call_on_complex(function, values, type), _first(*faults)
                return call(function, values, type), _first(*faults)
        raise CompilerBug(f"unknown expression {node}")

    def _blame(self, node: Read | Binary, failed: NDArray) -> Faults:
        if not failed.any():
            return None
        self._culprits.append(node)
        return np.where(failed, len(self._culprits), 0)

    def _error(self, node: Read | Binary, point: int) -> Error:
        span = self.statement.spans.get(node, self.statement.span)
        text = brief_in(self.statement, node)
        place = {**self.turn, **{name: values[point] for name, values in self.points.items() if name}}
        at = at_point(place, written_as_ellipsis(self.statement))
        if isinstance(node, Binary):
            hint = "guard the division with ?: or an if clause"
            return DivisionError(f"{text} divides by zero", span, f"{at}the divisor is 0", hint)
        subscripts = [int(np.broadcast_to(self._values[s], self.count)[point]) for s in node.subscripts]
        pairs = zip(subscripts, self.tensors[node.tensor].shape, strict=True)
        subscript, size = next((s, size) for s, size in pairs if not 0 <= s < size)
        return BoundsError(
            f"{text} is {'before the start' if subscript < 0 else 'past the end'} of {node.tensor}",
            span,
            f"{at}the subscript is {subscript}; the size is {size}",
            "narrow the range, or guard the subscript with an if clause",
        )


def _shifted(op: str, value: NDArray, count: NDArray) -> NDArray:
    is_within = (count >= 0) & (count < 8 * value.itemsize)
    by = np.where(is_within, count, 0).astype(value.dtype)
    if op == "<<":
        return np.where(is_within, value << by, 0)
    return np.where(is_within, value >> by, -(value < 0).astype(value.dtype))


def _scales(op: str, left: Expr, right: Expr) -> bool:
    return not right.type.is_complex or (op == "*" and not left.type.is_complex)


def _scaled(op: str, a: NDArray, b: NDArray, type: Type) -> NDArray:
    """A real factor or divisor acts on each part. NumPy would also multiply by its imaginary 0."""
    number, scale = (a, b) if np.iscomplexobj(a) else (b, a)
    number, scale = convert(number, type), convert(scale, type.part)
    return paired(_OPERATORS[op](number.real, scale), _OPERATORS[op](number.imag, scale), type)


def _gather(tensor: NDArray, subscripts: Sequence[NDArray]) -> tuple[NDArray, NDArray]:
    """The elements, arbitrary outside the tensor, and which of them are inside."""
    inside = np.ones(1, np.bool_)
    for subscript, size in zip(subscripts, tensor.shape, strict=True):
        inside = inside & (subscript >= 0) & (subscript < size)
    if tensor.size == 0 or inside.size == 0:
        return np.zeros(1, tensor.dtype), inside
    if not inside.all():
        subscripts = [np.where(inside, subscript, 0) for subscript in subscripts]
    pairs = zip(subscripts, tensor.shape, strict=True)  # NumPy takes at most 63 arrays of positions
    positions = tuple(0 if size == 1 else each.astype(dtype_of(Type.INDEX), copy=False) for each, size in pairs)
    return np.atleast_1d(tensor[positions]), inside


def _first(*faults: Faults) -> Faults:
    present = [fault for fault in faults if fault is not None]
    return reduce(lambda a, b: np.where(a != 0, a, b), present) if present else None


def _only(taken: NDArray, faults: Faults) -> Faults:
    return None if faults is None else np.where(taken, faults, 0)


def sample(
    root: Expr, points: Mapping[str, NDArray], sizes: Mapping[str, int], tensors: Mapping[str, NDArray] | None = None
) -> NDArray | None:
    """The values at some points, for those who count them. None if that takes other data or internal builtins."""
    tensors = tensors or {}
    if any(read.tensor not in tensors for read in reads(root)):
        return None
    if any(isinstance(node, Call) and node.function not in BUILTINS for node in walk(root)):
        return None
    with np.errstate(all="ignore"):
        return Batch(Statement("", (), None, False, (), (), root), sizes, tensors, points).unchecked(root)
