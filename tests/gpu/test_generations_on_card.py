"""What any card from Ampere on can show: its own kernels, and the `mma.sync` ones."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
import random_attention
import random_calls
import random_convs
import random_matmuls
from pallas_kernels import hardware
from pallas_kernels.conv.problem import OPERANDS
from pallas_kernels.conv.search import CONV
from pallas_kernels.matmul.search import MATMUL
from support import assert_close, normal, wide

pytestmark = [pytest.mark.gpu, pytest.mark.any_card]


@pytest.mark.parametrize("weights", ["dense", "int8", "int4"])
@pytest.mark.parametrize("m", [4096, 16])
@pytest.mark.parametrize("kernel", ["sm80", None])
def test_a_layers_matmul_is_right_and_repeats_bit_for_bit(kernel, m, weights, emulated, repeats):
    m, size = (min(m, 150), 256) if emulated else (m, 4096)
    x, w = normal(0, (m, size)), normal(1, (size, size))
    w = w if weights == "dense" else pk.quantize(w, dtype=weights)
    run = jax.jit(functools.partial(pk.matmul, config=pk.MatmulConfig(kernel=kernel)))
    first = run(x, w)
    assert_close(first, wide(x) @ wide(w if weights == "dense" else w.dequantize()))
    assert all(jnp.array_equal(run(x, w), first) for _ in repeats)


@pytest.mark.parametrize("seed", range(24))
def test_random_matmuls_on_mma_sync(seed):
    problem, _ = random_matmuls.draw(seed)
    plan = random_matmuls.mma_sync_plan(random.Random(seed), problem, hardware.current_card())
    args, want = random_matmuls.operands(problem, seed)
    assert_close(MATMUL.run(plan, *args), want, 2**-7)


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions_on_mma_sync(seed):
    problem = random_convs.draw_mma_sync(seed).problem
    plan = CONV.plan(problem, hardware.current_card(), pk.ConvConfig(kernel="sm80"))
    given, answers = random_convs.arrays(problem, seed)
    got = CONV.run(plan, *(given[name] for name in OPERANDS[problem.computes]))
    assert_close(got, answers[problem.computes], 2**-7, least_scale=1)


@pytest.mark.parametrize("seed", range(24))
def test_random_masks_and_head_sizes(seed, emulated):
    drawn = random_attention.draw_masked(seed, hardware.current_card(), 100 if emulated else 1000)
    random_attention.check(*drawn, seed)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", random_calls.FAMILIES)
def test_random_calls(family, seed):
    """Each family compares its results, and with four SMs a block takes several tiles."""
    with pk.target(dataclasses.replace(hardware.current_card(), sms=4)):
        assert list(random_calls.FAMILIES[family](random.Random(f"{family} {seed}"), seed))
