"""`matmul` in XLA's own operations."""

import jax
import jax.numpy as jnp

from pallas_kernels.dtypes import at_least_float32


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
    """Quantised weights come as their int8 values, and `scales` for the columns of the result."""
    out_dtype = out_dtype or a.dtype
    out = jnp.einsum(
        "...mk,...nk->...mn" if transpose_b else "...mk,...kn->...mn",
        a,
        b.astype(a.dtype),  # Given int8 as it is, XLA would run a slower float32 matmul.
        # In the result's own type, XLA can fuse the bias and the activation into cuBLAS's epilogue.
        preferred_element_type=out_dtype if scales is None else at_least_float32(a).dtype,
    )
    out = out if scales is None else out * scales
    return epilogue(out, bias, activation, residual).astype(out_dtype)


def epilogue(
    out: jax.Array,
    bias: jax.Array | None = None,
    activation: str | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    out = out if bias is None else out + bias
    out = getattr(jax.nn, activation)(out) if activation else out
    return out if residual is None else out + residual
