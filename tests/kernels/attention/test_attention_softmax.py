"""The softmax under logits of huge size, from the inputs or from an additive mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.attention.problem import Problem
from random_attention import assert_all_close, call, expected, operands
from support import assert_close, interpret, interprets_register_operands, wide

LOWEST = float(np.finfo(np.float32).min)
BIASES = np.float32([-1e4, -1e9, -1e30, LOWEST])


@interprets_register_operands
def test_large_logits_neither_overflow_nor_vanish():
    problem = Problem(1, 24, 200, 1, 1, 64, dtype="float16")
    q, k, v, grad = operands(problem)
    # Every logit of the even rows is near 8,000, and of the odd rows near -8,000.
    q = q.at[..., 0].set(jnp.array([256, -256] * 12, q.dtype)[:, None]).at[:, :4].multiply(30)
    k = k.at[..., 0].set(256)
    (out,) = interpret(call(problem, False), q, k, v, grad, None)
    assert_close(out, expected(q, k, v, grad)[0], 0.01)


def left_padding(queries, keys, first_real):
    """Makes a head for each of `BIASES`. Each hides every key from the first half of the rows."""
    seen = (np.arange(queries)[:, None] >= queries // 2) & (np.arange(keys) >= first_real)
    return jnp.asarray(np.where(seen, np.float32(0), BIASES[:, None, None])[None])


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "queries", "splits"),
    [
        ("h100", 40, 1),
        pytest.param("a100", 40, 1, marks=pytest.mark.slow),
        pytest.param("a100", 4, 3, marks=pytest.mark.slow),
    ],
    ids=["wgmma", "mma_sync", "decoding"],
)
def test_rows_wholly_under_a_huge_bias(card, queries, splits):
    problem = Problem(1, queries, 100, len(BIASES), len(BIASES), 32)
    arrays, bias = operands(problem), left_padding(queries, problem.keys, 70)
    config = pk.AttentionConfig(splits=splits, tile_kv=64 if card == "h100" else 32)
    with pb.emulate(card):
        got = jax.block_until_ready(call(problem, True, config=config)(*arrays, None, bias))
    assert_all_close(got, expected(*arrays, bias=bias), problem.dtype)


@pytest.mark.parametrize(
    "target", ["xla", pytest.param("h100", marks=[pytest.mark.compiles, pytest.mark.slow])]
)
def test_the_lowest_bias_does_not_reveal_hidden_keys(target):
    problem = Problem(1, 24, 24, len(BIASES), 1, 16, causal=True)
    (q, k, v, grad), bias = operands(problem), left_padding(24, 24, 12)
    with pk.target("xla") if target == "xla" else pb.emulate(target):
        results = pk.attention(q, k, v, True, bias=bias, return_residual=True)
        out, lse = jax.block_until_ready(results)
    assert_all_close([out], expected(q, k, v, grad, causal=True, bias=bias))
    np.testing.assert_allclose(wide(lse)[0, 0, :3], BIASES[:3], rtol=0.01)
