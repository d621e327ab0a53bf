"""The `mma.sync` kernels with a bias, a dense mask and unusual head sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.attention.problem import Problem
from random_attention import assert_all_close, call, check, expected, operands
from support import normal


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "bias_shape"),
    [("l4", (1, 2, 72, 136)), ("rtx5090", (1, 1, 1, 136)), ("a100", (1, 2, 72, 1))],
    ids=["matrix", "per_key", "per_query"],
)
def test_each_shape_of_bias_and_its_gradient(card, bias_shape):
    """The call is causal, so the bias's gradient also needs zeros in the skipped tiles."""
    problem = Problem(1, 72, 136, 2, 1, 16, causal=True, biased=True)
    with pb.emulate(card):
        check(problem, bias=normal(0, bias_shape, "float32"))


@pytest.mark.compiles
@pytest.mark.slow
def test_a_dense_mask_with_hidden_whole_and_mixed_tiles():
    problem = Problem(1, 128, 128, 1, 1, 16, masked=True)
    mask = np.random.default_rng(0).random((1, 1, 128, 128)) < 0.5
    mask[..., :64, :64], mask[..., :64, 64:] = True, False
    with pb.emulate("h100"):
        check(problem, pk.AttentionConfig(kernel="sm80", tile_q=64, tile_kv=64), mask=mask)


@pytest.mark.compiles
@pytest.mark.slow
def test_packed_heads_so_large_that_dk_and_dv_take_a_launch_each():
    q, k, v, grad = operands(Problem(1, 24, 24, 1, 1, 136))

    @jax.jit
    def output_and_gradients(qkv, grad):
        out, pull_back = jax.vjp(lambda x: pk.packed_attention(x, 1, is_causal=True), qkv)
        return out, *jnp.split(*pull_back(grad), 3, axis=2)

    with pb.emulate("a100"):
        got = jax.block_until_ready(output_and_gradients(jnp.concatenate([q, k, v], axis=2), grad))
    assert_all_close(got, expected(q, k, v, grad, causal=True))


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("hidden", [-1e9, float(jnp.finfo("float32").min), -np.inf])
def test_a_bias_can_hide_keys(hidden):
    """As Flax's and Hugging Face's additive masks do. The first tile is hidden whole."""
    problem = Problem(1, 40, 200, 1, 1, 32)
    arrays, seen = operands(problem), np.arange(200) < 50
    bias = np.where(seen, 0, hidden).astype("float32")
    with pb.emulate("a100"):
        got = call(problem, True)(*arrays, None, bias=bias)
    assert_all_close(got[:4], expected(*arrays, mask=seen))
