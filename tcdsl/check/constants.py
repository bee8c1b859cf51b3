"""Whether a statement uses the name `pi` as an index. Where it does not, and nothing else has that name, it is π.

Y +=! X(pi) * pi                        ->   an index
Y(k) = X(int(R * cos(pi * k / N)))      ->   π, as no range could be inferred through a cast
"""

from __future__ import annotations

from collections.abc import Collection

from tcdsl.parser import syntax
from tcdsl.parser.syntax import Node, descendants

PI = "pi"


def has_index_pi(statement: syntax.Assignment, tensors: Collection[str]) -> bool:
    nodes = list(descendants(statement))
    if any(isinstance(node, syntax.Range) and node.index.name == PI for node in nodes):
        return True
    lets = {node.name.name: node.value for node in nodes if isinstance(node, syntax.Let)}
    reads = (node for node in nodes if isinstance(node, syntax.Apply) and node.callee.name in tensors)
    pending: list[Node] = [*(statement.subscripts or ()), *(part for read in reads for part in read.arguments)]
    while pending:
        match pending.pop():
            case syntax.Name(name) if name in lets:
                pending.append(lets.pop(name))
            case syntax.Name(name) if name == PI:
                return True
            case syntax.Chain() | syntax.Group() | syntax.Prefix() as node:
                pending += node.children
            case syntax.Apply(syntax.Name("min" | "max"), arguments):
                pending += arguments
    return False
