"""C code that was written against a release's exported headers works with what is exported today."""

import re
import shutil

import numpy as np
import pytest

from tests.compatibility.make_fixtures import SEED, W, X, export_all
from tests.compatibility.releases import FOLDER, assert_close, for_each_release, layer, layer_grad
from tests.support.exporting import build, execute

pytestmark = for_each_release


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export_all(folder / "cpu", "cpu")
    export_all(folder / "cuda", "cuda:sm_90")
    return folder


def declarations(header):
    """Its prototypes and macros. The size of a workspace belongs to one export, so only its name counts."""
    text = re.sub(r"/\*.*?\*/|(?<=_WORKSPACE_BYTES) \w+", "", header.read_text(), flags=re.DOTALL)
    found = re.findall(r"^#(?:define|include) .*|^(?:int|struct) [^;]*;", text, re.MULTILINE)
    return {"".join(declaration.split()) for declaration in found}


@pytest.mark.parametrize("family", ["cpu", "cuda"])
def test_todays_headers_declare_all_that_the_released_ones_did(release, today, family):
    headers = list((release / family).glob("*.h"))
    assert headers
    for header in headers:
        released = declarations(header)
        assert any(declaration.startswith(f"int{header.stem}(") for declaration in released)
        assert released <= declarations(today / family / header.name)


def test_a_caller_of_the_released_headers_links_with_todays_objects(release, today, tmp_path):
    shutil.copytree(release / "cpu", tmp_path, dirs_exist_ok=True)
    build(tmp_path, "cc", "-std=c99", FOLDER / "caller.c", *(today / "cpu").glob("*.o"), "-o", "caller")
    printed = execute(tmp_path / "caller", data=X.tobytes() + W.tobytes() + SEED.tobytes())
    expected = layer(X, W, 3), *layer_grad(X, W, 3, SEED)
    found = np.split(np.frombuffer(printed, np.float32), np.cumsum([array.size for array in expected[:-1]]))
    assert_close(found, tuple(np.ravel(array) for array in expected))
