"""Index arithmetic for plans and kernels."""

import jax
import jax.numpy as jnp
from jax import lax


def divide(value: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Works as `divmod` for a value that is not negative, and saves the cost of fixing a sign."""
    if divisor.bit_count() == 1:
        return value >> (divisor.bit_length() - 1), value & (divisor - 1)
    quotient = lax.div(value, jnp.int32(divisor))
    return quotient, value - quotient * divisor


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
