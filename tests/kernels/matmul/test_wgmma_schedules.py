"""Hopper's matmul under random problems and configs: interpreted, compiled and emulated."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import hardware
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.matmul.wgmma import execute
from random_matmuls import draw, operands, tiered
from random_quantized import emulated
from support import OLD_JAX, assert_close, compile_clean, interpret

SEEDS = range(24)
EMULATED_ON_EVERY_PUSH = (0, 1, 4, 9, 10, 12, 14, 23)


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
@pytest.mark.parametrize("seed", tiered(len(SEEDS), quick=SEEDS[:8], slow=SEEDS))
def test_compiled(seed):
    problem, config = draw(seed)
    plan = MATMUL.plan(problem, hardware.H100, config)
    args, _ = operands(problem, seed)
    program = compile_clean(lambda *xs: execute(plan, *xs), *args)
    assert program.smem_bytes == plan.smem_bytes
    # With fewer at launch, the consumers would wait for ever for the producer's registers.
    (code,) = program.kernels
    assert code.registers == 168 or not code.count("USETMAXREG")
    assert bool(code.count("USETMAXREG")) != plan.shares_sm


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(len(SEEDS), quick=[], slow=EMULATED_ON_EVERY_PUSH))
def test_emulated(seed):
    problem, config = draw(seed)
    args, want = operands(problem, seed)
    with emulated(seed=seed):
        got = execute(MATMUL.plan(problem, hardware.H100, config), *args)
        tf32_precision = 2**-10 if problem.dtype == "float32" else 0
        assert_close(got, want, tf32_precision + max(float(jnp.finfo(got.dtype).eps), 2e-5))


def test_the_seeds_of_every_push_reach_every_schedule():
    configs = [draw(seed)[1] for seed in EMULATED_ON_EVERY_PUSH]
    assert {c.multicast for c in configs} == {"none", "a", "b"}
    assert {(c.pingpong, c.swap) for c in configs} == set(np.ndindex(2, 2))
    assert {c.split_k > 1 for c in configs} == {c.stages > 1 for c in configs} == {True, False}
