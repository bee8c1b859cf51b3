"""Installed outside the checkout, tcdsl has all its files and no others, and runs."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

import tcdsl
from tests.support.paths import ROOT
from tests.support.sweeps import long

PLACES = {"tcdsl": "tcdsl", "grammars": "tcdsl/grammars", "library": "tcdsl/library"}

PROGRAM = """
import numpy as np
import tcdsl
from tcdsl.support.resources import folder

print(tcdsl.__file__, folder("grammars"), folder("library"), sep="\\n")
I, W = np.array([[[1.0, 2, 3]]]), np.array([[[1.0, 10]]])
print(tcdsl.library("conv").conv1d(I, W, pad=1).ravel().tolist())
"""


def files(folder):
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {path for path in paths if "__pycache__" not in path.parts}


def run(*command, cwd, **variables):
    # Under a git hook, the GIT_ variables would point our git commands at the real repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return subprocess.check_output(command, cwd=cwd, env=environment | variables, text=True, timeout=300)


def as_wheel(project):
    """Built by way of the source distribution, so that one is checked too."""
    (project / "notes.txt").touch()
    run(sys.executable, "-m", "build", "--no-isolation", cwd=project)
    with tarfile.open(project / "dist" / f"tcdsl-{tcdsl.__version__}.tar.gz") as source:
        top = {Path(name).parts[1] for name in source.getnames()}
    assert top == {*PLACES, "pyproject.toml", "README.md", ".gitignore", "PKG-INFO"}
    (wheel,) = (project / "dist").glob("*.whl")
    return str(wheel)


def as_git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in [["init", "--quiet"], ["add", "."], [*identity, "commit", "--quiet", "--message=Copy"]]:
        run("git", *command, cwd=project, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, long(as_git_url)])
def test_installed_copy_runs(package, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    for name in PLACES:
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md", ".gitignore"]:
        shutil.copy(ROOT / name, project)
    expected = {place / path for name, place in PLACES.items() for path in files(project / name)}
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(project), cwd=tmp_path)
    shutil.rmtree(project)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "tcdsl"}
    assert {"tcdsl" / path for path in files(site / "tcdsl")} == expected
    assert (site / f"tcdsl-{tcdsl.__version__}.dist-info").is_dir()

    variables = {"PYTHONPATH": str(site), "TCDSL_CACHE_DIR": str(tmp_path / "cache")}
    *places, values = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, **variables).splitlines()
    assert [Path(place).resolve().parent for place in places] == [site.resolve() / "tcdsl"] * 3
    assert values == "[10.0, 21.0, 32.0, 3.0]"
    assert "d_W(" in run(site / "bin" / "tcdsl", "grad", "conv", "conv1d", cwd=tmp_path, **variables)
    assert run(site / "bin" / "tcdsl", "--version", cwd=tmp_path, **variables) == f"tcdsl {tcdsl.__version__}\n"
    assert (site / "tcdsl" / "py.typed").is_file()


def test_every_requirement_has_a_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    assert [name for names in lists for name in names if "=" not in name and not name.startswith("tcdsl[")] == []
