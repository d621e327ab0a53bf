"""Kernels that overlap by PDL, or wait for each other's blocks. Run with `pytest -m gpu`."""

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_kernels.matmul import reference
from pallas_kernels.reduction.reference import rms_norm
from support import assert_close, normal, wide

pytestmark = pytest.mark.gpu


def test_a_chain_of_one_token_matmuls_waits_for_each_result(emulated, repeats):
    width, depth = (256, 2) if emulated else (4096, 24)
    x, scale = normal(0, (1, width)), normal(1, (width,))
    weights = [normal(2 + i, (width, width)) * width**-0.5 for i in range(2)]

    @jax.jit
    def chain(x, scale, weights):
        steps = [x]
        for i in range(depth):
            # The kernel just before writes these weights while the matmul prefetches them.
            made = pk.elementwise(jnp.negative, weights[i % 2])
            steps.append(pk.norm_matmul(steps[-1], pk.RMSNorm(scale), made, residual=steps[-1]))
        return steps

    first = chain(x, scale, weights)
    for i in range(depth):
        row = rms_norm(first[i], scale, epsilon=1e-6)
        assert_close(first[i + 1], wide(first[i]) - wide(row) @ wide(weights[i % 2]))
    for _ in repeats:
        assert jnp.array_equal(chain(x, scale, weights)[-1], first[-1])


def test_two_layers_gradients_are_right_and_repeat(emulated, repeats):
    rows, width = (128, 128) if emulated else (16384, 768)
    x, grad = normal(0, (rows, width)), normal(1, (rows, width))
    up = normal(2, (width, 4 * width)) * width**-0.5, normal(3, (4 * width,))
    down = normal(4, (4 * width, width)) * width**-0.5, normal(5, (width,))

    def plain(x, up, down):
        hidden = reference.matmul(x, up[0], bias=up[1], activation="gelu")
        return reference.matmul(hidden, down[0], bias=down[1])

    def fused(x, up, down):
        return pk.mlp(x, up[0], down[0], up[1], down[1])

    def gradients(fn, *args):
        return jax.tree.leaves(jax.vjp(fn, *args[:-1])[1](args[-1]))

    ours = jax.jit(lambda *args: gradients(fused, *args))
    first = ours(x, up, down, grad)
    with jax.default_matmul_precision("highest"):
        want = gradients(plain, *jax.tree.map(jnp.float32, (x, up, down, grad)))
    for got, expected in zip(first, want, strict=True):
        assert_close(got, wide(expected), 2**-6)
    for _ in repeats:
        assert all(map(jnp.array_equal, ours(x, up, down, grad), first))
