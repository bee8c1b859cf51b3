"""A derived def as .tc text that means the same, and is called the same way as the def that it came from.

A name that hides a builtin in use gains `_`. The original def, or *primal*, may have conditions on its sizes that
the derived statements no longer imply. A declaration keeps them, with a size that is negative unless they hold:

bool(s > 0 ? 0 : -1) required
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace

from tcdsl.arith.logic import TRUE, all_of, split_guards
from tcdsl.check import check
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO, literal
from tcdsl.ir.tensor.nodes import Def, Expr, Select, Var, variables
from tcdsl.ir.tensor.printer import print_def, with_builtins_visible
from tcdsl.ir.types import Type
from tcdsl.parser import parse
from tcdsl.support.errors import Source
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.long_sizes import with_long_inputs_named, with_long_sizes_named
from tcdsl.transforms.autodiff.reuse import reusing_stored


def derived_source(derived: Def, primal: Def, saved: Collection[str] = ()) -> str:
    """Past the primal's parameters, `derived` takes the forward values `saved`, and seeds or tangents."""
    added = derived.parameters[len(primal.parameters) :]
    derived = reusing_stored(derived, [parameter.name for parameter in added if parameter.name not in saved])
    derived, conditions = with_long_inputs_named(derived)
    conditions += _conditions(primal)
    statics = [parameter.name for parameter in primal.parameters if parameter.static]
    text = _text(derived)
    if not conditions and not statics:
        return text
    with warnings.catch_warnings(action="ignore"):
        parsed = check(parse(Source(f"<{derived.name}>", text)), derived.name)
    kept = set(_conditions(parsed))
    missing = [condition for condition in conditions if condition not in kept]
    shown = variables(*missing)
    for before, after in zip(primal.parameters, parsed.parameters, strict=False):
        if before.static and not after.static and before.name not in shown:
            missing.append(build.binary("==", Var(before.name), Var(before.name)))
    return _text(_requiring(missing, derived)) if missing else text


def _text(definition: Def) -> str:
    return print_def(with_long_sizes_named(with_builtins_visible(definition)))


def _conditions(definition: Def) -> list[Expr]:
    conditions = [requirement.condition for requirement in definition.requirements]
    for tensor in definition.tensors.values():
        match tensor.shape:
            case (Select(condition, then, otherwise),) if then is ZERO and literal(otherwise) == -1:
                conditions.append(condition)
    return split_guards(*conditions)


def _requiring(conditions: Sequence[Expr], definition: Def) -> Def:
    draft = Draft(definition)
    size = build.select(all_of(conditions), ZERO, build.const(-1))
    name = draft.declare("required", Type.BOOL, [size])
    statement = replace(draft.everywhere(name), value=TRUE)
    tensors = {name: draft.tensors[name], **definition.tensors}
    return replace(definition, tensors=tensors, body=(statement, *definition.body))
