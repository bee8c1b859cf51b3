"""Sort keys for a polynomial's atoms, the same in every process, so that printed formulas and cache keys are too.

sorted([i, stride, N / 2], key=term_order)     ->  i, stride, N / 2
sorted([i, stride, N / 2], key=factor_order)   ->  stride, i, N / 2
"""

from __future__ import annotations

import hashlib
import weakref

from tcdsl.ir.tensor.nodes import Expr, Var, walk

_digests: weakref.WeakKeyDictionary[Expr, str] = weakref.WeakKeyDictionary()


def _digest(root: Expr) -> str:
    """A fingerprint that is the same in every process, unlike a node's hash."""
    for node in walk(root, into=lambda node: [operand for operand in node.operands if operand not in _digests]):
        label = [getattr(node, field, None) for field in ("op", "function", "tensor", "name", "value")]
        text = repr((label, node.type.value, [_digests[operand] for operand in node.operands]))
        _digests[node] = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return _digests[root]


def term_order(atom: Expr) -> tuple[int, str]:
    return (0, atom.name) if isinstance(atom, Var) else (1, _digests.get(atom) or _digest(atom))


def factor_order(atom: Expr) -> tuple[int, int, str]:
    """Sizes and long names come first, as in `N*i` and `stride*i`."""
    kind, name = term_order(atom)
    return kind, -len(name), name
