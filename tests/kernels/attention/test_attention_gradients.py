"""The gradient of q when all keys share a large offset, which the softmax ignores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.attention.problem import Problem
from random_attention import call, expected, operands
from support import wide

FUSED = pk.AttentionConfig(fused_backward=True)


def shifted(problem):
    """Returns operands whose keys lie 30 standard deviations from 0, and whose values lie 5."""
    q, k, v, grad = operands(problem)
    return [q / 2, k + 30, v + 5, grad]


def worst_row(got, want):
    """Returns the largest error of a row, relative to the typical row."""
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (wide(got) - want, want))
    return errors.max() / sizes.mean()


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "problem", "config"),
    [
        ("a100", Problem(1, 128, 128, 1, 1, 32, causal=True), None),
        pytest.param("h100", Problem(1, 64, 256, 1, 1, 128), FUSED, marks=pytest.mark.slow),
        pytest.param(
            "h100", Problem(1, 264, 264, 1, 1, 128, causal=True), None, marks=pytest.mark.slow
        ),
        pytest.param(
            "h100", Problem(1, 136, 136, 2, 1, 64, causal=True), FUSED, marks=pytest.mark.slow
        ),
        pytest.param(
            "b200",
            Problem(1, 40, 100, 1, 1, 40, dtype="float16"),
            None,
            marks=[pytest.mark.slow, pytest.mark.weekly],
        ),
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
@pytest.mark.slow
def test_the_correction_does_not_underflow_in_float16():
    problem = Problem(1, 20, 512, 1, 1, 32, dtype="float16")
    *qkv, grad = shifted(problem)
    arrays = *qkv, grad / 128
    with pb.emulate("a100"):
        got = jax.block_until_ready(call(problem, True)(*arrays, None))
    assert worst_row(got[1], expected(*arrays)[1]) < 0.02


@pytest.mark.compiles
@pytest.mark.slow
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
@pytest.mark.slow
def test_huge_later_keys_do_not_spoil_the_fused_gradient_of_earlier_queries():
    problem = Problem(1, 64, 64, 1, 1, 64, causal=True)
    q, k, v, grad = operands(problem)
    arrays = q, k.at[:, 32:].set(1e4), v, grad.at[:, 32:].set(0)
    with pb.emulate("h100"):
        got = jax.block_until_ready(call(problem, True, config=FUSED)(*arrays, None))
    assert worst_row(got[1][:, :32], expected(*arrays, causal=True)[1][:, :32]) < 0.08
