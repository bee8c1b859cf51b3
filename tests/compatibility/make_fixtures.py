"""Makes the files that a release's users may hold, in a new folder that the tests beside this script then check.

PYTHONPATH=<checkout of the release> python tests/compatibility/make_fixtures.py tests/compatibility/<its commit>

It uses only what the manual names. A folder stands for users' files, so it is never made again or edited.
"""

import contextlib
import functools
import importlib
import inspect
import io
import json
import os
import pickle
import pkgutil
import re
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np

import tcdsl
from tcdsl import Spec, cli

FORMULAS = Path(__file__).with_name("formulas.tc")

_numbers = np.random.default_rng(0)
X, W, SEED, TAPS = (_numbers.uniform(-1, 1, shape).astype("float32") for shape in [(6, 9), (9, 4), (6, 4), 3])
ODD = np.asfortranarray(np.repeat(X, 2, axis=0))[::2, ::-1]  # neither dense nor row-major, and one axis runs backwards

EXPORTS = [
    ["layer", "--size", "N=6,K=9,M=4"],
    ["layer", "--size", "N=6,K=9,M=4", "--grad"],
    ["spread", "--size", "N=3"],
]


def formulas():
    return tcdsl.define(FORMULAS.read_text(encoding="utf-8"), FORMULAS.name)


def public_objects():
    modules = tcdsl, tcdsl.ops
    named = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {path: value for path, value in named.items() if callable(value)}


def tunable_calls():
    """Kernels whose default plans the tuner can beat."""
    windows, data = formulas().windows, functools.partial(np.random.default_rng(1).standard_normal, dtype="float32")
    x, taps, seed = data((64, 501)), data(5), data((64, 249))
    return {"windows": (windows, x, taps, 2), "windows_grad": (tcdsl.grad(windows), x, taps, 2, seed)}


def export_all(folder, target):
    for arguments in EXPORTS:
        assert cli.main(["export", str(FORMULAS), *arguments, "--target", target, "-o", str(folder)]) == 0


def signatures():
    """The parameters of each public function, constructor and method, without annotations. None for a property."""
    found = public_objects()
    for made_by_tcdsl in "tcdsl.Function", "tcdsl.Kernel", "tcdsl.Program":
        members = vars(found.pop(made_by_tcdsl)).items()
        found |= {f"{made_by_tcdsl}.{name}": value for name, value in members if name[0] != "_" or name == "__call__"}

    def parameters(function):
        listed = inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters.values()
        return [f"{p.kind.name} {p.replace(annotation=p.empty)}" for p in listed]

    return {path: parameters(value) if callable(value) else None for path, value in found.items()}


def commands():
    """The flags and choices in each command's usage line."""

    def help_of(*command):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            assert cli.main([*command, "--help"]) == 0
        return re.sub(r"\x1b\[[\d;]*m", "", text.getvalue())

    def words(*command):
        usage = help_of(*command).partition("\n\n")[0]
        return sorted(set(re.findall(r"(?<![\w-])-*[a-z][\w-]*", usage)) - {"usage", "tcdsl", *command})

    return {"": words()} | {name: words(name) for name in re.findall(r"^ {4}([a-z-]+)", help_of(), re.MULTILINE)}


