"""benchmarks/published/cost_fit.py: the fit itself, on times made from known constants."""

import importlib
import random
import sys

import pytest

from pallas_kernels.hardware import H100
from pallas_kernels.search import Costs, Work, predict
from support import ROOT

sys.path.append(str(ROOT / "benchmarks"))
cost_fit = importlib.import_module("published.cost_fit")


def test_the_fit_finds_planted_constants_despite_a_slower_plan_and_a_wild_time():
    planted = cost_fit.START._replace(launch_us=4, sm_speed=0.85, hbm_share=0.8)
    rng, targets = random.Random(0), []
    for _ in range(100):
        cycles, hbm_bytes = 10 ** rng.uniform(2, 6), 10 ** rng.uniform(5, 9)
        work = Work(cycles={"tensor cores": cycles}, hbm_bytes=hbm_bytes)
        slower, best = (Costs(launches=[work] * count, slot_use=1) for count in (2, 1))
        targets.append(cost_fit.Target(H100, [slower, best], predict(best, H100, planted).seconds))
    targets[0] = targets[0]._replace(seconds=10 * targets[0].seconds)
    found = cost_fit.fit_constants(targets)
    for name in ("launch_us", "sm_speed", "hbm_share"):
        assert getattr(found, name) == pytest.approx(getattr(planted, name), rel=0.03)
