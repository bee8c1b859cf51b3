"""Generate text with a GPT-2 whose attention, norms and linear layers are `tcdsl.ops`, beside a twin in pure PyTorch.

python examples/generate.py "The tide came in" --tokens 100

The cache of keys is longer at every token, and one kernel serves all of those lengths. Prints the text and both
times for a token. The exit status is 1 if the tokens differ. It needs `pip install 'tcdsl[generate]'`.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from tcdsl import ops

FILES = CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"


@dataclass(frozen=True)
class Model:
    config: Mapping[str, Any]
    weights: Mapping[str, Tensor]

    @staticmethod
    def load(folder: Path) -> Model:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
        if config.get("model_type") != "gpt2":
            sys.exit(f"the model must be a GPT-2, but its type is {config.get('model_type')}")
        weights = {name.removeprefix("transformer."): x.float() for name, x in load_file(folder / WEIGHTS).items()}
        # GPT-2 stores the matrices of its layers as (inputs, outputs), and `linear` takes (outputs, inputs).
        matrices = {name: x.T.contiguous() for name, x in weights.items() if name.startswith("h.") and x.ndim == 2}
        return Model(config, weights | matrices)


class Decoder:
    """A model that reads one text, piece by piece. `operators` is `tcdsl.ops` or `torch.nn.functional`."""

    def __init__(self, model: Model, operators: Any) -> None:
        self.config, self.weights, self.operators = model.config, model.weights, operators
        layers, heads, width, positions = (model.config[key] for key in ("n_layer", "n_head", "n_embd", "n_positions"))
        self.caches = torch.empty(layers, 2, 1, heads, positions, width // heads)  # keys and values
        self.length = 0  # of the text so far

    def read(self, tokens: Sequence[int]) -> Tensor:
        """The scores of the token that follows. The first piece is the prompt, and each later one a single token."""
        start, self.length = self.length, self.length + len(tokens)
        x = self.weights["wte.weight"][list(tokens)] + self.weights["wpe.weight"][start : self.length]
        for number, cache in enumerate(self.caches):
            layer = f"h.{number}"
            x = x + self.attend(f"{layer}.attn", self.norm(f"{layer}.ln_1", x), cache[..., : self.length, :])
            hidden = self.linear(f"{layer}.mlp.c_fc", self.norm(f"{layer}.ln_2", x))
            x = x + self.linear(f"{layer}.mlp.c_proj", functional.gelu(hidden, approximate="tanh"))
        return self.operators.linear(self.norm("ln_f", x[-1:]), self.weights["wte.weight"])[0]

    def attend(self, name: str, x: Tensor, cache: Tensor) -> Tensor:
        """`cache` is a slice of the longer array, and ends in the places for the rows of `x`."""
        rows = len(x)
        projected = self.linear(f"{name}.c_attn", x).view(1, rows, 3, self.config["n_head"], -1).permute(2, 0, 3, 1, 4)
        cache[..., -rows:, :] = projected[1:]
        mixed = self.operators.scaled_dot_product_attention(projected[0], *cache, is_causal=rows > 1)
        return self.linear(f"{name}.c_proj", mixed.transpose(1, 2).reshape(rows, -1))

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.operators.linear(x, *self.weight_and_bias(name))

    def norm(self, name: str, x: Tensor) -> Tensor:
        epsilon = self.config["layer_norm_epsilon"]
        return self.operators.layer_norm(x, x.shape[-1:], *self.weight_and_bias(name), epsilon)

    def weight_and_bias(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


def generate(decoder: Decoder, prompt: Sequence[int], count: int) -> Iterator[tuple[int, float]]:
    """The likeliest token each time, and the seconds that it took."""
    piece = prompt
    for _ in range(count):
        start = time.perf_counter()
        piece = [int(decoder.read(piece).argmax())]
        yield piece[0], time.perf_counter() - start


def show_times(times: Mapping[str, Sequence[float]]) -> None:
    print(f"{'ms for a token':16}{'mean of all':>14}{'without first':>16}{'median':>10}")
    for name, seconds in times.items():
        everything, later, usual = statistics.fmean(seconds), statistics.fmean(seconds[1:]), statistics.median(seconds)
        print(f"{name:16}{everything * 1e3:14.1f}{later * 1e3:16.1f}{usual * 1e3:10.1f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="In the beginning of the nineteenth century, the city of")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name at Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=100, help="how many to generate (default 100)")
    options = parser.parse_args()
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=list(FILES)))
    if missing := [name for name in FILES if not (folder / name).exists()]:
        parser.error(f"{options.model} has no {' and no '.join(missing)}")
    model, tokenizer = Model.load(folder), Tokenizer.from_file(str(folder / TOKENIZER))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt:
        parser.error("the prompt is empty")
    if not 2 <= options.tokens <= (room := model.config["n_positions"] - len(prompt)):
        parser.error(f"--tokens must be at least 2, and after this prompt the model has room for {max(room, 0)}")

    # They take turns, so that a slow spell of the machine falls on both.
    runs = [generate(Decoder(model, operators), prompt, options.tokens) for operators in (ops, functional)]
    ours, theirs = zip(*zip(*runs, strict=True), strict=True)
    (tokens, our_times), (twins, their_times) = zip(*ours, strict=True), zip(*theirs, strict=True)
    print(tokenizer.decode([*prompt, *tokens]), end="\n\n")
    show_times({"tcdsl": our_times, "PyTorch": their_times})
    print("The tokens are PyTorch's." if tokens == twins else f"PyTorch's tokens differ: {tokenizer.decode(twins)}")
    return 0 if tokens == twins else 1


if __name__ == "__main__":
    sys.exit(main())
