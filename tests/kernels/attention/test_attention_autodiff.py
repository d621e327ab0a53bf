"""Attention under JAX's transformations."""

import jax
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from pallas_kernels.attention.problem import Problem
from random_attention import assert_all_close, expected, operands
from support import interpret, interprets_register_operands, spec


@interprets_register_operands
@pytest.mark.slow
def test_vmap_inside_scan_with_no_batch_axis():
    lengths = np.array([[5, 128], [77, 2]])
    q, k, v, grad = operands(Problem(2, 2, 128, 2, 1, 64))
    attend = jax.vmap(lambda q, k, v, length: pk.attention(q, k, v, True, kv_length=length))
    _, outs = interpret(lambda: lax.scan(lambda _, n: (None, attend(q, k, v, n)), None, lengths))
    for out, length in zip(outs, lengths, strict=True):
        assert_all_close([out], expected(q, k, v, grad, True, length))


@pytest.mark.parametrize(
    ("attend", "kernel"),
    [
        (
            lambda x: pk.attention(x, x, x, config=pk.AttentionConfig(fused_backward=True)),
            "pallas_attention_backward",
        ),
        (lambda x: pk.packed_attention(x, 1, is_causal=True), "pallas_attention_dkv"),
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
