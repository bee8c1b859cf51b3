"""The examples in the README and docs/ run.

A page's `python` blocks run as one script, and then the `$ ` lines of its `console` blocks, all in a folder
that holds a copy of examples/. Its `tc` blocks must be accepted. Other blocks are not looked at.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tcdsl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)

# The commands mean this checkout under this interpreter, whatever else is on the PATH.
SHELL_PRELUDE = f"""
set -eo pipefail
python() {{ {shlex.quote(sys.executable)} "$@"; }}
tcdsl() {{ python -m tcdsl "$@"; }}
"""


def blocks(page, language):
    """The first line number and the text of each block in `language`."""
    text = page.read_text(encoding="utf-8")
    return [
        (text.count("\n", 0, match.start(3)) + 1, re.sub(f"(?m)^{match[1]}", "", match[3]))
        for match in FENCE.finditer(text)
        if match[2] == language
    ]


def succeeds(command, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TCDSL_CACHE_DIR": str(folder / "cache")}
    return (
        subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, timeout=300, check=False
        ).returncode
        == 0
    )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") or blocks(page, "console")],
    ids=lambda p: p.name,
)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = ""
    for line, text in blocks(page, "python"):
        script += "\n" * (line - 1 - script.count("\n")) + text  # a traceback gives the page's line numbers
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    assert succeeds([sys.executable, "page.py"], tmp_path)
    for _, text in blocks(page, "console"):
        for command in re.findall(r"^\$ ((?:.*\\\n)*.*)", text, re.MULTILINE):
            assert succeeds(["bash", "-c", SHELL_PRELUDE + command], tmp_path), command


@pytest.mark.parametrize(
    "source",
    [pytest.param(text, id=f"{page.name}:{line}") for page in PAGES for line, text in blocks(page, "tc")],
)
def test_tc_blocks_are_accepted(source):
    assert list(tcdsl.define(source))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    paths = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [path for path in paths if not (page.parent / path).exists()] == []
