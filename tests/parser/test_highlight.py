"""The Pygments lexer, and colours on terminals and in notebooks."""

import html
import re
import sys
import tomllib
from importlib.metadata import EntryPoint

import pytest
from pygments import token

import tcdsl
from tcdsl import cli
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.types import Type
from tcdsl.parser.highlight import TcLexer
from tests.support.paths import ROOT


def kinds(text):
    return {word: kind for kind, word in TcLexer().get_tokens(text)}


def test_each_kind_of_word():
    found = kinds(
        "def top(float(N) inside) -> (Y) { Y max=! exp(inside(i)) ?? -inf where i in 0:inside.0 * 1e3f } # if"
    )
    assert found["top"] is token.Name.Function and found["float"] is token.Keyword.Type
    assert found["def"] is found["where"] is found["in"] is token.Keyword
    assert found["inside"] is found["i"] is token.Name
    assert found["max=!"] is token.Operator.Word and found["inf"] is token.Keyword.Constant
    assert found["1e3f"] is found[".0"] is token.Number and found["# if"] is token.Comment.Single


def test_the_words_of_a_loop_are_names_elsewhere():
    loop, names = kinds("for t in reversed(0:T) { S logsumexp=! X(t) }"), kinds("reversed(i) = for(i) ? 1 : 0")
    assert loop["for"] is loop["reversed"] is token.Keyword and loop["logsumexp=!"] is token.Operator.Word
    assert names["for"] is names["reversed"] is token.Name


def test_every_builtin_and_type_is_known():
    assert all(kinds(f"{name}(x)")[name] is token.Name.Builtin for name in BUILTINS)
    assert kinds("exp = exp2x(i)")["exp"] is kinds("exp2x(i)")["exp2x"] is token.Name
    names = [type.value for type in Type if not type.is_weak]
    assert [name for name in names if kinds(name).get(name) is not token.Keyword.Type] == []


def test_real_sources_have_no_stray_characters():
    paths = [*ROOT.glob("library/*.tc"), *ROOT.glob("benchmarks/*.tc"), *ROOT.glob("tests/golden/gradients/*")]
    assert len(paths) > 10
    assert [path.name for path in paths if token.Error in kinds(path.read_text()).values()] == []


def test_entry_point():
    group = "pygments.lexers"
    ((name, value),) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group].items()
    lexer = EntryPoint(name, value, group).load()
    assert lexer is TcLexer and {*lexer.aliases, *lexer.filenames} == {"tc", "tcdsl", "*.tc"}


@pytest.mark.parametrize("line", ["grad conv conv1d", "check softmax"])
def test_only_a_terminal_gets_colours(line, capsys, monkeypatch):
    def output(**variables):
        for name, value in {"NO_COLOR": "", "TERM": "xterm", **variables}.items():
            monkeypatch.setenv(name, value)
        assert cli.main(line.split()) == 0
        return capsys.readouterr().out

    plain = output()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    coloured = output()
    assert "\x1b" not in plain and "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain == output(NO_COLOR="1") == output(TERM="dumb")


def test_notebooks_get_the_source_escaped():
    program = tcdsl.define("def f(float(N) X) -> (Y) {\n  # </pre><script>&amp;\n  Y(i) = X(i) < 0\n}\n")
    for shown in (program, program.f):
        page = shown._repr_html_()
        assert "<script" not in page and page.count("</pre>") == 1 and "<span style=" in page
        assert html.unescape(re.sub("<[^>]*>", "", page)).strip() == program.f.source.strip()
