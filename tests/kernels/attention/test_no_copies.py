"""Attention with no pass around it: at any length, on packed heads, and with a cache to extend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import launches
from pallas_kernels.attention import decoding
from pallas_kernels.attention.autodiff import attend
from pallas_kernels.attention.problem import Masks, Problem
from pallas_kernels.hardware import H100
from pallas_kernels.op import Call
from random_attention import assert_all_close, call, expected, operands
from support import assert_close, compile_clean, normal, spec, wide

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize(
    ("problem", "lengths", "config"),
    [
        (Problem(2, 67, 131, 1, 1, 128, causal=True), None, None),
        (
            Problem(1, 1, 141, 12, 1, 128, cached=True),
            np.array([133]),
            pk.AttentionConfig(splits=2),
        ),
    ],
    ids=["training", "decoding"],
)
def test_ragged_lengths(problem, lengths, config):
    arrays = operands(problem, lengths)
    with pb.emulate():
        got = call(problem, not problem.decoding, config=config)(*arrays, lengths)
    assert_all_close(got, expected(*arrays, problem.causal, lengths))


@pytest.mark.slow
@pytest.mark.parametrize("head_size", [64, 128])
def test_ragged_lengths_take_no_launch_of_xlas(head_size):
    problem, x = Problem(2, 3001, 3001, 8, 8, head_size, causal=True), spec((2, 3001, 8, head_size))
    program = compile_clean(call(problem, gradients=True), x, x, x, x, None)
    assert launches.count(program.hlo) == (3, 0, 0)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_packed_heads_and_their_gradient(fused):
    problem = Problem(2, 72, 72, 2, 1, 64, causal=True, packed=True)
    q, k, v, grad = operands(problem)
    packed = Call(problem, H100, pk.AttentionConfig(fused_backward=fused))

    @jax.jit
    def both(qkv, grad):
        out, pull_back = jax.vjp(
            lambda x: attend(packed, 64**-0.5, False, (x,), None, Masks())[0], qkv
        )
        return out, *jnp.split(*pull_back(grad), [2, 3], axis=2)

    with pb.emulate():
        got = both(jnp.concatenate([q, k, v], axis=2), grad)
    assert_all_close(got, expected(q, k, v, grad, causal=True))


@pytest.mark.parametrize(("start", "written", "rotates"), [(3, 3, True), (99, 6, False)])
def test_appending_changes_only_the_new_positions(start, written, rotates):
    qkv, old = normal(0, (2, 2, 5, 64)), (normal(1, (2, 8, 1, 64)), normal(2, (2, 8, 1, 64)))
    angles = wide(normal(3, (2, 1, 32))) * rotates
    rotation = (jnp.float32(np.cos(angles)), jnp.float32(np.sin(angles))) if rotates else None
    with pb.emulate():
        q, new = jax.block_until_ready(decoding.append(qkv, old, start, rotation))
    turned = (wide(qkv[..., :32]) + 1j * wide(qkv[..., 32:])) * np.exp(1j * angles)
    turned = np.concatenate([turned.real, turned.imag], axis=-1)
    assert_close(q, turned[:, :, :3])
    for got, before, added in zip(new, old, (turned[:, :, 3:4], wide(qkv[:, :, 4:])), strict=True):
        want = wide(before)
        want[:, written : written + 2] = added
        assert_close(got, want)
