"""A def with loops, in two kinds of statement. Both modes of differentiation start from this *outline*.

A tensor that one statement writes, and no loop carries, is made by a `Step`, as in a def without loops. Every other
tensor is *mutable*, and changes only by *stores*, which assign or add. Any other reduction gets a local:

H(t, j) max=! W(j, k) + H(t - 1, k)   ->   H_new(j) max=! W(j, k) + H(t - 1, k)   H(t, j) = H_new(j)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.bodies import in_their_loops
from tcdsl.ir.tensor.nodes import Body, Def, Loop, Padded, Read, Reduction, Statement, variables
from tcdsl.ir.types import Type
from tcdsl.transforms.accesses import Accesses, Site
from tcdsl.transforms.autodiff.activity import flowing, has_slope
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.loops.footprints import cleared, colliding_indices, footprint
from tcdsl.transforms.autodiff.reductions import exact_type
from tcdsl.transforms.autodiff.scopes import with_locals
from tcdsl.transforms.autodiff.steps import Step, combined, in_pieces, storing, with_indices_used


class Outline:
    def __init__(self, definition: Def, draft: Draft, wrt: Sequence[str], of: Sequence[str], is_forward: bool) -> None:
        self._draft, self._is_forward = draft, is_forward
        writes = Counter(statement.target for statement in definition.statements)
        self.mutable = {
            statement.target
            for statement, around in in_their_loops(definition.body)
            if writes[statement.target] > 1 or len(around) > draft.depth(statement.target)
        }
        self._ontos: dict[str, str] = {}
        self.body = with_locals(self._body(definition.body), draft.depth)
        self.accesses = Accesses(self.body)
        self.active = self._useful(self._varying(wrt), of)  # they vary with `wrt`, and `of` vary with them

    def step(self, site: Site) -> Step:
        return Step(site.statement, self._ontos.get(site.statement.target))

    def active_reads(self, site: Site) -> list[Read | Padded]:
        """Those along which the statement has a slope that is asked for."""
        if site.statement.target not in self.active:
            return []
        return self._flowing_reads(site.statement, self.active)

    def _body(self, body: Body) -> Body:
        items: list[Statement | Loop] = []
        for item in body:
            if isinstance(item, Loop):
                with self._draft.within((*self._draft.turns, item.index)):
                    items.append(replace(item, body=self._body(item.body)))
                continue
            for whole in self._stores(item) if item.target in self.mutable else self._steps(Step(item)):
                if whole.onto:
                    self._ontos[whole.statement.target] = whole.onto
                items += [with_indices_used(step.statement) for step in in_pieces(whole, self._draft)]
        return tuple(items)

    def _steps(self, step: Step) -> Iterator[Step]:
        """A rounded minimum, maximum or logsumexp is made from an exact one, which its derivatives need."""
        statement, draft = step.statement, self._draft
        tensor = draft.tensors[statement.target]
        if not tensor.type.is_float or self._working_type(statement) is tensor.type:
            yield step
            return
        exact = draft.declare(f"{tensor.name}_exact", self._working_type(statement), tensor.shape)
        yield Step(replace(statement, target=exact))
        whole = draft.everywhere(tensor.name, statement.subscripts)
        yield Step(replace(whole, value=draft.read(exact, whole.subscripts)))

    def _working_type(self, statement: Statement) -> Type:
        type = self._draft.tensors[statement.target].type
        is_compared = statement.reduction in (Reduction.MIN, Reduction.MAX, Reduction.LOGSUMEXP)
        return exact_type(statement, type) if is_compared else type

    def _stores(self, statement: Statement) -> Iterator[Step]:
        draft, reduction = self._draft, statement.reduction
        element = draft.read(statement.target, statement.subscripts)
        # Going backwards, the tensor itself has the total that the terms of a logsumexp are weighed against.
        has_total = reduction is Reduction.LOGSUMEXP and statement.reset and not self._is_forward
        is_exact = has_total and self._working_type(statement) is element.type
        if is_exact or reduction in (None, Reduction.SUM) or not has_slope(statement, draft):
            yield Step(statement)
        elif not statement.reset and not colliding_indices(statement):
            yield Step(storing(element, statement, combined(reduction, element, statement.value)))
        else:
            yield from self._by_way_of_local(statement)

    def _by_way_of_local(self, statement: Statement) -> Iterator[Step]:
        draft, name = self._draft, statement.target
        is_product = statement.reduction is Reduction.PRODUCT
        type = draft.tensors[name].type.arithmetic if is_product else self._working_type(statement)
        store, new, at = self._region(statement, type)
        old = draft.read(name, store.subscripts)
        reduction = replace(statement, target=new.tensor, subscripts=at.subscripts, keeps_rest=False)
        if statement.reset or is_product:
            yield Step(replace(reduction, reset=True))
            yield Step(replace(store, value=new if statement.reset else build.binary("*", old, new)))
            return
        start = draft.declare(f"{name}_start", type, draft.tensors[new.tensor].shape)
        yield Step(storing(draft.read(start, new.subscripts), store, old))
        yield Step(reduction, start)
        yield Step(replace(store, value=new))

    def _region(self, statement: Statement, type: Type) -> tuple[Statement, Read, Read]:
        """An `=` over what a reduction may change; and a new local's element, at its points and at the reduction's."""
        draft, name = self._draft, statement.target
        if statement.keeps_rest:
            store = cleared(statement, name, draft)
        else:
            store = footprint(draft.read(name, statement.subscripts), statement, draft)
        if statement.keeps_rest or not (statement.reset or colliding_indices(store)):
            new = draft.per_point(f"{name}_new", type, store)
            return store, new, new
        # Points may collide, so the local has every element along the axes that they move on.
        own = {index.name for index in statement.indices}
        whole = draft.everywhere(name, statement.subscripts)
        axes = [n for n, x in enumerate(statement.subscripts) if statement.reset or own.intersection(variables(x))]
        left = [whole.subscripts[n] if n in axes else x for n, x in enumerate(store.subscripts)]
        store = footprint(draft.read(name, left), whole, draft)
        local = draft.declare(f"{name}_new", type, [draft.tensors[name].shape[n] for n in axes])
        return (
            store,
            draft.read(local, [left[n] for n in axes]),
            draft.read(local, [statement.subscripts[n] for n in axes]),
        )

    def _flowing_reads(self, statement: Statement, tensors: set[str]) -> list[Read | Padded]:
        nodes = flowing(statement.value, tensors) if has_slope(statement, self._draft) else []
        return [node for node in nodes if isinstance(node, Read | Padded) and node.tensor in tensors]

    def _varying(self, inputs: Sequence[str]) -> set[str]:
        found, count = set(inputs), 0
        while count < (count := len(found)):
            for statement in (site.statement for site in self.accesses.sites.values()):
                if self._ontos.get(statement.target) in found or self._flowing_reads(statement, found):
                    found.add(statement.target)
        return found

    def _useful(self, tensors: set[str], outputs: Sequence[str]) -> set[str]:
        found: set[str] = set()
        pending = list(outputs)
        while pending:
            if (name := pending.pop()) in tensors and name not in found:
                found.add(name)
                pending += [self._ontos[name]] if name in self._ontos else []
                for site in self.accesses.writers.get(name, ()):
                    pending += [read.tensor for read in self._flowing_reads(site.statement, tensors)]
        return found
