"""The training examples, run as a user runs them."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

EPOCHS = 2


@pytest.mark.parametrize("script", ["digits.py", "digits_ddp.py"])
def test_the_loss_falls_with_the_twins(script, tmp_path):
    command = [sys.executable, ROOT / "examples" / script, "--epochs", str(EPOCHS)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TCDSL_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr

    rows = re.findall(r"loss (\S+) +twin (\S+) +held-out accuracy (\S+)%", done.stdout)
    assert len(rows) == EPOCHS
    losses, twins, accuracies = ([float(text) for text in column] for column in zip(*rows, strict=True))
    assert losses == pytest.approx(twins, abs=1e-4)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2
    assert accuracies[-1] > 70
