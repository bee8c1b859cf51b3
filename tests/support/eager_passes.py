"""Make the passes that wait for large arrays act on small ones, which the reference interpreter can check."""

from tcdsl.ir.nests import nest
from tcdsl.lower.algorithms import factorise, long_scatters, scatters
from tcdsl.lower.fuse import precompute
from tcdsl.lower.group import cuts
from tcdsl.lower.normalise import cases, hoist, windows
from tcdsl.schedule.common import skipping
from tcdsl.schedule.cpu import padding, polls

_THRESHOLDS = {
    cuts: {"_ENOUGH_CHUNKS": 3, "_MIN_CHUNKS": 2, "_MIN_RUN_BYTES": 1},
    nest: {"_MAX_NARROW_BLOCKS": 2},
    factorise: {"_MIN_VOLUME": 1, "_MAX_WORK": 4, "_STORE_COST": 0},
    hoist: {"_MIN_SHARING": 2},
    cases: {"_MIN_VOLUME": 1, "_MAX_WORK": 4},
    long_scatters: {"LONG_SUM": 3, "_POINTS_PER_BUCKET": 2, "_SMALL_TARGET": 8},
    precompute: {"_MIN_VOLUME": 8, "_MIN_COST": 2},
    scatters: {"_MIN_POINTS": 2, "_MIN_LANES": 2, "_POINTS_PER_CELL": 1},
    windows: {"_MIN_POINTS": 2, "_MIN_OVERLAP": 1},
    padding: {"_MIN_TERMS": 1},
    skipping: {"_MIN_COST": 2},
    polls: {"_FUEL": 40, "_STRETCH": 10},
}


def make_passes_eager(monkeypatch, rng):
    for module, values in _THRESHOLDS.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    with_runs, least = cuts.Search._with_runs, rng.randint(1, 3)
    monkeypatch.setattr(cuts.Search, "_is_large", lambda self, name: True)
    monkeypatch.setattr(cuts.Search, "_least_block", lambda *_: least)
    monkeypatch.setattr(cuts.Search, "_with_runs", lambda self, found: (1 + rng.random(), with_runs(self, found)[1]))
