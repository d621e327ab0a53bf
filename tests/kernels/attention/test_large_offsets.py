"""Inputs with a large part that the softmax ignores: an additive mask, or an offset in all keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.attention.problem import Problem
from random_attention import assert_all_close, call, expected, operands
from support import wide

LOWEST = float(np.finfo(np.float32).min)
BIASES = np.float32([-1e4, -1e9, -1e30, LOWEST])
FUSED = pk.AttentionConfig(fused_backward=True)
slow = pytest.mark.slow


def left_padding(queries, keys, first_real):
    """A bias for each of `BIASES`, as heads. It hides every key from the first half of the rows."""
    seen = (np.arange(queries)[:, None] >= queries // 2) & (np.arange(keys) >= first_real)
    return jnp.asarray(np.where(seen, np.float32(0), BIASES[:, None, None])[None])


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "queries", "splits"),
    [("h100", 40, 1), pytest.param("a100", 4, 3, marks=slow)],
    ids=["training", "decoding"],
)
def test_rows_wholly_under_a_huge_bias(card, queries, splits):
    problem = Problem(1, queries, 100, len(BIASES), len(BIASES), 32)
    arrays, bias = operands(problem), left_padding(queries, problem.keys, 70)
    config = pk.AttentionConfig(splits=splits, tile_kv=32)
    with pb.emulate(card):
        got = jax.block_until_ready(call(problem, True, config=config)(*arrays, None, bias))
    assert_all_close(got, expected(*arrays, bias=bias), problem.dtype)


@pytest.mark.parametrize(
    "target", ["xla", pytest.param("h100", marks=[pytest.mark.compiles, slow])]
)
def test_the_lowest_bias_does_not_reveal_hidden_keys(target):
    problem = Problem(1, 24, 24, len(BIASES), 1, 16, causal=True)
    (q, k, v, grad), bias = operands(problem), left_padding(24, 24, 12)
    with pk.target("xla") if target == "xla" else pb.emulate(target):
        results = pk.attention(q, k, v, True, bias=bias, return_residual=True)
        out, lse = jax.block_until_ready(results)
    assert_all_close([out], expected(q, k, v, grad, causal=True, bias=bias))
    np.testing.assert_allclose(wide(lse)[0, 0, :3], BIASES[:3], rtol=0.01)


def shifted(problem):
    """Keys that lie 30 deviations from 0, and values that lie 5 from it."""
    q, k, v, grad = operands(problem)
    return [q / 2, k + 30, v + 5, grad]


def worst_row(got, want):
    """The largest error of a row, relative to the typical row."""
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (wide(got) - want, want))
    return errors.max() / sizes.mean()


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "problem", "config"),
    [
        ("a100", Problem(1, 128, 128, 1, 1, 32, causal=True), None),
        pytest.param("h100", Problem(1, 64, 256, 1, 1, 128), FUSED, marks=slow),
        pytest.param("h100", Problem(1, 264, 264, 1, 1, 128, causal=True), None, marks=slow),
        pytest.param("h100", Problem(1, 136, 136, 2, 1, 64, causal=True), FUSED, marks=slow),
        pytest.param("b200", Problem(1, 40, 100, 1, 1, 40, dtype="float16"), None, marks=slow),
    ],
    ids=lambda x: x.key if isinstance(x, Problem) else "fused" if x == FUSED else x,
)
def test_the_gradient_of_q_when_all_keys_share_an_offset(card, problem, config):
    arrays = shifted(problem)
    with pb.emulate(card):
        got = jax.block_until_ready(call(problem, True, config=config)(*arrays, None))
    limit = 10 * float(jnp.finfo(problem.dtype).eps)
    assert worst_row(got[1], expected(*arrays, problem.causal)[1]) < limit


@pytest.mark.compiles
@slow
def test_the_correction_does_not_underflow_in_float16():
    problem = Problem(1, 20, 512, 1, 1, 32, dtype="float16")
    *qkv, grad = shifted(problem)
    arrays = *qkv, grad / 128
    with pb.emulate("a100"):
        got = jax.block_until_ready(call(problem, True)(*arrays, None))
    assert worst_row(got[1], expected(*arrays)[1]) < 0.02


@pytest.mark.compiles
@slow
@pytest.mark.parametrize("hidden_by", ["segment_ids", "bias"])
def test_keys_that_a_query_does_not_see_stay_out_of_its_offset(hidden_by):
    problem, first = Problem(1, 96, 96, 1, 1, 64), np.arange(96) < 40
    q, k, v, grad = shifted(problem)
    arrays = q, k * jnp.where(first, 1, -1)[:, None, None], v, grad
    if hidden_by == "bias":
        given = {"bias": jnp.where(first[:, None] == first, 0, -1e9)[None, None]}
    else:
        given = {"segment_ids": (first[None].astype(np.int32),) * 2}
    with pb.emulate("h100"):
        got = jax.block_until_ready(call(problem, True)(*arrays, None, **given))
    assert worst_row(got[1], expected(*arrays, **given)[1]) < 0.08


@pytest.mark.compiles
@slow
def test_huge_later_keys_do_not_spoil_the_fused_gradient_of_earlier_queries():
    problem = Problem(1, 64, 64, 1, 1, 64, causal=True)
    q, k, v, grad = operands(problem)
    arrays = q, k.at[:, 32:].set(1e4), v, grad.at[:, 32:].set(0)
    with pb.emulate("h100"):
        got = jax.block_until_ready(call(problem, True, config=FUSED)(*arrays, None))
    assert worst_row(got[1][:, :32], expected(*arrays, causal=True)[1][:, :32]) < 0.08