def interface(checkout):
    pages = [checkout / "README.md", *checkout.glob("docs/*.md"), *checkout.glob("examples/*.py")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    paths = set(re.findall(r"(?<![\w.])tcdsl(?:\.\w+)+", text))
    for module, names in re.findall(r"^from (tcdsl[\w.]*) import (.+)", text, re.MULTILINE):
        paths |= {f"{module}.{name}" for name in names.split(", ")}
    paths |= {f"{kind.__module__}.{name}" for name, kind in error_classes().items()}  # as tracebacks show them
    project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return {
        "paths": sorted(paths),
        "entry points": {"console_scripts": project["scripts"], **project["entry-points"]},
        "signatures": signatures(),
        "commands": commands(),
    }


def error_classes():
    """Private subclasses too, since workers send back whatever was raised."""
    for module in pkgutil.walk_packages(tcdsl.__path__, "tcdsl."):
        if "cuda" not in module.name and module.name != "tcdsl.__main__":
            importlib.import_module(module.name)

    def below(kind):
        return [kind, *(each for child in kind.__subclasses__() for each in below(child))]

    kinds = [kind for base in (tcdsl.Error, Warning, MemoryError, AssertionError) for kind in below(base)]
    return {kind.__name__: kind for kind in kinds if kind.__module__.partition(".")[0] == "tcdsl"}


def to_pickle():
    program = formulas()
    try:
        tcdsl.define("def f(float(N) X) -> (Y) {\n  Y(i) = Z(i)\n}", "wrong.tc")
    except tcdsl.SourceError as error:
        raised = error
    targets = "cpu", "cpu:haswell", "cpu:neoverse-n1", "cuda:sm_90", "reference"
    return {
        "program": program,
        "function": program.layer,
        "gradient": tcdsl.grad(program.layer),
        "jvp": tcdsl.jvp(program.layer, wrt="W"),
        "gradient_kernel": tcdsl.compile(tcdsl.grad(program.layer), np.asfortranarray(X), W, 2, SEED),
        "einsum": tcdsl.einsum_function("nk,km,nm->n", X, W, SEED),
        "library": tcdsl.library("conv").conv1d,
        "operator": functools.partial(tcdsl.ops.conv1d, stride=2),
        "specs": [Spec((6, 9), "float32"), Spec((), "bfloat16")],
        "by_reference": public_objects(),
        "errors": {name: kind("what went wrong") for name, kind in error_classes().items()},
        "raised": raised,
    } | {
        f"kernel_{re.sub('[:-]', '_', target)}": tcdsl.compile(program.windows, ODD, TAPS, stride=2, target=target)
        for target in targets
    }


def save_with_torch(folder):
    import torch

    program = formulas()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.taps = torch.nn.Parameter(torch.tensor(W)), torch.nn.Parameter(torch.tensor(TAPS))
            self.kernel = tcdsl.compile(program.windows, W, TAPS)
            self.gradient = tcdsl.grad(program.squash)

        def forward(self, x):
            y = tcdsl.ops.softmax(program.layer(x, self.weight), dim=1)
            slopes = self.gradient(x, x)
            return y, program.windows(slopes, self.taps, stride=2), self.kernel(self.weight, self.taps)

    exported = torch.export.export(Model(), (torch.tensor(X),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
    torch.export.save(exported, folder / "exported.pt2")

    module = torch.nn.Module()
    module.weight, module.layer = torch.nn.Parameter(torch.tensor(W)), program.layer
    module.layer(torch.tensor(X), module.weight).sum().backward()  # as it is in training, with derivatives made
    torch.save(module, folder / "module.pt")


def tune(folder):
    records = Path(os.environ["TCDSL_CACHE_DIR"], "tuning")
    for name, call in tunable_calls().items():
        tcdsl.autotune(*call, seconds=15, target="cpu:haswell")
        assert list(records.glob("*.tcdsl")), f"no plan beat the default for {name}: try again"
        shutil.move(records, folder / name)


def main(folder):
    checkout = Path(tcdsl.__file__).parents[1]
    print(f"making {folder} with the tcdsl in {checkout}")
    folder.mkdir()
    for part in "pickles", "tuning":
        (folder / part).mkdir()
    (folder / "interface.json").write_text(json.dumps(interface(checkout), indent=1) + "\n", encoding="utf-8")
    for name, value in to_pickle().items():
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value))
    save_with_torch(folder)
    for family, target in {"cpu": "cpu:x86-64", "cuda": "cuda:sm_90"}.items():
        export_all(folder / family, target)
        for code in (folder / family).glob("*.[!h]*"):
            code.unlink()
    tune(folder / "tuning")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TCDSL_CACHE_DIR"] = cache
        main(Path(sys.argv[1]))
