"""What a def's statements use each size and static scalar for, which decides how it is treated if it changes.

def f(float(N) X, float(K) W, int s, int p) -> (Y) { Y(i) +=! X(s*i + k + p) * W(k) }
constant_names(f)   ->  {"s": "s*i multiplies an index by it"}
offsets(f), taps(f, {"N": 99, "K": 3, "s": 1, "p": 0}, short=8)   ->  {"s", "p"}, {"K"}
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tcdsl.arith.size_formulas import is_size_formula, unsupported_sizes
from tcdsl.arith.sizes import all_tensors, evaluate
from tcdsl.ir.tensor.bodies import in_their_loops, loops_in
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Binary, Def, Expr, Statement, Var, reads, walk
from tcdsl.ir.types import Type


def constant_names(definition: Def) -> dict[str, str]:
    """The names that code is always compiled for, each with the reason."""
    statics = {p.name for p in definition.parameters if p.static}
    found = {
        name: f"{brief(formula)} is more than plain integer arithmetic"
        for name, formula in unsupported_sizes(definition).items()
    }
    for node, indices in _nodes(definition):
        match node:
            case Binary("/" | "%", _, divisor, type) if type.is_integer:
                for name in _terms(divisor) & statics:
                    found.setdefault(name, f"{brief(node)} divides by it")
            case Binary("*", left, right, Type.INDEX):
                for factor, other in ((left, right), (right, left)):
                    for name in _terms(factor) & statics if _terms(other) & indices else ():
                        found.setdefault(name, f"{brief(node)} multiplies an index by it")
    return found


def periods(definition: Def) -> set[str]:
    """The names that an index is taken modulo, as in `B(n % R)`."""
    remainders = [
        (node, indices) for node, indices in _nodes(definition) if isinstance(node, Binary) and node.op == "%"
    ]
    return {x.right.name for x, indices in remainders if isinstance(x.right, Var) and _terms(x.left) & indices}


def offsets(definition: Def) -> set[str]:
    """The static scalars that are parts of subscripts, and no tensor's dimension."""
    statics = {p.name for p in definition.parameters if p.static}
    dimensions = {dim.name for tensor in all_tensors(definition) for dim in tensor.shape if isinstance(dim, Var)}
    used = {name for statement in definition.statements for x in _subscripts(statement) for name in _terms(x)}
    return (used & statics) - dimensions


def taps(definition: Def, sizes: Mapping[str, int], short: int) -> set[str]:
    """The lengths of filters: of an index that shares a subscript with a longer one, which is not `short` itself."""
    found = set()
    for statement in definition.statements:
        stops = {index.name: index.stop for index in statement.indices if is_size_formula(index.stop, sizes)}
        for subscript in _subscripts(statement):
            lengths = {stops[name]: int(evaluate(stops[name], sizes)) for name in _terms(subscript) & stops.keys()}
            if (longest := max(lengths.values(), default=0)) > short:
                found |= {stop.name for stop, length in lengths.items() if isinstance(stop, Var) and length < longest}
    return found


def look_backs(definition: Def) -> set[str]:
    """The numbers of turns that a sum in a loop goes back over, as N does in `Y(t - 1 - k) where k in 0:N`."""
    found: set[str] = set()
    for loop in loops_in(definition.body):
        turn, statements = loop.index, [statement for statement, _ in in_their_loops(loop.body)]
        written = {statement.target for statement in statements}
        for statement in statements:
            histories = [read for read in reads(*statement.expressions) if read.tensor in written]
            subscripts = [_terms(subscript) for read in histories for subscript in read.subscripts]
            stepping = {name for terms in subscripts if turn.name in terms for name in terms}
            stops = [_terms(index.stop) for index in statement.indices if index.name in stepping]
            found.update(*(stop - _terms(turn.stop) for stop in stops if turn.name not in stop))
    return found


def _subscripts(statement: Statement) -> list[Expr]:
    return [*statement.subscripts, *(x for read in reads(*statement.expressions) for x in read.subscripts)]


def _roots(definition: Def) -> Iterator[tuple[list[Expr], set[str]]]:
    """The expressions of each statement, with its indices; then those outside any."""
    for statement in definition.statements:
        yield statement.expressions, {index.name for index in statement.indices}
    yield [dim for tensor in all_tensors(definition) for dim in tensor.shape], set()
    yield [bound for loop in loops_in(definition.body) for bound in (loop.index.start, loop.index.stop)], set()
    yield [requirement.condition for requirement in definition.requirements], set()


def _nodes(definition: Def) -> Iterator[tuple[Expr, set[str]]]:
    return ((node, indices) for roots, indices in _roots(definition) for node in walk(*roots))


def _terms(expr: Expr) -> set[str]:
    """The variables of its index arithmetic, which leaves out those in the subscripts of a read."""
    nodes = walk(expr, into=lambda node: node.operands if node.type is Type.INDEX else ())
    return {node.name for node in nodes if isinstance(node, Var)}
