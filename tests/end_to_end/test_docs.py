"""The README and docs/ say what is so: examples run and print what is shown, and links and names exist.

Each page runs in a folder of its own, which holds a copy of examples/.

tc        must be accepted; one whose first line is `# name.tc` is saved under that name
python    these run as one script
console   then each `$ ` line runs. Any lines below it must be its output, with `...` standing for any text.
          It must succeed, unless those lines show an error's `help:`
sh        not run, as these set up environments, but their `make` targets must exist
c         a fragment that needs a GPU; cuda/test_export.py runs such calls on the simulator
text      not an example
"""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import tcdsl
from tcdsl import cli, ops
from tcdsl.ir.tensor.builtins import BUILTINS
from tests.support.paths import ROOT

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)

# The commands mean this checkout under this interpreter, whatever else is on the PATH.
SHELL_PRELUDE = f"""
set -eo pipefail
python() {{ {shlex.quote(sys.executable)} "$@"; }}
tcdsl() {{ python -m tcdsl "$@"; }}
"""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    """The first line number and the text of each block in `language`."""
    text = read(page)
    return [
        (text.count("\n", 0, match.start(3)) + 1, re.sub(f"(?m)^{match[1]}", "", match[3]))
        for match in FENCE.finditer(text)
        if match[2] == language
    ]


def prose(page):
    return FENCE.sub("", read(page))


def run(command, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TCDSL_CACHE_DIR": str(folder / "cache")}
    environment.pop("TCDSL_CACHE_MB", None)  # the suite turns the cache off; a reader has it on
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=folder, env=environment, encoding="utf-8", timeout=300, check=False, **pipes)


def matches(shown, printed):
    return re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") or blocks(page, "console")],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for _, text in blocks(page, "tc"):
        if named := re.match(r"# (\w+\.tc)\b", text):
            (tmp_path / named[1]).write_text(text, encoding="utf-8")

    script = ""
    for line, text in blocks(page, "python"):
        script += "\n" * (line - 1 - script.count("\n")) + text  # a traceback gives the page's line numbers
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    done = run([sys.executable, "page.py"], tmp_path)
    assert done.returncode == 0, done.stdout

    for _, text in blocks(page, "console"):
        for command, shown in COMMAND.findall(text):
            done = run(["bash", "-c", SHELL_PRELUDE + command], tmp_path)
            report = f"$ {command}\n{done.stdout}"
            assert done.returncode == (1 if "\n  help: " in shown else 0), report
            assert not shown or matches(shown, done.stdout), report


def test_the_readme_shows_a_whole_gradient():
    ((command, shown),) = COMMAND.findall(blocks(README, "console")[0][1])
    assert command.startswith("tcdsl grad")
    assert shown.strip() == tcdsl.grad(tcdsl.define(blocks(README, "tc")[0][1]).conv1d).source.strip()


@pytest.mark.parametrize(
    "source",
    [pytest.param(text, id=f"{page.name}:{line}") for page in PAGES for line, text in blocks(page, "tc")],
)
def test_tc_blocks_are_accepted(source):
    assert list(tcdsl.define(source))


@each_page
def test_no_example_is_passed_over(page):
    assert {match[2] for match in FENCE.finditer(read(page))} <= {"tc", "python", "console", "sh", "c", "text"}
    targets = re.findall(r"^([\w-]+):", read(ROOT / "Makefile"), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)(?= *[#`\n]| [A-Z]+=)", read(page), re.MULTILINE)) <= set(targets)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`([\w/*]+(?:\.(?:py|ll|lark|h|cpp)|/))`", prose(DOCS / "architecture.md"))
    folders = [ROOT, ROOT / "tests", *(path.parent for path in ROOT.glob("tcdsl/**/__init__.py"))]
    assert names
    assert [name for name in names if not any(any(folder.glob(name)) for folder in folders)] == []


def test_the_manual_leaves_nothing_out():
    def missing(names, page):
        return [name for name in names if not re.search(rf"\b{re.escape(name)}\b", read(page))]

    assert missing([f"docs/{page.name}" for page in PAGES[1:]], README) == []
    assert missing(BUILTINS, DOCS / "builtins.md") == []
    assert missing(cli._COMMANDS, DOCS / "cli.md") == []
    assert missing({re.sub("[23]d", "1d", name) for name in ops.__all__}, DOCS / "operators.md") == []
    assert missing(tcdsl.__all__, DOCS / "python.md") == []
