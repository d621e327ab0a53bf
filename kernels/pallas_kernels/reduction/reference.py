"""The memory-bound operations in XLA's own operations. All sum in at least float32."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dtypes import at_least_float32

EPSILON = 1e-6  # The norms' default, as in Flax.

type Axes = int | tuple[int, ...] | None


def reduce(kind: str, x: jax.Array, axis: Axes = None, keepdims: bool = False) -> jax.Array:
    """Computes `jnp.sum` or `jnp.max`, as `kind` names it."""
    return getattr(jnp, kind)(at_least_float32(x), axis=axis, keepdims=keepdims).astype(x.dtype)


def softmax(x: jax.Array, axis: Axes = -1) -> jax.Array:
    """Computes `jax.nn.softmax` in at least float32, and returns the type of `x`."""
    return jax.nn.softmax(at_least_float32(x), axis).astype(x.dtype)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Computes each row's loss, as `pallas_kernels.cross_entropy` does for labels in range."""
    chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return jax.nn.logsumexp(at_least_float32(logits), axis=-1) - chosen


def layer_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, *, epsilon: float = EPSILON
) -> jax.Array:
    """Computes what `pallas_kernels.layer_norm` does."""
    wide = at_least_float32(x)
    centred = wide - wide.mean(axis=-1, keepdims=True)
    return (rms_norm(centred, scale, epsilon=epsilon) + bias).astype(x.dtype)


def rms_norm(x: jax.Array, scale: jax.Array, *, epsilon: float = EPSILON) -> jax.Array:
    """Computes what `pallas_kernels.rms_norm` does."""
    wide = at_least_float32(x)
    inverse = lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + epsilon)
    return (wide * inverse * scale).astype(x.dtype)
