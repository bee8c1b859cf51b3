"""The example that generates text, on a small random GPT-2 in the files that Hugging Face keeps."""

import importlib
import json
import re
import sys

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn import functional

from tests.support.paths import ROOT

WORDS, WIDTH, HEADS, LAYERS, POSITIONS = 50, 16, 2, 2, 32
# GPT-2's names for the parameters of PyTorch's own layer.
NAMES = {
    "self_attn.in_proj_": "attn.c_attn.",
    "self_attn.out_proj.": "attn.c_proj.",
    "linear1.": "mlp.c_fc.",
    "linear2.": "mlp.c_proj.",
    "norm1.": "ln_1.",
    "norm2.": "ln_2.",
}


class Reference(nn.Module):
    """A GPT-2 of PyTorch's own layers, which has no cache and reads the whole text each time."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        options = {"activation": lambda x: functional.gelu(x, approximate="tanh"), "norm_first": True}
        self.h = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, **options) for _ in range(LAYERS))
        self.wte, self.wpe, self.ln_f = nn.Embedding(WORDS, WIDTH), nn.Embedding(POSITIONS, WIDTH), nn.LayerNorm(WIDTH)
        with torch.no_grad():  # no two layers alike, and no norm that leaves its result as it is
            for parameter in self.parameters():
                parameter += torch.randn_like(parameter) / 8
            self.wte.weight /= 4  # or each token would choose itself as the next

    def forward(self, tokens):
        x = self.wte.weight[tokens] + self.wpe.weight[: len(tokens)]
        for layer in self.h:
            x = layer(x, nn.Transformer.generate_square_subsequent_mask(len(tokens)))
        return self.wte.weight @ self.ln_f(x[-1])

    def save(self, folder):
        weights = {}
        for name, x in self.state_dict().items():
            for theirs, gpt2 in NAMES.items():
                name = name.replace(theirs, gpt2)
            weights[f"transformer.{name}"] = x.t().contiguous() if name.startswith("h.") else x
        save_file(weights, folder / "model.safetensors")
        sizes = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "n_positions": POSITIONS}
        (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "layer_norm_epsilon": 1e-5, **sizes}))
        tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(WORDS)}, "0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    Reference().save(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate.py", "--model", str(tmp_path), *arguments])
        return importlib.import_module("generate").main()

    return run


def test_the_tokens_are_those_of_a_model_without_a_cache(run_example, capsys):
    reference, tokens = Reference(), [7, 3, 41]
    for _ in range(12):
        tokens.append(int(reference(tokens).argmax()))
    assert len(set(tokens[3:])) > 3
    assert run_example("7 3 41", "--tokens", "12") == 0
    printed = capsys.readouterr().out
    assert printed.splitlines()[0] == " ".join(map(str, tokens))
    assert re.findall(r"^(\w+)(?: +[\d.]+){3}$", printed, re.MULTILINE) == ["tcdsl", "PyTorch"]


@pytest.mark.parametrize(("prompt", "count", "message"), [("", 2, "is empty"), ("7 3", 31, "room for 30")])
def test_a_text_that_does_not_fit_is_refused(run_example, capsys, prompt, count, message):
    with pytest.raises(SystemExit, match="2"):
        run_example(prompt, "--tokens", str(count))
    assert message in capsys.readouterr().err
