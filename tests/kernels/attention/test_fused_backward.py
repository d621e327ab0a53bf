"""The backward pass in five matmuls, whose blocks add up q's gradient in a fixed order."""

import dataclasses

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.attention.api import causal_self_attention
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import H100
from random_attention import assert_all_close, call, expected, operands
from support import compile_clean, spec

FUSED = pk.AttentionConfig(fused_backward=True)


def emulated(fn, *args, sms, seed):
    with emulating(Emulation(dataclasses.replace(H100, sms=sms), seed)):
        return jax.block_until_ready(fn(*args))


@pytest.mark.compiles
def test_the_sum_repeats_whichever_block_runs_first():
    """The scores are so low that a key past the end, unmasked, would get an infinite weight."""
    problem = Problem(1, 64, 264, 1, 1, 128)
    q, k, v, grad = operands(problem)
    arrays = q.at[..., 0].set(-40), k.at[..., 0].set(40), v, grad
    fn = call(problem, gradients=True, config=FUSED)
    first, second = (emulated(fn, *arrays, None, sms=132, seed=seed) for seed in (0, 5))
    np.testing.assert_array_equal(first[1], second[1])
    want = expected(*arrays)
    assert_all_close([x[..., 1:] for x in first], [x[..., 1:] for x in want])


@pytest.mark.compiles
def test_it_finishes_on_fewer_sms_than_its_target_has():
    problem = Problem(1, 64, 384, 1, 1, 64)
    arrays, fn = operands(problem), call(problem, gradients=True, config=FUSED)

    def for_a_larger_card(*arrays):
        with pk.target(dataclasses.replace(H100, sms=2)):
            return fn(*arrays, None)

    assert_all_close(emulated(for_a_larger_card, *arrays, sms=1, seed=0), expected(*arrays))


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [Problem(1, 264, 264, 2, 1, 64, causal=True), Problem(2, 136, 384, 1, 1, 128, causal=True)],
    ids=lambda problem: problem.key,
)
def test_causal_tiles_on_fewer_blocks_under_vmap(problem):
    arrays, fn = operands(problem), jax.vmap(call(problem, gradients=True, config=FUSED))
    got = emulated(fn, *(x[None] for x in arrays), None, sms=2, seed=1)
    assert_all_close([x[0] for x in got], expected(*arrays, causal=True))


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("head_size", [64, 128])
def test_a_step_is_five_matmuls(head_size):
    problem = Problem(4, 4096, 4096, 16, 16, head_size, causal=True)
    x = spec((4, 4096, 16, head_size))
    program = compile_clean(call(problem, gradients=True, config=FUSED), x, x, x, x, None)
    assert [kernel.name for kernel in program.kernels] == [
        "pallas_attention",
        "pallas_attention_backward",
    ]
    code = program.kernels[1].instructions  # A masked loop, and one with no mask.
    assert sum(i.opcode.startswith("HGMMA") and "gsb0" in i.operands for i in code) == 2 * 5
    assert program.smem_bytes <= H100.arch.dynamic_smem_bytes


def test_the_tuner_tries_both_schedules_first():
    problem = Problem(4, 4096, 4096, 16, 16, 128, gradients=True)
    first, second, *_ = ATTENTION.tunable(problem).search_space(H100)
    assert first.fused_backward and second == dataclasses.replace(first, fused_backward=False)


@pytest.mark.parametrize(
    "problem", [Problem(1, 67, 64, 1, 1, 64), Problem(1, 64, 64, 1, 1, 64, cached=True)]
)
def test_what_it_cannot_take_is_refused_by_name(problem):
    with pytest.raises(pk.ConfigError, match="fused_backward needs lengths"):
        ATTENTION.plan(problem, H100, FUSED)


@pytest.mark.parametrize(
    ("attend", "kernel"),
    [
        (lambda x: pk.attention(x, x, x, config=FUSED), "pallas_attention_backward"),
        (lambda x: causal_self_attention(x, heads=1), "pallas_attention_dkv"),
    ],
    ids=["fused", "packed"],
)
def test_kernels_that_write_refs_trace_under_shard_map_and_checkpoint(attend, kernel):
    attend = jax.checkpoint(attend)
    mesh = jax.make_mesh((1,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    with pk.target("h100"):
        traced = jax.make_jaxpr(jax.grad(lambda x: sharded(x).sum()))(spec((2, 128, 3, 64)))
    assert kernel in str(traced)
