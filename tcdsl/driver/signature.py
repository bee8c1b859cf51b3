"""All that a call's code depends on besides its def: the target, the type of `num`, and the sizes and strides.

def f(num(N, M) X) -> (Y) { Y(i) +=! X(i, j) }, on a float32 array of shape (8, 3):
CallSignature("cpu", Type.FLOAT32, sizes=(("N", 8), ("M", 3)), strides=(("X", (3, 1)), ("Y", (1,))))
"""

from __future__ import annotations

from dataclasses import dataclass

from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError
from tcdsl.support.spelling import suggest


@dataclass(frozen=True)
class CallSignature:
    """It is plain data, so it hashes and pickles."""

    target: str
    num: Type
    sizes: tuple[tuple[str, int], ...]  # and static scalars
    strides: tuple[tuple[str, tuple[int, ...]], ...]  # of the array arguments, then of the outputs


def check_target(target: object) -> str:
    family, colon, name = target.partition(":") if isinstance(target, str) else ("", "", "")
    if target != "reference" and (family not in ("cpu", "cuda") or (colon and not name)):
        hint = suggest(target, ("cpu", "cpu:<LLVM cpu name>", "cuda", "cuda:sm_90", "reference"), "targets")
        raise ArgumentError(f"{target!r} is not a target", hint=hint)
    return str(target)
