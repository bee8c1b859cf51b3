"""Other releases of PyTorch than the installed one: they work, or are refused with a clear error."""

import re
import runpy
from pathlib import Path

import pytest

import tcdsl

torch = pytest.importorskip("torch")

from tcdsl.interop.pytorch import requirements  # noqa: E402

PACKAGE = Path(requirements.__file__).parent
DOUBLE = "def double_of(num(N) X) -> (Y) { Y(i) = 2 * X(i) }"


def test_every_private_name_is_checked():
    text = "".join(path.read_text(encoding="utf-8") for path in PACKAGE.glob("*.py"))
    used = set(re.findall(r"\btorch\.(_[a-zA-Z][\w.]*)", text)) - {"_C"}  # searched with a default for a newer name
    assert used == {name for name in requirements.NEEDED + requirements.NEEDED_FOR_CUDA if name.startswith("_")}


@pytest.mark.parametrize("name", ["torch._C._has_storage", "torch.autograd.forward_ad._current_level"])
def test_missing_name_is_a_clear_error(name, monkeypatch):
    monkeypatch.delattr(name)
    with pytest.raises(tcdsl.Error, match=rf"(?s)PyTorch {re.escape(torch.__version__)}.*has no {name}.*2.8 or later"):
        runpy.run_path(PACKAGE / "__init__.py")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_out_with_unversioned_dlpack(dtype, monkeypatch):
    """NumPy takes the only kind of capsule that PyTorch 2.8 makes to be read-only."""
    export = torch.Tensor.__dlpack__
    monkeypatch.setattr(torch.Tensor, "__dlpack__", lambda self, stream=None: export(self))
    whole = torch.zeros(6, dtype=dtype)
    tcdsl.define(DOUBLE).double_of(torch.tensor([1, 2, 3], dtype=dtype), out=whole[1::2])
    assert whole.tolist() == [0, 2, 0, 4, 0, 6]
