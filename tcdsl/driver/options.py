"""The options of a call: its own, else those of the `with` blocks around it, else the environment's.

with options(dynamic=False):
    is_dynamic(), is_fast(), chosen()   ->  False, False, {"dynamic": False, "precision": "strict"}
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from tcdsl.support.errors import ArgumentError
from tcdsl.support.jax_caches import keyed_by
from tcdsl.support.precision import Precision
from tcdsl.support.spelling import suggest
from tcdsl.support.untraced import is_compiling

Options: TypeAlias = Mapping[str, Any]
T = TypeVar("T")

_VALUES = {"dynamic": ("auto", False), "precision": tuple([each.value for each in Precision])}
DEFAULTS = {name: values[0] for name, values in _VALUES.items()}
_DYNAMIC_BY_TEXT = {"": True, "auto": True, "1": True, "0": False}
_was_dynamic = True
# Every call looks at TCDSL_PRECISION. `os.environ` takes a microsecond for that, and the dict under it does not.
_ENVIRONMENT: Mapping[Any, Any] = vars(os.environ)["_data"]
_PRECISION_KEY = os.environ.encodekey("TCDSL_PRECISION")
_FAST_BY_TEXT = {os.environ.encodevalue(text): text == "fast" for text in ("", "strict", "fast")}

_NONE_CHOSEN: Options = MappingProxyType({})
_CHOSEN: ContextVar[Options] = ContextVar("options", default=_NONE_CHOSEN)
_chosen_in_blocks = _CHOSEN.get
# `torch.compile` cannot follow a ContextVar, so the blocks that it reads stand here. When Python runs, it is empty.
TRACED: list[Options] = []


def options(**values: Any) -> contextlib.AbstractContextManager[None]:
    """Options for the calls that this thread or task makes inside a `with` block.

    `dynamic` is "auto", so that a size which changes becomes a run-time one, or False, for a kernel for each shape.
    `precision` is "strict", or "fast" to allow algorithms whose error is bounded only against the largest output.
    """
    block = using(values)
    return block if is_compiling() or "precision" not in values else _seen_by_jax(block, values["precision"])


@contextlib.contextmanager
def _seen_by_jax(block: contextlib.AbstractContextManager[None], precision: str) -> Iterator[None]:
    with block, keyed_by(precision):
        yield


def using(values: object) -> contextlib.AbstractContextManager[None]:
    """`options`, for a call's `options=`, which may be None."""
    return (_traced_block if is_compiling() else _block)(checked({} if values is None else values))


def under(values: Options, function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` with options that have been checked. It is quick if they hold already."""
    if values.items() <= still_chosen().items():
        return function(*args)
    with _block(values):
        return function(*args)


@contextlib.contextmanager
def _traced_block(values: Options) -> Iterator[None]:
    TRACED.append(values)
    try:
        yield
    finally:
        TRACED.pop()


@contextlib.contextmanager
def _block(values: Options) -> Iterator[None]:
    token = _CHOSEN.set({**_CHOSEN.get(), **values})
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def checked(values: object) -> Options:
    if not isinstance(values, Mapping):
        message = f"options must be a dict, but is a {type(values).__name__}"
        raise ArgumentError(message, hint='pass one such as {"dynamic": False}')
    for name, value in values.items():
        if name not in _VALUES:
            raise ArgumentError(f"there is no option {name}", hint=suggest(name, _VALUES, "options"))
        if not any(type(value) is type(allowed) and value == allowed for allowed in _VALUES[name]):
            hint = f"pass {' or '.join(map(repr, _VALUES[name]))}"
            raise ArgumentError(f"the option {name} cannot be {value!r}", hint=hint)
    return values


def chosen() -> Options:
    """Every option's present value."""
    return {"dynamic": "auto" if is_dynamic() else False, "precision": "fast" if is_fast() else "strict"}


def is_fast() -> bool:
    values: Mapping[str, object] = _chosen_in_blocks()
    if values is not _NONE_CHOSEN and "precision" in values:
        return values["precision"] == "fast"
    if _PRECISION_KEY not in _ENVIRONMENT:
        return False
    answer = _FAST_BY_TEXT.get(_ENVIRONMENT.get(_PRECISION_KEY, b"").strip())
    if answer is None:
        message = f"TCDSL_PRECISION is {os.environ.get('TCDSL_PRECISION')!r}, but must be strict or fast"
        raise ArgumentError(message, hint="unset it for strict, the default")
    return answer


def is_precision_chosen() -> bool:
    """Whether a block or the environment names one, even the default."""
    return "precision" in _chosen_in_blocks() or bool(_ENVIRONMENT.get(_PRECISION_KEY, b"").strip())


def is_dynamic() -> bool:
    global _was_dynamic
    value = _CHOSEN.get().get("dynamic")
    if value is not None:
        return value is not False
    text = os.environ.get("TCDSL_DYNAMIC", "")
    if (is_on := _DYNAMIC_BY_TEXT.get(text.strip())) is None:
        hint = "set it to 0 for a kernel for each shape, or unset it"
        raise ArgumentError(f"TCDSL_DYNAMIC is {text!r}, but must be 0, 1 or auto", hint=hint)
    _was_dynamic = is_on
    return is_on


def is_still_dynamic() -> bool:
    """For a repeated call. It takes the environment as it was last seen, since a look costs a microsecond."""
    return _CHOSEN.get().get("dynamic", _was_dynamic) is not False


def still_chosen() -> Options:
    """Likewise for the options that a routine leaves to each call. Its precision is its own."""
    return {"dynamic": "auto" if is_still_dynamic() else False}
