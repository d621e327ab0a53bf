"""benchmarks/published/simulator_fit.py: its optimiser, on errors made from known constants."""

import importlib
import sys

import numpy as np

from support import ROOT

sys.path.append(str(ROOT / "benchmarks"))
simulator_fit = importlib.import_module("published.simulator_fit")


def test_it_finds_the_constants_that_made_the_errors_despite_outliers():
    rng, free = np.random.default_rng(0), simulator_fit.FREE
    start = {name: x.prior for name, x in free.items()} | {"tmem_interval": 0}
    steps = rng.uniform(-1, 1, len(free)) * [bool(start[name]) for name in free]
    slopes = rng.normal(0, 0.03, (300, len(free))) * (steps != 0)
    residuals = -slopes @ steps
    residuals[:10] += 1
    found = simulator_fit.solve(residuals, slopes, start)
    moved = [(found[name] - start[name]) / x.step for name, x in free.items()]
    np.testing.assert_allclose(moved, steps, atol=0.1)
