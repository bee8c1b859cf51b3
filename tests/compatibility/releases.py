"""The folders that `make_fixtures.py` has made, one for each release, and NumPy's answers for `formulas.tc`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tcdsl.runtime.targets import cpu_target, runs_here
from tests.support.paths import ROOT

FOLDER = Path(__file__).parent
RELEASES = sorted(path.parent for path in FOLDER.glob("*/interface.json"))
assert RELEASES

for_each_release = pytest.mark.parametrize("release", RELEASES, ids=[release.name for release in RELEASES])


def in_fresh_process(*arguments):
    """What Python prints for these arguments."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True, timeout=300)


def has_haswell():
    return runs_here(cpu_target("haswell"))


def assert_close(found, expected):
    pairs = zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]
    for array, wanted in pairs:
        assert array.shape == np.shape(wanted)
        np.testing.assert_allclose(array, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def layer(x, w, gain=2):
    return gain * np.tanh(x.astype(float) @ w)


def layer_grad(x, w, gain, seed):
    squashed = layer(x, w, 1)
    d_h = gain * seed * (1 - squashed**2)
    return d_h @ w.T, x.T @ d_h, (seed * squashed).sum()


def _windows_of(x, taps, stride):
    return np.lib.stride_tricks.sliding_window_view(x.astype(float), len(taps), axis=1)[:, ::stride]


def windows(x, taps, stride):
    return _windows_of(x, taps, stride) @ taps


def windows_grad(x, taps, stride, seed):
    d_x = np.zeros(x.shape)
    for k, tap in enumerate(taps):
        d_x[:, k::stride][:, : seed.shape[1]] += tap * seed
    return d_x, np.einsum("nik,ni->k", _windows_of(x, taps, stride), seed)
