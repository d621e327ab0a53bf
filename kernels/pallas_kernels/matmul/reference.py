"""The reference for `matmul`, written in XLA's own operations."""

import jax
import jax.numpy as jnp

from pallas_kernels.dtypes import at_least_float32
from pallas_kernels.matmul.epilogue import Epilogue


def matmul(
    a: jax.Array,
    b: jax.Array,
    transpose_b: bool = False,
    out_dtype: jax.typing.DTypeLike | None = None,
    *,
    scales: jax.Array | None = None,
    bias: jax.Array | None = None,
    activation: str | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Computes what `pallas_kernels.matmul` does, for operands with at least two axes.

    For quantised weights, `b` holds their values and `scales` has one factor for each column.
    """
    out_dtype = out_dtype or a.dtype
    out = jnp.einsum(
        "...mk,...nk->...mn" if transpose_b else "...mk,...kn->...mn",
        a,
        b.astype(a.dtype),  # Given int8 as it is, XLA would run a slower float32 matmul.
        # In the result's own type, XLA can fuse the bias and the activation into cuBLAS's epilogue.
        preferred_element_type=out_dtype if scales is None else at_least_float32(a).dtype,
    )
    return epilogue(out, bias, activation, residual, scales).astype(out_dtype)


def epilogue(
    sums: jax.Array,
    bias: jax.Array | None = None,
    activation: str | None = None,
    residual: jax.Array | None = None,
    scales: jax.Array | None = None,
) -> jax.Array:
    """Computes `activation(sums * scales + bias) + residual`."""
    factors = () if scales is None else (scales,)
    steps = Epilogue(scales=factors, bias=bias, activation=activation, input=residual)
    return steps.reference(sums)


def gate(x: jax.Array, activation: str | None = "silu") -> jax.Array:
    """Returns `activation(gate) * up`, where those are the two halves of the last axis."""
    return gate_halves(activation, *jnp.split(x, 2, axis=-1))


def gate_halves(activation: str | None, gate: jax.Array, up: jax.Array) -> jax.Array:
    return epilogue(gate, activation=activation) * up
