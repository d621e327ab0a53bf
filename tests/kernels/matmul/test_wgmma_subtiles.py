"""Tiles of any width, as compiled. Their last subtile is short, or their lines are narrow."""

import dataclasses
import random

import jax
import pytest

import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from random_matmuls import operands, tiered
from support import OLD_JAX, assert_close, compile_clean, normal, spec, wide

TWO_SMS = dataclasses.replace(H100, sms=2)  # So that a block takes several tiles.


def draw(seed):
    rng, swap = random.Random(seed), seed % 3 != 2
    problem = Problem(
        m=rng.choice([137, 209, 304, 385]),
        n=rng.choice([24, 136, 200, 203, 320]),
        k=rng.choice([64, 192]),
        batch=rng.choice([1, 1, 2]),
        dtype="bfloat16",
        out_dtype="bfloat16",
        weights=rng.choice(["dense", "packed"]) if swap else "dense",
        bias=rng.random() < 0.5,
        residual=["bfloat16", None, "bfloat16", "float32"][seed % 4],
    )
    problem = dataclasses.replace(problem, transpose_b=problem.weights == "dense")
    if swap:
        tile = {"tile_m": rng.choice([72, 104, 136, 152]), "tile_n": 128}
    else:
        tile = {"tile_m": 128, "tile_n": rng.choice([48, 96, 160])}
    split_k = rng.choice([1, 2]) if problem.k > 64 else 1
    fields = {"swap": swap, "tile_k": 64, "split_k": split_k, "cluster_k": split_k > 1}
    return MATMUL.plan(problem, TWO_SMS, pk.MatmulConfig(**tile, **fields, pingpong=False))


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(24, quick=[0], slow=range(1, 6)))
def test_every_value_is_stored_once_and_in_its_place(seed):
    plan = draw(seed)
    assert plan.line_staging
    args, want = operands(plan.problem, seed)
    if dtype := plan.problem.residual:
        args = (*args, normal(9, want.shape, dtype))
        want = want + wide(args[-1])
    with emulating(Emulation(plan.card, seed=seed)):
        assert_close(jax.block_until_ready(MATMUL.run(plan, *args)), want)


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("epilogue", "swap", "registers"),
    [
        ({}, False, 192),
        ({}, True, 192),
        ({"gated": True, "activation": "silu", "transpose_b": True}, True, 128 if OLD_JAX else 192),
        ({"gated": True, "activation": "gelu", "transpose_b": True}, False, 192),
        ({"gated": True, "activation": "gelu", "transpose_b": True}, True, 128 if OLD_JAX else 192),
        ({"bias": True, "activation": "gelu"}, False, 128),
        ({"bias": True, "activation": "gelu"}, True, 128),
    ],
)
def test_the_largest_default_tiles_do_not_spill(swap, epilogue, registers):
    problem = Problem(2049, 3072, 8192, "bfloat16", "bfloat16", **epilogue)
    plans = MATMUL.plans(problem, H100, {"swap": swap})
    plan = max(plans, key=lambda plan: plan.accumulator_registers)
    assert plan.accumulator_registers == registers
    bias = spec((1, 3072)) if problem.bias else None
    b = spec((1, 3072, 8192) if problem.transpose_b else (1, 8192, 3072))
    args = spec((1, 2049, 8192)), b, None, bias
    compile_clean(lambda *arrays: MATMUL.run(plan, *arrays), *args)
