"""No module uses a name that another has made private with a leading underscore.

Other libraries' private names are not judged here: `interop/pytorch/requirements.py` lists those of PyTorch.
"""

import ast

import pytest

from tests.support.paths import ROOT


def private_names(text):
    """Those that a module defines, and those that it takes from elsewhere. Those of `self` may be a base class's."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self" | "cls"), name):
                defined.add(name)
            case ast.Attribute(_, name) if name.startswith("_") and not ast.unparse(node).startswith("torch."):
                used.add(name)
            case ast.alias(name):
                used.add(name)
    return {name for name in defined if name.startswith("_") and not name.endswith("__")}, used - defined


def trespasses(sources):
    names = {module: private_names(text) for module, text in sources.items()}
    private = set().union(*(defined for defined, _ in names.values()))
    return sorted((module, name) for module, (_, used) in names.items() for name in used & private)


def test_no_module_uses_anothers():
    paths = [path for folder in ("tcdsl", "benchmarks", "examples", "tools") for path in (ROOT / folder).rglob("*.py")]
    assert trespasses({str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in paths}) == []


@pytest.mark.parametrize("use", ["f._inner", "self.f._inner.name", "from a import _inner", "g(f)._inner = 2"])
def test_a_use_is_found(use):
    assert trespasses({"a": "self._inner = 1", "b": use}) == [("b", "_inner")]
