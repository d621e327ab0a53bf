"""Random problems and configs, each both interpreted and compiled."""

import numpy as np
import pytest

from pallas_kernels import hardware
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.matmul.wgmma import execute
from random_matmuls import draw, operands
from support import OLD_JAX, assert_close, compile_clean, interpret

SEEDS = range(24)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_interpreted(seed):
    problem, config = draw(seed)
    if OLD_JAX and problem.weights != "dense":
        pytest.skip("JAX 0.11 cannot interpret this wgmma")
    args, want = operands(problem, seed)
    plan = MATMUL.plan(problem, hardware.INTERPRETER, config)
    got = interpret(execute, plan, *args)
    assert got.dtype == problem.out_dtype
    assert_close(got, want)


@pytest.mark.compiles
@pytest.mark.parametrize("seed", SEEDS)
def test_compiled(seed):
    problem, config = draw(seed)
    plan = MATMUL.plan(problem, hardware.H100, config)
    args, _ = operands(problem, seed)
    program = compile_clean(lambda *xs: execute(plan, *xs), *args)
    assert program.smem_bytes == plan.smem_bytes
    # With fewer at launch, the consumers would wait for ever for the loader's registers.
    assert program.kernels[0].registers == 168


def test_the_seeds_reach_every_schedule():
    configs = [draw(seed)[1] for seed in SEEDS]
    assert {c.multicast for c in configs} == {"none", "a", "b"}
    assert {(c.pingpong, c.swap) for c in configs} == set(np.ndindex(2, 2))
    assert {c.split_k > 1 for c in configs} == {c.stages > 1 for c in configs} == {True, False}
