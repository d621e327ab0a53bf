"""Activations written with `tanh`, which is one instruction, where a division is a routine."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

type Activation = Callable[[jax.Array], jax.Array]


def _gelu(x: jax.Array) -> jax.Array:
    scale = math.sqrt(2 / math.pi)
    return 0.5 * x * (1 + jnp.tanh(x * (scale + scale * 0.044715 * x * x)))


def _silu(x: jax.Array) -> jax.Array:
    return 0.5 * x * (1 + jnp.tanh(0.5 * x))


def _relu(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, 0.0, x)  # Keeps NaN, and has a gradient of 0 at 0.


ACTIVATIONS: dict[str, Activation] = {"gelu": _gelu, "silu": _silu, "relu": _relu}


def name_of(activation: str | Activation | None) -> str | None:
    """Accepts a name, or the `jax.nn` function of that name."""
    if activation is None:
        return None
    for name in ACTIVATIONS:
        if activation == name or activation is getattr(jax.nn, name):
            return name
    raise ValueError(f"activation must be 'gelu', 'silu', 'relu' or None, not {activation!r}")


def finish(
    x: jax.Array, scales: jax.Array | None, bias: jax.Array | None, activation: str | None
) -> jax.Array:
    """What follows the float32 sum, inside the kernel or outside it."""
    if scales is not None:
        x = x * scales
    if bias is not None:
        x = x + bias.astype(jnp.float32)
    return ACTIVATIONS[activation](x) if activation else x
