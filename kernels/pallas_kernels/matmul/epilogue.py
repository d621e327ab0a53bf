"""Activations and their derivatives, which give the same values inside a kernel and outside it.

They avoid `tanh`, whose one-instruction form is good to only 11 bits. The hardware's `exp2` and
reciprocal are good to the last two.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.matmul.problem import Problem

type Activation = Callable[[jax.Array], jax.Array]

_LOG2_E = math.log2(math.e)
_GELU_SLOPE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: jax.Array) -> jax.Array:
    """The tanh form, since (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    scale = -_GELU_SLOPE * _LOG2_E
    return 1 / (1 + jnp.exp2(x * (scale + scale * _GELU_CUBIC * x * x)))


def _gelu_derivative(x: jax.Array) -> jax.Array:
    gate = _gelu_gate(x)
    return gate + x * gate * (1 - gate) * (_GELU_SLOPE + 3 * _GELU_SLOPE * _GELU_CUBIC * x * x)


def _sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp2(x * -_LOG2_E))


def _silu_derivative(x: jax.Array) -> jax.Array:
    gate = _sigmoid(x)
    return gate + x * gate * (1 - gate)


ACTIVATIONS: dict[str, Activation] = {
    "gelu": lambda x: x * _gelu_gate(x),
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: jnp.where(x <= 0, 0.0, x),  # Keeps NaN.
}
_PULL_BACKS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "gelu": lambda x, grad: grad * _gelu_derivative(x),
    "silu": lambda x, grad: grad * _silu_derivative(x),
    "relu": lambda x, grad: jnp.where(x > 0, grad, 0.0),
}


def name_of(activation: str | Activation | None) -> str | None:
    """Accepts a name, or the `jax.nn` function of that name."""
    if activation is None:
        return None
    for name in ACTIVATIONS:
        if activation == name or activation is getattr(jax.nn, name):
            return name
    raise ValueError(f"activation must be 'gelu', 'silu', 'relu' or None, not {activation!r}")


def pulled_back(activation: str, linear: jax.Array, grad: jax.Array) -> jax.Array:
    """The gradient of `linear`, for XLA to compute, in float32."""
    # Differentiated by JAX, our own forms would overflow on the way to 0, and give NaN.
    _, pull_back = jax.vjp(getattr(jax.nn, activation), linear.astype(jnp.float32))
    return pull_back(grad.astype(jnp.float32))[0]


def apply(x: jax.Array, bias: Any, activation: str | None, residual: Any) -> jax.Array:
    """`activation(x + bias) + residual` in float32, where any of the three may be None."""
    x = x.astype(jnp.float32) if bias is None else x.astype(jnp.float32) + bias.astype(jnp.float32)
    x = ACTIVATIONS[activation](x) if activation else x
    return x if residual is None else x + residual.astype(jnp.float32)


def finish(
    problem: Problem,
    x: jax.Array,
    scales: jax.Array | None,
    bias: jax.Array | None,
    source: jax.Array | None,
) -> list[jax.Array]:
    """What follows the float32 sum: the result, and the linear part if that is saved."""
    linear = apply(x if scales is None else x * scales, bias, None, None)
    if problem.derivative and source is not None:
        return [_PULL_BACKS[problem.derivative](source.astype(jnp.float32), linear)]
    out = apply(linear, None, problem.activation, source)
    return [out, linear] if problem.saves_linear else [out]
