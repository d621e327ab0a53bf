"""XLA's part in the backward pass of any generation."""

import jax
import jax.numpy as jnp

from pallas_kernels.core import Ref
from pallas_kernels.ops.attention.problem import Problem
from pallas_kernels.ops.attention.registers import ROWS


def delta(out: jax.Array, out_grad: jax.Array) -> jax.Array:
    """Each row's sum of `out * out_grad`, as (batch, heads, queries rounded up to 64)."""
    sums = (out.astype(jnp.float32) * out_grad.astype(jnp.float32)).sum(axis=-1).mT
    return jnp.pad(sums, [(0, 0), (0, 0), (0, -out.shape[1] % ROWS)])


def packed_ref(problem: Problem, qkv: jax.Array) -> Ref:
    """The one array that takes all three gradients, if the problem is packed."""
    return jax.new_ref(jax.lax.empty(qkv.shape, qkv.dtype)) if problem.packed else None
