"""The gate in Hopper's matmul, as compiled: both halves of b in one tile, and one epilogue."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import H100
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from random_matmuls import tiered
from support import assert_close, normal, wide

FOUR_SMS = dataclasses.replace(H100, sms=4)  # So that a block takes several tiles.
# Each kind of weights takes its own path through the loads.
KINDS = ("kn", "packed", "nk", "int8", "int4", "float32")


def weights(kind, seed, batch, k, n):
    w = normal(seed, (batch, k, n), "int8" if kind == "int8" else "float32")
    if kind in ("packed", "int4"):
        options = {"dtype": "int4", "group_size": 64, "zeros": True} if kind == "int4" else {}
        packed = pk.quantize(w, **options)
        return packed, wide(packed.dequantize("float32"))
    w = w if kind in ("int8", "float32") else w.astype("bfloat16")
    return w.mT if kind == "nk" else w, wide(w)


def draw(seed):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    batch = 1 if kind in ("kn", "int8") else rng.choice([1, 2])
    half = rng.choice([48, 80, 192, 320] if kind in ("kn", "nk", "float32") else [64, 192, 320])
    k = rng.choice([64, 256] if kind == "int4" else [80, 192, 256])
    w, exact = weights(kind, seed, batch, k, 2 * half)
    dtype = "float32" if kind == "float32" else "bfloat16"
    problem = Problem(
        m=rng.choice([1, 13, 64, 136, 300]),
        n=2 * half,
        k=k,
        batch=batch,
        dtype=dtype,
        out_dtype=rng.choice([dtype, "float32"]),
        weights=formats.of(w).name,
        transpose_b=kind == "nk",
        bias=rng.random() < 0.5,
        activation=rng.choice(["silu", "gelu", "relu"]),
        saves_linear=rng.random() < 0.3,
        gated=True,
    )
    return rng.choice(MATMUL.plans(problem, FOUR_SMS, {})[:12]), w, exact


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(48, quick=range(2), slow=range(2, 8)))
def test_a_gated_matmul_is_right_in_one_launch(seed):
    plan, w, exact = draw(seed)
    p = plan.problem
    assert plan.gates
    a = normal(seed + 1, (p.batch, p.m, p.k), p.dtype) / (512 if p.weights == "int8" else 8)
    bias = normal(seed + 2, (p.batch, p.n), p.dtype) if p.bias else None
    with emulating(Emulation(plan.card, seed=seed)):
        got = jax.block_until_ready(MATMUL.run(plan, a, *p.format.arrays(w), bias))

    linear = wide(a) @ exact + (wide(bias)[:, None] if p.bias else 0)
    gate, up = np.split(linear, 2, axis=-1)
    want = [wide(getattr(jax.nn, p.activation)(gate)) * up, *([gate, up] * p.saves_linear)]
    # tf32 rounds the operands, and a weight times its group's scale is rounded to 16 bits.
    rounding = 1e-2 if p.format.dequantizes else 2e-3 if p.dtype == "float32" else 0
    tolerance = max(rounding, jnp.finfo(p.out_dtype).eps, 2e-5)
    for ours, expected in zip(jax.tree.leaves(got), want, strict=True):
        assert_close(ours, expected, tolerance)


@pytest.mark.parametrize("m", [1, 64, 4096])
@pytest.mark.parametrize("name", ["dense", "int8", "packed", "fp8", "int4/128/bfloat16/zeros"])
def test_the_default_for_a_real_layer_gates_in_the_kernel(m, name):
    problem = Problem(m, 22016, 4096, "bfloat16", "bfloat16", name, activation="silu", gated=True)
    assert MATMUL.plan(problem, H100).gates
