"""The training examples, which must follow their twins in pure PyTorch or JAX."""

import importlib
import os
import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

EPOCHS = 2


def assert_learns(printed):
    rows = re.findall(r"loss (\S+) +twin (\S+) +held-out accuracy (\S+)%", printed)
    assert len(rows) == EPOCHS
    losses, twins, accuracies = ([float(text) for text in column] for column in zip(*rows, strict=True))
    assert losses == pytest.approx(twins, abs=1e-4)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2
    assert accuracies[-1] > 70


def test_training_in_this_process(tmp_path, monkeypatch, capsys):
    """A group of one still goes through DistributedDataParallel, and through all of digits.py's training."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    example = importlib.import_module("digits_ddp")
    monkeypatch.setattr(example, "PROCESSES", 1)
    with pytest.raises(SystemExit, match=r"^0$"):
        example.work(0, (tmp_path / "rendezvous").as_uri(), EPOCHS)
    assert_learns(capsys.readouterr().out)


def test_training_in_jax(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert importlib.import_module("digits_jax").train_beside_twin(EPOCHS)
    assert_learns(capsys.readouterr().out)


@pytest.mark.long
@pytest.mark.parametrize("script", ["digits.py", "digits_ddp.py", "digits_jax.py"])
def test_training_as_a_user_runs_it(script, tmp_path):
    command = [sys.executable, ROOT / "examples" / script, "--epochs", str(EPOCHS)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TCDSL_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_learns(done.stdout)
