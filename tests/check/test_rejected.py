"""Programs that the front end refuses, and the words that it uses."""

import tomllib
from pathlib import Path

import pytest

from tcdsl.check import check
from tcdsl.parser import parse
from tcdsl.support.errors import Source, SourceError


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("rejected/*.toml")), ids=lambda p: p.stem)
def test_rejected_programs(path, golden):
    messages = []
    for name, text in tomllib.loads(path.read_text(encoding="utf-8")).items():
        with pytest.raises(SourceError) as caught:
            file = parse(Source(f"{name}.tc", text))
            for definition in file.defs:
                check(file, definition)
        assert caught.value.line >= 1 and caught.value.column >= 1, name
        assert "\n  help: " in str(caught.value), name
        messages.append(f"{caught.value}\n")
    golden(f"errors/{path.stem}.txt", "\n".join(messages))
