"""The names, parameters and flags that a release's manual and tracebacks gave are still there."""

import json
import pickle
import pkgutil
import traceback
from importlib.metadata import EntryPoint

import pytest

import tcdsl
from tests.compatibility.make_fixtures import commands, signatures
from tests.compatibility.releases import for_each_release, in_fresh_process


@pytest.fixture
def released(release):
    return json.loads((release / "interface.json").read_text(encoding="utf-8"))


@for_each_release
def test_import_paths_and_entry_points(released):
    for path in released["paths"]:
        found = pkgutil.resolve_name(path)
        name = path.rpartition(".")[2]
        assert found is getattr(tcdsl, name, found), path
    for group, entries in released["entry points"].items():
        for name, value in entries.items():
            assert callable(EntryPoint(name, value, group).load())


@for_each_release
def test_a_signature_only_gains_optional_parameters(released):
    today = signatures()
    for path, parameters in released["signatures"].items():
        if parameters is None:
            assert today[path] is None, path
            continue
        positional = [parameter for parameter in parameters if parameter.startswith("POSITIONAL")]
        assert today[path][: len(positional)] == positional, path
        assert set(parameters) <= set(today[path]), path
        assert all("=" in added or "*" in added for added in set(today[path]) - set(parameters)), path


@for_each_release
def test_commands_and_flags(released):
    today = commands()
    for command, words in released["commands"].items():
        assert set(words) <= set(today[command]), command


def test_paths_in_a_fresh_process():
    script = """
import importlib.util, sys
assert importlib.util.find_spec("tcdsl.api.spec") and importlib.util.find_spec("tcdsl.highlight")
assert importlib.util.find_spec("tcdsl.api.absent") is None
import tcdsl
assert tcdsl.errors.ShapeError is tcdsl.ShapeError and "pygments" not in sys.modules
import tcdsl.highlight
print(tcdsl.highlight.TcLexer.name)
"""
    assert in_fresh_process("-c", script) == "TC\n"


def test_the_lexers_module_is_a_file_as_type_checkers_need():
    assert "highlight" in [module.name for module in pkgutil.iter_modules(tcdsl.__path__)]


@pytest.mark.parametrize("kind", [tcdsl.Error, tcdsl.ShapeError, tcdsl.RecompileWarning, tcdsl.ExtentWarning])
def test_tracebacks_and_new_pickles_name_an_error_by_its_public_path(kind):
    assert traceback.format_exception_only(kind("no")) == [f"tcdsl.{kind.__name__}: no\n"]
    assert pickle.dumps(kind, protocol=0).startswith(f"ctcdsl\n{kind.__name__}\n".encode())
