"""Which integer scalars of a def are static: those in a subscript, range, loop bound, dim or index guard.

def f(float(N) X, int s, int scale) -> (Y) { Y(i) = scale * X(s*i) }   ->   {"s"}
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from tcdsl.check.callgraph import callable_names
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.nodes import Def
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.parser.syntax import Body, Node, descendants


@dataclass(frozen=True)
class _Functions:
    """Of those that a def's expressions may apply."""

    random: set[str]
    predicates: set[str]  # defs that give a bool, and so count as a comparison of their arguments


def _random_functions(file: syntax.File) -> set[str]:
    """`random`, and the defs that use it. Their values count as data, so that a new seed needs no new kernel."""
    found, new = set[str](), {"random"}
    while new:
        found |= new
        new = {name for name, each in file.defs.items() if name not in found and not new.isdisjoint(each.applied)}
        new -= BUILTINS.keys()  # in an expression, the builtin wins
    return found


def static_scalars(file: syntax.File, definition: syntax.Def, body: Body, callee: Callable[[str], Def]) -> set[str]:
    scalars = {p.name.name for p in definition.parameters if p.type.is_integer and not p.dims}
    if not scalars:
        return set()
    items = [*definition.parameters, *definition.outputs, *syntax.items_in(body)]
    found = _names(dim for item in items if isinstance(item, syntax.Declaration) for dim in item.dims)
    signature = [*definition.parameters, *definition.outputs]
    tensors = {item.name.name for item in signature if isinstance(item, syntax.Declaration)} - scalars
    called = map(callee, sorted(callable_names(file, definition)))
    predicates = {each.name for each in called if each.tensors[each.outputs[0]].type is Type.BOOL}
    functions = _Functions(_random_functions(file), predicates)
    return (found | _static_names(body, found | scalars, tensors, callee, functions)) & scalars


def _static_names(
    body: Body, fixed: set[str], tensors: set[str], callee: Callable[[str], Def], functions: _Functions
) -> set[str]:
    found: set[str] = set()
    for item in body:
        match item:
            case syntax.Assignment():
                found |= _Statement(item, fixed, tensors, functions).static_names()
            case syntax.Call(_, syntax.Apply(name, arguments)):
                pairs = zip(callee(name.name).parameters, arguments, strict=False)
                found |= _names(argument for parameter, argument in pairs if parameter.static)
                found |= _names(_subscripts(descendants(*arguments), tensors))
            case syntax.Loop(variable, low, high, _, inner):
                found |= _names([low, high])
                found |= _static_names(inner, fixed | {variable.name}, set(tensors), callee, functions)
            case syntax.Declaration(name):
                tensors.add(name.name)
        tensors.update(target.name for target in syntax.targets(item))
    return found


def _names(roots: Iterable[Node]) -> set[str]:
    return {node.name for node in descendants(*roots) if isinstance(node, syntax.Name)}


def _subscripts(nodes: Iterable[Node], tensors: Collection[str]) -> list[Node]:
    reads = (node for node in nodes if isinstance(node, syntax.Apply) and node.callee.name in tensors)
    return [subscript for read in reads for subscript in read.arguments]


class _Statement:
    def __init__(
        self, statement: syntax.Assignment, fixed: Collection[str], tensors: Collection[str], functions: _Functions
    ):
        self.statement = statement
        self.random = functions.random.difference(tensors, fixed)
        self.predicates = functions.predicates
        self.fixed = fixed  # sizes and integer scalars
        self.tensors = tensors
        self.lets: dict[str, Node] = {}
        self.let_contents: dict[str, set[str]] = {}
        for clause in statement.clauses:
            if isinstance(clause, syntax.Let):
                self.let_contents[clause.name.name] = self._contents(clause.value)
                self.lets[clause.name.name] = clause.value

    def static_names(self) -> set[str]:
        nodes = list(descendants(self.statement))
        roots = [*(self.statement.subscripts or ()), *_subscripts(nodes, self.tensors)]
        conditions: list[Node] = []
        for node in nodes:
            match node:
                case syntax.Range(_, low, high):
                    roots += [low, high]
                case syntax.Guard(condition) | syntax.Select(condition):
                    conditions.append(condition)
                case syntax.Chain(operands, ("&&" | "||", *_)):
                    conditions += operands
        for node in self._through_lets(conditions):
            is_predicate = isinstance(node, syntax.Apply) and node.callee.name in self.predicates
            if (is_predicate or isinstance(node, syntax.Compare)) and self._contents(node) == {"index"}:
                roots.append(node)
        return {node.name for node in self._through_lets(roots) if isinstance(node, syntax.Name)}

    def _through_lets(self, roots: Iterable[Node]) -> set[Node]:
        seen: set[Node] = set()
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                if isinstance(node, syntax.Name) and node.name in self.lets:
                    pending.append(self.lets[node.name])
                pending += () if self._is_random(node) else node.children
        return seen

    def _is_random(self, node: Node) -> bool:
        return isinstance(node, syntax.Apply) and node.callee.name in self.random

    def _contents(self, root: Node) -> set[str]:
        """Whether `root` holds an "index" outside its reads, and whether it holds "data"."""
        contents: set[str] = set()
        pending = [root]
        while pending:
            match pending.pop():
                case syntax.Name(name) if name in self.let_contents:
                    contents |= self.let_contents[name]
                case syntax.Name(name) | syntax.Apply(syntax.Name(name)) if name in self.tensors:
                    contents.add("data")
                case syntax.Name(name) if name not in self.fixed:
                    contents.add("index")
                case node if self._is_random(node):
                    contents.add("data")
                case syntax.Apply(_, arguments):
                    pending += arguments
                case node if not isinstance(node, syntax.Dim):
                    pending += node.children
        return contents
